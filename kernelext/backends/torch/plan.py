"""This module replays one run of a PyTorch cell, to find its launches and its peak of memory.

The Ledger says in which order the graphs and the eager operators ran. Each graph's Routine says
what Inductor's code allocates, launches and frees.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelext.analysis import costs
from kernelext.backends.torch.inductor.recipe import InductorRecipe
from kernelext.backends.torch.ledger import Block, Call, Operator, Seen
from kernelext.backends.torch.parts import Generated, Graph, Part
from kernelext.backends.torch.routine import Buffer, Routine
from kernelext.backends.torch.sharding.streams import Order
from kernelext.model import Kernel, Origin, Value
from kernelext.model.estimate import Arrays, Launcher, Plan, Step
from kernelext.support.garbage import uncollected
from kernelext.support.wording import in_memory

_FROM_DATA = "the sizes inside a compiled graph that depend on data"
_FIRST_STEP = (
    "This is the optimizer's first step. Its time includes filling the optimizer's state, and its "
    "memory counts that state from the start, as a later step would find it."
)
_GRADIENTS_STAY = (
    "The cell leaves gradients behind. A later run needs up to {} more for them, unless it starts "
    "by setting them to None, as `zero_grad()` does."
)
_ONE_RANK = "These are one rank's figures. The buffers that NCCL keeps for itself aren't counted."
_CUDA_GRAPHS = "CUDA graphs keep memory of their own, so the card may need more than this peak."


@dataclass(eq=False)
class _Life:
    """A Life is one allocation. It lasts from launch `start` until just before launch `end`."""

    value: Value | None
    nbytes: int
    kind: str
    start: int
    label: str = ""
    origins: tuple[Origin, ...] = ()
    end: float = math.inf
    holders: int = 1


@uncollected()
def of(recipe: InductorRecipe, gaps: Sequence[str]) -> Plan:
    return _Replay(recipe).plan(gaps)


class _Replay:
    def __init__(self, recipe: InductorRecipe) -> None:
        self._recipe, self._ledger = recipe, recipe.tracing.ledger
        self._code = {(part, made.backward): made for part, made in recipe.parts}
        self._rows = {
            (part, kernel.backward, _identity(kernel)): row
            for (part, made), rows in zip(recipe.parts, recipe.rows, strict=True)
            for kernel, row in zip(made.kernels, rows, strict=True)
        }
        self._steps: list[Step] = []
        self._lives: list[_Life] = []
        self._of_block: dict[Block, _Life] = {}
        self._saved: dict[Call, dict[str, _Life]] = {}
        self._eager = [
            {kernel.origins[0].id: kernel for kernel in stretch.recorded.kernels}
            for stretch in self._ledger.stretches
        ]
        self._gaps = dict(self._ledger.gaps)
        self._time_gaps = dict(self._ledger.time_gaps)
        self._order = Order()
        self._next: dict[str, Any] = {}  # what the next step says about the time before it

    def plan(self, gaps: Sequence[str]) -> Plan:
        ledger = self._ledger
        for block in ledger.held:
            if block.is_used:
                self._new(block)
        for word, what in ledger.events:
            self._replay(word, what)
        for word, call in reversed(ledger.events):
            if word == "forward" and call.owes_backward and not call.ran_backward:
                self._backward(call)
        at = self._peak()
        alive = [
            Arrays(life.label, life.kind, life.nbytes, 1, life.value, life.origins)
            for life in self._lives
            if life.start <= at < life.end and life.nbytes
        ]
        work: dict[int, float] = collections.defaultdict(float)
        for part, made in self._recipe.parts:
            for tag, weight in costs.work(made.stages["aten"].nodes).items():
                work[part.origins[tag].id] += weight
        origins = self._steps[at].kernel.origins if at < len(self._steps) else ()
        found = (*gaps, *self._gaps), tuple(self._time_gaps), tuple(self._notes(at))
        return Plan(self._steps, alive, origins, work, *found)

    def _notes(self, peak: int) -> Iterator[str]:
        """Yield the ways in which another run of the cell could differ from this one."""
        if self._recipe.tracing.shards:
            yield _ONE_RANK
        if self._ledger.fills_optimizer:
            yield _FIRST_STEP
        if any(step.launcher == "cuda graph" for step in self._steps):
            yield _CUDA_GRAPHS
        lasting = (life for life in self._lives if life.start > peak and life.end == math.inf)
        gradients = sum(life.nbytes for life in lasting if life.kind == "gradients")
        if gradients and self._ledger.sets_gradients:
            yield _GRADIENTS_STAY.format(in_memory(gradients))

    def _replay(self, word: str, what: Any) -> None:
        match word:
            case "new" if what not in self._of_block:
                self._new(what)
            case "free" if what in self._of_block:
                self._release(self._of_block.pop(what))
            case "emptied" if what in self._of_block:
                self._of_block.pop(what).end = len(self._steps)
            case "order":
                getattr(self._order, what[0])(what[1])
            case "operator":
                self._operator(what)
            case "wait":
                self._next["waits"] = True
            case "forward":
                self._forward(what)
            case "backward":
                self._backward(what)
            case "forgotten" if not what.owes_backward:
                for life in self._saved.pop(what, {}).values():
                    self._release(life)

    def _new(self, block: Block) -> None:
        life = _Life(block.value, block.nbytes, block.kind, len(self._steps), block.label)
        if block.made_by and not block.is_held:
            stretch, tag = block.made_by
            life.origins = (self._ledger.stretches[stretch].origins[tag],)
        self._lives.append(life)
        self._of_block[block] = life

    def _release(self, life: _Life) -> None:
        life.holders -= 1
        if not life.holders:
            life.end = min(life.end, len(self._steps))

    def _operator(self, operator: Operator) -> None:
        if kernel := self._eager[operator.stretch].get(operator.tag):
            reads, writes = ([x.block for x in xs] for xs in self._ledger.operands[operator])
            self._order.use([*reads, *writes])
            fills = writes if operator in self._ledger.in_background else None
            self._launch(kernel, self._ledger.stretches[operator.stretch], "eager", fills=fills)
        else:
            self._next["views"] = self._next.get("views", 0) + 1

    def _launch(
        self,
        kernel: Kernel,
        part: Part,
        launcher: Launcher,
        sized: bool = True,
        fills: list[Block] | None = None,
    ) -> None:
        if (row := self._rows.get((part, kernel.backward, _identity(kernel)))) is None:
            return  # a library's call that only makes a view
        kernel = dataclasses.replace(kernel, origins=part.placed(kernel.origins), links={})
        if not sized:
            kernel = dataclasses.replace(kernel, bytes_read=0, bytes_written=0, flops=0, work=None)
        if kernel.work and kernel.work.scratch:
            now = len(self._steps)
            life = _Life(None, kernel.work.scratch, "activations", now, "", kernel.origins, now + 1)
            self._lives.append(life)
        stream: Hashable
        stream, after = self._order.launch(len(self._steps), fills)
        if kernel.eager and kernel.work and (exchange := kernel.work.exchange):
            stream = exchange.group, exchange.devices  # each group sends one thing at a time
        self._steps.append(Step(kernel, row, launcher, stream=stream, after=after, **self._next))
        self._next = {}

    def _forward(self, call: Call) -> None:
        if not (made := self._code.get((call.graph, False))):
            return
        routine = made.routine
        self._order.use(block for _, block in call.inputs)
        arguments = _matched(routine, routine.inputs, call.inputs)
        given = {at: self._of_block[b] for at, b in arguments.items() if b in self._of_block}
        outputs = self._run(call.graph, made, given)
        self._hand_over(made, outputs, call.outputs)
        # An optimizer's new state is counted from the start already.
        taken = {block for _, block in call.inputs}
        state = [(v, block) for v, block in call.outputs if block.is_held and block not in taken]
        for at in _matched(routine, (at for at in outputs if at not in given), state):
            outputs[at].nbytes = 0
        saved = {name: outputs[at] for name, at in routine.outputs if at in outputs}
        if backward := self._code.get((call.graph, True)):
            names = {backward.routine.buffers[at].name for at in backward.routine.inputs}
            saved = {name: life for name, life in saved.items() if name in names}
        self._saved[call] = saved if call.graph.differentiable else {}
        for life in self._saved[call].values():
            life.holders += 1
        # The graph that ends the cell doesn't run, so nothing is seen to free the cell's results.
        times = collections.Counter(name for name, _ in routine.outputs)
        results = {at for name, at in routine.outputs if times[name] > (name in self._saved[call])}
        for at, life in outputs.items():
            if call.outputs or at not in results:
                self._release(life)

    def _backward(self, call: Call) -> None:
        saved, made = self._saved.pop(call, {}), self._code.get((call.graph, True))
        if not made:
            return
        self._order.use(block for (role, _), block in call.places.items() if "gradient" in role)
        buffers = made.routine.buffers
        names = {buffers[at].name: at for at in made.routine.inputs}
        given = {names[name]: life for name, life in saved.items()}
        # Autograd holds the gradients that it passes in. If it never ran, nobody has counted them.
        incoming = [] if call.ran_backward else [at for n, at in names.items() if "tangents" in n]
        tangents = [self._allocate(buffers[at], call.graph) for at in incoming]
        outputs = self._run(call.graph, made, given, owned=True)
        for life in tangents:
            self._release(life)
        if call.gradients is not None:
            self._hand_over(made, outputs, call.gradients[::-1])  # autograd meets them in reverse
        held = collections.Counter(_size(v) for v, block in call.inputs if block.is_held)
        for at, life in outputs.items():
            if call.gradients is None and held[_size(buffers[at].value)]:
                life.kind = "gradients"
            else:
                self._release(life)

    def _run(
        self, graph: Graph, made: Generated, given: dict[int, _Life], owned: bool = False
    ) -> dict[int, _Life]:
        """Follow a Routine, and return what it returns. It frees the inputs if they are `owned`."""
        routine, lives = made.routine, dict(given)
        for life in () if owned else given.values():
            life.holders += 1
        launcher = _launcher(graph, made, self._recipe.target.device_type)
        self._next["graph_inputs"] = len(routine.inputs)
        self._time_gaps |= {costs.LATER_TRIPS: None} if routine.loops else {}
        for word, at in routine.events:
            if word == "new":
                lives[at] = self._allocate(routine.buffers[at], graph)
            elif word == "free" and at in lives:
                self._release(lives.pop(at))
            elif word == "wait":
                self._next["waits"] = True
            elif word == "launch":
                self._launch(routine.launches[at][0], graph, launcher, routine.launches[at][1])
        return lives

    def _allocate(self, buffer: Buffer, graph: Graph) -> _Life:
        self._gaps |= {_FROM_DATA: None} if buffer.nbytes is None else {}
        is_update = any(graph.phases[origin.id] == "optimizer" for origin in buffer.origins)
        kind, origins = "optimizer" if is_update else "activations", graph.placed(buffer.origins)
        life = _Life(buffer.value, buffer.nbytes or 0, kind, len(self._steps), origins=origins)
        self._lives.append(life)
        return life

    def _hand_over(self, made: Generated, outputs: dict[int, _Life], seen: list[Seen]) -> None:
        """Let the tensors that came out of a graph decide when its results are freed."""
        returned = dict.fromkeys(at for _, at in made.routine.outputs if at in outputs)
        new = [(value, block) for value, block in seen if block not in self._of_block]
        for at, block in _matched(made.routine, returned, new).items():
            self._of_block[block] = life = outputs[at]
            life.holders += 1
            life.kind = block.kind if block.kind != "activations" else life.kind

    def _peak(self) -> int:
        """Return the index of the launch during which most memory is taken."""
        changes = [0] * (len(self._steps) + 1)
        for life in self._lives:
            changes[life.start] += life.nbytes
            if life.end < math.inf:
                changes[int(life.end)] -= life.nbytes
        totals = list(itertools.accumulate(changes))
        return totals.index(max(totals))


def _identity(kernel: Kernel) -> object:
    """Return what a launch has in common with the kernel that its part lists for it."""
    return id(kernel) if kernel.language == "library" else (kernel.name, kernel.text)


def _size(value: Value) -> tuple[object, str]:
    sizes = [size for size in value.shape if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(value.shape) else None, value.dtype


def _matched(routine: Routine, buffers: Iterable[int], seen: list[Seen]) -> dict[int, Block]:
    """Pair some of a graph's buffers with tensors, in order and by size.

    Their positions won't do, as AOTAutograd adds outputs, merges inputs and unpacks subclasses.
    """
    waiting: dict[object, collections.deque[Block]] = collections.defaultdict(collections.deque)
    for value, block in seen:
        waiting[_size(value)].append(block)
        waiting[block.nbytes].append(block)  # for a tensor that is only a part of its buffer
    found: dict[Block, int] = {}
    for at in (at for at in buffers if routine.buffers[at].nbytes):
        for alike in waiting[_size(routine.buffers[at].value)], waiting[routine.buffers[at].nbytes]:
            while alike and alike[0] in found:
                alike.popleft()
            if alike:
                found[alike.popleft()] = at
                break
    return {at: block for block, at in found.items()}


def _launcher(graph: Graph, made: Generated, device_type: str) -> Launcher:
    """Inductor doesn't capture a CUDA graph that waits for the device or works on the host."""
    is_asked = device_type == "cuda" and graph.package.settings.inductor.get("triton.cudagraphs")
    on_host = any(kernel.language == "cpp" for kernel in made.kernels)
    waits = any(word == "wait" for word, _ in made.routine.events)
    return "cuda graph" if is_asked and not (on_host or waits) else "inductor"
