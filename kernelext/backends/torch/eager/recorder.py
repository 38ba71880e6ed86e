"""This module records each operator that runs on the target outside a compiled graph."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import costs as costs
from kernelext.backends.torch import hooks, refusals
from kernelext.backends.torch.eager.launched import Launched, Settled
from kernelext.backends.torch.eager.listing import Listing
from kernelext.backends.torch.eager.sites import COERCING, GATHERING, REDUCING, SYNCING, Site
from kernelext.backends.torch.lineage import Lineage
from kernelext.backends.torch.on_target import calls, on_host, recurrent
from kernelext.backends.torch.on_target.dispatch import is_building_a_module
from kernelext.backends.torch.parts import Stretch
from kernelext.backends.torch.sharding import collectives, placements
from kernelext.backends.torch.timeline import Timeline
from kernelext.backends.torch.triton.call import tensors_in
from kernelext.model import Finding

MOST_OPERATORS = 200_000  # about twenty times an eager training step of a 70B model
_aten = torch.ops.aten
_COPIES = ("detach", "clone", "copy_", "new_empty_strided")  # autograd stores a gradient with these
_IN_HOOKS = {GATHERING, REDUCING, COERCING}
_KINDS = {"optimizer": "optimizer", GATHERING: "weights", REDUCING: "gradients"}


class TooMany(RuntimeError):
    """The cell has run more eager operators than are recorded."""


class _Source(NamedTuple):
    site: Site
    is_covered: bool  # by a compiled graph, whose own kernels stand for it


class _Entry(NamedTuple):
    site: Site
    phase: str | None
    backward: bool
    settled: Settled | None


class Recorder:
    def __init__(self, timeline: Timeline, whole: bool) -> None:
        """With `whole`, forward and backward operators share one stretch, as for `--eager`."""
        self.findings: list[Finding] = []
        self._count = 0
        self._lacks_dtype: str | None = None
        self.is_differentiable = False  # whether a recorded operator has a backward pass
        self.is_own_backward = False  # whether `--grad` began this pass, which adds to no `.grad`
        self._timeline, self._sites, self._whole = timeline, timeline.sites, whole
        timeline.end_stretch = self._close
        self._lineage: Lineage[_Source] = Lineage()
        self._covering = 0
        self._came_from_graph = False
        self._on_dtensors = ""  # the operator that DTensor is carrying out
        self._listing, self._entries = Listing(timeline.labels), list[_Entry]()

    @property
    def is_covering(self) -> bool:
        """Say whether what runs now is part of a compiled graph."""
        return bool(self._covering)

    def __call__(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Record one call. `op` is an operator or a Launched."""
        if self._covering:
            self._lineage.source(_Source(Site(()), True))
            return
        here = self._sites.here()
        (site, is_covered), backward = self._lineage.source(_Source(here, False))
        accumulates = backward and hooks._current_autograd_node().name().endswith("AccumulateGrad")
        if not backward and hooks._current_graph_task_id() >= 0:
            backward = True  # FSDP and DDP finish in a callback, after autograd's last node
        elif here.functions & _IN_HOOKS or getattr(op, "namespace", "") == "c10d":
            site, is_covered = here, False  # no graph holds these, though its hooks may call them
        elif accumulates:
            site, is_covered = here, self._is_spared(op, args, result)
        elif backward:
            self._came_from_graph = is_covered or (self._came_from_graph and not site.frames)
            site = _in_backward(site, here)
        if launched := op if isinstance(op, Launched) else None:  # a descriptor stands for a tensor
            args = [next(tensors_in(x), x) if hasattr(x, "block_shape") else x for x in args]
        taken, made = costs.tensors((args, kwargs)), costs.tensors(result)
        tensors = [*taken, *made]
        is_there = any(
            tensor.device.type == self._timeline.target.device_type for tensor in tensors
        )
        if exchanges := not launched and collectives.kind(op):
            self._timeline.shards.has_collectives = True
            is_there |= exchanges == "barrier"  # whose tensor only picks a back end
        if is_covered or not is_there or op in (_aten.detach.default, _aten.lift_fresh.default):
            return
        if is_building_a_module(sys._getframe(2)):  # which happens on the host, before `.cuda()`
            return
        self._count += 1
        self.is_differentiable |= torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        if self._count > MOST_OPERATORS:
            raise TooMany(f"it has run {MOST_OPERATORS:,} operators eagerly. Trace one step")
        if self._entries and self._entries[-1].backward != backward and not self._whole:
            self._close()
        table = args[0].untyped_storage()._cdata if op is _aten.embedding.default else None
        phase = self._timeline.phases.of(here.functions, table)
        kind = next((_KINDS[role] for role in _KINDS if role in here.functions), "activations")
        changed = launched.stored if launched else calls.written(op, args, kwargs)
        cause, in_background = "", False
        if exchanges:
            changed = collectives.operands(op, args, kwargs).written
            cause = self._cause(here) or "gradients" * accumulates
            in_background = on_host.arguments(op, args, kwargs).get("async_op", True)
        read = launched.loaded if launched and launched.settled else taken
        written, tag = [*made, *changed], len(self._entries)
        self._timeline.ledger.operator(op, read, written, tag, kind, in_background)
        if not launched and (reserved := recurrent.saved_bytes(op, args, kwargs)):
            self._timeline.ledger.reserve(result[3], reserved)
        self._entries.append(_Entry(site, phase, backward, launched and launched.settled))
        self._listing.add(op, args, kwargs, result, changed, cause)
        if not launched:
            self._judge(op, tensors, site)

    def sharded(self, op: Any, args: Any, run: Callable[[], Any]) -> Any:
        """Run an operator on DTensors, and note their placements beside the pieces' operators."""
        outer, self._on_dtensors = self._on_dtensors, op.overloadpacket.__name__
        try:
            result = run()
        finally:
            self._on_dtensors = outer
        for tensor in () if self._covering else costs.tensors((args, result)):
            if words := placements.words(tensor):
                self._listing.place(placements.local(tensor), words)
        return result

    def _cause(self, here: Site) -> str:
        """Say what a collective is for, unless the cell has asked for it by name."""
        causes = sorted(here.functions & {*_IN_HOOKS, SYNCING})
        asked = "redistribute" * ("redistribute" in here.functions)
        return next(iter(causes), self._on_dtensors or asked)

    def _is_spared(self, op: Any, args: Any, result: Any) -> bool:
        """Note an operator that runs as a `.grad` is set. Say if the real run does without it."""
        ledger, name = self._timeline.ledger, str(getattr(op, "overloadpacket", "")).split(".")[-1]
        # A hook may run here too, such as DDP's, which copies the gradient into a bucket.
        is_copy = name in _COPIES and not (name == "copy_" and ledger.is_held(args[0]))
        if is_copy or name in ("add", "add_"):
            ledger.accumulated(costs.tensors(result), not self.is_own_backward)
        # Inductor writes a gradient with its input's strides, so that it needn't be copied.
        return (is_copy and self._came_from_graph) or self.is_own_backward

    def _judge(self, op: Any, tensors: list[Any], site: Site) -> None:
        """Note whether the device would raise for this call."""
        timeline, target = self._timeline, self._timeline.target
        dtypes = [tensor.dtype for tensor in tensors if tensor.device.type == target.device_type]
        message = refusals.of_operator(op, dtypes, target)
        if not (message or self._lacks_dtype):  # the values that follow from one add nothing
            lacks = (refusals.of_dtype(dtype, "a value here", target) for dtype in dtypes)
            message = self._lacks_dtype = next(filter(None, lacks), None)
        if message:
            self.findings.append(timeline.sources.finding("unsupported", site.frames, message))

    @contextlib.contextmanager
    def covering(self, arguments: list[Any], differentiable: bool) -> Iterator[list[Any]]:
        """Leave out a graph's operators and their backward pass. Run it on what this yields."""
        self._lineage.source(_Source(self._sites.here(), False))
        self._covering += 1
        try:
            # Gradients add up inside the graph until they reach an alias, and eagerly after that.
            places = range(-len(arguments), 0)
            yield list(map(self._alias, arguments, places)) if differentiable else arguments
        finally:
            self._lineage.source(_Source(Site(()), True))
            self._covering -= 1

    def _alias(self, tensor: Any, from_last: int) -> Any:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        is_plain |= placements.is_dtensor(type(tensor))
        if not (is_plain and tensor.layout == torch.strided and tensor.requires_grad):
            return tensor
        with torch.enable_grad():
            alias = _aten.alias.default(tensor)
        self._timeline.ledger.watch_gradient(alias, from_last)
        self._lineage.replace_last(_Source(Site(()), False))
        return alias

    def outputs(self, tensors: dict[str, Any]) -> None:
        for label, tensor in tensors.items():
            self._listing.output(label, tensor)

    def _close(self) -> None:
        """End the present stretch, because a graph or the other pass comes next."""
        entries, listing, timeline = self._entries, self._listing, self._timeline
        if not entries:
            return
        self._listing, self._entries = Listing(timeline.labels), []
        backward = entries[0].backward and not self._whole
        is_inside = [entry.backward and self._whole for entry in entries]
        pairs = zip(entries, listing.nodes, strict=True)
        stretch = Stretch(
            groups=tuple(
                ("backward",) * inside + entry.site.group
                for entry, inside in zip(entries, is_inside, strict=True)
            ),
            origins=tuple(timeline.origin(n.op, e.site.frames, e.site.modules) for e, n in pairs),
            phases=tuple(entry.phase for entry in entries),
            backward_tags=frozenset(tag for tag, inside in enumerate(is_inside) if inside),
            runs=1,
            recorded=listing.generated(backward),
        )
        places = set()
        for (site, _, _, settled), origin in zip(entries, stretch.origins, strict=True):
            if settled and (place := (settled.text, site.frames)) not in places:
                places.add(place)  # a loop's later launches share the first one's row
                stretch.written[origin.id] = timeline.kernel_lines(settled.lines, site)
                stretch.settled[settled.text.source.rstrip()] = settled[:3]
        timeline.inputs.update(dict.fromkeys(listing.inputs))
        timeline.order[stretch, backward] = None
        timeline.ledger.stretches.append(stretch)


def _in_backward(forward: Site, here: Site) -> Site:
    """Place a backward operator at its forward one, or in a module that is computed again."""
    if not forward.frames:
        return here
    return here._replace(frames=(*forward.frames[:1], *here.frames[1:])) if here.group else forward
