"""The Python half of the views, on traces built by hand so that every expected value is known."""

import gzip
import html
import json
import queue
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from kernelext import progress
from kernelext.errors import Unavailable
from kernelext.model import (
    Capture,
    Device,
    Devices,
    Finding,
    Kernel,
    Launch,
    Node,
    Origin,
    Place,
    Run,
    Source,
    Stage,
    Stages,
    Trace,
)
from kernelext.views import (
    close_all,
    display,
    highlight,
    live,
    progress_line,
    show_devices,
    show_run,
    show_trace,
    ticker,
)
from kernelext.views.boilerplate import folds
from kernelext.views.explorer import Explorer
from kernelext.views.launches import MANY, group_launches
from kernelext.views.payload import trace_payload
from kernelext.views.text import excerpt, trace_text
from kernelext.views.twin import twin_html

WIDGET = "application/vnd.jupyter.widget-view+json"
MARKUP = "</script><img src=x>"
SIN = Origin(0, (Place(0, 2),))
ADD = Origin(1, (Place(0, 4), Place(1, 7)))
TITLES = {"cpu": "CPU", "h100": "NVIDIA H100"}


class Compiler:
    """A recipe that records what it is asked for."""

    stage_names = ("hlo", "asm", "slow", "broken")

    def __init__(self, name="cpu"):
        self.target = SimpleNamespace(name=name, title=TITLES[name], attached=name == "cpu")
        self.asked = []
        self.findings = []

    def on(self, name):
        if name not in TITLES:
            raise Unavailable("No such card.")
        return Compiler(name)

    def kernel_graph(self):
        return Stage("hlo", "hlo", "text", {}, (Node(0, "dot", "fused"),))

    def stage(self, name):
        self.asked.append(name)
        if name == "asm":
            raise Unavailable("No assembler here.")
        if name == "broken":
            raise RuntimeError("no luck")
        progress.step("Optimizing")
        while name == "slow":
            progress.stop_if_cancelled()
        self.findings.append(Finding("fallback", 2, "sin is a library call"))
        return Stage(name, "hlo", "ROOT %s = f32[2]{0} sine(%x)", {1: (SIN,)})

    def kernels(self):
        self.asked.append("kernels")
        text = "void fused() {\n  y = sin(x) + 1;\n}"
        stages = Stages(["llvm"], self.stage)
        name, launch = "fused", Launch((4,), (128,))
        return (
            Kernel(name, "cpp", text, {2: (SIN, ADD)}, (SIN, ADD), launch=launch, stages=stages),
        )


def make_trace(compiler=None, *, text="b = sin a\nc = add b 1", note="mind this"):
    nodes = (Node(0, "sin", origins=(SIN,)), Node(1, "add", origins=(ADD,)))
    capture = Capture(
        framework="jax",
        targets=tuple(TITLES),
        inputs=("x",),
        sources=(
            Source("", ((2, "y = sin(x)"), (3, f"# {note}"), (4, "bump(y)"))),
            Source("In [1]", ((6, "def bump(y):"), (7, "    return y + 1"))),
        ),
        origins=(SIN, ADD),
        graph=Stage("jaxpr", "jaxpr", text, {1: (SIN,), 2: (ADD,)}, nodes),
        findings=(Finding("graph_break", 2, note), Finding("approximate", None, note)),
    )
    return Trace(capture, compiler or Compiler())


def side_by_side():
    """As `%%kernels -t cpu -t h100` makes it, with a finding for the second target alone."""
    trace = make_trace()
    trace.beside = (trace.on("h100"),)
    trace.beside[0].stages["hlo"]
    for each in (trace, *trace.beside):
        each.opens_on = "kernels"
        assert each.kernels
    return trace


def marked(language, text):
    """A kernel whose lines that end in `$` are linked."""
    lines = text.split("\n")
    links = {n: (SIN,) for n, line in enumerate(lines, 1) if line.endswith("$")}
    return Kernel("k", language, "\n".join(line.rstrip("$") for line in lines), links)


