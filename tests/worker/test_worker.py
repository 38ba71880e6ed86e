"""The helper process: crashes, interrupts, and its end."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from kernelext import Unavailable
from kernelext.support import progress
from kernelext.worker import Worker, helper


@pytest.fixture
def worker():
    worker = Worker({})
    yield worker
    worker.stop()


def test_a_crash_is_reported_and_the_next_request_works(worker):
    first = worker.call("os:getpid")
    assert first != os.getpid()
    with pytest.raises(Unavailable, match="killed by SIGABRT. Your notebook is unharmed"):
        worker.call("os:abort")
    assert worker.call("os:getpid") != first


def test_an_exception_is_one_line_and_keeps_the_process(worker):
    first = worker.call("os:getpid")
    with pytest.raises(Unavailable) as caught:
        worker.call("math:sqrt", "four")
    assert str(caught.value) == "TypeError: must be real number, not str"
    assert worker.call("os:getpid") == first


@pytest.mark.parametrize("how", ["interrupt", "stop button"])
def test_stopping_kills_it(worker, how):
    pid, cancelled = worker.call("os:getpid"), threading.Event()
    stop = cancelled.set if how == "stop button" else lambda: os.kill(os.getpid(), signal.SIGINT)
    threading.Timer(0.2, stop).start()
    with pytest.raises(KeyboardInterrupt), progress.watching(print, cancelled):
        worker.call("time:sleep", 600)
    assert not psutil.pid_exists(pid)
    assert worker.call("math:sqrt", 4) == 2


def test_it_goes_when_the_notebook_is_killed_even_if_busy():
    script = (
        "import os; from kernelext.worker import helper\n"
        "print(helper.call('os:getpid'), flush=True); helper.call('time:sleep', 600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as notebook:
        process = psutil.Process(int(notebook.stdout.readline()))
        notebook.kill()
    psutil.wait_procs([process], timeout=5)
    assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_it_sees_no_gpu():
    assert helper.call("os:getenv", "CUDA_VISIBLE_DEVICES") == ""


def test_an_unchanged_graph_is_lowered_once_and_a_killed_helper_comes_back(torch_nb):
    first = torch_nb("%%kernels -t cpu\nx.sinh()")
    os.kill(helper.pid, signal.SIGKILL)
    psutil.Process(helper.pid).wait()
    dead = helper.pid
    moved = torch_nb("%%trace -t cpu\n\nx.sinh()")
    assert [kernel.text for kernel in moved.kernels] == [kernel.text for kernel in first.kernels]
    assert moved.kernels[0].lines == (3,)
    assert helper.pid == dead
    assert torch_nb("%kernels -t cpu x.cosh()").kernels[0].ops == ("cosh",)


def test_windows_gets_one_line(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    with pytest.raises(Unavailable, match="On Windows, run Jupyter in WSL"):
        Worker({}).call("os:getpid")
