"""Each fault that a GPU would hide is named at its line, and a launch that fails changes nothing."""

import sys

import pytest
import torch
import triton_kernels
from IPython.core.error import UsageError

from kernelext import Unavailable
from kernelext.features.triton import KernelWarning

pytestmark = [pytest.mark.triton, pytest.mark.torch_release, pytest.mark.filterwarnings("error")]
START = "p = tl.program_id(0)\nat = p * 8 + tl.arange(0, 8)\n"  # lines 4 and 5


def launched(nb, kernel, body, programs=2, x=None, flags=""):
    kernel("x, out, flags, n", START + "\n".join(body), flags=flags)
    out = torch.full([16], 7.0)
    nb["k"][(programs,)](torch.arange(13.0) if x is None else x, out, torch.zeros(2).int(), 13)
    return out


def error_of(nb, kernel, body, programs=2, x=None, flags=""):
    kernel("x, out, flags, n", START + "\n".join(body), flags=flags)
    tensors = torch.arange(13.0) if x is None else x, torch.full([16], 7.0), torch.zeros(2).int()
    before = [each.clone() for each in tensors]
    with pytest.raises(UsageError) as raised:
        nb["k"][(programs,)](*tensors, 13)
    assert all(map(torch.equal, tensors, before))
    return str(raised.value)


