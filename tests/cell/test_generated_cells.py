"""Cells drawn from a grammar, under `%%run_on` and `%%trace`, against the plain cell.

KERNELEXT_EXAMPLES=20 draws twenty times as many.
"""

import contextlib
import io
import os
import re
import textwrap

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

SETUP = """
import contextlib, dataclasses
a, b, größe, n, rows, box = x + 1, x * 2, x - 3, 2, [x], {"k": x}
f = lambda v: v + n
def helper(v):
    return v * n - b
"""
# In a template, each $A is a variable, $E an array, $N an integer and $B an indented block.
EXPRESSIONS = [
    "($E + $E)",
    "($E - $N)",
    "xp.cos($E)",
    "($E @ w)",
    "f($E)",
    "helper($E)",
    "($E if $N > 1 else $E)",
    "sum([$A * i for i in range(2)])",
    "sum(v for v in ($A, $A))",
    "{i: $A + i for i in range(2)}[1]",
    "(lambda v=$A: v + $A)()",
    "($A := $E)",
    "($E +\n      $E)",
]
SIMPLE = [
    "$A = $E",
    "$A = $A = $E",
    "$A, $A = $E, $E",
    "$A, *rows = $E, $E, $E",
    "$A += $E",
    "$A: object = $E",
    "$A = $E; n = $N",
    "$A = $E + \\\n    $E",
    "n += 1",
    "rows.append($E)",
    "box['k'] = $E",
    "box[str($N)] = $E",
    "$E",
    "t = $E\n$A = t\ndel t",
    "rows = [t := $A + i for i in range(2)]",
    "import math as m\n$A = $E * m.floor(2.5)",
    "from math import e\n$A = $E * int(e)",
    "text = f'{$A.shape[0]:>3} {n=} é'",
    "text = '''one\n%two\n!three'''",
    "# a comment; it's here\npass",
    "\npass",
    "print(n)",
    "f = lambda v: v * n + $A",
    "def f(v, k=$N):\n\treturn v * k + $A",
    "def change():\n\tglobal a, n\n\ta, n = b + a, 3\nchange()",
    "def make(s):\n\tdef g(v):\n\t\tnonlocal s\n\t\ts = s + v\n\t\treturn s\n\treturn g\nf = make($E)",
    "@(lambda g: lambda v: g(g(v)))\ndef f(v):\n\treturn v + $A",
    "class C:\n\tk = n\n\tdef m(self, v):\n\t\treturn v * self.k\n$A = C().m($E)",
    "@dataclasses.dataclass\nclass D:\n\tv: object\n\tk: int = 2\nd = D($E)\n$A = d.v * d.k",
    "%time $A = $A * 2",
    "$A = %time $A + 1",
    "text = %pwd",
    "from string import *",
    "$A = eval('a + n')",
    "exec('b = a * 2')",
    "$A = locals()['größe']",
]
COMPOUND = [
    "if $N > 1:\n$B\nelse:\n$B",
    "for i in range(2):\n$B",
    "while True:\n$B\n\tbreak",
    "try:\n$B\n\traise KeyError\nexcept KeyError as error:\n$B\nfinally:\n$B",
    "with contextlib.suppress(KeyError):\n\t$A = box['absent']\n$B",
    "with quietly():\n$B",
    "match $A.shape, $N:\n\tcase (size,), 1:\n\t\t$A: object = $E * size\n\tcase _:\n\t\tpass",
]


