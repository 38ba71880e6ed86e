"""`%%check` on JAX cells: XLA's executable against one primitive at a time."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from IPython.core.error import UsageError

import kernelext

pytestmark = pytest.mark.jax_release


@pytest.mark.parametrize(
    "cell",
    [
        "jax.nn.softmax(jnp.tanh(x @ w))",
        "lax.scan(lambda c, a: (c * a, jnp.sin(c)), 1.0, x, reverse=True)",
        "lax.cond(x[0] > 0, jnp.sin, jnp.cos, x)",
        "x * lax.while_loop(lambda n: n < 9, lambda n: n * 2, 1)",
        "x * jax.random.normal(jax.random.key(0), (4,))",
        "jnp.log(x - 2).astype(jnp.bfloat16) * 3",
    ],
)
def test_cells_that_match(jax_nb, cell):
    (row,) = jax_nb(f"%%check -t cpu --grad\n{cell}").rows
    assert (row.status, row.emulated) == ("match", False)
    assert row.kernels_run > 0
    assert any("x" in label for label in row.compared)


def test_a_ref_is_compared_and_left_alone(jax_nb):
    jax_nb("r = jax.new_ref(x)")
    check = jax_nb("%%check -t cpu\nr[1] += 5\nr[...].sum()")
    assert check.ok and "r (in place)" in check.rows[0].compared
    assert np.array_equal(jax_nb["r"][...], [1, 2, 3, 4])


def test_an_overflow_that_xla_simplifies_away(jax_nb, tmp_path):
    jax_nb("big = x * 40\n@jax.jit\ndef softly(a):\n    return jnp.log(jnp.exp(a))")
    if np.isinf(jax_nb("softly(big)")).any():
        pytest.skip("this XLA keeps log(exp(a))")
    check = jax_nb("%%check -t cpu\ny = big + 1\nz = softly(y)\nz * 2")
    (row,) = check.rows
    assert (row.status, row.line, check.ok) == ("mismatch", 3, False)
    wrong = row.mismatch
    assert (wrong.count, wrong.index, wrong.got, wrong.expected) == (2, (2,), 242, np.inf)
    (tmp_path / "repro.py").write_text(row.script)
    assert "import kernelext" not in row.script
    done = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True)
    assert "inf location mismatch" in done.stderr


def test_a_primitive_whose_lowering_is_wrong(jax_nb):
    jax_nb("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        double = Primitive("double")
        double.def_impl(lambda a: a * 2)
        double.def_abstract_eval(lambda a: a)
        mlir.register_lowering(double, mlir.lower_fun(lambda a: a * a, multiple_results=False))
    """)
    (row,) = jax_nb("%%check -t cpu\ny = x + 1\nz = double.bind(y)\nz - 1").rows
    assert (row.status, row.line) == ("mismatch", 3)
    assert (row.mismatch.count, row.mismatch.got, row.mismatch.expected) == (3, 24, 9)


def test_an_absent_device_is_unavailable():
    check = kernelext.check(jax.nn.gelu, jax.numpy.ones(3), target=["cpu", "tpu"])
    assert [row.status for row in check.rows] == ["match", "unavailable"]
    assert "isn't emulated" in check.rows[1].message


def test_a_shape_has_no_values(jax_nb):
    jax_nb("ghost = jax.ShapeDtypeStruct((4,), jnp.float32)")
    with pytest.raises(UsageError, match="`ghost` is a ShapeDtypeStruct"):
        jax_nb("%check jnp.sin(ghost)")


@pytest.mark.cuda
def test_jax_on_an_attached_gpu(jax_nb):
    (row,) = jax_nb("%check -t cuda --grad jnp.tanh(x @ w / 9)").rows
    assert (row.status, row.emulated) == ("match", False)
