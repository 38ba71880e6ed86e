"""This module checks a cell's hand-written Triton kernels, which have no eager form.

Each launch is watched for faults, every autotuning candidate must give what the first gives, and
no result may come from memory that nothing wrote.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from kernelext.analysis.compare import Tolerance
from kernelext.backends.torch.parts import Stretch, Tracing
from kernelext.backends.torch.triton.call import KernelError, Place
from kernelext.backends.torch.triton.launcher import Choice, Launcher
from kernelext.backends.torch.triton.portable import Text
from kernelext.cell.program import Program
from kernelext.features.check.torch.candidates import Sweep, agreement
from kernelext.features.check.torch.whole import Plain
from kernelext.model import CheckRow, Finding, Kernel
from kernelext.support import progress
from kernelext.support.errors import first_line
from kernelext.support.wording import count

_RUNS = 5  # of each launch in one check, besides those under other candidates
_STATUS = {"undefined": "undefined", "assertion": "mismatch"}
_UNRESTORED = (
    "`{kernel}` gives another `{name}` each time that it runs, and on a GPU the autotuner runs it "
    "many times on the same tensors. Name `{name}` in `restore_value` or `reset_to_zero`."
)
_VALUES = "Only the cell's own assertions say whether the values are right."


def check(
    plain: Plain, first: Launcher, tolerance: Tolerance, program: Program, findings: list[Finding]
) -> CheckRow:
    """Return the row for a cell's kernels, given the Launcher that has run each of them once."""
    names = tuple(dict.fromkeys(text.name for text, _ in first.launched))
    row = CheckRow(first.target.name, "match", not first.has_gpu, own_kernels=names)
    row = dataclasses.replace(row, kernels_run=len(first.launched))
    _require_time(first)
    progress.step("Running the plain cell")
    sweep = Sweep(first.target, True, first.limit, tolerance=tolerance)
    plain.again = plain.run(1, sweep)
    for place, message in (first.warnings | sweep.warnings).items():
        line = place.line if place.text.filename == program.filename else None
        findings.append(Finding("kernel", line, f"{place.in_words}: {message}"))
    for label in plain.results:
        if unwritten := _unwritten(label, plain, first):
            return dataclasses.replace(row, status="undefined", message=unwritten)
    for text, name in sweep.unrestored.items():
        fields = _at_launch(text, sweep, program)
        message = _UNRESTORED.format(kernel=text.name, name=name)
        return dataclasses.replace(row, status="undefined", message=message, **fields)
    for choice, before in sweep.differing.items():
        if wrong := _under(choice, before, plain, sweep, program):
            return dataclasses.replace(row, **wrong)
    tuned = f", and {count(len(sweep.tried), 'autotuning candidate')} agree" * (
        len(sweep.tried) > 1
    )
    unseen = ""
    for (text, candidate), before in list(sweep.differing.items())[:1]:
        tuned, unseen = (
            "",
            f" With {candidate} in place of {before}, `{text.name}` writes other values",
        )
        if not (plain.results or "assert" in program.text.typed):
            message = (
                f"{unseen[1:]}, and the cell has no output to compare. End it with the result."
            )
            return dataclasses.replace(row, status="unavailable", message=message)
        unseen += ", but no output or assertion of the cell changes."
    faults = "ran" if first.has_gpu else "ran with no fault"
    listed = ", ".join(f"`{name}`" for name in names[:4]) + " and others" * (len(names) > 4)
    return dataclasses.replace(
        row,
        message=f"{listed} {faults}{tuned}.{unseen} {_VALUES}",
        max_abs_error=sweep.largest_error if tuned else None,
    )


def _require_time(first: Launcher) -> None:
    texts = [text for text, _ in first.offered]
    seconds = first.seconds * (_RUNS + max(map(texts.count, texts), default=0))
    if seconds > first.limit:
        about = f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}"
        raise KernelError(
            "slow",
            f"Checking these kernels would take about {about} s, and the limit is "
            f"{first.limit:g} s. Use smaller inputs, or pass `--limit {math.ceil(2 * seconds)}`.",
        )


