"""Several targets are lowered side by side, in further helper processes."""

import os
import signal
from unittest import mock

import pytest

from kernelext.support import caches
from kernelext.worker import helper, lanes

CELL = "%%kernels -t cpu -t metal\n(w @ w).cos().sum(0)"


@pytest.fixture
def lane(monkeypatch):
    monkeypatch.setattr(lanes, "_available", lambda wanted: lanes._lanes[: min(wanted, 1)])
    lanes.stop()
    yield lanes._lanes[0]
    lanes.stop()


def lowered(nb):
    """Return the kernels of both targets, and the targets that the usual helper lowered."""
    caches.clear_all()
    with mock.patch.object(helper, "call", wraps=helper.call) as call:
        trace = nb(CELL)
    texts = [[(k.text, k.lines) for k in each.kernels] for each in (trace, *trace.beside)]
    return texts, [each.args[2].name for each in call.call_args_list]


def test_a_large_graphs_second_target_gets_a_process_of_its_own(torch_nb, lane, monkeypatch):
    alone, targets = lowered(torch_nb)
    assert targets == ["cpu", "metal"] and lane.pid is None  # it is too small to be worth one
    monkeypatch.setattr(lanes, "LARGE", 1)
    assert lowered(torch_nb) == (alone, ["cpu"]) and lane.pid not in (None, helper.pid)

    def dying(*request, usual=lane.call):
        return usual("os:kill", lane.pid, signal.SIGKILL)

    monkeypatch.setattr(lane, "call", dying)
    assert lowered(torch_nb) == (alone, ["cpu", "metal"])


@pytest.mark.parametrize(
    ("cores", "gibibytes", "count"), [(1, 64, 0), (8, 3, 0), (8, 6, 2), (8, 64, 3)]
)
def test_cores_and_memory_limit_the_processes(monkeypatch, cores, gibibytes, count):
    lanes.stop()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(
        lanes.psutil, "virtual_memory", lambda: mock.Mock(available=gibibytes * 2**30)
    )
    assert len(lanes._available(5)) == count
