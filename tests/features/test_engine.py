"""`--on` does a magic's work on a real engine. One file holds these tests, so that they share it."""

import copy
import gc
import importlib.util
import os
import pathlib
import signal
import sys
import textwrap
import threading
import time
import traceback
import warnings

import ipyparallel
import numpy as np
import pytest
from engines import HOST, new_engine, running_cluster

import kernelext
from kernelext.features.engine import greeting, link, pieces
from kernelext.features.engine.parcels import Unpacker
from kernelext.support import progress
from kernelext.support.errors import Unavailable, UsageError

SERVER = "__import__('sys').modules['kernelext.features.engine.server']"


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as started:
        yield started


@pytest.fixture(scope="module")
def engine(cluster):
    return new_engine(*cluster)


@pytest.fixture(autouse=True)
def gpu(nb, engine):
    nb.names["gpu"] = engine
    return engine


@pytest.fixture
def there(nb):
    """Run a cell on the engine, with no compiler."""
    return lambda cell: nb(f"%%run_on --on gpu --eager -o run\n{textwrap.dedent(cell).strip()}")


@pytest.fixture
def moved(monkeypatch):
    """Count the bytes that ipyparallel's client sends and receives."""
    counts, session = {"up": 0, "down": 0}, ipyparallel.client.client.Session
    send, deserialize = session.send, session.deserialize

    def sending(self, *args, buffers=None, **named):
        counts["up"] += sum(memoryview(each).nbytes for each in buffers or ())
        return send(self, *args, buffers=buffers, **named)

    def receiving(self, frames, *args, **named):
        counts["down"] += sum(map(len, frames))
        return deserialize(self, frames, *args, **named)

    monkeypatch.setattr(session, "send", sending)
    monkeypatch.setattr(session, "deserialize", receiving)

    def taken():
        found = dict(counts)
        counts.update(up=0, down=0)
        return found

    return taken


def ask(view, expression):
    return view.client[view.targets].apply_sync(eval, expression, {})


def same(a, b):
    import torch

    torch.testing.assert_close(a, b, rtol=0, atol=0)


def once(condition, act):
    """Do something from another thread, as soon as a condition holds."""

    def wait():
        while not condition():
            time.sleep(0.01)
        act()

    threading.Thread(target=wait, daemon=True).start()


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


# Running.


def test_a_cell_runs_in_the_engines_process_and_binds_its_names(either_nb, gpu, there, capsys):
    names, history = (
        ask(gpu, "sorted(__import__('IPython').get_ipython().user_ns)"),
        len(gpu.history),
    )
    either_nb("import os, threading; unreached = threading.Lock(); gone = 1")
    value = there("pid = os.getpid()\ny = x @ w\ndel gone\ny + 1")
    assert either_nb["pid"] == ask(gpu, "__import__('os').getpid()") != os.getpid()
    assert (either_nb["y"].tolist(), value.tolist()) == ([2, 4, 6, 8], [3, 5, 7, 9])
    assert type(value) is type(either_nb["x"]) and "gone" not in either_nb.names
    assert either_nb["run"].host == HOST and f"{HOST} · cpu:0 · " in capsys.readouterr().out
    after = ask(gpu, "sorted(__import__('IPython').get_ipython().user_ns)")
    assert [n for n in after if n[0] != "_"] == [n for n in names if n[0] != "_"]
    assert len(gpu.history) == history


TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.drop, self.calls = nn.BatchNorm1d(4), nn.Dropout(0.3), 0
        self.lazy = nn.LazyLinear(4)
        self.turn = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    def forward(self, ids):
        self.calls += 1
        return self.head(self.drop(self.norm(self.turn(self.lazy(self.embed(ids))))))
