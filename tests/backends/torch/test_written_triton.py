"""Hand-written Triton kernels that a cell launches."""

import pytest
from test_targets_torch import triton
from test_torch import linked

from kernelext import Unavailable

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
