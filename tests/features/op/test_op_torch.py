"""Pages of PyTorch operators."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch

import kernelext
from kernelext.support.errors import Unavailable, UsageError
from kernelext.views.op.answers import Pages

pytestmark = pytest.mark.torch_release

CUSTOM = """
calls = []
@torch.library.custom_op("atlas::scale", mutates_args=())
def scale(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    "Scales x."
    calls.append(1)
    return x * by
@scale.register_fake
def _(x, by=2.0):
    return torch.empty_like(x)
"""


def run(code):
    scope = {"torch": torch}
    *statements, value = code.split("\n")
    exec("\n".join(statements), scope)
    return eval(value, scope)


def test_a_page_has_the_schema_decomposition_and_each_targets_code(nb):
    page = nb("%op aten._softmax")
    assert (
        repr(page) == "Op(torch aten._softmax.default; stages: aten, cpp, triton, metal, lazy_ir)"
    )
    assert page.schema == str(torch.ops.aten._softmax.default._schema)
    assert list(page.overloads) == ["aten._softmax.default", "aten._softmax.out"]
    assert "core" in page.tags and "CPU" in page.dispatch
    assert re.match(r"# torch/_decomp/decompositions.py:\d+\n", page.rules["decomposition"].source)
    assert "def _softmax(" in page.rules["decomposition"].source
    assert page.pending == ("sample", "inductor") and not page.stages.computed
    torch.testing.assert_close(run(page.sample), torch.full((32, 32), 1 / 32))
    assert "aten.amax" in page.stages["aten"].text
    assert 'extern "C"' in page.stages["cpp"].text
    assert "@triton.jit" in page.stages["triton"].text
    assert "kernel void" in page.stages["metal"].text


@pytest.mark.parametrize(
    ("name", "kind", "source"),
    [
        ("aten._softmax", "decomposed", "def _softmax("),
        ("aten.linear", "decomposed", ""),
        ("aten.add_", "decomposed", ""),
        ("aten.where.self", "lowered", "def where("),
        ("aten.mm", "lowered", "def tuned_mm("),
        ("aten.nonzero", "fallback", ""),
        ("quantized.add", "fallback", ""),
    ],
)
def test_what_inductor_does(name, kind, source):
    handling = kernelext.op(name).inductor
    assert handling.kind == kind and source in handling.source


def test_a_library_call_a_view_and_several_outputs():
    assert "extern_kernels.mm(" in kernelext.op("aten.mm").stages["triton"].text
    assert "argmax" in kernelext.op("aten.max.dim").stages["cpp"].text
    with pytest.raises(Unavailable, match="needs no kernel"):
        kernelext.op("aten.split_with_sizes").stages["cpp"]


@pytest.mark.parametrize(
    "name", ["convolution", "embedding", "gather", "bitwise_and", "cat", "randn", "bmm"]
)
def test_a_sample_runs_as_it_is_shown_and_is_found_without_touching_the_notebook(name):
    state = torch.get_rng_state()
    code = kernelext.op(f"aten.{name}").sample
    assert torch.equal(torch.get_rng_state(), state)
    assert f"torch.ops.aten.{name}." in code and run(code).numel() > 1


@pytest.mark.parametrize(
    ("name", "node"),
    [("_softmax", "Softmax"), ("add.Tensor", "AddTensor"), ("embedding", "Embedding")],
)
def test_the_lazy_node_is_the_one_that_pytorch_was_built_with(name, node):
    def words(text):
        return re.search(rf"^class {node} .*?^\}};", text, re.M | re.S)[0].split()

    header = Path(torch.__file__).parent / "include/torch/csrc/lazy/generated/LazyIr.h"
    page = kernelext.op(f"aten.{name}")
    text = page.stages["lazy_ir"].text
    assert words(text) == words(header.read_text())
    assert all(part in text for part in ("MHash(", "CanBeReused(", "Lower(", f"MakeNode<{node}>"))
    assert ("compute_shape_embedding(const at::Tensor" in text) == (name == "embedding")
    assert "is built with this node" in page.captions["lazy_ir"]


def test_an_unsupported_signature_is_said_plainly():
    with pytest.raises(Unavailable, match="torchgen can't write a node for this signature"):
        kernelext.op("aten.index.Tensor").stages["lazy_ir"]


@pytest.mark.parametrize(
    "name", ["aten.mm", "aten::mm", "aten.mm.default", "torch.ops.aten.mm", "torch.mm", "mm"]
)
def test_an_operator_goes_by_several_names(torch_nb, name):
    assert torch_nb(f"%op {name}").name == "aten.mm.default"


def test_overloads(torch_nb):
    assert torch_nb("%op aten.add").name == "aten.add.Tensor"
    assert kernelext.op(torch.ops.aten.add.Scalar).name == "aten.add.Scalar"
    assert "aten.add.int" not in kernelext.op(torch.ops.aten.add).overloads  # TorchScript's
    assert torch_nb("%op torch.linalg.det").name == "aten.linalg_det.default"
    with pytest.raises(UsageError, match="Did you mean 'aten.add.Tensor'"):
        torch_nb("%op aten.add.Tenser")


def test_the_users_call_is_the_sample(torch_nb):
    page = torch_nb("%op torch.softmax(w.half().T[:3], 0)")
    assert page.name == "aten.softmax.int" and page.own_call
    assert page.sample.startswith("x = torch.empty_strided((3, 4), (1, 4), dtype=torch.float16)\n")
    assert '"f16[3, 4]"' in page.stages["aten"].text
    assert [finding.kind for finding in torch_nb("%op torch.exp(x + 1)").findings] == ["several"]
    assert torch_nb("%op aten.mm(w, w)").name == "aten.mm.default" and "aten" not in torch_nb.names
    assert torch_nb("%op F.linear(x, w)").name == "aten.linear.default"
    assert torch_nb("%op x * 2").name == "aten.mul.Tensor"


def test_the_users_call_changes_nothing_and_keeps_no_tensor(torch_nb):
    torch_nb("big = torch.ones(4)")
    state = torch.get_rng_state()
    torch_nb("page = %op x.add_(torch.rand(4) + big)")
    alive = weakref.ref(torch_nb.names.pop("big"))
    gc.collect()
    assert alive() is None and torch.equal(torch.get_rng_state(), state)
    assert torch_nb["x"].tolist() == [1, 2, 3, 4]
    assert torch_nb["page"].name == "aten.add_.Tensor"
    with pytest.raises(RuntimeError, match="must be a matrix"):
        torch_nb("%op torch.mm(x, w)")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_call_that_dynamo_leaves_alone_says_so(torch_nb):
    torch_nb("s = w.to_sparse()")
    page = torch_nb("%op torch.mm(s, w)")
    assert page.name == "aten.mm.default"
    with pytest.raises(Unavailable, match="Dynamo leaves this call uncompiled"):
        page.stages["cpp"]


def test_a_compiled_function_is_left_to_compile(torch_nb):
    torch_nb(
        "graphs = []\nf = torch.compile(lambda a: a.tanh(), backend=lambda g, _: graphs.append(g) or g)"
    )
    assert torch_nb("%op f(x)").name == "aten.tanh.default"
    torch_nb("f(x)")
    assert len(torch_nb["graphs"]) == 1


def test_a_custom_operator(torch_nb):
    torch_nb(CUSTOM)
    pages = [torch_nb(f"%op {name}") for name in ("atlas.scale", "atlas::scale", "scale")]
    assert {page.schema for page in pages} == {"atlas::scale(Tensor x, float by=2.) -> Tensor"}
    page = pages[0]
    assert page.doc == "Scales x." and page.inductor.kind == "fallback"
    assert "torch.empty_like(x)" in page.rules["shape function"].source
    assert not page.rules["backward"]
    assert "class Scale : public TsNode" in page.stages["lazy_ir"].text
    assert "compute_shape_scale(const at::Tensor & x, double by);" in page.stages["lazy_ir"].text
    with pytest.raises(Unavailable, match="Give one of your own"):
        page.stages["cpp"]
    assert "torch.ops.atlas.scale.default(" in torch_nb("%op scale(x, 3.0)").stages["cpp"].text
    assert torch_nb["calls"] == []


def test_each_node_of_a_trace_opens_its_operator(torch_nb):
    trace = torch_nb("%%fx\ny = F.linear(x, w) ** 2 / 3\ny += 1\ny.softmax(0)[0]")
    pages = Pages()
    *ops, last = [node.op for node in trace.stages["fx"].nodes]
    opened = [pages.of_node(trace, op, "fx", []).name.split(".")[1] for op in ops]
    assert opened == ["linear", "pow", "div", "add_", "softmax"]
    with pytest.raises(Unavailable, match="getitem isn't an operator"):
        pages.of_node(trace, last, "fx", [])
    with pytest.raises(Unavailable, match="This fuses pow, div"):
        pages.of_node(trace, "pow, div", "kernels", [])
    assert "special node" in kernelext.op("aten.expand").captions["lazy_ir"]
    assert pages.of_node(trace, "aten.pow.Scalar", "aten", []).name == "aten.pow.Scalar"
    for kind, node in {
        "aten::mul": "MulTensor",
        "prim::Constant": "Scalar",
        "lazy_tensors::device_data": "DeviceData",
    }.items():
        page = pages.of_node(trace, kind, "lazy", [])
        assert page.opens_on == "lazy_ir"
        assert f"{node} : public" in pages.answer([page.name, "stages", "lazy_ir"]).listing.text


def test_an_attribute_of_a_tensor_is_a_call(torch_nb):
    assert torch_nb("%op w.T").own_call


def test_a_gradient_formula_is_the_one_that_autograd_uses():
    rule = kernelext.op("aten.gelu").rules["backward"]
    place, *lines = rule.source.split("\n")
    file, number = place.removeprefix("# ").split(":")
    shipped = (Path(torch.__file__).parents[1] / file).read_text("utf-8").split("\n")
    assert shipped[int(number) - 1 :][:4] == [*lines, ""]
    x, grad = torch.linspace(-2, 2, 5, requires_grad=True), torch.arange(5.0)
    names = {"gelu_backward": torch.ops.aten.gelu_backward, "grad": grad, "self": x}
    formula = lines[1].removeprefix("  self: ").replace("approximate", "approximate='none'")
    [expected] = torch.autograd.grad(torch.nn.functional.gelu(x), x, grad)
    torch.testing.assert_close(eval(formula, names), expected)


@pytest.mark.parametrize(
    ("name", "present", "formula", "words"),
    [
        ("pow_.Scalar", True, "pow_backward(", "shares the formula of aten.pow.Tensor_Scalar"),
        ("permute_copy", True, "permute_backwards(", "shares the formula of aten.permute."),
        ("softmax.int", True, "", "differentiates the operators that it calls"),
        ("linear", True, "linear_backward(", "only for a device or layout with its own kernel"),
        ("gelu.out", False, "", "writes to an `out` argument"),
        ("argmax", False, "", "has no formula for aten.argmax"),
    ],
)
def test_an_operator_with_no_formula_of_its_own(name, present, formula, words):
    rule = kernelext.op(f"aten.{name}").rules["backward"]
    assert (rule.present, bool(rule.source)) == (present, bool(formula))
    assert formula in rule.source and words in rule.note
