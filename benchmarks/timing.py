"""`%%bench` against independent timers, its coverage of two models, and its own overhead.

Run it on a quiet machine. It exits with 1 if a target is missed.
"""

import runpy
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import torch
from torch.utils.benchmark import Timer

import kernelext
from kernelext.support import progress
from kernelext.views.bench.card import bench_html

WORKLOADS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "workloads.py"))
ROUNDS = {"torch_timer": 15, "jax_loop": 31}  # a timer differs from itself by 20% between rounds
MOST_SECONDS = 3.5  # docs/performance.md says why it isn't 3
missed = []


def report(name, figure, target, met):
    print(f"{name:58} {figure:>32}   {target}{'' if met else '   MISSED'}", flush=True)
    missed.append(not met)


def torch_layer(x, w):
    return torch.nn.functional.gelu(x @ w) * 2


def jax_layer(x, w):
    return jax.nn.gelu(x @ w) * 2


def torch_timer(function, *args):
    names = {"f": function, "args": args}
    timer = Timer("f(*args)", globals=names, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.5).median


def jax_loop(function, *args):
    function(*args).block_until_ready()
    times = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        function(*args).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def accuracy(name, function, compiled, args, timer):
    """The two take turns, so that a change in the machine's load reaches both."""
    compiled(*args)
    ours, theirs = {"eager": [], "compiled": []}, {"eager": [], "compiled": []}
    for _ in range(ROUNDS[timer.__name__]):
        theirs["eager"].append(timer(function, *args))
        for row in kernelext.bench(function, *args, device="cpu").rows:
            ours[row.mode].append(row.median)
        theirs["compiled"].append(timer(compiled, *args))
    for mode in ours:
        off = statistics.median(a / b - 1 for a, b in zip(ours[mode], theirs[mode], strict=True))
        figure = f"{off:+.1%} of {min(theirs[mode]) * 1e3:.2f} to {max(theirs[mode]) * 1e3:.2f} ms"
        report(f"{name}, {mode}", figure, "within 10%", abs(off) <= 0.1)


def coverage(name, bench):
    times = bench.trace.times
    share = sum(times.kernels) / times.total
    figure = f"{share:.1%} of {times.total * 1e3:.1f} ms"
    report(f"time in kernels, {name}", figure, "at least 90%", share >= 0.9)


def overhead(name, function, *args):
    """With the peaks' first measurement and the figure. Generating kernels counts as compiling."""
    steps = [("", time.perf_counter())]
    with progress.watching(lambda step: steps.append((step, time.perf_counter()))):
        bench = kernelext.bench(function, *args, device="cpu")
    steps.append(("Drawing", time.perf_counter()))
    bench_html(bench)
    ends = [at for _, at in steps[1:]] + [time.perf_counter()]
    compiling = ("Tracing", "Lowering", "Compiling", "Generating")
    seconds = sum(
        end - start
        for (step, start), end in zip(steps, ends, strict=True)
        if not step.startswith(compiling)
    )
    seconds -= bench.rows[0].compile_seconds  # eager JAX's, within its first run
    what = f"a small {name} cell, beyond compiling"
    report(what, f"{seconds:.1f} s", f"at most {MOST_SECONDS} s", seconds <= MOST_SECONDS)


def main():
    print(f"jax {jax.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    jax.config.update("jax_platforms", "cpu")
    torch.compile(torch_layer, backend="eager")(*torch.ones(2, 4, 4))  # imports the compiler
    overhead("JAX", jax_layer, *jnp.ones((2, 64, 64)))
    overhead("PyTorch", torch_layer, *torch.ones(2, 64, 64))
    for rows in (640, 4096):
        args = torch.randn(rows, 512), torch.randn(512, 512)
        compiled = torch.compile(torch_layer, dynamic=False)
        accuracy(f"torch.utils.benchmark, {rows} rows", torch_layer, compiled, args, torch_timer)
        args = tuple(jnp.array(each.numpy()) for each in args)
        accuracy(
            f"block_until_ready loop, {rows} rows", jax_layer, jax.jit(jax_layer), args, jax_loop
        )
    loss, params, x = WORKLOADS["jax_transformer"]()
    coverage("the JAX transformer's gradient", kernelext.bench(jax.grad(loss), params, x))
    model, ids = WORKLOADS["distilgpt2"]()
    with torch.no_grad():
        coverage("distilgpt2", kernelext.bench(lambda ids: model(ids).logits, ids, device="cpu"))
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
