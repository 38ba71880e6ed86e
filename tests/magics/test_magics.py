"""Loading the extension, flags, help, and bad input."""

import subprocess
import sys
import traceback

import pytest
from IPython.core.error import UsageError

import kernelext

CODE_MAGICS = ["trace", "jaxpr", "fx", "kernels", "run_on", "check"]


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def in_fresh_shell(*cells, before=""):
    return python(
        f"import sys\n{before}\nfrom IPython.core.interactiveshell import InteractiveShell\n"
        "shell = InteractiveShell.instance(colors='nocolor')\n"
        f"for cell in {['%load_ext kernelext', *cells]!r}: shell.run_cell(cell)"
    )


def test_loading_imports_no_framework_and_no_widget():
    heavy = "{'jax', 'torch', 'numpy', 'anywidget'}"
    assert in_fresh_shell(f"import sys; print(sorted({heavy} & set(sys.modules)))") == "[]\n"


def test_load_and_unload_can_be_repeated(nb):
    hooks = nb.shell.events.callbacks["pre_run_cell"]
    count = len(hooks)
    nb("%reload_ext kernelext")
    kernelext.load_ipython_extension(nb.shell)
    assert len(hooks) == count
    nb("%unload_ext kernelext")
    assert not hooks
    assert nb.shell.find_cell_magic("trace") is None
    assert nb.shell.find_line_magic("devices") is None
    nb("%load_ext kernelext")
    assert nb.shell.find_cell_magic("trace") is not None


@pytest.mark.parametrize("name", [*CODE_MAGICS, "devices"])
def test_each_magic_has_help_with_an_example_and_a_function(nb, name):
    text = nb.shell.find_line_magic(name).__doc__
    assert f"%{name}" in text.partition("Example")[2]
    assert "--text" in text
    assert callable(getattr(kernelext, name))


def test_devices_leaves_frameworks_as_they_were():
    printed = in_fresh_shell(
        "import jax; jax.config.update('jax_num_cpu_devices', 3)",
        "d = %devices",
        "print([row.name for row in d.rows if row.framework == 'jax'])",
        "import sys; print('torch' in sys.modules)",
        "print({row.name for row in d.rows if row.framework == 'torch'} >= {'cpu:0', 'lazy:0'})",
        "jax.config.update('jax_num_cpu_devices', 4); print(len(jax.devices('cpu')))",
    )
    assert "'cpu:0', 'cpu:1', 'cpu:2'" in printed
    assert printed.endswith("False\nTrue\n4\n")


def test_a_framework_that_is_not_installed():
    printed = in_fresh_shell(
        "%%jaxpr\nx + 1",
        "%%trace\n# first\nimport torch\ntorch.ones(2)",
        "%devices",
        before="sys.modules.update(jax=None, torch=None)",
    )
    assert "JAX isn't installed in this kernel. Get it with: %pip install jax" in printed
    assert "Line 3: PyTorch isn't installed" in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    ("line", "ops"),
    [
        ("-x", ["neg"]),
        ("x @ -w", ["neg", "dot_general"]),
        ("-- --x", ["neg", "neg"]),
        ("{'a b': x * 2}['a b']", ["mul"]),
        ('--text jnp.einsum("i -> ", x)', ["reduce_sum"]),
        ("x * len(f'{x.ndim}$x')", ["mul"]),
    ],
)
def test_a_line_is_verbatim_python(jax_nb, line, ops):
    trace = jax_nb(f"%trace {line}")
    assert [node.op for node in trace.stages["jaxpr"].nodes] == ops


def test_a_line_magic_sees_a_functions_variables(either_nb):
    either_nb("def look(a):\n    t = %trace a * x\n    return t")
    assert either_nb("look(x + 1)").inputs == ("a", "x")


