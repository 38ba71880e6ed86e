"""What timing needs from a framework."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np


class Subject(Protocol):
    """A validated matrix. Each call returns only once the device has finished."""

    where: str
    matrix: Any  # safe to hand to the framework, which may sort it
    formats: tuple[str, ...]  # the likeliest winners first, as time may run out
    refusals: tuple[type[Exception], ...]  # how the framework says that it can't do something

    def free_bytes(self) -> int: ...

    def dense(self, values: np.ndarray) -> Any:
        """With the matrix's dtype, on its device."""

    def converter(self, format: str, block: int) -> Callable[[], Any]: ...

    def multiply(self, matrix: Any, operand: Any) -> Any: ...
