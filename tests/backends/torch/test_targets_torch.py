"""PyTorch's kernels for devices that aren't here."""

import re
from pathlib import Path

import pytest
import torch
from magics.test_magics import in_fresh_shell
from test_torch import ARRAYS, EXAMPLE, linked

from kernelext import Unavailable
from kernelext.worker import Worker, helper

pytestmark = pytest.mark.torch_release

triton = pytest.mark.triton
GPUS = [pytest.param(name, marks=triton) for name in ("t4", "a100", "h100", "b200", "mi300x")]


def generated(trace):
    return [kernel for kernel in trace.kernels if kernel.language != "library"]


def library(trace):
    return [kernel.name for kernel in trace.kernels if kernel.language == "library"]


@pytest.mark.parametrize("target", ["cpu", "metal", *GPUS])
def test_the_rsqrt_line_links_to_its_line_and_no_other(torch_nb, target):
    torch_nb(ARRAYS)
    trace = torch_nb(f"%%kernels -t {target}{EXAMPLE}")
    assert (trace.target, trace.attached) == (
        target,
        target == "cpu" or (target == "metal" and torch.mps.is_available()),
    )
    kernel = trace.kernels[0]
    (number,) = [
        n for n, line in enumerate(kernel.text.split("\n"), 1) if re.search(r"sqrt\(tmp", line)
    ]
    assert [line for line in (1, 2, 3, 4) if number in kernel.lines_for(line)] == [3]
    assert re.search(r"sum\(|reduce_all", linked(kernel, 2))
    assert library(trace) == ["mm"]


@triton
def test_links_continue_into_ptx_and_sass(torch_nb):
    torch_nb(ARRAYS)
    trace = torch_nb(f"%%kernels -t h100 -t mi300x{EXAMPLE}")
    nvidia, amd = trace.kernels[0], trace.beside[0].kernels[0]
    assert list(nvidia.stages) == ["ttir", "ttgir", "llvm", "ptx", "sass"]
    assert list(amd.stages) == ["ttir", "ttgir", "llvm", "amdgcn"]
    assert not nvidia.stages.computed
    for stage in [*nvidia.stages.values(), *amd.stages.values()]:
        assert re.search(r"rsq", linked(stage, 3), re.IGNORECASE), stage.name
        assert not re.search(r"rsq", linked(stage, 2), re.IGNORECASE), stage.name
    # The sum is in a function of Triton's library, inlined.
    assert "shfl" in linked(nvidia.stages["ptx"], 2)
    assert "SHFL" in linked(nvidia.stages["sass"], 2)
    assert ".target sm_90" in nvidia.stages["ptx"].text
    assert "gfx942" in amd.stages["amdgcn"].text
    assert (nvidia.launch.group[0] % 32, amd.launch.group[0] % 64) == (0, 0)
    for kernel in (nvidia, amd):
        assert 0 < kernel.resources.registers < 64
        assert kernel.resources.spills == 0


