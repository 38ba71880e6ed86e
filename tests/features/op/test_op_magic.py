"""`%op`'s flags, names, index and completion."""

import subprocess
import sys
import textwrap

import pytest
import torch  # noqa: F401 - both frameworks are imported in these notebooks
from IPython.core.completer import provisionalcompleter

import kernelext
from kernelext.features.op import catalogue, formulas, installed
from kernelext.magics.operators import complete_operator
from kernelext.support.errors import UsageError
from kernelext.views.op.prose import blocks


def fresh(script):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def completed(nb, text):
    """Each line that Tab could make of it."""
    with provisionalcompleter():
        found = nb.shell.Completer.completions(text, len(text))
        return [text[: each.start] + each.text for each in found]


def test_flags_and_help(nb, capsys):
    nb("%op -o page --text sin")
    shown = capsys.readouterr().out
    assert isinstance(nb["page"], kernelext.Op)
    assert "Elementwise sine" in shown and "lax.sin(x)" in shown and "= sin a" in shown
    assert "No rule for: transpose" in shown and "On demand, in .stages: jvp," in shown
    assert "%op aten._softmax" in nb.shell.find_line_magic("op").__doc__


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dot_genral", "Unknown operator 'dot_genral'. Did you mean dot_general"),
        ("aten.sofmax", r"Did you mean aten.softmax, aten._softmax"),
        ("lax.matmul", r"Did you mean dot_general\?"),
        ("qqqqzz", "%op alone lists them all"),
        ("nolib::thing", "Unknown operator"),
        ("aten.add.Tensor.x", "Unknown operator"),
        ("jnp.max", r"Give it arguments: %op jnp.max\(x\)"),
        ("sin --text", "Flags come first: %op --text sin"),
        ("--txet sin", "Did you mean '--text'"),
        ("y = x", "a name or one expression"),
        ("1 + 1", "no JAX or PyTorch arrays"),
    ],
)
def test_bad_input(jax_nb, line, message):
    with pytest.raises(UsageError, match=message):
        jax_nb.shell.run_line_magic("op", line)


def test_a_name_that_both_frameworks_have_is_jaxs_and_says_so(nb):
    page = nb("%op add")
    assert page.framework == "jax"
    assert [(f.kind, "%op aten.add" in f.message) for f in page.findings] == [("ambiguous", True)]
    assert nb("%op lax.add").findings == ()
    assert "`%op lax.dot_general`" in nb("%op matmul").findings[0].message


def test_the_index_is_searched_and_its_entries_open(nb):
    index = nb("%op")
    assert {"cumsum", "aten.cumsum"} <= set(index.search("cumsum"))
    assert "cos" in index.search("elementwise cosine")
    assert "bcsr_todense" in index.search("bcsr")
    for typed, name in {
        "layernorm": "aten.layer_norm",
        "F.layer_norm": "aten.layer_norm",
        "sofmax": "aten.softmax",
        "_softmax": "aten._softmax",
        "torch.cumsum": "aten.cumsum",
        "torch.linalg.det": "aten.linalg_det",
        "lax.cumsum_p": "cumsum",
        "aten::add": "aten.add",
        "aten.add.Tensor": "aten.add",
        "jnp.matmul": "dot_general",
    }.items():
        assert index.search(typed)[0] == name, typed
    assert index.search("qqqqzz") == []
    for name, framework, _ in index.entries[::40]:
        assert kernelext.op(name).framework == framework


def test_completion(nb):
    assert completed(nb, "%op dot_gen") == ["%op dot_general"]
    assert completed(nb, "p = %op --text lax.cums") == ["p = %op --text lax.cumsum"]
    assert "%op aten._softmax" in completed(nb, "%op aten._soft")
    assert "%op aten.softmax" in completed(nb, "%op softm")
    assert completed(nb, "%op torch.ops.aten.add.Te") == ["%op torch.ops.aten.add.Tensor"]
    assert "%op aten::softmax" in completed(nb, "%op aten::softm")
    assert completed(nb, "%op scatter-a") == ["%op scatter-add"]
    nb("weights_here = 1")
    assert completed(nb, "%op lax.sin(weights_h") == ["%op lax.sin(weights_here"]


