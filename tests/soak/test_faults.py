"""A fault in a cell, or around it, ends that cell and not the notebook's kernel."""

import psutil
import pytest

from soak.kernel import Kernel

SETUP = """
import processes.sitecustomize  # memory is not watched here
%load_ext kernelext
import os, sys, torch, jax, jax.numpy as jnp
from kernelext.features.bench import sampling
sampling.WARM_SECONDS = sampling.SAMPLE_SECONDS = 0.1
torch.set_num_threads(2)
emb, ids = torch.nn.Embedding(10, 64).requires_grad_(False), torch.zeros(64, 128, dtype=torch.long)
x = jnp.ones((8, 8))
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with Kernel(folder / "tmp", folder / "cache") as running:
        running(SETUP)
        yield running


@pytest.mark.torch_release
@pytest.mark.parametrize(
    "cell",
    [
        "emb(bad)",
        "torch.div(ids, 11 - bad, rounding_mode='trunc')",
        "(ids // (11 - bad)).sum() + ids[0, :3] % (11 - bad[40, :3])",
        "torch.fmod(ids, 11 - bad)",
    ],
)
def test_a_kernels_fault_is_the_plain_cells_exception(kernel, cell):
    kernel("bad = ids.clone(); bad[40, 2] = 11")
    plain = kernel.run(cell).error
    outcome = kernel.run(f"%%run_on cpu\nn = 1\n{cell}")
    assert plain and outcome.error == plain
    assert f"----> 3 {cell}" in outcome.traceback
    kernel("bad[40, 2] = 3")
    kernel(f"%%run_on cpu\nn = 1\n{cell}")
    assert kernel.value(f"torch.equal(_, {cell})")


def test_each_timed_run_starts_from_the_same_values(kernel):
    kernel("%%bench\nids.data.add_(1)\nemb(ids)")
    assert kernel.value("ids.sum().item()") == 0


@pytest.mark.parametrize("magic", ["trace", "kernels -t h100", "run_on", "check", "bench"])
@pytest.mark.parametrize("array", ["ids", "x"])
def test_a_shape_error_is_shown_at_its_line(kernel, magic, array):
    outcome = kernel.run(f"%%{magic}\ny = {array} * 2\nz = y @ y[:3]\nz + 1")
    assert outcome.error.startswith(("RuntimeError", "TypeError"))
    assert "----> 3 z = y @ y[:3]" in outcome.traceback
    assert "/kernelext/" not in outcome.traceback and " in cell(" not in outcome.traceback


@pytest.mark.parametrize("array", ["ids", "x"])
def test_an_interrupted_bench_has_a_short_traceback(kernel, array):
    kernel("import signal, itertools\nclock = itertools.count()\nsys.tick = lambda: next(clock)")
    kernel("def late():\n    if sys.tick() == 3: signal.raise_signal(signal.SIGINT)")
    outcome = kernel.run(f"%%bench\nlate()\n{array} + 1")
    assert outcome.error.startswith("KeyboardInterrupt")
    assert "late()" in outcome.traceback and len(outcome.traceback) < 3000


@pytest.mark.jax_release
@pytest.mark.parametrize("magic", ["kernels -t cpu", "run_on"])
def test_an_interrupt_stops_xla(kernel, magic):
    # The interrupt comes once a process has begun to compile.
    kernel("""
import kernelext, psutil, signal, threading, time
kernelext.clear_caches()
def interrupt(main):
    known = psutil.Process().children()
    while not (new := [p for p in psutil.Process().children() if p not in known]):
        time.sleep(0.05)
    time.sleep(2)
    sys.compiler = new[0].pid
    signal.pthread_kill(main, signal.SIGINT)
threading.Thread(target=interrupt, args=[threading.get_ident()]).start()
""")
    outcome = kernel.run(f"%%{magic}\ny = x\nfor _ in range(1200): y = jax.nn.softmax(y) * 2\ny")
    assert outcome.error.startswith("KeyboardInterrupt")
    kernel("%%run_on\nx + 1")
    pid = kernel.value("sys.compiler")
    assert not psutil.wait_procs([p for p in psutil.process_iter() if p.pid == pid], 5)[1]


def test_the_helper_starts_behind_a_random_py_and_a_deleted_folder_is_named(kernel, tmp_path):
    (tmp_path / "random.py").write_text("raise ValueError")
    kernel(
        f"from kernelext.worker import helper; helper.stop(); sys.path.insert(0, {str(tmp_path)!r})"
    )
    kernel(f"os.mkdir(gone := {str(tmp_path / 'gone')!r}); os.chdir(gone); os.rmdir(gone)")
    assert kernel.value("helper.call('random:randrange', 1)") == 0
    outcome = kernel.run("%kernels ids + 1")
    assert outcome.error.startswith("Unavailable: The working folder has been deleted")
    kernel("os.chdir(sys.path.pop(0))")


def test_a_thread_that_counts_loses_nothing_and_jupyters_own_are_no_concern(kernel):
    kernel("""
import threading, time
count, seen, going = 0, [], True
def counter():
    global count
    while going:
        count += 1; seen.append(count); time.sleep(0.001)
(thread := threading.Thread(target=counter)).start()
""")
    kernel("%trace -o a x + 1\n%trace -o b --eager emb(ids)\ngoing = False; thread.join()")
    assert kernel.value("(seen == list(range(1, count + 1)), a.findings + b.findings)") == (
        True,
        (),
    )


@pytest.mark.jax_release
@pytest.mark.parametrize("magic", ["refs", "check", "bench", "run_on"])
def test_an_interrupt_while_jax_holds_a_refs_buffer_keeps_the_ref(kernel, magic):
    # Even to read a Ref, JAX gives its buffer away, and then puts another in its place.
    kernel("""
import signal
ref, hand_back = jax.new_ref(jnp.arange(3.0)), type(x)._replace_with
def interrupted(old, new):
    type(x)._replace_with = hand_back
    signal.raise_signal(signal.SIGINT)
    hand_back(old, new)
type(x)._replace_with = interrupted
""")
    outcome = kernel.run(f"%%{magic}\nref[...] * 2")
    assert outcome.error.startswith("KeyboardInterrupt")
    assert kernel.value("ref[...].tolist()") == [0, 1, 2]
