"""Ordinary stateful cells are run plain, inspected and under `%%run_on`, from equal states."""

import collections
import functools
import queue
import threading
import types
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
import torch
from features.bench.brevity import brief  # noqa: F401
from IPython.core.error import UsageError

IMPORTS = "import functools, queue, random, threading, weakref, pandas as pd\nrandom.seed(0); np.random.seed(0)\n"
LAYER = "torch.manual_seed(0); m = nn.Linear(4, 4); log = []\n"
EVERY_MODULE = "nn.modules.module"
TORCH = {
    "scheduler": (
        LAYER
        + "opt = torch.optim.SGD(m.parameters(), 0.1); s = torch.optim.lr_scheduler.StepLR(opt, 1)",
        "m(x).sum().backward(); opt.step(); s.step(); x + 1",
    ),
    "optimizer in a hook": (
        LAYER + "opts = {p: torch.optim.Adam([p]) for p in m.parameters()}\n"
        "def step(p):\n    opts[p].step(); opts[p].zero_grad()\n"
        "for p in m.parameters(): p.register_post_accumulate_grad_hook(torch.compiler.disable(step))",
        "m(x).sum().backward(); x + 1",
    ),
    "hooks that log": (
        LAYER + "m.weight.register_hook(lambda g: log.append(g.sum()))\n"
        f"handle = {EVERY_MODULE}.register_module_forward_hook(lambda *_: log.append('forward'))",
        "m(x).sum().backward(); x + 1",
    ),
    "hooks added and removed": (
        LAYER + "a, b = m.weight.register_hook(print), m.register_forward_hook(print)\n"
        f"handle = {EVERY_MODULE}.register_module_forward_hook(print)",
        "a.remove(); b.remove(); handle.remove(); m.bias.register_hook(abs)\n"
        f"m.bias.register_post_accumulate_grad_hook(id); {EVERY_MODULE}.register_module_forward_pre_hook(max); x + 1",
    ),
    "parametrization added": (
        LAYER,
        "nn.utils.parametrize.register_parametrization(m, 'weight', nn.Tanh()); x + 1",
    ),
    "parametrization removed": (
        LAYER + "nn.utils.parametrize.register_parametrization(m, 'weight', nn.Tanh());",
        "nn.utils.parametrize.remove_parametrizations(m, 'weight'); x + 1",
    ),
    "loader": (
        "loader = torch.utils.data.DataLoader(list(range(6)), 6); it = iter(loader)",
        "x + len(iter(loader)) * len(it)",
    ),
}
EITHER = {
    "warm cache": (
        "@functools.lru_cache\ndef drawn(n): return [random.randrange(1000)]\ndrawn(1)",
        "drawn(1).append(2); x + drawn(1)[0]",
    ),
    "cache filled": (
        "@functools.cache\ndef drawn(n): return [x + 1, random.random()]",
        "drawn(1)[0]",
    ),
    "data frame": (
        "df = pd.DataFrame({'a': [1, 2]})",
        "df.loc[0, 'a'] = 7; df['b'] = 3; x + len(df) / 2",
    ),
    "queue": ("q = queue.Queue(); q.put(1)", "y = x + q.get(); q.put(y); y"),
    "object array": ("box = np.empty((2, 1), object)", "box[1, 0] = y = x + 1; y"),
    "computed name": (
        "log1, n = [], 1",
        "globals()[f'log{n}'].append(2); globals()[f'n{n}'] = 3; x + 1",
    ),
    "dictionary view": ("lists = {'a': [1]}.values()", "[each.append(2) for each in lists]; x + 1"),
    "thread-local": ("mine = threading.local(); mine.n = 1", "mine.n += 1; mine.y = y = x + 1; y"),
    "weak proxy": (
        "class Config: scale = 1\ncfg = Config(); proxy = weakref.proxy(cfg); ref = weakref.ref(cfg)",
        "proxy.a = 1; ref().b = 2; x + proxy.scale",
    ),
    "many records": (
        "class Row:\n    def __init__(self, n): self.n, self.tags = n, {'seen': [n]}\n"
        "rows = [Row(n) for n in range(3000)]; table = {n: [n] for n in range(3000)}",
        "rows[len(rows) // 2].tags['seen'].append(0); rows[-1].y = y = x + 1\n"
        "table[7].append(1); table[-1] = 0; del rows[0]; y",
    ),
}


