"""Operations link into the model's own source, also when that is an installed package."""

import compileall
import linecache
import sys

import pytest

import kernelext

MODELS = {
    "torch": "from torch import tanh\nfrom torch.nn import Module\n",
    "jax": "from jax.numpy import tanh\nModule = object\n",
}
LAYERS = '''import functools

def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

class Gate(Module):
    @logged
    def {call}(
        self,
        x,
    ):
        """The docstring is a secret."""
        if x.ndim > 3:
            x = x + 1
        else:
            x = tanh(x)  # </script><b>bold</b>
        return x

class Net(Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def {call}(self, x):
        return self.gate(x) * 2
'''


@pytest.fixture
def installed(either_nb, tmp_path, monkeypatch):
    """Return a function that imports a package's model, and the package's file."""
    framework = "torch" if "torch" in either_nb.names else "jax"
    (folder := tmp_path / "site-packages" / "zoo").mkdir(parents=True)
    file = folder / "__init__.py"
    call = "forward" if framework == "torch" else "__call__"
    file.write_text(MODELS[framework] + LAYERS.format(call=call))
    monkeypatch.syspath_prepend(folder.parent)
    yield lambda: either_nb("import zoo\nmodel = zoo.Net()"), file
    sys.modules.pop("zoo", None)


def tanh_of(trace):
    first = next(iter(trace.stages.values()))
    return next(node for node in first.nodes if "tanh" in node.op)


@pytest.mark.release
def test_a_packages_lines_that_did_work_are_shown(either_nb, installed, tmp_path):
    load, file = installed
    load()
    trace = either_nb("%%kernels -t cpu\nmodel(x)")
    node = tanh_of(trace)
    assert (node.lines, node.frames[0], node.modules) == ((2,), ("cell", 2), ("model.gate",))
    assert [linecache.getline(*frame).split("#")[0].strip() for frame in node.frames[1:]] == [
        "return self.gate(x) * 2",
        "x = tanh(x)",
    ]
    (kernel,) = trace.kernels
    assert set(kernel.modules) == {"model", "model.gate"} and set(node.frames) <= set(kernel.frames)
    (source,) = trace.sources[1:]
    assert source.package == "zoo"
    assert [text.split()[0] for _, text in source.lines] == [
        *("class", "def", "if", "else:", "x"),
        *("class", "def", "return"),
    ]
    trace.save(saved := tmp_path / "trace.json")
    assert "secret" not in saved.read_text() and str(file.parent) not in saved.read_text()
    loaded = tanh_of(kernelext.load(saved))
    assert loaded.modules == node.modules
    assert loaded.frames[-1] == ("zoo/__init__.py", node.frames[-1][1])


@pytest.mark.parametrize("why", ["without its source", "has changed since it was imported"])
def test_a_file_that_cant_be_trusted_links_to_the_module_alone(either_nb, installed, why):
    load, file = installed
    if "source" in why:
        compileall.compile_file(file, legacy=True, quiet=1)
        file.unlink()
    load()
    if "changed" in why:  # every function keeps its lines
        file.write_text(file.read_text().replace("x = tanh(x)", "x = exp(x) "))
    trace = either_nb("%%trace\nmodel(x)")
    node, (finding,) = tanh_of(trace), trace.findings
    assert (node.frames, len(trace.sources)) == ((("cell", 2),), 1)
    assert node.modules[0].lower() == "model.gate"
    assert finding.kind == "no_source" and why in finding.message


@pytest.mark.torch_release
@pytest.mark.parametrize("flags", ["", "--eager"])
def test_modules_keep_their_names_after_a_graph_break(torch_nb, flags):
    torch_nb("""
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.LayerNorm(4)
            def forward(self, x):
                print(end="")
                return self.norm(x)
        model = torch.compile(nn.Sequential(Block(), Block()))
    """)
    trace = torch_nb(f"%%trace {flags}\nmodel(x)")
    norms = [origin for origin in trace.origins if "layer_norm" in origin.op]
    assert [[*origin.modules] for origin in norms] == [
        [("model", "Sequential"), (f"model[{n}]", "Block"), (f"model[{n}].norm", "LayerNorm")]
        for n in (0, 1)
    ]


