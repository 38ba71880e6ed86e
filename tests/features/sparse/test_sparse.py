"""`%sparse`, on arrays that are broken, odd or huge."""

import gc
import itertools
import re
import subprocess
import sys
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import torch
from jax.experimental import sparse as js

import kernelext
from kernelext import Unavailable, sparse
from kernelext.support.errors import UsageError
from kernelext.views.sparse.answers import answer
from kernelext.views.sparse.static import layout_html, layout_text

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:ComplexHalf")


def found(array):
    return {finding.kind: finding.message for finding in sparse(array).findings}


def torch_csr(rows, columns, values, shape=(2, 3)):
    return torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=False)


def test_a_value_out_of_range_is_no_padding():
    indices = jnp.array([[0, 1], [2, 2]])
    array = js.BCOO((jnp.array([4.0, 9.0]), indices), shape=(3, 2))
    assert "holds 9" in found(array)["out_of_range"]
    assert (sparse(array).nnz, sparse(array).padding) == (1, 0)
    padded = sparse(js.BCOO((jnp.array([4.0, 0.0]), indices), shape=(3, 2)))
    assert (padded.nnz, padded.padding, padded.findings) == (1, 1, ())


def test_a_batched_bcsr_is_padded_to_its_fullest_batch():
    layout = sparse(js.BCSR.fromdense(jnp.array([[[0, 5], [0, 0]], [[1, 2], [0, 3]]]), n_batch=1))
    assert (layout.stored, layout.padding, layout.nnz) == (6, 2, 4)
    assert layout.padding_per_batch.tolist() == [2, 0]
    assert layout.density(2, batch=0).tolist() == [[0, 1], [0, 0]]
    assert layout.density(2).tolist() == [[1, 2], [0, 1]]
    lopsided = jnp.zeros((4, 3, 3)).at[2].set(1)
    message = found(js.BCSR.fromdense(lopsided, n_batch=1))["padding"]
    assert "75% of the slots" in message and "the fullest, [2]" in message


def test_of_many_batches_the_worst_eight_are_shown():
    entries = (np.arange(36) * 7 % 36).reshape(6, 6, 1)
    used = np.arange(35) < entries
    indices = np.where(used, np.arange(35), 40).astype("i4")[..., None]
    array = js.BCOO((used.astype("f4"), indices), shape=(6, 6, 40))
    lines = layout_text(sparse(array)).split("Padding by batch: the worst 8 of 36\n")[1].split("\n")
    for count, line in enumerate(lines[:8]):
        assert line.startswith(f"  {np.argwhere(entries == count)[0, :2].tolist()}")
        assert line.endswith(f"{35 - count} of 35")
    assert len(lines) == 8


def test_a_finding_names_a_method_that_ends_it():
    data, rows, columns = np.ones(3, "f4"), np.zeros(3, "i4"), np.array([1, 0, 1], "i4")
    pointers = np.array([0, 3, 3], "i4")
    makers = [
        lambda: scipy.sparse.csr_array((data, columns, pointers), (2, 2), copy=True),
        lambda: scipy.sparse.coo_array((data, (rows, columns)), (2, 2), copy=True),
        lambda: torch.sparse_coo_tensor(np.stack([rows, columns]), data, check_invariants=False),
        lambda: js.BCOO((data, np.stack([rows, columns], 1)), shape=(2, 2)),
        lambda: js.BCSR((data, columns, pointers), shape=(2, 2)),
    ]
    for make, kind in itertools.product(makers, ["duplicate", "unsorted"]):
        array = make()
        mended = getattr(array, re.search(r"Call `(\w+)\(", found(array)[kind])[1])()
        assert kind not in found(array if mended is None else mended)


def test_duplicates_add_up():
    tensor = torch_csr([0, 3, 3], [2, 0, 2], [1, 4, 6])
    layout = sparse(tensor)
    assert found(tensor).keys() == {"duplicate", "unsorted"}
    assert (layout.stored, layout.nnz, layout.duplicates) == (3, 2, 1)
    cells = {(c.row, c.column): c for c in answer(layout, ["tile", 0, 0, 2, 0, 3]).cells}
    assert (cells[0, 2].text, cells[0, 2].slots) == ("1 + 6", [0, 2])
    assert "1 + 6" in [text.get_text() for text in layout.plot().axes[0].texts]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([0, 2, 1], "row 1 ends at 1, before it starts at 2"),
        ([0, 1, 10**12], "row 1 ends at 1000000000000, past the 2"),
        ([1, 2, 2], "row 0 starts at 1"),
        ([0, 1, 1], "row 1 ends at 1, short of the 2"),
        ([0, 2], "has 2 items, and 2 rows need 3"),
    ],
)
def test_broken_pointers_name_their_row(rows, words):
    (finding,) = sparse(torch_csr(rows, [0, 1], [1.0, 2.0])).findings
    assert finding.kind == "invalid"
    assert words in finding.message


