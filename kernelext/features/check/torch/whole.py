"""This module compares a whole cell under Dynamo with the plain one.

Each graph is compared with its kernels elsewhere. What remains is Dynamo itself: Python that it
runs once while tracing, and bakes into a graph.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelext.analysis.compare import Array, Tolerance, Verdict, compare
from kernelext.backends.torch import gradients, hooks
from kernelext.backends.torch.capture import Capture
from kernelext.backends.torch.on_target import stand_ins
from kernelext.backends.torch.state import version
from kernelext.backends.torch.tracing import printing
from kernelext.backends.torch.triton.launcher import Launcher
from kernelext.cell.reach import Reach
from kernelext.features.check.torch.reference import Watch
from kernelext.features.check.torch.tensors import to_array

Results = dict[str, Array]  # by label


class Effects:
    """Effects reads what one run of a cell gives: its outputs, and the tensors that it changes."""

    def __init__(self, reach: Reach, launcher: Launcher) -> None:
        self._launcher = launcher
        tensors = [found for found in reach.arrays["torch"].values() if _is_plain(found.value)]
        self._before = [(label, tensor, _state(tensor)) for label, tensor in tensors]

    def read(self, outputs: dict[str, Any]) -> Results:
        found = dict(gradients.tensors_in(outputs).values())
        for label, value in outputs.items():
            numbers = hooks.tree_leaves(value)
            if numbers and all(type(each) in (bool, int, float) for each in numbers):
                found[label or "result"] = np.array(numbers, np.float64)
        # A hand-written kernel's write leaves the version as it was.
        launched = {storage._cdata for storage in self._launcher.changed}
        for label, tensor, writes in self._before:
            is_changed = _state(tensor) != writes or tensor.untyped_storage()._cdata in launched
            found |= {f"{label} (in place)": tensor} if is_changed else {}
            found |= {f"grad {label}": tensor.grad} if tensor.is_leaf else {}
        plain = {label: value for label, value in found.items() if _is_plain(value)}
        numbers = {k: Array(v, "float32") for k, v in found.items() if type(v) is np.ndarray}
        return {label: _copied(to_array(value)) for label, value in plain.items()} | numbers


def _state(tensor: Any) -> object:
    """A foreach operator leaves a stand-in's version as it was, but gives it new contents."""
    return version(tensor), stand_ins.contents(tensor)


def _is_plain(value: Any) -> bool:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return is_dense and not (value.is_quantized or hasattr(value, "__tensor_flatten__"))


def _copied(array: Array) -> Array:
    return Array(array.values.copy(), array.dtype)  # the tensor is about to be put back


class Plain:
    """This reference runs the plain cell. Both sides use eager's arithmetic, so none is excused."""

    def __init__(
        self, capture: Callable[[Launcher], Capture], launcher: Callable[[], Launcher], grad: bool
    ) -> None:
        """With `grad`, the results include the gradients of a backward pass after the cell."""
        self._capture, self._launcher, self._grad = capture, launcher, grad

    @functools.cached_property
    def results(self) -> Results:
        return self.run(0, self._launcher())

    def expected(self, key: str) -> Array:
        return self.results[key]

    def exact(self, key: str) -> None:
        return None

    as_cast = exact

    def nearby(self, key: str) -> list[np.ndarray]:
        return []

    def unset(self, key: str) -> np.ndarray | bool:
        """Mark what differs between two plain runs, such as a time or uninitialized memory."""
        a, b = self.results[key].values, self.again.get(key, self.results[key]).values
        return a.shape != b.shape or (a != b) & ((a == a) | (b == b))

    @functools.cached_property
    def again(self) -> Results:
        return self.run(1, self._launcher())

    def run(self, fill: int, launcher: Launcher) -> Results:
        """Run the cell, with `fill` in all memory that it leaves uninitialized."""
        with printing(False), self._capture(launcher).plainly() as (cell, reach):
            effects = Effects(reach, launcher)
            with Watch(fill, keeps_draws=False), warnings.catch_warnings(action="ignore"):
                results = effects.read(outputs := cell())
                if self._grad:
                    _backward(outputs)
                    later = effects.read({}).items()
                    results = {k: v for k, v in later if k.startswith("grad ")} | results
            return results


def _backward(outputs: dict[str, Any]) -> None:
    ends = [found.value for found in gradients.tensors_in(outputs).values() if found.value.grad_fn]
    # Not ones, which would hide any fault in the gradient of a softmax or a norm.
    draw = np.random.default_rng(0).standard_normal
    with hooks._DisableAutocast():
        torch.autograd.backward(ends, [torch.tensor(draw(end.shape)).to(end) for end in ends])


def difference(traced: Results, plain: Plain, tolerance: Tolerance) -> Verdict | None:
    """Return the verdict on the first of the traced run's results that isn't the plain cell's."""
    shared = (label for label in traced if label in plain.results)
    verdicts = (compare(label, traced[label], label, plain, tolerance) for label in shared)
    return next((verdict for verdict in verdicts if verdict.message), None)
