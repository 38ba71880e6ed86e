"""This module has the rules for branches and loops. A loop is run one iteration at a time."""

import itertools
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

from kernelext.backends.jax.jaxprs import scan_arity
from kernelext.features.refs import values
from kernelext.features.refs.machine import Machine, Rule
from kernelext.features.refs.tape import Site, Stop, TooLong, View

# These limits are for one `while`, which may never end.
MOST_ITERATIONS = 200_000
MOST_SECONDS = 60


def _cond(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    branches = site.eqn.params["branches"]
    if platforms := site.eqn.params.get("branches_platforms"):
        fits = (not names or machine.platform in names for names in platforms)
        if (chosen := next((at for at, each in enumerate(fits) if each), None)) is None:
            raise Stop(f"`platform_dependent` has no branch for {machine.platform}.")
    else:
        chosen = min(max(int(operands[0]), 0), len(branches) - 1)
    return machine.call(site, branches[chosen], operands[1:])


def _while(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    params, outer = site.eqn.params, machine.tape.turn
    tests, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry, deadline = operands[fixed:], time.monotonic() + MOST_SECONDS
    for count in machine.tape.turns(itertools.count()):
        going = np.asarray(machine.call(site, params["cond_jaxpr"], operands[:tests] + carry)[0])
        if not going.any():
            break
        if count >= MOST_ITERATIONS or time.monotonic() > deadline:
            raise TooLong(
                f"a while loop is followed for at most {MOST_ITERATIONS:,} iterations or "
                f"{MOST_SECONDS} s, and this one hadn't ended."
            )
        results = machine.call(site, params["body_jaxpr"], operands[tests:fixed] + carry)
        if going.ndim:  # under vmap, the elements whose loop has ended stay as they are
            masks = (going.reshape(going.shape + (1,) * (new.ndim - going.ndim)) for new in results)
            results = [jnp.where(*each) for each in zip(masks, results, carry, strict=True)]
        carry = results
    machine.tape.turn = outer
    return carry


def _scan(machine: Machine, site: Site, operands: list[Any]) -> list[Any]:
    params = site.eqn.params
    fixed, carried = scan_arity(params)
    carry, scanned = operands[fixed : fixed + carried], operands[fixed + carried :]
    xs = [(x, None if isinstance(x, View) else values.stored(x)) for x in scanned]
    avals = [variable.aval for variable in site.eqn.outvars[carried:]]
    ys = [np.empty(aval.shape, values.blank(aval.dtype).dtype) for aval in avals]
    for step in machine.tape.turns(range(params["length"])[:: -1 if params["reverse"] else 1]):
        rows = [
            View(x.buffer, x.positions[step, ...], f"{x.index}[{step}]")
            if host is None
            else values.loaded(host[step, ...], x.dtype)
            for x, host in xs
        ]
        results = machine.call(site, params["jaxpr"], operands[:fixed] + carry + rows)
        carry = results[:carried]
        for y, row in zip(ys, results[carried:], strict=True):
            y[step] = values.stored(row)
    return carry + [values.loaded(y, aval.dtype) for y, aval in zip(ys, avals, strict=True)]


RULES: dict[str, Rule] = {"cond": _cond, "while": _while, "scan": _scan}