def test_buffers_that_disagree():
    assert "`values` has 1" in found(torch_csr([0, 1, 1], [0, 1], [1.0]))["invalid"]
    stranded = js.BCSR((jnp.ones(2), jnp.array([0, 1]), jnp.array([0, 1, 1])), shape=(2, 2))
    assert "after the last row" in found(stranded)["out_of_range"]


def test_false_claims():
    data, twice, backwards = jnp.ones(2), jnp.array([[1, 1], [1, 1]]), jnp.array([[1, 1], [0, 0]])
    assert "invalid" not in found(js.BCOO((data, twice), shape=(2, 2), indices_sorted=True))
    array = js.BCOO((data, twice), shape=(2, 2), unique_indices=True)
    assert "`unique_indices` is set" in found(array)["invalid"]
    array = js.BCOO((data, backwards), shape=(2, 2), indices_sorted=True)
    assert "`indices_sorted` is set" in found(array)["invalid"]
    tensor = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,), check_invariants=False)
    assert found(tensor).keys() == {"duplicate"}
    assert "is_coalesced" in found(tensor._coalesced_(True))["invalid"]
    matrix = scipy.sparse.csr_array(([1, 2], [1, 0], [0, 2]), shape=(1, 2))
    assert found(matrix).keys() == {"unsorted"}
    assert matrix.indices.tolist() == [1, 0]
    matrix.has_sorted_indices = True
    assert "has_sorted_indices" in found(matrix)["invalid"]


def test_two_of_four():
    mask = np.tile([[1, 0, 1, 0], [0, 0, 1, 1]], (2, 3)).astype(bool)
    assert (sparse(mask).two_four, sparse(mask).findings) == (True, ())
    mask[2, 4:12] = [1, 1, 1, 0, 0, 0, 0, 0]
    assert sparse(mask).two_four is False
    assert "from (2, 4)" in found(mask)["two_four"]
    assert sparse(np.eye(3)).two_four is False
    assert sparse(scipy.sparse.eye(4)).two_four is None


@pytest.mark.parametrize(
    "name",
    ["bool", "int8", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "complex64"],
)
def test_dtypes(name):
    values = torch.tensor([1, 0, 1]).to(getattr(torch, name))
    arrays = [values, torch.sparse_coo_tensor([[0, 1, 2]], values, (3,), check_invariants=False)]
    if name != "int64":
        arrays += [js.BCOO((jnp.array([1, 0, 1]).astype(name), jnp.arange(3)[:, None]), shape=(3,))]
    for array in arrays:
        layout = sparse(array)
        assert (layout.dtype, layout.nnz - layout.explicit_zeros) == (name, 2)
        assert layout.buffers[-1].nbytes == values.nbytes
        text = {"bool": "True", "complex64": "1+0j"}.get(name, "1")
        assert answer(layout, []).summary.slots[0].texts[-1] == text
        assert name in layout_text(layout)


@pytest.mark.parametrize(
    ("make", "nnz"),
    [
        (lambda: np.zeros((0, 3)), 0),
        (lambda: np.zeros((0, 3, 4)), 0),
        (lambda: np.float32(2), 1),
        (lambda: np.array([np.nan, 0, np.inf]), 2),
        (lambda: np.ma.masked_greater([1, 2, 3], 1), 1),
        (lambda: scipy.sparse.csr_array((5, 7)), 0),
        (lambda: scipy.sparse.csr_array(np.array([0, 2, 3])), 2),
        (lambda: scipy.sparse.coo_array(np.array([0, 2, 3])), 2),
        (lambda: scipy.sparse.dok_array(np.array([0, 2, 3])), 2),
        (lambda: scipy.sparse.coo_array(np.ones((2, 2, 2))), 8),
        (lambda: torch.zeros(0, 0).to_sparse_csr(), 0),
        (lambda: torch.tensor(3.0).to_sparse(), 1),
        (lambda: torch.eye(50, 3).to_sparse(1), 3),
        (lambda: torch.ones(2, 2, dtype=torch.complex32).conj(), 4),
        (lambda: torch.nn.Parameter(torch.eye(3).to_sparse()), 3),
        (lambda: js.empty((3, 4), sparse_format="bcsr"), 0),
        (lambda: js.empty((0, 3, 4), n_batch=1), 0),
        (lambda: js.BCOO.fromdense(jnp.eye(3), n_dense=2), 1),
    ],
)
def test_small_and_empty_arrays(make, nnz):
    layout = sparse(make(), formats=True)
    assert layout.nnz == layout.density(3).sum() == nnz
    assert f"entries {nnz}," in " ".join(layout_text(layout).split())
    assert "<img" in layout_html(layout)
    assert sum(answer(layout, []).tile.counts) <= nnz


