"""This module says how a DTensor is laid out, and takes meshes out of the graphs that hold them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelext.backends.torch import hooks
from kernelext.model import Value


@dataclass
class Shards:
    """Shards are what a cell was seen to spread over several ranks."""

    meshes: dict[str, None] = field(default_factory=dict)  # in words
    pieces: list[tuple[str, str, Value]] = field(default_factory=list)  # with label and placements
    has_collectives: bool = False
    ranks: int = 1  # in the whole run

    def add(self, label: str, tensor: Any) -> None:
        piece = local(tensor)
        value = Value(tuple(piece.shape), str(piece.dtype).removeprefix("torch."))
        self.pieces.append((label, str(words(tensor)), value))
        self.meshes[_mesh_words(tensor.device_mesh)] = None

    def __bool__(self) -> bool:
        return self.has_collectives or bool(self.pieces)


def is_dtensor(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return issubclass(kind, getattr(module, "DTensor", ()))


def words(value: Any) -> str | None:
    """Return words such as "dp: Shard(0), tp: Replicate()", or None if this is no DTensor."""
    if not is_dtensor(type(value)):
        return None
    axes = value.device_mesh.mesh_dim_names or [""] * len(value.placements)
    pairs = zip(axes, map(_placement, value.placements), strict=True)
    return ", ".join(f"{axis}: " * bool(axis) + placement for axis, placement in pairs)


def _placement(placement: Any) -> str:
    if hasattr(placement, "dim"):  # FSDP's strided shards cut the same axis in another order
        return f"Shard({placement.dim})"
    return f"Partial({placement.reduce_op})" if placement.is_partial() else "Replicate()"


def as_traced(placements: Sequence[Any], gradient: Any) -> Any:
    """Lay out the gradient of a graph's output as that output, as a compiled backward pass does."""
    whole = sys.modules["torch.distributed.tensor"].Replicate()
    expected = tuple(whole if each.is_partial() else each for each in placements)
    is_other = is_dtensor(type(gradient)) and gradient.placements != expected
    return gradient.redistribute(placements=expected) if is_other else gradient


def name_of_mesh(value: Any) -> str | None:
    """Name a graph's input that is a mesh. Dynamo names it for the hook that it was found in."""
    is_mesh = type(value).__name__ == "DeviceMesh"
    return (
        f"mesh ({', '.join(value.mesh_dim_names or ())})".removesuffix(" ()") if is_mesh else None
    )


def _mesh_words(mesh: Any) -> str:
    names = mesh.mesh_dim_names or range(mesh.ndim)
    axes = ", ".join(f"{name!r}: {size}" for name, size in zip(names, mesh.shape, strict=True))
    return f"{mesh.size()} devices ({axes})"


def local(tensor: Any) -> Any:
    """Return the plain tensor that holds this rank's piece, without running an operator."""
    while hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def without_meshes(
    module: Any, inputs: list[Any], options: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """Return an ATen graph without the meshes that AOTAutograd only hands on to its outputs.

    The positions of inputs in Inductor's `options` are changed to match.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    meshes = {
        node
        for node, value in zip(placeholders, inputs, strict=True)
        if isinstance(value, hooks.FakeScriptObject) and all(u.op == "output" for u in node.users)
    }
    if not meshes:
        return module, inputs
    graph = torch.fx.Graph()
    outputs = graph.graph_copy(module.graph, dict.fromkeys(meshes))
    meta = graph.output(outputs).meta
    meta.update(module.graph.output_node().meta)
    if visible := meta.get("user_visible_output_idxs"):
        meta["user_visible_output_idxs"] = [at for at in visible if outputs[at] is not None]
    kept = [at for at, node in enumerate(placeholders) if node not in meshes]
    static = set(options.get("static_input_idxs", ()))
    options["static_input_idxs"] = [new for new, old in enumerate(kept) if old in static]
    return torch.fx.GraphModule(module, graph), [inputs[at] for at in kept]
