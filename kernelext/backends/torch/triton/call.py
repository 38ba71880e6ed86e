"""A Call is one launch of a hand-written Triton kernel, settled and ready for the helper."""

import inspect
import linecache
import operator
import sys
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelext.backends.torch.on_target.values import Layout
from kernelext.backends.torch.triton import portable, writes
from kernelext.backends.torch.triton.portable import Text
from kernelext.cell import files
from kernelext.support.errors import UsageError
from kernelext.support.users_code import is_users

_MOST_PROGRAMS = (2**31 - 1, 65_535, 65_535)  # along each axis of a GPU's grid


class Place(NamedTuple):
    """A Place is a line of a kernel, or of a function that it calls."""

    text: Text
    line: int

    @property
    def in_words(self) -> str:
        return f"In `{self.text.name}`, on l{_line_of(self.text.filename, self.line)[1:]}"

    def __str__(self) -> str:
        return f"{_line_of(self.text.filename, self.line)}, in {self.text.name}"


@dataclass(eq=False)
class KernelError(UsageError):
    """A hand-written kernel can't be launched, or its launch went wrong.

    `kind` is a Fault's, "skipped" for a candidate that an autotuner would pass over, or "slow".
    """

    kind: str
    message: str
    place: Place | None = None
    candidate: str = ""  # the autotuning candidate that was running
    launch: traceback.FrameSummary | None = None  # the user's line that launched it
    printed: str = ""  # what the kernel printed before that

    @property
    def explanation(self) -> str:
        tuned = f" The autotuning candidate was {self.candidate}."
        return self.message + tuned * bool(self.candidate)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of Triton's frames and ours."""
        # JupyterLab would break a long line in the middle of a word.
        said, *quoted = f"KernelError: {self}".split("\n")
        return ["\n".join([textwrap.fill(said, 100), *quoted])]

    @property
    def summary(self) -> str:
        """Return the error in one paragraph, for a finding that has a line of its own."""
        return f"{self.place.in_words}: {self.explanation}" if self.place else self.explanation

    def __str__(self) -> str:
        if place := self.place:
            quote = place.text.lines.get(place.line, "")
            return _quoting(str(place), self.explanation, place.line, quote)
        if not (self.launch and self.launch.lineno):
            return self.explanation
        filename, line = self.launch.filename, self.launch.lineno
        number = line + files.stripped_lines(filename)
        quote = linecache.getline(filename, line)
        return _quoting(_line_of(filename, number), self.explanation, number, quote)


def _line_of(filename: str, line: int) -> str:
    is_cell = filename.startswith("<") or files.cell_number(filename) is not None
    return f"Line {line}" if is_cell else f"Line {line} of {PurePath(filename).name}"


def _quoting(where: str, message: str, line: int, text: str) -> str:
    return f"{where}: {message}\n{line:4} | {text.strip()[:200]}"


def users_line() -> traceback.FrameSummary | None:
    """Return the innermost line of the user's own code that is running."""
    frames = traceback.walk_stack(sys._getframe())
    found = ((frame.f_code, line) for frame, line in frames if is_users(frame.f_code.co_filename))
    return next((traceback.FrameSummary(c.co_filename, line, c.co_name) for c, line in found), None)


@dataclass(frozen=True)
class Pointer:
    """A Pointer stands for a tensor. It has what Triton reads to specialize a kernel."""

    storage: int  # among the launch's
    layout: Layout

    @property
    def dtype(self) -> Any:
        return self.layout.dtype

    def data_ptr(self) -> int:
        return self.layout.offset * self.dtype.itemsize  # a GPU's storages are all aligned


@dataclass(frozen=True)
class Call:
    name: str
    code: bytes  # the function
    arguments: bytes  # by name, with the launch's options and a Pointer for each tensor
    grid: tuple[int, ...]
    written: frozenset[int]  # the storages that it may write to


@dataclass
class Outcome:
    storages: dict[int, np.ndarray] = field(default_factory=dict)  # the new bytes of those written
    printed: str = ""
    warnings: dict[Place, str] = field(default_factory=dict)


def settle(jit: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Call, list[Any]]:
    """Return a launch as a Call, and one tensor of each storage that it is given."""
    bound = by_name(jit, args, kwargs)
    firsts: dict[int, tuple[int, Any]] = {}

    def pointer(value: Any) -> Pointer | None:
        if not isinstance(value, torch.Tensor):
            return None
        at, _ = firsts.setdefault(value.untyped_storage()._cdata, (len(firsts), value))
        return Pointer(at, Layout.of(value))

    arguments = portable.dumps(kwargs | bound, pointer)
    changed = tensors_in(tuple(bound[name] for name in writes.written(jit)))
    written = frozenset(firsts[tensor.untyped_storage()._cdata][0] for tensor in changed)
    sides = _sides(jit, grid(bound) if callable(grid) else grid)
    call = Call(jit.__name__, portable.dumps(jit), arguments, sides, written)
    return call, [tensor for _, tensor in firsts.values()]


def tensors_in(value: Any) -> Iterator[Any]:
    """Yield the tensors in an argument, which may be a tuple or a descriptor."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        yield from (tensor for each in value for tensor in tensors_in(each))
    elif isinstance(getattr(value, "base", None), torch.Tensor):
        yield value.base


def by_name(jit: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    signature: inspect.Signature = jit.signature
    try:
        given = signature.bind(*args, **{k: kwargs[k] for k in kwargs if k in jit.arg_names})
    except TypeError as error:
        takes = f"`{jit.__name__}` takes ({', '.join(jit.arg_names)})"
        raise KernelError("invalid", f"{takes}, and this launch is wrong: {error}.") from None
    given.apply_defaults()
    for parameter in jit.params:
        value = given.arguments[parameter.name]
        what = f"`{parameter.name}` of `{jit.__name__}`"
        if isinstance(value, np.ndarray | list | dict) and not parameter.is_constexpr:
            kind = type(value).__name__
            raise KernelError("invalid", f"{what} must be a torch tensor or a number, not {kind}.")
        for tensor in tensors_in(value):
            if tensor.layout != torch.strided or tensor.is_nested or parameter.is_constexpr:
                wanted = "a constant, not a tensor" if parameter.is_constexpr else "a dense tensor"
                raise KernelError("invalid", f"{what} must be {wanted}.")
    return dict(given.arguments)


def _sides(jit: Any, grid: Any) -> tuple[int, ...]:
    is_tuple = isinstance(grid, tuple | list) and 1 <= len(grid) <= 3
    if not (is_tuple and all(hasattr(side, "__index__") and side >= 0 for side in grid)):
        example = f"{jit.__name__}[(4,)](...)"
        message = f"A grid is a tuple of one to three counts, as in `{example}`, not {grid!r:.60}."
        raise KernelError("invalid", message)
    sides = tuple(map(operator.index, grid))
    for axis, (side, most) in enumerate(zip(sides, _MOST_PROGRAMS, strict=False)):
        if side > most:
            message = f"A GPU launches at most {most:,} programs along axis {axis}, not {side:,}."
            raise KernelError("invalid", message)
    return sides[: max((at for at, side in enumerate(sides) if side != 1), default=0) + 1]
