"""This module records Dynamo's graphs, once for each place that the cell runs them from."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.eager.recorder import Recorder
from kernelext.backends.torch.eager.sites import Site, chained, roles
from kernelext.backends.torch.inductor import listing, serialize, tags
from kernelext.backends.torch.inductor.package import package
from kernelext.backends.torch.on_target.stand_ins import contents
from kernelext.backends.torch.parts import Graph
from kernelext.backends.torch.sharding import placements
from kernelext.backends.torch.timeline import Timeline
from kernelext.backends.torch.triton import written
from kernelext.cell.reach import Reach
from kernelext.cell.sources import Frame
from kernelext.model import Module

BACKWARD = "kernelext_backward"  # the key in the meta of a node that torch.func made
_FRAME = re.compile(r'File "(.*)", line (\d+)(?:, in (\w+))?')


class Graphs:
    def __init__(
        self,
        timeline: Timeline,
        reach: Reach,
        grad: bool,
        recorder: Recorder | None = None,
        is_real: bool = True,
    ) -> None:
        """`is_real` says that the cell's tensors are on the target's own device."""
        self.found: list[Graph] = []
        self.recorder = recorder
        self.timeline, self.is_real, self._grad = timeline, is_real, grad
        # Dynamo wraps a NumPy array in a tensor of its own.
        self._by_address = {f.value.ctypes.data: f.label for f in reach.arrays["numpy"].values()}

    def read(self, module: Any, arguments: list[Any]) -> "Compiled":
        """Read a new graph, and tag its operations. This must be called from a Dynamo back end."""
        frames = {node: frames_of(node) for node in tags.operations(module)}
        functions = [_functions(node) for node in frames]
        for tag, node in enumerate(frames):
            tags.assign(node, [tag])
        self.timeline.has_autocast |= torch.is_autocast_enabled(self.timeline.target.device_type)
        self.timeline.has_autocast |= any(
            node.target is hooks._enter_autocast and node.args[2] for node in frames
        )
        outputs = listing.values(module.graph.output_node())
        differentiable = any(getattr(value, "requires_grad", False) for value in outputs)
        unplaced = Graph(
            groups=tuple(map(_module_path, frames)),
            fx=listing.read(module, listing.positions(serialize.all_inputs(module, arguments))),
            shardings=tuple(
                map(placements.words, serialize.all_inputs(module, arguments).values())
            ),
            differentiable=differentiable,
            package=package(module, arguments, self.timeline.target, self.is_real),
            backward=self._grad and differentiable,
            backward_tags=frozenset(t for t, node in enumerate(frames) if node.meta.get(BACKWARD)),
        )
        self.timeline.shards.has_collectives |= bool(unplaced.package.groups)
        return Compiled(module, frames, functions, unplaced)

    def place(
        self, compiled: "Compiled", arguments: list[Any], callers: tuple[Frame, ...]
    ) -> Graph:
        """Link a graph to one call of it. A function's graph may be called from several lines."""
        timeline, inputs = self.timeline, serialize.all_inputs(compiled.module, arguments)
        labels = [self._label(value) for value in inputs.values()]
        running = timeline.sites.here().functions
        phases = tuple(
            timeline.phases.of(running | own, _table(node, inputs))
            for node, own in zip(compiled.frames, compiled.functions, strict=True)
        )
        key = (callers, phases, *labels)
        if key not in compiled.uses:
            # A value that crosses a graph break has only Dynamo's name for it: `l_y_` is `y`.
            names = [
                placements.name_of_mesh(value) or re.sub(r"^[lg]_+|_$", "", node.name)
                for node, value in inputs.items()
            ]
            graph = compiled.uses[key] = dataclasses.replace(
                compiled.unplaced,
                phases=phases,
                inputs=tuple(label or name for label, name in zip(labels, names, strict=True)),
            )
            timeline.add(graph, False)
            timeline.inputs.update(dict.fromkeys(filter(None, labels)))
            self._link(graph, compiled, callers)
            self.found.append(graph)
        compiled.uses[key].runs += 1
        timeline.ledger.called(compiled.uses[key], inputs.values(), compiled.unplaced.backward)
        return compiled.uses[key]

    def noting_backward(self, graph: Graph, outputs: Any) -> Any:
        """A cell that calls `backward()` on these outputs has a backward graph without --grad."""
        timeline = weakref.ref(self.timeline)  # a timed run's outputs may outlive it

        def note(_: Any) -> None:
            if present := timeline():
                present.add(graph, True)

        self.timeline.ledger.returned(hooks.tree_leaves(outputs))
        for output in hooks.tree_leaves(outputs) if graph.differentiable else ():
            if getattr(output, "grad_fn", None) is not None:
                output.grad_fn.register_prehook(note)
                if self.recorder and placements.is_dtensor(type(output)):
                    output.register_hook(functools.partial(placements.as_traced, output.placements))
        return outputs

    def _link(self, graph: Graph, compiled: "Compiled", callers: tuple[Frame, ...]) -> None:
        timeline = self.timeline
        places = [(node, (*callers, *own)) for node, own in compiled.frames.items()]
        inside = functools.cache(functools.partial(chained, timeline.sites.here().modules))
        graph.origins = tuple(
            timeline.origin(listing.op_name(node), frames, inside(_modules(node)))
            for node, frames in places
        )
        for origin, phase, (node, frames) in zip(graph.origins, graph.phases, places, strict=True):
            if written.is_launch(node):
                lines = written.source_lines([written.jit_function(node)])
                site = Site(frames, modules=origin.modules)
                graph.written[origin.id] = timeline.kernel_lines(lines, site)
            elif phase == "optimizer":
                timeline.depends("kind", frames, "its optimizer took that device's path")
            elif not timeline.target.card and _names_the_host(node):
                timeline.depends("kind", frames, "it names the CPU, which is the host elsewhere")
            elif node.target is hooks._enter_autocast and (self.found or callers):
                timeline.depends("kind", frames, "that device's autocast spans a graph break")

    def _label(self, value: Any) -> str | None:
        on_host = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
        labels = self.timeline.labels
        if id(value) not in labels and on_host and self._by_address and not contents(value):
            return self._by_address.get(value.data_ptr())
        return labels.get(id(value))


