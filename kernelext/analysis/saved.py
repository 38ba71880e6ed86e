"""This module finds the values that a forward pass keeps for its backward pass."""

from collections.abc import Callable, Iterable

from kernelext.model import Edge, Node, Origin, Stage
from kernelext.model.saved import Saved, SavedStage
from kernelext.support.wording import array_type

IsView = Callable[[str], bool]  # says, from an operation's name, whether it returns a view

_BAR = 12  # characters


def within(stage: Stage, is_view: IsView = lambda op: False) -> SavedStage:
    """Return the values that cross from the forward to the backward pass of a graph with both."""
    nodes = {node.id: node for node in (*stage.nodes, *stage.terminals)}
    uses = ((edge, node) for node in nodes.values() if node.backward for edge in node.inputs)
    needed: dict[Edge, dict[Origin, None]] = {}
    for edge, user in uses:
        if nodes[edge.node].backward:
            continue
        while is_view(nodes[edge.node].op):  # what stays in memory is its base
            edge = nodes[edge.node].inputs[0]
        # An input has no line of its own, so it links to the operations that need it.
        needed.setdefault(edge, {}).update(dict.fromkeys(nodes[edge.node].origins or user.origins))
    return _table(
        described(nodes[at], output, tuple(origins))
        for (at, output), origins in needed.items()
        if output < len(nodes[at].outputs) and nodes[at].dtypes[output] != "SymInt"  # a mere size
    )


def described(node: Node, output: int, origins: tuple[Origin, ...]) -> Saved:
    name = f"output {output}" if node.origins and len(node.outputs) > 1 else node.name
    shape, dtype = node.outputs[output]
    return Saved(
        name, node.op, node.present_shapes[output] if node.present_shapes else shape, dtype, origins
    )


def _table(values: Iterable[Saved]) -> SavedStage:
    ordered = sorted(values, key=lambda value: -(value.nbytes or 0))
    given = [value for value in ordered if value.op in ("input", "constant")]
    computed = [value for value in ordered if value.op not in ("input", "constant")]
    largest = max((value.nbytes or 0 for value in ordered), default=0)
    types = {value: array_type(value.dtype, value.shape) for value in ordered}
    width = max(map(len, types.values()), default=0)
    lines: list[str] = []
    links = {}
    for title, part in (
        ("Computed, and kept for the backward pass", computed),
        ("Inputs that it reads again, at no further memory", given),
    ):
        longest = max((value.nbytes or 0 for value in part), default=0)
        total = sum(value.nbytes or 0 for value in part)
        count = f"{len(part)} value{'s' * (len(part) != 1)}, {total:,} bytes"
        lines += [""] * bool(lines) + [f"# {title}: {count if part else 'none'}"]
        for value in part:
            size = "?" if value.nbytes is None else f"{value.nbytes:,}"
            bar = "█" * round(_BAR * (value.nbytes or 0) / max(longest, 1))
            what = value.name if part is given else f"{value.name} = {value.op}"
            size = size.rjust(len(f"{largest:,}"))
            lines.append(f"{size} B  {bar:{_BAR}}  {types[value]:{width}}  {what}")
            links[len(lines)] = value.origins
    return SavedStage("saved", "table", "\n".join(lines), links, values=tuple(ordered))
