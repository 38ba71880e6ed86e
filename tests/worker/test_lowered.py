"""The programs that are kept on disk, for a notebook that has been restarted."""

import errno
from pathlib import Path

import pytest
from soak.kernel import Kernel

import kernelext
from kernelext.support import caches, disk, lowered
from kernelext.worker import helper

SETUP = """
%load_ext kernelext
import jax.numpy as jnp, torch
from kernelext.backends.jax.xla.lowering import Lowering
from kernelext.worker import helper
x, y = torch.ones(8, 8), jnp.ones((8, 8))
def shown(trace):
    stages = [(s.text, {n: [o.op for o in os] for n, os in s.links.items()}) for s in trace.stages.values()]
    return stages, [(k.name, k.text, k.lines) for k in trace.kernels], trace.estimate.peak_bytes
"""
CELLS = {
    "a": "%%trace -o a -t metal\nz = (x @ x).relu()\nz.sum(0) + torch.tensor([1.0, 2] * 4);",
    "b": "%%trace -o b -t cpu\nz = jnp.tanh(y @ y)\nz.sum(0);",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELEXT_CACHE", str(tmp_path))
    monkeypatch.setenv(lowered.SWITCH, "1")
    caches.clear_all()
    return tmp_path / "lowered"


def test_a_restarted_kernel_shows_the_same_without_a_compiler(tmp_path):
    shown = []
    for before in "", "helper.call = Lowering.run_xla = lambda *a, **k: 1 / 0":
        with Kernel(tmp_path / "tmp", tmp_path / "cache") as kernel:
            kernel(SETUP + before)
            shown.append([kernel(cell) or kernel.value(f"shown({n})") for n, cell in CELLS.items()])
    assert shown[0] == shown[1] and "ipykernel" not in repr(shown)


def test_what_changes_the_code_is_lowered_anew(torch_nb, folder, monkeypatch):
    def text(cell="%%kernels -t metal\n(w @ w).sin() * 2"):
        caches.clear_all()
        return [kernel.text for kernel in torch_nb(cell).kernels], len(list(folder.iterdir()))

    first, count = text()
    assert text() == (first, count)
    assert "3.0" in text("%%kernels -t metal\n(w @ w).sin() * 3")[0][-1]
    assert text("%%kernels -t cpu\n(w @ w).sin() * 2")[0] != first
    with torch_nb["torch"]._inductor.config.patch({"size_asserts": False}):
        assert text()[1] == count + 3
    monkeypatch.setattr(lowered, "_installation", lambda: "another release")
    assert text() == (first, count + 4)
    monkeypatch.setitem(helper.environment, "TRITON_DEBUG", "1")
    assert text() == (first, count + 5)


def test_jax_settings_and_constants_are_part_of_the_key(jax_nb, folder):
    def hlo(cell):
        caches.clear_all()
        return jax_nb(f"%%kernels -t cpu\n{cell}").stages["hlo"].text

    assert "2" in hlo("x * 2") and "constant(3)" in hlo("x * 3")
    assert hlo("x * 2") and len(list(folder.iterdir())) == 2
    with jax_nb["jax"].default_matmul_precision("highest"):
        assert "highest" in hlo("w @ w")
    assert "highest" not in hlo("w @ w")


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:99] + b"\0\1" + b[101:], lambda b: b""]
)
def test_a_damaged_entry_is_made_again(jax_nb, folder, damage):
    first = jax_nb("%%kernels -t cpu\nx.sum()").kernels[0].text
    (file,) = folder.glob("*/*")
    file.write_bytes(damaged := damage(file.read_bytes()))
    caches.clear_all()
    assert jax_nb("%%kernels -t cpu\nx.sum()").kernels[0].text == first
    assert file.read_bytes() != damaged


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_folder_that_cant_be_written_is_reported_once(jax_nb, folder, monkeypatch, capsys, fault):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(Path, "write_bytes", write)
    else:
        folder.touch()
    assert all(jax_nb(f"%%kernels -t cpu\nx * {n}").kernels for n in (2, 3))
    (said,) = capsys.readouterr().err.splitlines()
    assert f"can't keep lowered programs in {folder}" in said
    assert not list(folder.glob("*"))


def test_the_folder_is_bounded_keeps_no_failure_and_can_be_cleared(folder, monkeypatch):
    monkeypatch.setattr(disk, "MOST_BYTES", 2**19)  # which is room for four
    for n in range(6):
        assert lowered.get(bytes(n), {}, lambda n=n: n) == n
    assert len(list(folder.iterdir())) == 4
    assert lowered.get(bytes(5), {}, lambda: None) == 5
    assert lowered.get(b"failing", {}, lambda: "failed", lambda _: False) == "failed"
    assert lowered.get(b"failing", {}, lambda: "mended") == "mended"
    monkeypatch.setattr(helper, "stop", lambda: None)  # the other tests share it
    kernelext.clear_caches()
    assert not list(folder.iterdir())