torch.manual_seed(0)
model, ids, losses, seen = Net(), torch.arange(8), [], []
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
handle = model.norm.register_forward_hook(lambda module, args, out: seen.append(out.detach()))
model.embed.weight.register_hook(lambda grad: 2 * grad)
optimizer.register_step_post_hook(lambda *_: seen.append(torch.zeros(1)))
"""
STEP = """
optimizer.zero_grad()
loss = F.cross_entropy(model(ids), ids)
loss.backward()
optimizer.step()
schedule.step()
losses.append(loss.item())
"""


def trained(nb):
    model, optimizer = nb["model"], nb["optimizer"]
    grads = [p.grad for p in model.parameters()]
    random = nb("torch.get_rng_state()")
    state = optimizer.state_dict()["state"]
    return copy.deepcopy([model.state_dict(), grads, state, nb["losses"], nb["seen"], random])


@pytest.mark.torch_release
def test_training_steps_give_what_plain_ones_do_in_the_same_objects(torch_nb, there):
    torch_nb(TRAINING + 3 * STEP)
    expected = trained(torch_nb)
    torch_nb(TRAINING)
    model, losses = torch_nb["model"], torch_nb["losses"]
    before = [(p, p.data_ptr()) for p in model.embed.parameters()]
    with warnings.catch_warnings(action="error"):
        there(STEP), there(STEP)
        torch_nb(STEP)  # a plain step can follow
    same(trained(torch_nb), expected)
    assert torch_nb["model"] is model and torch_nb["losses"] is losses and model.calls == 3
    assert [(p, p.data_ptr()) for p in model.head.parameters()] == before
    assert type(model.lazy).__name__ == "Linear"
    assert torch_nb["optimizer"].param_groups[0]["lr"] == 0.1 / 8
    there("handle.remove(); model.double()")
    assert model.head.weight.grad.dtype == model.embed.weight.dtype == torch_nb["torch"].float64
    assert not model.norm._forward_hooks


@pytest.mark.torch_release
@pytest.mark.parametrize("first_here", [True, False])
def test_an_optimizers_hooks_run_once_whichever_class_was_used_first(
    torch_nb, gpu, there, first_here
):
    # `Late` inherits `step`, as AdamW does from Adam, and each process wraps it on first use.
    kind = "Rprop" if first_here else "Adamax"
    first = f"__import__('torch').optim.{kind}([__import__('torch').ones(1)]) and None"
    torch_nb(first) if first_here else ask(gpu, first)
    torch_nb(f"""
    class Late(torch.optim.{kind}): pass
    p, seen = torch.ones(2, requires_grad=True), []
    optimizer = Late([p])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: seen.append(1))
    """)
    there("p.sum().backward(); optimizer.step(); schedule.step()")
    assert torch_nb["seen"] == [1]


@pytest.mark.torch_release
def test_a_repeated_step_compiles_once_and_sends_only_what_is_new(torch_nb, moved):
    setup = """
    torch.manual_seed(0)
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(250_000))
        def forward(self, x):
            return (self.gain * x).square().sum()
    model, data = Scale(), torch.randn(250_000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    """
    step = "optimizer.zero_grad()\nmodel(data).backward()\noptimizer.step()\n"
    torch_nb(setup), torch_nb(3 * step)
    expected = torch_nb["model"].gain
    torch_nb(setup)
    runs = []
    for _ in range(3):
        moved(), torch_nb(f"%%run_on --on gpu -o run\n{step}")
        runs.append(torch_nb["run"])
    assert runs[0].compile_seconds > 0 and runs[2].compile_seconds == 0
    np.testing.assert_allclose(torch_nb["model"].gain.detach(), expected.detach(), atol=1e-5)
    last = moved()  # the gain, its gradient and its momentum are 1 MB each
    assert last["up"] < 100_000 and 3e6 < last["down"] < 3.1e6


def test_arrays_are_known_by_their_content(torch_nb, there, moved):
    torch_nb("big = torch.rand(3_000_000); view = big.numpy()")
    there("y = big[:500_000] + 1")
    assert moved()["up"] > 12e6
    there("y = big[:500_000] + 1")
    assert max(moved().values()) < 100_000
    for write in ("big.data[7] = 5", "view[7] = 6"):  # neither moves torch's version counter
        torch_nb(write)
        assert there("big[7].item()") == int(write[-1])
        assert pieces.PIECE < moved()["up"] < 1.1 * pieces.PIECE
    torch_nb("part = torch.rand(3_000_000)[5:9]")
    same(there("part * 1"), torch_nb["part"])
    assert moved()["up"] < 100_000


def test_the_store_is_bounded_and_a_cell_may_be_larger(torch_nb, gpu, there, moved, monkeypatch):
    there("x")
    most = ask(gpu, f"{SERVER}.store.most")
    monkeypatch.setattr(pieces, "MESSAGE", 1)
    try:
        ask(gpu, f"setattr({SERVER}.store, 'most', 5_000_000)")
        torch_nb("big = torch.rand(10_000_000)")
        same(there("-big"), -torch_nb["big"])
        assert ask(gpu, f"sum(map(len, {SERVER}.store.pieces.values()))") <= 5_000_000
    finally:
        ask(gpu, f"setattr({SERVER}.store, 'most', {most})")
    kernelext.clear_caches(on=gpu)
    assert ask(gpu, f"len({SERVER}.store.pieces), len({SERVER}._jobs)") == (0, 0)
    assert there("x.sum().item()") == 10


def test_two_notebooks_share_an_engine_and_see_nothing_of_each_other(torch_nb, cluster, gpu, there):
    there("secret = x + 1")
    torch_nb("del secret")
    with cluster[0].connect_client_sync() as other:
        torch_nb.names["theirs"] = other[gpu.targets]
        torch_nb("x = x * 10")
        assert torch_nb("%run_on --on theirs --eager x.sum().item()") == 100
        with pytest.raises(NameError, match="secret"):
            torch_nb("%run_on --on theirs --eager x + secret")
    assert there("x.sum().item()") == 100


@pytest.mark.torch_release
def test_views_and_aliases_stay_what_they_were(torch_nb, there):
    torch_nb("""
    a = np.arange(12.0).reshape(3, 4); t = torch.from_numpy(a); column, backwards = t.T[1], a[::-1]
    odd = torch.frombuffer(bytearray(9), dtype=torch.float32, offset=1)
    bar = torch.tensor([1j]).conj()
    p, q = torch.zeros(2_000), torch.ones(2_000)
    half, grown, pair = torch.ones(3).bfloat16(), torch.ones(2), (x, [w])
    coo, csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
    weight = torch.ones(4, requires_grad=True); pending = (weight * x).sum()
    """)
    value = there("""
    column.mul_(10); backwards[0, 0] = -1; first = t[0, 1].item()
    kept = p.clone(); p.copy_(q); q.copy_(kept)
    half += 0.5; odd += 1; bar += 1; grown.resize_(5).fill_(3); x.add_(1)
    coo.add_(torch.ones(3, 3).triu(2).to_sparse()); csr.mul_(2)
    tail, wide, flipped = x[2:], w[:1].expand(3, 4), (w * torch.arange(4.0)).T
    pair, x
    """)
    n = torch_nb.names
    assert n["a"].tolist() == [[0, 10, 2, 3], [4, 50, 6, 7], [-1, 90, 10, 11]] and n["first"] == 10
    assert (n["p"].sum(), n["q"].sum(), n["grown"].tolist()) == (2_000, 0, [3] * 5)
    assert n["half"].tolist() == [1.5] * 3 and str(n["half"].dtype) == "torch.bfloat16"
    assert n["coo"].to_dense()[0].tolist() == [1, 0, 1] and n["csr"].values().tolist() == [2] * 3
    assert n["odd"].tolist() == [1, 1] and value[0] is n["pair"] and value[1] is n["x"]
    assert (n["wide"].stride(), n["flipped"].stride()) == ((0, 1), (1, 4))
    assert n["bar"].item() == 1 - 1j
    n["tail"].zero_()
    assert n["x"].tolist() == [2, 3, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        n["pending"].backward()


def test_autograds_history_stays_where_it_was_made_and_says_so(torch_nb, there):
    torch_nb("w.requires_grad_(); h = x @ w; total = torch.zeros(())")
    there("y = (h * 2).sum(); total += y")
    for name in ("y", "total"):
        assert torch_nb[name].item() == 40 and torch_nb[name].requires_grad
        with pytest.raises(UsageError, match=f"computed on {HOST}, and its history stayed there"):
            torch_nb[name].backward()
    with pytest.raises(UsageError, match="computed in the notebook"):
        there("(h @ w).sum().backward()")
    assert torch_nb["w"].grad is None


ODD = """
import collections, dataclasses, enum, functools, itertools, random, types, pandas
Point = collections.namedtuple("Point", "a b")
class Mode(enum.Enum):
    ON = 1
@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 2.0
    tags: list = dataclasses.field(default_factory=list)
class Counted:
    made = 0
    @functools.cached_property
    def cost(self):
        return dataclasses.fields(Config)[1].default is dataclasses.MISSING
    def __init__(self):
        type(self).made += 1
def counter():
    n = 0
    def up():
        nonlocal n
        n += 1
    return up, lambda: n
def remember(value):
    global last
    last = value * gain
@functools.lru_cache(None)
def noise(n):
    return torch.rand(n)
random.seed(1), np.random.seed(2), torch.manual_seed(3)
(up, read), config, gain, first = counter(), Config(), 3, noise(2)
space, table = types.SimpleNamespace(old=1), collections.defaultdict(list, {Mode.ON: [0]})
rngs = random.Random(4), np.random.default_rng(5), torch.Generator().manual_seed(6)
items, ticket, frame = iter([1, 2, 3]), itertools.count(), pandas.DataFrame({"a": [1, 2]})
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 2, shuffle=True)
"""
ODD_CELL = """
import math
up(), up(), remember(x.sum().item()), Counted(), next(items), next(ticket)
config.gain *= 2; config.tags.append(Point(1, Mode.ON)); table["new"].append(math.pi)
del space.old; space.new = noise(2) is first
frame["b"] = frame["a"] * 2
drawn = [rngs[0].random(), rngs[1].random(), torch.rand(1, generator=rngs[2]).item()]
drawn += [random.random(), np.random.rand(), [b.tolist() for b, in loader]]
class Made(Counted):
    def scaled(self):
        return gain * 2