@pytest.fixture
def notebook(monkeypatch):
    """Stands in for a Jupyter kernel: holds the running cell's request, and its outputs."""
    state = SimpleNamespace(outputs=[], request={}, published=threading.Semaphore(0))
    shell = SimpleNamespace(kernel=SimpleNamespace(get_parent=lambda: state.request))

    def publish(data, **options):
        state.outputs.append((data, options))
        state.published.release()

    monkeypatch.setattr(live, "get_ipython", lambda: shell)
    monkeypatch.setattr(display, "publish_display_data", publish)
    monkeypatch.setattr(ticker, "publish_display_data", publish)
    yield state
    close_all()


class Browser:
    """Talks to an explorer as the page does."""

    def __init__(self, trace):
        self.replies = queue.Queue()
        self.explorer = Explorer(trace)
        self.explorer.send = lambda reply, buffers=(): self.replies.put((reply, buffers))

    def send(self, **message):
        self.explorer._handle_custom_msg({"id": "a", **message}, [])

    def outcome(self):
        steps = []
        while "step" in (message := self.replies.get(timeout=60))[0]:
            steps.append(message[0]["step"])
        reply, buffers = message
        return steps, reply, [json.loads(gzip.decompress(buffer)) for buffer in buffers]


def test_importing_views_loads_no_widget_stack_or_framework():
    heavy = {"anywidget", "ipywidgets", "jax", "torch", "kernelext.views.highlight"}
    code = f"import sys, kernelext.views; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_text_puts_findings_at_their_lines_and_cell_lines_in_the_gutter(capsys):
    show_trace(make_trace())
    assert capsys.readouterr().out.splitlines()[:16] == [
        "jax for cpu",
        "! approximate: mind this",
        "",
        "   2 | y = sin(x)",
        "     ! graph_break: mind this",
        "   3 | # mind this",
        "   4 | bump(y)",
        "",
        "In [1]",
        "   6 | def bump(y):",
        "   7 |     return y + 1",
        "",
        "jaxpr (left: the cell's line)",
        "   2 | b = sin a",
        "   4 | c = add b 1",
        "",
    ]


def test_kernels_open_only_once_computed(capsys):
    trace = make_trace()
    trace.opens_on = "kernels"
    assert trace_payload(trace)["columns"][0]["opens_on"] == "jaxpr"
    assert len(trace.kernels) == 1
    assert trace_payload(trace)["columns"][0]["opens_on"] == "kernels"
    show_trace(trace)
    assert " 2,4 |   y = sin(x) + 1;" in capsys.readouterr().out


@pytest.mark.parametrize("form", [trace_text, twin_html])
def test_static_forms_show_every_target_and_each_finding_once(form):
    page = html.unescape(re.sub("<[^>]*>", "", form(side_by_side())))
    assert page.count("y = sin(x) + 1;") == page.count("grid 4, group 128") == 2
    assert page.count("graph_break: mind this") == page.count("fallback (h100): sin is") == 1
    assert re.findall(r"(\w+): [\w ]+, generated without this device", page) == ["h100"]


def test_the_first_view_has_every_target_and_the_first_stage_once():
    payload = trace_payload(side_by_side())
    columns = [(c["name"], c["attached"], len(c["kernels"])) for c in payload["columns"]]
    assert columns == [("cpu", True, 1), ("h100", False, 1)]
    assert json.dumps(payload).count("b = sin a") == 1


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
    assert [n.group for n in grouped.nodes[:3]] == [("net", "h0", "f0"), ("net", "h0"), ("net",)]
    assert (launches["net", "h0", "f0"], launches["net", "f1"]) == (0, 1)


