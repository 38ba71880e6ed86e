"""This module finds the line of a hand-written kernel that is running, or that raised."""

import sys
import traceback
from typing import Any

from kernelext.backends.torch.triton.call import Place
from kernelext.backends.torch.triton.portable import WRITTEN


def here() -> Place:
    frame: Any = sys._getframe()
    while WRITTEN not in frame.f_globals:
        frame = frame.f_back
    return Place(frame.f_globals[WRITTEN], frame.f_lineno)


def of(error: BaseException) -> Place | None:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    found = (Place(f.f_globals[WRITTEN], line) for f, line in frames if WRITTEN in f.f_globals)
    return next(found, None)
