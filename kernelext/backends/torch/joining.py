"""This module joins the stages and kernels of a cell's parts into those of the whole cell."""

import collections
import dataclasses
from collections.abc import Sequence

from kernelext.analysis.launches import ROW
from kernelext.backends.torch.parts import Generated, Graph, Part, Stretch
from kernelext.model import Edge, Kernel, Node, Origin, Stage


def title(order: Sequence[tuple[Part, bool]], part: Part, backward: bool = False) -> str:
    """Name a part as in "graph 2 (decode), backward". A cell's only part needs no name."""
    parts = list(dict.fromkeys(each for each, _ in order))
    alike = [each for each in parts if type(each) is type(part)]
    name = f"{'graph' if isinstance(part, Graph) else 'eager'} {alike.index(part) + 1}"
    phases = set(part.phases)
    name += f" ({phases.pop()})" if len(phases) == 1 and None not in phases else ""
    return ", ".join([name] * (len(parts) > 1) + ["backward"] * backward)


def first_stage(order: Sequence[tuple[Part, bool]], is_eager: bool) -> Stage:
    """Return Dynamo's graphs as the stage `fx`, or else the eager operators as the stage `aten`."""
    if is_eager:
        stretches = [part for part, _ in order if isinstance(part, Stretch)]
        return join("aten", stretches, [part.recorded.stages["aten"] for part in stretches])
    graphs = [part for part, backward in order if isinstance(part, Graph) and not backward]
    titles = [title(order, graph) * (len(graphs) > 1) for graph in graphs]
    return join("fx", graphs, [graph.fx for graph in graphs], titles)


def join(
    name: str, graphs: Sequence[Part], parts: Sequence[Stage], titles: Sequence[str] = ()
) -> Stage:
    """Join several graphs' versions of a stage into one, with real origins in place of tags."""
    titles = titles or [""] * len(parts)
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


def _moved(node: Node, graph: Part, outer: tuple[str, ...], first_id: int, offset: int) -> Node:
    # A body's nodes stay with the operator that calls it, whatever module they came from.
    in_module = node.origins and not node.group and not node.opens
    return dataclasses.replace(
        node,
        id=node.id + first_id,
        name=graph.label(node),
        sharding=graph.sharding(node),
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


def as_backward(stage: Stage) -> Stage:
    nodes = tuple(dataclasses.replace(node, backward=True) for node in stage.nodes)
    return dataclasses.replace(stage, nodes=nodes)


def both(forward: Stage, backward: Stage) -> Stage:
    """Join a forward and a backward graph. AOTAutograd gives a saved value one name in both."""

    def key(node: Node) -> tuple[str, ...]:
        titles = (each for each in node.group[:1] if each.startswith(("graph ", "eager ")))
        return (*titles, node.name)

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


def with_rows(made: Generated, rows: Sequence[int]) -> Stage:
    """Return a part's kernel graph, given the row in `Trace.kernels` of each of its kernels."""
    eager = {k.origins: at for at, k in enumerate(made.kernels) if k.eager}

    def numbered(node: Node) -> Node:
        details = dict(node.details)
        if (at := details.get(ROW, eager.get(node.origins))) is None:
            return node
        return dataclasses.replace(
            node, details=tuple((details | {ROW: str(rows[int(at)])}).items())
        )

    stage = made.stages["kernels"]
    return dataclasses.replace(stage, nodes=tuple(map(numbered, stage.nodes)))


def rows_of(kernels: Sequence[Kernel]) -> list[int]:
    """Return the row that `with_repeats_merged` gives each of these kernels."""
    rows: dict[object, int] = {}
    found = []
    for k in kernels:
        work, when = (k.bytes_read, k.bytes_written, k.flops), (k.backward, k.phase, k.runs)
        is_call = k.language == "library"
        # Only a hand-written kernel's first launch has origins for its lines, which have no `op`.
        sites = frozenset(origin.site for origin in k.origins if origin.op)
        same = (k.name, sites, k.eager, work, when, None if is_call else (k.text, k.launch))
        found.append(rows.setdefault(same, len(rows)))
    return found


def with_repeats_merged(kernels: list[Kernel]) -> tuple[Kernel, ...]:
    """Give the same kernel in each of a model's layers one row. A library's has a line for each."""
    rows: dict[int, list[Kernel]] = collections.defaultdict(list)
    for row, kernel in zip(rows_of(kernels), kernels, strict=True):
        rows[row].append(kernel)
    return tuple(_merged(calls) if len(calls) > 1 else calls[0] for calls in rows.values())


def _merged(calls: list[Kernel]) -> Kernel:
    origins = tuple(dict.fromkeys(origin for call in calls for origin in call.origins))
    kernel = dataclasses.replace(calls[0], origins=origins, calls=sum(k.calls for k in calls))
    if kernel.eager and kernel.language != "library":
        return kernel
    if kernel.language != "library":  # one graph that runs for each layer, as under FSDP
        linked = (
            (line, (o for k in calls for o in k.links.get(line, ()))) for line in kernel.links
        )
        return dataclasses.replace(kernel, links={n: tuple(dict.fromkeys(x)) for n, x in linked})
    links = {line: call.origins for line, call in enumerate(calls, 1)}
    return dataclasses.replace(kernel, text="\n".join(call.text for call in calls), links=links)