def test_o_binds_and_a_semicolon_silences(jax_nb, capsys):
    assert jax_nb("%%trace -o t\nx + 1") is jax_nb["t"]
    assert "add" in capsys.readouterr().out
    assert jax_nb("%%trace -o u\nx + 1;") is None
    assert capsys.readouterr().out == ""
    assert jax_nb["u"].inputs == ("x",)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%trace --gard\nx", "Unknown flag '--gard'. Did you mean '--grad'?"),
        ("%trace --retruns y x", "Did you mean '--returns'?"),
        ("%%kernels -t h10\nx", "Unknown target 'h10'. Did you mean 'h100'?"),
        ("%%kernels -t mps\nx", "Did you mean 'metal'?"),
        ("%%run_on cdua\nx", "Unknown device 'cdua'. Did you mean 'cuda'?"),
        ("%run_on gpu x + 1", "Did you mean 'cuda'?"),
        ("%%trace --returns total\ntotals = x + 1", "Did you mean 'totals'?"),
        ("%%trace --wrt ww\nx @ w", "Unknown floating-point input 'ww'. Did you mean 'w'?"),
        ("%%trace -o\nx", "-o needs a value"),
        ("%%trace -o 3d\nx", "needs a variable's name"),
        ("%%trace x + 1\nx", "code goes on the lines below"),
        ("%%trace\n# nothing yet", "There is no code here"),
        ("%trace", "There is no code here"),
        ("%%trace\n\nn = 1 + 2", "Line 3: this cell uses no JAX or PyTorch arrays"),
        ("%%run_on cpu\nn = 1 + 2", "Line 2: this cell uses no JAX or PyTorch arrays"),
        ("%%trace --grad\nx.argmax()", "--grad"),
    ],
)
def test_a_wrong_flag_or_cell_gets_one_line(either_nb, cell, message):
    with pytest.raises(UsageError) as caught:
        either_nb(cell)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("magic", ["trace", "run_on cpu"])
@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("y + )", SyntaxError),
        ("return y", SyntaxError),
        ("y + missing", NameError),
        ("missing += y", NameError),
        ("y @ y[:3]", (TypeError, RuntimeError)),
        ("y * box['missing']", KeyError),
        ("raise ValueError('mine')", ValueError),
    ],
)
def test_the_users_error_is_itself_at_its_line(either_nb, magic, line, error):
    either_nb("box = {}")
    with pytest.raises(error) as caught:
        either_nb.typed(f"\n%%{magic}\n\ny = x + 1; box['y'] = y\n{line}")
    assert type(caught.value).__module__ == "builtins"
    frames = [f for f in traceback.extract_tb(caught.tb) if f.name == "<module>"]
    assert (caught.value.lineno if error is SyntaxError else frames[-1].lineno) == 5
    assert error is SyntaxError or frames[-1].line == line
    assert "y" not in either_nb.names
    assert either_nb["box"] == {}


@pytest.mark.parametrize(
    ("line", "error"), [("y.nonsense()", AttributeError), ("y = y[(y * 9).long()]", IndexError)]
)
def test_an_error_past_a_graph_break_is_at_its_line(torch_nb, line, error):
    with pytest.raises(error) as caught:
        torch_nb(f"%%trace\ny = x + 1\n{line}\nprint(end='')\ny * 2")
    assert [f.lineno for f in traceback.extract_tb(caught.tb) if f.name == "<module>"][-1] == 3


def test_an_undefined_name_is_not_mistaken_for_no_arrays(nb):
    with pytest.raises(NameError, match="'model' is not defined"):
        nb("%%trace\nmodel(ids)")


def test_a_function_that_imports_its_framework_for_itself(nb):
    nb("def make():\n    import torch\n    return torch.ones(2).sin()")
    assert [node.op for node in nb("%trace make()").stages["fx"].nodes][-1] == "sin"


def test_both_frameworks_in_one_cell(jax_nb):
    jax_nb("import torch; t = torch.ones(2)")
    with pytest.raises(UsageError, match=r"Line 3: .* JAX \(`x`\) and PyTorch \(`t`\)"):
        jax_nb("%%trace\ny = x + 1\nt * 2")
    with pytest.raises(UsageError, match="Line 2: `t` is PyTorch, not JAX. Use %%fx"):
        jax_nb("%%jaxpr\nt * 2")
    # A variable left by a cell of the other framework is no input.
    assert jax_nb("%%trace\nt = x + 1\nt * 2").framework == "jax"


@pytest.mark.parametrize(
    "line", ["%dashboard -o r", "%devices -o r", "%op -o r add", "%irdiff --no-kernels -o r t t"]
)
def test_a_semicolon_hides_a_line_magic_that_takes_no_python(jax_nb, monkeypatch, line):
    monkeypatch.setitem(sys.modules, "torch", None)  # or %devices would ask it in another process
    jax_nb("t = %trace x + 1")
    assert jax_nb(f"{line};") is None
    assert repr(jax_nb["r"]).startswith(("Dashboard(", "Devices(", "Op(jax add", "Diff("))
