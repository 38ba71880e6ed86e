"""Estimated times are checked against measurements, numbers worked by hand and plain physics.

The measured times are from NeuSight (MIT licence, © 2025 Georgia Institute of Technology and
Microsoft Corporation) and KernelBench (MIT licence, © 2023 Anne Ouyang, Simon Guo and Azalia
Mirhoseini).
"""

import dataclasses

import pytest

from kernelext.analysis.timing import timed
from kernelext.backends.jax.work import products
from kernelext.backends.jax.xla import hlo, work
from kernelext.model import Kernel
from kernelext.model.estimate import Step
from kernelext.model.work import Attention, Convolution, Exchange, Product, Sweep, Work
from kernelext.targets.cards import CARDS

EMPTY = "e = lambda *shape, **options: torch.empty(shape, device='meta', **options)"
TINY, GIGABYTE = Sweep(64), Sweep(10**9)


def step(part, launcher="eager", **fields):
    return Step(Kernel("k", "library", "", {}, work=Work((part,))), 0, launcher, **fields)


def seconds(steps, card="h100"):
    return sum(timed(steps, CARDS[card]).seconds)


def square(precision, side=8192):
    return Product(1, side, side, side, precision, 6 * side**2)


def parts(trace):
    return [part for kernel in trace.kernels for part in kernel.work.parts]


@pytest.mark.parametrize(
    ("target", "cell", "milliseconds"),
    [
        ("h100", "e(4096, 4096) @ e(4096, 4096)", 2.66),
        ("h100", "e(32768, 32) @ e(32, 32768)", 2.59),
        ("h100", "e(2048, 1048576) @ e(1048576, 1)", 2.77),
        ("h100", "e(4096, 393216).relu()", 4.28),
        ("h100", "e(4096, 393216).softmax(1)", 8.52),
        ("h100", "F.layer_norm(e(16, 2**22), [2**22], e(2**22), e(2**22))", 8.12),
        ("h100", "F.conv2d(e(8, 64, 512, 1024), e(128, 64, 3, 3))", 4.12),
        ("h100", "F.conv_transpose3d(e(8, 48, 64, 64, 64), e(48, 48, 3, 3, 3))", 9.15),
        ("h100", "F.conv2d(e(16, 64, 512, 512), e(64, 1, 3, 3), groups=64)", 2.55),
        ("h100", "F.max_pool2d(e(32, 64, 512, 512), 4, 1, 1)", 10.8),
        ("l4", "F.linear(e(32768, 4096), e(1024, 4096), e(1024))", 26.5),
        ("t4", "F.conv2d(e(51, 360, 9, 9), e(1268, 360, 3, 3), padding=1)", 5.65),
    ],
)
def test_an_estimate_is_near_a_measured_time(torch_nb, target, cell, milliseconds):
    torch_nb(EMPTY)
    estimate = torch_nb(f"%kernels --eager -t {target} {cell}").estimate
    assert estimate.seconds == pytest.approx(milliseconds / 1000, rel=0.25)


def test_the_worked_example_in_the_manual():
    product = Product(1, 4096, 4096, 4096, "float32", 3 * 4 * 4096**2)
    arithmetic = 8 * 2 * 128 * 128 * (4096 + 37.6) / (67e12 * 0.772 / 132)
    memory = product.nbytes / (3352e9 * 0.894)
    assert seconds([step(product, "cuda graph")]) == pytest.approx(
        arithmetic + 0.08 * memory + 2e-6, rel=1e-3
    )


def test_a_type_is_as_fast_as_the_cards_units_for_it():
    assert 600e12 < 2 * 8192**3 / seconds([step(square("bfloat16"))]) < 720e12
    on_t4 = {kind: seconds([step(square(kind))], "t4") for kind in ("float32", "tf32", "bfloat16")}
    assert len(set(on_t4.values())) == 1
    assert seconds([step(square("float16"))], "t4") < on_t4["float32"] / 4


def test_one_more_tile_than_cores_takes_a_second_wave():
    full, over = (Product(count, 128, 128, 4096, "float32", 0) for count in (108, 109))
    assert seconds([step(over)], "a100") == pytest.approx(2 * seconds([step(full)], "a100"), 0.03)


def test_causal_attention_takes_half():
    whole = Attention("flash", 256, 8192, 8192, 128, "bfloat16", 0)
    assert seconds([step(whole._replace(causal=True))]) / seconds([step(whole)]) < 0.53


def test_an_all_reduce_sends_the_array_twice():
    found = timed([step(Exchange("all-reduce", 10**9, 8), "xla")], CARDS["h100"])
    assert found.seconds[0] == pytest.approx(2 * 7 / 8 * 1e9 / (0.75 * 450e9), rel=0.01)
    assert found.bounds == ("communication",)


def test_launches_hide_behind_a_long_kernel_until_the_host_waits():
    small, long = [step(TINY)] * 20, step(GIGABYTE)
    hidden = seconds([long, *small]) - seconds([long])
    waited = seconds([long, dataclasses.replace(small[0], waits=True), *small[1:]]) - seconds(
        [long]
    )
    assert hidden < seconds(small) / 3 < seconds(small) < waited
    assert timed([long, *small], CARDS["h100"]).bounds[:2] == ("memory", "launches")


