"""The FLOPs of distilgpt2's matrix products, against torch's own counter on a real run."""

import sys
from pathlib import Path

from torch.utils.flop_counter import FlopCounterMode

import kernelext

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def main():
    import workloads

    model, ids = workloads.distilgpt2()
    trace = kernelext.trace(lambda ids: model(ids).logits, ids, grad=True, target="cpu")
    with FlopCounterMode(display=False) as counter:
        model(ids).logits.sum().backward()
    theirs = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    nodes = trace.stages["aten"].nodes + trace.stages["aten_backward"].nodes
    ours = sum(node.flops for node in nodes if "mm." in node.op)
    launched = sum(k.flops * k.calls for k in trace.kernels if k.name.endswith("mm"))
    print(f"FlopCounterMode {theirs:,}; nodes {ours:,}; kernels {launched:,}")
    print(f"all operations {trace.flops:,}; not counted: {trace.costs.uncounted or 'nothing'}")
    return any(abs(count / theirs - 1) > 0.02 for count in (ours, launched))


if __name__ == "__main__":
    sys.exit(main())
