"""This module says what `%sparse --bench` needs from each library. The defaults suit the CPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

Converter = Callable[[], Any]  # each call converts the matrix anew


class TimedMatrix:
    """A TimedMatrix converts and multiplies a validated matrix, using the matrix's own library."""

    where: str  # the library and the device, in words
    original: Any  # safe to hand to the library, which may sort it
    formats: tuple[str, ...]  # the likeliest winners first, as time may run out
    refusals: tuple[type[Exception], ...]  # what the library raises when it can't do something

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def dense(self, values: np.ndarray) -> Any:
        """Return these values as an array with the matrix's dtype, on its device."""
        return values.astype(self.original.dtype)

    def converter(self, format: str, block: int) -> Converter:
        raise NotImplementedError

    def multiply(self, matrix: Any, operand: Any) -> Any:
        return matrix @ operand

    def wait(self, result: Any) -> None:
        """Block until the device has computed this result."""
