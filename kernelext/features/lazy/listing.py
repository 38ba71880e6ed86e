"""This module reads the lazy IR and its TorchScript, which torch gives only as text."""

import collections
import difflib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.lazy_watch import TAGGED, Cut, Site, Step, short
from kernelext.cell.sources import Sources
from kernelext.model import Edge, Node, Origin, Stage, Value
from kernelext.model.lazy import LazyGraph, LazyStage
from kernelext.model.source import in_words, innermost_line

_NODE = re.compile(r"\s*%(\d+) = \[(.*)\] (\S+?)\(([^)]*)\)(.*)")
_LOCATION = re.compile(rf", location=[^@]*@(?:{TAGGED}:(\d+)|[^,]*)")
_SOURCE = re.compile(r'\[source="[^"]*"\]|(, )?source="[^"]*"')  # which is where it was lowered
_DTYPES = {
    storage.__name__.removesuffix("Storage"): str(dtype).removeprefix("torch.")
    for dtype, name in hooks._dtype_to_storage_type_map().items()
    if (storage := getattr(torch, name, None))
}


@dataclass
class _Text:
    lines: list[str] = field(default_factory=list)
    links: dict[int, tuple[Origin, ...]] = field(default_factory=dict)

    def add(self, line: str, origins: tuple[Origin, ...] = ()) -> int:
        self.lines.append(line)
        if origins:
            self.links[len(self.lines)] = origins
        return len(self.lines)


def read(first: Step, second: Step, sources: Sources) -> tuple[LazyStage, Stage]:
    again = {cut.hash for cut in second.cuts if not cut.compiled}
    ir, script = _Text(), _Text()
    nodes: list[Node] = []
    graphs = []
    for number, (cut, group) in enumerate(zip(first.cuts, _groups(first.cuts), strict=True), 1):
        line, frame = line_of(cut.site), cut.site.at.where if cut.site else None
        is_reused = None if second.failure else cut.hash in again
        graphs.append(LazyGraph(cut.hash, line, cut.reason, is_reused, frame))
        for text in (ir, script):
            text.lines += [""] * bool(text.lines)
            text.add(f"# graph {number}, hash {cut.hash}")
            text.add(f"# cut{_where(cut)}: {cut.reason}")
        start = len(nodes)
        _read_ir(cut, first, sources, group, ir, nodes)
        _read_script(cut.torchscript, [n for n in nodes[start:] if "::" in n.op], script)
    operations = tuple(node for node in nodes if "::" in node.op)
    terminals = tuple(node for node in nodes if "::" not in node.op)
    lazy = LazyStage(
        "lazy", "lazy", "\n".join(ir.lines), ir.links, operations, terminals, graphs=tuple(graphs)
    )
    return lazy, Stage("torchscript", "lazy", "\n".join(script.lines), script.links)


def line_of(site: Site | None) -> int | None:
    return innermost_line([site.at]) if site else None


def _where(cut: Cut) -> str:
    return f" at {in_words(cut.site.at.where)}" if cut.site and cut.site.at.where else ""


def _groups(cuts: list[Cut]) -> Iterator[tuple[str, ...]]:
    """Yield each graph's group, which says where and why it ends. Like neighbours share one."""

    def cause(cut: Cut) -> str:
        why = re.sub(r"^aten::(\w+)\S*", r"\1", cut.reason)
        return f"cut{_where(cut)}: {why}" if cut.site else "to the cell's end"

    for why, run in itertools.groupby(enumerate(cuts, 1), lambda pair: cause(pair[1])):
        first, *others = numbers = [number for number, _ in run]
        if others:
            yield from ((f"graphs {first}-{others[-1]}, {why}", f"graph {n}") for n in numbers)
        else:
            yield (f"graph {first}, {why}",) * (len(cuts) > 1)


