"""A short day in a real kernel, and what keeps a long one level. benchmarks/soak.py has it all."""

import os
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from jax._src import pjit
from jax._src.interpreters import partial_eval

import kernelext
from kernelext.backends.torch import dynamo
from kernelext.emulators.metal import build, cache
from kernelext.support import disk
from kernelext.support.interrupts import interrupted_safely
from kernelext.worker import Worker, client, process
from soak.day import MAGICS, Day
from soak.kernel import Kernel

# The others compile Inductor's C++, whose headers take a new kernel most of a minute.
QUICK = [name for name in MAGICS if name not in ("run_on, torch", "check, torch", "bench, torch")]
ONE = "kernel void one(device float* a, uint i [[thread_position_in_grid]]) { a[i + 1] = 1; }"
IN_DYNAMOS_IMPORT = """
import signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == "torch._dynamo.variables.builder":
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder())
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("day")
    with Kernel(folder / "tmp", folder / "cache") as kernel:
        yield kernel
    assert not kernel.leftovers()


@pytest.fixture(scope="module")
def started(kernel):
    return Day(kernel, seed=0)


@pytest.fixture
def day(started):
    started.failures.clear()
    yield started
    assert not started.failures, "\n\n".join(started.failures)


def test_an_interrupt_in_the_first_import_leaves_dynamo_usable(day):
    assert day.kernel.value("'torch._dynamo' not in __import__('sys').modules")
    # As a library's code, so that it doesn't count as the user's.
    day.kernel(f"exec({IN_DYNAMOS_IMPORT!r}, {{}})")
    outcome = day.kernel.run("%fx x + 1")
    assert outcome.error.startswith("KeyboardInterrupt") and "_dynamo" not in outcome.traceback
    day.works("fx")


def test_each_magic_is_current_after_an_edit_and_an_interrupt(day):
    for name in sorted(QUICK, key=lambda name: MAGICS[name].uses_helper):
        day.edit()
        if not MAGICS[name].uses_helper:  # which an interrupt would kill, at seconds each
            day.interrupt(name, after=day.random.uniform(0, 0.1))
        day.works(name)


def test_a_killed_helper_and_a_full_disk(day):
    day.works("metal")
    day.edit("scale")
    day.kill_helper("metal")
    day.edit("scale")
    with day.small_files(1000):
        assert "Make room" in day.copes("metal", "a full disk").error
    day.works("metal")
    assert len(day.kernel.leftovers()) == 1  # the present helper's folder


def test_reruns_add_no_widget_file_or_name(day):
    def rerun(times):
        for name in ("jaxpr", "fx", "sparse") * times:
            day.edit("scale")
            day.works(name)
        return {what: count for what, count in day.usage().items() if "MB" not in what}

    first, later = rerun(1), rerun(3)
    first["open files"] += 4  # ipykernel keeps a socket for each thread that has just printed
    assert not {what: count for what, count in later.items() if count > first[what]}


LIBRARY = """
import signal, time
done = []
def work(name):
    signal.raise_signal(signal.SIGINT)
    done.append(name)
class Patch:
    def __enter__(self):
        pass
    def __exit__(self, *_):
        work("in_exit")
class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def in_exit():
    with Patch():
        pass
    time.sleep(600)
def in_finally():
    try:
        pass
    finally:
        if True:
            work("in_finally")
    time.sleep(600)
def in_finalizer():
    Finalized()
    done.append("in_finalizer")
    time.sleep(600)
def swallowed():
    try:
        work("")
    except KeyboardInterrupt:
        done.append("swallowed")
