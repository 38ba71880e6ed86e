"""How long `irdiff` takes to align, and whether it finds just the edit. Kernels are left out."""

import random
import sys
import time
from pathlib import Path

import kernelext
from kernelext.model import Capture, Edge, Node, Stage, Trace, Value

FOLDERS = ("tests", "tests/views", "tests/analysis/diff")
sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in FOLDERS]


def report(name, before, after, expected=None, slack=0):
    """`slack` is how many operations may be wrongly called changed."""
    started = time.perf_counter()
    diff = kernelext.irdiff(before, after, kernels=False)
    aligned = time.perf_counter()
    widget = diff.widget()
    # A library's function is one pair, and the expected counts are of operations.
    kinds = diff.added, diff.removed, diff.changed
    counts = tuple(sum(1 + len(pair.inside) for pair in pairs) for pairs in kinds)
    print(
        f"{name:46} {diff.after.operations:7,} operations  {aligned - started:5.2f} s  "
        f"widget {time.perf_counter() - aligned:.2f} s, {len(widget.payload) / 1000:.0f} kB  "
        "+{} -{} ~{}".format(*counts)
    )
    return expected is None or (counts[:2] == expected and counts[2] <= slack)


def transformer():
    import jax
    import workloads

    loss, params, x = workloads.jax_transformer()

    def edited(layers, y):
        return loss([*layers[:7], layers[7] | {"o": layers[7]["o"] * 2}, *layers[8:]], y)

    before = kernelext.trace(jax.grad(loss), params, x)
    after = kernelext.trace(jax.grad(edited), params, x)
    wider = kernelext.trace(jax.grad((more := workloads.jax_transformer(width=512))[0]), *more[1:])
    deeper = kernelext.trace(jax.grad((more := workloads.jax_transformer(13))[0]), *more[1:])
    yield report("JAX gradient, renamed, one layer edited", before, after, (2, 0))
    yield report("JAX gradient, twice as wide", before, wider)
    more = len(deeper.stages["jaxpr"].nodes) - len(before.stages["jaxpr"].nodes)
    yield report("JAX gradient, one more layer", before, deeper, (more, 0))


def distilgpt2():
    import workloads

    model, ids = workloads.distilgpt2()
    before = kernelext.trace(lambda ids: model(ids).logits, ids)
    model.transformer.h[3].mlp.register_forward_hook(lambda *call: call[2].tanh())
    after = kernelext.trace(lambda tokens: model(tokens).logits, ids)
    yield report("distilgpt2, one layer edited", before, after, (1, 0))


def chain(ops):
    """Each operation takes the last one's result, and every binary one takes `x` too."""
    from made_up import Compiler

    values = (Value((8,), "float32"),)
    nodes = [
        Node(at, op, "", (Edge(at - 1, 0), *[Edge(0, 0)] * (op in ("add", "sub"))), values)
        for at, op in enumerate(ops, 1)
    ]
    ends = Node(0, "input", "x", (), values), Node(len(ops) + 1, "output", "", (Edge(len(ops), 0),))
    stage = Stage("jaxpr", "jaxpr", "", {}, tuple(nodes), ends)
    return Trace(Capture("jax", ("x",), (), (), stage, (), ("cpu",)), Compiler())


def chains():
    rng = random.Random(0)
    for size in (10_000, 100_000):
        ops = ["sin", "add"] * (size // 2)
        before = chain(ops)
        for edits in (1, 100):
            edited = list(ops)
            for at in sorted(rng.sample(range(size), edits), reverse=True):
                edited.insert(at, "exp")
            # Edits a few operations apart, among thousands alike, can be paired with each other.
            name = f"a repeating chain, {edits} inserted"
            yield report(name, before, chain(edited), (edits, 0), slack=edits // 10)
        unrelated = (chain(rng.choices(["sin", "exp", "add", "sub"], k=size)) for _ in range(2))
        yield report("two unrelated chains", *unrelated)


def edits(programs=1000):
    from test_diff_edits import AMBIGUOUS, CLEAR

    for edit in CLEAR + AMBIGUOUS:
        results = (edit(random.Random(seed)) for seed in range(1000, 1000 + programs))
        exact = sum(found == expected for found, expected in results)
        print(f"{edit.__name__.replace('_', ' '):46} {exact:,} of {programs:,} exact")
        yield exact >= 0.98 * programs


if __name__ == "__main__":
    parts = [globals()[name] for name in sys.argv[1:]] or [transformer, distilgpt2, chains, edits]
    results = [ok for part in parts for ok in part()]
    sys.exit(not all(results))