def described(value, seen):
    """Describe all of an object's state in plain values, with none of kernelext's own code."""
    again = functools.partial(described, seen=seen)
    if isinstance(value, float):
        return pytest.approx(value, rel=1e-4, abs=1e-6) if seen["approximately"] else value
    if isinstance(value, int | str | None):
        return value
    if isinstance(value, jax.Array):
        return again(value.tolist())
    if isinstance(value, pd.DataFrame):
        return value.to_dict()
    if isinstance(value, tuple):
        return list(map(again, value))
    if isinstance(value, weakref.ref | weakref.ProxyType | types.ModuleType) or id(value) in seen:
        return "elsewhere"
    seen[id(value)] = value
    if isinstance(value, torch.Tensor):
        tables = value._backward_hooks, value._post_accumulate_grad_hooks
        grad = value.grad if value.is_leaf else None
        return again(value.tolist()), again(grad), [len(table or ()) for table in tables]
    if isinstance(value, np.ndarray):
        return list(map(again, value.flat)) if value.dtype == object else again(value.tolist())
    if isinstance(value, dict):  # hooks are numbered across the process
        return [(k if isinstance(k, str) else None, again(v)) for k, v in value.items()]
    if isinstance(value, list | collections.deque | type({}.values())):
        return list(map(again, value))
    if isinstance(value, queue.Queue):
        return again(value.queue), value.unfinished_tasks
    if hasattr(value, "cache_info"):
        return value.cache_info().currsize and again(value(1))
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__name__
    if isinstance(value, threading.local) or (
        hasattr(value, "__dict__") and not hasattr(value, "__next__")
    ):
        own = {k: v for k, v in vars(value).items() if k not in ("id", "step")}
        properties = [k for k, v in vars(type(value)).items() if isinstance(v, property)]
        return type(value).__name__, properties, again(own)
    return type(value).__name__


def state_after(nb, setup, cell, approximately=False):
    tables = {
        k: v for k, v in vars(torch.nn.modules.module).items() if k.startswith("_global_forward")
    }
    before = set(nb.names)
    try:
        nb(IMPORTS + setup)
        result = nb(cell) if cell else None
        names = {k: nb.names[k] for k in sorted(nb.names.keys() - before) if not k.startswith("_")}
        seen = {"approximately": approximately}
        return {k: described(v, seen) for k, v in (names | tables).items()}, result
    finally:
        for name in nb.names.keys() - before:
            nb.names.pop(name) if not name.startswith("_") else None
        for table in tables.values():
            table.clear()


def compare_all(nb, setup, cell, *inspections):
    untouched, _ = state_after(nb, setup, "")
    for magic in ("%%trace", *inspections):
        assert state_after(nb, setup, f"{magic} --text\n{cell}")[0] == untouched, magic
    plain, value = state_after(nb, setup, cell, approximately=True)
    assert plain != untouched or "iter(loader)" in cell
    compiled, result = state_after(nb, setup, f"%%run_on cpu --text\n{cell}")
    assert compiled == plain
    assert result.tolist() == value.tolist()


@pytest.mark.release
@pytest.mark.parametrize("name", TORCH)
def test_pytorchs_state(torch_nb, name):
    compare_all(torch_nb, *TORCH[name], "%%trace -t h100 --eager")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.release] * ("cache" in n)) for n in EITHER]
)
def test_pythons_state(either_nb, name):
    compare_all(either_nb, *EITHER[name])


def test_a_bench_puts_back_an_optimizer_that_a_hook_steps(torch_nb):
    setup, cell = TORCH["optimizer in a hook"]
    assert (
        state_after(torch_nb, setup, f"%%bench --text\n{cell}")[0]
        == state_after(torch_nb, setup, "")[0]
    )


@pytest.mark.release
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_each_use_of_a_numpy_array_gets_its_values_of_that_moment(jax_nb, dtype):
    setup = f"order = np.arange(4, dtype='{dtype}')"
    cell = "rounds = []\nfor _ in range(3):\n    np.random.shuffle(order); rounds.append(x[order])\njnp.stack(rounds)"
    compare_all(jax_nb, setup, cell)
    assert jax_nb(f"{setup}\n%trace x[order] + x[order]").inputs == ("x", "order")


@pytest.mark.release
def test_a_bounded_cache_says_that_it_kept_nothing(jax_nb):
    jax_nb("import functools\ndoubled = functools.lru_cache(lambda: x * 2)")
    jax_nb("%run_on -o receipt doubled()")
    assert ["`doubled` didn't keep" in f.message for f in jax_nb["receipt"].findings] == [True]
    assert jax_nb("doubled().tolist()") == [2, 4, 6, 8]


@pytest.mark.release
def test_catching_the_error_for_a_missing_value_is_noticed(jax_nb):
    cell = "try:\n    n = float(x[1])\nexcept TypeError:\n    n = 0\nx * n"
    with pytest.raises(UsageError, match="Line 3: this needs an array's value"):
        jax_nb(f"%%run_on\n{cell}")
    assert "n" not in jax_nb.names
    assert [(f.kind, f.line) for f in jax_nb(f"%%trace\n{cell}").findings] == [("approximate", 3)]


def test_a_sum_of_400_terms(either_nb):
    trace = either_nb("%%trace\n" + " + ".join(["x"] * 400))
    assert len(next(iter(trace.stages.values())).nodes) == 399
    assert either_nb("%%run_on --eager\n" + " + ".join(["x"] * 400)).tolist()[0] == 400
