"""This module reads one launch in a wrapper: its buffers, and the values of its other arguments."""

import ast
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor.launches import Fused
from kernelext.model import Kernel
from kernelext.support.errors import Unavailable

_ARITHMETIC = {"math": math, "max": max, "min": min}
_UNKNOWN_SIZE = "One of its sizes depends on a tensor's values, so no launch can be made up."


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, layout: Any) -> "Layout":
        size, stride = (tuple(map(present, each)) for each in (layout.size, layout.stride))
        return cls(size, stride, present(layout.offset))

    @property
    def extent(self) -> int:
        """Return how many elements of memory it spans."""
        pairs = zip(self.size, self.stride, strict=True)
        return self.offset + 1 + sum((n - 1) * step for n, step in pairs) if all(self.size) else 0

    @property
    def overlaps(self) -> bool:
        reach = 1
        for step, n in sorted(zip(self.stride, self.size, strict=True)):
            if n > 1 and step < reach:
                return True
            reach += (n - 1) * step
        return False


@dataclass(eq=False)
class Buffer:
    """A Buffer is a variable of the cell, and is named after the kernel's parameter."""

    name: str
    dtype: Any
    layout: Layout
    is_written: bool = False
    is_zeroed: bool = False  # a workspace that the kernel expects to find so
    is_number: bool = False  # a tensor of one element on the host, which is passed by value

    def viewed(self, layout: Layout) -> str:
        """Return an expression for this memory in that layout."""
        if self.is_number:
            return f"torch.tensor({self.name}, dtype={self.dtype}, device=device)"
        pairs = zip(layout.size, layout.stride, self.layout.stride, strict=False)
        is_same = layout.size == self.layout.size and all(n == 1 or a == b for n, a, b in pairs)
        if is_same and not layout.offset:
            return self.name
        offset = f", {layout.offset}" * bool(layout.offset)
        return f"{self.name}.as_strided({layout.size}, {layout.stride}{offset})"


def present(size: Any) -> int:
    """Return a size's present value. It may be a number, a SymInt or a SymPy expression."""
    size = size.node.expr if isinstance(size, torch.SymInt) else size
    if not isinstance(size, int):
        size = size.xreplace(hooks.V.graph.sizevars.shape_env.backed_var_to_val)
        if getattr(size, "free_symbols", None):
            raise Unavailable(_UNKNOWN_SIZE)
    return int(size)


def memory(name: str) -> str:
    """Return the buffer whose memory this one is. Each write in place has a name of its own."""
    return str(hooks.V.graph.scheduler.mutation_real_name.get(name, name))


class Call:
    def __init__(self, kernel: Kernel, fused: Fused, wrapper: list[str]) -> None:
        """The call is on the last of the wrapper's lines."""
        self.kernel, self.leaves = kernel, fused.leaves
        self.computed = [out.get_name() for leaf in fused.leaves for out in leaf.get_outputs()]
        self._held = _buffers(fused.code.args)
        self._sizes = _sizes(wrapper)
        statement = ast.parse(wrapper[-1].strip()).body[0]
        call = next(node for node in ast.walk(statement) if isinstance(node, ast.Call))
        self.arguments = [self._argument(each) for each in call.args]
        self.options = {k.arg: self._argument(k.value) for k in call.keywords if k.arg != "stream"}
        passed = hooks.tree_leaves(self.arguments)
        self.buffers = list(dict.fromkeys(each for each in passed if isinstance(each, Buffer)))

    def buffer(self, name: str) -> Buffer | None:
        """Return the argument that has the memory of one of Inductor's buffers, if any does."""
        return self._held.get(name) or self._held.get(memory(name))

    def _argument(self, node: ast.expr) -> Any:
        text = ast.unparse(node)
        if isinstance(node, ast.List | ast.Tuple):
            return [self._argument(each) for each in node.elts]
        if buffer := self._held.get(text.removesuffix(".item()")):
            buffer.is_number = text.endswith(".item()")
            return buffer
        if (value := _value(node, self._sizes)) is None:
            raise Unavailable(f"No value can be made up for its argument `{text}`.")
        return value


def _buffers(args: Any) -> dict[str, Buffer]:
    """Return the buffer for each of Inductor's names. Two parameters may share one."""
    found: dict[str, Buffer] = {}
    for each in args.inplace_buffers.values():
        if hasattr(each, "other_names") and each.other_names[0] not in found:
            layouts = (_described(each.inner_name, name) for name in each.other_names)
            buffer = max(layouts, key=lambda described: described.layout.extent)
            found |= dict.fromkeys(each.other_names, buffer)
    for name, parameter in args.output_buffers.items():
        if isinstance(parameter, str):  # and not a mark that it has been removed
            found.setdefault(name, _described(parameter, name))
    for buffer in found.values():
        buffer.is_written = True
    for name, parameter in args.input_buffers.items():
        found.setdefault(name, _described(parameter, name))
    for each in args.workspace_args:
        layout, is_zeroed = Layout((present(each.count),), (1,)), "ZERO" in each.zero_mode.name
        found[each.outer_name] = Buffer(each.inner_name, each.dtype, layout, True, is_zeroed)
    return found


def _described(parameter: str, name: str) -> Buffer:
    held = hooks.V.graph.get_buffer(name)
    layout = Layout.of(held.get_layout())
    if layout.offset or layout.overlaps:  # which `copy_` couldn't fill
        layout = Layout((layout.extent,), (1,))
    return Buffer(parameter, held.get_dtype(), layout)


def _sizes(wrapper: list[str]) -> dict[str, Any]:
    """Return the present value of each symbol, and of each size that the wrapper works out."""
    symbols = hooks.V.graph.sizevars.shape_env.backed_var_to_val
    known = {str(symbol): int(value) for symbol, value in symbols.items() if value.is_integer}
    for line in wrapper if known else ():
        name, _, expression = line.strip().partition(" = ")
        if name.isidentifier() and (name.endswith("numel") or name.startswith("ps")):
            known[name] = _value(ast.parse(expression).body[0].value, known)  # type: ignore[attr-defined]
    return known


def _value(node: ast.expr, known: dict[str, Any]) -> Any:
    names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    if any(known.get(name) is None for name in names - _ARITHMETIC.keys()):
        return None
    return eval(ast.unparse(node), dict(_ARITHMETIC), known)


def written(argument: Any) -> str:
    """Return an argument as the cell writes it."""
    if isinstance(argument, list):
        return f"[{', '.join(map(written, argument))}]"
    return argument.name if isinstance(argument, Buffer) else repr(argument)