@triton
def test_a_large_sum_is_split_by_the_number_of_multiprocessors(torch_nb):
    torch_nb("big = torch.empty(2**24, device='meta')")
    h100 = torch_nb("%kernels -t h100 big.sum()")
    t4 = h100.on("t4")
    assert t4.on("h100") is h100
    assert [trace.kernels[0].bytes_written // 4 for trace in (h100, t4)] == [512, 80]
    assert [trace.kernels[0].launch.grid for trace in (h100, t4)] == [(512,), (80,)]


@triton
def test_a_target_gets_the_same_whatever_the_helper_did_before(torch_nb):
    torch_nb("big = torch.empty(64, 50_000, device='meta')")
    trace = torch_nb(
        "%trace -t cpu --grad big.log_softmax(-1).index_add(0, x.long().to('meta'), big[:4]).erf()"
    )
    (graph,) = trace._recipe._graphs
    order = ["mi300x", "metal", "t4", "b200", "cpu"]
    used = [trace.on(name).stages["wrapper"].text for name in order]
    fresh = Worker(helper._environment)
    try:
        for name, text in reversed(list(zip(order, used, strict=True))):
            request = graph.package, trace.on(name)._recipe.target, True
            for part in fresh.call("kernelext.backends.torch.helper.generate:generate", *request):
                assert part.stages["wrapper"].text in text, name
        # The shared helper has already asked the compiler about vector instructions.
        assert not list(Path(fresh.call("tempfile:gettempdir")).rglob("*.so"))
    finally:
        fresh.stop()


@pytest.mark.parametrize("target", ["metal", pytest.param("h100", marks=triton)])
def test_decompositions_are_the_targets_not_the_cpus(torch_nb, target):
    torch_nb("row, column = torch.ones(1, 4), torch.ones(4, 1)")
    trace = torch_nb("%kernels -t cpu row @ column")
    assert library(trace) == []  # the CPU turns so small a product into a sum
    assert library(trace.on(target)) == ["mm"]


@pytest.mark.parametrize("target", ["metal", pytest.param("h100", marks=triton)])
def test_backward_across_a_graph_break(torch_nb, target):
    trace = torch_nb(
        f"%%kernels --grad -t {target}\ny = x.sin()\nprint(end='')\n(y * torch.tensor([1.0, 2, 3, 4])).exp()"
    )
    assert [(k.lines, k.backward) for k in generated(trace)] == [
        ((2,), False),
        ((4,), False),
        ((4,), True),
        ((2,), True),
    ]
    assert "cos(" in linked(trace.kernels[-1], 2)


@pytest.mark.parametrize(
    ("target", "arguments", "flags", "operator"),
    [
        ("metal", "q, q, q", "", "attention_math_for_mps"),
        ("metal", "q, q, q", "--grad", "bmm"),
        pytest.param(
            "a100",
            "h, h, h, is_causal=True, dropout_p=0.1",
            "--grad",
            "flash_attention_backward",
            marks=triton,
        ),
        pytest.param("h100", "h, h, h", "--grad", "cudnn_attention_backward", marks=triton),
        pytest.param(
            "h100",
            "q, q, q, q[0, 0, :, :30] > 0",
            "--grad",
            "efficient_attention_backward",
            marks=triton,
        ),
        pytest.param("t4", "h, h, h", "", "efficient_attention", marks=triton),
        pytest.param("mi300x", "h, h, h", "", "flash_attention", marks=triton),
        ("h100", "opaque(q), q, q", "--grad", "efficient_attention_backward"),
    ],
)
def test_attention_is_the_targets(torch_nb, target, arguments, flags, operator):
    torch_nb(
        "q = torch.randn(2, 4, 30, 64); h = q.half()\n@torch.compiler.allow_in_graph\ndef opaque(a): return a * 2"
    )
    trace = torch_nb(f"%kernels -t {target} {flags} F.scaled_dot_product_attention({arguments})")
    assert any(name.endswith(operator) for name in library(trace)), library(trace)
    assert "_for_cpu" not in trace.stages["wrapper"].text
    assert not [finding for finding in trace.findings if "ttention" in finding.message]


def test_an_operator_that_a_back_end_lacks_is_named(torch_nb):
    trace = torch_nb("%kernels -t metal -t cpu torch.special.erfcx(x).acosh()")
    assert trace.has_kernels or re.search("acosh|erfcx", trace.findings[0].message)
    assert trace.beside[0].kernels


@pytest.mark.parametrize(
    ("flags", "cell", "message"),
    [
        ("-t metal", "y.double()", "Line 3: Metal has no float64"),
        ("-t metal", "y.to(torch.float8_e5m2fnuz)", "Line 3: Metal has no float8_e5m2fnuz"),
        ("-t metal --wrt w", "F.embedding(y.long(), w, sparse=True)", "sparse tensor"),
        pytest.param(
            "-t t4", "y.bfloat16() * 2", "Line 3: .* bfloat16 uncompiled on t4", marks=triton
        ),
    ],
)
def test_what_a_target_lacks_is_said_at_its_line(torch_nb, flags, cell, message):
    assert re.search(
        message, torch_nb(f"%%kernels {flags}\ny = x.sin()\n{cell}").findings[-1].message
    )


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("x.sin() if x.is_cuda else x.cos()", "asked which device it is on"),
        ("x.sin().cpu() + 1", "names the CPU"),
        ("opt.step()", "its optimizer took that device's path"),
        ("x.sin()", None),
    ],
)
def test_a_later_target_is_approximate_only_if_the_cell_followed_its_device(
    torch_nb, cell, message
):
    torch_nb("p = nn.Parameter(x + 1); p.grad = x + 2; opt = torch.optim.SGD([p])")
    both, later = torch_nb(f"%trace -t cpu -t metal {cell}"), torch_nb(f"%trace -t cpu {cell}")
    doubts = [
        [message in f.message for f in trace.findings if f.kind == "approximate"]
        for trace in (both, *both.beside, later.on("metal"))
    ]
    assert doubts == [[], [], [True] * bool(message)]


