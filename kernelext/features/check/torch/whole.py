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
from kernelext.backends.torch.state import version
from kernelext.backends.torch.tracing import printing
from kernelext.cell.reach import Reach
from kernelext.features.check.torch.reference import Watch
from kernelext.features.check.torch.tensors import to_array

Results = dict[str, Array]  # by label


class Effects:
    """Effects reads what one run of a cell gives: its outputs, and the tensors that it changes."""

    def __init__(self, reach: Reach) -> None:
        tensors = [found for found in reach.arrays["torch"].values() if _is_plain(found.value)]
        self._before = [(label, tensor, version(tensor)) for label, tensor in tensors]

    def read(self, outputs: dict[str, Any]) -> Results:
        found = dict(gradients.tensors_in(outputs).values())
        for label, value in outputs.items():
            numbers = hooks.tree_leaves(value)
            if numbers and all(type(each) in (bool, int, float) for each in numbers):
                found[label or "result"] = np.array(numbers, np.float64)
        for label, tensor, writes in self._before:
            found |= {f"{label} (in place)": tensor} if version(tensor) != writes else {}
            found |= {f"grad {label}": tensor.grad} if tensor.is_leaf else {}
        plain = {label: value for label, value in found.items() if _is_plain(value)}
        numbers = {k: Array(v, "float32") for k, v in found.items() if type(v) is np.ndarray}
        return {label: _copied(to_array(value)) for label, value in plain.items()} | numbers


def _is_plain(value: Any) -> bool:
    is_dense = torch.is_tensor(value) and value.layout == torch.strided and not value.is_nested
    return is_dense and not (value.is_quantized or hasattr(value, "__tensor_flatten__"))


def _copied(array: Array) -> Array:
    return Array(array.values.copy(), array.dtype)  # the tensor is about to be put back


class _Plain:
    """This reference runs the plain cell. Both sides use eager's arithmetic, so none is excused."""

    def __init__(self, capture: Callable[[], Capture]) -> None:
        self._capture = capture
        self.results = self._run(fill=0)

    def expected(self, key: str) -> Array:
        return self.results[key]

    def exact(self, key: str) -> None:
        return None

    as_cast = exact

    def nearby(self, key: str) -> list[np.ndarray]:
        return []

    def unset(self, key: str) -> np.ndarray | bool:
        """Mark what differs between two plain runs, such as a time or uninitialized memory."""
        a, b = self.results[key].values, self._again.get(key, self.results[key]).values
        return a.shape != b.shape or (a != b) & ((a == a) | (b == b))

    @functools.cached_property
    def _again(self) -> Results:
        return self._run(fill=1)

    def _run(self, fill: int) -> Results:
        with printing(False), self._capture().plainly() as (cell, reach):
            effects = Effects(reach)
            with Watch(fill, keeps_draws=False), warnings.catch_warnings(action="ignore"):
                outputs = cell()
            return effects.read(outputs)


def difference(
    traced: Results, capture: Callable[[], Capture], tolerance: Tolerance
) -> Verdict | None:
    """Return the verdict on the first of the traced run's results that isn't the plain cell's."""
    plain = _Plain(capture)
    shared = (label for label in traced if label in plain.results)
    verdicts = (compare(label, traced[label], label, plain, tolerance) for label in shared)
    return next((verdict for verdict in verdicts if verdict.message), None)
