"""What a cell changes on an engine comes back as from a plain cell."""

import sys

import pytest
from engines import HOST

from engine.helpers import ask, same
from kernelext.support.errors import UsageError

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
