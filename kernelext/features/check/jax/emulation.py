"""This module runs a jaxpr on the CPU, and each of its Pallas kernels under a watch for faults."""

import bisect
import contextlib
import functools
import hashlib
import importlib.util
import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from kernelext.analysis.compare import TOLERANCES
from kernelext.backends.jax import hooks
from kernelext.backends.jax import pallas as interpreter
from kernelext.backends.jax.jaxprs import all_equations, from_equations, used_variables
from kernelext.backends.jax.xla.lowering import platform_of
from kernelext.cell.sources import Sources
from kernelext.features.check.jax.eager import to_array
from kernelext.features.refs import accesses, control, pallas, values
from kernelext.features.refs.hazards import Budget, Device, Fault, Watch
from kernelext.features.refs.machine import Machine
from kernelext.features.refs.tape import Site, Stop, Tape, TooLong
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.targets.table import Target

_RULES = accesses.RULES | control.RULES | pallas.RULES
_DEVICES: dict[str, Device] = {"cuda": "gpu", "rocm": "gpu", "tpu": "tpu"}


class Emulation:
    """An Emulation runs a cell's kernels as one target would, and notes what it couldn't check."""

    def __init__(self, sources: Sources, target: Target, cpu: Any, limit: float) -> None:
        self.names: dict[str, None] = {}  # of the kernels that ran
        self.launches = 0
        self.kernel = ""  # the name of the one that is running
        self.notes: dict[str, None] = {}
        self.remembers = True  # whether results are kept, for a later run of the same launches
        self.is_watched = True  # whether every kernel was
        self.agrees = True  # whether Pallas's interpreter can run them all, with the same results
        self._sources, self._target, self._cpu = sources, target, cpu
        self._budget = Budget(limit, time.monotonic() + limit)
        self._cell = Machine(Tape(sources), _RULES | {"pallas_call": self._launch}, cpu)
        self._cell.platform = platform_of(target)
        self._inner = Machine(Tape(sources), _RULES, cpu)
        self._root = Site(None)
        self._known: dict[Any, list[Any]] = {}
        self._compared: set[int] = set()

    def evaluate(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        with jax.default_device(self._cpu):
            outputs = self._cell.run(self._root, jaxpr, list(map(self._cell.adopt, arguments)))
            jax.effects_barrier()
        for finding in self._cell.tape.findings():
            if finding.kind == "incomplete":  # such as a `shard_map`, which JAX has run for us
                self.is_watched = False
                self.notes[f"{finding.message.partition(':')[0]}, so faults in it are missed."] = (
                    None
                )
        return outputs

    def _launch(self, machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
        params = site.eqn.params
        self.kernel = params["name"] or params["jaxpr"].debug_info.func_name
        contents = (np.ascontiguousarray(values.stored(each)).tobytes() for each in operands)
        digests = tuple(hashlib.sha1(each).digest() for each in contents)
        key = id(params["jaxpr"]), id(params["grid_mapping"]), digests
        self._budget.check("the cell")
        if (outputs := self._known.get(key)) is None:
            progress.step(f"Emulating {self.kernel}")
            outputs = self._run(site, operands, self._device(site.eqn))
        if self.remembers:
            self._known[key] = outputs
        self.names[self.kernel], self.kernel = None, ""
        self.launches += 1
        return outputs

    def _device(self, eqn: Any) -> Device:
        own = _written_for(eqn)
        if self._target.kind == "cpu":
            return own
        device = _DEVICES.get(self._target.kind)
        if not device:
            raise Stop("Pallas has no back end for this target.")
        if own and own != device:
            other = "tpu" if own == "tpu" else "h100"
            raise Stop(f"it is written for a {own.upper()}. Check it with -t {other}.")
        return device

    def _run(self, site: Site, operands: list[Any], device: Device) -> list[Any]:
        try:
            outputs = self._watched(site, operands, device)
        except (Fault, TooLong):
            raise
        except Stop as stop:
            try:
                outputs = self._interpreted(site.eqn, operands)
            except Unavailable:
                raise stop from None
            self.is_watched = False
            self.notes[f"`{self.kernel}` wasn't watched for faults: {stop}"] = None
            return outputs
        if id(site.eqn.params["jaxpr"]) not in self._compared:
            self._compared.add(id(site.eqn.params["jaxpr"]))
            self._confirm(site, operands, outputs)
        return outputs

    def _watched(self, site: Site, operands: list[Any], device: Device) -> list[Any]:
        locks = _may_lock(site.eqn.params["jaxpr"])

        def run(*variation: Any) -> tuple[Watch, list[Any]]:
            watch = Watch(self._sources, site, device, self._budget, not locks, *variation)
            self._inner.tape = watch
            return watch, list(_RULES["pallas_call"](self._inner, site, operands))

        def change(sign: int, varied: Sequence[Site], last: float = math.inf) -> str:
            with _quietly():
                again = run(varied, sign, last)[1]
            return next(_changes(site, outputs, again), "")

        watch, outputs = run()
        # Reading undefined memory is usual, as in a ragged block. A result must not depend on it.
        for sign in (1, -1) if watch.suspects else ():
            if element := change(sign, list(watch.suspects)):
                try:
                    raise _blamed(watch.suspects, functools.partial(change, sign))
                except TooLong:
                    message = "depends on undefined memory. Raise --limit to find the read."
                    raise Fault(f"{element} {message}") from None
        if watch.overhang and _has_triton() and not _is_mosaic_gpu(site.eqn):
            if _written_for(site.eqn) == "gpu":
                raise watch.overhang
            self.notes[f"`{self.kernel}` names no back end. In Triton's, {watch.overhang}"] = None
        if watch.race:
            self.notes[
                f"`{self.kernel}` names no device, so its grid ran in order. On a GPU it would "
                f"race: {watch.race}."
            ] = None
        if locks:
            self.notes[f"`{self.kernel}` uses an atomic's result, so races in it are missed."] = (
                None
            )
        return outputs

    def _confirm(self, site: Site, operands: list[Any], outputs: list[Any]) -> None:
        """Compare the watched run with Pallas's interpreter, which shares no code with it."""
        try:
            with _quietly():
                theirs = self._interpreted(site.eqn, operands)
            pairs = enumerate(zip(outputs, theirs, strict=True))
            if all(_is_near(*pair) for at, pair in pairs if at not in site.dropped):
                return
            reason = "Pallas's interpreter gives other values."
        except Unavailable as error:
            reason = str(error).rstrip(".") + "."
        self.agrees = False
        self.notes[
            f"The values of `{self.kernel}` are from kernelext's emulator alone. {reason}"
        ] = None

    def _interpreted(self, eqn: Any, operands: list[Any]) -> list[Any]:
        inputs = [hooks.Var(atom.aval) for atom in eqn.invars]
        outputs = [hooks.Var(variable.aval) for variable in eqn.outvars]
        alone = from_equations([eqn.replace(invars=inputs, outvars=outputs)], inputs, outputs)
        return interpreter.evaluate(
            alone, operands, max(self._budget.deadline - time.monotonic(), 1)
        )


def _blamed(suspects: dict[Site, dict[int, str]], change: Callable[..., str]) -> Fault:
    """Find the read, and then the grid step, from which on undefined values change an output."""
    sites = list(suspects)
    # The sites before it stay varied, since a NaN from one of them would hide what this one does.
    count = bisect.bisect(range(1, len(sites)), False, key=lambda n: bool(change(sites[:n]))) + 1
    site, steps = sites[count - 1], list(suspects[sites[count - 1]])
    at = bisect.bisect(steps[:-1], False, key=lambda last: bool(change(sites[:count], last)))
    element = change(sites[:count], steps[at]) or change(sites)
    fault = Fault(f"{suspects[site][steps[at]]} {element} depends on that.")
    fault.places = site.places
    return fault


def _written_for(eqn: Any) -> Device:
    """Return the device that a kernel's parameters or operations are for, if they are for one."""
    mapping, module = eqn.params["grid_mapping"], type(eqn.params["compiler_params"]).__module__
    if "triton" in module or _is_mosaic_gpu(eqn):
        return "gpu"
    if "mosaic" in module or mapping.num_index_operands or mapping.num_scratch_operands:
        return "tpu"
    for inner in all_equations(eqn.params["jaxpr"]):
        name = inner.primitive.name
        if (
            name == "masked_load"
            and inner.params["args_tree"].unflatten(inner.invars)[2] is not None
        ):
            return "gpu"
        if name.startswith(("atomic_", "dma_")):
            return "gpu" if name.startswith("atomic_") else "tpu"
    return None


def _is_mosaic_gpu(eqn: Any) -> bool:
    return "mosaic_gpu" in type(eqn.params["compiler_params"]).__module__


def _has_triton() -> bool:
    """Say whether Pallas has a Triton back end, which jax 0.12.2 doesn't."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _may_lock(kernel: Any) -> bool:
    """Say whether a kernel uses what an atomic returns, by which its programs can take turns."""
    used = used_variables(kernel)
    return any(
        any(map(_may_lock, hooks.jaxprs_in_params(eqn.params)))
        or (eqn.primitive.name.startswith("atomic_") and eqn.outvars[0] in used)
        for eqn in kernel.eqns
    )


def _changes(site: Site, first: list[Any], second: list[Any]) -> Iterator[str]:
    """Yield an element of each output that differs between two runs."""
    lanes = (lane for _, lane in sorted(site.lanes.items()) if lane.role == "output")
    for at, (lane, a, b) in enumerate(zip(lanes, first, second, strict=True)):
        differs = values.differ(values.stored(a), values.stored(b))
        if differs.any() and at not in site.dropped:
            yield f"`{lane.name}{np.argwhere(differs)[0].tolist() or '[...]'}`"


def _is_near(ours: Any, theirs: Any) -> bool:
    """Say whether two runs differ by no more than XLA's fusions round."""
    a, b = to_array(ours), to_array(theirs)
    rtol = 10 * TOLERANCES.get(a.dtype, (0, 0))[0]
    if not rtol:
        return bool(np.array_equal(a.values, b.values, equal_nan=a.values.dtype.kind in "fc"))
    largest = np.abs(a.values[np.isfinite(a.values)]).max(initial=0)
    return bool(np.allclose(a.values, b.values, 0, rtol * largest, equal_nan=True))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide what a kernel prints when it is run again."""
    jax.effects_barrier()
    with contextlib.redirect_stdout(io.StringIO()):
        yield
        jax.effects_barrier()
