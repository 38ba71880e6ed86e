"""What Inductor's Metal back end writes."""

import re

import pytest
from test_targets_torch import generated
from test_torch import linked

pytestmark = pytest.mark.torch_release


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("m.sum(1)", "threadgroup_sum"),
        ("m.prod(1)", "threadgroup_prod"),
        ("m.amin(1)", "threadgroup_min"),
        ("m.amax(1)", "threadgroup_max"),
        ("m.argmin(1)", "threadgroup_argmin"),
        ("m.argmax(1)", "threadgroup_argmax"),
        ("(m > 0).any(1)", "tmp_acc"),
        ("torch.var_mean(m, 1)", "tmp_acc"),
    ],
)
@pytest.mark.parametrize("width", [100, 3000])
def test_metal_reductions(torch_nb, expression, expected, width):
    torch_nb(f"m = torch.ones(40, {width})")
    kernel = torch_nb(f"%%kernels -t metal\n{expression}").kernels[0]
    assert expected in linked(kernel, 2)
    assert ("for(" in kernel.text.replace("for (", "for(")) == (width > 1024)  # multistage
    assert kernel.launch.grid == (40, min(width, 1024))
    assert kernel.launch.group == (1, min(width, 1024))
    assert kernel.launch.shared_bytes > 0


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("torch.special.bessel_j0(x) + torch.special.i0(x)", "c10::metal::bessel_j0"),
        ("torch.rand(4) + torch.randn(4) + torch.randint(9, (4,))", "c10::metal::rand"),
        ("F.pad(x.exp(), (0, 2))", "metal::precise::exp"),
        ("x.scatter_add(0, i, x)", "atomic_add"),
        ("x[i] * 2", "TORCH_REPORT_ERROR"),
        ("torch.var_mean(torch.cat([w] * 3000), 0)", "welford"),
    ],
)
def test_metal_operations(torch_nb, expression, expected):
    torch_nb("i = torch.tensor([0, 1, 1, 3])")
    trace = torch_nb(f"%%kernels -t metal\n{expression}")
    assert expected in "".join(linked(kernel, 2) for kernel in generated(trace))


def test_metal_dtypes(torch_nb):
    names = {
        "bool": "bool",
        "int8": "char",
        "uint8": "uchar",
        "int16": "short",
        "int32": "int",
        "int64": "long",
    }
    names |= {"float16": "half", "bfloat16": "bfloat", "float32": "float"}
    torch_nb(f"every = [x.to(getattr(torch, name)) for name in {list(names)}]")
    text = "".join(k.text for k in torch_nb("%kernels -t metal [a * a for a in every]").kernels)
    assert set(re.findall(r"device (\w+)\*", text)) == set(names.values())


def test_float64_for_metal_names_the_input(torch_nb):
    torch_nb("box = {'wide': x.double()}")
    trace = torch_nb("%kernels -t metal -t cpu box['wide'].sin()")
    reason = "Metal has no float64, and `box['wide']` is float64. Use float32."
    assert [(f.kind, f.message) for f in trace.findings] == [
        ("unsupported", reason),
        ("unavailable", f"No kernels for metal. {reason}"),
    ]
    assert trace.stages["aten"].nodes
    assert trace.beside[0].kernels


def test_metal_branches_keep_their_own_kernels(torch_nb):
    trace = torch_nb(
        "%%kernels -t metal\ntorch.cond(x.sum() > 0,\n  lambda a: a.sin(),\n  lambda a: a.cos(), (x,))"
    )
    assert "sin(" in "".join(linked(kernel, 3) for kernel in trace.kernels)
    assert "cos(" in "".join(linked(kernel, 4) for kernel in trace.kernels)
    assert len(trace.kernels) == 3
