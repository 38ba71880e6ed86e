"""Every format's layout against its dense array."""

import collections
import contextlib
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import sparse as js

import kernelext
from kernelext.model.sparse import keys, storage, survey
from kernelext.views.sparse import answers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Constructing a DIA")
seeded = settings(deadline=None, derandomize=True, database=None, max_examples=40)


@pytest.fixture(scope="module", autouse=True)
def quick_compiles():
    """JAX compiles hundreds of tiny programs to build these arrays, and their speed is no matter."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@contextlib.contextmanager
def chunks_of(size):
    """Small arrays then cross every boundary that large ones do."""
    with contextlib.ExitStack() as stack:
        for module in (storage, keys, survey):
            stack.enter_context(mock.patch.object(module, "CHUNK", size))
        yield


@st.composite
def dense(draw, batch=0, trailing=0, sides=(0, 1, 2, 6, 12, 204)):
    shape = [draw(st.integers(1, 3)) for _ in range(batch)]
    shape += [draw(st.sampled_from(sides)) for _ in range(2)]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    mask = rng.random(shape) < draw(st.sampled_from([0, 0.05, 0.5])) / (1 + math.prod(shape) // 500)
    values = rng.integers(1, 9, shape + [2] * trailing).astype("f4")
    return values * mask.reshape(shape + [1] * trailing)


def assert_shows(array, expected, n_dense=0, exact=True):
    """`exact` is off for formats that store zeros in whole blocks or diagonals."""
    with chunks_of(8 if expected.size < 500 else 64):
        layout = kernelext.sparse(array, formats=True)
        assert layout.shape == expected.shape
        assert {finding.kind for finding in layout.findings} <= {"padding", "two_four"}
        mask = (expected != 0).any(tuple(range(expected.ndim - n_dense, expected.ndim)))
        rebuilt, seen = np.zeros_like(expected), np.zeros(mask.shape, int)
        inner = layout._storage
        for entries in itertools.starmap(inner.entries, inner.chunks()):
            for slot, *place in zip(*entries, strict=True):
                rebuilt[inner.index(*place)] += inner.data.items[slot]
                seen[inner.index(*place)] += 1
        np.testing.assert_array_equal(rebuilt, expected)
        assert layout.nnz - layout.explicit_zeros == mask.sum()
        assert (layout.nnz, layout.duplicates) == (seen.sum(), 0)
        assert not (exact and layout.explicit_zeros)
        if layout.format != "dense":
            assert layout.stored == layout.nnz + layout.padding
        *_, rows, columns = np.nonzero(seen)
        assert layout.bandwidth == (max([0, *(rows - columns)]), max([0, *(columns - rows)]))
        bins = np.zeros((5, 5), int)
        np.add.at(
            bins, (rows * 5 // max(1, mask.shape[-2]), columns * 5 // max(1, mask.shape[-1])), 1
        )
        np.testing.assert_array_equal(layout.density(5), bins)
        lengths = seen.sum(-2 if inner.by_column else -1).ravel()
        assert sorted(layout._survey.lengths.elements()) == sorted(lengths[lengths > 0])
        for size in keys.BLOCKS:
            *batch, rows, columns = np.nonzero(mask)
            blocks = set(zip(*batch, rows // size, columns // size, strict=True))
            assert layout._survey.blocks.counts[size] == len(blocks)
        last = inner.whole._replace(plane=max(0, inner.planes - 1))
        counts = layout._picture.tile(last, 400).counts
        np.testing.assert_array_equal(counts, seen[(-1,) * (seen.ndim - 2)])
        assert answers.answer(layout, []).summary.charts
    return layout


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("name", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@seeded
@given(dense())
def test_scipy(name, kind, d):
    blocks = {"blocksize": (math.gcd(len(d), 2), math.gcd(d.shape[1], 3))} if name == "bsr" else {}
    matrix = getattr(scipy.sparse, f"{name}_{kind}")(d, **blocks)
    if name == "bsr":
        matrix.sort_indices()  # SciPy leaves blocks in the order that it met them
    layout = assert_shows(matrix, d, exact=name not in ("bsr", "dia"))
    assert layout.format == name
    assert layout.nnz == matrix.nnz


@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "bsc"])
@seeded
@given(dense(sides=(6, 12, 204)), st.integers(0, 2), st.booleans())
def test_torch(name, d, batch, hybrid):
    # torch's batches must be equally full.
    d = np.stack([np.roll(d, 6 * i, 1) * (i + 1) for i in range(2**batch)])
    d = d.reshape((2,) * batch + d.shape[1:])
    d = np.stack([d, -d], -1) if hybrid else d
    options = {"layout": getattr(torch, f"sparse_{name}"), "dense_dim": int(hybrid)}
    tensor = torch.tensor(d).to_sparse(**options, blocksize=(2, 3) if name[0] == "b" else None)
    assert assert_shows(tensor, d, hybrid, exact=name[0] != "b").format == name


@pytest.mark.parametrize("kind", [js.BCOO, js.BCSR])
@settings(seeded, max_examples=12)
@given(st.data(), st.integers(0, 2), st.integers(0, 1), st.sampled_from([None, 40]))
def test_jax_batched(kind, data, n_batch, n_dense, nse):
    d = data.draw(dense(n_batch, n_dense, sides=(2, 6)))
    layout = assert_shows(kind.fromdense(d, n_batch=n_batch, n_dense=n_dense, nse=nse), d, n_dense)
    used = (d.reshape(*d.shape[: n_batch + 2], -1) != 0).any(-1).sum((-2, -1))
    np.testing.assert_array_equal(layout.padding_per_batch, (nse or used.max()) - used)


@pytest.mark.parametrize("kind", [js.COO, js.CSR, js.CSC])
@settings(seeded, max_examples=8)
@given(dense(sides=(2, 6)), st.sampled_from([None, 40]))
def test_jax_older_formats(kind, d, nse):
    assert_shows(kind.fromdense(jnp.array(d), nse=nse), d)


@pytest.mark.parametrize(("n_batch", "n_dense"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 1)])
def test_bcoo_with_any_number_of_sparse_axes(n_batch, n_dense):
    d = np.arange(24.0, dtype="f4").reshape(2, 3, 4) + 1
    d[1, 1:] = 0
    array = js.BCOO.fromdense(d, n_batch=n_batch, n_dense=n_dense)
    assert_shows(array, d, n_dense, exact=False)


def test_bcoo_whose_indices_are_shared_by_its_batches():
    array = js.BCOO((jnp.array([[1.0, 2], [3, 4]]), jnp.array([[[0, 1], [1, 0]]])), shape=(2, 2, 2))
    assert assert_shows(array, np.array(array.todense())).nbytes == 32


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, torch.tensor, jnp.asarray])
@seeded
@given(st.one_of(dense(), dense(batch=1)))
def test_dense(convert, d):
    assert assert_shows(convert(d), d).stored == d.size


@seeded
@given(st.lists(st.tuples(st.integers(-1, 300), st.integers(0, 4), st.integers(0, 2)), max_size=60))
def test_any_coordinates_at_all(slots):
    rows, columns, values = np.array(slots, int).reshape(-1, 3).T
    array = js.BCOO((jnp.array(values), jnp.array(np.stack([rows, columns], 1))), shape=(250, 4))
    inside = [(r, c) for r, c, _ in slots if 0 <= r < 250 and c < 4]
    outside = [v for r, c, v in slots if (r, c) not in inside]
    with chunks_of(8):
        layout = kernelext.sparse(array)
        assert (layout.nnz, layout.duplicates) == (len(set(inside)), len(inside) - len(set(inside)))
        assert layout.padding == outside.count(0)
        rows = collections.Counter(row for row, _ in set(inside))
        assert layout._survey.lengths == collections.Counter(rows.values())
        expected = {
            "out_of_range": any(outside),
            "duplicate": len(set(inside)) < len(inside),
            "unsorted": inside != sorted(inside),
        }
        kinds = {finding.kind for finding in layout.findings} - {"padding"}
        assert kinds == {kind for kind, holds in expected.items() if holds}
        page = [item for item in answers.answer(layout, ["slots", 0]) if item.place]
    for at, item in enumerate(page):
        assert ("duplicate" in item.states) == (inside.count(inside[at]) > 1)
        assert ("unsorted" in item.states) == (at > 0 and inside[at] < inside[at - 1])


@pytest.mark.parametrize("batch", [(), (1,)])
@settings(seeded, max_examples=150)
@given(
    st.lists(st.integers(-2, 7), min_size=1, max_size=5), st.lists(st.integers(-1, 4), max_size=5)
)
def test_any_pointers_at_all(batch, pointers, columns):
    buffers = (
        torch.tensor(b, dtype=torch.long).reshape(*batch, len(b)) for b in (pointers, columns)
    )
    values = torch.ones(*batch, len(columns))
    tensor = torch.sparse_csr_tensor(*buffers, values, (*batch, 3, 4), check_invariants=False)
    layout = kernelext.sparse(tensor)
    valid = len(pointers) == 4 and pointers == sorted(pointers)
    valid = valid and (pointers[0], pointers[-1]) == (0, len(columns))
    assert ("invalid" in {finding.kind for finding in layout.findings}) != valid
    shown = answers.answer(layout, []).summary
    assert (len(shown.slots), len(shown.pointers)) == (len(columns), len(pointers))
    assert layout.density(2).sum() == layout.nnz + layout.duplicates


def test_zooms_agree_with_slices_of_the_matrix():
    rng = np.random.default_rng(0)
    places = rng.integers(0, 9000, 1_100_000), rng.integers(0, 5000, 1_100_000)
    matrix = scipy.sparse.csr_array((np.ones(1_100_000, bool), places), shape=(9000, 5000))
    picture = kernelext.sparse(matrix)._picture
    for window in [
        (0, 9000, 0, 5000),
        (4001, 9000, 1003, 4100),
        (77, 900, 4990, 5000),
        (5, 6, 7, 8),
    ]:
        top, left, height, width, counts = picture.tile(storage.Window(0, *window), 400)
        part = matrix[
            top : top + height * len(counts), left : left + width * counts.shape[1]
        ].tocoo()
        expected = np.zeros_like(counts)
        np.add.at(expected, (part.row // height, part.col // width), 1)
        np.testing.assert_array_equal(counts, expected)
        assert top <= window[0] < window[1] <= top + height * len(counts)


def test_other_formats_take_the_bytes_that_scipy_gives_them():
    matrix = scipy.sparse.random_array((192, 96), density=0.05, dtype="f4", rng=0)
    formats = {each.name: each for each in kernelext.sparse(matrix.todia()).formats}
    built = {"coo": matrix, "csr": matrix.tocsr(), "csc": matrix.tocsc()}
    built |= {f"bsr {b}x{b}": matrix.tobsr((b, b)) for b in keys.BLOCKS}
    for name, other in built.items():
        buffers = other.coords if name == "coo" else (other.indptr, other.indices)
        assert formats[name].nbytes == sum(b.nbytes for b in (*buffers, other.data))
        assert formats[name].fill == pytest.approx(matrix.nnz / other.data.size)
    assert formats["dense"].nbytes == matrix.toarray().nbytes