def test_a_notebook_gets_the_twin_then_the_widget_and_no_stage_is_computed(notebook):
    compiler = Compiler()
    trace = make_trace(compiler)
    show_trace(trace)
    show_trace(trace)
    twin, widget, twin_again, widget_again = (data for data, _ in notebook.outputs)
    assert twin["text/plain"] == repr(trace)
    assert twin == twin_again
    assert widget["text/plain"] == widget_again["text/plain"]
    assert widget[WIDGET] != widget_again[WIDGET]
    assert compiler.asked == []


def test_as_text_in_a_notebook_is_one_plain_output(notebook):
    trace = make_trace()
    trace.as_text = True
    show_trace(trace)
    [(data, _)] = notebook.outputs
    assert list(data) == ["text/plain"]


def test_without_its_bundle_the_twin_still_shows(notebook, monkeypatch, tmp_path):
    monkeypatch.setattr(display, "BUNDLE", tmp_path / "explorer.js")
    show_trace(make_trace())
    (twin, _), (note, _) = notebook.outputs
    assert "text/html" in twin
    assert "npm run build" in note["text/plain"]


def test_a_rerun_closes_only_that_cells_earlier_widgets(notebook):
    closed = []
    for name, cell, run in [("a", "A", 1), ("b", "A", 1), ("c", "B", 2), ("d", "A", 3)]:
        notebook.request = {"metadata": {"cellId": cell}, "header": {"msg_id": run}}
        live.keep(SimpleNamespace(close=lambda name=name: closed.append(name)))
    assert closed == ["a", "b"]
    close_all()
    assert closed == ["a", "b", "c", "d"]


def test_without_cell_ids_the_oldest_widgets_close(notebook):
    closed = []
    for n in range(live.MOST_LIVE + 2):
        live.keep(SimpleNamespace(close=lambda n=n: closed.append(n)))
    assert closed == [0, 1]


def test_only_lines_that_wrote_an_operation_get_a_colour():
    cell, helper = (source["colours"] for source in trace_payload(make_trace())["sources"])
    assert [bool(colour) for colour in cell + helper] == [True, False, False, False, True]
    assert cell[0] != helper[1]


def test_markup_stays_text_in_static_html(notebook):
    findings = (Finding("fallback", 1, MARKUP),)
    show_trace(make_trace(text=MARKUP, note=MARKUP))
    show_run(Run("jax", MARKUP, "jax.jit", 1, 1, findings))
    show_devices(Devices((Device("jax", "cpu:0", MARKUP),), (("jax", MARKUP),), findings))
    pages = [data["text/html"] for data, _ in notebook.outputs if "text/html" in data]
    assert len(pages) == 3
    for page in pages:
        assert "<img" not in page
        assert "</script" not in page
        assert MARKUP in html.unescape(re.sub("<[^>]*>", "", page))


def test_the_twin_is_bounded_and_says_what_it_cut():
    page = twin_html(make_trace(text="b:f32[2] = sin a\n" * 100_000))
    assert len(page) < 50_000
    assert "99,880 more lines" in page


@pytest.mark.parametrize(
    ("language", "line", "style", "word"),
    [
        ("python", "y = torch.sin(x)", "f", "sin"),
        ("triton", "tmp0 = tl.load(p, 16)", "n", "16"),
        ("jaxpr", "b:f32[2] = dot_general[a=1] x", "f", "dot_general"),
        ("mlir", "%0 = stablehlo.add %a, %b : tensor<2xf32>", "t", "tensor<2xf32>"),
        ("hlo", "ROOT %s.1 = f32[2]{0} get-tuple-element(%x)", "f", "get-tuple-element"),
        ("llvm", "%1 = fadd float %a, %b", "k", "fadd"),
        ("asm", "\tvaddps\t%ymm0, %ymm1, %ymm2", "f", "vaddps"),
        ("cpp", "for (int i = 0;;) // loop", "k", "for"),
        ("metal", "float y = metal::sin(x);", "t", "float"),
        ("ptx", "add.f32 %f1, %f2, %f3;", "k", "add"),
        ("sass", "/*0010*/ FADD R0, R1, R2 ;", "f", "FADD"),
        ("amdgcn", "v_add_f32 v0, v1, v2", "f", "v_add_f32"),
        ("library", "extern_kernels.mm(a, b)", "f", "mm"),
        ("text", "anything 1", "_", "anything 1"),
    ],
)
def test_highlighting(language, line, style, word):
    [spans] = highlight.Highlighter().spans(language, [line])
    pieces = list(highlight.pieces(line, spans))
    assert "".join(text for _, text in pieces) == line
    assert (style, word) in pieces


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
    show_run(run)
    assert capsys.readouterr().out == receipt + "\n"


