"""This module launches a hand-written kernel under each autotuning candidate in turn."""

import contextlib
import functools
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelext.analysis.compare import TOLERANCES, Array, Tolerance, Verdict, compare
from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.triton.call import KernelError, by_name, settle, tensors_in
from kernelext.backends.torch.triton.launcher import Choice, Launcher
from kernelext.backends.torch.triton.portable import Text, is_jit, jit_of
from kernelext.backends.torch.triton.writes import loaded, written
from kernelext.cell.sources import Frame
from kernelext.features.check.torch.tensors import to_array
from kernelext.support import progress

_NOISE = 20  # times the usual change that rounding the inputs makes

Written = dict[tuple[str, int], Array]  # by an argument's name, and a place among its tensors


@dataclass
class Sweep(Launcher):
    """Before a kernel's first launch with any given sizes, this tries all of its candidates."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    tried: dict[Choice, None] = field(default_factory=dict)
    differing: dict[Choice, str] = field(default_factory=dict)  # with the candidate that came first
    unrestored: dict[Text, str] = field(default_factory=dict)  # with the argument
    largest_error: float = 0.0
    narrowest: str = "float64"  # the least precise type that a kernel with candidates wrote
    # By kernel, the file and line of each frame that led to its first launch, innermost first.
    callers: dict[Text, list[Frame]] = field(default_factory=dict)
    _seen: set[Any] = field(default_factory=set)

    def launch(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        jit, first = jit_of(kernel), None
        text, frames = Text.of(jit), traceback.walk_stack(None)
        self.callers.setdefault(text, [(frame.f_code.co_filename, n) for frame, n in frames])
        for candidate, given in self.settings(kernel, args, kwargs):
            if (key := (text, settle(jit, grid, args, given)[0].arguments)) in self._seen:
                break
            self._seen.add(key)
            launch = _Launch(jit, grid, given | by_name(jit, args, given), candidate)
            if first is None and (exposed := _exposed(kernel, launch)):
                self._repeat(launch, exposed)
            if sum(each == text for each, _ in self.offered) < 2:
                break
            progress.step(f"Trying {text.name} with {candidate}")
            if (results := self._results(launch)) is not None:
                self.tried[text, candidate] = None
                first = first or (launch, results)
                self._compare(launch, results, *first)
        return super().launch(kernel, grid, args, kwargs)

    def _compare(
        self, launch: "_Launch", got: Written, first: "_Launch", expected: Written
    ) -> None:
        nearby = functools.cache(lambda: self._results(_nudged(first)) or expected)
        for key, ours in got.items():
            self.narrowest = max(self.narrowest, ours.dtype, key=_rtol)
            verdict = agreement("", ours, expected[key], self.tolerance)
            if verdict.message and self.tolerance == Tolerance() and ours.values.dtype.kind == "f":
                # Where terms cancel, rounding moves the result as far as the inputs' last bits do.
                moved = np.nanmedian(np.abs(nearby()[key].values - expected[key].values))
                allowed = Tolerance(_rtol(ours.dtype), _NOISE * float(np.nan_to_num(moved)))
                verdict = agreement("", ours, expected[key], allowed)
            if verdict.message:
                self.differing.setdefault((Text.of(launch.jit), launch.candidate), first.candidate)
            else:
                self.largest_error = max(self.largest_error, verdict.error)

    def _repeat(self, launch: "_Launch", exposed: set[str]) -> None:
        """Note an argument that a second run changes again, as the autotuner's trials would."""
        once = self._results(launch) or {}
        with _undone(launch.tensors(exposed).values()):
            if once:
                self._results(launch, written(launch.jit) - exposed)
            twice = self._results(launch) or {}
        for key in launch.tensors(exposed).keys() & once.keys():
            if agreement("", twice[key], once[key], self.tolerance).message:
                self.unrestored.setdefault(Text.of(launch.jit), key[0])

    def _results(self, launch: "_Launch", undone: set[str] | None = None) -> Written | None:
        """Return what one candidate writes, and undo that. A tuner skips one that gives None."""
        tensors = launch.tensors(written(launch.jit))
        with _undone((tensors if undone is None else launch.tensors(undone)).values()):
            try:
                self.attempt(launch.jit, launch.grid, (), launch.arguments, launch.candidate)
            except KernelError as error:
                if error.kind != "skipped":
                    raise
                return None
            arrays = {key: to_array(tensor) for key, tensor in tensors.items()}
            return {key: Array(each.values.copy(), each.dtype) for key, each in arrays.items()}


