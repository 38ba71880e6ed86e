"""What a large notebook costs a small cell: a list of a million objects, and a long chain.

Each figure comes from a new process. It exits with 1 if a target is missed.
"""

import contextlib
import io
import json
import operator
import resource
import subprocess
import sys
import time

import psutil

SETUP = {
    "JAX": "import jax.numpy as jnp\nx = jnp.ones(4)",
    "PyTorch": "import torch\nx = torch.ones(4)",
}
ITEMS = """
class Item:
    def __init__(self, n, after=None):
        self.scale, self.name, self.after = n + 0.5, str(n), after
items = [Item(n) for n in range({count})]
def item(n): return items[n]
chain = None
for n in range({depth}): chain = Item(n, chain)
"""
BY_INDEX, BY_FUNCTION, CHAIN = (
    f"%trace --text x * {item}.scale" for item in ("items[5]", "item(5)", "chain")
)
DYNAMO = "torch.compile(lambda: x * item(5).scale, backend='eager')();"
MOST, MOST_SAVING_ALL = (1.0, 100), (3.0, 200)  # seconds and MB
MOST_GROWTH = 1.25


def measure(framework, cell, count, depth):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    with contextlib.redirect_stdout(io.StringIO()):
        for each in ("%load_ext kernelext", SETUP[framework], "%trace --text x + 1"):
            shell.run_cell(each).raise_error()
        shell.run_cell(ITEMS.format(count=count, depth=depth)).raise_error()
        memory, start = psutil.Process().memory_info().rss, time.perf_counter()
        shell.run_cell(cell).raise_error()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return time.perf_counter() - start, (peak - memory) / 1e6


def beyond(base, *case):
    printed = subprocess.check_output([sys.executable, __file__, json.dumps(case)])
    return [value - less for value, less in zip(json.loads(printed), base, strict=True)]


def main():
    missed = False
    print("| | more time | more memory |\n|---|---|---|")
    for framework in SETUP:
        base = beyond((0, 0), framework, BY_INDEX, 10, 1)

        def row(name, cell, framework=framework, base=base):
            seconds, mb = beyond(base, framework, cell, 10**6, 1)
            print(f"| {framework}: one of a million, {name} | {seconds:.2f} s | {mb:.0f} MB |")
            return seconds, mb

        most = MOST_SAVING_ALL
        if framework == "PyTorch":  # Dynamo wraps every item of a list that a function reads
            most = [1.25 * a + b for a, b in zip(row("Dynamo alone", DYNAMO), most, strict=True)]
        missed |= any(map(operator.gt, row("by its index", BY_INDEX), MOST))
        missed |= any(map(operator.gt, row("through a function", BY_FUNCTION), most))
    base, chains = beyond((0, 0), "JAX", CHAIN, 1, 1), {}
    for depth in (30_000, 120_000):
        seconds, chains[depth] = beyond(base, "JAX", CHAIN, 1, depth)
        print(f"| a chain of {depth:,} objects | {seconds:.2f} s | {chains[depth]:.0f} MB |")
    return missed or chains[120_000] > MOST_GROWTH * 4 * chains[30_000]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*json.loads(sys.argv[1]))))
    else:
        sys.exit(main())
