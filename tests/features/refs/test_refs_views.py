"""A timeline as text, as static HTML, and as what its widget is sent."""

import gzip
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernelext
from kernelext.views.messages import pack
from kernelext.views.refs import static, widget
from kernelext.views.refs.digits import brief
from kernelext.views.refs.frames import frame


def written(shape, index):
    def put(x):
        r = jax.new_ref(x)
        r[index] = -r[index]
        return jax.freeze(r)

    return kernelext.refs(put, jnp.arange(np.prod(shape, dtype=int)).reshape(shape))


def test_text_has_lanes_events_and_findings(jax_nb, capsys):
    jax_nb("%%refs --text\nr = jax.new_ref(x)\nr[1] = 7.0\nr[:2] = r[2:]\njax.freeze(r)")
    assert capsys.readouterr().out.splitlines()[-7:] == [
        "1 Ref · 3 events  (○ read  ● write  + accumulate)",
        "r f32[4]  ●○●",
        "   line  access        values",
        "0  3     write r[1]    2 → 7",
        "1  4     read r[2:4]   3 4",
        "2  4     write r[0:2]  1 7 → 3 4",
        "! line 3: dead_write: This write to `r` is overwritten by line 4 before anything reads it. "
        "Remove it, or check both indices.",
    ]


def test_a_users_text_stays_text(jax_nb):
    jax_nb("state = {'<img src=x>': jax.new_ref(x)}")
    refs = jax_nb("%%refs\nstate['<img src=x>'][np.array([0, 0])] = x[:2]")
    assert refs.findings
    assert "<img" not in static.refs_html(refs)


def test_a_window_holds_scattered_elements_with_their_counts():
    shown = frame(written((5, 20, 30), (3, np.array([2, 17, 17]), slice(10, 12))), 1)
    rows = dict(zip(shown.labels, shown.values[1], strict=True))
    column = shown.columns.index(11)
    assert rows["3, 17"][column][1] == str(-(3 * 600 + 17 * 30 + 11))
    assert shown.counts[shown.labels.index("3, 17")][column] == 2
    assert "3, 2" in rows
    assert shown.touched == 4
    hit = np.array(list(shown.map.touched), int).reshape(shown.map.bins)
    assert np.argwhere(hit).tolist() == [[r * 64 // 100, c] for r in (62, 77) for c in (10, 11)]


def test_a_window_moves_and_stays_inside():
    shown = frame(written((1000,), 5), 1, (0, 995))
    assert shown.columns == list(range(988, 1000))
    assert shown.values[0][0][-1][1] == "999"


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1, 1, 1)])
def test_odd_shapes_show(shape):
    refs = written(shape, ...)
    [_, shown] = json.loads(gzip.decompress(pack(widget.opening(refs))))["frames"]
    assert shown["touched"] == np.prod(shape)
    assert "write r[...]" in static.refs_html(refs)


@pytest.mark.parametrize(
    ("dtype", "before", "after", "expected"),
    [
        ("float32", 1000.25, 1002.25, ["1000.25", "1002.25"]),
        ("int32", 20000001, 20000002, ["20000001", "20000002"]),
        ("int32", 2**31 - 2, 2**31 - 1, ["2147483646", "2147483647"]),
        ("float32", 0.12345678, 0.12347891, ["0.12346", "0.12348"]),
        ("float32", 0.12345678, 0.12345678, ["0.123", "0.123"]),
        ("float32", 1e-9, float("nan"), ["1e-9", "nan"]),
        ("complex64", 1000 + 1j, 1001 + 1j, ["1000+1j", "1001+1j"]),
    ],
)
def test_values_have_enough_digits_to_show_a_change(dtype, before, after, expected):
    assert brief(*np.array([before, after], dtype)) == expected


def test_text_shows_a_small_change_to_a_large_value(jax_nb):
    refs = jax_nb("%%refs\nr = jax.new_ref(1e6 + x / 8)\nr[0] += 0.25\njax.freeze(r)")
    assert "1000000.1 → 1000000.4" in static.refs_text(refs)
