"""What share of distilgpt2's kernel lines, forward and backward, link to source on each target."""

import os
import sys
import time
from pathlib import Path

import kernelext

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def main():
    import workloads

    os.environ["KERNELEXT_KEEP_LOWERED"] = "0"  # or a second run would lower nothing
    model, ids = workloads.distilgpt2()
    trace = kernelext.trace(lambda ids: model(ids).logits, ids, grad=True, target="cpu")
    shares = []
    for target in ("cpu", "metal", "h100", "mi300x"):
        start = time.perf_counter()
        generated = [kernel for kernel in trace.on(target).kernels if kernel.language != "library"]
        seconds = time.perf_counter() - start
        linked, computing = workloads.linked_lines(generated)
        shares.append(linked / computing)
        share = f"{linked}/{computing} lines linked ({shares[-1]:.1%})"
        print(f"{target:7} {len(generated):3} kernels  {share}  {seconds:.1f} s")
    return min(shares) < 0.95


if __name__ == "__main__":
    sys.exit(main())
