"""This module holds the public functions. Most do for one call what a magic does for a cell."""

# ruff: noqa: F401 - `kernelext` takes its public classes from here too
import sys
from collections.abc import Callable
from typing import Any

from kernelext import saving
from kernelext.analysis import diff
from kernelext.cell.program import from_call
from kernelext.cell.text import CellText
from kernelext.features import engine
from kernelext.features.dashboard.board import Dashboard
from kernelext.features.dashboard.history import history, recorded
from kernelext.features.devices import survey
from kernelext.features.flags import FEATURES
from kernelext.features.op import op as operator_page
from kernelext.features.recompiles import run as run_listening
from kernelext.features.run_on import run
from kernelext.features.sparse import read as read_layout
from kernelext.model import Check, Devices, Finding, Kernel, Node, Run, Stage, Trace
from kernelext.model.bench import Bench
from kernelext.model.diff import Diff
from kernelext.model.op import Op
from kernelext.model.recompiles import Recompiles
from kernelext.model.refs import Refs
from kernelext.model.sparse.layout import Layout
from kernelext.support import caches
from kernelext.support.errors import Unavailable, UsageError
from kernelext.support.interrupts import interrupted_safely
from kernelext.views.registry import display

op = recorded(operator_page)
irdiff = recorded(diff.irdiff)
load = recorded(saving.load)


@recorded
def trace(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """Trace the call `fn(*args)`, as `%%trace` does. Flags are keywords: `grad=True, wrt="w"`."""
    return FEATURES["trace"](from_call(fn, args), **flags)


@recorded
def jaxpr(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """Trace the JAX call `fn(*args)`, as `%%jaxpr` does."""
    return FEATURES["jaxpr"](from_call(fn, args), **flags)


@recorded
def fx(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """Trace the PyTorch call `fn(*args)`, as `%%fx` does."""
    return FEATURES["fx"](from_call(fn, args), **flags)


@recorded
def lazy(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """Run the call `fn(*args)` on PyTorch's lazy tensors, as `%%lazy` does."""
    return FEATURES["lazy"](from_call(fn, args), **flags)


@recorded
def kernels(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """Generate the kernels of `fn(*args)`, as `%%kernels` does: `kernels(f, x, target="cpu")`."""
    return FEATURES["kernels"](from_call(fn, args), **flags)


@recorded
def check(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Check:
    """Compare the kernels of `fn(*args)` with eager, as `%%check` does: `check(f, x).ok`."""
    return FEATURES["check"](from_call(fn, args), **flags)


@recorded
def refs(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Refs:
    """Record how the call `fn(*args)` reads and writes JAX's Refs, as `%%refs` does."""
    return FEATURES["refs"](from_call(fn, args), **flags)


@recorded
def metal(source: str, *, text: bool = False) -> Trace:
    """Compile a string as `%%metal` does. Bind no name: each kernel is the result's attribute."""
    from kernelext.features.metal import compile_shader

    if not isinstance(source, str):
        raise UsageError(f"Expected Metal source as a string, not {type(source).__name__}.")
    return compile_shader(CellText(source, source, 1), text)


@recorded
def sparse(
    array: Any, /, *, formats: bool = False, bench: bool = False, text: bool = False
) -> Layout:
    """Read an array's layout, as `%sparse` does. It may be a Matrix Market or .npz file's path."""
    return read_layout(array, "", formats, text, bench)


@interrupted_safely
def run_on(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: str | None = None,
    eager: bool = False,
    receipt: bool = False,
    on: Any = None,
) -> Any:
    """Run `fn(*args)` as `%%run_on` does. Return its value or, with `receipt`, `(value, Run)`."""
    __tracebackhide__ = True
    value, done = run(from_call(fn, args), device, eager, on)
    history.record(done, "run_on")
    return (value, done) if receipt else value


@recorded
def bench(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Bench:
    """Time the call `fn(*args)`, as `%%bench` does: `bench(f, x, device="cpu", grad=True)`."""
    return FEATURES["bench"](from_call(fn, args), **flags)


def recompiles(
    fn: Callable[..., Any], /, *args: Any, receipt: bool = False, text: bool = False
) -> Any:
    """Run `fn(*args)` as `%%recompiles` does: show the report, and return the call's value.

    With `receipt`, show nothing and return `(value, report)`.
    """
    __tracebackhide__ = True
    reports: list[Recompiles] = []

    def deliver(report: Recompiles) -> None:
        reports.append(history.record(report, "recompiles"))
        if not receipt or report.stopped_by:  # after an exception, it can only be shown
            display(report)

    value = run_listening(from_call(fn, args), deliver, text)
    return (value, *reports) if receipt else value


def devices(*, text: bool = False, on: Any = None) -> Devices:
    """List the devices that JAX and PyTorch can run on, as `%devices` does. It starts neither."""
    return survey(text, on)


def dashboard(*, text: bool = False) -> Dashboard:
    """Return this notebook's results and its devices' memory, as `%dashboard` does."""
    return Dashboard(text)


def show(widget: Any) -> None:
    """Display a result's widget, or a box of them, so that a saved notebook still shows them."""
    from kernelext.views import composed

    composed.show(widget)


def clear_caches(*, on: Any = None) -> None:
    """Forget all that kernelext has compiled, in memory and on disk, and end the helper process.

    Results stay usable. What `jax.jit` and `torch.compile` have cached for you is left alone.
    With `on`, this empties that engine's caches instead, with the arrays that it has stored.
    """
    if on is not None:
        engine.load().clear_caches(on)
        return
    from kernelext.emulators.metal import cache
    from kernelext.support import disk, lowered

    if worker := sys.modules.get("kernelext.worker"):
        worker.helper.stop()
    if lanes := sys.modules.get("kernelext.worker.lanes"):
        lanes.stop()
    caches.clear_all()
    disk.clear(cache.location())
    disk.clear(lowered.location())
