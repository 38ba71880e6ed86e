"""This module records Dynamo's graphs, once for each place that the cell runs them from."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch.inductor import listing, serialize, tags
from kernelext.backends.torch.inductor.package import package
from kernelext.backends.torch.inductor.recipe import Graph
from kernelext.backends.torch.triton import written
from kernelext.cell.reach import Reach
from kernelext.cell.sources import Frame, Sources

BACKWARD = "kernelext_backward"  # the key in the meta of a node that torch.func made
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OPTIMIZER = (
    "The optimizer took the path for where its tensors are. On a GPU it uses foreach kernels."
)
_ASKS_DEVICE = {"is_cuda", "is_cpu", "is_mps"}
_BRANCHES = "Your code asks where a tensor is, and took the branch for where it really is."
_TRANSFER = "Work after this move to the CPU is shown on the target too."


class Graphs:
    def __init__(self, sources: Sources, reach: Reach, labels: dict[int, str], grad: bool) -> None:
        self.found: list[Graph] = []
        self.inputs: dict[str, None] = {}
        self.sources, self._labels, self._grad = sources, labels, grad
        asks = reach.mentions & _ASKS_DEVICE or {"device", "type"} <= reach.mentions
        self._caveats = ((_BRANCHES, ()),) if asks else ()
        # Dynamo wraps a NumPy array in a tensor of its own.
        self._by_address = {f.value.ctypes.data: f.label for f in reach.arrays["numpy"].values()}

    def read(self, module: Any, arguments: list[Any]) -> "Compiled":
        """Read a new graph, and tag its operations. This must be called from a Dynamo back end."""
        frames = {node: frames_of(node) for node in tags.operations(module)}
        for tag, node in enumerate(frames):
            tags.assign(node, [tag])
        outputs = listing.values(module.graph.output_node())
        differentiable = any(getattr(value, "requires_grad", False) for value in outputs)
        unplaced = Graph(
            groups=tuple(map(_module_path, frames)),
            fx=listing.read(module, listing.positions(serialize.all_inputs(module, arguments))),
            differentiable=differentiable,
            package=package(module, arguments),
            backward=self._grad and differentiable,
            caveats=_caveats(frames) + (() if self.found else self._caveats),
            backward_tags=frozenset(t for t, node in enumerate(frames) if node.meta.get(BACKWARD)),
        )
        return Compiled(module, frames, unplaced)

    def place(
        self, compiled: "Compiled", arguments: list[Any], callers: tuple[Frame, ...]
    ) -> Graph:
        """Link a graph to one call of it. A function's graph may be called from several lines."""
        inputs = serialize.all_inputs(compiled.module, arguments)
        labels = [self._label(value) for value in inputs.values()]
        key = (callers, *labels)
        if key not in compiled.uses:
            self.inputs.update(dict.fromkeys(filter(None, labels)))
            # A value that crosses a graph break has only Dynamo's name for it: `l_y_` is `y`.
            names = [re.sub(r"^[lg]_+|_$", "", node.name) for node in inputs]
            graph = compiled.uses[key] = dataclasses.replace(
                compiled.unplaced,
                origins=tuple(self._origin(*callers, *own) for own in compiled.frames.values()),
                inputs=tuple(label or name for label, name in zip(labels, names, strict=True)),
                written={},
            )
            for origin, (node, own) in zip(graph.origins, compiled.frames.items(), strict=True):
                if written.is_launch(node):
                    graph.written[origin.id] = [
                        (text, self._origin(*callers, *own, (filename, line)))
                        for text, filename, line in written.source_lines(node)
                    ]
            self.found.append(graph)
        compiled.uses[key].runs += 1
        return compiled.uses[key]

    def _origin(self, *frames: Frame) -> Any:
        return self.sources.origin(self.sources.places(frames))

    def _label(self, value: Any) -> str | None:
        on_host = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        if id(value) not in self._labels and on_host and self._by_address:
            return self._by_address.get(value.data_ptr())
        return self._labels.get(id(value))


@dataclasses.dataclass
class Compiled:
    module: Any
    frames: dict[Any, list[Frame]]  # of each operation, from the function that Dynamo compiled
    unplaced: Graph
    uses: dict[tuple[Any, ...], Graph] = dataclasses.field(default_factory=dict)
    function: Any = None  # what Inductor compiled it to, if it did

    def run(
        self, graph: Graph, arguments: list[Any], on_error: Callable[[list[Frame]], None]
    ) -> Any:
        """Run the graph with no compiler, so that the cell can go on past a graph break."""
        frames = self.frames

        class Eager(torch.fx.Interpreter):
            def run_node(self, node: Any) -> Any:
                if written.is_launch(node) and graph.package.traced_on != "cuda":
                    return None  # only a GPU could run it; `capture` makes a finding of that
                try:
                    return super().run_node(node)
                except Exception:
                    on_error(frames.get(node, []))
                    raise

        eager = Eager(self.module)
        eager.extra_traceback = False  # the user's exception keeps its own message
        return graph.noting_backward(eager.run(*arguments))


def frames_of(node: Any) -> list[Frame]:
    return [(name, int(line)) for name, line in _FRAME.findall(node.meta.get("stack_trace") or "")]


def _caveats(frames: dict[Any, list[Frame]]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """List what would differ with the tensors on another device, each with its operation's tag."""
    found: dict[str, tuple[int, ...]] = {}
    for tag, (node, own) in enumerate(frames.items()):
        if any("/torch/optim/" in filename for filename, _ in own):
            found.setdefault(_OPTIMIZER, (tag,))
        elif _moves_to_host(node):
            found.setdefault(_TRANSFER, (tag,))
    return tuple(found.items())


def _moves_to_host(node: Any) -> bool:
    """Tell a real move to the host from `x.to(y.device)`, which on the CPU looks much the same."""
    if node.target != "to":
        return bool(node.target == "cpu")
    given = [each for each in (*node.args[1:], *node.kwargs.values()) if str(each) == "cpu"]
    is_elsewhere = any(not value.is_cpu for value in listing.values(node.args[0]))
    return any(isinstance(each, str) or is_elsewhere for each in given)


def _module_path(node: Any) -> tuple[str, ...]:
    """Name each module around a node as its parent names it: ("model", "h[0]", "attn")."""
    path, parent = ["backward"] * bool(node.meta.get(BACKWARD)), ""
    for key, (source, _) in (node.meta.get("nn_module_stack") or {}).items():
        name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
        name = re.sub(r"\._modules\['(\w+)'\]", r".\1", name)
        name = re.sub(r"\.(\d+)\b", r"[\1]", name)
        call = re.search(r"@(\d+)$", key)  # Dynamo's mark for a module's further calls
        label = name.removeprefix(parent).lstrip(".") or name
        path.append(f"{label} #{int(call[1]) + 1}" if call else label)
        parent = name
    return tuple(path)