JAX_MODELS = {
    "linen": (
        """
        from flax import linen
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x):
                return linen.Dense(4, name="proj")(x)
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                for _ in range(2):
                    x = Block()(x)
                return x
        params = {"params": {f"Block_{n}": {"proj": {"kernel": w + n, "bias": x}} for n in (0, 1)}}
        model = lambda x: Net().apply(params, x)
        """,
        "Net.Block_{}.proj",
    ),
    "nnx": (
        """
        from flax import nnx
        class Block(nnx.Module):
            def __init__(self):
                self.proj = nnx.Linear(4, 4, kernel_init=lambda *_: w + 0, rngs=nnx.Rngs(0))
            def __call__(self, x):
                return self.proj(x)
        class Net(nnx.Module):
            def __init__(self):
                self.blocks = nnx.List([Block(), Block()])
            def __call__(self, x):
                for block in self.blocks:
                    x = block(x)
                return x
        model = Net()
        """,
        "model.blocks[{}].proj",
    ),
}


@pytest.mark.jax_release
@pytest.mark.parametrize("library", JAX_MODELS)
def test_a_flax_models_line_is_the_one_that_calls_the_layer(jax_nb, library):
    setup, path = JAX_MODELS[library]
    jax_nb(setup)
    trace = jax_nb("%%kernels -t cpu --grad --wrt x\nmodel(x).sum()")
    products = [node for node in trace.stages["jaxpr"].nodes if node.op == "dot_general"]
    assert [node.modules for node in products] == [(path.format(n),) for n in (0, 1, 1, 0)]
    assert products[0].frames[-1][0].endswith("linear.py")
    source, line = products[0].origins[0].places[-1]
    assert "proj" in dict(trace.sources[source].lines)[line]
    assert not any(source.package for source in trace.sources)
    blocks = next(row for _, row in trace.modules.walk() if row.kind == "Block")
    assert blocks.repeats == 2 and blocks.children[0].memory >= 2 * jax_nb["w"].nbytes


@pytest.mark.jax_release
@pytest.mark.parametrize(
    ("made", "name"), [("Block", "Block_0"), ("linen.remat(Block)", "CheckpointBlock_0")]
)
def test_a_flax_modules_backward_pass_is_in_that_module(jax_nb, made, name):
    jax_nb(f"""
        from flax import linen
        class Block(linen.Module):
            @linen.compact
            def __call__(self, x):
                q = linen.Dense(4, name="proj")(x)[None, :, None]
                return jax.nn.dot_product_attention(q, q, q, is_causal=True)
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                return {made}()(x)
        params = jax.eval_shape(Net().init, jax.random.key(0), w)
        """)
    trace = jax_nb("%trace jax.grad(lambda p: Net().apply(p, w).sum())(params)")
    nodes = trace.stages["jaxpr"].nodes
    paths = {path for node in nodes for path in node.modules if path.startswith("Net.")}
    assert paths == {f"Net.{name}", f"Net.{name}.proj"}
    products = [node for node in nodes if node.op == "dot_general" and node.backward]
    assert {path for node in products for path in node.modules} == paths


def test_a_subclass_of_a_flax_layer_is_one_module(jax_nb):
    jax_nb("from flax import linen\nattention = linen.SelfAttention(2)")
    jax_nb("params = jax.eval_shape(attention.init, jax.random.key(0), w)")
    nodes = jax_nb("%%jaxpr\nattention.apply(params, w)").stages["jaxpr"].nodes
    inner = {path.removeprefix("SelfAttention") for node in nodes for path in node.modules}
    assert inner == {"", ".query", ".key", ".value", ".out"}


def test_a_model_that_is_all_equinoxs_shows_its_source(jax_nb):
    jax_nb("import equinox as eqx\nmodel = eqx.nn.MLP(4, 2, 4, 2, key=jax.random.key(0))")
    trace = jax_nb("%%jaxpr\nmodel(x)")
    products = [node for node in trace.stages["jaxpr"].nodes if node.op == "dot_general"]
    assert [node.modules[0] for node in products] == [f"model.layers[{n}]" for n in (0, 1, -1)]
    assert [(source.label, source.package) for source in trace.sources[1:]] == [
        ("_mlp.py", "equinox")
    ]
