"""What each magic does with a Program, and the magics' plain-Python twins."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from kernelext import frontends
from kernelext.cell.program import Program, from_call
from kernelext.errors import Unavailable, UsageError, unknown
from kernelext.frontends.request import Request
from kernelext.model import Devices, Trace
from kernelext.runtime import devices as attached
from kernelext.runtime.run import run
from kernelext.targets import table

Names = str | Iterable[str]


def inspect(
    program: Program,
    framework: str | None = None,
    wants_kernels: bool = False,
    *,
    target: Names | None = None,
    returns: Names = (),
    grad: bool = False,
    wrt: Names = (),
    text: bool = False,
    **wrong: object,
) -> Trace:
    __tracebackhide__ = True
    for name in wrong:
        raise UsageError(
            f"{unknown('flag', name, ('target', 'returns', 'grad', 'wrt', 'text'))} "
            "Give the function's own keyword arguments with functools.partial."
        )
    targets, wrt = tuple(dict.fromkeys(_names(target or ()))), _names(wrt)
    for name in targets:
        table.check(name)
    if returns and program.callee:
        raise UsageError("A function's outputs are what it returns: `returns` is for cells.")
    first = next(iter(targets), None)
    request = Request(framework, first, _names(returns), grad or bool(wrt), wrt, wants_kernels)
    result = frontends.trace(program, request)
    result.as_text = text
    result.beside = tuple(result.on(name) for name in targets[1:])
    for each in (result, *result.beside) if wants_kernels else ():
        each.opens_on = "kernels"
        # The graph is still worth showing, and the trace has made a finding of the reason.
        with contextlib.suppress(Unavailable):
            each.kernels  # noqa: B018 - generated now, while the cell shows progress
    return result


def _names(names: Names) -> tuple[str, ...]:
    lists = [names] if isinstance(names, str) else names
    return tuple(name.strip() for each in lists for name in each.split(",") if name.strip())


def trace(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%trace` for the call `fn(*args)`. Flags are keywords: `grad=True, wrt="w"`."""
    return inspect(from_call(fn, args), **flags)


def jaxpr(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%jaxpr` for the call `fn(*args)`."""
    return inspect(from_call(fn, args), "jax", **flags)


def fx(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%fx` for the call `fn(*args)`."""
    return inspect(from_call(fn, args), "torch", **flags)


def kernels(fn: Callable[..., Any], /, *args: Any, **flags: Any) -> Trace:
    """`%%kernels` for the call `fn(*args)`: `kernelext.kernels(f, x, target="cpu")`."""
    return inspect(from_call(fn, args), None, True, **flags)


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
    return (value, done) if receipt else value


def devices(*, text: bool = False) -> Devices:
    """`%devices`: what can run here. It starts no framework."""
    return dataclasses.replace(attached.survey(), as_text=text)
