"""`%%refs` on cells whose events are worked out by hand."""

import gc
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelext
from kernelext.features.refs import control, tape
from kernelext.support.errors import UsageError
from kernelext.views.refs import frames

pytestmark = pytest.mark.jax_release


def accesses(refs):
    return [(e.kind, e.ref + e.index, e.line) for e in refs.events]


def found(refs):
    return [(finding.kind, finding.line) for finding in refs.findings]


def test_events_have_lines_indices_and_values(jax_nb):
    refs = jax_nb("""
        %%refs
        total = jax.new_ref(jnp.zeros(4))
        total[1:3] += x[:2]
        jax.ref.addupdate(total, np.array([0, 0, 3]), x[1:])
        total.at[2:][1] = -1.0
        jax.freeze(total)
    """)
    assert accesses(refs) == [
        ("read", "total[1:3]", 3),
        ("write", "total[1:3]", 3),
        ("accumulate", "total[[0, 0, 3]]", 4),
        ("write", "total[2:4][1]", 5),
    ]
    assert [e.after.tolist() for e in refs.events] == [
        [0, 0, 0, 0],
        [0, 1, 2, 0],
        [5, 1, 2, 4],
        [5, 1, 2, -1],
    ]
    assert refs.events[2].before.tolist() == [0, 1, 2, 0]
    assert refs.events[2].elements.tolist() == [0, 0, 3]
    assert refs.events[3].touched.tolist() == [False, False, False, True]
    assert repr(refs) == "Refs(total: 4 events)"
    assert repr(refs.events[0]) == "Event(read total[1:3], line 3)"
    assert pickle.loads(pickle.dumps(refs)).events[3].after.tolist() == [5, 1, 2, -1]


def test_the_notebook_is_unchanged_and_no_device_memory_is_kept(jax_nb, monkeypatch):
    jax_nb("r = jax.new_ref(x)\nstate = {'count': jax.new_ref(0)}")
    gc.collect()
    before = len(jax.live_arrays())
    refs = jax_nb("%%refs\nr[...] *= 2\nstate['count'][...] += 1\ny = jax.freeze(r)")
    gc.collect()
    assert len(jax.live_arrays()) <= before
    assert refs.lanes["r"].final.tolist() == [2, 4, 6, 8]
    assert refs.lanes["state['count']"].final == 1
    assert not refs.findings
    with pytest.raises(ZeroDivisionError):
        jax_nb("%%refs\nr[0] = 9.0\n1 / 0")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tape.Tape, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jax_nb("%%refs\nr[0] = 9.0")
    assert jax_nb("r[...]").tolist() == [1, 2, 3, 4]
    assert jax_nb("state['count'][...]") == 0
    assert "y" not in jax_nb.names


def test_loops_unroll_and_calls_are_followed(jax_nb):
    refs = jax_nb("""
        %%refs
        r = jax.new_ref(jnp.zeros((2, 3)))
        @jax.jit
        def put(r, i, j):
            r[i, j] = np.array([[1.0, 2, 3], [4, 5, 6]], "f4").sum() + j
        def row(_, i):
            lax.fori_loop(0, i + 2, lambda j, _: put(r, i, j), None)
            return None, lax.cond(i > 0, lambda: r[i, 0], lambda: 0.0)
        _, ys = lax.scan(row, None, jnp.arange(2), reverse=True)
        r[0, 2] = ys[1]
        jax.freeze(r)
    """)
    assert [(e.kind, e.index, e.iteration, e.line) for e in refs.events] == [
        ("write", "[1, 0]", (1, 0), 5),
        ("write", "[1, 1]", (1, 1), 5),
        ("write", "[1, 2]", (1, 2), 5),
        ("read", "[1, 0]", (1,), 8),
        ("write", "[0, 0]", (0, 0), 5),
        ("write", "[0, 1]", (0, 1), 5),
        ("write", "[0, 2]", (), 10),
    ]
    assert refs.lanes["r"].final.tolist() == [[21, 22, 21], [21, 22, 23]]


@pytest.mark.parametrize(
    "call",
    [
        "jax.checkpoint(double)(x)",
        "f = jax.custom_jvp(double); f.defjvp(lambda p, t: (p[0], t[0])); f(x)",
        "f = jax.custom_vjp(double); f.defvjp(lambda v: (v, None), lambda _, g: (g,)); f(x)",
        "jax.vmap(double)(x)",
        "pl.run_state(in_place)(x)",
    ],
)
def test_other_bodies_are_followed(jax_nb, call):
    jax_nb("""
        from jax.experimental import pallas as pl
        def in_place(r):
            r[...] *= 2
        def double(v):
            r = jax.new_ref(v)
            in_place(r)
            return jax.freeze(r)
    """)
    refs = jax_nb(f"%%refs\n{call}")
    assert accesses(refs) == [("read", "r[...]", 2), ("write", "r[...]", 2)]
    assert refs.events[1].after.tolist() == [2, 4, 6, 8]
    assert not refs.findings