def test_pairs_that_cannot_be_had(torch_nb):
    trace = torch_nb("%kernels -t tpu x.sin()")
    assert "Inductor has no TPU back end" in trace.findings[0].message
    assert trace.on("metal").kernels
    with pytest.raises(Exception, match="Did you mean 'h100'"):
        trace.on("h1000")
    if not torch.cuda.is_available():
        with pytest.raises(Unavailable, match="No GPU is attached"):
            trace.on("cuda")


WITHOUT_TRITON = """
import torch
from torch.nn.attention.flex_attention import flex_attention
x, q = torch.ones(64, 300), torch.ones(1, 2, 128, 64)
"""
SOURCES = """
for target in ("a100", "mi300x"):
    trace = get_ipython().run_line_magic("kernels", f"-t {target} x.softmax(1), flex_attention(q, q, q)")
    print(trace.complete, *(line for k in trace.kernels for line in k.text.split("\\n") if "tl." in line))
"""


@triton
def test_without_triton_only_the_stages_below_the_source_are_missing(torch_nb, tmp_path, capsys):
    torch_nb(WITHOUT_TRITON + SOURCES)
    with_triton = capsys.readouterr().out
    assert with_triton.startswith("True") and "tl.dot" in with_triton and "tl.sum" in with_triton
    # The helper process reads this file too.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    before = f"import os; sys.path.insert(0, {str(tmp_path)!r}); sys.modules['triton'] = None"
    before += "; os.environ['PYTHONPATH'] = os.pathsep.join(sys.path)"
    ptx = "try: trace.kernels[0].stages['amdgcn']\nexcept Exception as error: print(error)"
    *sources, message = in_fresh_shell(WITHOUT_TRITON, SOURCES, ptx, before=before).splitlines()
    assert sources == with_triton.splitlines()
    assert "below a Triton kernel's source need Triton" in message


def test_the_graph_by_kernel_has_the_buffers_between_them(torch_nb):
    torch_nb(ARRAYS)
    trace = torch_nb(f"%%kernels -t metal{EXAMPLE}")
    every = {node.id: node for node in trace.kernel_graph.nodes + trace.kernel_graph.terminals}
    (product,) = [node for node in every.values() if node.group == ("mm",)]
    sources = [every[edge.node] for edge in product.inputs]
    assert {(s.group or s.name, s.shapes[0]) for s in sources} == {
        ((trace.kernels[0].name,), (64, 128)),
        ("w", (128, 32)),
    }


def test_the_notebooks_own_compiler_is_not_patched(torch_nb):
    from torch._inductor import graph, ir, utils

    def state():
        owners = torch.cuda, torch.version, graph.GraphLowering, ir.Loops, utils.IndentedBuffer
        return [{k: id(v) for k, v in vars(owner).items()} for owner in owners]

    before = state()
    assert torch_nb("%kernels -t metal -t mi300x x.atan()").kernels
    assert state() == before


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("cuda", "mps")]
)
def test_torch_kernels_are_those_of_the_attached_device(torch_nb, kind):
    from torch._inductor.utils import run_and_get_code

    torch_nb(f"{ARRAYS}\nx, g, w = (t.to('{kind}') for t in (x, g, w))")
    torch_nb("def f():\n    return F.gelu(F.layer_norm(x, (128,), g) @ w).softmax(-1)")
    trace = torch_nb("%kernels f()")
    _, (theirs,) = run_and_get_code(torch.compile(torch_nb["f"]))
    assert trace.attached
    for kernel in generated(trace):
        lines = kernel.text.split("\n")
        assert all(lines[number - 1].strip() in theirs for number in kernel.links)


@pytest.mark.torch_release
@pytest.mark.parametrize(
    ("flags", "call"),
    [
        ("-t cpu", "net(image)"),
        (
            "-t h100",
            "torch.utils.checkpoint.checkpoint(torch.sin, net(image), use_reentrant=False)",
        ),
    ],
)
def test_a_backward_graph_reads_saved_values_as_the_forward_one_laid_them_out(
    torch_nb, flags, call
):
    torch_nb("""
        import torch.utils.checkpoint
        net = nn.Sequential(nn.Conv2d(96, 96, 3), nn.ReLU(), nn.Conv2d(96, 96, 3))
        image = torch.randn(2, 96, 12, 16)
    """)
    trace = torch_nb(f"%%kernels {flags} --grad\n{call}")
    copies = [kernel for kernel in trace.kernels if "layout copy" in kernel.ops]
    assert any(not kernel.backward for kernel in copies)  # Inductor went over to channels-last
    saved = re.search(r"assert_size_stride\w*\(\(?relu\b.*", trace.stages["wrapper"].text)
    assert saved and ", 1, " in saved[0]
