"""This module finds the buffers in which Inductor keeps each value of an ATen graph."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.editing.helper import reductions
from kernelext.backends.torch.editing.helper.call import Layout, memory
from kernelext.backends.torch.editing.helper.values import Value

# A "destination" is a copy that an operator then writes into. A convolution is "unbiased" when a
# library has computed it, and has left its bias to a kernel.
Role = Literal["value", "destination", "unbiased"]


class Form(NamedTuple):
    """A Form is one way to get a value from buffers. `formula` has a field for each of them."""

    names: tuple[str, ...]
    layouts: tuple[Any, ...]
    formula: str = "{0}"
    role: Role = "value"
    factor: str = ""  # which is 1 if a kernel has written the right counts

    @classmethod
    def of(cls, buffers: list[Any], formula: str = "{0}", role: Role = "value") -> "Form":
        names = tuple(each.get_name() for each in buffers)
        return cls(names, tuple(each.get_layout() for each in buffers), formula, role)

    def views(self, buffers: list[Any]) -> list[str]:
        """Return an expression for each of its buffers, given the cell's variables for them."""
        return [b.viewed(Layout.of(at)) for b, at in zip(buffers, self.layouts, strict=True)]


Forms = dict[Value, list[Form]]


@dataclass
class _Lowered:
    """This is what became of one node."""

    results: list[Any] = field(default_factory=list)
    buffers: list[Any] = field(default_factory=list)  # those that were made meanwhile


class Holders:
    def __init__(self) -> None:
        self._nodes: dict[Any, dict[Any, _Lowered]] = collections.defaultdict(dict)  # by graph
        self._copies: dict[int, list[tuple[Any, Any]]] = collections.defaultdict(list)
        self.forms = functools.cache(self._forms)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        def run_node(run: Any, graph: Any, node: Any) -> Any:
            first, lowered = len(graph.buffers), self._nodes[graph].setdefault(node, _Lowered())
            lowered.results.append(result := run(graph, node))
            lowered.buffers = graph.buffers[first:]
            return result

        def call_function(call: Any, graph: Any, *args: Any) -> Any:
            """Keep this result too, as `run_node` may return a copy of it with other strides."""
            result = call(graph, *args)
            if lowered := self._nodes[graph].get(graph.current_node):
                lowered.results[:] = [result]
            return result

        def copy_input(source: Any, copy: Any = hooks.ExternKernel.copy_input) -> Any:
            self._copies[id(_unboxed(source))].append((_unboxed(source), result := copy(source)))
            return result

        wrappers = {
            "GraphLowering.run_node": run_node,
            "GraphLowering.call_function": call_function,
        }
        with (
            hooks.EDITING.wrapping(wrappers),
            hooks.EDITING.replacing({"ExternKernel.copy_input": staticmethod(copy_input)}),
        ):
            yield

    def _forms(self, graph: Any) -> Forms:
        forms: Forms = collections.defaultdict(list)
        versions: dict[str, str] = {}  # the latest write to each buffer's memory
        for node, lowered in self._nodes[graph].items():
            made = [buffer.get_name() for buffer in lowered.buffers]
            versions |= {memory(name): name for name in made}
            for value, result in _results(node, lowered):
                for held in self._with_copies(result):
                    if _is_stored(held) and held.get_dtype() == value.example.dtype:
                        name, form = held.get_name(), Form.of([held])
                        latest = versions.get(name, name)
                        forms[value].append(form._replace(names=(latest,)))
                        if name != latest and name in made and value.at is None:
                            forms[value.args[0]].append(form._replace(role="destination"))
            for value, form in _on_the_way(Value(node), lowered):
                forms[value].append(form)
        return forms

    def _with_copies(self, result: Any) -> Iterator[Any]:
        yield (held := _unboxed(result))
        for _, copy in self._copies.get(id(held), ()):
            yield from self._with_copies(copy)


def _results(node: Any, lowered: _Lowered) -> Iterator[tuple[Value, Any]]:
    for result in lowered.results:
        several = isinstance(result, list | tuple)
        for at, each in enumerate(result if several else [result]):
            value = Value(node, at) if several else Value.of(node)
            if isinstance(each, hooks.IRNode) and torch.is_tensor(value.example):
                yield value, each


def _unboxed(result: Any) -> Any:
    while isinstance(result, hooks.MutableBox):
        result = result.data
    return result


def _is_stored(held: Any) -> bool:
    return isinstance(held, hooks.Buffer | hooks.ReinterpretView) and held.has_tensor_output()


def _on_the_way(value: Value, lowered: _Lowered) -> Iterator[tuple[Value, Form]]:
    """Yield what an operator's lowering has stored besides its result."""
    result, made = _unboxed(lowered.results[0]), lowered.buffers
    if value.op == "cat" and isinstance(result, hooks.ConcatKernel):
        for piece, part in zip(value.args[0], result.inputs, strict=False):
            yield piece, Form.of([_unboxed(part)])
    elif value.op == "convolution" and value.args[2] is not None:
        called = (b for b in made if isinstance(b, hooks.ExternKernel) and b.has_tensor_output())
        for buffer in (b for b in called if len(b.get_size()) == value.example.ndim):
            yield value, Form.of([buffer], role="unbiased")
    elif value.op in ("cumsum", "cumprod") and isinstance(result, hooks.ExternKernel):
        # Before a library's scan, its input is cast to the result's dtype.
        for buffer in (b for b in made if not isinstance(b, hooks.ExternKernel)):
            yield value.args[0], Form.of([buffer], role="destination")
    for each in reductions.formulas(value.node, made):
        yield each.value, Form.of(each.buffers, each.text)._replace(factor=each.factor)