made, later = Made(), lambda: gain + 1
with open(random.__file__) as file:
    drawn.append(made.cost)
"""
ODD_STATE = """
gain = 10
(read(), last, Counted.made, next(items), next(ticket), repr(config), dict(table)["new"], vars(space),
 frame.to_dict(), drawn, rngs[0].random(), rngs[1].random(), torch.rand(1, generator=rngs[2]).item(),
 random.random(), np.random.rand(), torch.rand(1).item(), made.scaled(), later(),
 isinstance(made, Counted), type(config.tags[0]) is Point, config.tags[0].b is Mode.ON, math.e)
"""


def test_pythons_own_state_comes_back_as_from_a_plain_cell(torch_nb, there):
    torch_nb(ODD + ODD_CELL)
    expected = torch_nb(ODD_STATE)
    torch_nb("del last, math, made, later"), torch_nb(ODD), there(ODD_CELL)
    assert torch_nb(ODD_STATE) == expected
    (finding,) = torch_nb["run"].findings
    assert finding.message.startswith("`ticket` can't be changed in place")


# Each has a setup, a cell, and what is read afterwards.
AS_PLAIN = {
    "hooks": (
        """
        torch.utils.hooks.RemovableHandle.next_id = 0
        m = nn.Identity(); m.register_forward_hook(lambda m, args, out: out + 1)
        """,
        "m.register_forward_hook(lambda m, args, out: out * 2); y = m(x)",
        "m.register_forward_hook(lambda m, args, out: out + 10); y, m(x)",
    ),
    "patches": (
        """
        import functools
        forward, softsign = nn.Softsign.forward, F.softsign
        nn.Softsign.forward = functools.wraps(forward)(lambda self, v: forward(self, v) * 100)
        F.softsign = lambda v: v + 7
        """,
        "y = nn.Softsign()(x)",
        "nn.Softsign.forward, F.softsign = forward, softsign; y",
    ),
    "wrappers": (
        """
        from tqdm import tqdm
        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Keys(dict):
            def __init__(self, **keys): super().__init__(keys); self.__dict__ = self
        wrapper, keys = Wrapper([1]), Keys(a=1)
        """,
        """
        keys.a += 1; wrapper.append(keys["a"]); made = Wrapper(x), Keys(b=1)
        with tqdm(range(3)) as bar: list(bar)
        """,
        "made[1].b = 5; wrapper.inner, keys, made[0].shape, made[1], bar.n",
    ),
    "classes": (
        """
        import typing
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
        class Base:
            names = []
            def __init_subclass__(cls, name): Base.names.append(name)
            def __getstate__(self): return dict(vars(self))
        class First(Base, name="first"): pass
        first = First(); first.a = first.b = 1
        """,
        "pair = Pair(x); del first.a\nclass Second(Base, name='second'): pass",
        "pair, type(pair) is Pair, Base.names, vars(first)",
    ),
    "names": (
        "def bind():\n    global conv_1_c2\n    conv_1_c2 = k\nk = 3\nimport jax\na = jax.numpy.ones(1)",
        "bind(); __mine = x\n%time timed = [x * k for _ in 'a']",
        "[globals().pop(name) for name in ('conv_1_c2', '__mine', 'timed')]",
    ),
    "settings": (
        """
        torch.set_printoptions(precision=1); torch.backends.cudnn.allow_tf32 = False
        blocks = [torch.autocast("cpu", torch.float16), np.printoptions(precision=2)]
        [each.__enter__() for each in blocks]
        """,
        "y = (x @ w).dtype, str(x / 3), str(np.ones(1) / 3), torch.backends.cudnn.allow_tf32",
        """
        [each.__exit__(None, None, None) for each in blocks]
        torch.set_printoptions(profile="default"); torch.backends.cudnn.allow_tf32 = True; y
        """,
    ),
    "scaler": (
        """
        p = nn.Parameter(x.clone()); optimizer = torch.optim.SGD([p], lr=0.1)
        scaler, average = torch.amp.GradScaler("cpu", growth_interval=1), x.clone()
        """,
        """
        scaler.scale(p @ p).backward(); scaler.step(optimizer); scaler.update()
        average.data = (average + p.data) / 2
        """,
        "scaler.state_dict(), p, average",
    ),
}


@pytest.mark.parametrize("case", AS_PLAIN)
def test_a_cell_does_there_what_it_does_here(torch_nb, there, case):
    setup, cell, read = AS_PLAIN[case]
    torch_nb(setup)
    try:
        there(cell)
    finally:
        found = repr(torch_nb(read))
    torch_nb(setup), torch_nb(cell)
    assert found == repr(torch_nb(read))
    assert there("nn.Softsign()(x)[0].item(), str(x @ w)") == (0.5, "tensor([2., 4., 6., 8.])")


def test_a_submodule_that_the_cell_imports_can_be_used_afterwards(torch_nb, there):
    assert "wsgiref.headers" not in sys.modules
    there("import wsgiref.headers\nx")
    assert torch_nb("wsgiref.headers.Headers([('a', 'b')])['a']") == "b"


def test_a_redefined_class_or_a_changed_global_is_never_stale(torch_nb, there):
    for k in (2, 3):
        torch_nb(f"class Scale:\n    def __call__(self, v): return v * {k} + shift\nshift = {k}")
        assert there("Scale()(x)[0].item()") == 2 * k
    with pytest.raises(ZeroDivisionError):
        there("Scale._left = x; 1 / 0")
    assert not there("x, hasattr(Scale, '_left')")[1]
    torch_nb("Scale.extra = 1")
    assert there("x, hasattr(Scale, 'extra')")[1]
    torch_nb("del Scale.extra")
    assert not there("x, hasattr(Scale, 'extra')")[1]


def test_a_module_in_the_notebooks_folder_travels(torch_nb, gpu, there, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("")
    (tmp_path / "lab/sizes.py").write_text("GAIN = 2\n")
    (tmp_path / "lab/layers.py").write_text(
        "import threading\nfrom . import sizes\nLOCK, CALLS = threading.Lock(), []\n"
        "class Layer:\n    def __call__(self, v):\n        CALLS.append(1)\n"
        "        return v.sin() * sizes.GAIN\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        there("from lab.layers import Layer\nlayer = Layer()\nlayer(x)")
        sys.modules["lab.sizes"].GAIN = 5
        same(there("layer(x)"), torch_nb["x"].sin() * 5)
        layers = sys.modules["lab.layers"]
        assert type(torch_nb["layer"]) is layers.Layer and layers.CALLS == [1, 1]
        source = torch_nb("%fx --on gpu --eager layer(x)").sources[1]
        assert source.label == "layers.py" and "v.sin()" in dict(source.lines)[7]
        assert not ask(gpu, "'lab' in __import__('sys').modules")
    finally:
        for name in ("lab", "lab.sizes", "lab.layers"):
            sys.modules.pop(name, None)


def test_the_notebooks_settings_hold_there_for_one_cell(torch_nb, gpu, there):
    torch = torch_nb["torch"]
    with torch.no_grad():
        assert not there("torch.is_grad_enabled()")
    try:
        torch.set_float32_matmul_precision("high")
        assert there("torch.get_float32_matmul_precision()") == "high"
        assert ask(gpu, "__import__('torch').get_float32_matmul_precision()") == "highest"
        there("torch.set_default_dtype(torch.float64)")
        assert torch.get_default_dtype() == torch.float64
        assert ask(gpu, "str(__import__('torch').get_default_dtype())") == "torch.float32"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.torch_release
def test_the_users_compiled_functions_and_modules_keep_their_arguments(torch_nb, there):
    torch_nb("""
    layer = nn.Linear(4, 4); fast = torch.compile(layer, backend="eager")
    whole = torch.compile(lambda v: print(v) or v, backend="eager", fullgraph=True)
    """)
    there("fast(x).sum().backward()")
    assert torch_nb["layer"].bias.grad.tolist() == [1] * 4
    with pytest.raises(Exception, match="print") as error:
        there("whole(x)")
    assert error.typename == "Unsupported"


PYTREES = (
    """
