"""This module reads a call of one of torch.distributed's operators: its kind, bytes and group."""

import functools
import re
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target.on_host import arguments
from kernelext.backends.torch.sharding import groups
from kernelext.model.work import Exchange

NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_KINDS = {
    "all_?reduce": "all-reduce",
    "all_?gather": "all-gather",
    "all_?to_?all": "all-to-all",
    "reduce_scatter": "reduce-scatter",
    "recv": "receive",
    "p2p": "collective-permute",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "barrier")},
}


class Operands(NamedTuple):
    group: groups.Group
    sent: list[Any]
    written: list[Any]  # none if the operator returns new tensors


def is_distributed(op: Any) -> bool:
    return getattr(op, "namespace", None) in NAMESPACES


@functools.cache
def kind(op: Any) -> str | None:
    """Return a collective's kind, such as "all-reduce", or None for any other operator."""
    name = op.name() if is_distributed(op) and isinstance(op, hooks.OpOverload) else ""
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, name)), None)


def is_wait(op: Any) -> bool:
    return is_distributed(op) and "wait_tensor" in op.name()


def operands(op: Any, args: Any, kwargs: Any) -> Operands:
    given = arguments(op, args, kwargs)
    group = groups.of(given.get("process_group", given.get("group_name")))
    tensors = {
        name: [each for each in hooks.tree_leaves(value) if torch.is_tensor(each)]
        for name, value in given.items()
        if kind(op) != "barrier" and name != "sparse_indices"
    }
    outputs = [name for name in tensors if name.startswith("out")]
    sent = [each for name in tensors if name not in outputs for each in tensors[name]]
    if kind(op) == "receive":
        return Operands(group, [], sent)
    if not outputs and op.overloadpacket.__name__.endswith("_"):
        return Operands(group, sent, sent)
    return Operands(group, sent, [each for name in outputs for each in tensors[name]])


def exchange(op: Any, args: Any, kwargs: Any, made: list[Any]) -> Exchange:
    (group, sent, written), what = operands(op, args, kwargs), str(kind(op))
    nbytes = max(sum(x.numel() * x.element_size() for x in xs) for xs in (sent, written or made))
    machines, own = group.machines, group.machines[group.rank]
    if what in ("send", "receive"):
        given = arguments(op, args, kwargs)
        machines = own, machines[given.get("dst", given.get("src", group.rank))]
    return Exchange(what, nbytes, len(machines), machines.count(own), group.label)


def groups_in(module: Any) -> dict[str, groups.Group]:
    """Describe the groups that a graph's collectives name."""
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    calls = ((getattr(node.target, "default", node.target), node) for node in nodes)
    given = (arguments(op, n.args, n.kwargs) for op, n in calls if is_distributed(op))
    names = (each.get("group_name") for each in given)
    return {name: groups.of(name) for name in names if isinstance(name, str)}
