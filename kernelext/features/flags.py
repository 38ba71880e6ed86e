"""This module checks the flags that a magic and its Python function share, and runs the feature."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from kernelext.cell.program import Program
from kernelext.cell.request import Request, Transform, axes_of
from kernelext.features import check, engine
from kernelext.features.trace import lower, trace_program
from kernelext.model import Check, Trace
from kernelext.model.bench import Bench
from kernelext.model.refs import Refs
from kernelext.support.errors import UsageError, unknown
from kernelext.targets import table

Names = str | Iterable[str]


def _trace(
    frontend: str | None,
    wants_kernels: bool,
    program: Program,
    /,
    *,
    target: Names | None = None,
    eager: bool = False,
    dynamic: Names = (),
    text: bool = False,
    **flags: Any,
) -> Trace:
    __tracebackhide__ = True
    targets, asked = _targets(target), _request(program, flags, "target", "eager", "dynamic")
    if frontend == "lazy" and (targets or eager or dynamic):
        raise UsageError("Lazy tensors run on the CPU, and take no target, `eager` or `dynamic`.")
    if eager and dynamic:
        raise UsageError("--dynamic is for a compiler, and --eager uses none. Give one of them.")
    asked = dataclasses.replace(
        asked,
        frontend=frontend,
        target=next(iter(targets), None),
        beside=targets[1:],
        wants_kernels=wants_kernels,
        eager=eager,
        dynamic=axes_of("--dynamic", _names(dynamic)),
    )
    result = trace_program(program, asked)
    result.as_text = text
    result.beside = tuple(result.on(name) for name in targets[1:])
    if wants_kernels:
        lower(result)
    return result


def _check(
    program: Program,
    *,
    target: Names | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    limit: float | None = None,
    text: bool = False,
    **flags: Any,
) -> Check:
    __tracebackhide__ = True
    asked = _request(program, flags, "target", "rtol", "atol", "limit")
    for name, value in {"rtol": rtol, "atol": atol, "limit": limit}.items():
        if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
            raise UsageError(f"{name} is a number of at least 0, not {value!r}.")
    seconds = check.DEFAULT_LIMIT if limit is None else limit
    plan = check.Plan(_targets(target), check.Tolerance(rtol, atol), seconds)
    return check.check(program, asked, plan, text)


def _bench(
    program: Program,
    *,
    device: Names | None = None,
    sweep: str | dict[str, Any] | None = None,
    text: bool = False,
    **flags: Any,
) -> Bench:
    __tracebackhide__ = True
    from kernelext.features import bench

    return bench.bench(program, _request(program, flags, "device", "sweep"), device, sweep, text)


def _refs(program: Program, *, text: bool = False, **flags: Any) -> Refs:
    __tracebackhide__ = True
    from kernelext.features import refs

    return refs.record(program, _request(program, flags), text)


def _anywhere(name: str, program: Program, /, *, on: Any = None, **flags: Any) -> Any:
    """Do a magic's work here, or on the engine of which `on` is a view."""
    __tracebackhide__ = True
    if on is None:
        return _HERE[name](program, **flags)
    return engine.load().inspect(on, name, program, flags)


_HERE: dict[str, Callable[..., Any]] = {
    "trace": functools.partial(_trace, None, False),
    "jaxpr": functools.partial(_trace, "jax", False),
    "fx": functools.partial(_trace, "torch", False),
    "kernels": functools.partial(_trace, None, True),
    "check": _check,
    "bench": _bench,
}
# Each of these magics calls its function with a Program, and with its flags as keywords.
FEATURES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_anywhere, name) for name in _HERE},
    "lazy": functools.partial(_trace, "lazy", False),
    "refs": _refs,
}


def _targets(target: Names | None) -> tuple[str, ...]:
    targets = tuple(dict.fromkeys(_names(target or ())))
    for name in targets:
        table.check(name)
    return targets


def _request(program: Program, flags: dict[str, Any], *also: str) -> Request:
    """Return the Request that the flags make. Transformations apply in their keywords' order."""
    known = ("returns", "grad", "jvp", "vmap", "transforms", "wrt", "text", *also)
    steps: list[str] = []
    for name, value in flags.items():
        if name not in known:
            raise UsageError(
                f"{unknown('flag', name, known)} "
                "Give the function's own keyword arguments with functools.partial."
            )
        if name in ("grad", "jvp") and value:
            steps.append(name)
        elif name == "vmap" and value:
            steps.append(f"vmap {','.join(_names(value))}")
        elif name == "transforms":
            steps += [value] if isinstance(value, str) else value
    returns, wrt = _names(flags.get("returns") or ()), _names(flags.get("wrt") or ())
    if returns and program.callee:
        raise UsageError("A function's outputs are what it returns: `returns` is for cells.")
    if wrt and not {"grad", "jvp"} & set(steps):
        steps.append("grad")
    return Request(returns=returns, transforms=tuple(map(Transform.parse, steps)), wrt=wrt)


def _names(names: Names) -> tuple[str, ...]:
    if not isinstance(names, str | list | tuple | set):
        raise UsageError(f"Expected a name or a list of names, not {names!r}.")
    lists = [names] if isinstance(names, str) else names
    return tuple(name.strip() for each in lists for name in each.split(",") if name.strip())
