"""The `%%recompiles` listeners of both frameworks record what they see in this module's Log."""

import contextlib
import re
import reprlib
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from kernelext.backends.hooks import MissingHook
from kernelext.cell.sources import Frame
from kernelext.model.recompiles import Change
from kernelext.support.errors import first_line
from kernelext.support.users_code import is_users

_RUNS_THE_CELL = "kernelext.features.recompiles"  # the module whose frame is just outside the cell
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80


@dataclass
class Compiled:
    framework: str
    function: str
    identity: Hashable  # tells functions of one name apart; for a JAX operation, its call site
    frames: tuple[Frame, ...]  # the user's, outermost first
    arguments: str = ""
    changes: tuple[Change, ...] = ()
    internal: bool = False
    seconds: float = 0.0
    details: str = ""
    follows: "Compiled | None" = None  # the part before a graph break, if it had the same cause


@dataclass(frozen=True)
class Remark:
    """A Remark is a finding that isn't about one compilation."""

    kind: str
    frames: tuple[Frame, ...]
    summary: str
    fix: str = ""
    details: str = ""


@dataclass
class Log:
    compiled: list[Compiled] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Turn a listener's exception into a finding, since raising it would end the cell."""
        try:
            yield
        except MissingHook as error:
            self.remarks.append(Remark("missing_hook", (), str(error)))
        except Exception as error:
            note = f"This report is incomplete. {first_line(error)}"
            self.remarks.append(Remark("unavailable", user_frames(), note))


def stack() -> Iterator[types.FrameType]:
    """Yield the frames of the current stack, from the innermost out to the cell."""
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") != _RUNS_THE_CELL:
        yield frame
        frame = frame.f_back


def user_frames() -> tuple[Frame, ...]:
    frames = [(frame.f_code.co_filename, frame.f_lineno or 0) for frame in stack()]
    return tuple(frame for frame in reversed(frames) if is_users(frame[0]))


def variable_for(matches: Callable[[object], bool]) -> str | None:
    """Return the name of the user's global that holds a compiled function, such as a lambda."""
    scope = next((f.f_globals for f in stack() if is_users(f.f_code.co_filename)), {})
    return next((k for k, v in list(scope.items()) if not k.startswith("_") and matches(v)), None)


def brief(value: object) -> str:
    """Return a short `repr` that contains no address."""
    if isinstance(value, types.FunctionType | type):
        return value.__name__
    if type(value).__repr__ is object.__repr__:
        return f"<{type(value).__name__}>"
    return re.sub(r" at 0x[0-9a-f]+", "", " ".join(_REPR.repr(value).split()))
