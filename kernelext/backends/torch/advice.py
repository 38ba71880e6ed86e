"""This module finds host synchronisations and silent type promotions in Dynamo's graphs."""

import dataclasses
import re
from collections.abc import Iterable, Iterator

from kernelext.analysis import advice
from kernelext.backends.torch.breaks import READS
from kernelext.model import Finding, Stage, Value

_SYNCS = "item|tolist|numpy|cpu"
_BITS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
_MEANT = re.compile("to|.*_as|copy_|setitem|.*norm|.*loss|cross_entropy|i(add|sub|mul|truediv)")


def of(fx: Stage, breaks: Iterable[Finding], has_autocast: bool) -> Iterator[Finding]:
    """Yield the findings. Mixing types is what autocast is for, so with it that gets none."""
    yield from advice.large_constants(fx)
    waits = [_wait_at(finding) for finding in breaks if READS in finding.message]
    waits += (
        advice.host_sync(node.origins, f"`.{node.op}()`")
        for node in fx.nodes
        if re.fullmatch(_SYNCS, node.op)
    )
    yield from {(each.line, each.place): each for each in waits}.values()
    nodes = {node.id: node for node in (*fx.nodes, *fx.terminals)}
    for node in fx.nodes:
        wide = node.dtypes[0] if len(node.outputs) == 1 else ""
        taken: list[Value] = [v for at, n in node.inputs for v in nodes[at].outputs[n : n + 1]]
        narrow = [v.dtype for v in taken if v.shape and _BITS.get(v.dtype, 99) < _BITS.get(wide, 0)]
        is_meant = has_autocast or _MEANT.fullmatch(node.op)
        if narrow and wide in (v.dtype for v in taken) and not is_meant:
            yield advice.promotion(node.origins, narrow[0], wide)


def _wait_at(broke: Finding) -> Finding:
    """Return the wait at a graph break that reads a value, with the same file and line."""
    where = broke.message[broke.message.rindex(" (") :] if broke.place else ""
    message = advice.host_sync((), "reading a tensor's value").message + where
    return dataclasses.replace(broke, kind="host_sync", message=message)
