"""Whether the kernels generated from CPU tensors are those that torch.compile writes on the device.

python benchmarks/fidelity.py TARGET [PROGRAM]...    TARGET is cpu, or names the attached card
"""

import difflib
import sys
import warnings

import programs
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import kernelext
from kernelext.backends.torch.helper import attention
from kernelext.targets import table


def real_code(name, device):
    """The wrappers, and whether there is a backward pass."""
    with torch.device(device):
        function, *args = programs.CASES[name]()

    def run():
        outputs = tree_leaves(torch.compile(function, dynamic=False)(*args))
        if ends := [output.sum() for output in outputs if output.requires_grad]:
            sum(ends).backward()
        return bool(ends)

    return run_and_get_code(run)


def differences(name, target):
    """Our linked lines and library calls that the real code lacks, each with its nearest there."""
    grad, wrappers = real_code(name, "cpu" if target == "cpu" else "cuda")
    theirs = {line.strip() for wrapper in wrappers for line in wrapper.split("\n")}
    trace = kernelext.kernels(*programs.CASES[name](), target=target, grad=grad)
    for kernel in trace.kernels:
        lines = kernel.text.split("\n")
        for ours in (lines[number - 1].strip() for number in kernel.links):
            if ours not in theirs:
                yield kernel.name, ours, difflib.get_close_matches(ours, theirs, 1)


def wrong_attention(target):
    for row in programs.ATTENTION:
        with torch.device("cuda"), warnings.catch_warnings(action="ignore"):
            args, options = programs.attention_call(*row)
            real = torch.nn.attention.SDPBackend(torch._fused_sdp_choice(*args, **options)).name
        ours = attention._choose(table.TARGETS[target], *args, row[-1])
        if not real.lower().startswith(ours):
            yield row, ours, real


def main(target, *names):
    failed = False
    for name in names or programs.CASES:
        found = list(differences(name, target))
        print(f"{name:26} {len(found)} lines differ", *found[:3], sep="\n    ")
        failed |= bool(found)
    if target != "cpu":
        found = list(wrong_attention(target))
        print(f"attention: {len(found)} of {len(programs.ATTENTION)} differ", *found[:20], sep="\n")
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