def test_a_ref_made_in_a_loop_has_one_lane(jax_nb):
    refs = jax_nb("""
        %%refs
        def step(_, v):
            r = jax.new_ref(v)
            r[...] += 1
            return None, jax.freeze(r)
        lax.scan(step, None, x)
    """)
    assert list(refs.lanes) == ["r"]
    assert [(e.before, e.after) for e in refs.events[1::2]] == [(1, 2), (2, 3), (3, 4), (4, 5)]


def test_a_scan_over_a_ref_keys_and_a_batched_while(jax_nb):
    cell = """
        key = jax.new_ref(jax.random.key(0))
        out = jax.new_ref(jnp.zeros(4))
        def draw(_, slot):
            key[...], new = jax.random.split(key[...])
            slot[...] = jax.random.uniform(new)
            return None, None
        lax.scan(draw, None, out)
        out[...] += jax.vmap(lambda v: lax.while_loop(lambda c: c < 9, lambda c: c * 2, v))(x)
        jax.freeze(out)"""
    refs = jax_nb(f"\n        %%refs{cell}")
    assert_array_equal(refs.lanes["out"].final, jax_nb(cell))
    assert ("write", "out[3]", 6) in accesses(refs)
    assert not refs.findings


def test_the_transpose_of_a_read_is_an_accumulation(jax_nb):
    refs = jax_nb("%%refs --grad\nr = jax.new_ref(x)\n(r[1:3] ** 2).sum()")
    assert [(e.kind, e.line, e.backward) for e in refs.events] == [
        ("read", 3, False),
        ("accumulate", 3, True),
    ]
    assert refs.events[1].after.tolist() == [0, 4, 6, 0]
    assert not refs.findings


def test_forward_mode_gives_each_ref_a_tangent(jax_nb):
    refs = jax_nb("%%refs --jvp\nr = jax.new_ref(x)\nr[0] = r[1] * r[2]\njax.freeze(r)")
    finals = {name: lane.final.tolist() for name, lane in refs.lanes.items()}
    assert finals == {"r": [6, 2, 3, 4], "tangent r": [5, 1, 1, 1]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("r[0] = 1.0\nr[:2] = x[:2]\njax.freeze(r)", [("dead_write", 3)]),
        ("r[:2] = x[:2]\nr[0] = 1.0\njax.freeze(r)", []),
        ("r[0] = 1.0", [("dead_write", 3)]),
        ("for i in range(2):\n    r[i] += 1", [("dead_write", 4)]),
        ("r[0] = 1.0\nr[1]", [("dead_write", 3)]),
        ("r[0] = 1.0\njax.ref.addupdate(r, 0, 1.0)\nr[0]", []),
        ("r[0] = 1.0\njax.ref.addupdate(r, 0, 1.0)\nx", [("dead_write", 3), ("dead_write", 4)]),
        ("r[0] = 1.0\njax.ref.swap(r, 0, 2.0), jax.freeze(r)", []),
        ("def f(i, _):\n    r[0] += 1\nlax.fori_loop(0, 5, f, None)", []),
        ("r[np.array([1, 1])] += x[:2]\njax.freeze(r)", [("duplicate", 3)]),
        ("r[np.array([3, -1])] = x[:2]\njax.freeze(r)", [("duplicate", 3)]),
        ("jax.ref.addupdate(r, np.array([1, 1]), x[:2])\njax.freeze(r)", []),
        ("r[x.argmax() + 1]", [("out_of_range", 3)]),
        ("r[x.argmax() - 4]", []),
    ],
)
def test_findings(jax_nb, body, expected):
    assert found(jax_nb(f"%%refs\nr = jax.new_ref(x)\n{body}")) == expected


def test_a_finding_in_a_loop_is_counted_once(jax_nb):
    refs = jax_nb("""
        %%refs
        r = jax.new_ref(x)
        def f(i, _):
            r[0] = i * 1.0
        lax.fori_loop(0, 50, f, None)
        jax.freeze(r)
    """)
    [finding] = refs.findings
    assert "by line 4" in finding.message
    assert "49 times, first in iteration 0" in finding.message
    assert [e.problems for e in refs.events[-2:]] == [("dead_write",), ()]


