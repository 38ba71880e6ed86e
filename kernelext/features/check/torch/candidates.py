"""This module launches a hand-written kernel under each autotuning candidate in turn."""

import traceback
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kernelext.analysis.compare import TOLERANCES, Array, Tolerance, Verdict, compare
from kernelext.backends.torch import hooks
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.triton.call import KernelError, settle, tensors_in
from kernelext.backends.torch.triton.launcher import Choice, Launcher
from kernelext.backends.torch.triton.portable import Text, jit_of
from kernelext.backends.torch.triton.writes import written
from kernelext.cell.sources import Frame
from kernelext.features.check.torch.tensors import to_array
from kernelext.support import progress


@dataclass
class Sweep(Launcher):
    """Before a kernel's first launch with any given sizes, this tries all of its candidates."""

    tolerance: Tolerance = field(default_factory=Tolerance)
    tried: dict[Choice, None] = field(default_factory=dict)
    differing: dict[Choice, str] = field(default_factory=dict)  # with the candidate that came first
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
            key = text, settle(jit, grid, args, given)[0].arguments
            if sum(each == text for each, _ in self.offered) < 2 or key in self._seen:
                break
            self._seen.add(key)
            progress.step(f"Trying {text.name} with {candidate}")
            if (results := self._results(jit, grid, args, given, candidate)) is None:
                continue
            self.tried[text, candidate] = None
            name, expected = first = first or (candidate, results)
            for ours, theirs in zip(results, expected, strict=True):
                self.narrowest = max(self.narrowest, ours.dtype, key=_rtol)
                verdict = agreement("", ours, theirs, self.tolerance)
                if verdict.message:
                    self.differing.setdefault((text, candidate), name)
                else:
                    self.largest_error = max(self.largest_error, verdict.error)
        return super().launch(kernel, grid, args, kwargs)

    def _results(
        self, jit: Any, grid: Any, args: Any, given: dict[str, Any], candidate: str
    ) -> list[Array] | None:
        """Return what one candidate writes, and undo that. A tuner skips one that gives None."""
        named = dict(zip(jit.arg_names, args, strict=False)) | given
        tensors = list(tensors_in(tuple(named.get(name) for name in sorted(written(jit)))))
        with hooks._disable_current_modes():
            before = [stand_ins.contents(t) or t.untyped_storage().clone() for t in tensors]
        try:
            self.attempt(jit, grid, args, given, candidate)
        except KernelError as error:
            if error.kind != "skipped":
                raise
            return None
        results = [Array(a.values.copy(), a.dtype) for a in map(to_array, tensors)]
        with hooks._disable_current_modes():
            for tensor, old in zip(tensors, before, strict=True):
                if isinstance(old, torch.UntypedStorage):
                    tensor.untyped_storage().copy_(old)
                else:
                    stand_ins.write(tensor, old)
        return results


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
