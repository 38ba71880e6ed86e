"""Kernels under `%%triton` give what PyTorch gives, with no GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import triton_kernels
from torch.testing import assert_close

from kernelext.features.triton import KernelWarning

pytestmark = [pytest.mark.triton, pytest.mark.torch_release, pytest.mark.filterwarnings("error")]
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def assert_near(got, exact):
    """Allow a few roundings of a typical element, against an answer in float64."""
    step = max(8 * torch.finfo(got.dtype).eps, 1e-5)
    assert_close(got.double(), exact, rtol=step, atol=step * exact.abs().mean().item())


@DTYPES
def test_vector_add(torch_nb, dtype):
    torch_nb(triton_kernels.ADD)
    x, y = randn(2, 1000, dtype=dtype)
    assert torch_nb["add"](x, y).equal(x + y)


@DTYPES
def test_fused_softmax(torch_nb, dtype):
    torch_nb(triton_kernels.SOFTMAX)
    x = randn(19, 100, dtype=dtype)[:, :77]
    assert_near(torch_nb["softmax"](x), x.double().softmax(1))


@DTYPES
def test_autotuned_matmul_with_heuristics_and_nested_helpers(torch_nb, dtype):
    torch_nb(triton_kernels.MATMUL)
    for k in (64, 70):
        a, b = randn(100, k, dtype=dtype), randn(90, k, dtype=dtype).T
        assert_near(torch_nb["matmul"](a, b, leaky=True), F.leaky_relu(a.double() @ b.double()))
    assert torch_nb["matmul_kernel"].best_config.kwargs["BM"] == 64


@DTYPES
def test_layer_norm_and_its_backward_pass_with_locks(torch_nb, dtype):
    torch_nb(triton_kernels.LAYER_NORM)
    ours = [randn(*shape, dtype=dtype).requires_grad_() for shape in [(11, 50), [50], [50]]]
    x, w, b = theirs = [each.detach().double().requires_grad_() for each in ours]
    y, expected = torch_nb["LayerNorm"].apply(*ours), F.layer_norm(x, [50], w, b)
    assert_near(y, expected)
    y.backward(tangent := torch.randn_like(y))
    expected.backward(tangent.double())
    for a, b in zip(ours, theirs, strict=True):
        assert_near(a.grad, b.grad)


@DTYPES
@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(torch_nb, dtype, causal):
    torch_nb(triton_kernels.ATTENTION)
    q, k, v = qkv = randn(3, 1, 2, 100, 32, dtype=dtype)
    expected = F.scaled_dot_product_attention(*qkv.double(), is_causal=causal)
    assert_near(torch_nb["attention"](q, k, v, causal), expected)


def test_block_pointers(torch_nb, kernel):
    kernel(
        "x, out, M, N",
        """
        source = tl.make_block_ptr(x, (M, N), (N, 1), (tl.program_id(0) * 8, 0), (8, 16), (1, 0))
        total = tl.zeros((8,), tl.float32)
        for _ in range(0, N, 16):
            total += tl.sum(tl.load(source, boundary_check=(0, 1), padding_option="zero"), 1)
            source = tl.advance(source, (0, 16))
        sums = tl.make_block_ptr(out, (M,), (1,), (tl.program_id(0) * 8,), (8,), (0,))
        tl.store(sums, total.to(sums.dtype.element_ty), boundary_check=(0,))
        """,
    )
    x, out = randn(13, 40, dtype=torch.float16), torch.zeros(13, dtype=torch.float16)
    is_removed = "have been removed" in torch_nb["tl"].make_block_ptr.__doc__
    removed = pytest.warns(KernelWarning, match="no block pointers any more")
    with removed if is_removed else contextlib.nullcontext():
        torch_nb["k"][(2,)](x, out, 13, 40)
    assert_near(out, x.double().sum(1))


def test_descriptors_from_the_host_and_from_the_kernel(torch_nb, kernel):
    kernel(
        "source, out, totals, M, N",
        """
        row = tl.program_id(0) * 16
        block = source.load([row, 0])
        tl.make_tensor_descriptor(out, [M, N], [N, 1], [16, 32]).store([row, 0], block * 2)
        tl.make_tensor_descriptor(totals, [16, N], [N, 1], [16, 32]).atomic_add([0, 0], block)
        """,
    )
    torch_nb("""
        from triton.tools.tensor_descriptor import TensorDescriptor
        a, out, totals = torch.randn(20, 24).half(), torch.zeros(20, 24).half(), torch.zeros(16, 24).half()
        k[(2,)](TensorDescriptor.from_tensor(a, [16, 32]), out, totals, 20, 24)
        assert_close(out, a * 2)
        assert_close(totals, a[:16] + F.pad(a[16:], (0, 0, 0, 12)))
    """)


@DTYPES
def test_atomics(torch_nb, kernel, dtype):
    kernel(
        "x, bins, sums, top, n",
        """
        at = tl.program_id(0) * 16 + tl.arange(0, 16)
        values = tl.load(x + at, at < n)
        tl.atomic_add(sums + tl.load(bins + at, at < n), values, at < n)
        tl.atomic_max(top, tl.max(tl.where(at < n, values, -100).to(tl.float32)))
        """,
    )
    x, bins = torch.randint(-4, 9, [50]).to(dtype), torch.randint(7, [50])
    sums, top = torch.zeros(7, dtype=dtype), torch.tensor(-100.0)
    torch_nb["k"][(4,)](x, bins, sums, top, 50)
    assert sums.equal(torch.zeros(7, dtype=dtype).index_add(0, bins, x))
    assert top == x.max()


def test_what_else_a_kernel_can_be_given_and_can_say(torch_nb, kernel, capsys):
    kernel(
        "pair, out, absent, flag, F: tl.constexpr, KIND: tl.constexpr, SIZE: tl.constexpr = 4",
        """
        at = tl.arange(0, doubled(SIZE) // 2)
        total = tl.load(pair.first + at) + tl.load(pair.second + at) * SCALE.value
        if absent is not None:
            total += tl.load(absent)
        if flag and KIND == ROOT:
            total = F(total)
        print("total", total)
        tl.store(out + at, libdevice.tanh(total * SCALE).to(tl.float64))
        """,
        """
        import collections, enum
        from triton.language.extra import libdevice
        Pair, SCALE = collections.namedtuple("Pair", "first second"), tl.constexpr(0.5)
        Kind = enum.IntEnum("Kind", "PLAIN ROOT", module=__name__)
        ROOT = tl.constexpr(Kind.ROOT)

        @triton.constexpr_function
        def doubled(n):
            return 2 * n

        @triton.jit
        def root(v):
            return tl.sqrt(v)
        """,
    )
    torch_nb("""
        out = torch.zeros(4, dtype=torch.float64)
        k[(1,)](Pair(x, 6 * x), out, None, True, root, Kind.ROOT)
        assert_close(out.float(), x.sqrt().tanh())
    """)
    assert "total: [2." in capsys.readouterr().out.replace(":  ", ": ")


def test_a_candidate_that_asserts_against_itself_is_passed_over(torch_nb):
    torch_nb("""
        %%triton
        clear = lambda given: given["out"].zero_()
        @triton.autotune([triton.Config({"N": n}, pre_hook=clear) for n in (2, 4)], [])
        @triton.jit
        def k(out, N: tl.constexpr):
            tl.static_assert(N >= 4)
            tl.atomic_add(out + tl.arange(0, N), N)
    """)
    torch_nb["k"][(3,)](out := torch.ones(4))
    assert out.tolist() == [12] * 4


def test_the_cell_lists_its_functions_and_can_launch_them(torch_nb, capsys):
    shader = torch_nb(triton_kernels.MATMUL + "y = matmul(w, w)")
    assert list(shader.functions) == ["positive", "leaky", "matmul_kernel"]
    assert shader.emulated and shader.matmul_kernel is torch_nb["matmul_kernel"]
    assert "3 autotuning candidates · lines 12-48" in capsys.readouterr().out
    assert torch_nb["y"].equal(torch.eye(4) * 4)


@pytest.mark.cuda
def test_with_a_gpu_it_is_plain_triton(torch_nb):
    assert not torch_nb(triton_kernels.MATMUL).emulated
    a, b = randn(2, 96, 96, dtype=torch.float16).cuda()
    assert_near(torch_nb["matmul"](a, b), a.double() @ b.double())
    assert torch_nb["matmul_kernel"].cache  # only a real autotuner fills it
