"""`%sparse --bench`. No test depends on a measured time."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from jax import numpy as jnp
from jax.experimental import sparse as js

from kernelext import sparse
from kernelext.features.sparse import bench
from kernelext.model.sparse.timings import Measured, Recommendation, Timing
from kernelext.views.sparse.answers import summary
from kernelext.views.sparse.static import layout_html, layout_text

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DENSE = np.kron([[1, 0, 2], [0, 3, 0]], [[1, 2], [0, 4]]).astype(np.float32)
ARRAYS = {
    "numpy": lambda: DENSE,
    "scipy coo": lambda: scipy.sparse.coo_matrix(DENSE),
    "scipy dok": lambda: scipy.sparse.dok_array(DENSE),
    "scipy bsr": lambda: scipy.sparse.bsr_array(DENSE, blocksize=(2, 3)),
    "torch dense": lambda: torch.tensor(DENSE, requires_grad=True),
    "torch coo": lambda: torch.tensor(DENSE).to_sparse(),
    "torch csc": lambda: torch.tensor(DENSE).to_sparse_csc(),
    "torch bsr": lambda: torch.tensor(DENSE).to_sparse_bsr((2, 3)),
    "jax dense": lambda: jnp.asarray(DENSE),
    "jax padded bcoo": lambda: js.BCOO.fromdense(DENSE, nse=12),
    "jax padded coo": lambda: js.COO.fromdense(DENSE[::-1], nse=12),
    "jax csc": lambda: js.CSC.fromdense(DENSE),
}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS_EACH", 0)
    monkeypatch.setattr(bench, "SECONDS", 3600)


def by_format(layout):
    return {timing.format: timing for timing in layout.timings}


@pytest.mark.parametrize("name", ARRAYS)
def test_what_is_timed_is_the_same_matrix(name):
    array = ARRAYS[name]()
    timed = bench.timed_matrix(array, sparse(array))
    expected = DENSE[::-1] if name == "jax padded coo" else DENSE
    for format in set(timed.formats) - {sparse(array).format} | {"csr"}:
        converted = timed.converter(format, 2 * (format in ("bsr", "bsc")))()
        if name.startswith("torch"):  # it can't multiply every layout
            product = converted.to_dense()
        else:
            product = timed.multiply(converted, timed.dense(np.eye(6)))
        np.testing.assert_array_equal(product, expected, format)


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("scipy coo", ["coo", "csr", "csc", "bsr 2x2", "dense", "dia", "lil", "dok"]),
        ("torch coo", ["coo", "csr", "dense", "bsr 2x2", "csc", "bsc 2x2"]),
        ("jax padded bcoo", ["bcoo", "bcsr", "dense", "csr", "coo", "csc"]),
    ],
)
def test_each_format_has_times_or_a_reason(name, formats):
    layout = sparse(ARRAYS[name](), bench=True)
    assert list(by_format(layout)) == formats
    assert layout.timings[0].conversion == 0
    for timing in layout.timings:
        assert (None in (timing.conversion, timing.matvec, timing.matmat)) == bool(timing.skipped)
    assert not any(by_format(layout)[format].skipped for format in ("coo", "csr", "dense"))
    assert [each.product for each in layout.recommendations] == ["matvec", "matmat"]
    for view in (layout_text(layout), layout_html(layout), str(summary(layout))):
        assert all(words in view for words in ("Median times", "For vectors", "other formats"))


def test_the_recommendation():
    own, near = Timing("coo", 0, 5e-3, 10e-3), Timing("csc", 1e-3, 4e-3, 9.5e-3)
    measured = Measured("", 32, (own, near, Timing("csr", 10e-3, 1e-3, None, "can't multiply")))
    # Each product saves 4 ms of the 10 that converting took. A gain of 5% is noise.
    assert measured.recommendations == (
        Recommendation("matvec", "csr", 5.0, 3),
        Recommendation("matmat", "coo", 1.0, None),
    )
    assert "5.0 times as fast, which pays after 3 products" in measured.table().notes[0]
    unusable = Measured("", 32, (Timing("bsc", 0, skipped="can't multiply"), near))
    assert unusable.recommendations[0] == Recommendation("matvec", "csc", None, None)


def test_formats_that_would_be_huge_are_never_built():
    n = 100_001
    matrix = scipy.sparse.csr_array((np.ones(n), (np.arange(n), np.arange(n)[::-1])))
    timings = by_format(sparse(matrix, bench=True))
    assert timings["dense"].skipped == timings["dia"].skipped == "it would take 80 GB"
    assert "no square block" in timings["bsr"].skipped
    assert "Python objects" in timings["dok"].skipped


def test_nothing_more_starts_once_time_is_up(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS", -1)
    own, *others = sparse(ARRAYS["scipy coo"](), bench=True).timings
    assert own.matvec is not None
    assert all("ran out" in timing.skipped for timing in others)


def _torch_csr(pointers, columns):
    return torch.sparse_csr_tensor(pointers, columns, [1.0, 2.0], (2, 2), check_invariants=False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: _torch_csr([0, 1, 2], [0, 10**9]), "could crash"),
        (lambda: _torch_csr([0, 9, 2], [0, 1]), "could crash"),
        (lambda: _torch_csr([0, 2, 2], [1, 0]), "could crash"),
        (lambda: scipy.sparse.csr_array(([1.0], [99], [0, 1, 1]), (2, 2)), "could crash"),
        (lambda: np.ones((2, 2, 2)), "one matrix"),
        (lambda: np.zeros((2, 2)), "no entries"),
    ],
)
def test_an_unfit_array_never_reaches_its_framework(make, words, monkeypatch):
    monkeypatch.delattr(bench, "timed_matrix")
    layout = sparse(make(), bench=True)
    assert layout.timings == layout.recommendations == ()
    assert layout.findings[-1].kind == "unavailable"
    assert words in layout.findings[-1].message


def test_a_type_that_the_framework_refuses():
    timings = by_format(sparse(torch.eye(4, dtype=torch.bool).to_sparse(), bench=True))
    assert timings["csr"].skipped.startswith("can't multiply: ")


def test_it_changes_nothing():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [1, 0, 1], [0, 3, 3]), (2, 2))
    states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    assert sparse(matrix, bench=True).timings
    assert sparse(torch.eye(2), bench=True).timings
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([1, 0, 1], [1, 2, 3])
    assert states == (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist())


def test_flags_come_before_or_after(torch_nb, tmp_path):
    assert torch_nb("%sparse --bench w").timings
    layout = torch_nb("%sparse --text w.to_sparse_csr() --bench -o kept")
    assert (layout.label, layout.timings[0].format) == ("w.to_sparse_csr()", "csr")
    assert layout.as_text
    assert torch_nb["kept"] is layout
    torch_nb("bench = 1")
    assert torch_nb("%sparse -- w --bench").nnz == 16  # w - (-1)
    assert not torch_nb("%sparse w  # try --bench").timings
    scipy.io.mmwrite(tmp_path / "m.mtx", scipy.sparse.coo_array(DENSE))
    assert torch_nb(f"%sparse {tmp_path / 'm.mtx'} --bench").timings[0].format == "coo"
