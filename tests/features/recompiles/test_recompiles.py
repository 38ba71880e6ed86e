"""`%%recompiles` as a magic: it is the plain cell, leaves nothing behind, and shows its report."""

import logging
import re
import subprocess
import sys
import textwrap
import traceback

import pytest

import kernelext
from kernelext.backends.hooks import MissingHook
from kernelext.cell import framework
from kernelext.views.recompiles import recompiles_html

pytestmark = pytest.mark.release


def hooks():
    from jax._src import monitoring
    from torch._dynamo import callback_handler, convert_frame, symbolic_convert

    return (
        monitoring.get_event_duration_listeners(),
        convert_frame._compile,
        symbolic_convert.InstructionTranslatorBase.log_graph_break,
        callback_handler.install_callbacks,
        list(sys.meta_path),
        logging.root.manager.disable,
    )


def test_it_is_the_plain_cell_run_once(nb, capsys):
    nb("runs = []")
    value = nb("%%recompiles -o r\nruns.append(1)\nn: int = 3\nexec('m = n + 1')\nlocals()['m']")
    assert (value, nb["n"], nb["runs"]) == (4, 3, [1])
    assert capsys.readouterr().out.startswith("Nothing was compiled")
    assert isinstance(nb["r"], kernelext.Trace)
    assert repr(nb["r"]) == "Recompiles(0 compiled, 0 of them again; findings: 0)"
    with pytest.raises(kernelext.Unavailable, match="%%kernels"):
        nb["r"].on("cpu")


def test_an_earlier_cells_future_import_holds(nb, monkeypatch):
    monkeypatch.setattr(nb.shell.compile, "flags", nb.shell.compile.flags)
    nb("from __future__ import annotations")
    assert nb("%%recompiles\ndef f(v: Later) -> Later:\n    return v\nf(2)") == 2


def test_the_code_that_asked_for_the_report_is_no_part_of_it(jax_nb):
    jax_nb("f = jax.jit(lambda v: v + 1)\ndef call(a):\n    return f(a)\ncall(x)")
    jax_nb("import kernelext\n_, r = kernelext.recompiles(call, w, receipt=True)")
    assert [source.label for source in jax_nb["r"].sources] == [""]


@pytest.mark.parametrize("broken", ["jax", "torch"])
def test_a_missing_hook_matters_only_to_a_cell_of_its_framework(nb, monkeypatch, broken):
    def listening(log):
        raise MissingHook("A hook has gone.")

    hooks()  # imports both compilers
    monkeypatch.setattr(framework.backend(broken, "recompiles.listener"), "listening", listening)
    nb("import jax, torch")
    cells = {
        "jax": "jax.jit(lambda v: v + 1)(1)",
        "torch": "torch.compile(lambda v: v + 1, backend='eager')(torch.ones(()))",
    }
    for name, cell in cells.items():
        assert nb(f"%%recompiles -o r\n{cell}") == 2
        found = [(each.kind, each.message) for each in nb["r"].findings]
        assert found == ([("missing_hook", "A hook has gone.")] if name == broken else [])
        assert len(nb["r"].compilations) == (name != broken)


def test_on_a_line_in_a_function(jax_nb):
    jax_nb("f = jax.jit(lambda v: v + 1)\nf(x)")
    jax_nb("def call(a):\n    y = %recompiles -o r f(a)\n    return y\ny = call(w)")
    assert jax_nb["y"][0, 0] == 3
    assert "`v` changed shape" in jax_nb["r"].findings[0].message


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_cell_that_stops_is_reported_and_unhooked(jax_nb, capsys, error):
    before = hooks()
    jax_nb("f = jax.jit(lambda v: v + 1)")
    with pytest.raises(error) as raised:
        jax_nb(f"%%recompiles -o r\nf(x)\nf(w)\nraise {error.__name__}")
    assert traceback.extract_tb(raised.tb)[-1].lineno == 4
    assert [finding.line for finding in jax_nb["r"].findings] == [3]
    assert f"stopped by {error.__name__}" in capsys.readouterr().out
    assert hooks() == before


def test_an_interrupt_inside_dynamo_is_raised_and_unhooked(torch_nb):
    before = hooks()
    torch_nb("def stop(graph, inputs):\n    raise KeyboardInterrupt")
    with pytest.raises(KeyboardInterrupt):
        torch_nb("%%recompiles\ntorch.compile(lambda v: v + 1, backend=stop)(x)")
    assert hooks() == before


def test_a_failure_to_explain_is_said_and_spares_the_cell(jax_nb, monkeypatch):
    monkeypatch.setattr("kernelext.backends.jax.recompiles.listener._signature", lambda call: 1 / 0)
    assert jax_nb("%%recompiles -o r\njax.jit(lambda v: v + 1)(1)") == 2
    (finding,) = jax_nb["r"].findings
    assert finding.kind == "unavailable"
    assert "ZeroDivisionError" in finding.message


def test_the_python_function(jax_nb, capsys):
    jax_nb("f = jax.jit(lambda v: v * 2)\ndef loop(*arrays):\n    return [f(a) for a in arrays]")
    capsys.readouterr()
    value, report = kernelext.recompiles(jax_nb["loop"], jax_nb["x"], jax_nb["w"], receipt=True)
    assert (value[1][0, 0], capsys.readouterr().out) == (4, "")
    assert [(finding.kind, finding.line) for finding in report.findings] == [("recompile", 3)]
    assert kernelext.recompiles(jax_nb["f"], 4) == 8
    assert capsys.readouterr().out.startswith("1 recompile")


def test_html_puts_a_finding_under_its_line_and_keeps_text_as_text(jax_nb):
    jax_nb("f = jax.jit(lambda v, tag: v, static_argnums=1)")
    jax_nb("%%recompiles -o r\nf(x, '<b>')\nf(x, '<script>')\nlast = 0")
    html = recompiles_html(jax_nb["r"])
    assert "<script>" not in html
    text = re.sub("<style>.*</style>|<[^>]*>", "", html)
    assert re.search(r"3  f\(x, '&lt;script&gt;'\).*static value of tag.*4  last", text, re.DOTALL)


def test_both_frameworks_first_imported_inside_the_cell():
    script = r"""
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext kernelext")
        shell.run_cell("%%recompiles\n1").raise_error()
        assert not {"jax", "torch"} & set(sys.modules)
        shell.run_cell('''%%recompiles -o r
        import jax, torch
        f = jax.jit(lambda v: v + 1)
        g = torch.compile(lambda v: v + 1, backend="eager")
        f(1), f(1.0)
        g(torch.ones(2)), g(torch.ones(3));''').raise_error()
        report = shell.user_ns["r"]
        assert type(sys.modules["jax"].__loader__).__name__ == "SourceFileLoader"
        print(report.framework, [(each.kind, each.line) for each in report.findings])
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.endswith("jax+torch [('recompile', 5), ('recompile', 6)]\n"), done.stderr
