"""Refs and other effects in a JAX cell's graph."""

import pytest
from IPython.core.error import UsageError

pytestmark = pytest.mark.jax_release

CELL = """%%jaxpr
acc = jax.new_ref(x)
acc[1:3] = x[:2]
first, second = acc[0], acc.at[1:][0]
jax.ref.addupdate(acc, 2, first + second)
lax.scan(lambda i, e: (state.__setitem__(i, e) or i + 1, None), 0, x)
lax.cond(first > 0, lambda: acc.__setitem__(0, 1.0), lambda: acc.__setitem__(3, 2.0))
jax.jit(lambda r: r[...] + state[0])(acc), jax.freeze(acc)
"""


@pytest.fixture
def refs_nb(jax_nb):
    jax_nb("state = jax.new_ref(jnp.zeros(4))")
    return jax_nb


def effects(trace):
    return [node for node in trace.stages["jaxpr"].nodes if node.effect]


def test_each_use_names_its_ref_and_follows_the_last(refs_nb):
    trace = refs_nb(CELL)
    nodes = effects(trace)
    (state,) = [node for node in trace.stages["jaxpr"].terminals if node.ref]
    position = {node.id: at for at, node in enumerate(nodes)} | {state.id: "input"}
    assert [(n.effect, n.ref, n.lines, [position[i] for i in n.after]) for n in nodes] == [
        ("create", "acc", (2,), []),
        ("write", "acc", (3,), [0]),
        ("read", "acc", (4,), [1]),
        ("read", "acc", (4,), [1]),
        ("accumulate", "acc", (5,), [2, 3]),
        ("write", "state", (6,), ["input"]),
        ("write", "acc", (7,), [4]),  # neither branch waits for the other
        ("write", "acc", (7,), [4]),
        ("read", "acc", (8,), [6, 7]),
        ("read", "state", (8,), [5]),
        ("free", "acc", (8,), [8]),
    ]
    assert [node.index for node in nodes[1:5]] == ["[1:3]", "[0]", "[1:][0]", "[2]"]
    assert (nodes[5].group[0], nodes[5].index, nodes[5].outputs) == ("scan", "[i]", ())
    assert refs_nb("state[...].tolist()") == [0, 0, 0, 0]


def test_discharged_is_the_same_program_made_pure(refs_nb):
    trace = refs_nb(CELL)
    assert list(trace.stages)[:3] == ["jaxpr", "discharged", "stablehlo"]
    stage = trace.stages["discharged"]
    assert "Ref" not in stage.text
    assert not any(node.effect for node in stage.nodes)
    assert [t.name for t in stage.terminals if t.op == "output"][-1] == "new state"
    updates = [node for node in stage.nodes if node.op == "dynamic_update_slice"]
    assert {node.lines for node in updates} == {(3,), (5,), (6,), (7,)}
    assert updates[0].origins == effects(trace)[1].origins
    assert "discharged" not in refs_nb("%jaxpr x + 1").stages


def test_a_reads_transpose_is_an_accumulation(refs_nb):
    trace = refs_nb("%%jaxpr --grad\nlocal = jax.new_ref(x)\na = state[1]\nb = local[:2]\na * b")
    backward = [(n.effect, n.ref, n.index, n.lines) for n in effects(trace) if n.backward]
    assert ("accumulate", "grad state", "[1]", (3,)) in backward
    assert ("accumulate", "grad local", "[:2]", (4,)) in backward
    outputs = [node.name for node in trace.stages["jaxpr"].terminals if node.op == "output"]
    assert sorted(outputs) == ["grad state", "grad x"]
    assert refs_nb("%check -t cpu --grad jnp.sin(state[1:] + x[0])").ok


def test_tangents_and_batches_of_refs(refs_nb):
    trace = refs_nb(
        "%%jaxpr --jvp\na, b = jax.new_ref(x), jax.new_ref(x)\na[0] = state[1]\na[:] * b[:]"
    )
    assert {node.ref for node in effects(trace)} == {
        *("a", "b", "state"),
        *("tangent a", "tangent b", "tangent state"),
    }
    (write,) = effects(refs_nb("%%jaxpr --vmap state,x\nstate[...] = x"))
    assert (write.effect, write.ref, write.lines) == ("write", "state", (2,))


def test_prints_and_callbacks_are_marked(jax_nb):
    trace = jax_nb("""
        %%jaxpr
        jax.debug.print("{}", x, ordered=True)
        y = jax.pure_callback(np.sin, x, x)
        jax.debug.callback(print, y)
        jax.debug.print("{}", y, ordered=True)
    """)
    nodes = effects(trace)
    assert [node.effect for node in nodes] == ["print", "callback", "callback", "print"]
    assert [node.after for node in nodes] == [(), (), (), (nodes[0].id,)]


def test_a_kernels_refs_have_their_parameters_names(jax_nb):
    trace = jax_nb("""
        %%jaxpr
        from jax.experimental import pallas as pl
        def double(source, out):
            out[...] = source[...] * 2
        pl.pallas_call(double, x, interpret=True)(x)
    """)
    assert [(n.effect, n.ref) for n in effects(trace)] == [("read", "source"), ("write", "out")]


def test_a_ref_used_after_freeze(jax_nb):
    with pytest.raises(UsageError, match="Line 4: .* frozen on line 3"):
        jax_nb("%%jaxpr\nr = jax.new_ref(x)\ny = jax.freeze(r)\njax.jit(lambda r: r[0])(r)")


@pytest.mark.parametrize("cell", ["state[...] * x", "state[...] = lax.stop_gradient(x)\nx * x"])
def test_a_whole_ref_under_grad(refs_nb, cell):
    assert refs_nb(f"%%check -t cpu --grad\n{cell}").ok
    assert not refs_nb(f"%%refs --grad\n{cell}").findings


def test_a_ref_as_the_output(refs_nb):
    cell = "\nacc = jax.new_ref(x)\nacc[0] = 2.0\nacc, state"
    assert not refs_nb(f"%%refs{cell}").findings
    assert refs_nb(f"%%kernels -t cpu{cell}").kernels


def test_freezing_the_notebooks_ref(refs_nb):
    trace = refs_nb("%jaxpr jax.freeze(state)")
    for name in ("discharged", "stablehlo"):
        with pytest.raises(UsageError, match="^The cell freezes `state`"):
            trace.stages[name]


def test_a_mask_is_no_list_of_indices(refs_nb):
    timeline = refs_nb("%%refs\nstate[x > 2] = x")
    assert not timeline.events
    assert [(f.line, "boolean mask" in f.message) for f in timeline.findings] == [(2, True)]
