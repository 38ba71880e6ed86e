"""This module notes, while a cell is traced, what runs and when each tensor's memory is freed.

It sees only the tensors that Python or autograd holds. What a compiled graph allocates inside is
in its Routine, and `plan.py` puts the two together.
"""

import functools
import re
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kernelext.backends.torch import hooks
from kernelext.cell.reach import Reach
from kernelext.model import Value

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Operator(NamedTuple):
    stretch: int  # an index into the Ledger's `stretches`
    tag: int


@dataclass(eq=False)
class Block:
    """A Block is the memory of one tensor and its views."""

    value: Value
    nbytes: int
    kind: str
    label: str = ""
    made_by: Operator | None = None
    is_held: bool = False  # whether it is there before the cell starts
    is_used: bool = True


Seen = tuple[Value, Block]  # a tensor's own shape and dtype, and its memory


class Span(NamedTuple):
    """A Span is the bytes of a Block from a tensor's first element to its last."""

    block: Block
    start: int
    stop: int
    nbytes: int  # of the tensor itself


@dataclass(eq=False)
class Call:
    """A Call is one run of a compiled graph."""

    graph: Any
    inputs: list[Seen]
    owes_backward: bool  # whether `--grad` adds a backward pass, which may never really run
    outputs: list[Seen] = field(default_factory=list)
    gradients: list[Seen] | None = None  # None unless its backward pass was watched to its end
    ran_backward: bool = False
    # The memory of each "input" and "output", and of its " gradient", by its position.
    places: dict[tuple[str, int], Block] = field(default_factory=dict)


