"""The public functions. Most are magics' twins, whose results join the history too."""

import sys
from collections.abc import Callable
from typing import Any

from kernelext import saving
from kernelext.analysis import diff
from kernelext.cell.program import from_call
from kernelext.cell.text import CellText
from kernelext.features.dashboard.board import Dashboard
from kernelext.features.dashboard.history import history, recorded
from kernelext.features.devices import survey
from kernelext.features.flags import FEATURES
from kernelext.features.op import op as operator_page
from kernelext.features.recompiles import run as run_listening
from kernelext.features.run_on import run
from kernelext.features.sparse import read as read_layout
from kernelext.model import Check, Devices, Trace
from kernelext.model.bench import Bench
from kernelext.model.recompiles import Recompiles
from kernelext.model.refs import Refs
from kernelext.model.sparse.layout import Layout
from kernelext.support import caches
from kernelext.support.errors import UsageError
from kernelext.support.interrupts import interrupted_safely
from kernelext.views.registry import display

op = recorded(operator_page)
irdiff = recorded(diff.irdiff)
load = recorded(saving.load)


@recorded
def trace(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%trace` for the call `fn(*args)`. Flags are keywords: `grad=True, wrt="w"`."""
    return FEATURES["trace"](from_call(fn, args), **flags)


@recorded
def jaxpr(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%jaxpr` for the call `fn(*args)`."""
    return FEATURES["jaxpr"](from_call(fn, args), **flags)


@recorded
def fx(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%fx` for the call `fn(*args)`."""
    return FEATURES["fx"](from_call(fn, args), **flags)


@recorded
def lazy(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%lazy` for the call `fn(*args)`."""
    return FEATURES["lazy"](from_call(fn, args), **flags)


@recorded
def kernels(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%kernels` for the call `fn(*args)`: `kernelext.kernels(f, x, target="cpu")`."""
    return FEATURES["kernels"](from_call(fn, args), **flags)


@recorded
def check(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Check:
    """`%%check` for the call `fn(*args)`: `kernelext.check(f, x, target="metal").ok`."""
    return FEATURES["check"](from_call(fn, args), **flags)


@recorded
def refs(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Refs:
    """`%%refs` for the call `fn(*args)`."""
    return FEATURES["refs"](from_call(fn, args), **flags)


@recorded
def metal(source: str, *, text: bool = False) -> Trace:
    """`%%metal` for a string. It binds no name: each kernel is an attribute of the result."""
    from kernelext.features.metal import compile_shader

    if not isinstance(source, str):
        raise UsageError(f"Expected Metal source as a string, not {type(source).__name__}.")
    return compile_shader(CellText(source, source, 1), text)


@recorded
def sparse(
    array: Any, /, *, formats: bool = False, bench: bool = False, text: bool = False
) -> Layout:
    """`%sparse` for an array, or the path of a .mtx, .mtx.gz or .npz file."""
    return read_layout(array, "", formats, text, bench)


@interrupted_safely
def run_on(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: str | None = None,
    eager: bool = False,
    receipt: bool = False,
) -> Any:
    """`%%run_on` for the call `fn(*args)`: its value or, with `receipt`, `(value, Run)`."""
    value, done = run(from_call(fn, args), device, eager)
    history.record(done, "run_on")
    return (value, done) if receipt else value


@recorded
def bench(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Bench:
    """`%%bench` for the call `fn(*args)`: `kernelext.bench(f, x, device="cpu", grad=True)`."""
    return FEATURES["bench"](from_call(fn, args), **flags)


def recompiles(
    fn: Callable[..., Any], /, *args: Any, receipt: bool = False, text: bool = False
) -> Any:
    """`%%recompiles` for the call `fn(*args)`: shows the report, and returns the call's value.

    With `receipt`, it shows nothing and returns `(value, report)`.
    """
    __tracebackhide__ = True
    reports: list[Recompiles] = []

    def deliver(report: Recompiles) -> None:
        reports.append(history.record(report, "recompiles"))
        if not receipt or report.stopped_by:  # after an exception it can't be returned
            display(report)

    value = run_listening(from_call(fn, args), deliver, text)
    return (value, *reports) if receipt else value


def devices(*, text: bool = False) -> Devices:
    """List the devices that JAX and PyTorch can run on, as `%devices` does. It starts neither."""
    return survey(text)


def dashboard(*, text: bool = False) -> Dashboard:
    """Return this notebook's results and its devices' memory, as `%dashboard` does."""
    return Dashboard(text)


def show(widget: Any) -> None:
    """Display a result's widget, or a box of them, so that a saved notebook still shows them."""
    from kernelext.views import composed

    composed.show(widget)


def clear_caches() -> None:
    """Forget all that kernelext has compiled, in memory and on disk, and end the helper process.

    Results stay usable. What `jax.jit` and `torch.compile` have cached for you is left alone.
    """
    from kernelext.emulators.metal import cache

    if worker := sys.modules.get("kernelext.worker"):
        worker.helper.stop()
    caches.clear_all()
    cache.clear(cache.location())
