"""This module numbers a graph's operations, so that all made from them can be traced back.

The number is written as the node's stack trace: the one piece of metadata that AOTAutograd,
the backward pass and Inductor's passes all copy onto the nodes that they make.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kernelext.model import Origin

Tags = tuple[int, ...]

_TAG = re.compile(r'File "<origin>", line (\d+)')


def operations(module: Any) -> Iterator[Any]:
    """Yield the operations in this graph and in the bodies of its higher-order operators."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op.startswith("call"))


def assign(node: Any, tags: Iterable[int]) -> None:
    node.meta["stack_trace"] = "".join(
        f'  File "<origin>", line {t}, in cell\n    .\n' for t in tags
    )


def of(node: Any) -> Tags:
    return _in(node.meta)


def being_traced() -> Tags:
    """Return the tags of the node that AOTAutograd is running now."""
    return _in(torch.fx.traceback.get_current_meta())


def _in(meta: dict[str, Any]) -> Tags:
    return tuple(dict.fromkeys(map(int, _TAG.findall(meta.get("stack_trace") or ""))))


def unplaced(tags: Iterable[int]) -> tuple[Origin, ...]:
    """Make origins that hold only a tag. `Graph.placed` swaps in those that know their lines."""
    return tuple(Origin(tag, ()) for tag in dict.fromkeys(tags))
