"""Sparse values in traced cells, and under `%%run_on`."""

import gc
import importlib.util

import jax
import numpy as np
import pytest
import torch

from kernelext import Unavailable
from kernelext.support.errors import UsageError

pytestmark = [pytest.mark.filterwarnings("ignore:Sparse"), pytest.mark.release]


@pytest.fixture
def js_nb(jax_nb):
    jax_nb("""
        from jax.experimental import sparse as js
        d = jnp.eye(6, 4) * 3
        m, c = js.BCSR.fromdense(d), js.BCOO.fromdense(d)
        batched = js.BCSR.fromdense(jnp.stack([d, d]), n_batch=1)
    """)
    return jax_nb


def found(trace, kind):
    return [(finding.line, finding.message) for finding in trace.findings if finding.kind == kind]


def test_a_sparse_input_is_one_input_with_its_buffers(js_nb):
    js_nb("p = {'m': m}")
    trace = js_nb("%%jaxpr\np['m'] @ x + c @ x")
    assert sorted(trace.inputs) == ["c", "p['m']", "x"]
    stage = trace.stages["jaxpr"]
    (end,) = (end for end in stage.terminals if end.name == "p['m']")
    assert (end.layout, end.shapes) == ("BCSR[6,4]", ((4,), (4,), (7,)))
    (product,) = (node for node in stage.nodes if node.op == "bcsr_dot_general")
    assert product.inputs[:3] == ((end.id, 0), (end.id, 1), (end.id, 2))
    assert dict(product.details)["dimension_numbers"] == "(((1,), (0,)), ((), ()))"
    assert (trace.layouts["p['m']"].format, trace.layouts["p['m']"].nnz) == ("bcsr", 4)
    js_nb("del c")
    gc.collect()
    with pytest.raises(Unavailable, match="`c` named is gone"):
        trace.layouts["c"]


@pytest.mark.parametrize("flags", ["", "--grad"])
@pytest.mark.parametrize(
    ("code", "op"),
    [
        ("js.BCSR.fromdense(d, nse=5).data ** 2", "bcsr_fromdense"),
        ("m.todense() ** 2", "bcsr_todense"),
        ("js.bcsr_extract(m.indices, m.indptr, d) ** 2", "bcsr_extract"),
        ("(m @ w) ** 2", "bcsr_dot_general"),
        ("jax.vmap(lambda each: each @ w)(batched) ** 2", "bcsr_dot_general"),
        ("js.sparsify(lambda a, b: jnp.dot(a, b))(m, w) ** 2", "bcsr_dot_general"),
    ],
)
def test_primitives_show_and_lower(js_nb, code, op, flags):
    trace = js_nb(f"%%kernels -t cpu {flags}\nscale = 2\n{code}")
    assert (3,) in [node.lines for node in trace.stages["jaxpr"].nodes if node.op == op]
    assert any(3 in kernel.lines for kernel in trace.kernels)


def test_what_densifies_or_multiplies_the_stored_count(js_nb):
    trace = js_nb("%%jaxpr\na = m.todense()\nc @ c.T, a")
    assert found(trace, "densifies") == [
        (2, "bcsr_todense turns 4 stored values into a dense float32[6, 4] of 96 bytes.")
    ]
    ((line, message),) = found(trace, "growth")
    assert (line, "16 stored values" in message) == (3, True)
    trace = js_nb("%jaxpr js.sparsify(lambda a: jnp.broadcast_to(a, (5, 6, 4)))(c)")
    assert "20 stored values, from at most 4" in found(trace, "growth")[0][1]
    assert [line for line, _ in found(js_nb("%%jaxpr\nb = c * c\nb @ x"), "growth")] == [2]
    assert js_nb("%jaxpr c + c * 2, js.BCOO.fromdense(d, nse=20)").findings == ()
    assert "dense float32[2, 6, 4]" in found(js_nb("%jaxpr --grad batched @ w"), "densifies")[0][1]