@dataclasses.dataclass
class Compiled:
    module: Any
    frames: dict[Any, list[Frame]]  # of each operation, from the function that Dynamo compiled
    functions: list[frozenset[str]]  # of each operation, as in a Site
    unplaced: Graph
    uses: dict[tuple[Any, ...], Graph] = dataclasses.field(default_factory=dict)
    function: Any = None  # what Inductor compiled it to, if it did

    def run(
        self, graphs: Graphs, arguments: list[Any], on_error: Callable[[list[Frame]], None]
    ) -> Any:
        """Run the graph with no compiler, so that the cell can go on past a graph break."""
        eager = interpreter(self.module, self.frames, on_error)
        recorder = graphs.recorder
        if recorder is None:
            return eager.run(*arguments)
        with recorder.covering(arguments, self.unplaced.differentiable) as given:
            return eager.run(*given)


def interpreter(
    module: Any,
    frames: dict[Any, list[Frame]],
    on_error: Callable[[list[Frame]], None],
) -> Any:
    """Return what runs a graph eagerly. `on_error` gets the frames of an operation that raises."""

    class Eager(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            try:
                return super().run_node(node)
            except Exception:
                on_error(frames.get(node, []))
                raise

    eager = Eager(module)
    eager.extra_traceback = False  # the user's exception keeps its own message
    return eager


def frames_of(node: Any) -> list[Frame]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return [(filename, int(line)) for filename, line, _ in found]


def _functions(node: Any) -> frozenset[str]:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return frozenset(role for filename, _, name in found for role in roles(filename, name))


def _table(node: Any, inputs: dict[Any, Any]) -> int | None:
    """Identify the embedding table that an operation reads, if it is such a lookup."""
    if node.target is not torch.nn.functional.embedding or len(node.args) < 2:
        return None
    table = inputs.get(node.args[1])
    return None if table is None else table.untyped_storage()._cdata


def _names_the_host(node: Any) -> bool:
    """Tell a real move to the host from `x.to(y.device)`, which on the CPU looks much the same."""
    given = (*node.args[1:], *node.kwargs.values()) if node.target == "to" else ()
    return bool(node.target == "cpu") or any(isinstance(x, str) and x == "cpu" for x in given)


def _modules(node: Any) -> tuple[Module, ...]:
    stack = (node.meta.get("nn_module_stack") or {}).values()
    return tuple(_module(source, getattr(kind, "__name__", kind)) for source, kind in stack)


@functools.lru_cache(maxsize=4096)
def _module(source: str, kind: str) -> Module:
    name = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
    name = re.sub(r"\.(?:_modules|__dict__\['_modules'\])\['(\w+)'\]", r".\1", name)
    return Module(re.sub(r"\.(\d+)\b", r"[\1]", name), kind.rpartition(".")[2])


def _module_path(node: Any) -> tuple[str, ...]:
    """Name each module around a node as its parent names it: ("model", "h[0]", "attn")."""
    path, parent = ["backward"] * bool(node.meta.get(BACKWARD)), ""
    for key, (name, _) in zip(node.meta.get("nn_module_stack") or {}, _modules(node), strict=True):
        call = re.search(r"@(\d+)$", key)  # Dynamo's mark for a module's further calls
        label = name.removeprefix(parent).lstrip(".") or name
        path.append(f"{label} #{int(call[1]) + 1}" if call else label)
        parent = name
    return tuple(path)