def test_a_cuda_graph_saves_the_hosts_time_and_a_loop_repeats_a_step():
    assert seconds([step(TINY, "cuda graph")] * 100) < seconds([step(TINY)] * 100) / 3
    looped, unrolled = [step(GIGABYTE, "xla", runs=7)], [step(GIGABYTE, "xla")] * 7
    assert seconds(looped) == pytest.approx(seconds(unrolled))
    assert seconds([step(GIGABYTE, "xla", runs=0)]) == seconds([]) == 0


def test_what_was_not_measured_is_said_and_has_a_wider_range():
    cases = ("float32", "h100"), ("bfloat16", "h100"), ("bfloat16", "m3-max")
    fitted, rated, other = (timed([step(square(kind))], CARDS[card]) for kind, card in cases)
    assert fitted.high / fitted.low < rated.high / rated.low < other.high / other.low
    assert fitted.basis.startswith("The figures for float32 products were fitted")
    assert "bfloat16 products come from the data sheet" in rated.basis
    assert other.basis.startswith("Nothing was measured")


def test_an_operator_without_a_model_is_a_gap(torch_nb):
    trace = torch_nb("%kernels --eager -t h100 torch.fft.rfft(1 - torch.ones(64, device='cuda'))")
    assert [k.work.gap for k in trace.kernels] == [None, None, "aten._fft_r2c"]


@pytest.mark.parametrize("flag", ["--eager", ""])
def test_tf32_follows_the_settings_in_force(torch_nb, request, flag):
    conv = torch_nb["torch"].backends.cudnn.conv
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", "tf32"))
    torch_nb("x, w = torch.randn(2, 16, 8, 8), torch.randn(16, 16, 3, 3)")
    cell = f"%%kernels -t h100 {flag}\n"
    work = "F.conv2d(x, w) @ w.view(-1, 6).T"
    flipped = "torch.backends.cuda.matmul.fp32_precision = 'tf32'\n"
    flipped += "torch.backends.cudnn.conv.fp32_precision = 'ieee'\n"
    for settings, expected in (("", ["tf32", "float32"]), (flipped, ["float32", "tf32"])):
        found = parts(torch_nb(cell + settings + work))
        assert [p.precision for p in found if isinstance(p, Convolution | Product)] == expected


def test_a_training_step_has_no_gaps(torch_nb):
    torch_nb("""
        from torch import nn
        image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Flatten(2))
        rest = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.LSTM(16, 4)
        model = nn.Sequential(image, *rest)
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(2, 3, 10, 10)
    """)
    trace = torch_nb("""
        %%kernels --eager -t h100
        F.cross_entropy(model(x)[0][:, 0], torch.zeros(2, dtype=torch.long).cuda()).backward()
        optimizer.step()
    """)
    assert not [kernel.name for kernel in trace.kernels if kernel.work.gap]
    assert [p.computes for p in parts(trace) if isinstance(p, Convolution)] == ["result", "weights"]


def test_a_generated_softmax_reads_a_long_row_twice(torch_nb):
    torch_nb(f"{EMPTY}\nx = e(4096, 393216)")
    trace = torch_nb("%kernels -t h100 x.softmax(1)")
    assert [part.reread for part in parts(trace)] == [4 * 4096 * 393216]
    assert trace.estimate.seconds == pytest.approx(6.55e-3, rel=0.1)


def test_a_jaxprs_products_are_those_that_reach_an_output(jax_nb):
    jax_nb("a, b = jnp.ones((5, 2, 3)), jnp.ones((5, 3, 7))")
    trace = jax_nb("""
        %%trace
        unused = a @ b
        jnp.matmul(a, b, precision="highest"), a[0] @ b[0]
    """)
    found = [kernel.work.parts[0][:5] for kernel in products(trace.stages["jaxpr"])]
    assert found == [(5, 2, 7, 3, "float32"), (1, 2, 7, 3, "tf32")]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (
            "(f32[8,33,33,64], u8[0]) custom-call(%y, %w), window={size=3x3 stride=2x2}, "
            'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$convBackwardInput"',
            Convolution("data", 8, 64, 128, 1, (33, 33), (16, 16), (3, 3), "tf32", True, True),
        ),
        (
            '(f32[8,256,9], s8[4]) custom-call(%y, %w), custom_call_target="__cublas$gemm", '
            'backend_config={"lhs_contracting_dimensions":["3"],"lhs_batch_dimensions":["0"],'
            '"operand_precision":["HIGHEST","HIGHEST"]}',
            Product(8, 256, 9, 128, "float32", 1),
        ),
        (
            "f32[32,16,16,128] all-gather(%y), replica_groups={{0,1,2,3}}, dimensions={0}",
            Exchange("all-gather", 4 * 32 * 16 * 16 * 128, 4, 4),
        ),
    ],
)
def test_the_work_of_xlas_library_calls(call, expected):
    class NoTags:
        def origins(self, scope):
            return ()

    lines = "%y = f32[8,16,16,128] parameter(0)", "%w = f32[128,3,3,64] parameter(1)"
    module = hlo.parse("\n  ".join(["ENTRY %main () {", *lines, f"ROOT %r = {call}\n}}"]), NoTags())
    main = module.computations["main"]
    assert work.of_instruction(module, main, main.instructions["r"], 1, 0).parts == (expected,)
