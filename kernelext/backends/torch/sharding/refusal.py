"""This module keeps a cell that talks to other ranks from the magics that really run it."""

import dataclasses

from kernelext.backends.torch import tracing
from kernelext.backends.torch.sharding.cell import has_ranks, sharded
from kernelext.cell.program import Program
from kernelext.cell.reach import Reach
from kernelext.cell.request import Request
from kernelext.support.errors import UsageError

_REFUSED = (
    "{magic} can't run a cell that talks to other ranks, and {why}. Use %%kernels to inspect the "
    "cell, or %%run_on on every rank to run it once."
)


def require_one_rank(program: Program, request: Request, magic: str) -> None:
    """These magics run a cell as often as they need to, and other ranks couldn't keep in step."""
    if not has_ranks():
        return
    if label := sharded(Reach.of(program)):
        raise UsageError(_REFUSED.format(magic=magic, why=f"`{label}` is spread over them"))
    # Only a run shows whether plain tensors are exchanged. An inspection's is harmless.
    plain = dataclasses.replace(request, eager=True, transforms=(), target=None, beside=())
    with tracing.printing(False):
        trace = tracing.trace(program, plain)
    if "collectives" in trace.stages:  # it doesn't list those on the host
        places = (f"line {each.line} has one {each.kind}" for each in trace.collectives)
        raise UsageError(_REFUSED.format(magic=magic, why=next(places, "this one does")))
    for end in (each for each in trace.findings if each.kind == "incomplete"):
        why = f"this one may, as it can't be inspected past line {end.line}"
        raise UsageError(_REFUSED.format(magic=magic, why=why))
