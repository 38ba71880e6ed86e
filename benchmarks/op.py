"""How soon `%op` shows its first page, and how many operators get a sample call and a lazy IR node.

Each time is the median of new processes that have imported the framework and loaded the
extension. It covers the magic, the static HTML and the widget with its payload. `--all` adds every
ATen operator's main overload to the core ones. It exits with 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import time

ROUNDS = 3
JAX = "import jax, jax.numpy as jnp; from jax import lax"
TORCH = "import torch"
PAGES = [
    (JAX, "dot_general"),
    (JAX, "swap"),
    (JAX, "bcsr_dot_general"),
    (f"{JAX}; x = jnp.ones((64, 256))", "lax.cumsum(x, axis=0)"),
    (TORCH, "aten._softmax"),
    (f"{TORCH}; x = torch.ones(64, 256)", "torch.softmax(x, -1)"),
    (f"{JAX}; {TORCH}", ""),
]


def first_page(setup, line):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell(f"{setup}\n%load_ext kernelext").raise_error()
    start = time.perf_counter()
    result = shell.run_line_magic("op", line)
    from kernelext.views.op import static, widget

    (static.op_html if line else static.index_html)(result)
    widget.OpView(result)
    return time.perf_counter() - start


def times():
    slowest = 0
    for index, (_, line) in enumerate(PAGES):
        command = [sys.executable, __file__, str(index)]
        seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(ROUNDS))
        print(f"%op {line:<24}{seconds:.2f} s")
        slowest = max(slowest, seconds)
    return slowest <= 1


def share(title, pages, tests):
    from kernelext import Unavailable

    def passes(test, page):
        try:
            return bool(test(page))
        except Unavailable:
            return False

    counts = {name: sum(passes(test, page) for page in pages) for name, test in tests.items()}
    parts = [f"{name} {n} ({n / len(pages):.0%})" for name, n in counts.items()]
    print(f"{len(pages)} {title}: {', '.join(parts)}")
    return min(counts.values()) / len(pages)


def primitives():
    import jax
    from jax.experimental import sparse

    import kernelext

    jax.devices()
    variables = vars(jax.lax) | vars(jax.lax.linalg)
    variables |= {name: value for name, value in vars(sparse).items() if name.startswith("bcsr")}
    found = {value.name for name, value in variables.items() if name.endswith("_p")}
    found |= {"new_ref", "empty_ref", "get", "swap", "addupdate", "freeze", "free_ref"}
    pages = [kernelext.op(f"jax::{name}") for name in sorted(found)]
    tests = {"a sample call that lowers": lambda page: page.stages["stablehlo"]}
    return share(f"lax, Ref and BCSR primitives of jax {jax.__version__}", pages, tests) >= 0.9


def operators():
    import torch

    import kernelext

    start = time.perf_counter()
    kernelext.op("aten._softmax").stages["triton"]
    print(f"A first Triton kernel, with the helper's start: {time.perf_counter() - start:.1f} s")
    main = [kernelext.op(e.name) for e in kernelext.op().entries if e.name.startswith("aten.")]
    every = (kernelext.op(name) for page in main for name in page.overloads)
    tests = {"a sample call": lambda p: p.sample, "lazy_ir": lambda p: p.stages["lazy_ir"]}
    core = [page for page in every if "core" in page.tags]
    share(f"core ATen overloads of torch {torch.__version__}", core, tests)
    if "--all" in sys.argv:
        share("ATen operators", main, tests)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].isdigit():
        print(first_page(*PAGES[int(sys.argv[1])]))
    else:
        met = [times(), primitives()]
        operators()
        sys.exit(not all(met))
