"""This module gets each graph's generated code, and joins it all into a trace's stages."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelext.analysis import saved
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import listing
from kernelext.backends.torch.inductor.package import Package
from kernelext.model import Edge, Finding, Kernel, Links, Node, Origin, Stage, Stages
from kernelext.model.source import cell_lines
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target, resolve
from kernelext.worker import helper

Note = tuple[str, tuple[int, ...]]  # a message, and the tags of what it is about

_GENERATE = "kernelext.backends.torch.helper.generate:generate"
_COMPILE = "kernelext.backends.torch.helper.compile_triton:compile_kernel"


@dataclass
class Graph:
    """A Graph is one of Dynamo's graphs. A tag is an index into its `origins` and `groups`."""

    groups: tuple[tuple[str, ...], ...]
    fx: Stage
    differentiable: bool
    package: Package
    backward: bool  # whether its backward pass is part of the cell
    caveats: tuple[Note, ...]  # for a target other than the device that its tensors are on
    backward_tags: frozenset[int] = frozenset()  # if torch.func put a backward pass in it
    origins: tuple[Origin, ...] = ()
    inputs: tuple[str, ...] = ()
    runs: int = 0  # a function's graph may run many times from one line
    outputs: tuple[str, ...] = ()  # labels, where the cell or a transformation gave any
    # By the id of a hand-written kernel's launch: each line of that kernel, and its origin.
    written: dict[int, list[tuple[str, Origin]]] = dataclasses.field(default_factory=dict)
    # By target: the code that an Executable is running, which needn't be generated again.
    running: dict[str, list["Generated"]] = dataclasses.field(default_factory=dict)

    def noting_backward(self, outputs: Any) -> Any:
        """A cell that calls `backward()` on these outputs has a backward graph without --grad."""
        for output in hooks.tree_leaves(outputs) if self.differentiable else ():
            if getattr(output, "grad_fn", None) is not None:
                output.grad_fn.register_prehook(lambda _: setattr(self, "backward", True))
        return outputs

    def placed(self, origins: tuple[Origin, ...]) -> tuple[Origin, ...]:
        return tuple(self.origins[origin.id] for origin in origins)

    def links(self, links: Links, offset: int = 0) -> dict[int, tuple[Origin, ...]]:
        return {line + offset: self.placed(origins) for line, origins in links.items()}

    def with_origins(self, kernel: Kernel) -> Kernel:
        links, origins = self.links(kernel.links), self.placed(kernel.origins)
        backward = kernel.backward or self.is_backward(kernel.origins)
        return dataclasses.replace(kernel, links=links, origins=origins, backward=backward)

    def is_backward(self, tags: tuple[Origin, ...]) -> bool:
        return bool(tags) and all(tag.id in self.backward_tags for tag in tags)

    def failure(self, generated: "Generated") -> tuple[int | None, str]:
        """Return the line and reason of a failure, with inputs named as the user names them."""
        message, tags = generated.failure or ("", ())
        for node in generated.stages["aten"].terminals:
            message = message.replace(f"`{node.name}`", f"`{_label(node, self)}`")
        return next(iter(cell_lines(self.origins[tag] for tag in tags)), None), message


@dataclass
class Generated:
    """This is what Inductor made of one ATen graph, with tags in place of origins."""

    backward: bool
    stages: dict[str, Stage]
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    notes: list[Note] = dataclasses.field(default_factory=list)
    failure: Note | None = None
    missing: list[Finding] = dataclasses.field(default_factory=list)  # optional hooks


