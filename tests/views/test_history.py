"""What the history keeps, and how the dashboard shows it."""

import gc
import html
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
from made_up import MARKUP, Compiler, make_trace
from traitlets import TraitError

import kernelext
from kernelext.features.dashboard import memory
from kernelext.features.dashboard.history import MOST_ENTRIES, MOST_OF_A_CELL, history
from kernelext.views.dashboard import static

EYE = "s = %sparse np.eye({})"


@pytest.fixture(autouse=True)
def run(nb):
    """Runs a cell with that id, in a notebook whose history starts empty."""
    nb("import kernelext, numpy as np")
    history.clear()

    def run(cell, cell_id=None):
        nb.shell.run_cell(cell, store_history=True, cell_id=cell_id).raise_error()

    return run


@pytest.fixture
def board():
    widget = kernelext.dashboard().widget()
    yield widget
    widget.close()


def by_cell():
    cells = {}
    for entry in kernelext.dashboard().entries:
        cells.setdefault(entry.cell, []).append(entry.number)
    return list(cells.values())


def words(page):
    return html.unescape(re.sub("<style>.*?</style>|<[^>]*>", "", page, flags=re.DOTALL))


def test_magics_and_functions_are_recorded_once_whether_shown_or_bound(jax_nb):
    jax_nb("%%trace\nx + 1")
    jax_nb("t = %jaxpr x @ w\n%run_on -o r cpu x + 1\n%op -o o add\n%dashboard -o d")
    jax_nb("k = kernelext.trace(jnp.sin, x); kernelext.run_on(jnp.sin, x); kernelext.op('sin')")
    jax_nb("kernelext.recompiles(jnp.sin, x)\n%op")
    entries = jax_nb["d"].entries
    assert " ".join(e.magic for e in entries) == (
        "trace jaxpr run_on op trace run_on op recompiles op"
    )
    assert [e.result for e in entries[1:5]] == [jax_nb[name] for name in "trok"]
    assert by_cell() == [[1], [2, 3, 4], [5, 6, 7], [8, 9]]


def test_the_cell_id_decides_whose_history_a_result_is_in(run):
    run(EYE.format(2), "a")
    run(EYE.format(2), "b")
    run("kernelext.sparse(np.ones((3, 3)), text=True).nnz", "a")
    assert by_cell() == [[1, 3], [2]]


def test_without_ids_an_edited_cell_is_told_from_another(jax_nb):
    jax_nb("%%trace\nh = jnp.tanh(x @ w)\n(h * h).sum()")
    jax_nb("%%trace\njnp.cumsum(x)")
    jax_nb("%%trace\nh = jnp.sin(x @ w)\n(h * h).sum()")
    jax_nb("%%trace\nw.T")
    assert by_cell() == [[1, 3], [2], [4]]


def test_a_loop_pushes_out_only_its_own_results_and_the_whole_is_bounded(run, capsys):
    run(EYE.format(2), "first")
    run("for n in range(50): kernelext.sparse(np.eye(2))", "loop")
    assert by_cell() == [[1], list(range(52 - MOST_OF_A_CELL, 52))]
    for n in range(MOST_ENTRIES):
        run("s = kernelext.sparse(np.eye(2))", f"cell {n}")
    assert [each for [each] in by_cell()] == list(range(52, 152))
    run("%dashboard")
    assert "51 older results dropped. The history keeps 100" in capsys.readouterr().out


def test_the_history_keeps_no_array_alive(either_nb):
    either_nb("big = x * 3\n%trace -o t big @ w\n%run_on -o r cpu --eager big + 1;\nn = 1")
    either_nb("kernelext.sparse(big), kernelext.trace(xp.sin, big);")
    alive = weakref.ref(either_nb.names.pop("big"))
    gc.collect()
    assert alive() is None
    assert len(history.entries) == 4


def test_a_layout_that_borrows_its_array_goes_with_the_notebooks_last_name_for_it(board):
    array = np.ones((2100, 1024))
    layout, alive = kernelext.sparse(array), weakref.ref(array)
    assert history.entries[0].result is layout
    del array, layout
    gc.collect()
    assert alive() is None
    board.selection = {"entries": [1]}
    assert "shape=(2100, 1024)" in board.view.html
    assert "Run its cell again" in board.view.html


def test_unloading_clears_it(run):
    run(EYE.format(2))
    run("%reload_ext kernelext")
    assert repr(kernelext.dashboard()) == "Dashboard(0 results from 0 cells)"


def test_the_text_has_each_run_with_the_line_that_changed(run, nb, capsys):
    run("n = 2\n" + EYE.format("n"), "a")
    run("n = 3\n" + EYE.format("n"), "a")
    run("%dashboard --text")
    devices, tally, cell = capsys.readouterr().out.split("\n\n")
    assert re.match(r"host \(\d+ CPUs\): [\d.]+ .B of [\d.]+ .B · this kernel", devices)
    assert tally == "2 results from 1 cell"
    assert cell.splitlines() == [
        "   1 | n = 3",
        "   2 | s = %sparse np.eye(n)",
        f"  #2 · In [{nb.last_number - 1}] · sparse · numpy array · 3 \u00d7 3 float64",
        "      line 1: n = 3",
        f"  #1 · In [{nb.last_number - 2}] · sparse · numpy array · 2 \u00d7 2 float64",
    ]