def test_completing_an_overload_without_torch_offers_nothing(monkeypatch):
    for package in ("torch", "torchgen"):
        monkeypatch.setitem(sys.modules, package, None)
    installed.native_functions.entries.cache_clear()
    assert catalogue.completions("aten.add.", {}) == []


def test_unloading_removes_the_completer(nb):
    matchers = nb.shell.Completer.custom_matchers
    kernelext.magics.register(nb.shell)
    assert matchers.count(complete_operator) == 1
    kernelext.magics.unregister(nb.shell)
    assert complete_operator not in matchers
    kernelext.magics.register(nb.shell)


def test_jax_pages_import_no_torch_and_leave_the_device_count_open():
    fresh("""
        import sys, kernelext
        assert "dot_general" in kernelext.op().search("dot") and "jax" not in sys.modules
        for name in ("bcsr_dot_general", "swap", "psum", "eigh", "add"):
            page = kernelext.op(name)
            assert all(stage.text for stage in page.stages.values())
        import jax
        jax.config.update("jax_num_cpu_devices", 3)
        assert len(jax.devices("cpu")) == 3 and "torch" not in sys.modules
    """)


def test_torch_pages_import_neither_jax_nor_the_compiler():
    fresh("""
        import sys, kernelext
        assert kernelext.op("_softmax").name == "aten._softmax.default"
        import torch
        assert kernelext.op("add").name == "aten.add.Tensor"
        assert kernelext.op(torch.tanh, torch.ones(2)).name == "aten.tanh.default"
        assert not {"jax", "torch._dynamo", "torch._inductor"} & set(sys.modules)
        assert kernelext.worker.helper.pid is None
    """)


def test_a_docstring_is_split_into_prose_and_code():
    doc = "Adds ``x`` to\n:func:`~a.b`.\n\nArgs:\n  x: one\n    more.\n  y: two\n\nExample::\n\n  >>> f(x)\n  1\n\nThe end."
    assert blocks(doc) == [
        ("prose", "Adds `x` to `a.b`."),
        ("prose", "Args:\n  x: one more.\n  y: two"),
        ("prose", "Example:"),
        ("code", ">>> f(x)\n1"),
        ("prose", "The end."),
    ]


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"\text{out}_{i} = \cos^{-1}(\text{input}_{i})", "outᵢ = cos⁻¹(inputᵢ)"),
        (r"\frac{\exp(x_i)}{\sum_j \exp(x_j)}", "exp(xᵢ)/(∑ⱼ exp(xⱼ))"),
        (r"\frac{a + b}{2c} x", "((a + b)/(2c)) x"),
        (r"e^{a+b}c + x_by", "e^(a+b) c + x_b y"),
        (r"\left\lfloor {a \over b + 1} \right\rfloor", "⌊(a/(b + 1))⌋"),
        (r"\sqrt{\lambda \text{eps_1}} \in \mathbb{R}", "sqrt(λ eps_1) ∈ ℝ"),  # noqa: RUF001
        (r"\unknown{a}{b} + {c", r"\unknown{a}{b} + c"),
    ],
)
def test_a_formula_is_spelled_out(latex, expected):
    assert formulas.plain(latex) == expected


def test_a_docstrings_formulas_stand_apart_from_its_prose():
    doc = r"""If :math:`a <
\beta`:

.. math::
    y = \begin{cases}
        0 & \text{if } x \leq 0 \\

        x & \text{otherwise}
    \end{cases}
The end."""
    assert blocks(doc) == [
        ("prose", "If `a < β`:"),
        ("code", "y = {\n  0   if x ≤ 0\n  x   otherwise\n}"),
        ("prose", "The end."),
    ]
