"""An 8B Llama's training step on each card: whether it fits, its time, and its dearest lines.

Name targets as arguments to choose them. Each takes a minute or two. It exits with 1 if a step has
a gap, or if estimating adds more than 5% to lowering.
"""

import collections
import contextlib
import functools
import gc
import pkgutil
import sys
import time
from pathlib import Path
from unittest import mock

from quiet_shell import run, shell

from kernelext.views.trace.answers import answer, as_lines
from kernelext.worker import helper

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from programs.test_llama import EIGHT_B, STEP

TARGETS, MOST = ("h100", "h200", "b200", "mi300x"), 0.05
SETUP = f"""
%load_ext kernelext
import torch, transformers
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{EIGHT_B}, use_cache=False))
    ids = torch.randint(1000, (2, 2048))
model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
"""
TORCH = "kernelext.backends.torch"
# All that is done only for the estimate's sake, while tracing, while lowering and afterwards.
ESTIMATING = [
    *(f"{TORCH}.ledger.Ledger.{name}" for name in ("hold", "operator", "called", "returned")),
    *(f"{TORCH}.ledger.Ledger.{name}" for name in ("accumulated", "watch_gradient", "close")),
    f"{TORCH}.inductor.allocations.read",
    f"{TORCH}.work.of_call",
    f"{TORCH}.inductor.work._of_loops",
    f"{TORCH}.plan.of",
    "kernelext.analysis.estimate.of",
]
spent, collecting = collections.Counter(), collections.Counter()


def on_collection(phase, _):
    collecting["seconds"] += time.process_time() * (1 if phase == "stop" else -1)


def clock():
    """Leave out the cycle collector. Its pauses take seconds here, and land on whatever runs."""
    return time.process_time() - collecting["seconds"]


def timed(name):
    function = pkgutil.resolve_name(name)

    @functools.wraps(function)
    def call(*args, **kwargs):
        start = clock()
        try:
            return function(*args, **kwargs)
        finally:
            spent["estimating"] += clock() - start

    return mock.patch(name, call)


def main():
    run(SETUP)
    gc.callbacks.append(on_collection)
    failed = False
    for target in sys.argv[1:] or TARGETS:
        spent.clear()
        with contextlib.ExitStack() as stack:
            for name in ESTIMATING:
                stack.enter_context(timed(name))
            # The helper's work is done here, so that one clock sees all of it.
            here = lambda name, *args: pkgutil.resolve_name(name)(*args)  # noqa: E731
            stack.enter_context(mock.patch.multiple(helper, call=here, warm=mock.DEFAULT))
            start = clock()
            run(f"%%kernels -o t -t {target}{STEP};")
            whole = clock() - start
        trace, share = shell.user_ns["t"], spent["estimating"] / (whole - spent["estimating"])
        lines = sorted(trace.estimate.lines.items(), key=lambda item: -item[1])[:3]
        print(*as_lines([answer(trace)]), *filter(None, [trace.estimate.shortfall]), sep="\n  ")
        print("  " + ", ".join(f"line {line}: {seconds * 1e3:.0f} ms" for line, seconds in lines))
        print(f"  Lowering took {whole:.0f} s, and estimating added {share:.1%}.", flush=True)
        failed |= share > MOST or bool(trace.estimate.gaps)
    return failed


if __name__ == "__main__":
    sys.exit(main())
