"""What a result shows in a terminal and in a notebook."""

import dataclasses
import gzip
import html
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from made_up import ADD, MARKUP, SIN, WIDGET, Compiler, make_trace, side_by_side

from kernelext.model import (
    Device,
    Devices,
    Finding,
    Kernel,
    Run,
)
from kernelext.model.times import Times
from kernelext.support import progress
from kernelext.views import highlight, live, outputs, registry, ticker
from kernelext.views.live import close_all
from kernelext.views.messages import pack
from kernelext.views.registry import display
from kernelext.views.ticker import progress_line
from kernelext.views.trace.payload import trace_payload
from kernelext.views.trace.static import static_html
from kernelext.views.trace.text import trace_text


@pytest.fixture
def notebook(monkeypatch):
    """Stands in for a Jupyter kernel: holds the running cell's request, and its outputs."""
    state = SimpleNamespace(outputs=[], request={}, published=threading.Semaphore(0))
    shell = SimpleNamespace(kernel=SimpleNamespace(get_parent=lambda: state.request))

    def publish(data, **options):
        state.outputs.append((data, options))
        state.published.release()

    monkeypatch.setattr(live, "get_ipython", lambda: shell)
    monkeypatch.setattr(outputs, "publish_display_data", publish)
    monkeypatch.setattr(ticker, "publish_display_data", publish)
    yield state
    close_all()


def test_importing_views_loads_no_widget_stack_or_framework():
    heavy = {"anywidget", "ipywidgets", "jax", "torch", "kernelext.views.highlight"}
    code = f"import sys, kernelext.views.registry; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_every_name_in_the_registry_can_be_loaded():
    names = [name for view in registry.VIEWS.values() for name in view if name and ":" in name]
    assert all(callable(registry.load(name)) for name in [*names, *registry.PLOTS.values()])


def test_a_receipt_as_a_cells_value_shows_its_repr(nb):
    run = Run("jax", "cpu:0", "eager", 0, 1)
    assert nb.shell.display_formatter.format(run)[0] == {"text/plain": repr(run)}


def test_text_puts_findings_at_their_lines_and_cell_lines_in_the_gutter(capsys):
    display(make_trace())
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
    assert trace_payload(trace).columns[0].opens_on == "jaxpr"
    assert len(trace.kernels) == 1
    assert trace_payload(trace).columns[0].opens_on == "kernels"
    display(trace)
    assert " 2,4 |   y = sin(x) + 1;" in capsys.readouterr().out


@pytest.mark.parametrize("form", [trace_text, static_html])
def test_static_forms_show_every_target_and_each_finding_once(form):
    page = html.unescape(re.sub("<[^>]*>", "", form(side_by_side())))
    assert page.count("y = sin(x) + 1;") == page.count("grid 4, group 128") == 2
    assert page.count("graph_break: mind this") == page.count("fallback (h100): sin is") == 1
    assert re.findall(r"(\w+): [\w ]+, generated without this device", page) == ["h100"]


def many_kernels(n):
    """Kernel `at` is launched twice, reads 100 bytes each time, and takes `at` ms in all."""
    trace = make_trace()
    cell, helper = trace.sources
    trace.sources = cell, dataclasses.replace(helper, package="bumps")
    added = dataclasses.replace(ADD, where=("/site/bump.py", 7))
    one = Kernel("k", "cpp", "its body", {}, (added,), (MARKUP,), calls=2, bytes_read=100, flops=5)
    trace.kernels = (dataclasses.replace(one, origins=(SIN,), flops=None), *[one] * (n - 1))
    trace.opens_on, trace.times = "kernels", Times(tuple(at / 1000 for at in range(n)), 0.2)
    return trace


@pytest.mark.parametrize("form", [trace_text, static_html])
def test_static_forms_lead_with_a_table_and_keep_the_code_for_a_small_cell(form):
    def words(trace):
        page = form(trace)
        if form is static_html:
            assert "<img" not in page
            page = html.unescape(re.sub("<style>.*</style>|<[^>]*>", " ", page))
        return " ".join(page.split())

    page = words(many_kernels(40))
    assert page.startswith("40 kernels, the slowest first.") and "Another 200 ms" in page
    first = f"39 {MARKUP} bump.py, line 7 39.0 ms 2 10 200 B"
    assert f"# kernel source measured launches FLOPs reads {first}" in page
    assert "10 more kernels 45.0 ms 20 ≥90 2.00 kB total 780 ms 80 ≥390 8.00 kB" in page
    assert "its body" not in page and "t.kernels[n].text" in page
    assert "bump" in page and "return" not in page  # the cell's call, but not the package's source
    assert words(many_kernels(3)).count("its body") == 3


def test_the_first_view_has_every_target_and_the_first_stage_once():
    payload = trace_payload(side_by_side())
    columns = [(c.name, c.attached, len(c.kernels)) for c in payload.columns]
    assert columns == [("cpu", True, 1), ("h100", False, 1)]
    assert gzip.decompress(pack(payload)).count(b"b = sin a") == 1


def test_a_notebook_gets_the_static_view_then_the_widget_and_no_stage_is_computed(notebook):
    compiler = Compiler()
    trace = make_trace(compiler)
    display(trace)
    display(trace)
    static, widget, static_again, widget_again = (data for data, _ in notebook.outputs)
    assert static["text/plain"] == repr(trace)
    assert static == static_again
    assert widget["text/plain"] == widget_again["text/plain"]
    assert widget[WIDGET] != widget_again[WIDGET]
    assert compiler.asked == []


def test_as_text_in_a_notebook_is_one_plain_output(notebook):
    trace = make_trace()
    trace.as_text = True
    display(trace)
    [(data, _)] = notebook.outputs
    assert list(data) == ["text/plain"]


def test_without_its_bundle_the_static_view_still_shows(notebook, monkeypatch, tmp_path):
    monkeypatch.setattr(outputs, "BUNDLE", tmp_path / "explorer.js")
    display(make_trace())
    (static, _), (note, _) = notebook.outputs
    assert "text/html" in static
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
    cell, helper = (source.colours for source in trace_payload(make_trace()).sources)
    assert [bool(colour) for colour in cell + helper] == [True, False, False, False, True]
    assert cell[0] != helper[1]


def test_markup_stays_text_in_static_html(notebook):
    findings = (Finding("fallback", 1, MARKUP),)
    display(make_trace(text=MARKUP, note=MARKUP))
    display(Run("jax", MARKUP, "jax.jit", 1, 1, findings))
    display(Devices((Device("jax", "cpu:0", MARKUP),), (("jax", MARKUP),), findings))
    pages = [data["text/html"] for data, _ in notebook.outputs if "text/html" in data]
    assert len(pages) == 3
    for page in pages:
        assert "<img" not in page
        assert "</script" not in page
        assert MARKUP in html.unescape(re.sub("<[^>]*>", "", page))


def test_the_static_view_is_bounded_and_says_what_it_cut():
    page = static_html(make_trace(text="b:f32[2] = sin a\n" * 100_000))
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


def test_devices_align(capsys):
    rows = (Device("jax", "cpu:0", "CPU"), Device("torch", "cuda:10", "H100"))
    display(Devices(rows, (("jax", "0.10.2"),)))
    assert capsys.readouterr().out.splitlines() == [
        "framework  device   description",
        "jax        cpu:0    CPU",
        "torch      cuda:10  H100",
        "",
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
