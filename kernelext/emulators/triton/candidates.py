"""This module lists the candidates of a hand-written Triton kernel that is launched eagerly."""

import functools
from typing import Any

from kernelext.backends.torch.triton import portable
from kernelext.backends.torch.triton.call import Call
from kernelext.backends.torch.triton.candidates import Candidate
from kernelext.backends.torch.triton.portable import Text
from kernelext.emulators.triton.front_end import Specialized, specialize
from kernelext.targets.table import Target


def candidates(
    text: Text, calls: tuple[Call, ...], tuned: tuple[str, ...], target: Target
) -> list[Candidate]:
    found = []
    for call in calls:
        kernel = specialize(call, target, text)
        scalars = {name: each for name, each in kernel.arguments.items() if type(each) is int}
        job = functools.partial(_job, kernel)
        found.append(Candidate(_values(kernel, tuned), job, text.copy_name, call.grid, scalars))
    return found


def _values(kernel: Specialized, tuned: tuple[str, ...]) -> dict[str, Any]:
    """Return what a configuration sets, or else the constants that the launch passes."""
    given, options = kernel.arguments, kernel.options
    names = tuned or [each.name for each in kernel.source.fn.params if each.is_constexpr]
    values = {name: given[name] for name in names if name in given}
    values = {k: v.__name__ if portable.is_jit(v) else v for k, v in values.items()}
    values |= {"num_warps": options.num_warps, "num_stages": options.num_stages}
    values |= {"maxnreg": given["maxnreg"]} if given.get("maxnreg") else {}
    return values | ({"num_ctas": options.num_ctas} if options.num_ctas > 1 else {})


def _job(kernel: Specialized) -> tuple[Any, Any, dict[str, Any]]:
    return kernel.source, kernel.gpu, vars(kernel.options)