class Ledger:
    """Each of `events` is a word, and the Block, Operator or Call that it is about."""

    def __init__(self, device_type: str = "cpu") -> None:
        self.events: list[tuple[str, Any]] = []
        self.held: list[Block] = []
        self.stretches: list[Any] = []
        self.operands: dict[Operator, tuple[list[Span], list[Span]]] = {}  # taken, and written
        self.gaps: dict[str, None] = {}
        self.time_gaps: dict[str, None] = {}
        self.in_background: set[Operator] = set()  # collectives that the next launch doesn't await
        self.fills_optimizer = self.sets_gradients = False
        self._device_type, self._is_open = device_type, True
        self._blocks: dict[int, tuple[Block, weakref.ref[Any]]] = {}  # by their storage's address
        self._optimizers: list[Any] = []
        self._old_gradients: list[tuple[Any, Any]] = []  # each parameter, and its `.grad`
        self._call: Call | None = None

    def hold(self, reach: Reach) -> None:
        """Count what the notebook holds: all of a model, and any other tensor once it is used."""
        self._optimizers = reach.instances(torch.optim.Optimizer)
        modules = reach.instances(torch.nn.Module)
        kinds = {id(t): "weights" for m in modules for t in vars(m).get("_buffers", {}).values()}
        kinds |= {id(tensor): "optimizer" for tensor in self._state()}
        for _, tensor in reach.arrays["torch"].values():
            if isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
                kinds[id(tensor)] = "weights"
                if tensor.grad is not None:
                    kinds[id(tensor.grad)] = "gradients"
                    self._old_gradients.append((tensor, tensor.grad))
        for key, (label, tensor) in reach.arrays["torch"].items():
            for _, block in self._see([tensor], "other", is_held=True):
                block.kind, block.label = kinds.get(key, block.kind), block.label or label
                block.is_used = block.kind != "other"

    def operator(
        self,
        op: Any,
        taken: list[Any],
        written: list[Any],
        tag: int,
        kind: str,
        in_background: bool = False,
    ) -> None:
        """Note an eager operator, which is in the stretch that is being recorded."""
        self._drop_old_gradients(quickly=True)
        here = Operator(len(self.stretches), tag)
        reads = [_span(x, self._block(x, "other")) for x in self._on_device(taken)]
        writes = [_span(x, self._block(x, kind, here)) for x in self._on_device(written)]
        for span in reads:
            span.block.is_used = True
        self.operands[here] = reads, writes
        self.events.append(("operator", here))
        self.in_background |= {here} if in_background else set()
        if is_sized_by_data := _is_sized_by_data(op, taken):
            name = op.overloadpacket.__name__
            self.gaps[f"the size of what `{name}` gives, which depends on data"] = None
        if is_sized_by_data or (reads and not writes and (written or op is hooks.read_scalar)):
            self.events.append(("wait", None))  # the host needs something from the device

    def order(self, word: str, what: Any) -> None:
        """Note a call on a stream or an event, as in `sharding/streams.py`."""
        if self._is_open:
            self.events.append(("order", (word, what)))

    def keep(self, tensors: list[Any], kind: str, label: str) -> None:
        """Count memory that a library holds from one step to the next, as DDP does its buckets."""
        for _, block in self._see(tensors, kind, is_held=True):
            if not block.label:
                block.kind, block.label = kind, label

    def name(self, tensor: Any, label: str) -> None:
        for _, block in self._see([tensor], "weights"):
            block.label = label

    def resized(self, tensor: Any, is_allocated: bool) -> None:
        """Note that a tensor has given up its memory or got it back, whoever else holds it."""
        for _, block in self._see([tensor], "weights"):
            self.events.append(("new" if is_allocated else "emptied", block))

    def is_held(self, tensor: Any) -> bool:
        """Say whether a tensor's memory was there before the cell started."""
        known = (self._blocks.get(x.untyped_storage()._cdata) for x in self._on_device([tensor]))
        return any(each and each[0].is_held for each in known)

    def accumulated(self, tensors: list[Any], is_users: bool) -> None:
        """Note the tensors with which autograd sets a `.grad`."""
        self.sets_gradients |= is_users
        for _, block in self._see(tensors, "gradients"):
            block.kind = "gradients"

    def reserve(self, tensor: Any, nbytes: int) -> None:
        """Give a size to a library's buffer, whose stand-in has none."""
        for _, block in self._see([tensor], "activations"):
            block.nbytes, block.value = nbytes, Value((nbytes,), "uint8")

    def called(self, graph: Any, inputs: Collection[Any], owes_backward: bool) -> None:
        if self._is_open:
            self._drop_old_gradients()
            self._call = Call(graph, self._see(inputs, "other"), owes_backward)
            for _, block in self._call.inputs:
                block.is_used = True
            self.events.append(("forward", self._call))
            for at, tensor in enumerate(inputs):
                self._place(self._call, "input", at, tensor)

    def returned(self, outputs: list[Any]) -> None:
        """Note the outputs of the graph that was just called, and watch for its backward pass."""
        if not (self._is_open and (call := self._call)):
            return
        call.outputs = self._see(outputs, "activations", is_from_graph=True)
        ledger = weakref.ref(self)  # a timed run's outputs may outlive it

        def note(word: str) -> None:
            if (present := ledger()) and present._is_open and not call.ran_backward:
                call.ran_backward = word == "backward"
                present._drop_old_gradients()
                present.events.append((word, call))

        def starts(_: Any) -> None:
            note("backward")

        def arrives(at: int, number: int, gradients: Any) -> None:
            if present := ledger():
                present._place(call, "output gradient", at, gradients[number])

        for at, x in enumerate(outputs):
            self._place(call, "output", at, x)
            if torch.is_tensor(x) and x.grad_fn is not None:
                x.grad_fn.register_prehook(functools.partial(arrives, at, x.output_nr))
        nodes = [x.grad_fn for x in outputs if torch.is_tensor(x) and x.grad_fn is not None]
        for node in nodes:
            node.register_prehook(starts)
        # The hook lives as long as autograd could still ask for what the graph has saved.
        weakref.finalize(starts, note, "forgotten").atexit = False

    def watch_gradient(self, alias: Any, from_last: int) -> None:
        """Have the gradient that reaches this input of the present graph noted as the graph's."""
        ledger, call = weakref.ref(self), self._call

        def note(gradients: Any) -> None:
            if (present := ledger()) and call:
                seen = present._see(gradients, "activations", is_from_graph=True)
                call.gradients = call.gradients or []
                call.gradients += seen
                at = len(call.graph.inputs) + from_last
                present._place(call, "input gradient", at, gradients[0])

        alias.grad_fn.register_prehook(note)

    def close(self) -> None:
        """Stop watching. A later step finds the optimizer's state there, so it counts as held."""
        for _, block in self._see(self._state(), "optimizer", is_held=True):
            self.fills_optimizer |= not (block.is_held and block.label) and block.nbytes > 8
            if not block.is_held:
                self.held.append(block)
            block.kind, block.is_held = "optimizer", True
        self._is_open, self._call = False, None
        self._blocks, self._optimizers, self._old_gradients = {}, [], []

    def _state(self) -> list[Any]:
        states = [list(vars(optimizer).get("state", {}).values()) for optimizer in self._optimizers]
        return [each for each in hooks.tree_leaves(states) if torch.is_tensor(each)]

    def _place(self, call: Call, role: str, at: int, tensor: Any) -> None:
        for each in self._on_device([tensor])[:1]:
            if known := self._blocks.get(each.untyped_storage()._cdata):
                call.places[role, at] = known[0]

    def _see(self, tensors: Iterable[Any], kind: str, **new: Any) -> list[Seen]:
        return [(_value(x), self._block(x, kind, **new)) for x in self._on_device(tensors)]

    def _block(
        self,
        tensor: Any,
        kind: str,
        made_by: Operator | None = None,
        is_held: bool = False,
        is_from_graph: bool = False,
    ) -> Block:
        """Return a tensor's block. The other arguments describe it if it is new."""
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._blocks:
            kind = "weights" if isinstance(tensor, torch.nn.Parameter) else kind
            block = Block(_value(tensor), storage.nbytes(), kind, made_by=made_by, is_held=is_held)
            self._blocks[key] = block, weakref.ref(storage, self._freeing(key))
            if is_held:
                self.held.append(block)
            elif not is_from_graph:  # the graph's own Routine says when it is allocated
                self.events.append(("new", block))
        return self._blocks[key][0]

    def _on_device(self, values: Iterable[Any]) -> list[Any]:
        """Return the plain tensors that hold these values' memory on the device."""
        found = []
        for x in values if self._is_open else ():
            if type(x) not in _PLAIN and not _has_memory(x):
                continue
            if type(x) not in _PLAIN and hasattr(x, "__tensor_flatten__"):
                found += self._on_device(getattr(x, name) for name in x.__tensor_flatten__()[0])
            elif x.layout != torch.strided or x.is_nested:
                self.gaps["sparse and nested tensors"] = None
            elif x.device.type == self._device_type and hooks._has_storage(x):
                found.append(x)
        return found

    def _freeing(self, key: int) -> Any:
        blocks, events = self._blocks, self.events
        ledger = weakref.ref(self)

        def free(_: Any) -> None:
            if (present := ledger()) and present._is_open:
                events.append(("free", blocks.pop(key)[0]))

        return free

    def _drop_old_gradients(self, quickly: bool = False) -> None:
        """Free each `.grad` that the cell has let go of. We keep those, in order to put them back.

        `zero_grad` drops them all, so between two eager operators it is enough to look at one.
        """
        old = self._old_gradients
        if not old or (quickly and old[0][0].grad is old[0][1]):
            return
        dropped = [gradient for tensor, gradient in old if tensor.grad is not gradient]
        self.events += [("free", block) for _, block in self._see(dropped, "gradients")]
        self._old_gradients = [pair for pair in old if pair[0].grad is pair[1]]


def _has_memory(value: Any) -> bool:
    is_real = torch.is_tensor(value) and not isinstance(value, hooks.FakeTensor)
    return is_real and not torch.nn.parameter.is_lazy(value)


def _value(tensor: Any) -> Value:
    return Value(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _span(x: Any, block: Block) -> Span:
    start, nbytes = x.storage_offset() * x.itemsize, x.nbytes
    if x.is_contiguous():
        return Span(block, start, start + nbytes, nbytes)
    last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return Span(block, start, start + (last + 1) * x.itemsize, nbytes)


def _is_sized_by_data(op: Any, taken: list[Any]) -> bool:
    if torch.Tag.dynamic_output_shape not in getattr(op, "tags", ()):
        return False
    is_lookup = re.fullmatch(r"aten\.(index|one_hot)\..*", str(op))
    return not is_lookup or any(t.dtype in (torch.bool, torch.uint8) for t in taken[1:])