class InductorRecipe:
    def __init__(self, graphs: list[Graph], target: Target) -> None:
        self._graphs, self.target = graphs, target
        backward = ["aten_backward", "saved"] * any(graph.backward for graph in graphs)
        self.stage_names = ("aten", *backward, "inductor", "wrapper")
        to_generate = [graph for graph in graphs if target.name not in graph.running]
        self.findings = [Finding("approximate", None, note) for note in _caveats(to_generate)]

    @cached_property
    def _parts(self) -> list[tuple[Graph, Generated]]:
        """Return the graphs' code in the order of running: backward graphs last, in reverse."""
        if self.target.kind == "tpu":
            raise Unavailable("Inductor has no TPU back end. JAX cells can be lowered for tpu.")
        parts = []
        for number, graph in enumerate(self._graphs, 1):
            which = f" (graph {number} of {len(self._graphs)})" * (len(self._graphs) > 1)
            progress.step(f"Generating code with Inductor{which}")
            request = (graph.package, self.target, graph.backward)
            made = graph.running.get(self.target.name) or helper.cached(_GENERATE, *request)
            parts += [(graph, each) for each in made if graph.backward or not each.backward]
        for graph, generated in parts:
            self.findings += [each for each in generated.missing if each not in self.findings]
            elsewhere = graph.package.traced_on != self.target.device_type
            for message, tags in [*generated.notes, *graph.caveats * elsewhere]:
                self._find("approximate", [graph.origins[tag] for tag in tags], message)
        return [p for p in parts if not p[1].backward] + [p for p in parts[::-1] if p[1].backward]

    def stage(self, name: str) -> Stage:
        parts = self._parts
        if name == "saved":
            return saved.within(self.whole(), listing.is_view)
        if name.startswith("aten"):
            parts = [part for part in parts if part[1].backward == (name == "aten_backward")]
            stages = [generated.stages["aten"] for _, generated in parts]
        else:
            self._require_code()
            stages = [generated.stages[name] for _, generated in parts]
        stages = [
            _as_backward(s) if g.backward else s for s, (_, g) in zip(stages, parts, strict=True)
        ]
        titles = [self._title(graph, g.backward and name != "aten_backward") for graph, g in parts]
        return join(name, [graph for graph, _ in parts], stages, titles)

    def kernels(self) -> tuple[Kernel, ...]:
        self._require_code()
        placed = [self._placed(k, graph) for graph, made in self._parts for k in made.kernels]
        if tuned := [k for k in placed if k.launch and k.launch.candidates > 1]:
            which = tuned[0].name if len(tuned) == 1 else f"{len(tuned)} kernels"
            message = f"The device times several block sizes for {which}. Shown: the first."
            self._find("approximate", tuned[0].origins if len(tuned) == 1 else (), message)
        return _with_repeats_merged(placed)

    def whole(self) -> Stage:
        """Return the ATen graphs, forward and backward, as one stage."""
        forward = self.stage("aten")
        has_backward = "aten_backward" in self.stage_names
        return _both(forward, self.stage("aten_backward")) if has_backward else forward

    def kernel_graph(self) -> Stage:
        return self.stage("kernels")

    def on(self, target: str) -> "InductorRecipe":
        return InductorRecipe(self._graphs, resolve(target, "torch"))

    def _placed(self, kernel: Kernel, graph: Graph) -> Kernel:
        kernel = graph.with_origins(kernel)
        if kernel.language != "triton":
            return kernel
        if not kernel.links:
            kernel = _with_written_links(kernel, graph)
        last = ["amdgcn"] if self.target.kind == "rocm" else ["ptx", "sass"]
        stages = Stages(["ttir", "ttgir", "llvm", *last], functools.partial(self._compiled, kernel))
        return dataclasses.replace(kernel, stages=stages)

    def _compiled(self, kernel: Kernel, name: str) -> Stage:
        progress.step(f"Compiling {kernel.name} with Triton")
        stages, resources = helper.cached(_COMPILE, kernel.text, self.target)
        if resources.spills:
            message = f"{kernel.name} spills {resources.spills} registers to memory."
            self._find("spill", kernel.origins, message)
        text, lines = stages[name]
        links = {n: kernel.links[line] for n, line in lines.items() if line in kernel.links}
        language = "mlir" if name.startswith("tt") else name
        return Stage(name, language, text, links, resources=resources)

    def _find(self, kind: str, origins: Sequence[Origin], message: str) -> None:
        finding = Finding(kind, next(iter(cell_lines(origins)), None), message)
        if finding not in self.findings:
            self.findings.append(finding)

    def _require_code(self) -> None:
        for graph, generated in self._parts:
            if generated.failure:
                line, message = graph.failure(generated)
                raise Unavailable(f"Line {line}: {message}" if line else message)

    def _title(self, graph: Graph, backward: bool) -> str:
        number = next(n for n, other in enumerate(self._graphs, 1) if other is graph)
        words = [f"graph {number}"] * (len(self._graphs) > 1) + ["backward"] * backward
        return ", ".join(words)


def _as_backward(stage: Stage) -> Stage:
    nodes = tuple(dataclasses.replace(node, backward=True) for node in stage.nodes)
    return dataclasses.replace(stage, nodes=nodes)


def _both(forward: Stage, backward: Stage) -> Stage:
    """Join a forward and a backward graph. AOTAutograd gives a saved value one name in both."""

    def key(node: Node) -> tuple[str, ...]:
        return (*(part for part in node.group[:1] if part.startswith("graph ")), node.name)

    made = {key(n): n.id for n in (*forward.terminals, *forward.nodes) if n.op != "output"}
    taken = {n.id: made[key(n)] for n in backward.terminals if n.op == "input" and key(n) in made}
    first, kept = len(forward.nodes) + len(forward.terminals), set(taken.values())

    def moved(node: Node) -> Node:
        edges = tuple(Edge(taken.get(at, at + first), output) for at, output in node.inputs)
        return dataclasses.replace(node, id=node.id + first, inputs=edges, backward=True)

    ends = [n for n in forward.terminals if n.op != "output" or n.inputs[0].node not in kept]
    ends += [moved(node) for node in backward.terminals if node.id not in taken]
    nodes = (*forward.nodes, *map(moved, backward.nodes))
    return dataclasses.replace(forward, nodes=nodes, terminals=tuple(ends))


