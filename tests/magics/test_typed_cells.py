"""IPython's own syntax, and its extensions, around and inside our magics."""

import importlib
import os
import sys

import pytest

from kernelext.support.errors import UsageError


def first_nodes(trace, op):
    return [node for node in next(iter(trace.stages.values())).nodes if op in node.op]


@pytest.mark.parametrize("top", ["%%time\n%%trace -o t", "%%trace -o t\n%%time"])
def test_time_above_or_below_keeps_the_lines(either_nb, capsys, top):
    either_nb(f"{top}\ny = x + 1\nxp.sin(y)")
    assert [node.lines for node in first_nodes(either_nb["t"], "sin")] == [(4,)]
    assert "Wall time" in capsys.readouterr().out


def test_capture_below_hides_the_cells_output_and_not_the_trace(jax_nb, capsys):
    trace = jax_nb("%%trace\n%%capture\nprint('noise')\njnp.sin(x)")
    assert [node.lines for node in first_nodes(trace, "sin")] == [(4,)]
    assert "noise" not in capsys.readouterr().out.splitlines()


def test_shell_lines_run_once_and_see_the_cells_variables(either_nb, tmp_path):
    either_nb.names["log"] = log = tmp_path / "log"
    cell = "n = 3\n!echo {n} \\\n  >> {log}\nsaid = !echo $n\ny = xp.sin(x) * int(said[0])"
    trace = either_nb(f"%%trace\n{cell}")
    assert log.read_text() == "3\n" and "said" not in either_nb.names
    assert [node.lines for node in first_nodes(trace, "sin")] == [(6,)]
    either_nb(f"%%run_on cpu --eager\n{cell}")
    assert log.read_text() == "3\n3\n" and either_nb["said"] == ["3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%timeit x + 1", "Line 2: %timeit would trace this thousands of times"),
        ("t = %trace x + 1", "Line 2: %trace can't be inside another magic"),
        ("await later(x)", "Line 2: a magic can't await"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_its_line(jax_nb, line, message):
    with pytest.raises(UsageError, match=message):
        jax_nb(f"%%trace\n{line}")


def test_autocast_under_no_grad(torch_nb):
    torch_nb("layer = nn.Linear(4, 4)")
    cell = "with torch.no_grad(), torch.autocast('cpu', torch.bfloat16):\n\ty = layer(x)"
    trace = torch_nb(f"%%trace\n{cell}")
    assert [(n.lines, n.dtypes) for n in first_nodes(trace, "linear")] == [((3,), ("bfloat16",))]
    torch_nb(f"{cell}\nplain = y")
    torch_nb(f"%%run_on cpu\n{cell}")
    torch_nb("torch.testing.assert_close(y, plain)")
    assert not torch_nb["y"].requires_grad
    assert torch_nb("torch.is_grad_enabled(), torch.is_autocast_enabled('cpu')") == (True, False)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    path = tmp_path / "layers.py"

    def write(text):
        later = path.stat().st_mtime + 2 if path.exists() else None
        path.write_text(text)
        os.utime(path, later and (later, later))
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("layers", None)


def test_autoreload_gives_the_new_code_and_no_wrong_line(either_nb, write_module):
    header = f"import {either_nb['xp'].__name__} as xp\n"
    write_module(f"{header}def f(v):\n    return xp.sin(v)\n")
    either_nb("%reload_ext autoreload\n%autoreload 2")
    try:
        either_nb("from layers import f")
        assert first_nodes(either_nb("%trace f(x)"), "sin")
        either_nb("%run_on cpu f(x)")
        write_module(f"{header}\n\n# moved down\ndef f(v):\n    return xp.cos(v)\n")
        trace = either_nb("%trace f(x)")
        assert either_nb("y = %run_on cpu f(x)\nbool(xp.allclose(y, xp.cos(x)))")
    finally:
        either_nb("%autoreload 0")
    (node,) = first_nodes(trace, "cos")
    shown = [dict(trace.sources[p.source].lines)[p.line] for p in node.origins[0].places]
    assert shown in (["%trace f(x)"], ["%trace f(x)", "    return xp.cos(v)"])


def test_a_module_edited_but_not_reloaded_links_only_to_the_cell(either_nb, write_module):
    write_module("def f(v):\n    return v * 2\n")
    either_nb("from layers import f")
    assert either_nb("%trace f(x)").sources[1].lines[-1] == (2, "    return v * 2")
    write_module("import os\nimport sys\ndef f(v):\n    return v * 2\n")
    (node,) = first_nodes(either_nb("%trace f(x)"), "mul")
    assert node.origins[0].places == ((0, 1),)