import dataclasses, functools, equinox as eqx
@functools.partial(jax.tree_util.register_dataclass, data_fields=["v"], meta_fields=["name"])
@dataclasses.dataclass
class Named:
    name: str
    v: jax.Array
class Gate(eqx.Module):
    gain: jax.Array
    power: int = eqx.field(static=True)
class Box:
    def __init__(self, v):
        self.v = v
jax.tree_util.register_pytree_node(Box, lambda box: ([box.v], None), lambda _, vs: Box(*vs))
gate, named, box = Gate(x, 2), Named("n", x.astype(jnp.bfloat16)), Box(x)
key, kept, weak = jax.random.key(0), jax.new_ref(jnp.zeros(4)), jnp.asarray(2.0)
twice = jax.jit(lambda tree: jax.tree.map(lambda v: v * weak, tree))
""",
    """
gate, named, box = twice((gate, named, box))
key, _ = jax.random.split(key)
kept[...] += gate.gain ** gate.power
path = jax.tree_util.keystr(jax.tree.leaves_with_path(named)[0][0])
""",
    "gate.gain, type(gate) is Gate, named, box.v, key, kept[...], path",
)
FLAX = (
    """
import optax
from flax import nnx, struct
class Net(nnx.Module):
    def __init__(self):
        self.gain, self.calls = nnx.Param(jnp.ones(4)), nnx.Variable(jnp.zeros(()))
    def __call__(self, v):
        self.calls[...] += 1
        return (self.gain[...] * v).sum()
