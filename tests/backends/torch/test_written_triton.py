"""Hand-written Triton kernels that a cell launches."""

import pytest
from test_targets_torch import triton
from test_torch import linked

from kernelext import Unavailable, load

pytestmark = pytest.mark.torch_release

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def root(v):
    return tl.sqrt(v)

{decorator}
@triton.jit
def scale(source, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(source + at, at < n)
    tl.store(out + at, root(v), at < n)
"""


@triton
@pytest.mark.parametrize(
    ("decorator", "block"),
    [
        ("", ", BLOCK=256"),
        ("@triton.autotune([triton.Config({'BLOCK': 256}), triton.Config({'BLOCK': 64})], [])", ""),
    ],
)
def test_a_hand_written_kernel(torch_nb, decorator, block):
    torch_nb(KERNEL.format(decorator=decorator) + "big = torch.ones(1000)")
    trace = torch_nb(f"""
        %%kernels -t h100
        out = torch.empty_like(big)
        scale[lambda meta: (triton.cdiv(1000, meta['BLOCK']),)](big.sin(), out, 1000{block})
        out * 2
    """)
    assert [kernel.lines for kernel in trace.kernels] == [(3,), (3,), (4,)]
    kernel = trace.kernels[1]
    assert (kernel.name, kernel.language, kernel.launch.grid) == ("scale_0", "triton", (4,))
    source = dict(trace.sources[1].lines)
    ptx = kernel.stages["ptx"]
    for instruction, written in [
        ("sqrt.", "tl.sqrt"),
        ("ld.global", "tl.load"),
        ("st.global", "tl.store"),
    ]:
        number = next(n for n, line in enumerate(ptx.text.split("\n"), 1) if instruction in line)
        (origin,) = ptx.links[number]
        assert origin.places[0] == (0, 3)
        assert written in source[origin.places[-1].line]
    with pytest.raises(Unavailable, match="needs a GPU target"):
        trace.on("cpu").kernels  # noqa: B018


@triton
@pytest.mark.parametrize("above", ["", "%%time\n"])
def test_a_kernel_defined_under_the_magic(torch_nb, above):
    cell = (
        KERNEL.format(decorator="") + "out = torch.empty(4)\nscale[(1,)](x, out, 4, BLOCK=4)\nout"
    )
    torch_nb(f"{above}%%kernels -t h100 -o t{cell}")
    (kernel,) = torch_nb["t"].kernels
    assert "sqrt." in linked(kernel.stages["ptx"], 7 + bool(above))
    assert "scale" not in torch_nb.names


@triton
def test_a_spill_is_a_finding(torch_nb):
    torch_nb(KERNEL.format(decorator="") + "big = torch.ones(2**15)")
    trace = torch_nb(
        "%%kernels -t a100\nout = torch.empty_like(big)\nscale[(1,)](big, out, 2**15, BLOCK=2**14, num_warps=1)\nout"
    )
    assert trace.kernels[0].resources.spills > 0
    assert [(f.kind, f.line) for f in trace.findings] == [("spill", 3)]


@triton
def test_a_kernel_that_is_launched_eagerly_is_compiled_too(torch_nb, tmp_path, capsys):
    tuned = "@triton.autotune([triton.Config({'BLOCK': 256}), triton.Config({'BLOCK': 64}, 2)], [])"
    torch_nb(KERNEL.format(decorator=tuned) + "big = torch.ones(1000)")
    torch_nb("grid = lambda meta: (triton.cdiv(1000, meta['BLOCK']),)")
    trace = torch_nb("""
        %%kernels -t h100 --eager
        out, half = torch.empty_like(big), torch.empty_like(big, dtype=torch.half)
        for target in (out, out, half):
            scale[grid](big, target, 1000)
        out * 2
    """)
    twice, once, product = trace.kernels
    assert (twice.name, twice.language, twice.eager, twice.lines) == ("scale", "triton", True, (4,))
    assert [(k.calls, k.bytes_read, k.bytes_written) for k in (twice, once)] == [
        (2, 4000, 4000),
        (1, 4000, 2000),
    ]
    assert trace.estimate.unmodelled == (0, 1)
    rows = [row for row in capsys.readouterr().out.splitlines() if "scale (eager)" in row]
    assert ["≥" in row for row in rows] == [True, True]
    assert "#   out = float16[1000]" in once.text
    assert [(c.values["BLOCK"], c.launch.grid, c.launch.group) for c in twice.configs] == [
        (256, (4,), (128,)),
        (64, (16,), (64,)),
    ]
    assert [(a.kind, a.buffer, a.coalesced) for a in twice.accesses] == [
        ("load", "source", True),
        ("store", "out", True),
    ]
    assert [(b.producer, b.consumer, b.nbytes) for b in trace.boundaries] == [
        (twice, product, 4000)
    ]
    source, ptx = dict(trace.sources[1].lines), twice.stages["ptx"]
    number = next(n for n, line in enumerate(ptx.text.split("\n"), 1) if "sqrt." in line)
    assert "tl.sqrt" in source[ptx.links[number][0].places[-1].line]
    trace.save(tmp_path / "trace.json")
    assert load(tmp_path / "trace.json").kernels[0].configs == twice.configs


@triton
def test_an_eager_launch_that_the_card_would_refuse(torch_nb):
    torch_nb("""
        %%triton
        @triton.jit
        def square(x, N: tl.constexpr):
            at = x + tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
            tl.store(at, tl.dot(tl.load(at), tl.load(at)).to(tl.float16))
        big = torch.ones(256, 256).half()
    """)
    cell = "%%kernels -t l4 --eager\nbig + 1\nsquare[(1,)](big, N={}, num_warps=32);"
    for size, cause in [(256, "shared memory"), (3, "power of 2")]:
        torch_nb(cell.format(size).replace("--eager", "--eager -o t"))
        (finding,) = [each for each in torch_nb["t"].findings if each.kind == "unsupported"]
        assert finding.line == 3
        assert cause in finding.message
