"""FLOPs, bytes and live memory against counts made by hand, and a performance engineer's findings."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kernelext import Unavailable
from kernelext.model.times import Times

pytestmark = pytest.mark.release


def found(trace, kind):
    return [finding.line for finding in trace.findings if finding.kind == kind]


def test_flops_and_bytes_by_node_line_and_kernel(either_nb):
    either_nb("a, b = xp.ones((64, 32)), xp.ones((32, 128))")
    trace = either_nb("%%kernels -t cpu\nh = a @ b\ng = xp.exp(h) * h\ng.sum()")
    product, each = 2 * 64 * 32 * 128, 64 * 128
    assert [(c.line, c.flops, c.nbytes) for c in trace.costs.lines] == [
        (2, product, 4 * (64 * 32 + 32 * 128 + each)),
        (3, 2 * each, 4 * 5 * each),
        (4, each, 4 * (each + 1)),
    ]
    assert (trace.flops, trace.costs.uncounted) == (product + 3 * each, ())
    assert max(kernel.flops for kernel in trace.kernels) in range(product, trace.flops + 1)
    assert sum(kernel.flops for kernel in trace.kernels) == pytest.approx(trace.flops, rel=0.002)


def test_kernels_that_look_alike_have_their_own_costs(jax_nb):
    jax_nb("vs = [jnp.ones(n) for n in (8, 8, 24)]")
    jax_nb("ms = [(jnp.ones((4, k)), jnp.ones((k, 4))) for k in (3, 3, 5)]")
    trace = jax_nb("%%kernels -t cpu\n[jnp.exp(v) * v for v in vs], [m @ n for m, n in ms]")
    fused = [(4 * n, 4 * n, 2 * n) for n in (8, 8, 24)]
    products = [(2 * 4 * 4 * k, 4 * 16, 2 * 16 * k) for k in (3, 3, 5)]
    costs = [(k.bytes_read, k.bytes_written, k.flops) for k in trace.kernels]
    assert sorted(costs) == sorted(fused + products)


def test_a_scans_trips_are_multiplied_in(jax_nb):
    jax_nb(
        "m = jnp.eye(8)\ndef ten(c): return lax.scan(lambda c, _: (c @ m, None), c, None, 10)[0]"
    )
    trace = jax_nb("%jaxpr ten(m)")
    assert trace.flops == 10_240
    (node,) = [node for node in trace.stages["jaxpr"].nodes if node.op == "dot_general"]
    assert (node.runs, node.flops, node.nbytes) == (10, 10_240, 10 * 3 * 256)
    assert jax_nb("%jaxpr lax.fori_loop(0, 3, lambda _, c: jax.jit(ten)(c), m)").flops == 30_720
    assert jax_nb("%jaxpr lax.cond(True, ten, lambda c: c @ m, m)").flops == 10_240


def test_what_is_not_counted_is_said(jax_nb):
    trace = jax_nb("%jaxpr lax.while_loop(lambda c: c[0] < 9, lambda c: c * 2, x), jnp.fft.fft(x)")
    assert (trace.flops, trace.costs.uncounted) == (4, ("fft", "a loop's trips after the first"))


def test_convolutions_agree_between_frameworks(nb):
    nb("import torch, jax.numpy as jnp; from jax import lax; import torch.nn.functional as F")
    nb(
        "i, k = jnp.ones((2, 3, 9, 9)), jnp.ones((5, 3, 3, 3)); ti, tk = torch.ones(i.shape), torch.ones(k.shape)"
    )
    trace = nb("%kernels -t cpu lax.conv(i, k, (2, 2), 'VALID')")
    assert (
        trace.flops == nb("%fx -t cpu F.conv2d(ti, tk, stride=2)").flops == 2 * (2 * 5 * 4 * 4) * 27
    )
    assert sum(kernel.flops for kernel in trace.kernels) == trace.flops


def test_a_layers_products_are_those_of_torchs_own_counter(torch_nb):
    torch_nb("layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0); s = torch.ones(16, 2, 32)")
    trace = torch_nb("%fx -t cpu --grad layer(s)")
    with FlopCounterMode(display=False) as counter:
        torch_nb["layer"](torch_nb["s"]).sum().backward()
    theirs = {str(op): n for op, n in counter.get_flop_counts()["Global"].items()}
    nodes = trace.stages["aten"].nodes + trace.stages["aten_backward"].nodes
    assert sum(n.flops for n in nodes if "mm." in n.op) == theirs["aten.mm"] + theirs["aten.addmm"]
    attention = [node.flops for node in nodes if "attention" in node.op]
    assert attention == [4 * 2 * 16 * 16 * 32, 10 * 2 * 16 * 16 * 32]
    assert trace.costs.uncounted == ()


def test_a_helpers_graph_counts_for_each_call(torch_nb):
    torch_nb(
        "def step(a):\n    b = a * 2\n    print(end='')\n    return b\ndef three(a): return step(step(step(a)))"
    )
    assert torch_nb("%fx -t cpu three(x)").flops == 12


def test_the_arrays_alive_at_the_peak(either_nb):
    either_nb("v = xp.ones(100)")
    trace = either_nb(
        "%%trace -t cpu\nkept = v + 1\nbig = xp.outer(v, v)\nsmall = xp.exp(big).sum()\nkept * small"
    )
    memory = trace.costs.memory
    assert (memory.peak, memory.line, memory.inputs) == (80_800, 4, 400)
    assert [(v.nbytes, v.lines) for v in memory.alive] == [
        (40_000, (3,)),
        (40_000, (4,)),
        (400, ()),
        (400, (2,)),
    ]
    assert (memory.alive[2].name, memory.curve[0], memory.curve[-1]) == ("v", 800, 1204)
    assert max(memory.plot().patches[0].get_data().values) == memory.peak


def test_saved_values_stay_alive_into_the_backward_pass(either_nb):
    either_nb("a, b = xp.ones((64, 64)), xp.ones((64, 64))")
    cell = "\nh = a\nfor _ in range(8):\n    h = xp.tanh(h @ b)\nh.sum()"
    plain, trained = (
        either_nb(f"%%trace -t cpu {flag}{cell}").costs.memory for flag in ("", "--grad")
    )
    assert plain.peak == 4 * 2**14
    assert trained.peak >= 10 * 2**14


def test_a_lazy_trace_has_no_counts(torch_nb):
    with pytest.raises(Unavailable, match="no counts"):
        torch_nb("%lazy x * 2").flops  # noqa: B018


def test_a_silent_promotion(either_nb):
    cast = "to(torch.{})" if either_nb["xp"] is torch else "astype('{}')"
    either_nb(f"half = x.{cast.format('bfloat16')}")
    trace = either_nb(
        f"%%trace\na = half * 2 + half.mean()\nb = half.{cast.format('float32')} * x\nc = a * x\nb + c"
    )
    assert found(trace, "promotion") == [4]
    assert "bfloat16 with float32" in trace.findings[0].message


def test_a_numpy_scalar_promotes_in_jax(jax_nb):
    jax_nb("half = x.astype('float16')")
    assert found(jax_nb("%%trace\ny = half / 8 ** 0.5\ny / np.sqrt(8)"), "promotion") == [3]


@pytest.mark.parametrize(("scale", "lines"), [("2", []), ("x", [3])])
def test_a_casts_gradient_under_remat_is_no_promotion(jax_nb, scale, lines):
    jax_nb("from flax import linen\nlayer = linen.Dense(4, use_bias=False, dtype='bfloat16')")
    jax_nb("params = jax.eval_shape(layer.init, jax.random.key(0), w)")
    trace = jax_nb(f"""%%trace
