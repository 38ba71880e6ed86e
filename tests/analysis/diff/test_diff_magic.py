"""`%irdiff`'s arguments, its text and its static view."""

import dataclasses
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
import traitlets

import kernelext
from kernelext.analysis import diff
from kernelext.analysis.diff.text import compare_text, edited_words
from kernelext.model import Kernel, Node, Source
from kernelext.model.times import Times
from kernelext.support.errors import Unavailable, UsageError
from kernelext.views.diff.static import diff_html, diff_text

MARKUP = "</script><img src=x>"
ONE_ADDED = "Diff(\n  + exp (line 1)\n)"


@pytest.fixture
def two(jax_nb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jax_nb("before = %trace lax.sin(x)")
    jax_nb("after = %trace lax.exp(lax.sin(x))")
    jax_nb("runs = {'a b': before, 1: after}; before.save('1st.json'); after.save('after.json')")
    return jax_nb


@pytest.mark.parametrize(
    "line",
    [
        "before after",
        "before, after  # it's a comment",
        "runs['a b'] runs[0 + 1]",
        "before.on( 'cpu' ) (after)",
        "1st.json after.json",
        "./1st.json 'after.json'",
        "--no-kernels --stage jaxpr before after",
        "before after --stage jaxpr --text",
    ],
)
def test_arguments(two, line):
    assert repr(two(f"%irdiff {line}")) == ONE_ADDED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "needs two traces"),
        ("before", "needs two traces"),
        ("before after before", "needs two traces"),
        ("befor after", "Did you mean 'before'"),
        ("before x", "`x` is of type ArrayImpl, not a trace"),
        ("before runs[7]", "raised KeyError"),
        ("before absent.json", "Can't load absent.json"),
        ("--stage hl before after", "Did you mean 'hlo'"),
        ("--stag hlo before after", "Did you mean '--stage'"),
        ("before after --txt", "Did you mean '--text'"),
        ("before --text after", "Flags come first"),
        ("--stage hlo 1st.json after", "hlo"),
    ],
)
def test_wrong_arguments(two, line, message):
    with pytest.raises(UsageError, match=message) as caught:
        two(f"%irdiff {line}")
    assert "\n" not in str(caught.value)


def test_two_frameworks_are_refused(two):
    two("import torch\nt = torch.ones(2)\nother = %trace t.sin()")
    with pytest.raises(UsageError, match="jax's jaxpr with torch's fx"):
        two("%irdiff before other")


def test_text_and_binding(two, capsys):
    two("%irdiff -o d --text before after")
    assert two["d"].as_text and [pair.op for pair in two["d"].added] == ["exp"]
    lines = [" ".join(line.split()) for line in diff_text(two["d"]).split("\n")]
    assert "FLOPs 4 → 8 +4 (+100%)" in lines
    assert any(line.startswith("+ exp f32[4] line 1") for line in lines)
    assert "Operations in jaxpr: 1 added" in capsys.readouterr().out


def test_kernels_are_generated_unless_skipped(two):
    found = two("%irdiff --no-kernels before after")
    assert found.kernels is None and not two["before"].has_kernels
    assert [finding.kind for finding in found.findings] == ["skipped"]
    assert two("%irdiff before after").kernels
    assert two("%irdiff --no-kernels before after").kernels


def test_saved_files_compare_with_no_framework_and_say_what_they_lack(two):
    script = """
import sys, kernelext
diff = kernelext.irdiff("1st.json", "after.json")
assert not {"jax", "torch"} & set(sys.modules) and diff.kernels is None
print(diff, diff.findings[0].message, sep="")"""
    env = {"PYTHONPATH": str(Path(kernelext.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=env, check=True)
    assert done.stdout.decode().startswith(f"{ONE_ADDED}Can't compare kernels of `before`.")


def test_time_is_compared_only_if_both_were_measured(two):
    before, after = two["before"], two["after"]
    before.times = Times((1e-3,) * len(before.kernels), 0)
    assert kernelext.irdiff(before, after).seconds is None
    after.times = Times((0,) * len(after.kernels), before.times.total + 2e-3)
    found = kernelext.irdiff(kernelext.Bench("jax", (), (), (before,)), after)
    assert found.seconds == pytest.approx(2e-3)
    assert "+2.00 ms" in diff_text(found)


def test_a_stage_with_no_graph_is_compared_as_text(two):
    found = two("%irdiff --stage stablehlo before after")
    [line] = [pair for pair in found.text.lines if pair.status != "same"]
    assert line.status == "added" and "exponential" in line.after.text
    assert "Lines of stablehlo: 1 added" in diff_html(found)


def test_a_graph_past_the_limit_is_refused_before_any_work(two):
    stages = two["after"].stages
    many = (Node(0, "sin"),) * (diff.MOST_OPERATIONS + 1)
    stages.computed["jaxpr"] = dataclasses.replace(stages["jaxpr"], nodes=many)
    with pytest.raises(Unavailable, match="200,001 operations; at most 200,000"):
        two("%irdiff before after")
    assert not two["before"].has_kernels


def test_markup_stays_text(two):
    after = two["after"]
    after.sources = (Source("", ((1, MARKUP),)),)
    html = diff_html(kernelext.irdiff("1st.json", after, labels=(MARKUP, MARKUP)))
    assert "<img" not in html and "</script" not in html
    assert html.count("&lt;/script&gt;&lt;img src=x&gt;") == 4  # two labels, a finding, a line


def test_a_long_diff_is_sent_and_printed_in_part(jax_nb):
    cell = "%%trace\na = x\nfor _ in range(500):\n    a = a * {}\na"
    found = kernelext.irdiff(jax_nb(cell.format(2)), jax_nb(cell.format(3)), kernels=False)
    assert len(found.changed) == 500
    assert repr(found).endswith("… 300 more\n)") and "440 more" in diff_html(found)
    widget = found.widget()
    rows = json.loads(gzip.decompress(widget.payload))["lists"][0]["rows"]
    assert len(rows) == 201 and rows[-1] == [200, 500, 300]
    assert widget.compute(["operation", 200, 500], None)[0].index == 200
    assert widget.selection == {}
    with pytest.raises(traitlets.TraitError, match="0 to 499"):
        widget.selection = {"kind": "operation", "index": 500}
    widget.close()


def statuses(before, after):
    kernels = (Kernel("k", "triton", text.replace("; ", "\n"), {}) for text in (before, after))
    return [pair.status for pair in compare_text(*kernels)]


def test_code_differs_by_its_dataflow_and_not_its_numbering():
    code = "tmp0 = load(in_ptr0); tmp1 = sin(tmp0); tmp2 = tmp0 - tmp1"
    renumbered = "# buf3; tmp4 = load(in_ptr2); tmp5 = sin(tmp4); tmp9 = tmp4 - tmp5"
    assert statuses(code, renumbered) == ["same"] * 3
    assert statuses(code, code.replace("tmp0 - tmp1", "tmp1 - tmp0"))[-1] == "changed"
    longer = "tmp0 = load(in_ptr0); tmp1 = exp(tmp0); tmp2 = sin(tmp1); tmp3 = tmp0 - tmp2"
    assert statuses(code, longer) == ["same", "added", "same", "same"]


def test_the_edited_words_of_a_line_leave_out_its_numbering():
    lines = "tmp2 = sqrt(tmp1 + 1e-06)", "tmp12 = rsqrt(tmp11 + 1e-05)"
    spans = zip(lines, edited_words(*lines), strict=True)
    words = [[line[a:b] for a, b in own] for line, own in spans]
    assert words == [["sqrt", "1e-06"], ["rsqrt", "1e-05"]]