def _read_ir(
    cut: Cut, step: Step, sources: Sources, outer: tuple[str, ...], text: _Text, nodes: list[Node]
) -> None:
    data, start = _data_labels(cut), len(nodes)
    roots = []
    after = tuple(node.id for node in nodes if "::" in node.op)[-1:]  # the graph before it
    for printed in cut.ir.strip().split("\n"):
        location = _LOCATION.search(printed)
        printed = re.sub(r", NodeType=\w+", "", _LOCATION.sub("", printed))  # a mangled C++ name
        if not (match := _NODE.fullmatch(printed)):
            text.add(printed)
            continue
        number, types, op, operands, rest = match.groups()
        values = tuple(
            Value(_shape(sizes), _DTYPES.get(kind, kind))
            for kind, sizes in re.findall(r"(\w+)\[([^\]]*)\]", types)
        )
        details = dict(re.findall(r", (\w+)=(.*?)(?=, \w+=|$)", rest))
        if op == "lazy_tensors::device_data":
            label = next(data)
            kind = "input" if label in step.inputs or " " in label else "constant"
            nodes.append(Node(len(nodes), kind, label, (), values, outer))
            text.add(f"{printed}  # {label}")
            continue
        # A node with no location was pending before the cell began.
        site = (cut.site if location else None) or Site()
        site = step.sites[int(location[1]) - 1] if location and location[1] else site
        origins = (sources.origin(site.at.places),)
        edges = re.findall(r"%(\d+)(?:\.(\d+))?", operands)
        if details.pop("ROOT", None):
            roots.append(len(nodes))
        nodes.append(
            Node(
                len(nodes),
                op,
                f"%{number}",
                tuple(Edge(start + int(at), int(output or 0)) for at, output in edges),
                values,
                (*outer, *["backward"] * site.backward, *site.group),
                origins,
                text.add(printed, origins),
                tuple(details.items()),
                backward=site.backward,
                after=after,
            )
        )
        after = ()
    for root in roots:
        name = f"to {short(cut.fallback)}" if cut.fallback else "result"
        nodes.append(
            Node(len(nodes), "output", name, (Edge(root, 0),), nodes[root].outputs[:1], outer)
        )


def _shape(sizes: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sizes)))


def _data_labels(cut: Cut) -> Iterator[str]:
    """Yield a label for each device_data node. The text doesn't say which are one parameter."""
    shapes = list(map(_shape, re.findall(r"(\[[^\[]*\])\] lazy_tensors::device_data", cut.ir)))
    counts, labels = collections.Counter(shapes), collections.defaultdict(list)
    for shape, label in cut.data:
        labels[shape].append(label)
    in_order = {shape: iter(each) for shape, each in labels.items() if len(each) == counts[shape]}
    for shape in shapes:
        if shape in in_order:
            yield next(in_order[shape])
        else:
            yield labels[shape][0] if len(labels[shape]) == 1 else "data" if shape else "scalar"


def _read_script(printed: str, nodes: list[Node], text: _Text) -> None:
    """Link TorchScript to the IR. Each node's last line has a `source`, in the nodes' order."""
    lines = printed.strip().split("\n")
    ends = [at for at, line in enumerate(lines) if 'source="' in line]
    pairs = list(zip(ends, nodes, strict=False))
    if len(ends) != len(nodes):  # some lowered to nothing, so go by their names
        names = [re.findall(r"\w+::\w+", lines[at])[0] for at in ends]
        blocks = difflib.SequenceMatcher(None, names, [n.op for n in nodes]).get_matching_blocks()
        pairs = [(ends[a + k], nodes[b + k]) for a, b, size in blocks for k in range(size)]
    owners = dict(pairs)
    origins: tuple[Origin, ...] = ()
    linked: list[tuple[str, tuple[Origin, ...]]] = []
    for at, line in reversed(list(enumerate(lines))):
        if 'source="' in line:
            origins = owners[at].origins if at in owners else ()
        linked.append((_SOURCE.sub("", line), origins if " = " in line else ()))
    for line, found in reversed(linked):
        text.add(line, found)