def _unwritten(label: str, plain: Plain, first: Launcher) -> str | None:
    """Say so if a result follows what uninitialized memory holds, and nothing else."""
    if not (unset := np.atleast_1d(plain.unset(label))).any():
        return None
    repeated = plain.run(0, Launcher(first.target, True, first.limit)).get(label)
    if not (repeated and np.array_equal(repeated.values, plain.results[label].values, True)):
        return None  # it changes from run to run anyway, as a time does
    where = f", in {unset.sum():,} of {unset.size:,} elements" * (unset.size > 1)
    return (
        f"`{label}` comes from memory that nothing wrote{where}. Do the grid and the masks cover "
        "all of each tensor that `torch.empty` made?"
    )


def _under(
    choice: Choice, before: str, plain: Plain, sweep: Sweep, program: Program
) -> dict[str, Any] | None:
    """Run the cell under a candidate that writes other values, and return the fields of a mismatch.

    Those values may be partial sums, whose number follows the block size. So the cell decides.
    """
    text, candidate = choice
    progress.step(f"Running the cell with {candidate}")
    fields = _at_launch(text, sweep, program) | {"status": "mismatch", "against": "the first"}
    under = f"With {candidate} in place of {before}, `{text.name}`"
    try:
        results = plain.run(1, Launcher(sweep.target, True, sweep.limit, choice=choice))
    except AssertionError as error:
        message = f"{under} makes the cell raise {first_line(error)}"
        return fields | {"message": message, "line": program.line_of(error)}
    for label, got in results.items():
        expected = plain.again.get(label, got)
        verdict = agreement(label, got, expected, sweep.tolerance, sweep.narrowest)
        if wrong := verdict.mismatch:
            where = f" in {wrong.count:,} of {got.values.size:,} elements" * (got.values.size > 1)
            fields |= {"mismatch": wrong, "max_abs_error": verdict.error}
            return fields | {"message": f"{under} changes `{label}`{where}."}
    return None


def _at_launch(text: Text, sweep: Sweep, program: Program) -> dict[str, Any]:
    line = next((n for file, n in sweep.callers[text] if file == program.filename), None)
    return {"kernel": _kernel(text), "kernel_lines": (text.first_line,), "line": line}


def joined(compiled: CheckRow, own: CheckRow, tracing: Tracing) -> CheckRow:
    """Add the row of the hand-written kernels to that of the graphs which Inductor compiled."""
    stretches = (part for part, _ in tracing.order if isinstance(part, Stretch))
    eager = sum(k.name in own.own_kernels for part in stretches for k in part.recorded.kernels)
    errors = [each.max_abs_error for each in (compiled, own) if each.max_abs_error is not None]
    parts = [compiled.message, own.message] if compiled.status != "mismatch" else [compiled.message]
    return dataclasses.replace(
        compiled,
        kernels_run=compiled.kernels_run + eager or own.kernels_run,
        max_abs_error=max(errors, default=None) if compiled.status != "unavailable" else None,
        message=" ".join(filter(None, parts)),
        own_kernels=own.own_kernels,
    )


def failed(error: KernelError, launcher: Launcher, program: Program) -> CheckRow:
    """Return the row for a launch that went wrong. Its line is the kernel's, if the cell has it."""
    place: Place | None = error.place
    is_here = place and place.text.filename == program.filename
    return CheckRow(
        launcher.target.name,
        _STATUS.get(error.kind, "unavailable"),
        not launcher.has_gpu,
        kernels_run=len(launcher.launched) + 1,
        line=place.line if place and is_here else program.line_of(error),
        message=error.explanation if is_here else error.summary,
        kernel=place and _kernel(place.text),
        kernel_lines=(place.line,) if place else (),
    )


def note_candidates(error: AssertionError, launcher: Launcher) -> None:
    """Say under which candidates the cell's own assertion failed, as another may be right."""
    for text, candidate in dict.fromkeys(launcher.launched):
        if candidate:
            error.add_note(f"`{text.name}` ran with the autotuning candidate {candidate}.")


def _kernel(text: Text) -> Kernel:
    """Blank lines stand for what is above the function, so its lines keep the editor's numbers."""
    return Kernel(text.name, "triton", "\n" * (text.first_line - 1) + text.source.rstrip(), {})