def test_which_kernel_a_product_gets(js_nb):
    trace = js_nb("%%kernels -t cpu\na = c @ w\nm @ w + a")
    assert [line for line, _ in found(trace, "fallback")] == [2]
    ((line, message),) = found(trace, "library")
    assert (line, message.partition("(")[2][:-2] in trace.stages["stablehlo"].text) == (3, True)
    assert "jax_bcoo_cusparse_lowering" in found(js_nb("%kernels -t h100 m @ w"), "fallback")[0][1]
    # The gradient of a sum doesn't need the product itself.
    messages = [m for _, m in found(js_nb("%kernels -t cpu --wrt m m @ w"), "fallback")]
    assert not any("bcsr_dot_general" in message for message in messages)


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the plugin")
def test_a_product_that_gets_cusparse(js_nb):
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    try:
        trace = js_nb("%%kernels -t h100\na = batched @ w\nm @ w + a")
    finally:
        jax.config.update("jax_bcoo_cusparse_lowering", False)
    assert [(line, "cuSPARSE" in text) for line, text in found(trace, "library")] == [(3, True)]
    assert [(line, "unbatched" in text) for line, text in found(trace, "fallback")] == [(2, True)]


@pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is not None, reason="has the plugin"
)
def test_cusparse_without_the_plugin(js_nb):
    trace = js_nb("%kernels -t h100 js.CSR.fromdense(d, nse=4) @ x")
    assert "pip install" in found(trace, "unavailable")[0][1]


@pytest.mark.parametrize("kind", ["BCSR", "BCOO", "CSR"])
def test_fromdense_without_nse(js_nb, kind):
    with pytest.raises(jax.errors.ConcretizationTypeError, match=r"fromdense\(x, nse=100\)"):
        js_nb(f"%jaxpr js.{kind}.fromdense(d)")
    with pytest.raises(UsageError, match="Line 2: The number of stored"):
        js_nb(f"%%run_on cpu\njs.{kind}.fromdense(d)")


def test_jax_sparse_arrays_run_on_another_device(js_nb):
    js_nb("%%run_on cpu:1\ny = m @ x\ntwice = c * 2")
    np.testing.assert_array_equal(js_nb["y"], js_nb["d"] @ js_nb["x"])
    np.testing.assert_array_equal(js_nb["twice"].todense(), js_nb["d"] * 2)
    assert js_nb["m"].data.devices() != js_nb["twice"].data.devices()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr"])
def test_torch_sparse_tensors_run(torch_nb, convert, device):
    torch_nb(f"s = w.{convert}()")
    torch_nb(f"%%run_on {device} -o run\ny = (s @ w).relu()\ns.mul_(3)\nt = s * 2")
    w = torch_nb["w"]
    assert torch.equal(torch_nb["y"].cpu(), w @ w)
    assert torch.equal(torch_nb["s"].to_dense(), 3 * w)
    assert torch.equal(torch_nb["t"].to_dense().cpu(), 6 * w)
    assert any("sparse" in finding.message for finding in torch_nb["run"].findings)


@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr"])
def test_a_cell_that_ran_eagerly_is_compiled_once_it_can_be(torch_nb, convert):
    torch_nb(f"s = w.{convert}()")
    for _ in range(2):
        torch_nb("%%run_on cpu -o run\ns @ w + 1")
        assert "fallback" in [finding.kind for finding in torch_nb["run"].findings]
    torch_nb("s = w.clone()")
    torch_nb("%%run_on cpu -o run\ns @ w + 1")
    assert (torch_nb["run"].findings, torch_nb["run"].compile_seconds > 0) == ((), True)


@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr"])
def test_dynamo_says_that_it_wont_trace_them(torch_nb, convert):
    torch_nb(f"s = w.{convert}()")
    trace = torch_nb("%%fx\ns.mul_(3)\n(s @ w).relu()")
    assert any("sparse" in finding.message for finding in trace.findings)
    assert torch.equal(torch_nb["s"].to_dense(), torch_nb["w"])
