"""Matrix Market and .npz files, as people save them."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.sparse

from kernelext import sparse
from kernelext.support.errors import UsageError
from kernelext.views.sparse.static import layout_html, layout_text

BANNER = "%%MatrixMarket matrix coordinate real general\n"
CLEAN = BANNER + "3 3 2\n3 2 1.5\n1 1 200\n"


def entries(layout):
    storage = layout._storage
    slot, _, row, column = storage.entries(0, storage.slots)
    return dict(zip(zip(row, column, strict=True), storage.data.items[slot], strict=True))


def saved(tmp_path, text, name="m.mtx"):
    (path := tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        "\ufeff\n" + CLEAN.lower(),
        CLEAN.replace("\n", "\n\n% by Gödel, 1,5\n"),
        CLEAN.replace("\n", "\n% Gödel\n").encode("latin-1"),
        CLEAN.replace(" ", "\t "),
        CLEAN.rstrip() + " ",  # which crashes SciPy's parser
        CLEAN.replace("200", "+2.0D+02"),
        CLEAN.replace("200", "0.2+003"),
    ],
)
def test_variants_of_one_file(tmp_path, text):
    layout = sparse(saved(tmp_path, text))
    assert (entries(layout), layout.findings) == ({(2, 1): 1.5, (0, 0): 200}, ())


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("coordinate real symmetric", "2 2 1\n2 1 3", {(1, 0): 3, (0, 1): 3}),
        ("coordinate integer skew-symmetric", "2 2 1\n2 1 3", {(1, 0): 3, (0, 1): -3}),
        ("coordinate pattern general", "2 2 1\n2 1", {(1, 0): 1}),
        ("coordinate complex hermitian", "2 2 1\n2 1 1 2", {(1, 0): 1 + 2j, (0, 1): 1 - 2j}),
        ("coordinate real general", "2 2 0", {}),
        ("array real general", "2 2\n0\n4\n0\n0", {(1, 0): 4}),
    ],
)
def test_kinds_of_matrix(tmp_path, kind, body, expected):
    assert entries(sparse(saved(tmp_path, f"%%MatrixMarket matrix {kind}\n{body}"))) == expected


def test_paths_with_and_without_quotes(nb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, gzip.compress(CLEAN.encode()), "my data-1.mtx.gz")
    saved(tmp_path, bz2.compress(CLEAN.encode()), "m.mtx.bz2")
    scipy.sparse.save_npz("eye.npz", scipy.sparse.eye_array(3, format="csc"))
    assert nb("%sparse my data-1.mtx.gz").nnz == nb("%sparse 'my data-1.mtx.gz'").nnz == 2
    assert nb("%sparse m.mtx.bz2").nnz == 2
    assert nb("%sparse eye.npz").format == "csc"
    nb("import types, numpy as np; box = types.SimpleNamespace(mtx=np.eye(5))")
    assert nb("%sparse box.mtx").nnz == 5


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("m.mtx", "", "Line 1: expected a banner"),
        ("m.mtx", CLEAN.encode("utf-16"), "UTF-8"),
        (
            "m.mtx",
            CLEAN.replace("1.5", "1,5"),
            "Line 3: '3 2 1,5' isn't an entry.* real .* '3 2 1.5'",
        ),
        (
            "m.mtx",
            CLEAN.replace("real", "integer"),
            "Line 3: '3 2 1.5' isn't .* integer .* '3 2 7'",
        ),
        ("m.mtx", CLEAN.replace("200", "2 7"), "Line 4: '1 1 2 7' isn't an entry"),
        ("m.mtx", CLEAN.replace("200", "1.234.567"), "Line 4"),
        ("m.mtx", CLEAN.replace("1 1 200", "0 1 200"), "Line 4: Row index out of bounds"),
        ("m.mtx", CLEAN.replace("3 3 2", "3 3 3"), "Truncated"),
        ("m.mtx", CLEAN.replace("3 3 2", f"3 3 {10**15}"), "Unable to allocate"),
        ("m.mtx", CLEAN.replace("general", "symmetric").replace("3 3", "3 4"), "must be square"),
        ("m.mtx.gz", CLEAN, "Not a gzipped file"),
        ("m.npz", "text", "save_npz"),
    ],
)
def test_a_malformed_file_gets_one_line(tmp_path, name, text, words):
    with pytest.raises(UsageError, match=words) as raised:
        sparse(saved(tmp_path, text, name))
    assert str(raised.value).startswith(f"Can't read {name}: ")
    assert "\n" not in str(raised.value)


def test_an_archive_of_dense_arrays(tmp_path):
    np.savez(tmp_path / "m.npz", a=np.eye(2))
    with pytest.raises(UsageError, match="does not contain a sparse"):
        sparse(tmp_path / "m.npz")


def test_a_note_says_how_the_view_differs_from_the_file(tmp_path):
    zero_based = "Indices here start at 0, and those in the file start at 1."
    assert sparse(saved(tmp_path, CLEAN)).note == zero_based
    layout = sparse(saved(tmp_path, CLEAN.replace("general", "symmetric")))
    assert layout.stored == 3
    for shown in (layout_text(layout), layout_html(layout)):
        assert zero_based in shown
        assert "are mirrored. That adds 1 to the 2 listed." in shown
    scipy.sparse.save_npz(tmp_path / "eye.npz", scipy.sparse.eye_array(3, format="csc"))
    assert sparse(tmp_path / "eye.npz").note == ""