"""


@pytest.mark.parametrize("where", ["in_exit", "in_finally", "in_finalizer", "swallowed"])
def test_an_interrupt_lets_a_library_tidy_up_and_is_never_lost(tmp_path, where):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(LIBRARY)
    library = runpy.run_path(str(folder / "library.py"))
    with pytest.raises(KeyboardInterrupt):
        interrupted_safely(library[where])()
    assert library["done"] == [where]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_users_code_gets_an_interrupt_at_once_and_may_catch_it(either_nb):
    either_nb("import signal")
    either_nb("""
        %%run_on --eager
        try:
            try: pass
            finally: signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            y = x + 1
    """)
    assert either_nb["y"].tolist() == [2, 3, 4, 5]


@pytest.mark.torch_release
def test_edits_never_reach_the_recompile_limit(torch_nb, monkeypatch):
    monkeypatch.setattr(dynamo, "_MOST_ENTRIES", 2)
    monkeypatch.setitem(dynamo._LIMITS, "recompile_limit", 4)
    torch_nb("kept = []")
    with torch.compiler.set_stance("default", force_backend="eager"):
        for n in range(7):
            torch_nb(f"def edited(a): return a + {n}\nkept.append(edited)")
            assert torch_nb("%%run_on cpu -o run\nedited(x)")[0] == 1 + n
            assert torch_nb["run"].compile_seconds and not torch_nb["run"].findings


@pytest.mark.jax_release
def test_a_trace_leaves_nothing_in_jaxs_caches(jax_nb):
    jax_nb("f = jax.jit(lambda a: jnp.sin(a @ w))\n%jaxpr f(x)")
    caches = partial_eval.trace_to_jaxpr, pjit._infer_params_cached
    before = [each.cache_info().misses for each in caches]
    jax_nb("%jaxpr f(x)")
    assert [each.cache_info().misses for each in caches] == before


@pytest.mark.jax_release
def test_the_first_trace_recompiles_nothing_of_the_users():
    script = (
        "import jax, kernelext; traces = []; f = jax.jit(lambda a: traces.append(a) or a)\n"
        "f(1.0); x = jax.numpy.ones(2)\n"
        "for name in 'jaxpr', 'kernels', 'run_on', 'check':\n"
        "    getattr(kernelext, name)(jax.numpy.sin, x)\n"
        "f(1.0); print(len(traces))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_the_helper_writes_to_a_private_folder_that_goes_with_it():
    worker = Worker({})
    folder = Path(worker.call("tempfile:gettempdir"))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert Path(worker.call("os:getenv", "TORCHINDUCTOR_CACHE_DIR")).parent == folder
    worker.stop()
    assert not folder.exists()


def test_that_folder_goes_when_the_notebook_is_killed():
    script = (
        "import os; from kernelext.worker import helper\n"
        "print(helper.call('os:getpid'), helper.call('tempfile:gettempdir'), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as notebook:
        pid, folder = notebook.stdout.readline().strip().split(" ", 1)
        child = psutil.Process(int(pid))
        notebook.kill()
    psutil.wait_procs([child], timeout=5)
    assert not Path(folder).exists()


@pytest.mark.parametrize("bound", ["MOST_MEMORY", "MOST_ON_DISK"])
def test_a_helper_that_outgrows_a_bound_is_replaced(monkeypatch, bound):
    monkeypatch.setattr(client, "REVIEW_SECONDS", 0)
    worker = Worker({})
    Path(worker.call("tempfile:gettempdir"), "built").write_text("code")
    first = worker.call("os:getpid")
    assert worker.pid == first
    monkeypatch.setattr(process, bound, 1)
    assert worker.call("os:getpid") == first and not psutil.pid_exists(first)


def test_two_notebooks_build_in_one_cache(tmp_path):
    tools = build.Toolchain(build.toolchain().compiler, tmp_path)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(tools.kernels, [ONE, ONE])
    assert first == second and list(tmp_path.iterdir()) == [first[0].parent]


def test_the_cache_is_private_and_drops_only_abandoned_builds(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    for name in ("building-now", "building-killed", "notes"):
        (tmp_path / name).mkdir()
    for name in ("building-killed", "notes"):
        os.utime(tmp_path / name, (0, time.time() - 3600))
    cache.entry(tmp_path, "key", lambda folder: (folder / "f").write_text("code"))
    disk.clear(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"building-now", "notes"}
    assert tmp_path.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(kernelext.Unavailable, match="is another user's"):
        cache.entry(tmp_path, "key", print)


def test_clearing_empties_every_cache_and_results_stay_usable(day):
    day.works("metal")
    day.works("run_on, jax")
    day.kernel("import kernelext; kernelext.clear_caches()")
    assert not list(day.kernel.cache.glob("metal/*/a.out")) and not day.kernel.leftovers()
    day.kernel("scaled(out := torch.ones(1))")
    assert day.kernel.value("out.tolist()") == [day.values["scale"]]
    day.works("run_on, jax")
    assert day.kernel.value("r.compile_seconds") > 0


def test_a_fault_finds_its_line_after_another_notebook_has_cleared_the_cache(day):
    day.kernel(f"%%metal\n{ONE}")
    disk.clear(day.kernel.cache / "metal")
    assert "Line 2, in one" in day.kernel.run("one(torch.ones(2))").error
