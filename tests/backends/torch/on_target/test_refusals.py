"""What the real device would raise for is `unsupported`, and is never a match."""

import pytest
from reading import found, names

from kernelext.cell import framework

pytestmark = pytest.mark.torch_release

both_ways = pytest.mark.parametrize("flags", ["", "--eager"])
FLOAT8 = "a, one = z.to(torch.float8_e4m3fn), torch.tensor(1.0)"
PRODUCT = "torch._scaled_mm(a, a.t(), one, one, out_dtype=bf16)"
TRITON = """
import triton, triton.language as tl

@triton.jit
def matmul(a, b, c, K, B: tl.constexpr):
    i, total = tl.arange(0, B), tl.zeros((B, B), tl.float32)
    for k in range(0, K, B):
        left = tl.load(a + i[:, None] * K + k + i[None, :])
        total += tl.dot(left, tl.load(b + (k + i[:, None]) * B + i[None, :]))
    tl.store(c + i[:, None] * B + i[None, :], total)

def product(a, b, size):
    assert a.is_cuda
    c = torch.empty(size, size, device=a.device)
    matmul[(1,)](a, b, c, a.shape[1], B=size, num_stages=3)
    return c

A, B = torch.randn(128, 512), torch.randn(512, 128)
"""


@both_ways
def test_all_the_operators_that_metal_lacks_are_named_in_one_pass(gpu_nb, flags):
    trace = gpu_nb(f"%%kernels -t metal {flags}\na = z.mode()[0]\nb = z.sin()\na, torch.pdist(b)")
    refused = found(trace, "unsupported")
    assert [(line, message.split("`")[1]) for line, message in refused] == [
        (2, "mode"),
        (4, "_pdist_forward"),
    ]
    assert not found(trace.on("h100"), "unsupported")


def test_an_operator_that_metal_runs_on_the_cpu_is_not_refused(gpu_nb, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    assert not gpu_nb("%kernels -t metal --eager z.mode()").findings


@both_ways
def test_an_operator_with_no_rule_for_its_shapes_is_a_library_call(gpu_nb, flags):
    trace = gpu_nb(f"%kernels -t metal {flags} torch.geqrf(z)")
    assert names(trace) == ["geqrf"]
    assert bool(found(trace, "unsupported")) == framework.is_between("torch", "0", "2.13")


@both_ways
def test_an_operator_that_no_gpu_has(gpu_nb, flags):
    ((line, message),) = found(gpu_nb(f"%kernels -t h100 {flags} z.histogram(8)"), "unsupported")
    assert (line, "no GPU kernel for `histogram`" in message) == (1, True)


@both_ways
def test_float64_on_metal_is_refused_where_it_starts(gpu_nb, flags):
    trace = gpu_nb(f"%%kernels -t metal {flags}\ny = z.sin()\ny = y.double()\ny * 2")
    ((line, message),) = found(trace, "unsupported")
    assert (line, message.startswith("Metal has no float64")) == (3, True)


@both_ways
def test_a_float8_product_needs_a_card_that_has_it(gpu_nb, flags):
    gpu_nb(FLOAT8)
    trace = gpu_nb(f"%kernels -t h100 -t a100 -t mi300x {flags} {PRODUCT}")
    h100, a100, mi300x = (found(each, "unsupported") for each in (trace, *trace.beside))
    assert not h100
    assert "needs compute capability 8.9" in a100[0][1]
    assert "fnuz" in mi300x[0][1]


@pytest.mark.triton
def test_a_triton_kernel_that_needs_too_much_shared_memory(gpu_nb):
    gpu_nb(TRITON)
    ((line, message),) = found(gpu_nb("%kernels -t a100 product(A, B, 128)"), "unsupported")
    assert (line, "needs 262,144 bytes of shared memory" in message) == (1, True)
    assert not gpu_nb("%kernels -t a100 product(A, B, 32)").findings
    assert not gpu_nb("%check -t a100 product(A, B, 128)").ok


@pytest.mark.triton
def test_a_triton_kernel_that_is_launched_eagerly_is_listed(gpu_nb):
    gpu_nb(TRITON)
    trace = gpu_nb("%%kernels -t a100 --eager\nc = product(A, B, 32)\nc * 2")
    assert [(k.name, k.lines, k.bytes_read) for k in trace.kernels] == [
        ("matmul", (2,), gpu_nb["A"].nbytes + gpu_nb["B"].nbytes),
        ("aten.mul", (3,), 32 * 32 * 4),
    ]
    assert "matmul" in trace.costs.uncounted
    assert not found(trace, "approximate")


@pytest.mark.parametrize(("target", "cell"), [("metal", "z.mode()[0] * 2"), ("a100", PRODUCT)])
def test_a_check_of_what_is_refused_is_no_match(gpu_nb, target, cell):
    gpu_nb(FLOAT8)
    check = gpu_nb(f"%check -t {target} {cell}")
    assert (check.ok, check.rows[0].status, check.rows[0].line) == (False, "unavailable", 1)


@both_ways
def test_gpu_code_that_forgets_to_move_a_tensor(gpu_nb, flags):
    trace = gpu_nb(f"%%kernels -t h100 {flags}\ny = z.cuda()\ny + torch.ones(256)")
    ((line, message),) = found(trace, "unsupported")
    assert (line, "mixes a tensor on the CPU" in message) == (3, True)
