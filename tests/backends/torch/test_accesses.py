"""The loads, stores and products of compiled Triton kernels."""

import pkgutil
import re

import pytest

from kernelext import Unavailable
from kernelext.backends.torch.triton import ttgir, tuning

pytestmark = pytest.mark.triton

# Each access ends with its buffer, its verdict, and the share of touched memory that it uses.
# A warp of NVIDIA's has 32 threads, a sector has 32 bytes, and `x` holds 4-byte floats.
PATTERNS = """
import triton, triton.language as tl

@triton.jit
def fetch(at):
    return tl.load(at)

@triton.jit
def patterns(x, half, ids, out, total, stride, n):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    v = tl.load(x + i)  # x True 1
    v += tl.load(x + i + 2049)  # x True 1
    v += tl.load(x + 8191 - i)  # x True 1
    v += tl.load(x + i * 2)  # x False 4/8
    v += tl.load(x + i * stride)  # x False 4/12
    v += tl.load(x + i % 256 * 64 + i // 256)  # x False 4/32
    v += tl.load(x + i // 128 * 1000)  # x True 1
    v += tl.load(x + i + 4096, i % 4 == 0, 0.0)  # x False 4/16
    v += tl.load(x + 7)  # x True 1
    v += tl.load(x + tl.load(ids + i))  # ids True 1, x None None
    v += tl.load(x + tl.load(ids + i // 128) * 128 + i % 128)  # ids True 1, x True 1
    v += tl.load(x + i * tl.load(ids))  # ids True 1, x None None
    v += tl.load(half + i * 4)  # half False 2/8
    walking = x + i
    for _ in range(n):
        v += tl.load(walking)  # x True 1
        walking += 16
    v += tl.load(walking + 16)  # x True 1
    if tl.program_id(0) == 1:
        tl.store(out + 8192 + i * 8, v)  # out False 4/32
    tl.atomic_add(total + i, v)  # total True 1
    tl.store(out + i, v + fetch(x + i + 512) + fetch(half + i * 16))  # out True 1

big, ids = torch.ones(2**16), torch.zeros(4096, dtype=torch.int32)
half = big.half()
"""
LAUNCH = """
out, total = torch.empty(2**16), torch.zeros(4096)
patterns[(8,)](big, half, ids, out, total, 3, 10)
out, total"""


def at_line(kernel, text):
    lines = kernel.text.split("\n")
    return [access for access in kernel.accesses if text in lines[access.line - 1]]


