"""This module says what differs between two aligned graphs."""

import collections
from collections.abc import Iterator

from kernelext.analysis.diff import operands
from kernelext.analysis.diff.align import Partners, align
from kernelext.analysis.diff.dataflow import AFTER, ANY, Graph, Link, Vertex
from kernelext.model import Finding
from kernelext.model.diff import Difference, OperationPair

_MOST_FOLLOWED = 256  # new operations behind one operand
_MOST_NAMED = 4
NOTHING = "none"


def interleaved(before: Partners, after: Partners) -> Iterator[tuple[int | None, int | None]]:
    """Yield pairs in the order of `after`, with each removed item after its old predecessor."""
    removed: dict[int | None, list[int]] = collections.defaultdict(list)
    last = None
    for at, partner in enumerate(before):
        if partner is None:
            removed[last].append(at)
        else:
            last = partner
    yield from ((at, None) for at in removed[None])
    for at, partner in enumerate(after):
        yield partner, at
        yield from ((gone, None) for gone in removed.get(at, ()))


class Comparison:
    def __init__(self, before: Graph, after: Graph) -> None:
        self.graphs = (before, after)
        self.partners = align(before, after)

    def pairs(self) -> tuple[OperationPair, ...]:
        before, after = self.graphs
        pairs = []
        whole = [self._whole_calls(side) for side in (0, 1)]
        hidden = [{at for body in calls.values() for at in body} for calls in whole]
        # A loop's arguments come before it, and their differences are reported on the loop.
        pending: dict[tuple[str, ...], list[Difference]] = collections.defaultdict(list)
        for a, b in interleaved(*self.partners):
            if a in hidden[0] or b in hidden[1]:
                continue
            old, new = None if a is None else before[a], None if b is None else after[b]
            found = list(self._differences(old, new)) if old and new else []
            if new and new.node.op == "argument":
                own = (each for each in found if each.name == "operand 0")
                pending[new.node.group] += [each._replace(name="argument") for each in own]
            elif new and new.node.opens:
                path = (*new.node.group, new.node.opens)
                for group in [group for group in pending if group[: len(path)] == path]:
                    found += pending.pop(group)
            if (vertex := new or old) and vertex.is_operation:
                differences = tuple(dict.fromkeys(found)) if old else ()
                nodes = old.node if old else None, new.node if new else None
                graph, body = (after, whole[1].get(b)) if new else (before, whole[0].get(a))
                inside = tuple(graph[at].node for at in body or ())
                pairs.append(OperationPair(*nodes, differences, inside))
        return tuple(pairs)

    def _whole_calls(self, side: int) -> dict[int | None, tuple[int, ...]]:
        """Return the body of each library call of which the other graph has nothing."""
        partners = self.partners[side]
        return {
            at: vertex.body
            for at, vertex in enumerate(self.graphs[side])
            if vertex.body and all(partners[each] is None for each in (at, *vertex.body))
        }

    def findings(self) -> Iterator[Finding]:
        """Yield the differences that aren't operations: renamed inputs and changed outputs."""
        before, after = self.graphs
        kept = [(before[a], after[b]) for a, b in enumerate(self.partners[0]) if b is not None]
        named = ((a.name, b.name) for a, b in kept if a.name and b.name)
        if names := [f"`{old}` → `{new}`" for old, new in named if old != new]:
            yield Finding("renamed", None, f"Taken as the same input: {_some(names)}.")
        outputs = [[v for v in graph if v.node.op == "output"] for graph in self.graphs]
        if len(outputs[0]) != len(outputs[1]):
            counts = f"{len(outputs[0])} → {len(outputs[1])}"
            yield Finding("outputs", None, f"The number of outputs went {counts}.")
        elif moved := [
            f"{each.before} → {each.after}"
            for a, b in kept
            if a.node.op == "output"
            for each in self._operand_changes(a, b)
        ]:
            yield Finding("outputs", None, f"Another value is returned: {_some(moved)}.")

    def _differences(self, old: Vertex, new: Vertex) -> Iterator[Difference]:
        if old.result != new.result:
            yield Difference("result", old.result, new.result)
        if old.settings != new.settings:
            ours, theirs = dict(old.settings), dict(new.settings)
            for name in ours | theirs:
                if ours.get(name) != theirs.get(name):
                    yield Difference(name, ours.get(name, NOTHING), theirs.get(name, NOTHING))
        partners = self.partners[0]
        if [(partners[v], slot, output) for v, slot, output in old.inputs] != new.inputs:
            yield from self._operand_changes(old, new)
        if old.result == new.result:  # as when a product's inner dimension grows
            yield from self._operand_types(old, new)

    def _operand_types(self, old: Vertex, new: Vertex) -> Iterator[Difference]:
        for at, (vertex, slot, output) in enumerate(old.inputs):
            partner = self.partners[0][vertex]
            if partner is None or slot == AFTER or old.node.opens:
                continue
            ours, theirs = self.graphs[0][vertex], self.graphs[1][partner]
            if ours.result != theirs.result and (partner, slot, output) in new.inputs:
                types = [operands.result_text(v.node.outputs[output:][:1]) for v in (ours, theirs)]
                if types[0] != types[1]:
                    yield Difference(f"operand {at if slot == ANY else slot}", *types)

    def _operand_changes(self, old: Vertex, new: Vertex) -> Iterator[Difference]:
        slots: dict[int, tuple[list[Link], list[Link]]] = collections.defaultdict(lambda: ([], []))
        unused = collections.Counter(new.inputs)
        for link in old.inputs:
            partner = self.partners[0][link.vertex]
            if partner is not None and unused[same := link._replace(vertex=partner)]:
                unused[same] -= 1
            else:
                slots[link.slot][0].append(link)
        for link in unused.elements():
            slots[link.slot][1].append(link)
        for slot, (ours, theirs) in sorted(slots.items()):
            if not self._is_explained(ours, theirs, slot):
                name = {ANY: "operand", AFTER: "follows"}.get(slot, f"operand {slot}")
                was, now = self._names(0, ours), self._names(1, theirs)
                yield Difference(name, was, "another " * (was == now) + now)

    def _is_explained(self, ours: list[Link], theirs: list[Link], slot: int) -> bool:
        """Say whether these are the same values, but for operations that were added or removed."""
        if slot >= 0 and not (ours and theirs):
            return False
        behind = [self._behind(0, ours), self._behind(1, theirs)]
        for side, links in enumerate((ours, theirs)):
            sources = behind[1 - side]
            for link in links:
                partner = self.partners[side][link.vertex]
                is_new = partner is None and not self.graphs[side][link.vertex].name
                if is_new or sources is None or partner in sources:
                    continue
                # A new input is no change by itself where it takes the place of an operation.
                if partner is not None or not sources:
                    return False
        return True

    def _behind(self, side: int, links: list[Link]) -> set[int] | None:
        """Return the unpaired vertices here and what they are made from, or None if unknown."""
        graph, partners = self.graphs[side], self.partners[side]
        found = [v for v, _, _ in links if partners[v] is None and not graph[v].name]
        seen = set(found)
        for at in found:
            if len(seen) > _MOST_FOLLOWED or (graph[at].node.op == "input" and not graph[at].name):
                return None  # that input has crossed a graph break
            fresh = {link.vertex for link in graph[at].inputs} - seen
            seen |= fresh
            found += [vertex for vertex in fresh if partners[vertex] is None]
        return seen

    def _names(self, side: int, links: list[Link]) -> str:
        def name(link: Link) -> str:
            vertex = self.graphs[side][link.vertex]
            node = vertex.node
            if not vertex.is_operation:
                return node.name
            which = f"result {link.output} of " * (len(node.outputs) > 1)
            return (
                which
                + (vertex.function or node.op)
                + "".join(f" at line {line}" for line in node.lines[-1:])
            )

        return _some([name(link) for link in links]) or NOTHING


def _some(names: list[str]) -> str:
    more = [f"{len(names) - _MOST_NAMED:,} more"] * (len(names) > _MOST_NAMED)
    return ", ".join(names[:_MOST_NAMED] + more)
