"""Attention gets the kernel that PyTorch's sdp_utils.cpp would choose on the card."""

import pytest
from reading import found, names, printed

from kernelext.cell import framework

pytestmark = pytest.mark.torch_release

SETUP = """
def t(size=64, dtype=bf16, heads=8, length=64, grad=False):
    return torch.empty(2, heads, length, size, dtype=dtype, device="cuda", requires_grad=grad)
attend, f32 = F.scaled_dot_product_attention, torch.float32
def mask(*shape, **options): return torch.ones(*shape, device="cuda", **options)
"""


def since(release, new, old):
    return new if framework.is_between("torch", release, "999") else old


def chosen(trace):
    fused = [name.split("_")[4] for name in names(trace) if name.startswith("_scaled_dot_product")]
    return fused[0] if fused else "math" if "bmm" in names(trace) else None


@pytest.mark.parametrize(
    ("target", "arguments", "kernel"),
    [
        ("h100", "t(), t(), t()", "cudnn"),
        ("b200", "t(), t(), t(), mask(64, 64, dtype=bool)", "cudnn"),
        ("a100", "t(), t(), t()", "flash"),
        ("a100", "t(), t(), t(), mask(64, 64, dtype=bool)", "efficient"),
        ("a100", "t(), t(length=80), t(length=80), is_causal=True", "efficient"),
        ("t4", "*[t(dtype=torch.half)] * 3", "efficient"),
        ("t4", "t(), t(), t()", "math"),
        ("h100", "*[t(36)] * 3", "flash"),
        ("h100", "*[t(dtype=f32)] * 3", "efficient"),
        ("h100", "*[t(dtype=torch.double)] * 3", "math"),
        ("h100", "t()[0], t()[0], t()[0]", "math"),
        ("h100", "t(), t().mT, t()", "math"),
        ("h100", "t(), t(heads=2), t(heads=2), enable_gqa=True", "cudnn"),
        (
            "h100",
            "t(dtype=f32), *[t(dtype=f32, heads=2)] * 2, enable_gqa=True",
            since("2.14", "efficient", "math"),
        ),
        ("mi300x", "t(dtype=f32), *[t(dtype=f32, heads=2)] * 2, enable_gqa=True", "math"),
        ("h100", "t(), t(), t(), dropout_p=0.1", since("2.12", "flash", "cudnn")),
        ("h100", "t(), t(), t(), dropout_p=0.125", "cudnn"),
        ("h100", "*[t(256)] * 3", since("2.14", "cudnn", "flash")),
        ("h100", "*[t(160, grad=True)] * 3", "flash"),
        ("h100", "t(192), t(192), t(128)", "cudnn"),
        ("h100", "t(64), t(64), t(32)", "cudnn"),
        ("h100", "t(), t(length=1), t(length=1)", "flash"),
        ("h100", "t(), t(), t(), mask(64, 64, dtype=bf16, requires_grad=True)", "efficient"),
        ("a100", "t(64), t(64), t(32)", "efficient"),
        ("a100", "t(64), t(64), t(36)", "math"),
        ("a100", "*[t(512)] * 3", "efficient"),
        ("mi300x", "*[t(512)] * 3", "flash"),
        ("mi300x", "*[t(520)] * 3", "math"),
    ],
)
def test_the_choice(gpu_nb, target, arguments, kernel):
    gpu_nb(SETUP)
    trace = gpu_nb(f"%kernels -t {target} --eager attend({arguments})")
    assert (chosen(trace), trace.findings) == (kernel, ())


def test_an_odd_head_size_is_padded_and_gives_the_cpus_values(gpu_nb, capsys):
    gpu_nb("q = torch.randn(1, 2, 8, 36, dtype=torch.half)")
    cell = "print(F.scaled_dot_product_attention(q, q, q).float().abs().sum().item())"
    trace = gpu_nb(f"%kernels -t h100 --eager {cell}")
    traced = float(printed(capsys))
    gpu_nb(cell)
    assert traced == pytest.approx(float(printed(capsys)), rel=1e-3)
    (call,) = (node for node in trace.stages["aten"].nodes if "flash" in node.op)
    assert call.shapes[0] == (1, 2, 8, 40)


def test_deterministic_algorithms_rule_out_cudnn(gpu_nb):
    gpu_nb("h = torch.ones(2, 8, 64, 64, dtype=bf16)")
    cell = "torch.use_deterministic_algorithms(True)\nF.scaled_dot_product_attention(h, h, h)"
    assert chosen(gpu_nb(f"%%kernels -t h100 --eager\n{cell}")) == "flash"


@pytest.mark.parametrize("flags", ["", "--eager"])
@pytest.mark.parametrize("inside", ["pass", "print(end='')"])
def test_an_order_that_the_cell_sets_is_obeyed_and_ends_with_its_block(gpu_nb, flags, inside):
    gpu_nb("h = torch.ones(2, 8, 64, 64, dtype=bf16)")
    gpu_nb(f"def attend(v):\n    {inside}\n    return F.scaled_dot_product_attention(v, h, h)")
    gpu_nb("order = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]")
    cell = "with sdpa_kernel(order, set_priority=True):\n    y = attend(h)\nattend(y)"
    trace = gpu_nb(f"%%kernels -t h100 {flags}\n{cell}")
    assert [name.split("_")[4] for name in names(trace)] == ["efficient", "cudnn"]


@pytest.mark.parametrize("flags", ["", "--eager"])
def test_flash_forced_in_float32_is_unsupported(gpu_nb, flags):
    gpu_nb("q = torch.ones(2, 8, 64, 64)")
    trace = gpu_nb(f"""
        %%kernels -t h100 {flags}
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            y = F.scaled_dot_product_attention(q, q, q)
    """)
    message = "h100 has no kernel for this attention. Flash attention doesn't take float32."
    assert found(trace, "unsupported") == [(3, message)]


def test_a_later_target_gets_its_own_choice_and_its_own_refusal(gpu_nb):
    gpu_nb("h = torch.ones(2, 8, 64, 64, dtype=torch.half)")
    trace = gpu_nb("%kernels -t h100 F.scaled_dot_product_attention(h, h, h)")
    others = [trace.on(name) for name in ("h100", "t4", "mi300x")]
    assert [(chosen(each), each.findings) for each in others] == [
        ("cudnn", ()),
        ("efficient", ()),
        ("flash", ()),
    ]
    forced = gpu_nb("""
        %%kernels -t h100 -t t4
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            y = F.scaled_dot_product_attention(h, h, h)
    """)
    assert not forced.findings
    ((line, message),) = found(forced.beside[0], "unsupported")
    assert (line, "needs compute capability 8.0" in message) == (3, True)


@pytest.mark.cuda
@pytest.mark.parametrize(("target", "kernel"), [("t4", "efficient"), ("mi300x", "flash")])
def test_tensors_on_an_attached_card_get_another_targets_choice(gpu_nb, target, kernel):
    gpu_nb("h = torch.ones(2, 8, 64, 64, dtype=torch.half, device='cuda')")
    assert chosen(gpu_nb(f"%kernels -t {target} F.scaled_dot_product_attention(h, h, h)")) == kernel