@st.composite
def cells(draw):
    def pick(choices):
        return draw(st.sampled_from(choices))

    def expand(template, depth):
        def fill(match):
            if match[0] == "$A":
                return pick(["a", "b", "größe"])
            if match[0] == "$N":
                return pick(["1", "n", "len(rows)"])
            if match[0] == "$B":
                return textwrap.indent(block(depth - 1, 2), "\t")
            leaves = ["$A", "$A", "x", "rows[-1]", "box['k']"]
            return expand(pick(leaves + EXPRESSIONS * (depth > 0)), depth - 1)

        return re.sub(r"\$[AENB]", fill, template)

    def block(depth, most):
        choices = SIMPLE + COMPOUND * 2 * (depth > 0)
        return "\n".join(expand(pick(choices), depth) for _ in range(draw(st.integers(1, most))))

    first = pick(["", "\n\n", "# first\n", "%%time\n"])
    last = pick(["xp.sin(a)", "b = xp.sin(a)", "xp.sin(a);", "xp.sin(a), rows, n"])
    gap = pick(["\n", "\n\f\n"])  # IPython itself misreads a magic below a form feed
    code = f"{first}{block(2, 5)}{gap}{last}" + pick(["", "\n\n", "  # why", "\n# last\n"])
    return code.replace("\t", pick(["\t", "    "])).replace("\n", pick(["\n", "\r\n"]))


def examples(count):
    return settings(
        max_examples=count * int(os.environ.get("KERNELEXT_EXAMPLES", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would take minutes, and the cells are short
        suppress_health_check=list(HealthCheck),
    )


def described(value):
    """Plain data, which reading from a tracer fails to give."""
    if isinstance(value, list | tuple):
        return type(value), [described(item) for item in value]
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return str(value.dtype), Close(value.tolist())
    if isinstance(value, int | str | None):
        return value
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return described(vars(value))
    return getattr(value, "__qualname__", type(value))


class Close(list):
    def __eq__(self, other):
        return np.allclose(self, other, rtol=1e-3, atol=1e-3)


def variables(nb):
    hidden = nb.shell.user_ns_hidden
    return {k: v for k, v in nb.names.items() if k not in hidden and not k.startswith("_")}


def reset(nb):
    for name in variables(nb).keys() - {"xp"}:
        del nb.names[name]
    nb("x, w = xp.arange(1.0, 5.0), xp.eye(4) / 2" + SETUP)
    nb("quietly = getattr(xp, 'no_grad', contextlib.nullcontext)")


def outcome(nb, cell):
    reset(nb)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        value = nb.typed(cell)
    numbers = re.findall(r"^\d+$", printed.getvalue(), re.MULTILINE)
    return described(value), described(variables(nb)), numbers


@pytest.mark.parametrize(
    ("framework", "magic", "count"),
    [
        ("jax", "run_on cpu", 30),
        ("jax", "run_on cpu --eager", 10),
        ("torch", "run_on cpu", 2),
        ("torch", "run_on cpu --eager", 30),
        ("torch", "run_on cpu # Dynamo alone", 12),
    ],
)
def test_run_on_is_the_plain_cell(request, framework, magic, count):
    nb = request.getfixturevalue(f"{framework}_nb")
    nb("xp = jnp" if framework == "jax" else "xp = torch")
    backend = contextlib.nullcontext
    if "Dynamo" in magic:  # all that concerns names, without seconds of C++ for each graph
        backend = lambda: nb["xp"].compiler.set_stance(force_backend="eager")  # noqa: E731

    @examples(count)
    @given(cells())
    def compare(cell):
        expected = outcome(nb, cell)
        with backend():
            assert outcome(nb, f"%%{magic}\n{cell}") == expected

    compare()


def test_inspecting_changes_nothing_and_counts_the_editors_lines(either_nb):
    is_jax = either_nb["xp"].__name__ != "torch"

    @examples(30 if is_jax else 10)
    @given(cells())
    def compare(cell):
        reset(either_nb)
        before = variables(either_nb)
        contents = described(before)
        either_nb.typed(f"%%trace -o _trace\n{cell}")
        after = variables(either_nb)
        assert {k: id(v) for k, v in after.items()} == {k: id(v) for k, v in before.items()}
        assert described(after) == contents
        trace = either_nb["_trace"]
        line = cell[: cell.index("xp.sin")].count("\n") + 2
        assert "xp.sin" in dict(trace.sources[0].lines)[line]
        if not any("the cell runs eagerly" in finding.message for finding in trace.findings):
            nodes = next(iter(trace.stages.values())).nodes
            assert [node.lines for node in nodes if node.op == "sin"] == [(line,)]

    compare()
