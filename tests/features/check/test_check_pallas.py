"""`%%check` on Pallas kernels: their values against jax.numpy, and a seeded fault of each kind."""

import textwrap

import jax
import numpy as np
import pytest

from kernelext.backends.jax import pallas
from kernelext.support.errors import Unavailable

pytestmark = pytest.mark.jax_release

SETUP = """
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
v = jnp.arange(1.0, 7.0)
a = jnp.arange(24.0).reshape(4, 6) % 5
one = jax.ShapeDtypeStruct((1,), "float32")
four, each = pl.BlockSpec((4,), lambda i: i), pl.BlockSpec((1,), lambda i: i)
def semantics(*words):
    return pltpu.CompilerParams(dimension_semantics=words)
"""


@pytest.fixture
def check(jax_nb):
    jax_nb(SETUP)

    def run(flags, cell):
        if "plgpu" in cell:  # jax 0.12.2 has no Triton back end
            jax_nb.names["plgpu"] = pytest.importorskip("jax.experimental.pallas.triton")
        return jax_nb(f"%%check {flags}\n{textwrap.dedent(cell).strip()}")

    return run


def kernel(body, call):
    """A cell whose kernel's body begins on line 3."""
    body = textwrap.indent(body.replace("; ", "\n"), "    ")
    return f"def k(x_ref, o_ref, *s):\n{body}\npl.pallas_call(k, {call})(v)"


I = "pl.program_id(0)"  # noqa: E741
AT = f"at = {I} * 4 + jnp.arange(4)"
SCRATCH = "scratch_shapes=[pltpu.VMEM((1,), 'float32')]"
SUM = f"pl.when({I} == 0)(lambda: o_ref.__setitem__(0, 0.0)); o_ref[0] += x_ref[{I}]"

FAULTS = {
    "a load with no mask": (
        "-t h100",
        kernel(f"{AT}; plgpu.store(o_ref.at[at], x_ref[at], mask=at < 6)", "v, grid=2"),
        4,
        "program (1) reads `x_ref[6]`, which is out of bounds: it has the shape [6]",
    ),
    "a mask that is off by one": (
        "",
        kernel(f"{AT}; plgpu.store(o_ref.at[at], at * 1.0, mask=at <= 6)", "v, grid=2"),
        4,
        "program (1) writes `o_ref[6]`, which is out of bounds",
    ),
    "an index that goes negative, beside literals that may": (
        "-t tpu",
        kernel(f"x_ref[-1]; o_ref[{I} - 1] = -1", "jnp.zeros(6, int), grid=6"),
        4,
        "program (0) writes `o_ref[-1]`",
    ),
    "a block outside": (
        "",
        kernel("o_ref[...] = x_ref[...]", "v, grid=3, in_specs=[four], out_specs=four"),
        4,
        "program (2) gets block [2] of `x_ref`",
    ),
    "a ragged block that Triton doesn't mask": (
        "",
        kernel(
            "o_ref[...] = jnp.ones(4)",
            "v, grid=2, out_specs=four, compiler_params=plgpu.CompilerParams()",
        ),
        3,
        "program (1) writes `o_ref[6]`, which is out of bounds",
    ),
    "no other": (
        "",
        kernel(
            f"{AT}; part = plgpu.load(x_ref.at[at], mask=at < 6); o_ref[{I}] = (part < 0).sum()",
            "jnp.zeros(2, int), grid=2",
        ),
        4,
        "program (1) loads `x_ref[[4, 5, 6, 7]]` with a mask and no `other`. `o_ref[1]` depends",
    ),
    "padding": (
        "-t tpu",
        kernel(f"o_ref[{I}] = x_ref[...].sum()", "jnp.zeros(2), grid=2, in_specs=[four]"),
        3,
        "program (1) reads `x_ref[6]`, which is a block's padding",
    ),
    "an output that is read first": (
        "",
        kernel("o_ref[0] += x_ref[0]", "one, interpret=True"),
        3,
        "the only program reads `o_ref[0]` before anything has written it",
    ),
    "scratch that is read first": (
        "",
        kernel("s[0][0] += x_ref[0]; o_ref[0] = s[0][0]", f"one, {SCRATCH}"),
        3,
        "reads `s[0][0]` before anything has written it. `o_ref[0]` depends",
    ),
    "a grid that is too short": (
        "",
        kernel("o_ref[...] = x_ref[...]", "v, grid=1, in_specs=[four], out_specs=four"),
        4,
        "no program writes `o_ref[4]`, so it can hold anything. That is so for 2 of its 6",
    ),
    "two writers": (
        "-t h100",
        kernel(f"o_ref[0] = x_ref[{I}]", "one, grid=2"),
        3,
        "program (1) writes `o_ref[0]`, which program (0) writes too",
    ),
    "a repeated index": (
        "-t h100",
        kernel("o_ref[jnp.zeros(2, int)] = x_ref[:2]", "one"),
        3,
        "writes different values to `o_ref[0]` in one store",
    ),
    "a shift in place": (
        "-t h100",
        kernel(f"o_ref[{I}] = x_ref[{I} + 1]", "v, grid=2, input_output_aliases={0: 0}"),
        3,
        "program (1) writes `o_ref[1]`, which program (0) reads",
    ),
    "a sum over a parallel axis": (
        "",
        kernel(SUM, "one, grid=6, compiler_params=semantics('parallel')"),
        4,
        "program (1) reads `o_ref[0]`, which program (0) writes",
    ),
    "scratch across a parallel axis": (
        "-t tpu",
        kernel(
            f"pl.when({I} == 0)(lambda: s[0].__setitem__(0, 1.0)); o_ref[0] = s[0][0]",
            f"v, grid=6, out_specs=each, {SCRATCH}, compiler_params=semantics('parallel')",
        ),
        4,
        "program (1) reads `s[0][0]`, which a parallel program wrote",
    ),
    "a block that a TPU has left": (
        "-t tpu",
        kernel(
            f"o_ref[0] = jnp.where({I} < 2, 0, o_ref[0]) + 1",
            "jnp.zeros(2), grid=4, out_specs=pl.BlockSpec((1,), lambda i: i % 2)",
        ),
        3,
        "only over consecutive steps",
    ),
}


