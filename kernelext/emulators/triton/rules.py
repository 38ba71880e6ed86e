"""These rules carry out a hand-written kernel, which may be wrong as Inductor's never are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import triton.language as tl

from kernelext.emulators.triton import undefined
from kernelext.emulators.triton.builder import Builder
from kernelext.emulators.triton.checks import Checking
from kernelext.emulators.triton.language import Language
from kernelext.emulators.triton.pace import Pace


class Rules(Language):
    def __init__(self, builder: Builder, pace: Pace) -> None:
        super().__init__(builder)
        self._pace = pace

    def truth(self, value: Any) -> bool:
        self._require(getattr(value, "condition", value), "branches on it")
        return super().truth(value)

    def turns(self, condition: Callable[[], Any], is_stuck: bool) -> Iterator[int]:
        return self._pace.of_while(super().turns(condition, is_stuck))

    def ignored(self, atomic: Callable[..., Any]) -> Callable[..., Any]:
        if not isinstance(builder := self.builder, Checking):
            return atomic

        def call(*args: Any, **named: Any) -> None:
            builder.is_ignored = True
            atomic(*args, **named)
            builder.is_ignored = False

        return call

    def callee(self, function: Any) -> Callable[..., Any]:
        return self._flip if function is tl.flip else super().callee(function)

    def _flip(self, x: Any, dim: Any = None) -> Any:
        """Triton flips by combining pairs, which would make a defined value seem undefined."""
        flipped = super().callee(tl.flip)(x, dim)
        if (marks := undefined.marks(x.handle)) is not None:
            undefined.mark(flipped.handle, np.flip(marks, -1 if dim is None else int(dim)))
        return flipped

    def _paced(self, indices: range, bounds: list[Any]) -> Iterable[int]:
        for bound in bounds:
            self._require(bound, "takes a loop's bounds from it")
        return self._pace.over(indices, len(indices), "turns of this loop")

    def _maths(self, function: Any, *args: Any) -> Any:
        result = super()._maths(function, *args)
        handles = [each.handle for each in args if isinstance(each, tl.tensor)]
        if any(undefined.marks(handle) is not None for handle in handles):
            undefined.mark(result.handle, undefined.of_any(*handles))
        return result

    def _require(self, value: Any, use: str) -> None:
        if isinstance(self.builder, Checking) and isinstance(value, tl.tensor):
            self.builder.require(value.handle, use)
