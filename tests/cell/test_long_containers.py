"""A cell pays only for the part of a long container that it can reach."""

import tracemalloc

import pytest
from IPython.core.error import UsageError

from kernelext.cell import walk


@pytest.fixture
def rows(jax_nb, monkeypatch):
    monkeypatch.setattr(walk, "MOST_OBJECTS", 1500)
    jax_nb(
        "rows = [{'a': x + n} if n == 7 else {'a': np.float32(n), 'b': np.ones(1)} for n in range(2000)]"
    )
    jax_nb("named = {str(n): row for n, row in enumerate(rows)}; at = 7")
    return jax_nb


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        ("rows[7]['a'] * len(rows)", "rows[7]['a']"),
        ("rows[at]['a'] * rows[-1]['a']", "rows[7]['a']"),
        ("sum(row['a'] for row in rows[6:8])", "rows[7]['a']"),
        ("named['7']['a'] + 1", "named['7']['a']"),
    ],
)
def test_items_that_are_picked_by_key_are_all_that_is_walked(rows, cell, label):
    assert rows(f"%%trace\nx * ({cell})").inputs == ("x", label)


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_dynamo_gets_only_the_picked_items(torch_nb, target):
    torch_nb("rows = [nn.Linear(4, 4), *range(1, 5000)]; named = dict(enumerate(rows))")
    trace = torch_nb(
        f"%trace -t {target} rows[0](x) * rows[-1] + sum(rows[2:4]) * len(rows) * named[3]"
    )
    assert "* 4999" in trace.stages["fx"].text and "+ 75000" in trace.stages["fx"].text
    assert set(trace.inputs) == {"x", "rows[0].weight", "rows[0].bias"} and not trace.findings
    assert torch_nb("type(rows), type(named)") == (list, dict)


@pytest.mark.parametrize(
    "cell",
    ["rows[at + 1]", "at = 8\nrows[at]", "rows[7], first()", "move(), rows[at]", "del rows[0]"],
)
def test_any_other_use_reaches_every_item_and_is_refused_past_the_limit(rows, cell):
    rows("def first(): return rows[0]\ndef move():\n    global at\n    at += 1")
    with pytest.raises(UsageError, match="With `rows`, this cell reaches over 1,500 objects"):
        rows(f"%%trace\n{cell}\nx + 1")


def test_plain_records_do_not_count_and_an_array_among_them_is_found(rows):
    rows("rows = [{'a': n, 'b': ('x', [n])} for n in range(20_000)]; rows[15_000]['a'] = w")
    assert rows("%trace rows[at * 2000 + 1000]['a'] @ x").inputs == ("rows[15000]['a']", "x")


@pytest.mark.parametrize("link", ["types.SimpleNamespace(next=chain)", "(0, chain)"])
def test_memory_is_linear_in_a_chains_depth(jax_nb, link):
    def peak(depth):
        jax_nb(f"import types\nchain = w\nfor _ in range({depth}): chain = {link}")
        tracemalloc.start()
        try:
            assert jax_nb("%trace x * bool(chain)").inputs == ("x",)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(8000) < 5 * peak(2000)
