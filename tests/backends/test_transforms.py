"""`--grad`, `--jvp` and `--vmap`, against each framework's own transformations."""

import jax
import numpy as np
import pytest
import torch
from IPython.core.error import UsageError
from jax._src.ad_checkpoint import saved_residuals

from kernelext.backends.jax import graph
from kernelext.backends.torch import transforms

pytestmark = pytest.mark.release

CELL = "\nh = xp.tanh(x @ w)\nxp.sin(h) * x"
ORDERS = [
    "--jvp",
    "--vmap x",
    "--vmap x --grad",
    "--grad --vmap x",
    "--grad --jvp",
    "--jvp --grad",
    "--grad --grad",
    "--jvp --vmap x:-1 --vmap w",
]


def graph_of(trace):
    return next(iter(trace.stages.values()))


def shapes(trace):
    return [node.shapes[0] for node in graph_of(trace).terminals if node.op == "output"]


@pytest.fixture
def computed(monkeypatch):
    """Evaluates the program that the last magic transformed."""
    last = []
    read, apply = graph.read, transforms.Transformation.apply

    def reading(staged, sources):
        values = [found.value for found in staged.inputs]
        last.append(lambda: jax.core.eval_jaxpr(staged.jaxpr, staged.consts, *values))
        return read(staged, sources)

    def applying(*args):
        module, inputs, labels = apply(*args)
        last.append(lambda: [value.detach() for value in module(*inputs)])
        return module, inputs, labels

    monkeypatch.setattr(graph, "read", reading)
    monkeypatch.setattr(transforms.Transformation, "apply", applying)
    return lambda: [np.asarray(value) for value in last[-1]()]


def by_hand(flags, x, w):
    """The same, written with JAX's own functions."""

    def function(x, w):
        return [jax.numpy.sin(jax.numpy.tanh(x @ w)) * x]

    for flag in flags.split("--")[1:]:

        def function(*args, inner=function, flag=flag):
            if flag.startswith("vmap"):
                axes = (None, 0) if "w" in flag else (-1 if ":" in flag else 0, None)
                return jax.vmap(inner, axes)(*args)
            if flag.startswith("grad"):
                return list(jax.grad(lambda *a: sum(o.sum() for o in inner(*a)), (0, 1))(*args))
            return jax.tree.leaves(jax.jvp(inner, args, tuple(map(jax.numpy.ones_like, args))))

    return function(x, w)


@pytest.mark.parametrize("flags", ORDERS)
def test_flags_apply_left_to_right(either_nb, computed, flags):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 3) if "x:-1" in flags else (3, 4) if "vmap x" in flags else 4)
    w = rng.normal(size=(2, 4, 4) if "vmap w" in flags else (4, 4))
    x, w = x.astype("f4"), w.astype("f4")
    either_nb.names |= {"x": either_nb["xp"].asarray(x), "w": either_nb["xp"].asarray(w)}
    before = either_nb["x"]
    trace = either_nb(f"%%trace {flags}{CELL}")
    expected = by_hand(flags, x, w)
    assert shapes(trace) == [value.shape for value in expected]
    for ours, theirs in zip(computed(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    nodes = graph_of(trace).nodes
    assert {node.lines for node in nodes} == {(2,), (3,)}
    assert {node.backward for node in nodes} == {False, "--grad" in flags}
    assert {node.lines for node in nodes if node.op in ("cos", "aten.cos.default")} <= {(3,)}
    assert trace.inputs == ("x", "w")
    assert either_nb["x"] is before


def test_a_python_functions_keywords_apply_in_their_order(either_nb):
    either_nb("import kernelext\nxs = xp.stack([x, x, x])\ndef f(x, w): return xp.tanh(x @ w)")
    assert shapes(either_nb("kernelext.trace(f, xs, w, wrt='w', grad=True, vmap='x')")) == [
        (3, 4, 4)
    ]
    assert shapes(either_nb("kernelext.trace(f, xs, w, wrt='w', vmap='x', grad=True)")) == [(4, 4)]
    nested = either_nb("kernelext.trace(f, xs[None], w, transforms=['vmap x', 'vmap x'])")
    assert shapes(nested) == [(1, 3, 4)]


def test_wrt_picks_the_tangents(either_nb, computed):
    either_nb("%trace --jvp --wrt x x @ w")
    assert [value.tolist() for value in computed()] == [[2, 4, 6, 8], [2, 2, 2, 2]]


@pytest.mark.parametrize("flags", ["--jvp", "--grad --vmap w"])
def test_kernels_and_checks_take_them(either_nb, flags):
    cell = "\nh = xp.exp(x * w)\nxp.sin(h)"
    kernels = either_nb(f"%%kernels -t cpu {flags}{cell}").kernels
    assert {line for kernel in kernels for line in kernel.lines} == {2, 3}
    check = either_nb(f"%%check -t cpu {flags}{cell.replace('exp', 'tanh')}")
    assert check.ok
    assert any(label.startswith(("tangent", "grad w")) for label in check.rows[0].compared)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--vmap ww x @ w", "Unknown input 'ww'. Did you mean 'w'?"),
        ("--vmap x:1 x @ w", r"`x` of shape \[4\] has no axis 1"),
        ("--vmap x --vmap x x @ w", r"`x` of shape \[\] has no axis 0"),
        ("--vmap x:y x @ w", "takes NAME or NAME:AXIS"),
        ("--vmap x,x x @ w", "names `x` twice"),
        ("--vmap x,short x * short", "`x` has 4 and `short` has 2"),
        ("--vmap short x * 2 if True else short", "doesn't use `short`|Unknown input"),
        ("--jvp x > 0", "--jvp needs a floating-point output"),
        ("--jvp count + 1", "--jvp needs a floating-point input"),
    ],
)
def test_bad_flags(either_nb, line, message):
    either_nb("short, count = x[:2] + 0, xp.arange(3)")
    with pytest.raises(UsageError, match=message):
        either_nb(f"%trace {line}")
    assert either_nb["x"].shape == (4,)