def _with_repeats_merged(kernels: list[Kernel]) -> tuple[Kernel, ...]:
    """Give the same library call in each of a model's layers one row, with a line for each call."""
    rows: dict[object, list[Kernel]] = collections.defaultdict(list)
    for index, k in enumerate(kernels):
        same = (k.name, k.backward, k.lines, k.bytes_read, k.bytes_written)
        rows[same if k.language == "library" else index].append(k)
    return tuple(
        dataclasses.replace(
            calls[0],
            text="\n".join(call.text for call in calls),
            links={line: call.origins for line, call in enumerate(calls, 1)},
            origins=tuple(dict.fromkeys(origin for call in calls for origin in call.origins)),
            calls=len(calls),
        )
        if len(calls) > 1
        else calls[0]
        for calls in rows.values()
    )


def _with_written_links(kernel: Kernel, graph: Graph) -> Kernel:
    """Link a hand-written kernel's lines. Inductor copies them, so they are found by their text."""
    links: dict[int, tuple[Origin, ...]] = {}
    for launch in kernel.origins:
        pending = collections.defaultdict(list)
        for text, origin in reversed(graph.written.get(launch.id, [])):
            pending[text].append(origin)
        for number, text in enumerate(kernel.text.split("\n"), 1):
            if pending[text.strip()]:
                links[number] = (*links.get(number, ()), pending[text.strip()].pop())
    inside = dict.fromkeys(origin for origins in links.values() for origin in origins)
    return dataclasses.replace(kernel, links=links, origins=(*kernel.origins, *inside))


def _caveats(graphs: list[Graph]) -> list[str]:
    notes = []
    if left_out := {name for graph in graphs for name in graph.package.settings.left_out}:
        notes.append(f"Generated without these Inductor options: {', '.join(sorted(left_out))}.")
    if any(graph.package.symbolic and graph.package.aten for graph in graphs):
        notes.append("Stages after fx are generated for the present sizes of dynamic dimensions.")
    return notes


def join(
    name: str, graphs: Sequence[Graph], parts: Sequence[Stage], titles: Sequence[str] = ()
) -> Stage:
    """Join several graphs' versions of a stage into one, with real origins in place of tags."""
    titles = titles or [f"graph {n}" * (len(parts) > 1) for n in range(1, len(parts) + 1)]
    lines: list[str] = []
    links: dict[int, tuple[Origin, ...]] = {}
    nodes: list[Node] = []
    terminals: list[Node] = []
    for graph, part, title in zip(graphs, parts, titles, strict=True):
        lines += [""] * bool(lines) + [f"# {title}"] * bool(title)
        first_id = len(nodes) + len(terminals)
        links |= graph.links(part.links, len(lines))
        outer = (title,) * bool(title)
        moved = [_moved(n, graph, outer, first_id, len(lines)) for n in part.nodes + part.terminals]
        ends = [at for at, node in enumerate(moved) if node.op == "output"]
        is_backward = name == "aten_backward" or any(node.backward for node in part.nodes)
        if len(ends) == len(graph.outputs) and not is_backward:
            for at, label in zip(ends, graph.outputs, strict=True):
                moved[at] = dataclasses.replace(moved[at], name=label or moved[at].name)
        nodes += moved[: len(part.nodes)]
        terminals += moved[len(part.nodes) :]
        lines += part.text.split("\n")
    return Stage(name, "python", "\n".join(lines), links, tuple(nodes), tuple(terminals))


def _moved(node: Node, graph: Graph, outer: tuple[str, ...], first_id: int, offset: int) -> Node:
    # A body's nodes stay with the operator that calls it, whatever module they came from.
    in_module = node.origins and not node.group and not node.opens
    return dataclasses.replace(
        node,
        id=node.id + first_id,
        name=_label(node, graph),
        details=() if node.op in ("input", "output") else node.details,
        inputs=tuple(Edge(edge.node + first_id, edge.output) for edge in node.inputs),
        after=tuple(earlier + first_id for earlier in node.after),
        group=(*outer, *(graph.groups[node.origins[0].id] if in_module else node.group)),
        origins=graph.placed(node.origins),
        flops=node.flops and node.flops * graph.runs,
        nbytes=node.nbytes * graph.runs,
        runs=node.runs and graph.runs,
        backward=node.backward or graph.is_backward(node.origins),
        text_line=node.text_line and node.text_line + offset,
    )


def _label(node: Node, graph: Graph) -> str:
    details = dict(node.details) if node.op in ("input", "output") else {}
    if "gradient of" in details:
        return f"grad {graph.inputs[int(details['gradient of'])]}"
    return graph.inputs[int(details["position"])] if "position" in details else node.name
