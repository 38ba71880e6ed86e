"""This module makes `triton.language` compute instead of compile, for the length of a launch."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import (
    arithmetic,
    formats,
    libdevice,
    pointers,
    rewrite,
    trees,
    undefined,
)
from kernelext.emulators.triton.builder import Builder

# The commonest reductions skip Triton's type rules, which take most of the time.
_PLAIN = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}
_NATIVE = (tl.float32, tl.float64, tl.int32, tl.int64)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    """Wrap an array as a Triton tensor. The interpreter holds a scalar as an array of one."""
    handle = interpreter.TensorHandle(np.atleast_1d(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.ndim else dtype)


def _swapped(tensor: Any) -> list[int]:
    *others, rows, columns = range(len(tensor.shape))
    return [*others, columns, rows]


class _Semantic(TritonSemantic):
    def broadcast_impl_value(self, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        """Skip equal shapes, for which Triton spends a third of its time building new types."""
        same_kind = lhs.type.is_block() == rhs.type.is_block()
        if same_kind and lhs.handle.data.shape == rhs.handle.data.shape:
            return lhs, rhs
        return super().broadcast_impl_value(lhs, rhs)


class Language:
    """A Language carries out a kernel's constructs, which `rewrite` turns into calls to it."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        self._semantic = _Semantic(self.builder)
        self._functions: dict[Any, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        ours: Any = {"interpreter_builder": self.builder, "interpreter_semantic": self._semantic}
        with mock.patch.multiple(interpreter, **ours), np.errstate(all="ignore"):
            scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))
            try:
                for module in (tl, tl.core):
                    scope.set_attr(module, "reduce", self._reduce)
                    scope.set_attr(module, "associative_scan", self._scan)
                    scope.set_attr(module, "range", self._range)
                    pointers.provide(scope, module)
                scope.set_attr(tl.tensor, "T", property(lambda x: tl.permute(x, *_swapped(x))))
                scope.set_attr(tl.dtype, "to_ir", lambda dtype, builder: dtype)
                scope.set_attr(tl.tensor, "__bool__", lambda tensor: True)  # as when compiling
                for name, member in list(vars(tl.tensor).items()):
                    if isinstance(member, JITFunction):
                        scope.set_attr(tl.tensor, name, self._method(member))
                yield
            finally:
                scope.restore()

    def argument(self, name: str, value: Any, kind: Any, memory_of: Callable[[Any], Any]) -> Any:
        """Return an argument as the kernel sees it, given the type that Triton gave it.

        `memory_of` returns what `Memory.add` needs to know about a tensor.
        """
        if kind == "constexpr":
            return value
        if isinstance(kind, tuple):
            names = (f"{name}[{at}]" for at in range(len(kind)))
            parts = [
                self.argument(*each, memory_of) for each in zip(names, value, kind, strict=True)
            ]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if not kind.startswith(("*", "tensordesc<")):
            return self.scalar(value.item() if hasattr(value, "item") else value, kind)
        address = self.builder.memory.add(name, *memory_of(getattr(value, "base", value)))
        if kind.startswith("*"):
            return self.scalar(address, kind)
        base = self.scalar(address, "*" + kind.partition("<")[2].partition("[")[0])
        sizes = map(list, (value.shape, value.strides, value.block_shape))
        described = tl.make_tensor_descriptor(base, *sizes, value.padding)
        described.handle.round_f32_to_tf32 = getattr(value, "round_f32_to_tf32", False)
        return described

    def scalar(self, value: Any, type_name: str) -> Any:
        """Return a kernel's argument as the type that its signature names. A pointer is an int."""
        dtype = tl.str_to_ty(type_name, None)
        if dtype.is_ptr():
            return _tensor(np.array(value, np.uint64), dtype)
        return _tensor(formats.encode(np.array([value]), dtype).reshape(()), dtype)

    def assigned(self, value: Any) -> Any:
        value = _plain(value)
        return self._semantic.to_tensor(value) if isinstance(value, int | float) else value

    constant = staticmethod(_plain)

    def value(self, owner: Any) -> Any:
        """Return `owner.value`, although a constant is held here as its value alone."""
        return getattr(owner, "value", owner)

    def ignored(self, atomic: Callable[..., Any]) -> Callable[..., Any]:
        """Return an atomic operation, for a call whose result the kernel doesn't use."""
        return atomic

    def asserted(self, condition: Any, message: Any) -> None:
        self.builder.create_assert(self.assigned(condition).handle, _plain(message))

    def turns(self, condition: Callable[[], Any], is_stuck: bool) -> Iterator[int]:
        """Count the turns of a `while` loop. `is_stuck` says that it can't change its condition."""
        for turn in itertools.count():
            if not self.truth(condition()):
                return
            if is_stuck and turn:
                raise Fault(
                    "undefined", "never leaves this loop: nothing in it changes its condition"
                )
            yield turn

    def truth(self, value: Any) -> bool:
        value = _plain(value.condition if isinstance(value, tl.condition) else value)
        if not isinstance(value, tl.tensor):
            return bool(value)
        if value.handle.data.size > 1:
            raise NotImplementedError("a branch inside the function of a reduction or scan")
        return bool(arithmetic.values(value.handle).item())

    def negated(self, value: Any) -> Any:
        return value == 0 if isinstance(value, tl.tensor) else not value

    def every(self, *operands: Callable[[], Any]) -> Any:
        return self._connect(operands, False, tl.tensor.logical_and)

    def some(self, *operands: Callable[[], Any]) -> Any:
        return self._connect(operands, True, tl.tensor.logical_or)

    def _connect(self, operands: Any, decisive: bool, connective: Any) -> Any:
        """Evaluate `and` or `or`. As in Triton, only a constant operand cuts it short."""
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                tensors.append(value)
            elif bool(value) == decisive:
                return value
        return functools.reduce(connective, tensors) if tensors else value

    def callee(self, function: Any) -> Callable[..., Any]:
        function = _plain(function)
        if isinstance(function, JITFunction):
            return self._jitted(function)
        if function is print:
            return tl.device_print
        if function is range:
            return self._range
        if function is min or function is max:
            return functools.partial(self._extreme, function)
        if (getattr(function, "__module__", None) or "").endswith(".libdevice"):
            return functools.partial(self._maths, libdevice.find(function.__name__))
        if tl.core.is_builtin(function):  # one that was imported by name, or is Inductor's
            is_core = function.__module__ in (tl.core.__name__, tl.math.__name__)
            if is_core and (patched := getattr(tl, function.__name__, function)) is not function:
                return patched
            return functools.partial(self._builtin, function)
        return function

    def _jitted(self, jit: Any) -> Callable[..., Any]:
        if jit.fn not in self._functions:
            function = rewrite.rewritten(jit, self)
            function.__defaults__ = tuple(map(_plain, function.__defaults__ or ()))
            self._functions[jit.fn] = lambda *args, **named: function(
                *map(_plain, args), **{name: _plain(value) for name, value in named.items()}
            )
        return self._functions[jit.fn]

    def _method(self, jit: Any) -> Callable[..., Any]:
        return lambda *args, **named: self._jitted(jit)(*args, **named)

    def _builtin(self, function: Any, *args: Any, **named: Any) -> Any:
        if function.__name__.startswith("gdc_"):
            return None  # they order this launch with the next, which runs after it anyway
        wrapped = (arg if isinstance(arg, tl.tensor) else tl.constexpr(arg) for arg in args)
        return _plain(function(*wrapped, **named, _semantic=self._semantic))

    def _extreme(self, function: Any, *args: Any) -> Any:
        if not any(isinstance(arg, tl.tensor) for arg in args):
            return function(*args)
        return functools.reduce(tl.minimum if function is min else tl.maximum, args)

    def _range(self, *bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
        given = [self.assigned(bound) for bound in (*bounds, step) if bound is not None]
        dtype = functools.reduce(self._semantic.integer_promote_impl, [b.dtype for b in given])
        numbers = [bound.handle.data.item() for bound in given]
        for index in self._paced(range(*[0] * (len(bounds) == 1), *numbers), given):
            self.builder.stop_waiting()
            yield _tensor(np.array(index, formats.held_as(dtype)), dtype)

    def _paced(self, indices: range, bounds: list[Any]) -> Iterable[int]:
        return indices

    def _maths(self, function: libdevice.Function, *args: Any) -> Any:
        tensors = [self._semantic.to_tensor(arg) for arg in args]
        result = function(*(arithmetic.values(tensor.handle) for tensor in tensors))
        floats = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating()]
        if result.dtype.kind == "f":
            dtype = floats[0] if floats else tl.float32
        else:
            dtype = tl.int1 if result.dtype == bool else getattr(tl, result.dtype.name)
        data = formats.encode(result, dtype)
        return _tensor(data if any(t.type.is_block() for t in tensors) else data.reshape(()), dtype)

    def _along(self, tree: Any, given: Any, axis: int | None, function: Any, finish: Any) -> Any:
        """Run a reduction or scan along `axis`, or over all. `finish` reshapes each result."""
        tensors = [given] if isinstance(given, tl.tensor) else list(given)
        dtypes, call = [tensor.dtype for tensor in tensors], self.callee(function)
        is_marked = any(undefined.marks(tensor.handle) is not None for tensor in tensors)

        # After the values come the marks of those that are undefined, if any is.
        def apart(tensors: list[Any]) -> trees.Arrays:
            marks = [undefined.marks_or_zeros(each.handle) for each in tensors if is_marked]
            return [each.handle.data for each in tensors] + marks

        def together(arrays: trees.Arrays) -> list[Any]:
            tensors = list(map(_tensor, arrays, dtypes))
            for tensor, marks in zip(tensors, arrays[len(dtypes) :], strict=False):
                undefined.mark(tensor.handle, np.atleast_1d(marks))
            return tensors

        def combine(left: trees.Arrays, right: trees.Arrays) -> trees.Arrays:
            results = call(*together(left), *together(right))
            results = list(map(self.assigned, [results] if len(dtypes) == 1 else results))
            return [np.broadcast_to(array, left[0].shape) for array in apart(results)]

        if (plain := _PLAIN.get(getattr(_plain(function), "fn", None))) and dtypes[0] in _NATIVE:
            combine = functools.partial(trees.plainly, plain)
        arrays = [a.ravel() if axis is None else np.moveaxis(a, axis, 0) for a in apart(tensors)]
        results = together(list(map(finish, tree(arrays, combine))))
        return results[0] if isinstance(given, tl.tensor) else tuple(results)

    def _reduce(
        self, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
    ) -> Any:
        axis, rank = _plain(axis), len((input if isinstance(input, tl.tensor) else input[0]).shape)

        def finish(array: np.ndarray) -> np.ndarray:
            if not keep_dims:
                return array.squeeze(0)
            return array.reshape([1] * rank) if axis is None else np.moveaxis(array, 0, axis)

        return self._along(trees.reduce, input, axis, combine_fn, finish)

    def _scan(self, input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
        axis, order = _plain(axis), slice(None, None, -1 if reverse else 1)

        def scan(arrays: trees.Arrays, combine: trees.Combine) -> trees.Arrays:
            return trees.scan([array[order] for array in arrays], combine)

        return self._along(scan, input, axis, combine_fn, lambda a: np.moveaxis(a[order], 0, axis))