LOAD = "v = tl.load(x + at, at < n)"
UNDEFINED = "Program 1 masks off x[13] with no `other`, so its value is undefined."
FAULTS = {
    "read past the end": (
        ["tl.store(out + at, tl.load(x + at))"],
        "6, in k: Program 1 reads x[13], out of bounds: it has 13 elements.",
    ),
    "write before the start": (["tl.store(out + at - 1, 0)"], "6, in k: Program 0 writes out[-1],"),
    "atomic past the end": (
        ["tl.atomic_add(flags + p * 2, 1)"],
        "6, in k: Program 1 atomically updates flags[2], out of bounds",
    ),
    "a gather before the start": (
        ["tl.store(out + at, tl.gather(at, at - 1, 0))"],
        "6, in k: Program 0 gathers index -1, out of bounds",
    ),
    "undefined in a sum": (
        [LOAD, "tl.store(out + p, tl.sum(v))"],
        f"6, in k: {UNDEFINED} Line 7 stores a result that depends on it in out[1].",
    ),
    "undefined times zero": (
        [LOAD, "tl.store(out + at, v * (at < n))"],
        "depends on it in out[13]",
    ),
    "undefined in an argmax": ([LOAD, "tl.store(out + p, tl.argmax(v, 0))"], "on it in out[1]"),
    "undefined in a scan from the end": (
        [LOAD, "tl.store(out + at, tl.cumsum(v, 0, reverse=True), at < n)"],
        "on it in out[8]",
    ),
    "undefined in a product": (
        [
            "r = tl.arange(0, 16)",
            "a = tl.load(x + r, r < n)[None, :] + tl.zeros((16, 16), tl.float32)",
            "tl.store(out + r, tl.sum(tl.where(r[:, None] == 0, tl.dot(a, a.T * 0), 0), 0))",
        ],
        "7, in k: Program 0 masks off x[13] with no `other`",
    ),
    "undefined in a library function": (
        [LOAD, "tl.store(out + at, tl.extra.libdevice.tanh(v))"],
        "on it in out[13]",
    ),
    "undefined as an address": (
        [LOAD, "tl.store(out + at, tl.load(x + v.to(tl.int32)), at < n)"],
        f"{UNDEFINED} Line 7 makes an address from it.",
    ),
    "undefined as a condition": ([LOAD, "if tl.max(v) > 3:", "  return"], "Line 7 branches on it."),
    "two writers": (
        ["tl.store(out + at - p, p)"],
        "6, in k: Program 1 writes out[7], which program 0 also writes.",
    ),
    "two lanes": (
        ["tl.store(out + at // 2, at)"],
        "writes different values to out[0] in one store",
    ),
    "read after another's write": (
        ["tl.store(out + p, 1)", "tl.store(out + 8 + p, tl.load(out))"],
        "7, in k: Program 1 reads out[0], which program 0 writes on line 6.",
    ),
    "write after another's read": (
        ["v = tl.load(out + 1)", "tl.store(out + p, v + 1)"],
        "7, in k: Program 1 writes out[1], which program 0 reads on line 6.",
    ),
    "an atomic after another's plain write": (
        ["if p == 0:", "  tl.store(out, 0)", "tl.atomic_add(out, 1)"],
        "8, in k: Program 1 atomically updates out[0], which program 0 writes on line 7.",
    ),
    "a read of what atomics are adding to": (
        ["tl.atomic_add(out, 1)", "if p == 1:", "  tl.store(out + 1, tl.load(out))"],
        "8, in k: Program 1 reads out[0], which program 0 atomically updates on line 6.",
    ),
    "a relaxed counter orders nothing": (
        [
            "tl.store(out + p, 1)",
            "if tl.atomic_add(flags, 1, sem='relaxed') == 1:",
            "  tl.store(out + 2, tl.load(out))",
        ],
        "8, in k: Program 1 reads out[0]",
    ),
    "a write after the lock is released": (
        [
            "while tl.atomic_cas(flags, 0, 1) == 1:",
            "  pass",
            "tl.atomic_xchg(flags, 0)",
            "tl.store(out, p)",
        ],
        "9, in k: Program 1 writes out[0], which program 0 also writes.",
    ),
    "a narrower pointer": (
        [
            "if p == 0:",
            "  tl.store(out, 1)",
            "else:",
            "  tl.store(out.to(tl.pointer_type(tl.int8)) + 3, 1)",
        ],
        "9, in k: Program 1 writes out[3], which program 0 also writes on line 7.",
    ),
    "an assertion": (
        ["assert p < 1, 'too far'"],
        "6, in k: Program 1 fails this assertion: too far.",
    ),
    "a lock that is never released": (
        ["while tl.atomic_cas(flags, 0, 1) == 1:", "  pass"],
        "6, in k: Program 1 waits here for what no earlier program did.",
    ),
    "a loop that forgets to count": (
        ["i = 0", "while i < n:", "  tl.store(out + p, i)"],
        "7, in k: Program 0 never leaves this loop",
    ),
    "a size that is no power of two": (
        ["tl.store(out + tl.arange(0, 13), 0)"],
        "6, in k: Triton can't compile this. arange's range must be a power of 2",
    ),
    "a type that changes in a loop": (
        ["total = 0", "for i in range(n):", "  total += tl.load(x + i)"],
        "7, in k: Triton can't compile this. Loop-carried variable total",
    ),
    "an unknown name": (
        ["tl.store(out, nothing)"],
        "6, in k: Triton can't compile this. nothing is",
    ),
    "a tensor of the notebook's": (["tl.store(out, w)"], "6, in k: Triton can't compile this."),
}
SOUND = {
    "undefined and replaced": (
        [LOAD, "tl.store(out + p, tl.sum(tl.where(at < n, v, 0)))"],
        [28, 50],
    ),
    "undefined in a mask that is off there": (
        [LOAD, "tl.store(out + at - 11, v, (at < n) & (v > 10))"],
        [11, 12],
    ),
    "undefined after the end of a scan": (
        [LOAD, "tl.store(out + at - 11, tl.cumsum(v, 0), at > 10 and at < n)"],
        [38, 50],
    ),
    "undefined and flipped": (
        [LOAD, "tl.store(out + at - 11, tl.flip(v, 0), (at > 10) & (at < n))"],
        [12, 11],
    ),
    "the last program adds up": (
        [
            "tl.store(out + p, p + 1)",
            "if tl.atomic_add(flags, 1) == 1:",
            "  tl.store(out, tl.sum(tl.load(out + tl.arange(0, 2))))",
        ],
        [3, 2],
    ),
    "neighbouring bytes": (
        ["tl.store(out.to(tl.pointer_type(tl.int16)) + p, 0)"],
        [0, 7],
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(torch_nb, kernel, name):
    body, expected = FAULTS[name]
    assert expected in error_of(torch_nb, kernel, body)


@pytest.mark.parametrize("name", SOUND)
def test_what_only_looks_like_a_fault_runs(torch_nb, kernel, name):
    body, expected = SOUND[name]
    assert launched(torch_nb, kernel, body)[:2].tolist() == expected


def test_a_write_under_another_name(torch_nb, kernel):
    imports = (
        "from triton.language import atomic_add as add\nfrom triton.language.extra import libdevice"
    )
    kernel("x", "add(x, libdevice.float2int_rn(tl.load(x + 1) + 0.5).to(tl.float32))", imports)
    torch_nb("k[(1,)](x)")
    assert torch_nb["x"][0] == 3  # 2.5 goes to the even neighbour


def test_a_view_ends_where_its_own_elements_do(torch_nb, kernel):
    body = ["tl.store(out + at, tl.load(x + at))"]
    assert "x[13], out of bounds" in error_of(torch_nb, kernel, body, x=torch.ones(99)[5:18])
    message = error_of(torch_nb, kernel, body, x=torch.ones(4, 8)[:, :6])
    assert "x[6], out of bounds: the tensor isn't contiguous" in message


def test_two_arguments_that_share_memory_can_race(torch_nb, kernel):
    kernel("x, out", "p = tl.program_id(0)\ntl.store(out + p, tl.load(x + p) * 2)")
    with pytest.raises(UsageError, match=r"Program 1 reads x\[1\], which program 0 writes"):
        torch_nb("k[(3,)](x, x[1:])")
    torch_nb("k[(4,)](x, x)")
    assert torch_nb["x"].tolist() == [2, 4, 6, 8]


def test_writing_the_same_value_twice_is_a_warning(torch_nb, kernel):
    with pytest.warns(KernelWarning, match=r"Program 1 writes out\[0\].* changes nothing") as seen:
        assert launched(torch_nb, kernel, ["tl.store(out, n)"], programs=5)[0] == 13
    assert [each.lineno for each in seen] == [6]


def test_a_fault_in_a_helper_is_at_the_helpers_line(torch_nb):
    torch_nb(triton_kernels.ATTENTION.replace("mask=inside, other=0.0", "mask=inside"))
    with pytest.raises(UsageError) as raised:
        torch_nb("attention(*torch.randn(3, 1, 2, 40, 16), False)")
    assert str(raised.value) == (
        "Line 22, in attend: Program (0, 0) masks off V[640] with no `other`, so its value is "
        "undefined. Line 46 of `attention_kernel` stores a result that depends on it in Out[0]. "
        "Give the load an `other`, or mask that element out with `tl.where`. "
        "The autotuning candidate was BM=64, BN=32.\n"
        "  22 | v = tl.load(V + at, mask=inside)"
    )


def test_the_layer_norm_races_without_its_lock(torch_nb):
    torch_nb(triton_kernels.LAYER_NORM.replace("while tl.atomic_cas(lock, 0, 1) == 1", "if N"))
    with pytest.raises(
        UsageError, match=r"Line 37, .* Program 4 reads Locks\[4\], which program 0"
    ):
        torch_nb("LayerNorm.apply(torch.ones(6, 4, requires_grad=True), x, x).sum().backward()")


@pytest.mark.parametrize(
    ("body", "programs", "expected"),
    [
        (["i = 1", "while i != 0:", "  i += 2"], 1, "Line 7, in k: This loop hasn't ended after"),
        (
            ["for i in range(2**30):", "  p += 1"],
            1,
            "Line 6, in k: Interpreting 1,073,741,824 turns",
        ),
        (["pass"], 10**9, "Interpreting 1,000,000,000 programs of `k` would take about"),
    ],
)
def test_a_launch_that_would_never_end_is_stopped(torch_nb, kernel, body, programs, expected):
    assert expected in error_of(torch_nb, kernel, body, programs, flags="--limit 0.1")


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("k[(1,)](x)", "`k` takes (x, N), and this launch is wrong: missing a required argument"),
        ("k[(1,)](x, 4, 4)", "too many positional arguments"),
        ("k[(1,)](x, 4, warps=4)", "Keyword argument warps was specified but unrecognised"),
        ("k[(1,)](x, 4, num_warps=3)", "num_warps must be a power of 2"),
        ("k[(1,)](x.numpy(), 4)", "`x` of `k` must be a torch tensor or a number, not ndarray."),
        ("k[(1,)](x, x)", "`N` of `k` must be a constant, not a tensor."),
        ("k[(1,)](x.to_sparse(), 4)", "`x` of `k` must be a dense tensor."),
        ("k[(1,)](x.to('meta'), 4)", "a meta tensor has none"),
        ("k[(1,)](x.cfloat(), 4)", "Triton refuses this launch of `k`: complex64"),
        ("k[1](x, 4)", "A grid is a tuple of one to three counts, as in `k[(4,)](...)`, not 1."),
        ("k[(4 / 2,)](x, 4)", "not (2.0,)."),
        ("k[1, 70_000](x, 4)", "at most 65,535 programs along axis 1"),
    ],
)
def test_a_wrong_launch_is_refused_at_its_line(torch_nb, kernel, launch, expected):
    kernel("x, N: tl.constexpr", "tl.store(x + tl.arange(0, N), 0)")
    with pytest.raises(UsageError) as raised:
        torch_nb(f"pass\n{launch}")
    assert str(raised.value).startswith("Line 2: ") and str(raised.value).endswith(launch)
    assert expected in str(raised.value)
    assert torch_nb["x"].tolist() == [1, 2, 3, 4]