@pytest.mark.parametrize(
    ("module", "limit", "value", "said"),
    [
        (control, "MOST_ITERATIONS", 30, "30 iterations"),
        (control, "MOST_SECONDS", 0.2, "0.2 s"),
        (tape, "MOST_EVENTS", 30, "30 events"),
        (tape, "MOST_BYTES", 2000, "smaller arrays"),
    ],
)
def test_an_endless_loop_ends_at_a_limit(jax_nb, monkeypatch, module, limit, value, said):
    monkeypatch.setattr(module, limit, value)
    refs = jax_nb("""
        %%refs
        r = jax.new_ref(0)
        r[...] = 1
        lax.while_loop(lambda _: True, lambda _: jax.ref.addupdate(r, ..., 1), None)
    """)
    assert found(refs) == [("incomplete", 4)]
    assert said in refs.findings[0].message
    assert refs.events[-1].after == len(refs.events)


def test_an_endless_loop_without_refs_ends_too(jax_nb, monkeypatch):
    monkeypatch.setattr(control, "MOST_ITERATIONS", 30)
    refs = jax_nb("%%refs\nr = jax.new_ref(0)\nr[...] = lax.while_loop(lambda i: i >= 0, abs, 1)")
    assert found(refs) == [("incomplete", 3)]


def test_memory_follows_what_is_written(jax_nb):
    refs = jax_nb("""
        %%refs
        r = jax.new_ref(jnp.zeros(100_000))
        lax.fori_loop(0, 2000, lambda i, _: jax.ref.set(r, i * 50, i + 1.0), None)
        jax.freeze(r)
    """)
    assert len(pickle.dumps(refs)) < 10 * 400_000
    for number in (1999, 3, 1200, 1201, 900):
        assert_array_equal(np.flatnonzero(refs.events[number].after), np.arange(number + 1) * 50)


def test_bad_input(jax_nb, capsys):
    refs = jax_nb("%%refs\nx @ w")
    assert (refs.events, repr(refs)) == ((), "Refs(no Refs)")
    [line] = capsys.readouterr().out.strip().splitlines()
    assert "uses no Refs" in line
    with pytest.raises(UsageError, match="Line 4.*(freeze|frozen)"):
        jax_nb("%%refs\nr = jax.new_ref(x)\njax.freeze(r)\nr[0]")
    jax_nb("s = jax.ShapeDtypeStruct((4,), 'float32')")
    with pytest.raises(UsageError, match="`s` is a ShapeDtypeStruct"):
        jax_nb("%%refs\njax.new_ref(s)[0]")


def test_a_pytorch_cell_is_refused(nb):
    pytest.importorskip("torch")
    nb("import torch")
    with pytest.raises(UsageError, match="this cell is PyTorch"):
        nb("%%refs\ntorch.ones(2)")


def test_refs_that_are_not_followed_are_named(jax_nb):
    jax_nb("""
        mesh, spec = jax.make_mesh((2,), ("d",)), jax.P("d")
        x = jax.device_put(x, jax.NamedSharding(mesh, spec))
        r = jax.new_ref(0.0)
    """)
    refs = jax_nb("""
        %%refs
        y = jax.shard_map(lambda v: jax.new_ref(v)[...] * 2, mesh=mesh, in_specs=spec, out_specs=spec)(x)
        r[...] = y.sum()
    """)
    assert found(refs) == [("incomplete", 2)]
    assert [(e.kind, e.after) for e in refs.events] == [("write", 20)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "int4", "bool", "complex64"])
def test_any_dtype_is_kept_and_shown(jax_nb, dtype):
    refs = jax_nb(f"""
        %%refs
        r = jax.new_ref(jnp.zeros((30, 20), "{dtype}"))
        r[2:] = jnp.ones((28, 20), "{dtype}")
        jax.freeze(r)
    """)
    [event] = refs.events
    assert event.after.dtype.name == dtype
    assert_array_equal(event.after.astype(bool), event.touched)
    assert event.touched.sum() == frames.frame(refs, 0).touched == 28 * 20


def test_the_python_function(jax_nb):
    jax_nb("def bump(r, i):\n    r[i] += 1\nr = jax.new_ref(x)")
    refs = kernelext.refs(jax_nb["bump"], jax_nb["r"], 2)
    assert accesses(refs) == [("read", "r[2]", 2), ("write", "r[2]", 2)]
    assert jax_nb["r"][2] == 3