@pytest.mark.torch_release
@pytest.mark.parametrize("target", ["h100", "mi300x"])
def test_each_pattern_has_the_verdict_worked_by_hand(torch_nb, target):
    torch_nb(PATTERNS)
    trace = torch_nb(f"%%kernels -t {target}{LAUNCH}")
    (kernel,) = [each for each in trace.kernels if each.name.startswith("patterns")]
    checked = 0
    for number, line in enumerate(PATTERNS.strip().split("\n"), 1):
        if answers := line.partition("  # ")[2]:
            expected = [
                (name, eval(a), eval(b)) for name, a, b in map(str.split, answers.split(", "))
            ]
            found = [a for a in kernel.accesses if a.source_line == number]
            got = [(a.buffer, a.coalesced, a.efficiency) for a in found]
            assert got == [(*e[:2], e[2] and pytest.approx(e[2], abs=0.01)) for e in expected], line
            checked += len(found)
    # A helper's load is judged for each of its callers. A thread's 4 floats are one instruction.
    halved = 2 if target == "mi300x" else 1  # its 256 threads have two elements each
    helped = [(a.buffer, a.width, a.coalesced) for a in at_line(kernel, "tl.load(at)")]
    assert helped == [("x", 16 // halved, True), ("half", 2, False)]
    assert len(kernel.accesses) == checked + 2
    widths = {"x + i)": 16, "x + i * stride": 4, "half + i * 4": 2, "x + 7": 4, "out + i,": 16}
    assert {text: at_line(kernel, text)[0].width for text in widths} == {
        text: width // halved if width == 16 else width for text, width in widths.items()
    }
    assert at_line(kernel, "atomic_add")[0].kind == "atomic"
    assert "12 bytes apart" in at_line(kernel, "i * stride")[0].reason
    assert (kernel.tensor_cores, kernel.config.products) == (False, ())


def test_a_stride_that_differs_between_launches_is_not_judged(torch_nb):
    torch_nb("""
        import triton, triton.language as tl
        @triton.jit
        def pick(x, out, stride):
            i = tl.arange(0, 128)
            tl.store(out + i, tl.load(x + i * stride))
        big = torch.ones(4096)
    """)
    cell = "a, b = torch.empty(128), torch.empty(128)\npick[(1,)](big, a, 3)\n{}a, b"
    once = torch_nb("%%kernels -t a100\n" + cell.format(""))
    twice = torch_nb("%%kernels -t a100\n" + cell.format("pick[(1,)](big, b, 5)\n"))
    assert not once.findings  # nothing is compiled until it is asked for
    verdicts = [{a.buffer: a.coalesced for a in t.kernels[0].accesses} for t in (once, twice)]
    assert verdicts == [{"x": False, "out": True}, {"x": None, "out": True}]
    (finding,) = once.findings
    assert (finding.kind, finding.line) == ("uncoalesced", 3)
    assert re.search(r"load from `x`.* 12 bytes apart.* 33%.*tl\.arange", finding.message)
    assert not twice.findings


@pytest.mark.torch_release
def test_a_generated_kernel_gets_a_finding_only_if_it_is_large_and_no_candidate_helps(torch_nb):
    torch_nb("large, small, wide = torch.ones(2**22), torch.ones(64), torch.ones(32, 2**14)")
    trace = torch_nb("%%kernels -t a100\na = large[::4] * 2\nb = small[::4] * 2\na, b, wide.sum(0)")
    assert [kernel.accesses[0].coalesced for kernel in trace.kernels] == [False] * 3
    assert [(each.kind, each.line) for each in trace.findings] == [("uncoalesced", 2)]
    (total,) = [kernel for kernel in trace.kernels if kernel.lines == (4,)]
    # Eight neighbouring columns of floats fill a sector.
    assert all(c.accesses[0].coalesced == (c.values["XBLOCK"] >= 8) for c in total.configs)


def test_ir_that_cannot_be_read_costs_only_the_accesses(torch_nb, monkeypatch):
    trace = torch_nb("%kernels -t a100 x * 3")
    monkeypatch.setattr(tuning.helper, "cached", lambda name, *a: pkgutil.resolve_name(name)(*a))
    monkeypatch.setattr(ttgir, "_OPERATION", re.compile("another syntax"))
    (kernel,) = trace.kernels
    assert "FMUL" in kernel.stages["sass"].text and kernel.config.occupancy
    with pytest.raises(Unavailable, match="can't read the accesses of `triton_poi") as error:
        kernel.accesses  # noqa: B018
    assert [finding.message for finding in trace.findings] == [str(error.value)]


PRODUCTS = """
import triton, triton.language as tl

@triton.jit
def products(a, b, c, out, K):
    m, k = tl.arange(0, 64), tl.arange(0, 32)
    left = a + m[:, None] * K + k[None, :]
    right = tl.make_tensor_descriptor(b, [64, K], [K, 1], [64, 32])
    acc = tl.zeros((64, 64), tl.float32)
    for at in range(0, K, 32):
        acc += tl.dot(tl.load(left), right.load([0, at]).T)
        left += 32
    columns = tl.load(c + m[:, None] + tl.arange(0, 16)[None, :] * 64)
    tl.store(out + m[:, None] * 64 + m[None, :], acc + tl.dot(columns, columns.T, input_precision="ieee"))

a, c = torch.ones(64, 512).half(), torch.ones(32, 64)
b = a.clone()
"""


@pytest.mark.torch_release
@pytest.mark.parametrize(("target", "instruction"), [("h100", "wgmma"), ("mi300x", "mfma")])
def test_a_pipelined_product_and_a_descriptor(torch_nb, target, instruction):
    torch_nb(PRODUCTS)
    cell = "out = torch.empty(64, 64, dtype=torch.half)\nproducts[(1,)](a, b, c, out, 512, num_stages=3)\nout"
    (kernel,) = torch_nb(f"%%kernels -t {target}\n{cell}").kernels
    found = {each.buffer: (each.via, each.width, each.coalesced) for each in kernel.accesses}
    plain = None, 16, True
    copied = [("async copy", 16, True), ("TMA", None, True)] if target == "h100" else [plain] * 2
    stored = plain if target == "h100" else (None, 8, True)  # AMD stores from the product's layout
    assert found == {"a": copied[0], "b": copied[1], "c": plain, "out": stored}
    assert len(kernel.accesses) == 4
    half, full = kernel.config.products
    assert kernel.tensor_cores and half.instruction == instruction
    assert "right.load" in kernel.text.split("\n")[half.line - 1]
    if target == "h100":
        assert full.instruction is None and "TF32" in full.reason
        assert "HGMMA" in kernel.stages["sass"].text
    else:  # AMD's units multiply in full float32 too
        assert full.instruction == "mfma"


def test_a_training_step_agrees_with_its_text_and_its_machine_code(torch_nb):
    torch_nb("""
        model = torch.nn.Sequential(torch.nn.Embedding(256, 64), torch.nn.SiLU())
        ids = torch.randint(256, (4, 32))
    """)
    trace = torch_nb("%kernels -t a100 model(ids).sum().backward()")
    chosen = [kernel for kernel in trace.kernels if kernel.has_configs]
    assert {kernel.backward for kernel in chosen} == {False, True}
    for kernel in chosen:
        written = [
            (number, call[1].removesuffix("_add"), call[2])
            for number, line in enumerate(kernel.text.split("\n"), 1)
            if (call := re.search(r"tl\.(load|store|atomic_add)\((\w+)", line))
        ]
        assert [(a.line, a.kind, a.buffer) for a in kernel.accesses] == written
        # Every row of these tensors is contiguous, even where a token's id chooses it.
        assert all(access.coalesced for access in kernel.accesses)
        stores = re.findall(r"STG\.E(?:\.U?(\d+))?", kernel.stages["sass"].text)
        widths = {access.width for access in kernel.accesses if access.kind == "store"}
        assert widths == {int(bits or 32) // 8 for bits in stores}
        assert kernel.config.fits and 0 < kernel.config.occupancy <= 1
    assert "uncoalesced" not in {finding.kind for finding in trace.findings}
