"""This module narrows a mismatch down to a kernel, and then to one of the lines fused into it."""

import bisect
import copy
import dataclasses
import itertools
from typing import Any

import torch

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch import hooks
from kernelext.backends.torch.inductor import listing, serialize, tags
from kernelext.features.check.torch.judge import judge
from kernelext.features.check.torch.record import Call
from kernelext.features.check.torch.runner import Runner
from kernelext.features.check.torch.trial import Key
from kernelext.model import Kernel
from kernelext.support import progress

# These bracket a region, which must still end when the graph is cut inside it.
_BRACKETS = (hooks._enter_autocast, hooks._exit_autocast, hooks._set_grad_enabled)


def culprit(
    running: Runner, call: Call, key: Key, tolerance: Tolerance
) -> tuple[Kernel | None, tags.Tags]:
    progress.step("Looking for the first kernel that diverges")
    suspects = running.run(call, tolerance).log.suspects
    first = next((suspect for suspect in suspects if suspect.diverged is not None), None)
    if first:
        kernels = [s.kernel for s in suspects[suspects.index(first) :: -1]]
        candidates = {origin.id for kernel in kernels for origin in kernel.origins}
    else:  # the kernels do what their graph says, so a decomposition or a pass changed its meaning
        kernels = [k for generated in running.prepare(call) for k in generated.kernels]
        kernels.sort(key=lambda kernel: kernel.backward != (key[0] == "grad"))
        candidates = {tag for node in _ancestors(call.module, key) for tag in tags.of(node)}
    nodes = [node for node in call.module.graph.nodes if candidates & set(tags.of(node))]
    by_line = itertools.groupby(nodes, lambda node: call.graph.origins[tags.of(node)[0]].places)
    lines = [list(group) for _, group in by_line]

    def is_wrong(line: list[Any]) -> bool:
        progress.step("Compiling the cell up to each line, to find the first that is wrong")
        cut = _cut(call, line[-1], backward=key[0] == "grad")
        if any(generated.failure for generated in running.prepare(cut)):
            return False
        outcome = running.run(cut)
        if outcome.fault:
            return outcome.fault.kind != "unsupported"
        return any(v.message for v in judge(cut, outcome, running.target, tolerance)[0].values())

    at = bisect.bisect_left(lines, True, key=is_wrong) if len(lines) > 1 and not call.drivers else 0
    if at < len(lines) and (len(lines) == 1 or not call.drivers):
        found = tuple(tag for node in lines[at] for tag in tags.of(node))
    else:  # it goes wrong only as a whole
        found = (first and first.diverged) or (tags.of(nodes[-1]) if nodes else ())
    holders = (k for k in kernels if any(origin.id in found for origin in k.origins))
    return next(holders, first.kernel if first else None), found


def _ancestors(module: Any, key: Key) -> set[Any]:
    if key[0] != "output":
        return set(module.graph.nodes)
    found = {module.graph.output_node().args[0][key[1]]}
    for node in reversed(module.graph.nodes):
        if node in found or str(node.target).endswith("_"):  # which works in place
            found.update([node, *node.all_input_nodes])
    return found


def _cut(call: Call, last: Any, backward: bool) -> Call:
    """Cut a graph off after `last`, and have it return each value that the rest would use."""
    module = copy.deepcopy(call.module)
    nodes = list(module.graph.nodes)
    end = list(call.module.graph.nodes).index(last) + 1
    rest = set(nodes[end:])
    needed = [n for n in nodes[:end] if n.op.startswith("call") and rest & n.users.keys()]
    live = list(filter(_is_tensor, needed))
    for node in itertools.filterfalse(_is_tensor, needed):  # a later line may take a tuple apart
        parts = (user for user in node.users if user in rest and user.all_input_nodes == [node])
        live += filter(_is_tensor, parts)
    module.graph.output_node().args = (tuple(live),)
    for node in reversed(nodes[end:-1]):
        if node.target not in _BRACKETS and node not in live:
            module.graph.erase_node(node)
    module.recompile()
    inputs = call.trial.inputs
    placeholders = module.graph.find_nodes(op="placeholder")
    data = serialize.dumps(module, dict(zip(placeholders, inputs.described, strict=True)))
    # Not ones, which would hide any fault in the gradient of a softmax or a norm.
    generator = torch.Generator().manual_seed(0)
    fakes = [listing.values(node)[0] for node in live] if backward else []
    tangents = {
        at: torch.randn(serialize.describe(fake).shape, generator=generator, device="cpu")
        for at, fake in enumerate(fakes)
        if fake.requires_grad
    }
    package = dataclasses.replace(call.graph.package, dynamo=data)
    graph = dataclasses.replace(call.graph, package=package)
    trial = dataclasses.replace(call.trial, tangents=tangents)
    return Call(graph, module, trial, None, [node.name for node in live])


def _is_tensor(node: Any) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)
