"""`%%triton` binds a cell's Triton kernels, and lets them run on CPU tensors, with checks."""

import ast
import functools
import inspect
import warnings
from typing import Any

from kernelext.backends.torch.triton import how_to_get
from kernelext.cell import files
from kernelext.cell.framework import is_installed, missing
from kernelext.cell.program import Program
from kernelext.cell.text import split_lines
from kernelext.model import Finding, Source
from kernelext.model.shader import Definition, Shader
from kernelext.support.errors import Unavailable, UsageError, at_line
from kernelext.targets import devices
from kernelext.worker import helper

_NO_KERNEL = "There is no kernel here. Write a function, and put `@triton.jit` above it."


class KernelWarning(UserWarning):
    """A launch did something that is harmless here, but may not be elsewhere."""


def define(program: Program, limit: float | None = None, as_text: bool = False) -> Shader:
    """Run a cell, and make its kernels ready to launch. If it fails, it binds nothing."""
    __tracebackhide__ = True
    if limit is not None and not limit >= 0:
        raise UsageError(f"limit is a number of at least 0, not {limit!r}.")
    if not is_installed("torch"):
        raise Unavailable(missing("torch"))
    if not is_installed("triton"):
        raise Unavailable(f"This needs Triton, which isn't installed. {how_to_get()}")
    import triton

    from kernelext.backends.torch.triton import launcher

    if triton.knobs.runtime.interpret:
        raise UsageError("TRITON_INTERPRET is set, which would skip every check. Unset it.")
    definitions = [each for each in program.body if isinstance(each, ast.FunctionDef)]
    if not any(each.decorator_list for each in definitions):
        raise UsageError(_NO_KERNEL)
    emulated = "cuda" not in devices.kinds("torch")
    if emulated:
        helper.warm(f"{launcher.HELPER}:warm")
    kernels, findings = _run(program, launcher.DEFAULT_LIMIT if limit is None else limit)
    lines = dict(enumerate(split_lines(program.text.typed), 1))
    source = Source("", tuple((n, lines[n]) for n in lines if n >= program.text.first_line))
    listed = [_definition(each, kernels[each.name]) for each in definitions if each.name in kernels]
    shader = Shader(source, listed, kernels, emulated, tuple(findings), language="triton")
    shader.as_text = as_text
    return shader


def _run(program: Program, limit: float) -> tuple[dict[str, Any], list[Finding]]:
    """Run each statement in turn, so that one can launch a kernel that an earlier one defined."""
    __tracebackhide__ = True
    import builtins

    import triton

    namespace, kernels, findings = program.namespace, dict[str, Any](), list[Finding]()
    before = {name: namespace[name] for name in program.names.stored if name in namespace}
    usual = {"triton": triton, "tl": triton.language}
    added = {*program.names.stored, *usual} - namespace.keys()
    namespace.update({name: usual[name] for name in usual.keys() & added})
    try:
        for statement in program.body:
            program.only(statement).execute()
            if isinstance(statement, ast.Import | ast.ImportFrom):
                _refuse_to_replace_data(statement, before, namespace)
            name = statement.name if isinstance(statement, ast.FunctionDef) else ""
            if isinstance(kernel := namespace.get(name), triton.KernelInterface):
                old = before.get(name, kernel)
                if not isinstance(old, triton.KernelInterface):
                    message = f"This kernel would replace your {type(old).__name__} `{name}`."
                    raise at_line(
                        statement.lineno, f"{message} Rename it, or first run: del {name}"
                    )
                if hasattr(builtins, name):
                    message = f"`{name}` now hides Python's own. To get that back: del {name}"
                    findings.append(Finding("shadowed", statement.lineno, message))
                kernels[name] = _runnable(kernel, limit)
        if not kernels:
            raise UsageError(_NO_KERNEL)
    except BaseException as error:
        namespace.update(before)
        for name in added:
            namespace.pop(name, None)
        program.trim_traceback(error)
        raise
    return kernels, findings


def _refuse_to_replace_data(
    statement: ast.Import | ast.ImportFrom, before: dict[str, Any], namespace: dict[str, Any]
) -> None:
    """The user doesn't choose the imports of a generated kernel, and `tl` is a short name."""
    for name in {each.asname or each.name.partition(".")[0] for each in statement.names}:
        old = before.get(name, new := namespace.get(name))
        if inspect.ismodule(new) and not inspect.ismodule(old):
            message = f"This import would replace your {type(old).__name__} `{name}`."
            raise at_line(statement.lineno, f"{message} Rename that, or first run: del {name}")


def _runnable(kernel: Any, limit: float) -> Any:
    """Give a kernel a `run` of its own. It stays Triton's object, which `torch.compile` knows."""
    from kernelext.backends.torch.eager.triton import uncompiled

    layer = kernel
    while hasattr(layer, "run"):
        if not hasattr(layer, "values"):  # `@triton.heuristics` only hands the launch on
            layer.run = uncompiled(functools.partial(_launch, layer, limit))
        layer = layer.fn
    return kernel


def _launch(kernel: Any, limit: float, /, *args: Any, grid: Any, warmup: bool, **named: Any) -> Any:
    __tracebackhide__ = True
    from kernelext.backends.torch.eager.triton import is_watched
    from kernelext.backends.torch.triton.call import tensors_in
    from kernelext.backends.torch.triton.launcher import Launcher
    from kernelext.targets.table import TARGETS

    places = {tensor.device.type for tensor in tensors_in((*args, *named.values()))}
    has_gpu = "cuda" in places or (not places and "cuda" in devices.kinds("torch"))
    if has_gpu or is_watched() or (warmup and "cuda" in devices.kinds("torch")):
        return type(kernel).run(kernel, *args, grid=grid, warmup=warmup, **named)
    if warmup:
        raise Unavailable("`warmup` needs a GPU. To compile without one, launch under %%kernels.")
    if others := places - {"cpu", "meta"}:
        raise UsageError(f"Triton can't run on {others.pop()}. Launch it on CPU tensors.")
    launcher = Launcher(TARGETS["h100"], checks=True, limit=limit)
    launcher.launch(kernel, grid, args, named)
    for place, message in launcher.warnings.items():
        filename, line = place.text.filename, place.line - files.stripped_lines(place.text.filename)
        seen = vars(kernel).setdefault("_kernelext_warned", {})  # so that a loop warns once
        warnings.warn_explicit(message, KernelWarning, filename, line, registry=seen)
    return None


def _definition(statement: ast.FunctionDef, kernel: Any) -> Definition:
    arguments = tuple(
        (
            "constexpr" if each.annotation and "constexpr" in ast.unparse(each.annotation) else "",
            each.arg,
        )
        for each in statement.args.args
    )
    layer = kernel
    while hasattr(layer, "values"):
        layer = layer.fn
    count = len(getattr(layer, "configs", ()))
    note = f"{count} autotuning candidates" if count > 1 else None
    return Definition(statement.name, arguments, files.span(statement), note)
