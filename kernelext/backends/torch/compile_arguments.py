"""This module honours the arguments of each `torch.compile` that the cell calls.

The cell itself is compiled, and Dynamo inlines a compiled function into compiled code, which drops
its arguments. So the cell's graph is broken at such a call, and the function's own wrapper runs.
One with the default arguments is still inlined, as is any that your own compiled code calls.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.cell.function_caches import is_users_cache

CACHED = "A function with an `lru_cache` is called outside the graph, so that its cache is used."
_REASON = "This was compiled with arguments of its own"
_DECIDING = ("dynamic", "fullgraph", "mode", "options")


@dataclass(frozen=True)
class Arguments:
    dynamic: bool | None = None
    fullgraph: bool = False
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # a mode is a set of these

    @classmethod
    def of(cls, callback: Any) -> "Arguments":
        """Read them from the function that a compiled callable has Dynamo call for each frame."""
        backend = _innermost(callback)
        is_inductor = isinstance(backend, hooks._TorchCompileInductorWrapper)
        options = dict(backend.config) if is_inductor else {}
        return cls(getattr(backend, "dynamic", None), is_fullgraph(callback), options)

    @property
    def matter(self) -> bool:
        """Say whether they ask for anything that the cell's own compilation doesn't give."""
        return bool(self.dynamic or self.fullgraph or self.options)


def is_fullgraph(callback: Any) -> bool:
    converter = getattr(callback, "_torchdynamo_orig_backend", None)
    return isinstance(converter, hooks.ConvertFrameAssert)


def is_boundary(error: Exception) -> bool:
    """Say whether this graph break is one that `honouring` asked for."""
    return _REASON in str(error)


@contextlib.contextmanager
def honouring(cell: Any, instead: Callable[[], None] | None, each_alone: bool) -> Iterator[None]:
    """`cell` is the compiled cell. If it must be one graph, `instead` is called for each break.

    With `each_alone`, even a function that has the default arguments is compiled by itself.
    """
    calls = _Calls(backend_of(callback_of(cell)), instead, each_alone)
    wrappers = {
        "CatchErrorsWrapper.__call__": calls.convert,
        "InstructionTranslatorBase._load_attr": calls.load_attribute,
        "TorchInGraphFunctionVariable.call_function": calls.call_torch,
        "UnspecializedNNModuleVariable.call_function": calls.call_module,
        "VariableBuilder.wrap_module": calls.wrap_module,
        "WrapperUserFunctionVariable.call_function": calls.call_wrapper,
    }
    with hooks.COMPILE_ARGUMENTS.wrapping(wrappers):
        yield


def calling_caches() -> contextlib.AbstractContextManager[None]:
    """Break the graph at a call of the user's `lru_cache`. Dynamo would bypass the cache."""

    def call_wrapper(call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if is_users_cache(variable.wrapper_obj):
            call = hooks.DelayGraphBreakVariable(msg=CACHED).call_function
            return call(tx, args, kwargs)
        return call(variable, tx, args, kwargs)

    return hooks.COMPILE_ARGUMENTS.wrapping(
        {"WrapperUserFunctionVariable.call_function": call_wrapper}
    )


class _Calls:
    """Each method wraps one of the places where Dynamo would look through a compiled callable."""

    def __init__(self, backend: Any, instead: Callable[[], None] | None, each_alone: bool) -> None:
        self._each_alone = each_alone
        self._backend, self._instead, self._thread = backend, instead, threading.get_ident()
        self._is_cells = False  # whether only the cell's own compilation reaches this frame
        self._inlined: set[Any] = set()  # the code of those with the default arguments

    def convert(self, convert: Any, callback: Any, *args: Any) -> Any:
        if threading.get_ident() == self._thread:
            self._is_cells, self._inlined = backend_of(callback) is self._backend, set()
        return convert(callback, *args)

    def call_wrapper(self, call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self._stands_alone(variable.wrapper_obj, tx):
            call = _break
        return call(variable, tx, args, kwargs)

    def call_module(self, call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        module = variable.value
        entries = vars(module).get("_compiled_call_impl"), _method(module, "forward")
        if any(self._stands_alone(entry, tx, module) for entry in entries):
            call = _break
        return call(variable, tx, args, kwargs)

    def call_torch(self, call: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.value is not torch.compile or threading.get_ident() != self._thread:
            return call(variable, tx, args, kwargs)
        if not args and "model" not in kwargs:  # a decorator, which comes back with its function
            return hooks.FunctoolsPartialVariable(variable, [], dict(kwargs))
        given = (kwargs[name] for name in _DECIDING if name in kwargs)
        if (self._each_alone or not all(map(_is_default, given))) and self._may_break(tx):
            call = _break
        elif args and (known := vars(args[0].realize())):
            self._inlined.add(_code(known.get("fn", known.get("value"))))
        return call(variable, tx, args, kwargs)

    def wrap_module(self, wrap: Any, builder: Any, module: Any) -> Any:
        is_compiled = issubclass(type(module), hooks.OptimizedModule)  # FSDP makes a subclass
        if not (is_compiled and self._stands_alone(module, builder.tx, module._orig_mod)):
            return wrap(builder, module)
        variable = hooks.DelayGraphBreakVariable(source=builder.source, msg=_REASON)
        variable.unwrapped = functools.partial(
            wrap, type(builder)(builder.tx, builder.source), module
        )
        return variable

    def load_attribute(self, load: Any, tx: Any, name: str) -> None:
        owner = tx.stack[-1].realize()
        if "unwrapped" in vars(owner) and name not in ("forward", "__call__"):
            owner = tx.stack[-1] = owner.unwrapped()  # such as for `model.config`
        method = _method(vars(owner).get("value"), name)
        if "unwrapped" in vars(owner) or (owner.source and self._stands_alone(method, tx)):
            source = hooks.AttrSource(owner.source, name)
            tx.stack[-1] = hooks.DelayGraphBreakVariable(source=source, msg=_REASON)
        else:
            load(tx, name)

    def _stands_alone(self, compiled: Any, tx: Any, module: Any = None) -> bool:
        callback = callback_of(compiled) if threading.get_ident() == self._thread else None
        if callback and (self._each_alone or Arguments.of(callback).matter):
            return self._may_break(tx)
        if callback:
            self._inlined.add(
                _code(compiled._torchdynamo_orig_callable if module is None else module)
            )
        return False

    def _may_break(self, tx: Any) -> bool:
        tx = tx.output.current_tx
        while tx and tx.f_code not in self._inlined:
            tx = getattr(tx, "parent", None)
        if tx or not self._is_cells:
            return False
        if self._instead:
            self._instead()
        return not self._instead


def _break(variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
    hooks.DelayGraphBreakVariable(msg=_REASON).call_function(tx, args, kwargs)


def callback_of(compiled: Any) -> Any:
    """Return what `Arguments.of` reads, or None if this isn't a result of `torch.compile`."""
    if not issubclass(type(compiled), types.FunctionType | hooks.OptimizedModule):
        return None
    # Only this function's closure leads from the result to Dynamo's context.
    getter = vars(compiled).get("get_compiler_config")
    return getter and getter.__closure__[0].cell_contents.callback


def backend_of(callback: Any) -> Any:
    """Return the back end as it was given to `torch.compile` or to a stance."""
    return getattr(_innermost(callback), "compiler_fn", _innermost(callback))


def _innermost(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _method(value: Any, name: str) -> Any:
    return next((vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind)), None)


def _code(function: Any) -> Any:
    is_module = isinstance(function, torch.nn.Module)
    return getattr(_method(function, "forward") if is_module else function, "__code__", None)


def _is_default(argument: Any) -> bool:
    is_known = argument.is_python_constant()
    return bool(is_known) and argument.as_python_constant() in (None, False, "default", {})
