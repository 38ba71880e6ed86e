"""A finding about an operation names the model's own file and line, once for all of its layers."""

import sys

import pytest

LAYERS = """def mixed(a, b):
    return a * b

def read(a):
    return a * a.sum().item()

def widened(a):
    return a.double()

def scores(q):
    return q @ q.T

def branched(a):
    return a if a.sum() > 0 else -a
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "layers.py").write_text(LAYERS)
    monkeypatch.syspath_prepend(folder)
    yield
    sys.modules.pop("layers", None)


def places(trace, kind):
    """Return the cell's line of each such finding, and the line of `layers.py` that it names."""
    found = [each for each in trace.findings if each.kind == kind]
    return [
        (each.line, int(each.message.rpartition(" (layers.py, line ")[2][:-1])) for each in found
    ]


def test_a_promotion(either_nb):
    either_nb("import layers\nhalf = xp.ones(4, dtype=xp.bfloat16)")
    trace = either_nb("%%trace\n[layers.mixed(half + n, x) for n in range(3)]")
    assert places(trace, "promotion") == [(2, 2)]
    source, line = trace.findings[0].place
    assert dict(trace.sources[source].lines)[line].strip() == "return a * b"


def test_a_break_and_its_wait(torch_nb):
    torch_nb("import layers")
    trace = torch_nb("%%fx\nlayers.read(layers.read(x))")
    assert places(trace, "graph_break") == places(trace, "host_sync") == [(2, 5)]
    assert "The line is in `layers`" in trace.findings[0].message


def test_a_refusal(torch_nb):
    torch_nb("import layers")
    assert places(torch_nb("%%kernels -t metal\nlayers.widened(x)"), "unsupported") == [(2, 8)]


def test_an_intermediate_that_does_not_fit(either_nb):
    either_nb("import layers\nq = xp.ones((2**20, 4))")
    trace = either_nb("%%kernels -t cpu\nlayers.scores(q) @ q")
    assert trace.estimate.fits is False
    assert places(trace, "intermediate") == [(2, 11)]
    trace = either_nb("%%kernels -t cpu\nlayers.scores(q)")
    assert trace.estimate.fits is False
    assert places(trace, "does_not_fit") == [(2, 11)]


def test_where_a_trace_ends(either_nb):
    is_torch = "torch" in either_nb.names
    abstract = "x.to('meta')" if is_torch else "jax.ShapeDtypeStruct((4,), 'float32')"
    either_nb(f"import layers\na = {abstract}")
    assert places(either_nb("%%trace\nlayers.branched(a * 2)"), "incomplete") == [(2, 14)]