def block(params, h):
    h = h * {scale}
    return layer.apply(params, h)
loss = lambda params, h: jax.checkpoint(block)(params, h).astype('float32').sum()
jax.grad(loss, (0, 1))(params, w.astype('bfloat16'))""")
    assert found(trace, "promotion") == lines


def test_host_synchronisations(nb):
    nb("import torch, jax; x, j = torch.ones(4), jax.numpy.ones(4)")
    assert found(nb("%%fx\ny = x * 2\nn = y.sum().item()\n(y * n).cpu()"), "host_sync") == [3, 4]
    assert found(nb("%%jaxpr\ny = j * 2\njax.debug.print('{}', y)\ny"), "host_sync") == [3]


def test_a_large_constant(jax_nb):
    trace = jax_nb(
        "%%jaxpr\ntable = np.ones((2**18, 4), 'f4')\nsmall = x * np.arange(4)\ntable @ small"
    )
    assert found(trace, "large_constant") == [4]


def test_a_large_intermediate_that_is_read_once(either_nb):
    either_nb("q = xp.ones((4096, 16))")
    trace = either_nb("%%kernels -t cpu\nscores = q @ q.T\nscores @ q")
    assert found(trace, "intermediate") == [2]
    assert (
        found(either_nb("%%kernels -t cpu\nscores = q @ q.T\nscores @ q, scores"), "intermediate")
        == []
    )


def test_a_kernels_time_goes_to_its_operations_by_their_work(jax_nb):
    jax_nb("big = jnp.ones((100, 4))")
    trace = jax_nb("%%kernels -t cpu\nscale = jnp.sin(x[0])\nbig * scale")
    trace.times = Times(tuple(float(3 in kernel.lines) for kernel in trace.kernels), 0.5)
    (product,) = [node for node in trace.stages["jaxpr"].nodes if node.op == "mul"]
    assert sum(trace.heat.values()) == pytest.approx(1)
    assert trace.heat[product.origins[0].id] > 0.95


def test_a_linear_solve_is_traced_and_counted_once(jax_nb):
    trace = jax_nb(
        "%%kernels -t cpu\ny = x * 2\nlax.custom_linear_solve(lambda v: w @ v, y, lambda _, b: b / 2)"
    )
    assert trace.flops == 8
    assert 1 in jax_nb("%kernels -t cpu --grad jnp.linalg.solve(w, x)").kernels[-1].lines


def test_a_few_rows_of_a_table_are_charged_as_such(jax_nb):
    jax_nb("table, rows = jnp.ones((5000, 64)), jnp.arange(4)")
    for cell in ("table[rows]", "table.at[rows].add(1.0)"):
        trace = jax_nb(f"%kernels -t cpu {cell}")
        touching = [k for k in trace.kernels if {"gather", "scatter"} & set(k.ops)]
        assert trace.costs.nbytes < 5000
        assert 2048 <= sum(k.bytes_read + k.bytes_written for k in touching) < 5000


def test_what_ran_eagerly_is_counted(torch_nb):
    torch_nb("lstm = nn.LSTM(4, 4)")
    costs = torch_nb("%fx -t cpu lstm(w)[0]").costs
    assert (costs.flops, costs.uncounted) == (4 * 2 * (16 * 4 + 16 * 4), ())


def test_where_promotes_and_a_shape_does_not(nb):
    nb(
        "import torch, jax.numpy as jnp; j, t = jnp.ones(2), torch.ones(2); jh, th = j.astype('f2'), t.half()"
    )
    assert found(nb("%trace jnp.where(j > 0, jh, j)"), "promotion") == [1]
    assert found(nb("%trace t.expand_as(th)"), "promotion") == []
