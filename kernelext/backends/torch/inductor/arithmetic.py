"""This module shares a graph's FLOPs among its kernels, so that both follow one set of rules.

Each of the user's operations has the FLOPs of its ATen nodes. A library call takes its own, and the
generated kernels share the rest by how much of that operation's code each runs.
"""

import collections
import math
import re
from typing import Any

from kernelext.backends.torch import costs, hooks
from kernelext.backends.torch.inductor import provenance, tags
from kernelext.backends.torch.inductor.traffic import hint, loop_nodes
from kernelext.model import Stage

Work = dict[int, float]  # by tag, the most arithmetic that a kernel can have done for it

_NOT_ARITHMETIC = re.compile(
    "load.*|store.*|constant|.*index.*|to_dtype.*|where|masked.*|eq|ne|[lg][te]|logical.*|and_|or_"
    "|bitwise.*|identity|check_bounds|is.*|device_assert.*"
)
_STEPS = {"online_softmax_reduce": 4}  # a maximum, a difference, an exponential and a sum


def of_library(call: Any) -> int | None:
    return None if isinstance(call, hooks.UserDefinedTritonKernel) else costs.flops(call.fx_node)


def work(leaves: list[Any]) -> Work:
    """Count the arithmetic in a generated kernel's loops, whatever its type."""
    found: Work = collections.defaultdict(float)
    for leaf in leaves:
        if not loop_nodes(leaf):  # a template, which does the dearest of the operations behind it
            dearest = max(leaf.node.origins, key=lambda node: costs.flops(node) or 0, default=None)
            for tag in tags.of(dearest)[:1] if dearest else ():
                found[tag] += costs.flops(dearest) or 0
            continue
        iterations = math.prod(hint(size) for group in leaf.get_ranges() for size in group)
        for node in loop_nodes(leaf):
            these = provenance.of_loop_node(node) or provenance.of_buffer(leaf.node)
            for tag in these:
                found[tag] += iterations * _steps(node)
    return {tag: count for tag, count in found.items() if count}


def _steps(node: Any) -> int:
    if node.op == "call_module":
        return int(node.target.startswith("scan"))
    if node.op != "call_method":
        return 0
    words = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, str)]
    is_arithmetic = "atomic_add" in words or not _NOT_ARITHMETIC.fullmatch(node.target)
    return max([is_arithmetic, *(_STEPS.get(word, 0) for word in words)])


def shared(
    aten: Stage, works: list[Work], library: list[tuple[tags.Tags, int]]
) -> list[int | None]:
    """Return the FLOPs for each of `works`, or None where an operation has no rule."""
    left: dict[int, float] = collections.defaultdict(float)
    unknown = set()
    for node in aten.nodes:
        for origin in node.origins:
            left[origin.id] += (node.flops or 0) / len(node.origins)
            unknown |= {origin.id} if node.flops is None else set()
    for these, flops in library:
        whole = sum(left[tag] for tag in these)
        for tag in these if whole else ():
            left[tag] *= max(1 - flops / whole, 0)
    totals: Work = collections.defaultdict(float)
    for each in works:
        for tag, count in each.items():
            totals[tag] += count

    def flops_of(each: Work) -> int:
        return round(sum(count * min(left[tag] / totals[tag], 1) for tag, count in each.items()))

    return [flops_of(each) if unknown.isdisjoint(each) else None for each in works]