@pytest.mark.parametrize("side", [10**9, 10**15])
def test_a_vast_matrix_with_three_entries(side):
    places = [0, 5, side - 1], [side - 1, 5, side - 1]
    layout = sparse(scipy.sparse.coo_array(([1.0, 2, 3], places), shape=(side, side)), formats=True)
    assert (layout.nnz, layout.findings, layout.bandwidth) == (3, (), (0, side - 1))
    assert layout.density(10**4 // 2)[[0, 0, -1], [-1, 0, -1]].tolist() == [1, 1, 1]
    assert layout.formats[-1].nbytes == 8 * side**2
    assert answer(layout, ["nearest", 0, side // 2, side, 0, side]) == 2
    assert "<img" in layout_html(layout)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "needs an array"),
        ("[1, 2]", "not list"),
        ("np.array(['a'])", "of numbers"),
        ("'notes.txt'", "not notes.txt"),
        ("absent/m.mtx", "There is no file absent/m.mtx"),
        ("nn.LazyLinear(3).weight", "no values until"),
        ("torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)", "packs its values"),
        ("y = x", "one expression"),
        ("--format x", "Did you mean '--formats'"),
        ("x.to('meta')", "`meta` device"),
        ("torch.nested.nested_tensor([x, x], layout=torch.jagged)", "nested"),
        ("__import__('scipy.sparse').sparse.coo_array((2**60, 2))", "limit of 2**53"),
    ],
)
def test_bad_input_gets_one_line(torch_nb, line, words):
    with pytest.raises(UsageError) as raised:
        torch_nb(f"%sparse {line}")
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


def test_the_magic(torch_nb, capsys):
    layout = torch_nb("%sparse --formats --text -o shown w.to_sparse_csr()")
    assert torch_nb["shown"] is layout
    assert isinstance(layout, kernelext.Layout)
    assert repr(layout) == "Layout(csr, shape=(4, 4), float32, stored=4)"
    assert layout.nbytes == 5 * 8 + 4 * 8 + 4 * 4
    out = capsys.readouterr().out
    assert "│·  2  ·  ·│" in out
    assert "bsr 2x2" in out
    assert torch_nb("def f(own):\n    l = %sparse own\n    return l\nf(x).nnz") == 4
    with pytest.raises(NameError):
        torch_nb("%sparse nothing")


def test_looking_changes_nothing(torch_nb):
    torch_nb("state = torch.get_rng_state(); m = w.to_sparse()")
    assert torch_nb("%sparse w.add_(torch.rand(4, 4))").nnz == 16
    assert torch_nb("w.count_nonzero(), torch.equal(state, torch.get_rng_state())") == (4, True)
    layout = torch_nb("l = %sparse m\nm.add_(torch.ones(4, 4).to_sparse())\nl")  # which resizes it
    assert layout.nnz == 4


def test_scipys_operators_dont_get_to_tidy_the_matrix(nb):
    nb("import scipy.sparse; m = scipy.sparse.csr_array(([1, 4, 6], [2, 0, 2], [0, 3]))")
    assert nb("%sparse m != 0").nnz == 2
    assert (nb["m"].data.tolist(), nb["m"].indptr.tolist()) == ([1, 4, 6], [0, 3])
    assert {finding.kind for finding in nb("%sparse m").findings} == {"duplicate", "unsorted"}


def test_a_large_array_is_borrowed_and_a_change_to_it_is_noticed():
    array = np.ones((3000, 3000), "f4")
    layout = sparse(array)
    assert np.shares_memory(layout.buffers[0].items, array)
    array[:1500] = 0
    with pytest.raises(Unavailable, match="changed in place"):
        layout.density(4)


def test_a_layout_keeps_no_tensor_alive():
    tensor = torch.eye(4).to_sparse()
    gone, layout = weakref.ref(tensor), sparse(tensor)
    del tensor
    gc.collect()
    assert (gone(), layout.nnz) == (None, 4)


def test_the_label_stays_text(torch_nb):
    page = layout_html(torch_nb("%sparse {'<script>': w}['<script>']"))
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_a_scipy_matrix_imports_no_framework():
    code = "import sys, kernelext, scipy.sparse as s; kernelext.sparse(s.eye(3)).plot(); "
    code += "print({'jax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.cuda
def test_a_torch_tensor_on_the_gpu():
    assert sparse(torch.eye(5).cuda().to_sparse_csr()).density(5).tolist() == np.eye(5).tolist()