def test_jax_saves_what_its_own_report_says(jax_nb):
    jax_nb("""
        def f(x, w):
            h = jnp.tanh(x @ w)
            h = jax.checkpoint(lambda h: jnp.exp(jnp.sin(h)))(h)
            return lax.scan(lambda c, _: (jnp.sin(c), None), h, None, 5)[0].sum()
    """)
    theirs = saved_residuals(jax_nb["f"], jax_nb["x"], jax_nb["w"])
    for cell in ("%jaxpr --grad f(x, w)", "%jaxpr jax.jit(jax.grad(f, (0, 1)))(x, w)"):
        trace = jax_nb(cell)
        assert sorted(v.shape for v in trace.saved) == sorted(aval.shape for aval, _ in theirs)
        assert (trace.saved[0].nbytes, trace.saved[0].op) == (80, "scan")
        assert {value.name for value in trace.saved if value.op == "input"} == {"x", "w"}
    assert jax_nb("%jaxpr --jvp f(x, w)").saved == ()


@pytest.mark.parametrize("flags", ["--grad", "--vmap rows --grad"])
def test_torch_saves_storage_and_not_views(torch_nb, flags):
    torch_nb("rows = torch.ones(8, 4); layers = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2))")
    trace = torch_nb(f"%%fx -t cpu {flags}\nh = layers[0](rows).relu()\nlayers[1](h)")
    found = [(v.name if v.op == "input" else v.op, v.nbytes, v.lines) for v in trace.saved]
    assert found[0] == ("aten.relu.default", 512, (2,))
    assert sorted(found[1:]) == [("layers[1].weight", 128, (3,)), ("rows", 128, (2,))]
    stage = trace.stages["saved"]
    assert "1 value, 512 bytes" in stage.text
    assert "relu" in stage.text.split("\n")[stage.lines_for(2)[0] - 1]


def test_autograds_backward_nodes_are_marked(torch_nb):
    trace = torch_nb("%%fx -t cpu --grad\ny = x.sin()\ny.item() if False else y.exp()")
    assert {node.backward for node in trace.stages["aten"].nodes} == {False}
    assert {node.backward for node in trace.stages["aten_backward"].nodes} == {True}