class Tally(struct.PyTreeNode):
    total: jax.Array = 0.0
    title: str = struct.field(pytree_node=False, default="")
kept, tally = Net(), Tally(x, "t")
optimizer = nnx.Optimizer(kept, optax.sgd(0.5, 0.5), wrt=nnx.Param)
flip = jax.custom_vjp(lambda v: v)
flip.defvjp(lambda v: (v, None), lambda _, grad: (-grad,))
""",
    """
optimizer.update(kept, nnx.grad(lambda net: flip(net(x)))(kept))
tally = jax.tree.map(lambda v: v + 1, tally)
""",
    "nnx.state((kept, optimizer)), tally",
)


@pytest.mark.parametrize(
    "case", [pytest.param(PYTREES, marks=pytest.mark.jax_release), FLAX], ids=["pytrees", "flax"]
)
def test_jax_state_comes_back_and_its_cell_compiles_once(jax_nb, case):
    setup, step, read = case
    jax_nb(setup + 3 * step)
    expected = str(jax_nb(read))
    jax_nb(setup)
    kept = jax_nb["kept"]
    for _ in range(3):
        jax_nb(f"%%run_on --on gpu -o run{step}")
    assert str(jax_nb(read)) == expected and jax_nb["kept"] is kept
    assert jax_nb["run"].compile_seconds == 0 and jax_nb["run"].backend == "jax.jit"


@pytest.mark.jax_release
def test_a_sharded_array_needs_its_devices_there(jax_nb, there):
    jax_nb(
        "mesh = jax.make_mesh((2,), ('i',)); s = jax.device_put(x, jax.NamedSharding(mesh, jax.P('i')))"
    )
    with jax_nb["jax"].set_mesh(jax_nb["mesh"]):
        doubled, sizes = there("s * 2, jax.sharding.get_abstract_mesh().axis_sizes")
    assert (doubled.tolist(), doubled.sharding, sizes) == ([2, 4, 6, 8], jax_nb["s"].sharding, (2,))
    assert there("x, jax.sharding.get_abstract_mesh().empty")[1]
    jax_nb("s = jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ('i',)), jax.P('i')))")
    with pytest.raises(UsageError, match=f"`s` can't be rebuilt on {HOST}.* no cpu device 2"):
        there("s * 2")


def test_changes_that_cant_be_made_here_are_all_undone(torch_nb, there):
    torch_nb("""
    import os
    class Picky:
        home, n = os.getpid(), 0
        def __getstate__(self):
            return (self.n,)
        def __setstate__(self, state):
            (self.n,) = state
            assert os.getpid() != self.home, "not here"
    picky = Picky()
    """)
    with pytest.raises(UsageError, match="its changes can't be made in the notebook.*not here"):
        there("y = x.add_(1); picky.n += 1")
    assert (torch_nb["x"].sum(), torch_nb["picky"].n) == (10, 0) and "y" not in torch_nb.names


def test_prints_and_warnings_arrive_while_the_cell_runs(torch_nb, there, tmp_path, capsys):
    torch_nb(f"import pathlib, sys, time, warnings; sign = pathlib.Path({str(tmp_path)!r}) / 'a'")
    once(lambda: "early" in sys.stdout.getvalue(), (tmp_path / "a").touch)
    with pytest.warns(FutureWarning, match="soon") as caught:
        there("""
        print("early", x.sum().item()), warnings.warn("soon", FutureWarning)
        while not sign.exists():
            time.sleep(0.01)
        print("late", file=sys.stderr)
        """)
    printed = capsys.readouterr()
    assert printed.out.count("early 10.0\n") == 1 and printed.err == "late\n"
    assert caught[0].lineno == 2


def test_the_cells_exception_is_raised_as_itself_and_changes_nothing(torch_nb, there):
    torch_nb("""
    class Diverged(ValueError):
        def __init__(self, step, loss):
            super().__init__(f"at step {step}")
            self.loss = loss
    def fail():
        try:
            1 / 0
        except ArithmeticError as error:
            raise Diverged(3, x.sum()) from error
    """)
    with pytest.raises(torch_nb["Diverged"], match="at step 3") as caught:
        there("x.add_(1); y = 1\nfail()")
    frames = traceback.extract_tb(caught.value.__traceback__)[-2:]
    assert [(f.lineno, f.line) for f in frames] == [
        (3, "fail()"),
        (9, "raise Diverged(3, x.sum()) from error"),
    ]
    assert caught.value.loss == 14 and isinstance(caught.value.__cause__, ZeroDivisionError)
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names
    with pytest.raises(OSError, match="closed") as caught:  # this one can't be pickled
        there("import threading\nx, (_ for _ in ()).throw(OSError('closed', threading.Lock()))")


# Inspecting.


@pytest.mark.triton
def test_a_trace_is_the_local_one_and_computes_the_rest_there(torch_nb, tmp_path, monkeypatch):
    needed, find = set(), Unpacker.find_class

    def finding(self, module, name):
        needed.add(module.partition(".")[0])
        return find(self, module, name)

    monkeypatch.setattr(Unpacker, "find_class", finding)
    torch_nb.typed("\n\ndef norm(v):\n    return v * torch.rsqrt(v.pow(2).mean())")
    number, steps = torch_nb.last_number, []
    with progress.watching(steps.append):
        trace = torch_nb("%%kernels --on gpu -t h100\nx.add_(1)\nnorm(x)")
    assert torch_nb["x"].sum() == 10 and any(step.startswith(f"{HOST}: ") for step in steps)
    assert isinstance(trace, kernelext.Trace) and trace.host == HOST and HOST in repr(trace)
    assert trace.sources[1].label == f"In [{number}]"
    kernel = next(each for each in trace.kernels if "rsqrt" in each.text)
    assert 3 in kernel.lines and (f"In [{number}]", 4) in kernel.frames
    assert "ptx" not in kernel.stages.computed
    seen = []  # the widget asks from a thread
    asking = threading.Thread(target=lambda: seen.append(kernel.stages["ptx"].text))
    asking.start(), asking.join()
    assert ".target sm_90" in seen[0] and kernel.config.registers > 0
    assert "@triton.jit" in kernel.cells()[0] and trace.estimate.fits and trace.complete
    other = trace.on("cpu")
    assert other is trace.on("cpu") and other.on("h100") is trace and other.host == HOST
    assert needed - sys.stdlib_module_names == {"kernelext"}  # as a Mac has no Triton
    trace.save(tmp_path / "t.json")
    loaded = kernelext.load(tmp_path / "t.json")
    assert loaded.host == HOST and loaded.kernels[0].stages["ptx"].text == seen[0]


def test_a_jax_trace_equals_the_local_one_and_is_released(jax_nb, gpu):
    cell = "%%kernels {}\nh = jnp.tanh(w @ x)\n(w @ h).sum()"
    here, trace = jax_nb(cell.format("")), jax_nb(cell.format("--on gpu"))
    assert [(k.ops, k.lines) for k in trace.kernels] == [(k.ops, k.lines) for k in here.kernels]
    assert (trace.flops, trace.launches, here.host) == (here.flops, here.launches, None)
    assert all(any(b.producer is k for k in trace.kernels) for b in trace.boundaries)
    assert trace.boundaries and list(trace.passes) == list(here.passes)
    assert trace.passes[list(trace.passes)[-1]].text and not kernelext.irdiff(here, trace).changed
    with pytest.raises(UsageError, match="Unknown target 'h1000'"):
        trace.on("h1000")
    kept = ask(gpu, f"set({SERVER}.results)")
    name = list(ask(gpu, f"list({SERVER}.results)"))[-1]
    del trace
    jax_nb("%reload_ext kernelext"), jax_nb.names.pop("_", None), gc.collect()
    kernelext.devices(on=gpu)
    assert name in kept - ask(gpu, f"set({SERVER}.results)")


def test_functions_take_on_and_results_say_their_host(jax_nb, gpu, capsys):
    jax_nb("def f(v): return jnp.sin(v) * 2")
    f, x = jax_nb["f"], jax_nb["x"]
    value, run = kernelext.run_on(f, x, on=gpu, receipt=True)
    check, bench = kernelext.check(f, x, on=gpu.client), kernelext.bench(f, x, on=gpu.client[:])
    devices = jax_nb("%devices --on gpu")
    assert value.tolist() == f(x).tolist() and check.ok and len(bench.rows) == 2
    assert bench.profile.trace is bench.trace and bench.trace.sources[0].lines[0][1].startswith(
        "def f"
    )
    assert [row.name for row in devices.rows if row.framework == "jax"] == ["cpu:0", "cpu:1"]
    assert not any("%pip" in str(need) for each in devices.targets for need in each.needs)
    for result in (run, check, bench, bench.trace, devices):
        kernelext.views.registry.display(result)
        assert result.host == HOST and HOST in capsys.readouterr().out


def test_meta_tensors_and_sparse_inputs_can_be_inspected(either_nb):
    if "jax" in either_nb.names:
        either_nb("from jax.experimental import sparse; m = sparse.BCOO.fromdense(w)")
        assert either_nb("%trace --on gpu m @ x").layouts["m"].nnz == 4
    else:
        either_nb(
            "big = nn.Linear(2**20, 2**20, False, 'meta'); v = torch.empty(2**20, device='meta')"
        )
        assert either_nb("%kernels --on gpu --eager big(v)").flops == 2 * 2**40


@pytest.mark.triton
def test_a_triton_kernel_travels_and_a_metal_one_is_refused(torch_nb, there):
    torch_nb("""
    %%triton
    @triton.jit
    def doubled(v):
        return 2 * v
    @triton.autotune([triton.Config({"BLOCK": 4})], key=[])
    @triton.jit
    def twice(p, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(p + at, doubled(tl.load(p + at)))
    """)
    there("twice[1,](x)")
    assert torch_nb["x"].tolist() == [2, 4, 6, 8]
    from kernelext.features.metal import EmulatedKernel

    torch_nb.names["shade"] = EmulatedKernel("shade", 1024, None, None)
    with pytest.raises(UsageError, match=r"`shade` \(EmulatedKernel\) can't be sent.*%%metal"):
        there("shade(x)")


@pytest.mark.models
def test_distilgpt2_runs_and_trains_as_it_does_here(torch_nb, there, moved):
    setup = """
    import workloads
    model, ids = workloads.distilgpt2()
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.transformer.h[-1].parameters())
    torch.manual_seed(0)
    """
    step = "loss = model.train()(ids, labels=ids).loss\nloss.backward()\noptimizer.step()"
    read = "loss, [(p, p.grad) for p in model.parameters()], optimizer.state_dict()['state']"
    torch_nb(setup), torch_nb(step)
    expected = torch_nb(read)
    torch_nb(setup), there(step)
    same(torch_nb(read), expected)
    moved(), there("logits = model.eval()(ids).logits")
    assert moved()["up"] < 1e6
    same(torch_nb["logits"], torch_nb("model(ids).logits"))


# Bad input.


@pytest.mark.parametrize(
    ("setup", "cell", "message"),
    [
        (
            "job = {'log': [threading.Lock()]}",
            "x, job",
            r"`job\['log'\]\[0\]` \(lock\) can't be sent",
        ),
        ("rows = (n for n in [1])", "x * next(rows)", r"`rows` \(generator\) can't be sent"),
        ("lock = threading.Lock()\ndef f(): lock", "x, f()", r"`lock` \(lock\) can't be sent"),
        ("", "x, gpu", r"`gpu` \(DirectView\) can't be sent"),
        ("", "x.add_(1); y = [(n for n in x)]", r"`y\[0\]` \(generator\) can't be brought back"),
        (
            "log = []",
            "log.append(threading.Lock()); x",
            r"`log\[0\]` \(lock\) can't be brought back",
        ),
    ],
)
def test_a_value_that_cant_be_pickled_is_named(torch_nb, there, setup, cell, message):
    torch_nb(f"import threading\n{setup}")
    with pytest.raises(UsageError, match=f"{message}.*Nothing was changed"):
        there(cell)
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names and not torch_nb.names.get("log")


def test_on_needs_a_view_of_one_engine(torch_nb, gpu, monkeypatch):
    client = gpu.client
    torch_nb.names.update(pool=client.load_balanced_view(), two=client[gpu.targets])
    torch_nb["two"].targets = [gpu.targets, gpu.targets + 1]
    messages = {"gpus": "`gpus` isn't one", "x": "not this Tensor", "two": "has 2 engines"}
    for name, message in (messages | {"pool": "not this LoadBalancedView"}).items():
        with pytest.raises(UsageError, match=message):
            torch_nb(f"%kernels --on {name} x + 1")
    with pytest.raises(Unavailable, match=f"On {HOST}: PyTorch has no device cuda:9"):
        torch_nb("%run_on cuda:9 --on gpu x + 1")
    monkeypatch.setitem(sys.modules, "ipyparallel", None)
    with pytest.raises(Unavailable, match=r"needs ipyparallel.*kernelext\[engine\]"):
        torch_nb("%devices --on gpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.version_info = (3, 99, 0)", "has Python 3.99, and this notebook has 3.1"),
        ("sys.modules['kernelext'] = None", "doesn't have kernelext. Run `pip install"),
        ("sys.modules['cloudpickle'] = None", "doesn't have cloudpickle"),
        ("install('0.0.9')", "has kernelext 0.0.9, and this notebook has 0.1.0"),
        ("install('0.1.0')", "has another build of kernelext"),
    ],
)
def test_an_engine_with_another_python_or_kernelext_is_refused(gpu, change, message, tmp_path):
    setup = f"""
