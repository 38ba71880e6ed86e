"""`%%lazy` runs a cell on copies of its tensors, on torch's lazy TorchScript back end."""

import re
from typing import NoReturn

from kernelext.backends.torch import hooks
from kernelext.backends.torch.sharding.refusal import require_one_rank
from kernelext.cell.program import Program
from kernelext.cell.request import Request
from kernelext.cell.sources import Sources
from kernelext.features.lazy import findings, listing, steps
from kernelext.model import Capture, Trace
from kernelext.model.trace import FixedRecipe
from kernelext.support import progress
from kernelext.support.errors import Unavailable, at_line

_NO_KERNELS = (
    "The lazy back end hands each graph to TorchScript's interpreter, which calls eager's own "
    "kernels. For generated ones, use %%kernels."
)


class _Recipe(FixedRecipe):
    def on(self, target: str) -> NoReturn:
        raise Unavailable(f"A lazy trace has no other target. For {target}, use %%kernels.")


def trace(program: Program, request: Request) -> Trace:
    progress.step("Running on lazy tensors")
    hooks.LAZY.require()
    require_one_rank(program, request, "%%lazy")
    sources = Sources(program)
    try:
        first, second, *third = steps.run(program, request, sources)
    except RuntimeError as error:
        if not re.search(r"lazy tensor|\"lazy:|Lazy' backend", str(error)):
            raise
        why = str(error).partition(". ")[0].partition("\n")[0]
        message = at_line(
            program.line_of(error),
            f"torch's lazy device can't run this. {why}. Try %%trace instead.",
        )
        raise Unavailable(str(message)) from error
    lazy, torchscript = listing.read(first, second, sources)
    used = {label for cut in first.cuts for _, label in cut.data}
    seen = Capture(
        "torch",
        tuple(label for label in first.inputs if label in used),
        sources.shown(),
        tuple(sources.origins),
        lazy,
        (*findings.of(first, second, *third), *hooks.missing_for_state()),
        ("lazy",),
        derived={"torchscript": lambda: torchscript},
    )
    title = "lazy tensors, TorchScript back end"
    return Trace(seen, _Recipe("lazy", title, attached=True, reason=_NO_KERNELS))