def test_a_plain_function_in_a_kernel_is_refused(torch_nb, kernel):
    kernel("x", "tl.store(x, plain(1))", "def plain(v):\n    return v")
    with pytest.raises(UsageError, match="Line 4, in k: .*`plain`.*@triton.jit"):
        torch_nb("k[(1,)](x)")


def test_a_cell_that_fails_binds_nothing(torch_nb, kernel):
    first = kernel("x", "pass").k
    with pytest.raises(ZeroDivisionError):
        kernel("x, y", "pass", "new = w = 1\n1 / 0")
    assert torch_nb["k"] is first and "new" not in torch_nb.names and torch_nb["w"].ndim == 2
    with pytest.raises(UsageError, match="Line 3: This kernel would replace your Tensor `w`"):
        torch_nb("%%triton\n@triton.jit\ndef w(x):\n    pass")
    assert torch_nb["w"].ndim == 2
    with pytest.raises(UsageError, match="Line 2: This import would replace your Tensor `w`"):
        torch_nb("%%triton\nimport triton.language as w\n@triton.jit\ndef j(x):\n    pass")
    assert torch_nb["w"].ndim == 2
    with pytest.raises(UsageError, match="There is no kernel here"):
        torch_nb("%%triton\ndef f(x):\n    pass")


def test_without_triton_it_says_how_to_get_it(torch_nb, kernel, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Unavailable, match="needs Triton, which isn't installed"):
        kernel("x", "pass")


def test_the_interpreter_is_never_timed(torch_nb):
    torch_nb(triton_kernels.ADD)
    with pytest.raises(UsageError, match="can be timed only on a GPU"):
        torch_nb("%bench -d cpu add(x, x)")
