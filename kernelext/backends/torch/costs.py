"""This module counts the FLOPs and bytes of an ATen node, and of one of Inductor's loops."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import flop_counter

from kernelext.backends.torch import hooks

_FREE = re.compile(
    ".*(copy|clone|convert_element|view|slice|select|index|gather|embedding|cat|pad|full|empty|zeros"
    "|ones|fill|where|sort|topk|flip|repeat|getitem|device_put|assert|offsets_to_indices).*"
    "|eq|ne|[lg][te]|isnan|isinf|scatter|stack|split.*|tri[lu]|logical.*|rand.*|.*random"
)
_FOLDS = re.compile(
    r"sum|mean|prod|a?(max|min)|arg(max|min)|var.*|cum.*|.*_pool.*|prepare_softmax.*"
)
_ADDS = re.compile(r"index_add|scatter_(add|reduce)")
_READS_WHAT_IT_GIVES = {"embedding", "index", "_unsafe_index", "gather", "index_select"}
_NOT_ARITHMETIC = re.compile(
    "load.*|store.*|constant|.*index.*|to_dtype.*|where|masked.*|eq|ne|[lg][te]|logical.*|and_|or_"
    "|bitwise.*|identity|check_bounds|is.*|device_assert.*"
)


def _fakes(arguments: Any) -> Any:
    return hooks.tree_map_only(torch.fx.Node, lambda node: node.meta.get("val"), arguments)


def _tensors(values: Any) -> list[Any]:
    return [value for value in hooks.tree_leaves(values) if isinstance(value, torch.Tensor)]


def _is_static(tensors: Iterable[Any]) -> bool:
    return all(not t.is_nested and isinstance(t.numel(), int) for t in tensors)


def _name(node: Any) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", ""))


def flops(node: Any) -> int | None:
    args, kwargs = _fakes((node.args, node.kwargs))
    result, name = node.meta.get("val"), _name(node)
    taken, made = _tensors((args, kwargs)), _tensors(result)
    if "val" not in node.meta or not _is_static([*taken, *made]):
        return None if made or "example_value" in node.meta else 0
    if not (floating := [t for t in taken if t.is_floating_point() or t.is_complex()]):
        return 0
    if formula := flop_counter.flop_registry.get(getattr(node.target, "overloadpacket", None)):
        return int(formula(*args, **kwargs, out_val=result))
    if name.startswith("_scaled_dot_product"):  # torch has formulas for only some devices' forms
        if "backward" in name:
            return int(flop_counter.sdpa_backward_flop_count(*(t.shape for t in args[:4])))
        q, k, v = (t.shape for t in args[:3])
        return 2 * q.numel() // q[-1] * k[-2] * (q[-1] + v[-1])
    if _ADDS.match(name):
        return int(taken[-1].numel())
    if getattr(node.target, "is_view", False) or _FREE.fullmatch(name):
        return 0
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or name.startswith("_foreach"):
        return sum(t.numel() for t in made)
    return int(floating[0].numel()) if _FOLDS.fullmatch(name) else None


def nbytes(node: Any) -> int:
    """Return the bytes that the node would read and write if it were a kernel of its own."""
    made = _tensors(node.meta.get("val"))
    taken = made if _name(node) in _READS_WHAT_IT_GIVES else _tensors(_fakes(node.all_input_nodes))
    is_free = getattr(node.target, "is_view", False) or _name(node) == "getitem"
    if is_free or not made or not _is_static([*taken, *made]):
        return 0
    return sum(t.numel() * t.element_size() for t in (*taken, *made))


def of_loop(operations: Iterable[Any], iterations: int) -> int:
    """Count a loop's FLOPs. Its body's nodes call methods such as `load`, `mul` and `reduction`."""
    calls = (node.target for node in operations if node.op == "call_method")
    return iterations * sum(not _NOT_ARITHMETIC.fullmatch(call) for call in calls)
