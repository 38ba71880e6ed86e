"""What a check shows, as HTML and as text."""

import base64
import html
import re

import numpy as np
from made_up import MARKUP

from kernelext.model import Check, CheckRow, Finding, Kernel, Mismatch, Source
from kernelext.views.check import check_html, check_text


def failed(text="y = x.sin()", script="print(1)"):
    errors = np.array([[0, 0, 0], [0, 0.5, np.inf]])
    row = CheckRow(
        "metal",
        "mismatch",
        emulated=True,
        kernels_run=1,
        max_abs_error=0.5,
        line=2,
        message=text,
        kernel=Kernel(text, "metal", f"int first;\n{text}\nint last;", {}),
        kernel_lines=(2,),
        mismatch=Mismatch(text, (2, 3), "float32", 2, (1, 1), 1.5, 1.0, 1.0, errors),
        script=script,
    )
    rows = (CheckRow("cpu", "match", kernels_run=2), row, CheckRow("tpu", "unavailable"))
    return Check("torch", rows, (Finding("incomplete", 2, text),), (Source("", ((2, text),)),))


def test_text_names_the_line_the_kernel_and_the_worst_element():
    lines = check_text(failed("y")).splitlines()
    assert lines[0] == "Not the same as eager: metal"
    assert "on the device" in lines[2]
    assert "emulated" in lines[3]
    assert "The first kernel that diverges: y" in lines
    at = lines.index("worst element y[1, 1], metal 1.5, eager 1, in float64 1")
    assert lines[at + 1 : at + 3] == ["...", ".##"]


def test_markup_stays_text():
    page = check_html(failed(MARKUP, script=MARKUP))
    assert page.count("<img") == 1  # the picture of the errors
    assert "</script" not in page
    # The message, the cell's line, the kernel's name and line, the output and the finding.
    assert html.unescape(re.sub("<[^>]*>", "", page)).count(MARKUP) == 6


def test_the_link_holds_the_script_unless_it_would_bloat_the_notebook():
    (data,) = re.findall('x-python;base64,([^"]*)', check_html(failed(script="print('é')")))
    assert base64.b64decode(data).decode() == "print('é')"
    page = check_html(failed(script="#" * 10**6))
    assert len(page) < 100_000
    assert "c.rows[1].script" in page
