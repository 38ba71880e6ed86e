"""What the magics add to the frameworks' own work, in a real kernel, widgets included.

It prints the table of docs/performance.md, and exits with 1 if a target is missed.
"""

import contextlib
import statistics
import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel

WORKLOADS = Path(__file__).parents[1] / "tests/workloads.py"
# The kernel times each cell itself, to the end of its display.
CLOCK = f"""
import gc, runpy, sys, time
workloads, clock, now = runpy.run_path({str(WORKLOADS)!r}), [], time.perf_counter
for event in "pre_run_cell", "post_run_cell":
    get_ipython().events.register(event, lambda _: clock.append(now()))
"""
# From here on, the clock stands still while Python collects its oldest objects.
NO_FULL_COLLECTIONS = """
paused = [0.0]
def pause(phase, info):
    if info["generation"] == 2:
        paused[0] += time.perf_counter() * (1 if phase == "stop" else -1)
gc.callbacks.append(pause)
now = lambda: time.perf_counter() - paused[0]
"""
JAX = "import jax, jax.numpy as jnp\nloss, params, x = workloads['jax_transformer']()"
TORCH = "import torch\nmodel, ids = workloads['distilgpt2']()\ntorch.set_grad_enabled(False)"
GRADIENT = "jax.grad(loss)(params, x)"
COLD = "jax.clear_caches(); gc.collect()"
MAKE_JAXPR = "str(jax.make_jaxpr(jax.grad(loss))(params, x));"
# As `%%fx` does, it stops once it has the graph: no guards are built, and nothing runs.
CAPTURE = """
def stop(graph, inputs):
    raise LookupError
try:
    torch.compile(lambda: model(ids).logits, backend=stop)()
except torch._dynamo.exc.BackendCompilerFailed:
    pass"""


class Kernel:
    def __init__(self, client):
        self._client = client
        self.run(CLOCK)

    def run(self, cell, expression="None"):
        reply = self._client.execute_interactive(
            cell, user_expressions={"it": expression}, output_hook=lambda _: None
        )["content"]
        assert reply["status"] == "ok", reply["evalue"]
        return reply["user_expressions"]["it"]["data"]["text/plain"]

    def seconds(self, cell):
        return float(self.run(cell, "clock[-1] - clock[-2]"))

    def turns(self, *cells, rounds, before="pass"):
        """Return each cell's times. The cells take turns, after one round that warms them up."""

        def timed(cell):
            self.run(before)
            return self.seconds(cell)

        times = [[timed(cell) for cell in cells] for _ in range(rounds + 1)]
        return list(zip(*times[1:], strict=True))


@contextlib.contextmanager
def kernel(setup="%load_ext kernelext"):
    manager, client = start_new_kernel()
    try:
        started = Kernel(client)
        started.run(setup)
        yield started
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def ratio(what, ours, theirs, most):
    """Times are compared within each round, because the server's speed drifts between rounds."""
    share = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    figures = f"{statistics.median(ours):.2f} s against {statistics.median(theirs):.2f} s"
    return what, f"{figures}: {share:.2f}", f"at most {most}", share <= most


def loading():
    times = []
    for _ in range(5):
        with kernel("pass") as new:
            times.append(new.seconds("%load_ext kernelext"))
            assert new.run("pass", "bool({'jax', 'torch'} & sys.modules.keys())") == "False"
    taken = statistics.median(times) * 1e3
    yield "`%load_ext`, which imports no framework", f"{taken:.0f} ms", "at most 50 ms", taken <= 50


def jaxpr():
    cells = MAKE_JAXPR, f"%%jaxpr\n{GRADIENT};", f"%%jaxpr\n{GRADIENT}"
    with kernel(f"%load_ext kernelext\n{JAX}") as jax:
        bare, hidden, shown = jax.turns(*cells, rounds=21, before=COLD)
        yield ratio("`%%jaxpr` against `str(jax.make_jaxpr(...))`", hidden, bare, 2)
        yield ratio("the same with its widget", shown, bare, 2.3)
        bare, shown = jax.turns(*cells[::2], rounds=21, before="gc.collect()")
        yield ratio("the same again, with JAX's caches warm", shown, bare, 2.8)
        jax.run("deep = workloads['jax_transformer'](120)[1]")
        sizes = "%%jaxpr\njax.grad(loss)(deep, x)", cells[2]
        times = jax.turns(*sizes, rounds=5, before=COLD)
        yield ratio("`%%jaxpr` on ten times the layers", *times, 14)
        jax.run(NO_FULL_COLLECTIONS)
        times = jax.turns(*sizes, rounds=5, before=COLD)
        yield ratio("the same without Python's full collections", *times, 11)


def fx():
    with kernel(f"%load_ext kernelext\n{TORCH}") as torch:
        cells = CAPTURE, "%%fx\nmodel(ids).logits"
        bare, ours = torch.turns(*cells, rounds=21, before="torch._dynamo.reset(); gc.collect()")
    yield ratio("`%%fx` with its widget, against a bare Dynamo capture", ours, bare, 1.2)


def repeated(what, session, cell, bare, rounds, share=0.0, before="pass"):
    """A repeated run may add 25 ms, and this share of the bare framework's time."""
    cells = bare, f"%%run_on cpu -o run\n{cell};"
    bares, runs = session.turns(*cells, rounds=rounds, before=before)
    assert session.run("pass", "run.compile_seconds") == "0.0"
    theirs = statistics.median(bares)
    added = statistics.median(a - b for a, b in zip(runs, bares, strict=True)) * 1e3
    figures = f"{added:+.1f} ms on {theirs * 1e3:.1f} ms"
    most = 25 + share * theirs * 1e3
    return f"a repeated `%%run_on`: {what}", figures, f"at most {most:.0f} ms", added <= most


def run_on():
    with kernel(f"%load_ext kernelext\n{JAX}\nw = params[0]['o']") as jax:
        small = "jax.nn.gelu(x @ w)"
        # A full collection takes as long as the gradient, and would fall on either side by chance.
        collected = {"rounds": 25, "share": 0.6, "before": "gc.collect()"}
        for what, cell, names, options in [
            ("a small JAX cell", small, "x, w", {"rounds": 40}),
            ("the JAX transformer's gradient", GRADIENT, "params, x", collected),
        ]:
            function = f"lambda {names}: {cell}"
            jax.run(f"compiled = jax.jit({function})")
            bare = f"jax.make_jaxpr({function})({names}); jax.block_until_ready(compiled({names}));"
            yield repeated(what, jax, cell, bare, **options)
    with kernel(f"%load_ext kernelext\n{TORCH}\nx, w = torch.ones(2, 256, 256)") as torch:
        small = "torch.nn.functional.gelu(x @ w)"
        for what, cell in ("a small PyTorch cell", small), ("distilgpt2", "model(ids).logits"):
            torch.run(f"compiled = torch.compile(lambda: {cell})")
            yield repeated(what, torch, cell, "compiled();", 40, 0.1)


def main():
    parts = {part.__name__: part for part in (loading, jaxpr, fx, run_on)}
    print("| | measured | target |\n|---|---|---|")
    missed = False
    for name in sys.argv[1:] or parts:
        for what, figures, target, holds in parts[name]():
            print(f"| {what} | {figures} | {target}{'' if holds else ', missed'} |", flush=True)
            missed |= not holds
    return missed


if __name__ == "__main__":
    sys.exit(main())
