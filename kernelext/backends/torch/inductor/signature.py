"""This module says which of an ATen graph's values are the inputs and outputs of Dynamo's graph."""

from typing import Any

from kernelext.backends.torch import hooks

Places = dict[tuple[str, int], str]  # ATen names, by a role and a position in Dynamo's graph
KEY = "kernelext_places"  # in the meta of a graph that has lost AOTAutograd's descriptions


def places(module: Any) -> Places:
    """Name each "input" and "output" of a graph, or their " gradient" in a backward one."""
    if KEY in module.meta or not hooks.DESCRIPTIONS:
        return dict(module.meta.get(KEY, {}))
    found: Places = {}
    end = module.graph.output_node()
    ends = zip(hooks.tree_leaves(end.args), end.meta.get("desc", ()), strict=False)
    starts = ((node, node.meta.get("desc")) for node in module.graph.find_nodes(op="placeholder"))
    for node, what in (*ends, *starts):
        if (place := _place(what)) and hasattr(node, "name"):
            found.setdefault(place, node.name)
    return found


def of_role(found: Places, role: str) -> dict[str, int]:
    """Return the position of each name that has this role. The first of several counts."""
    return {name: at for (each, at), name in reversed(found.items()) if each == role}


def _place(what: Any) -> tuple[str, int] | None:
    if isinstance(what, hooks.SubclassGetAttrAOTInput | hooks.SubclassGetAttrAOTOutput):
        return _place(what.base)  # such as a DTensor's piece
    if isinstance(what, hooks.PlainAOTInput | hooks.PlainAOTOutput):
        return "input" if isinstance(what, hooks.PlainAOTInput) else "output", what.idx
    if isinstance(what, hooks.TangentAOTInput | hooks.GradAOTOutput):
        of = _place(what.output if isinstance(what, hooks.TangentAOTInput) else what.grad_of)
        return of and (f"{of[0]} gradient", of[1])
    return None
