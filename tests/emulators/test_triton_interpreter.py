"""Inductor's Triton kernels, interpreted on the CPU, against eager PyTorch."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from spare import same_helper

import kernelext
from kernelext.emulators.fault import Fault
from kernelext.emulators.triton import blocks, cost
from kernelext.targets.table import TARGETS
from kernelext.worker import helper

pytestmark = pytest.mark.triton
triton = pytest.importorskip("triton")
tl = triton.language
NAN, INF = float("nan"), float("inf")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def whole(*shape):
    """With many ties, and sums that are exact in any order."""
    return (2 * randn(*shape)).round()


def with_nans():
    x = whole(33, 20)
    x[3, 4] = x[5, 7] = x[5, 9] = NAN
    x[8] = -INF
    return x


def kernel_of(fn, *args):
    kernels = kernelext.kernels(fn, *args, target="h100").kernels
    (kernel,) = [kernel for kernel in kernels if kernel.language == "triton"]
    return kernel


def _launch(text, args):
    from kernelext.backends.torch.on_target.target import compiling_for
    from kernelext.emulators.triton.interpreter import Interpreted

    with compiling_for(TARGETS["h100"]):
        Interpreted(text).run(*args, stream=0)
    return args


def launch(text, *args):
    """The arguments, as the kernel left them."""
    return helper.call(f"{__name__}:_launch", text, args)


def fault_of(text, *args):
    """With the line that it blames."""
    with pytest.raises(Fault) as caught:
        launch(text, *args)
    return caught.value, text.splitlines()[caught.value.line - 1]


def assert_matches(fn, *args, target="h100", **flags):
    (row,) = kernelext.check(fn, *args, target=target, **flags).rows
    assert (row.status, row.kernels_run > 0) == ("match", True), row.message


def special(x):
    y, s = x.sigmoid() * 0.9, torch.special
    return (
        *(f(y) for f in (torch.acos, torch.asin, torch.atanh, torch.erfinv, torch.log1p)),
        *(f(x) for f in (torch.erf, torch.erfc, torch.expm1, torch.round, torch.signbit, s.erfcx)),
        *(f(y) for f in (torch.lgamma, torch.rsqrt, torch.i0, s.bessel_j0, s.bessel_y1)),
        *(f(x, y) for f in (torch.atan2, torch.fmod, torch.hypot, torch.nextafter, torch.copysign)),
        y**x,
        x.atan(),
    )


def divisions(n):
    return n // 7, n // -7, n % -3, n.fmod(3), n.div(-5, rounding_mode="trunc"), n >> 2, n * 2**40


CASES = {
    "softmax": (lambda x: x.softmax(-1), randn(64, 1000)),
    "online softmax": (lambda x: x.log_softmax(-1), randn(3, 20000)),
    "welford": (lambda x: torch.var_mean(x + 100, 1), randn(10, 3000)),
    "nans and ties": (lambda x: (x.argmax(1), x.min(1), x.amax(0), x.clamp(-1, 1)), with_nans()),
    "sort": (lambda x: x.sort(dim=1, stable=True, descending=True), with_nans()),
    "scans": (lambda x: (x.cumprod(1), x.cummax(1), x.logcumsumexp(0)), whole(9, 30)),
    "split scans": (lambda x: (x.cumsum(0), x.long().cumsum(0)), whole(100_000)),
    "bucketize": (lambda x, edges: torch.bucketize(x, edges), whole(100), torch.arange(-3.0, 4)),
    "atomics": (
        lambda x, i, v: x.index_add(0, i, v),
        whole(10, 8),
        torch.arange(100) % 7,
        whole(100, 8),
    ),
    "masked indexing": (
        lambda x, i: torch.cat([F.pad(x[i], (2, 3), value=1.0), x.repeat(1, 2)[:, :35]]),
        randn(50, 30),
        torch.tensor([49, -1, 0]),
    ),
    "integers": (divisions, torch.arange(-50, 50)),
    "bools": (lambda b: (b.any(1), b.all(0), b.sum(), b ^ b.flip(0), b + b), whole(9, 5) > 0),
    "tiles": (lambda x, y: x.t() + y, randn(500, 300).double(), randn(300, 500).half()),
    "libdevice": (special, randn(200)),
    "float64": (special, randn(200).double()),
    "0-dim": (lambda x, s: x * s, randn(70), torch.tensor(3.0)),
    "foreach": (lambda x, y: torch._foreach_add([x, y], 1.0), randn(50, 30), randn(5000)),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_eager(name):
    assert_matches(*CASES[name])


@pytest.mark.parametrize("option", ["use_block_ptr", "prefer_nd_tiling"])
def test_other_ways_to_index(option):
    with torch._inductor.config.patch({f"triton.{option}": True}):
        assert_matches(lambda x: (x[:, 1:, ::2].exp(), x.sum(1)), randn(5, 30, 70))


@pytest.mark.parametrize("target", ["t4", "a100", "b200", "mi300x"])
@pytest.mark.torch_release
def test_every_card(target):
    def block(x, w):
        return F.gelu(F.layer_norm(x, w.shape, w), approximate="tanh").softmax(0) * x

    assert_matches(block, randn(40, 96), randn(96), target=target, grad=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_floats_round_to_nearest_even(dtype):
    ulp = torch.finfo(dtype).eps
    x = torch.cat(
        [1 + torch.arange(16) * ulp / 4, randn(100), randn(100) * torch.finfo(dtype).tiny]
    )
    x = torch.cat([x, torch.tensor([NAN, -0.0])])
    text = kernel_of(lambda x: x.to(dtype), x).text
    out = launch(text, x, torch.empty(len(x) * dtype.itemsize, dtype=torch.uint8), len(x))[1].view(
        dtype
    )
    torch.testing.assert_close(out.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_a_float_saturates_as_an_integer():
    x = torch.tensor([1e20, -1e20, NAN, -2.7])
    out = launch(kernel_of(lambda x: x.int(), x).text, x, torch.empty(4, dtype=torch.int32), 4)[1]
    assert out.tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_random_numbers_are_philox():
    text = kernel_of(lambda x: torch.rand_like(x), torch.empty(5000)).text
    out = launch(text, torch.tensor([0]), torch.empty(5000), 0, 5000)[1]
    first = 0x6627E8D5  # Philox 4x32-10's published answer for a key and counter of zero
    assert out[0] == pytest.approx(first / 2**31)
    assert out.histc(5, 0, 1).tolist() == pytest.approx([1000] * 5, rel=0.1)


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        trace = kernelext.kernels(lambda x: x[x[:, 0] > 0].sum(1), randn(6, 50), target="h100")
        kernel = trace.kernels[-1]
    assert kernel.launch is None
    assert cost.seconds(kernel, 10**9) > 100 * cost.seconds(kernel, 300)
    bigger = whole(777, 50)
    assert torch.equal(launch(kernel.text, bigger, torch.empty(777), 777, 50)[1], bigger.sum(1))


@pytest.mark.parametrize(
    ("right", "wrong", "call", "message"),
    [
        ("in_ptr0 + (x0)", "in_ptr0 + (x0 + 1)", "tl.load", "reads in_ptr0[100], out of bounds"),
        ("in_ptr0 + (x0)", "in_ptr0 + (x0 - 2**30)", "tl.load", f"reads in_ptr0[-{2**30}]"),
        ("xindex < xnumel", "xindex <= xnumel", "tl.load", "it has 100 elements"),
        ("out_ptr0 + (x0)", "out_ptr0 + (2 * x0)", "tl.store", "writes out_ptr0[100]"),
        ("store(out_ptr0 + (x0)", "atomic_add(out_ptr0 - 1 + x0", "atomic", "updates out_ptr0[-1]"),
    ],
)
@pytest.mark.torch_release
def test_an_access_out_of_bounds(right, wrong, call, message):
    kernel = kernel_of(lambda x: x.sin(), randn(100))
    fault, line = fault_of(kernel.text.replace(right, wrong), randn(100), torch.empty(100), 100)
    assert (fault.kind, fault.kernel) == ("undefined", kernel.name)
    assert call in line
    assert message in fault.message


def test_a_view_starts_at_its_offset():
    text, x = kernel_of(lambda x: -x, randn(100)).text, randn(104)
    assert torch.equal(launch(text, x[4:], torch.empty(100), 100)[1], -x[4:])


def test_a_failed_assertion():
    x, i = randn(5), torch.tensor([0, 4, 5])
    fault, line = fault_of(kernel_of(lambda x, i: x[i], x, i).text, i, x, torch.empty(3), 3)
    assert fault.kind == "assertion"
    assert "index out of bounds" in fault.message
    assert "tl.device_assert" in line


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("tl.inline_asm_elementwise('mov.b32 $0, $1;', '=r,r', [tmp0], tl.float32, True, 1)", "inline assembly"),
        ("libdevice.byte_perm(x0, x0, x0)", "libdevice.byte_perm"),
        ("while tl.atomic_add(in_ptr0, 0.0) == 0: pass", "wait for later ones"),
        ("tmp0 + missing", "NameError"),
    ],
)  # fmt: skip
def test_what_it_cannot_run(code, message):
    text = kernel_of(lambda x: x.sin(), randn(100)).text.rstrip() + f"\n    {code}\n"
    fault, line = fault_of(text, torch.zeros(100), torch.empty(100), 100)
    assert (fault.kind, line.strip()) == ("unsupported", code)
    assert message in fault.message


def test_atomics_round_each_bfloat16_sum():
    x, zeros = torch.ones(300, dtype=torch.bfloat16), torch.zeros(300, dtype=torch.bfloat16)
    text = kernel_of(lambda x: x.abs(), x).text
    text = text.replace("store(out_ptr0 + (x0)", "atomic_add(out_ptr0 + x0 // 290")
    assert launch(text, x, zeros, 300)[1][:3].tolist() == [256, 10, 0]  # as 256 + 1 is 256


@triton.jit
def matmul(a, b, out, n, scale, SIDE: tl.constexpr):
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, min(n, 1000), SIDE):
        inner = start.to(tl.int64) + tl.arange(0, SIDE)
        left = tl.load(a + rows * n + inner[None, :], rows < n and inner[None, :] < n, other=0)
        right = tl.load(b + inner[:, None] * n + columns, (columns < n) & (inner[:, None] < n), 0)
        total += tl.dot(left, right)
    sums = total.cumsum(1, reverse=True) * scale
    tl.store(out + rows * n + columns, sums, (rows < n) & (columns < n))


@pytest.mark.torch_release
def test_a_hand_written_kernel():
    def launches(a, b):
        out = torch.empty_like(a)
        matmul[2, 2](a, b, out, 24, 0.5, SIDE=16)
        return out

    a, b = whole(24, 24).bfloat16(), whole(24, 24).flip(0).bfloat16()
    out = launch(kernel_of(launches, a, b).text, a, b, torch.empty_like(a), 24, 0.5, 2, 2, 1)[2]
    tiles = (a.float() @ b.float()).split(16, 1)
    assert torch.equal(
        out, torch.cat([t.flip(1).cumsum(1).flip(1) / 2 for t in tiles], 1).bfloat16()
    )


def _patchable():
    from triton.runtime import interpreter

    owners = tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, interpreter
    owners += (torch._inductor.runtime.triton_helpers, tl.extra.libdevice, triton.JITFunction)
    return [dict(vars(owner)) for owner in owners], dict(os.environ), np.geterr()


def _leaves_triton_alone(text, args):
    import torch._inductor.runtime.triton_helpers  # noqa: F401

    before = _patchable()
    _launch(text, args)
    with pytest.raises(Fault, match="out of bounds"):
        _launch(text, (args[0][:1].clone(), *args[1:]))
    return _patchable() == before


@pytest.mark.torch_release
def test_triton_still_compiles_afterwards():
    x = randn(7, 33)
    kernel = kernel_of(lambda x: x.tanh().amax(1), x)
    assert helper.call(f"{__name__}:_leaves_triton_alone", kernel.text, (x, torch.empty(7), 7, 33))
    assert "ld.global" in kernel.stages["ptx"].text


_removals = pytest.MonkeyPatch()  # in the helper process


def _remove_from_triton(name):
    from triton.runtime import interpreter

    import kernelext.emulators.triton.language

    _removals.delattr(interpreter, name)
    if name == "InterpreterBuilder":  # which is needed as our modules load
        for module in ("arithmetic", "builder", "language"):
            _removals.delitem(sys.modules, f"kernelext.emulators.triton.{module}")
            _removals.delattr(kernelext.emulators.triton, module)


@pytest.mark.torch_release
@pytest.mark.parametrize("name", ["_patch_lang", "interpreter_semantic", "InterpreterBuilder"])
def test_a_private_name_that_has_gone_makes_a_check_unavailable(name):
    def checked():
        return kernelext.check(lambda x: x.sin() + len(name), randn(8), target="h100")

    with same_helper():
        helper.call(f"{__name__}:_remove_from_triton", name)
        try:
            (row,) = checked().rows
        finally:
            helper.call(f"{__name__}:_removals.undo")
    assert checked().ok
    assert row.status == "unavailable"
    for words in (name, f"triton {triton.__version__}", "tested with torch 2.", "and triton 3."):
        assert words in row.message


def test_blocks_grow_as_far_as_the_text_allows():
    def grown(length):
        text = kernel_of(lambda x: x.sin(), torch.empty(length, device="meta")).text
        return blocks.enlarged(text, {"XBLOCK": 128}, {"xnumel": length})["XBLOCK"]

    assert grown(10**7 + 1) == blocks.ELEMENTS
    assert grown(4096 * 375) == 4096  # it has no mask
    assert grown(1000) == 512  # two programs, so that a race between them shows


def test_the_estimate_follows_the_work():
    def estimate(fn, *shape):
        return cost.seconds(kernel_of(fn, torch.empty(shape, device="meta")))

    small, big = (estimate(lambda x: x.softmax(1), rows, 1000) for rows in (2**12, 2**18))
    assert big / small == pytest.approx(64, rel=0.2)
    assert estimate(lambda x: x.sort(1), 2**16, 64) > 5 * estimate(lambda x: -x, 2**16, 64)


def test_the_estimate_needs_no_framework():
    code = (
        "import sys, kernelext.emulators.triton.cost; print({'torch', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