def test_devices_align(capsys):
    rows = (Device("jax", "cpu:0", "CPU"), Device("torch", "cuda:10", "H100"))
    show_devices(Devices(rows, (("jax", "0.10.2"),)))
    assert capsys.readouterr().out.splitlines() == [
        "framework  device   description",
        "jax        cpu:0    CPU",
        "torch      cuda:10  H100",
        "jax: 0.10.2",
    ]


def test_the_progress_line_is_one_output_that_starts_and_ends_empty(notebook, monkeypatch):
    monkeypatch.setattr(ticker, "QUIET_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt), progress_line():
        progress.step("Compiling")
        while "Compiling" not in notebook.outputs[-1][0].get("text/plain", ""):
            assert notebook.published.acquire(timeout=60)
        raise KeyboardInterrupt
    (first, options), *updates = notebook.outputs
    assert first == updates[-1][0] == {"text/html": ""}
    assert all(later == {**options, "update": True} for _, later in updates)


def test_a_requested_stage_comes_with_its_steps_and_new_findings():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "stages", "hlo"])
    steps, reply, [stage] = browser.outcome()
    assert steps[-1] == "Optimizing"
    assert (stage["name"], stage["links"]) == ("hlo", {"1": [0]})
    assert reply["findings"][-1]["kind"] == "fallback"


def test_another_target_comes_without_lowering_and_keeps_its_own_findings():
    trace = make_trace()
    browser = Browser(trace)
    browser.send(want=["h100"])
    [target] = browser.outcome()[2]
    assert (target["title"], target["kernels"]) == ("NVIDIA H100", None)
    assert target["stages"] == dict.fromkeys(Compiler.stage_names)
    browser.send(want=["h100", "stages", "hlo"])
    assert len(browser.outcome()[1]["findings"]) == len(trace.findings) + 1
    browser.send(want=["cuda"])
    assert browser.outcome()[1] == {"id": "a", "error": "No such card."}


def test_in_the_kernel_graph_a_lone_instruction_is_a_group_too():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "kernel graph"])
    [graph] = browser.outcome()[2]
    assert (graph["nodes"][0]["opens"], graph["launches"]) == ("fused", [[["fused"], 0]])


def test_kernels_and_their_stages_can_be_requested():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "kernels"])
    [[kernel]] = browser.outcome()[2]
    assert kernel["stages"] == {"llvm": None}
    browser.send(want=["cpu", "kernels", 0, "llvm"])
    assert browser.outcome()[2][0]["name"] == "llvm"


@pytest.mark.parametrize(
    ("name", "error"), [("asm", "No assembler here."), ("broken", "RuntimeError: no luck")]
)
def test_a_failed_stage_says_why(name, error):
    browser = Browser(make_trace())
    browser.send(want=["cpu", "stages", name])
    assert browser.outcome()[1]["error"] == error


@pytest.mark.parametrize("stop", [lambda b: b.send(stop=True), lambda b: b.explorer.close()])
def test_stopped_work_frees_the_compiler_for_the_next_request(stop):
    slow, queued = Browser(make_trace()), Browser(make_trace())
    slow.send(want=["cpu", "stages", "slow"])
    while slow.replies.get(timeout=60)[0]["step"] != "Optimizing":
        continue
    queued.send(want=["cpu", "stages", "hlo"])
    stop(slow)
    assert slow.outcome()[1]["error"] == "Stopped."
    assert queued.outcome()[1]["done"]
