"""Highlighting, folding and grouping what a compiler wrote."""

import pytest
from made_up import ADD, SIN

from kernelext.model import (
    Kernel,
    Module,
    Node,
    Origin,
    Run,
    Stage,
)
from kernelext.views import highlight
from kernelext.views.boilerplate import folds
from kernelext.views.registry import display
from kernelext.views.trace import names
from kernelext.views.trace.launches import group_launches
from kernelext.views.trace.regroup import MANY
from kernelext.views.trace.text import excerpt


def marked(language, text):
    """A kernel whose lines that end in `$` are linked."""
    lines = text.split("\n")
    links = {n: (SIN,) for n, line in enumerate(lines, 1) if line.endswith("$")}
    return Kernel("k", language, "\n".join(line.rstrip("$") for line in lines), links)


TRITON = """import triton

@heuristics(
    meta={},
)
def k(p, n):
    a = 1
    b = 2
    c = 3
    for r in range(n):
        d = 4
        tl.store(p, d)$
    for unlinked in range(n):
        e = 5
        f = 6"""


CPP = """#include <a>
#include <b>
void k(float* p,
       int n)
{
    int t = 0;
    {
        #pragma omp for
        for (int i = 0; i < n; i++)
        {
            {
                p[i] = 1;$
            }
        }
    }
}"""


PTX = """.version 8.7
.target sm_90a

.visible .entry k(
    .param .u64 p
)
{
$L__BB0_1:
    ld.f32 %f1, [p];$
    // begin inline asm
    // end inline asm
    shfl %f1;
    shfl %f1;
    shfl %f1;
    st.f32 [p], %f1;$
    ret;
}"""


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("triton", TRITON, [(1, 5), (7, 9), (13, 15)]),
        ("cpp", CPP, [(1, 2), (5, 8), (10, 11), (13, 16)]),
        ("ptx", PTX, [(1, 3), (5, 7), (10, 11)]),
        ("triton", TRITON.replace("$", ""), []),
    ],
)
def test_boilerplate_folds_but_signatures_loop_headers_and_instructions_stay(
    language, text, expected
):
    assert folds(marked(language, text)) == expected


def test_a_static_kernel_counts_what_it_folds_and_what_it_cuts():
    rows = [(0, "⋯ 5 lines"), (6, "def k(p, n):"), (0, "⋯ 3 lines")]
    assert excerpt(marked("triton", TRITON), 3) == (rows, 6)


def named(ops, written, module="", language="triton", **fields):
    """A kernel with one line of code for each word of `written`, its first stage's operations."""
    chain = (Module(module, ""),) * bool(module)
    origins = tuple(Origin(at, (), op, modules=chain) for at, op in enumerate(written.split()))
    links = {origin.id + 1: (origin,) for origin in origins}
    return Kernel("k_0", language, "", links, origins, tuple(ops.split(",")), **fields)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        (named("add,rsqrt", "add layer_norm", "m.t.h[0].ln_1"), "layer_norm + add in h[0].ln_1"),
        (named("add,relu", "linear relu view", "m.head.fc"), "relu + add in head.fc"),
        (named("sum", "addmm", backward=True), "sum (backward)"),
        (named("layout copy", "conv2d"), "layout copy"),
        (named("exp,sum", "scaled_dot_product_attention"), "exp + sum"),
        (named("add,dot", "add add dot_general", language="hlo"), "dot_general + add"),
        (named("sin", "sin cos cos exp tan log"), "cos + sin + exp + 2 more"),
        (named("_scaled_dot_product_flash_attention", "x", language="library"), "flash_attention"),
        (named("hand-written Triton", "x", eager=True), "k_0"),
        (named("sin,add", ""), "sin + add"),
    ],
)
def test_a_short_name_claims_only_what_the_kernel_does(kernel, name):
    assert names.short_name(kernel) == name


def test_modules_keep_as_much_of_their_paths_as_tells_them_apart():
    paths = ["m.encoder.layers[0].fc", "m.decoder.layers[0].fc", "m.decoder.layers[0].norm"]
    short = names.modules([named("sin", "sin", path) for path in paths])
    assert short == ["encoder.layers[0].fc", "decoder.layers[0].fc", "layers[0].norm"]


def test_launches_with_one_name_lead_to_their_own_kernels():
    def launch(origin, *group):
        return Node(0, "mm", group=group, origins=(origin,), details=(("kernel", "mm"),))

    nodes = (launch(ADD, "mm"), launch(SIN, "mm #2"), launch(SIN, "backward", "mm"))
    kernels = [
        Kernel("mm", "library", "", {}, (origin,), backward=backward)
        for origin, backward in [(SIN, True), (SIN, False), (ADD, False)]
    ]
    graph = Stage("", "text", "", {}, nodes)
    _, launches = group_launches(graph, kernels, graph)
    assert launches == {("mm",): 2, ("mm #2",): 1, ("backward", "mm"): 0}


def test_many_launches_go_in_the_module_that_holds_most_of_their_operations():
    layers = [Node(o.id, "op", group=("net", f"h{o.id}"), origins=(o,)) for o in (SIN, ADD)]
    nodes = [Node(0, "sine", "s", group=("f0",), origins=(SIN,))]
    for n in range(MANY + 1):
        origins = (SIN, ADD) if n else (SIN,)
        nodes.append(Node(n + 1, "fusion", f"f{n}", origins=origins, opens=f"f{n}"))
    kernels = [Kernel(node.name, "hlo", "", {}) for node in nodes[1:]]
    first, graph = (Stage("", "text", "", {}, tuple(each)) for each in (layers, nodes))
    grouped, launches = group_launches(graph, kernels, first)
    assert [n.group for n in grouped.nodes[:3]] == [
        ("net", "h0", "f0"),
        ("net", "h0"),
        ("net", "h1"),
    ]
    assert (launches["net", "h0", "f0"], launches["net", "h1", "f1"]) == (0, 1)  # the later of two


def test_a_pallas_kernel_is_highlighted_as_mlir():
    assert highlight.language_of(marked("triton", "module {\n  tt.func @k() {")) == "mlir"
    assert highlight.language_of(marked("triton", TRITON)) == "triton"


def test_lines_that_differ_only_in_numbers_are_lexed_once(monkeypatch):
    monkeypatch.setattr(highlight, "BUDGET", 200)
    lines = [f"%{n} = fadd float %a, %b" for n in range(100_000)]
    assert all(highlight.Highlighter().spans("llvm", lines))


def test_a_docstring_is_a_string_on_every_line():
    assert highlight.source_spans(['"""a', "if b", '"""']) == ["4s", "4s", "3s"]


@pytest.mark.parametrize(
    ("run", "receipt"),
    [
        (
            Run("jax", "cpu:0", "jax.jit", 0.0412, 0.00032),
            "cpu:0 · jax.jit · compile 41 ms · run 0.32 ms",
        ),
        (
            Run("torch", "cuda:0", "torch.compile", 0, 2.54),
            "cuda:0 · torch.compile · compile cached · run 2.5 s",
        ),
        (Run("jax", "cpu:0", "eager", 0, 0.012), "cpu:0 · jax eager · run 12 ms"),
    ],
)
def test_receipts(run, receipt, capsys):
    display(run)
    assert capsys.readouterr().out == receipt + "\n"