import pathlib, sys
sys.saved = sys.version_info, {{n: sys.modules.pop(n, 0) for n in ("kernelext", "cloudpickle")}}
sys.path.insert(0, {str(tmp_path)!r})
def install(version):
    (folder := pathlib.Path(sys.path[0], "kernelext")).mkdir()
    (folder / "__init__.py").write_text(f'__version__ = "{{version}}"')
{change}
"""
    undo = """
import sys
sys.version_info, modules = vars(sys).pop("saved")
del sys.path[0]
for name, module in modules.items():
    sys.modules.update({name: module}) if module else sys.modules.pop(name, 0)
"""
    link._known.clear()
    ask(gpu, f"exec({setup!r}, {{}})")
    try:
        with pytest.raises(Unavailable, match=f"The engine on {HOST} {message}"):
            kernelext.devices(on=gpu)
    finally:
        ask(gpu, f"exec({undo!r}, {{}})")


def test_another_install_of_the_same_source_is_accepted(tmp_path, monkeypatch):
    here, package = greeting.describe(), pathlib.Path(kernelext.__file__).parent
    for path in package.rglob("*.py"):  # This leaves out the widgets and the bytecode.
        (twin := tmp_path / path.relative_to(package.parent)).parent.mkdir(0o700, True, True)
        twin.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "kernelext/.ipynb_checkpoints").mkdir()
    for stray in (".ipynb_checkpoints/api-checkpoint.py", "._api.py"):
        (tmp_path / "kernelext" / stray).write_bytes(b"\xff")
    monkeypatch.setattr(kernelext.__spec__, "origin", str(tmp_path / "kernelext/__init__.py"))
    assert greeting.describe() == here
    (tmp_path / "kernelext/api.py").write_text("")
    assert greeting.describe() != here


def test_a_package_that_is_missing_or_differs_there(torch_nb, there, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "only_here.py").write_text("__version__ = '1.2'\ndef f(v): return v")
    spec = importlib.util.spec_from_file_location("only_here", folder / "only_here.py")
    monkeypatch.setitem(sys.modules, "only_here", importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules["only_here"])
    torch_nb("from only_here import f")
    with pytest.raises(Unavailable, match=f"On {HOST}: The cell uses `only_here` 1.2, which isn't"):
        there("y = f(x)")
    monkeypatch.setattr(np, "__version__", "2.0.99")
    there("x * np.pi")
    trace = torch_nb("%fx --on gpu --eager x * np.pi")
    for (finding,) in (torch_nb["run"].findings, trace.findings):
        assert finding.kind == "release" and "(the notebook has 2.0.99)" in finding.message
    monkeypatch.setattr("torch.__version__", "2.1.0+cpu")
    with pytest.raises(Unavailable, match=r"has torch 2.\d+.*, and the notebook has 2.1.0\."):
        there("y = x + 1")
    assert "y" not in torch_nb.names


FOREVER = "x.add_(1); y = 1; sign.touch()\nwhile True:\n    time.sleep(0.01)"


@pytest.fixture
def sign(torch_nb, tmp_path):
    torch_nb(f"import pathlib, time; sign = pathlib.Path({str(tmp_path)!r}) / 'sign'")
    yield tmp_path / "sign"
    assert torch_nb["x"].sum() == 10 and "y" not in torch_nb.names


def test_an_interrupt_on_either_side_stops_the_engines_work(gpu, there, sign):
    once(sign.exists, interrupt)
    with pytest.raises(KeyboardInterrupt):
        there(FOREVER)
    assert there("x.sum().item()") == 10
    sign.unlink()
    once(sign.exists, lambda: gpu.client.send_signal(signal.SIGINT, gpu.targets))
    with pytest.raises(Unavailable, match=f"engine 0 on {HOST} was interrupted"):
        there(FOREVER)
    assert there("x.sum().item()") == 10


def test_we_wait_for_a_busy_engine_and_dont_interrupt_its_work(gpu, there, sign, capsys):
    there("x")
    wait = f"import os, time\nwhile not os.path.exists({str(sign)!r}): time.sleep(0.01)"
    theirs = gpu.client[gpu.targets].apply_async(exec, wait, {})
    once(lambda: "is busy. Waiting" in sys.stderr.getvalue(), interrupt)
    with pytest.raises(KeyboardInterrupt):
        there("y = x.add_(1)")
    capsys.readouterr()
    once(lambda: "is busy. Waiting" in sys.stderr.getvalue(), sign.touch)
    assert there("x.sum().item()") == 10 and theirs.get(5) is None


def test_an_engine_that_dies_is_reported_and_a_new_one_works(
    torch_nb, cluster, gpu, there, sign, monkeypatch
):
    """This comes last, as it ends the engine and then the controller."""
    trace = torch_nb("%fx --on gpu --eager x.sin()")
    pid = ask(gpu, "__import__('os').getpid()")
    once(sign.exists, lambda: os.kill(pid, signal.SIGKILL))
    with pytest.raises(Unavailable, match=f"engine 0 on {HOST} died while it worked"):
        there(FOREVER)
    for attempt in (lambda: there("y = x"), lambda: trace.kernels, lambda: trace.complete):
        with pytest.raises(Unavailable, match=f"engine 0 on {HOST} is gone"):
            attempt()
    assert "sin" in trace.stages["aten"].text and trace.widget()
    torch_nb.names["gpu"] = new_engine(*cluster)
    assert there("x.sum().item()") == 10
    monkeypatch.setattr(link, "SILENCE_AT_FIRST", 0.2)
    monkeypatch.setattr(link, "BUSY_SECONDS", 0.1)
    cluster[0].stop_controller_sync()
    with pytest.raises(Unavailable, match="controller hasn't answered|is gone"):
        there("y = x")