def test_markup_stays_text(run):
    run(f"a = 1 # {MARKUP}\n{EYE.format(2)}", "a")
    run(f"a = 2 # {MARKUP}\n{EYE.format(2)}", "a")
    history.record(make_trace(note=MARKUP), MARKUP)
    devices = [memory.Memory(MARKUP, MARKUP, note=MARKUP)]
    for page in (static.static_html(devices), static.live_html(devices, [1], False)):
        assert "<img" not in page and "</script" not in page
        assert words(page).count(MARKUP) == 6


def test_it_is_redrawn_once_after_a_cell_and_computes_no_stage(run, nb, board):
    drawn, compiler = [], Compiler()
    board.on_news = lambda: drawn.append(words(board.static()))
    history.record(make_trace(compiler), "trace")  # as from a button's callback
    run("for n in range(5): kernelext.sparse(np.eye(2))")
    run("n = 1")
    assert [page.partition(" from")[0] for page in drawn] == ["1 result", "6 results"]
    assert compiler.asked == []
    board.close()
    run(EYE.format(2))
    assert len(drawn) == 2


def test_an_entry_opens_in_its_view_and_others_go_side_by_side(run, board):
    run(f"{EYE.format(2)}\n{EYE.format(3)}")
    board.selection = {"entries": [2]}
    first = board.view
    assert first._result.shape == (3, 3)
    board.selection = {"entries": [1, 2]}
    assert first.comm is None
    assert [side.children[1]._result.shape for side in board.view.children] == [(2, 2), (3, 3)]
    run("%reload_ext kernelext")
    assert (board.selection, board.view) == ({}, None)


def test_two_traces_are_compared_and_that_is_no_new_result(jax_nb, board, tmp_path):
    jax_nb("%trace jnp.sin(x)").save(tmp_path / "a.json")
    kernelext.irdiff(kernelext.load(tmp_path / "a.json"), jax_nb("%trace jnp.sin(x) + x"))
    board.selection = {"entries": [1, 3]}
    assert [pair.after.op for pair in board.view._diff.added] == ["add"]
    assert [entry.magic for entry in history.entries] == ["trace", "load", "trace", "irdiff"]
    assert "before → after · 1 added" in words(board.static())


def test_a_diff_is_kept_however_many_bytes_it_counts(jax_nb):
    jax_nb("big = jax.ShapeDtypeStruct((2**24,), 'float32')")
    traces = jax_nb("%trace jnp.sin(big)"), jax_nb("%trace jnp.sin(big) * 2")
    assert kernelext.irdiff(*traces, kernels=False).nbytes == 2**27
    gc.collect()
    assert len(history.entries[-1].result.added) == 1


def test_two_timings_are_compared_above_their_own_views(jax_nb, board):
    jax_nb("a = %bench -d cpu jnp.sin(x)\nb = %bench -d cpu jnp.sin(x) + x")
    board.selection = {"entries": [1, 2]}
    comparison, sides = board.view.children
    assert "Time" in words(comparison.static()) and "A · #1" in words(comparison.static())
    assert len(sides.children) == 2


def test_traces_of_two_frameworks_go_side_by_side_with_the_reason(jax_nb, board):
    jax_nb("import torch\nt = torch.ones(2)")
    jax_nb("a = %trace x + 1\nb = %trace t + 1")
    board.selection = {"entries": [1, 2]}
    reason, sides = board.view.children
    assert "no operations in common" in reason.html
    assert [side.children[1]._trace.framework for side in sides.children] == ["jax", "torch"]


@pytest.mark.parametrize(
    ("selection", "message"),
    [({"entries": [9]}, "no entry 9. The latest is 1"), ({"entries": 1}, "The selection is")],
)
def test_a_wrong_selection_is_refused_and_changes_nothing(run, board, selection, message):
    run(EYE.format(2))
    board.selection = {"entries": [1]}
    with pytest.raises(TraitError, match=message):
        board.selection = selection
    assert board.selection == {"entries": [1]} and board.view.comm is not None


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo '0, 1024, 81559, NVIDIA H100, PCIe'", ("NVIDIA H100, PCIe", 2**30, 81559 * 2**20)),
        ("echo '0, [N/A], [N/A], NVIDIA GB10'", ("NVIDIA GB10", None, None)),
        ("echo 'No driver'; exit 9", ("could not be read", None, None)),
    ],
)
def test_a_gpu_is_read_from_its_drivers_tool(tmp_path, monkeypatch, script, expected):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    gpu = kernelext.dashboard().devices[1]
    assert (gpu.description, gpu.used, gpu.total) == expected
    assert ("No driver" in gpu.note) == ("exit" in script)


def test_jaxs_arrays_are_counted(jax_nb):
    def used():
        gc.collect()
        return next(each.used for each in memory.survey() if each.name == "JAX cpu")

    before = used()
    jax_nb("big = jax.device_put(np.ones(1000, 'f4'))")
    assert used() - before == 4000


def test_looking_imports_and_starts_no_framework():
    code = (
        "import sys, kernelext; kernelext.dashboard().widget()\n"
        "assert not {'jax', 'torch'} & set(sys.modules)\n"
        "import jax; kernelext.dashboard().widget(); jax.config.update('jax_num_cpu_devices', 3)\n"
        "print(len(jax.devices('cpu')))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


@pytest.mark.cuda
def test_torch_memory_on_the_gpu():
    import torch

    held = torch.ones(2**20, device="cuda")
    [row] = [each for each in memory.survey() if each.name == "PyTorch cuda:0"]
    assert held.nbytes <= row.used < row.total