class _Launch(NamedTuple):
    jit: Any
    grid: Any
    arguments: dict[str, Any]  # by name, with the launch's options
    candidate: str

    def tensors(self, names: set[str]) -> dict[tuple[str, int], Any]:
        inside = ((name, tensors_in(self.arguments[name])) for name in sorted(names))
        return {(name, at): tensor for name, each in inside for at, tensor in enumerate(each)}


def _exposed(kernel: Any, launch: _Launch) -> set[str]:
    """Name the arguments that a kernel updates, and that its autotuner doesn't put back."""
    while not (is_jit(kernel) or hasattr(kernel, "configs")):
        kernel = kernel.fn
    if is_jit(kernel) or len(kernel.configs) < 2:
        return set()
    if kernel.user_defined_pre_hook or any(config.pre_hook for config in kernel.configs):
        return set()
    safe = {*kernel.restore_value, *kernel.reset_to_zero}
    # Another argument may be the same tensor, as in `kernel(x, x)`.
    read = {id(tensor) for tensor in launch.tensors(loaded(launch.jit)).values()}
    changed = launch.tensors(written(launch.jit)).items()
    kept = {id(tensor) for tensor in launch.tensors(safe).values()}
    return {name for (name, _), tensor in changed if id(tensor) in read - kept}


def _nudged(launch: _Launch) -> _Launch:
    """Return the same launch, on inputs whose last bit is changed at random."""
    arguments, draw = dict(launch.arguments), np.random.default_rng(0).uniform
    for name in loaded(launch.jit) - written(launch.jit):
        if torch.is_tensor(old := arguments[name]) and old.dtype in (torch.float32, torch.float64):
            factors = 1 + 2 * torch.finfo(old.dtype).eps * draw(-1, 1, old.shape)
            if 0 not in old.stride():
                arguments[name] = old.new_empty_strided(old.shape, old.stride())
                arguments[name].copy_(old.detach() * torch.tensor(factors).to(old))
    return launch._replace(arguments=arguments)


@contextlib.contextmanager
def _undone(tensors: Iterable[Any]) -> Iterator[None]:
    with hooks._disable_current_modes():
        before = [(t, stand_ins.contents(t) or t.untyped_storage().clone()) for t in tensors]
    yield
    with hooks._disable_current_modes():
        for tensor, old in before:
            if isinstance(old, torch.UntypedStorage):
                tensor.untyped_storage().copy_(old)
            else:
                stand_ins.write(tensor, old)


def agreement(
    label: str, got: Array, first: Array, given: Tolerance, narrowest: str = "float64"
) -> Verdict:
    """Compare two candidates' results, which add up their terms in different orders.

    The rounding error of a sum follows its terms and not its result, so an element near zero may
    be off by as much as a typical one.
    """
    if given == Tolerance() and first.values.dtype.kind in "fc":
        sizes = np.abs(first.values[np.isfinite(first.values) & (first.values != 0)])
        rtol = max(_rtol(first.dtype), _rtol(narrowest))
        given = Tolerance(rtol, 2 * rtol * float(np.median(sizes)) if sizes.size else None)
    return compare(label, got, None, _First(first), given)


def _rtol(dtype: str) -> float:
    return TOLERANCES.get(dtype, (0.25 * dtype.startswith("float8"),))[0]


@dataclass(frozen=True)
class _First:
    """This reference is the first candidate's result, and excuses nothing."""

    array: Array

    def expected(self, key: Any) -> Array:
        return self.array

    def exact(self, key: Any) -> None:
        return None

    as_cast = exact

    def nearby(self, key: Any) -> list[np.ndarray]:
        return []

    def unset(self, key: Any) -> bool:
        return False
