"""Two whole models, from source to kernels to values."""

import jax
import numpy as np
import pytest
import torch
import workloads

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def distilgpt2():
    return dict(zip(("model", "ids"), workloads.distilgpt2(), strict=True))


def test_distilgpt2(nb, distilgpt2):
    nb.names.update(distilgpt2)
    trace = nb("%%kernels -t cpu\nmodel(ids).logits")
    assert trace.findings == ()
    assert {"ids", "model.transformer.h[5].mlp.c_fc.weight"} < set(trace.inputs)
    assert {node.lines for name in ("fx", "aten") for node in trace.stages[name].nodes} == {(2,)}
    assert {(k.language, k.lines) for k in trace.kernels} == {("cpp", (2,)), ("library", (2,))}
    plain = nb("model(ids).logits")
    torch.testing.assert_close(nb("%%run_on cpu\nmodel(ids).logits"), plain, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "target",
    ["metal", *(pytest.param(name, marks=pytest.mark.triton) for name in ("h100", "mi300x"))],
)
def test_distilgpt2_for_other_devices(nb, distilgpt2, target):
    nb.names.update(distilgpt2)
    trace = nb(f"%%kernels --grad -t {target}\nmodel(ids).logits")
    assert not any("_for_cpu" in stage.text for stage in trace.stages.values())
    generated = [kernel for kernel in trace.kernels if kernel.language != "library"]
    assert {kernel.backward for kernel in generated} == {False, True}
    assert {kernel.language for kernel in generated} == {"metal" if target == "metal" else "triton"}
    assert all(kernel.launch for kernel in generated)
    linked, computing = workloads.linked_lines(generated)
    assert computing > 300
    assert linked >= 0.95 * computing


def test_the_gradient_of_a_jax_transformer(nb):
    nb.names.update(zip(("loss", "params", "x"), workloads.jax_transformer(), strict=True), jax=jax)
    trace = nb("%%kernels -t cpu\njax.grad(loss)(params, x)")
    assert len(trace.inputs) == 12 * 6 + 1
    assert {node.lines for node in trace.stages["jaxpr"].nodes} == {(2,)}
    assert {kernel.lines for kernel in trace.kernels} == {(2,)}
    assert {kernel.backward for kernel in trace.kernels} == {False, True}
    assert ("loss", "block #12", "norm") in {node.group for node in trace.stages["jaxpr"].nodes}
    plain = nb("jax.grad(loss)(params, x)")
    compiled = nb("%%run_on cpu\njax.grad(loss)(params, x)")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-3), compiled, plain
    )


def test_distilgpt2s_logits_match_on_metal(nb, distilgpt2):
    nb.names.update(distilgpt2)
    check = nb("%%check -t metal\nmodel(ids).logits")
    (row,) = check.rows
    assert (row.status, check.findings) == ("match", ())
    assert "result" in row.compared
    assert row.kernels_run > 30
    assert 0 < row.max_abs_error < 1e-3
