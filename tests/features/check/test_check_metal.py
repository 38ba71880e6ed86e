"""`%%check -t metal`: cases that users of Inductor's Metal back end have hit."""

import os
import subprocess
import sys

import pytest
import torch
import torch._inductor.config  # it reads $CXX once, so before a test changes that
from spare import spare_helper

VERSION = tuple(map(int, torch.__version__.split(".")[:2]))


def row_of(nb, cell, flags=""):
    (row,) = nb(f"%%check -t metal {flags}\n{cell}").rows
    return row


def assert_gives(nb, cell, expected):
    """Eager has the known value, and the kernels have eager's to the last bit."""
    torch.testing.assert_close(nb(cell), expected, rtol=0, atol=0)
    row = row_of(nb, cell, "--rtol 0 --atol 0")
    assert (row.status, row.max_abs_error) == ("match", 0)
    assert row.kernels_run > 0


def test_a_reduction_over_a_broadcast(torch_nb):
    torch_nb("a, b = torch.full((32,), 3.0), torch.ones(64)")
    assert_gives(torch_nb, "(a.view(-1, 1) * b).sum()", torch.tensor(6144.0))


@pytest.mark.torch_release
def test_a_reduction_longer_than_a_threadgroup(torch_nb):
    torch_nb("x = torch.ones(3000)")
    assert_gives(torch_nb, "y = x - x.sum(); y.min(), y.max()", (torch.tensor(-2999.0),) * 2)


def test_padding_bfloat16(torch_nb):
    torch_nb("x = torch.tensor([-1, 0, 2]).bfloat16()")
    assert_gives(
        torch_nb, "F.pad(x.exp(), (0, 2))", torch.tensor([0.3672, 1, 7.375, 0, 0]).bfloat16()
    )


def test_more_tensors_than_metal_has_buffers(torch_nb):
    torch_nb("xs = list(torch.randn(40, 8).unbind())")
    check = torch_nb("%%check -t metal\nsum(xs)")
    assert check.ok or "31" in check.findings[0].message


@pytest.mark.torch_release
def test_the_argmax_of_a_transpose(torch_nb, tmp_path):
    torch_nb("x = torch.zeros(3, 5); x[0, 4] = 1")
    row = row_of(torch_nb, "y = x.t()\ny.argmax()")
    if VERSION >= (2, 16):
        assert row.status == "match"
    elif VERSION <= (2, 13):
        assert (row.status, row.line, row.emulated) == ("mismatch", 3, True)
        assert (row.mismatch.got, row.mismatch.expected) == (4, 12)  # the offset in memory
        lines = row.kernel.text.split("\n")
        assert any("argmax" in lines[n - 1] for n in row.kernel_lines)
        (tmp_path / "repro.py").write_text(row.script)
        done = subprocess.run(
            [sys.executable, tmp_path / "repro.py", "cpu"], capture_output=True, text=True
        )
        if VERSION == (2, 11):  # whose C++ has the same fault
            assert "Expected 12 but got 4" in done.stderr
        elif VERSION == (2, 13):
            assert done.stdout == "It matches on cpu\n", done.stderr
    else:  # the fix came in one of the releases between
        assert row.status == "match" or (row.mismatch.got, row.line) == (4, 3)


@pytest.mark.torch_release
def test_a_result_that_depends_on_inactive_lanes(torch_nb):
    torch_nb("x = -torch.arange(1, 101)")
    check = torch_nb("%%check -t metal\nx.amax()")
    (row,) = check.rows
    assert (row.line, check.ok) == (2, False)
    if VERSION == (2, 11):  # which fills those lanes with zeros
        assert (row.status, row.mismatch.got, row.mismatch.expected) == ("mismatch", 0, -1)
    else:
        assert (row.status, "inactive" in row.message) == ("undefined", True)
    assert any("threadgroup_max" in row.kernel.text.split("\n")[n - 1] for n in row.kernel_lines)


def test_float64_gets_one_line_with_the_name(torch_nb):
    torch_nb("wide = x.double()")
    check = torch_nb("%%check -t metal -t cpu\nwide.sin() + x")
    assert [row.status for row in check.rows] == ["unavailable", "match"]
    assert check.rows[0].message == "Metal has no float64, and `wide` is float64. Use float32."


@pytest.mark.torch_release
def test_branches_whose_kernels_share_a_name(torch_nb):
    cell = "torch.cond(x.sum() > 0, lambda a: a.sin() * w.sum(), lambda a: a.cos(), (x,))"
    kernels = torch_nb(f"%%kernels -t metal\n{cell}").kernels
    grids = {k.ops[-1]: k.launch.grid for k in kernels}
    assert grids.pop("sum") in [(1, 16), (1, 1)]  # a newer torch sums so few in one thread
    assert grids == {"gt": (1,), "mul": (4,), "cos": (4,)}
    row = row_of(torch_nb, cell)
    if len({kernel.name for kernel in kernels}) == 4:
        assert (row.status, row.kernels_run) == ("match", 3)
    else:
        assert row.status == "unavailable"
        assert "two different kernels" in row.message


def test_without_a_compiler(torch_nb, monkeypatch):
    monkeypatch.setitem(os.environ, "CXX", "no-such-compiler")
    with spare_helper():
        row = row_of(torch_nb, "x.sin() * 7")
    assert row.status == "unavailable"
    assert "C++ compiler" in row.message
    assert "\n" not in row.message