@pytest.mark.parametrize(("flags", "cell", "line", "said"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named_at_its_line(check, flags, cell, line, said):
    (row,) = check(flags, cell).rows
    assert (row.status, row.emulated, row.line) == ("undefined", True, line)
    assert said in row.message


def test_a_sum_over_the_grid_is_right_only_where_the_grid_runs_in_order(check):
    cell = kernel(SUM, "one, grid=6").replace("pl.pallas_call", "y = pl.pallas_call")
    cpu, tpu, h100, metal = check("-t cpu,tpu,h100,metal", f"{cell}\nassert y[0] == 21\ny * 2").rows
    assert [r.status for r in (cpu, tpu, h100)] == ["match", "match", "undefined"]
    assert (cpu.emulated, cpu.kernels_run, cpu.compared) == (True, 1, ("result",))
    assert "On a GPU it would race" in cpu.message
    assert "only the cell's own assertions" in tpu.message
    assert "Nothing was compiled for tpu" in tpu.message and not tpu.compared
    assert metal.status == "unavailable"


def test_an_assertion_gets_values_and_a_wrong_kernel_fails_it(check, jax_nb, capsys):
    cell = """
        expected = np.asarray(v) * 2
        def double(x_ref, o_ref):
            o_ref[...] = x_ref[...] * FACTOR
        y = jax.jit(pl.pallas_call(double, v, grid=2, in_specs=[four], out_specs=four))(v)
        print(f"{y.max():.1f}", y[:2])
        np.testing.assert_allclose(y, expected)
    """
    result = check("-t tpu", cell.replace("FACTOR", "2"))
    assert (result.ok, result.findings) == (True, ())
    assert capsys.readouterr().out.count("12.0 [2. 4.]") == 1
    (row,) = check("", cell.replace("FACTOR", "x_ref[...]")).rows
    assert (row.status, row.line) == ("mismatch", 7)
    assert "Mismatched elements: 5 / 6" in row.message
    assert "y" not in jax_nb.names
    with pytest.raises(jax.errors.TracerArrayConversionError):  # there is no kernel in this one
        check("", "np.asarray(v) * v")


def test_masks_and_atomics_are_no_faults(check):
    cell = """
        def count(x_ref, _, o_ref):
            at = pl.program_id(0) * 4 + jnp.arange(4)
            bins = plgpu.load(x_ref.at[at], mask=at < 6).astype(int) // 3
            plgpu.atomic_add(o_ref, (bins,), jnp.ones(4) * x_ref[-1], mask=at < 6)
        zeros = jnp.zeros(3)
        y = pl.pallas_call(count, zeros, grid=2, input_output_aliases={1: 0})(v, zeros)
        assert y.tolist() == [2 * 6, 3 * 6, 1 * 6]
    """
    h100, tpu = check("-t h100,tpu", cell).rows
    assert (h100.status, tpu.status) == ("match", "unavailable")
    assert "written for a GPU" in tpu.message


def test_a_lock_is_no_race_and_what_is_left_unchecked_is_said(check):
    cell = """
        def add(_, __, lock_ref, o_ref):
            lax.while_loop(lambda held: held == 1, lambda _: plgpu.atomic_cas(lock_ref, 0, 1), 1)
            o_ref[...] += 1
            plgpu.atomic_cas(lock_ref, 1, 0)
        z = jnp.int32(0)
        assert pl.pallas_call(add, (z, z), grid=4, input_output_aliases={0: 0, 1: 1})(z, z)[1] == 4
    """
    (row,) = check("-t h100", cell).rows
    assert row.status == "match" and "races in it are missed" in row.message


def test_a_kernel_that_jax_ships_and_that_asks_for_the_tpus_generation(check):
    cell = """
        from jax.experimental.pallas.ops.tpu.megablox import gmm
        rows, experts = jnp.arange(32.0).reshape(8, 4), jnp.arange(32.0).reshape(2, 4, 4)
        y = gmm(rows, experts, jnp.array([3, 5]), tiling=(4, 4, 4))
        assert (y == jnp.vstack([rows[:3] @ experts[0], rows[3:] @ experts[1]])).all()
    """
    (row,) = check("-t tpu", cell).rows
    assert (row.status, row.kernels_run) == ("match", 1)


def test_a_training_step_with_a_ragged_tpu_matmul(check, jax_nb):
    jax_nb("""
        def product(p, q, masks):
            def matmul(p_ref, q_ref, o_ref, sum_ref):
                step = pl.program_id(1)
                @pl.when(step == 0)
                def _():
                    sum_ref[...] = jnp.zeros_like(sum_ref)
                inside = (step * 4 + jnp.arange(4) < len(q)) | (not masks)
                left = jnp.where(inside, p_ref[...], 0)
                sum_ref[...] += left @ jnp.where(inside[:, None], q_ref[...], 0)
                o_ref[...] = sum_ref[...]
            return pl.pallas_call(
                matmul,
                jax.ShapeDtypeStruct((len(p), q.shape[1]), p.dtype),
                grid=(pl.cdiv(len(p), 3), pl.cdiv(len(q), 4)),
                in_specs=[
                    pl.BlockSpec((3, 4), lambda i, k: (i, k)),
                    pl.BlockSpec((4, q.shape[1]), lambda i, k: (k, 0)),
                ],
                out_specs=pl.BlockSpec((3, q.shape[1]), lambda i, k: (i, 0)),
                scratch_shapes=[pltpu.VMEM((3, q.shape[1]), p.dtype)],
                compiler_params=semantics("parallel", "arbitrary"),
            )(p, q)
        def layer(masks):
            f = jax.custom_vjp(lambda p, q: product(p, q, True))
            back = lambda kept, g: (product(g, kept[1].T, masks), kept[0].T @ g)
            f.defvjp(lambda p, q: (f(p, q), (p, q)), back)
            return f
        def loss(f, weights):
            return lax.scan(lambda h, w: (jnp.tanh(f(h, w)), None), a, weights)[0].sum()
        weights = jnp.sin(jnp.arange(72.0)).reshape(2, 6, 6) / 4
    """)
    defined = jax_nb.last_number
    cell = """
        step = lambda f: jax.jit(jax.grad(lambda w: loss(f, w)))(weights)
        np.testing.assert_allclose(step(layer(True)), step(jnp.dot), atol=1e-5)
    """
    (row,) = check("-t tpu", cell).rows
    assert (row.status, row.kernels_run) == ("match", 4)
    assert "emulator alone" not in row.message
    (row,) = check("-t tpu --grad", "loss(layer(False), weights)").rows
    assert (row.status, row.line) == ("undefined", 2)
    assert f"(In [{defined}], line 9), program (0, 1) reads `q_ref[6, 0]`" in row.message


def test_the_cell_sees_its_target_and_a_mapped_kernel_is_checked(check):
    cell = """
        def last(x_ref, o_ref):
            o_ref[0] = x_ref[pl.program_id(0) + 6]
        pl.pallas_call(last, one, grid=1)(a) if jax.default_backend() == "tpu" else a[-1]
    """
    tpu, h100 = check("-t tpu,h100 --vmap a", cell).rows
    assert (tpu.status, tpu.line, h100.status) == ("undefined", 3, "unavailable")
    assert "program (0, 0) reads `x_ref[6]`" in tpu.message


ENDLESS = kernel("o_ref[0] = lax.while_loop(lambda n: n > 0, jnp.abs, x_ref[0])", "one")


@pytest.mark.parametrize(
    ("flags", "cell", "line", "said"),
    [
        ("--limit 0.5", ENDLESS, 3, "the limit of 0.5 s"),
        (
            "--limit 3",
            kernel("o_ref[0] = x_ref[0]", "one, grid=2**30"),
            4,
            "1,073,741,824 programs",
        ),
        ("", kernel("o_ref[...] = pltpu.prng_random_bits((1,)) * 1.0", "one"), 3, "on the CPU"),
    ],
    ids=["endless", "huge", "a TPU's own"],
)
def test_what_cannot_be_run_is_said(check, flags, cell, line, said):
    (row,) = check(flags, cell).rows
    assert (row.status, row.line) == ("unavailable", line)
    assert said in row.message


def test_a_traced_cell_gets_a_kernels_values(jax_nb, monkeypatch):
    jax_nb(SETUP)
    cell = kernel("o_ref[...] = x_ref[...] * 2", "v").replace("pl.pallas", "y = pl.pallas")
    trace = jax_nb(f"%%jaxpr\n{cell}\njnp.zeros(int(y[3]))")
    assert "f32[8]" in trace.stages["jaxpr"].text
    assert [(f.kind, f.line) for f in trace.findings] == [("approximate", 5)]
    monkeypatch.setattr(pallas.evaluate, "__defaults__", (0.1,))
    with pytest.raises(Unavailable, match=r"Line 4 needs a kernel's values.*hadn't finished"):
        jax_nb(f"%%jaxpr\n{ENDLESS}.item()")
    assert np.array_equal(jax_nb["v"], np.arange(1, 7))
