"""The arithmetic of timing, on made-up samples: how often to run, and whose time it is."""

import types

import pytest

from kernelext.features.bench import attribution, sampling
from kernelext.features.bench.subject import Subject
from kernelext.model import Kernel, Origin
from kernelext.model.bench import Bench, BenchRow, KernelTime, Peaks, Profile
from kernelext.model.estimate import Estimate
from kernelext.model.source import Place
from kernelext.support import timer, wording
from kernelext.views.bench import words


def measured(monkeypatch, call, wait=0.0, compiles=0.0):
    """On a clock that only the subject moves. The first call also compiles."""
    clock = types.SimpleNamespace(now=0.0, calls=0, compiled=0.0)
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def run():
        clock.now += call + compiles - clock.compiled
        clock.calls, clock.compiled = clock.calls + 1, compiles

    def finish(_):
        clock.now += wait

    subject = Subject(run, finish, lambda: False, lambda: None, True, lambda: clock.compiled)
    return sampling.measure(subject, "compiled", "cpu:0", "it", []), clock.calls


def test_waiting_counts_and_compiling_does_not(monkeypatch):
    row, calls = measured(monkeypatch, 0.001, wait=0.009, compiles=30)
    assert (row.median, row.dispatch, row.compile_seconds) == pytest.approx((0.01, 0.001, 30))
    assert 50 <= row.runs < calls - 5  # the rest warmed it up
    assert not list(sampling.doubts([row], None))


def test_a_minute_per_run_runs_once(monkeypatch):
    row, calls = measured(monkeypatch, 60, compiles=5)
    assert (calls, row.runs, row.median) == (1, 1, 60)
    assert [finding.kind for finding in sampling.doubts([row], None)] == ["few_runs"]


def test_seconds_per_run_get_fewer_runs(monkeypatch):
    assert measured(monkeypatch, 1)[0].runs == 5
    assert measured(monkeypatch, 6)[0].runs == 2


def test_noise_names_its_rows():
    calm, noisy = (
        BenchRow("eager", "cpu:0", 1, (1, 1 + 0.05), 9, 0),
        BenchRow("compiled", "cpu:0", 1, (1, 1 + 0.3), 9, 0),
    )
    [finding] = sampling.doubts([calm, noisy], None)
    assert finding.kind == "noise"
    assert "compiled on cpu:0" in finding.message and "eager" not in finding.message


def test_overlapping_kernels_share_the_time():
    spans = [("a", 0, 4), ("b", 2, 4), ("c", 6, 7), ("d", 7, 7)]
    assert attribution.shared(spans) == [("a", 3), ("b", 1), ("c", 1), ("d", 0)]


def test_namesakes_are_told_apart_by_turn_or_not_at_all():
    launches = [("mm", 1), ("loop", 2), ("mm", 3), ("loop", 4), ("mm", 5), ("other", 6)]
    assert attribution.assign(launches, {"mm": [0, 1, 0], "loop": [2]}) == {
        0: [1, 5],
        1: [3],
        2: [2, 4],
    }
    assert attribution.assign(launches, {"mm": [0, 1]}) == {}


def test_lines_and_bounds_worked_by_hand():
    origins = [Origin(at, (Place(0, line),)) for at, line in enumerate((2, 2, 3))]

    def timed(origins, flops, seconds):
        sizes = {"bytes_read": 60, "bytes_written": 40, "flops": flops}
        return KernelTime(Kernel("k", "cpp", "", {}, tuple(origins), **sizes), seconds, 2)

    kernels = timed(origins, 900, 6), timed(origins[2:], 1100, 2), timed((), None, 1)
    trace = types.SimpleNamespace(costs=types.SimpleNamespace(work={}))  # so all weigh the same
    profile = Profile("cpu:0", trace, kernels, 1, Peaks(1000, 100, "float32"))
    assert (profile.lines, profile.total) == ({2: 4, 3: 4, None: 1}, 10)
    assert [profile.bound(each) for each in kernels] == ["memory", "arithmetic", None]
    assert (kernels[1].flops_per_second, kernels[1].bytes_per_second) == (1100, 100)


@pytest.mark.parametrize(
    ("compiled", "spread", "expected"),
    [
        (0.5, 0, "Compiled is 2.0"),
        (4, 0, "Eager is 4.0"),
        (0.99, 0, "Compiled and eager are too close"),
        (0.8, 0.5, "Compiled and eager are too noisy"),
        (0.2, 0.2, "Compiled is faster on cpu:0, but the runs are too noisy"),
    ],
)
def test_the_verdict(compiled, spread, expected):
    rows = (
        BenchRow("eager", "cpu:0", 1, (1, 1), 9, 0),
        BenchRow("compiled", "cpu:0", compiled, (compiled, compiled + spread), 9, 1),
    )
    assert words.verdict(Bench("jax", rows, ())).startswith(expected)
    assert ["noisy" in cell for cell in words.columns(Bench("jax", rows, ()))["spread"]] == [
        *(False, spread > 0)
    ]


@pytest.mark.parametrize(("profiled", "expected"), [(0.9, "too noisy"), (3.5, "Eager is 4.0")])
def test_a_much_faster_profile_shows_that_the_timing_was_disturbed(profiled, expected):
    modes = {"eager": 1, "compiled": 4}
    rows = tuple(BenchRow(mode, "cpu:0", s, (s, s), 9, 0) for mode, s in modes.items())
    profile = Profile("cpu:0", None, (KernelTime(None, profiled, 1),), 0, None)
    assert expected in words.verdict(Bench("jax", rows, (), profiles=(profile,)))
    assert [f.kind for f in attribution.gaps(profile, rows[1])] == ["noise"] * (profiled < 1)


def test_units():
    assert [wording.duration(s) for s in (61.23, 0.9999, 0.01234, 2.5e-7)] == [
        *("61.2 s", "1.00 s", "12.3 ms", "0.25 µs")
    ]
    assert [wording.quantity(n, "B") for n in (0, 999, 999_900, 2.5e12)] == [
        *("0 B", "999 B", "1.00 MB", "2.50 TB")
    ]


def test_an_estimate_has_a_column_of_its_own():
    estimate = Estimate(0.038, 0.033, 0.046, "memory", (), {}, 1, 2, True, {}, "")
    rows = (
        BenchRow("eager", "cuda:0", 0.05, (0.05, 0.05), 9, 0),
        BenchRow("compiled", "cuda:0", 0.04, (0.04, 0.04), 9, 1, estimate=estimate),
    )
    columns = words.columns(Bench("torch", rows, ()))
    assert columns["median"] == ["50.0 ms", "40.0 ms"]
    assert columns["estimate"] == ["", "about 38 ms (33 to 46)"]
    assert "estimate" not in words.columns(Bench("torch", rows[:1], ()))
