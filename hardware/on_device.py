"""This module runs the programs on the real device, with the frameworks alone."""

import functools
import statistics
import time
import warnings

import programs
import reading
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SECONDS = 0.15  # for which each call is timed


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(str(op))
        return op(*args, **(kwargs or {}))


def step(function, args):
    """Call a function, and its backward pass if it has one. Return whether it has."""
    ends = [each for each in tree_leaves(function(*args)) if each.requires_grad]
    if ends:
        torch.autograd.backward(ends, [torch.ones_like(end) for end in ends])
    return bool(ends)


def program(name, device):
    """Return a program's entry in the report, and the calls that are still to be timed."""
    with torch.device(device):
        function, *args = programs.CASES[name]()
    with Operators() as operators:
        function(*args)
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    grad, wrappers = run_and_get_code(step, compiled, args)
    eager = [op for op in operators.seen if not op.startswith(("aten.detach", "aten.lift_fresh"))]
    calls = {"eager": function, "compiled": compiled}
    return (
        {"grad": grad, "eager": eager, **reading.of_wrappers(wrappers)},
        {mode: functools.partial(step, call, args) for mode, call in calls.items()},
    )


def seconds(call, device):
    """Return the median time of a call in a batch of them, which hides the wait for the device."""
    wait = getattr(torch, device).synchronize

    def batch(size):
        wait()
        start = time.perf_counter()
        for _ in range(size):
            call()
        wait()
        return (time.perf_counter() - start) / size

    batch(1)  # this may compile
    size = max(1, int(SECONDS / 5 / batch(2)))
    return float(f"{statistics.median(batch(size) for _ in range(5)):.3g}")


def large(name, device):
    with torch.device(device):
        function, *args = programs.LARGE[name]()
    return seconds(functools.partial(function, *args), device)


def attention():
    """Return the first letter of the kernel that the card picks, for each call in the table."""
    letters = []
    for row in programs.ATTENTION:
        with torch.device("cuda"), warnings.catch_warnings(action="ignore"):
            args, options = programs.attention_call(*row)
            letters.append(SDPBackend(torch._fused_sdp_choice(*args, **options)).name[0])
    return "".join(letters)


def jax_programs(device):
    """Return the entries of the JAX programs, or none if JAX can't use this device."""
    import jax

    if jax.default_backend() != {"cuda": "gpu"}.get(device, device):
        return {}
    return {
        name: reading.of_hlo(jax.jit(function).lower(*args).compile().as_text())
        for name, (function, *args) in programs.jax_cases().items()
    }
