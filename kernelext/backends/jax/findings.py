"""This module places a finding at an equation or an error, before a trace has its sources."""

import dataclasses
import traceback
from collections.abc import Iterable
from typing import Any

from kernelext.backends.jax.groups import model_frames
from kernelext.cell.program import Program
from kernelext.cell.sources import Frame, Sources
from kernelext.model import Finding


def at_equation(kind: str, eqn: Any, program: Program, message: str) -> Finding:
    return _at(kind, [(each.filename, each.line) for each in model_frames(eqn)], program, message)


def at_error(kind: str, error: BaseException, program: Program, message: str) -> Finding:
    passed = traceback.walk_tb(error.__traceback__)
    return _at(kind, [(frame.f_code.co_filename, line) for frame, line in passed], program, message)


def _at(kind: str, frames: Iterable[Frame], program: Program, message: str) -> Finding:
    # A place would count among these sources, and not among the trace's.
    return dataclasses.replace(Sources(program).finding(kind, frames, message), place=None)
