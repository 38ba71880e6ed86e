"""This module has Triton's real compiler read a launch, as it would before running it on a GPU.

The interpreter alone accepts much that the compiler refuses, such as a variable that changes its
type in a loop.
"""

import ast
import contextlib
import functools
import re
import types
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure

from kernelext.backends.torch.triton import portable
from kernelext.backends.torch.triton.call import Call, KernelError, Place
from kernelext.support.caches import Recent
from kernelext.support.errors import first_line
from kernelext.targets.table import Target

_REMOVED = "Block pointers have been removed"
_NO_BLOCK_POINTERS = (
    f"Triton {triton.__version__} has no block pointers any more. They are interpreted here, but "
    "a GPU needs an older Triton, or tensor descriptors in their place."
)
_compiled: Recent[dict[Place, str]] = Recent(256)


class Specialized(NamedTuple):
    """This is a kernel with the types, constants and options that Triton derives from a launch."""

    source: Any
    gpu: Any
    options: Any
    arguments: dict[str, Any]
    key: str


@functools.lru_cache(maxsize=64)
def _function(code: bytes, within: portable.Text | None) -> Any:
    return portable.loads(code, within)


def specialize(call: Call, target: Target, within: portable.Text | None = None) -> Specialized:
    jit, arguments = _function(call.code, within), portable.loads(call.arguments, within)
    assert target.card
    gpu = GPUTarget(*target.card.for_triton)
    found: list[Specialized] = []

    def keep(
        key: str, signature: Any, _: Any, constants: Any, options: Any, attrs: Any, warmup: bool
    ) -> None:
        source = ASTSource(jit, signature, constants, attrs)
        found.append(Specialized(source, gpu, options, arguments, key))

    driver = types.SimpleNamespace(
        get_current_target=lambda: gpu,
        get_current_device=lambda: str(gpu),
        get_current_stream=lambda device: None,
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        try:
            with mock.patch.object(jit, "_do_compile", keep):
                jit.run(grid=call.grid, warmup=True, **arguments)
        except (TypeError, KeyError, ValueError, AssertionError, OverflowError) as error:
            said = error.args[0] if error.args else first_line(error)
            raise KernelError(
                "invalid", f"Triton refuses this launch of `{call.name}`: {said}."
            ) from None
    return found[0]


def read(call: Call, target: Target) -> dict[Place, str]:
    """Raise what the compiler's first stage would, and return any warnings."""
    kernel = specialize(call, target)
    return _compiled.get((call.code, kernel.key, kernel.gpu), lambda: _read(kernel))


def _read(kernel: Specialized) -> dict[Place, str]:
    backend, context, jit = make_backend(kernel.gpu), ir.context(), kernel.source.fn
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(kernel.options)
    try:
        jit.cache_key  # noqa: B018 - this follows each name, and refuses a plain function
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise _as_a_whole(error, jit) from None
    try:
        kernel.source.make_ir(
            kernel.gpu, kernel.options, functions, backend.get_module_map(), context
        )
    except CompilationError as error:
        problem = _problem(error, [jit, *kernel.source.constants.values()])
        if _REMOVED in problem.message and problem.place:
            return {problem.place: _NO_BLOCK_POINTERS}
        raise problem from None
    except (RuntimeError, AssertionError) as error:
        raise _as_a_whole(error, jit) from None
    return {}


def _as_a_whole(error: Exception, jit: Any) -> KernelError:
    """Describe an error for which Triton gives no line."""
    text, said = jit.fn.__globals__[portable.WRITTEN], first_line(error)
    place = Place(text, text.first_line)
    if named := re.search(r"function referenced: <(?:built-in )?\w+ '?([\w.]+)", str(error)):
        name = named[1].rpartition(".")[2]
        lines = ((t, *line) for t in _texts([jit]).values() for line in t.lines.items())
        place = next(
            (Place(t, n) for t, n, line in lines if re.search(rf"\b{name}\b", line)), place
        )
        said = f"A kernel can call `{name}` only if that is a `@triton.jit` function."
    return KernelError("invalid", f"Triton can't compile this. {said}", place)


def _problem(error: Any, roots: list[Any]) -> KernelError:
    """Describe the innermost cause of an error, at the innermost line that the user wrote."""
    texts, place, kind, said = _texts(roots), None, "invalid", ""
    while error is not None:
        if isinstance(error, CompilationError):
            if text := texts.get(error.src):
                place = Place(text, text.first_line + getattr(error.node, "lineno", 1) - 1)
            said = error.error_message or said
            if isinstance(error, CompileTimeAssertionFailure):
                kind, said = "skipped", f"This static assertion fails. {error.error_message or ''}"
        else:
            said = str(error) or first_line(error)
        error = error.__cause__
    if wrapped := re.fullmatch(r"\w+\((['\"].*['\"])\)", said, re.DOTALL):
        with contextlib.suppress(SyntaxError, ValueError):  # then it stays as Triton wrote it
            said = str(ast.literal_eval(wrapped[1]))
    return KernelError(kind, f"Triton can't compile this. {' '.join(said.split())[:500]}", place)


def _texts(roots: list[Any]) -> dict[str | None, portable.Text]:
    """Return the functions that were copied here with these, by their source."""
    texts = (jit.fn.__globals__.get(portable.WRITTEN) for jit in portable.reached(roots))
    return {text.source: text for text in texts if text}