def test_a_hessian_product_of_a_transformer_layer(torch_nb, computed):
    torch_nb("layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0); tokens = torch.randn(5, 8)")
    trace = torch_nb("%fx --grad --jvp --wrt tokens layer(tokens).sin()")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        tokens = torch_nb["tokens"]
        gradient = torch.func.grad(lambda t: torch_nb["layer"](t).sin().sum())
        expected = torch.func.jvp(gradient, (tokens,), (torch.ones_like(tokens),))
    for ours, theirs in zip(computed(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)
    assert all(node.lines == (1,) for node in trace.stages["fx"].nodes)


def test_torch_says_what_it_cannot_transform(torch_nb):
    torch_nb("norm = nn.BatchNorm1d(4); batches = torch.ones(2, 3, 4)")
    with pytest.raises(UsageError, match=r"Line 3: torch.func can't .*Batch norm"):
        torch_nb("%%fx --vmap batches\ny = batches * 2\nnorm(y)")
    assert torch_nb["norm"].num_batches_tracked == 0
    with pytest.raises(UsageError, match=r"Line 3: .*one graph"):
        torch_nb("%%fx --jvp\ny = x * 2\nprint(y)\ny + 1")


def test_jax_maps_numpy_and_abstract_inputs(jax_nb):
    jax_nb("host = np.ones((3, 4), 'f4'); big = jax.ShapeDtypeStruct((4, 10**9), 'float32')")
    assert shapes(jax_nb("%jaxpr --vmap host --vmap big:1 host @ big")) == [(10**9, 3)]


def test_bcsr(jax_nb, computed):
    jax_nb("from jax.experimental import sparse as js\nd = jnp.stack([w, w[::-1] * 3])")
    jax_nb("A = js.BCSR.fromdense(d, n_batch=1); B = js.BCSR.fromdense(w)")
    jax_nb("%jaxpr --vmap A A @ x")
    np.testing.assert_allclose(computed()[0], jax_nb("d @ x"))
    assert jax_nb["A"].shape == (2, 4, 4)
    trace = jax_nb("%%jaxpr --grad\ny = B @ x\ny * y")
    products = {(n.op, n.lines, n.backward) for n in trace.stages["jaxpr"].nodes if "dot" in n.op}
    assert products == {
        ("bcsr_dot_general", (2,), False),
        ("bcoo_dot_general", (2,), True),
        ("bcoo_dot_general_sampled", (2,), True),
    }
    assert {"B", "x"} <= {value.name for value in trace.saved}
    jax_nb("%jaxpr --jvp --wrt x B @ x")
    assert computed()[1].tolist() == [2, 2, 2, 2]
    with pytest.raises(UsageError, match="n_batch=1"):
        jax_nb("%jaxpr --vmap B B @ x")


@pytest.mark.parametrize("flags", ["--jvp", "--grad --vmap w", "--grad --grad"])
def test_a_custom_derivative_is_never_dropped(torch_nb, flags):
    torch_nb("""
        class Reversed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a): return a * 1.0
            @staticmethod
            def backward(ctx, g): return -7.0 * g
    """)
    with pytest.raises(UsageError, match=r"Line 3: .*autograd.Function"):
        torch_nb(f"%%fx {flags}\ny = w * 2\nReversed.apply(y)")


def test_jax_keeps_weak_and_complex_types(jax_nb, computed):
    jax_nb("weak, half, z = jnp.full(3, 2.0), jnp.ones(2, 'bfloat16'), x + 1j")
    jax_nb("%jaxpr --vmap weak weak * half")
    assert computed()[0].dtype == jax.numpy.bfloat16
    jax_nb("%jaxpr --grad jnp.abs(z * z)")
    np.testing.assert_allclose(computed()[0], jax_nb("jax.grad(lambda z: jnp.abs(z * z).sum())(z)"))


def test_jax_says_that_a_custom_vjp_has_no_forward_rule(jax_nb):
    jax_nb("f = jax.custom_vjp(jnp.sin); f.defvjp(lambda a: (f(a), ()), lambda _, g: (g,))")
    with pytest.raises(UsageError, match=r"Line 3: .*custom_vjp"):
        jax_nb("%%jaxpr --jvp\ny = x * 2\njax.jit(f)(y)")


def test_outputs_keep_their_labels_in_later_stages(torch_nb):
    trace = torch_nb("%fx -t cpu --grad --vmap w (w * x).sin()")
    assert [n.name for n in trace.stages["aten"].terminals if n.op == "output"] == [
        "grad w",
        "grad x",
    ]
