"""Why `jax.jit` compiled again."""

import pytest

from kernelext.model.recompiles import Change

pytestmark = pytest.mark.jax_release

DEFINE = """
def step(p, n=1):
    return jax.tree.map(lambda a: a * 2, p)
f = jax.jit(step, static_argnames="n")
a = np.ones(3, "float32")
class Config: pass
config = Config()
"""


def test_a_weak_type_and_then_a_shape(jax_nb):
    value = jax_nb("""
        %%recompiles -o r
        f = jax.jit(lambda x: x * 2)
        f(1.)
        f(2.)
        f(jnp.float32(1))
        f(jnp.ones(2))
    """)
    report = jax_nb["r"]
    assert value.tolist() == [2, 2]
    assert [(each.kind, each.line) for each in report.findings] == [
        ("recompile", 5),
        ("recompile", 6),
    ]
    assert [(each.function, each.line, each.changes) for each in report.compilations] == [
        ("f", 3, ()),
        ("f", 5, (Change("weak type", "x", "weak float32[]", "float32[]"),)),
        ("f", 6, (Change("shape", "x", "float32[]", "float32[2]"),)),
    ]
    assert repr(report) == "Recompiles(3 compiled, 2 of them again; findings: 2)"


CASES = [
    ("f({'w': a})", "f({'w': a[:2]})", ("shape", "p['w']", "float32[3]", "float32[2]")),
    ("f(a)", "f(a.astype('int32'))", ("dtype", "p", "float32", "int32")),
    ("f(a, n=1)", "f(a, n=2)", ("static value", "n", "1", "2")),
    ("f(a, 1)", "f(a, 2)", ("static value", "n", "1", "2")),
    ("f(a, config)", "f(a, Config())", ("static object", "n", "", "<Config>")),
    ("f({'w': [a]})", "f({'w': [a, a]})", ("structure", "p['w']", "list of 1", "list of 2")),
    ("f(a)", "f(p=a)", ("passing", "p", "by position", "by keyword")),
    (
        "f(jax.device_put(a, jax.devices('cpu')[0]))",
        "f(jax.device_put(a, jax.devices('cpu')[1]))",
        ("sharding", "p", "cpu:0", "cpu:1"),
    ),
    (
        "f(a)",
        "with jax.default_matmul_precision('highest'): f(a)",
        ("setting", "jax_default_matmul_precision", "None", "'highest'"),
    ),
    ("f(a)", "f.lower(a[:1]).compile()", ("shape", "p", "float32[3]", "float32[1]")),
    ("f(a)", "f.trace(a[:1]).lower().compile()", ("shape", "p", "float32[3]", "float32[1]")),
]


@pytest.mark.parametrize("earlier", [True, False], ids=["earlier cell", "same cell"])
@pytest.mark.parametrize(("first", "second", "change"), CASES)
def test_each_cause(jax_nb, first, second, change, earlier):
    jax_nb(DEFINE + first * earlier)
    jax_nb(f"%%recompiles -o r\n{first}\n{second}")
    (finding,) = jax_nb["r"].findings
    assert (finding.kind, finding.line, finding.count) == ("recompile", 3, 1)
    assert finding.compilations[0].changes == (Change(*change),)
    assert f"`{change[1]}`" in finding.message
    assert finding.fix
    assert len(jax_nb["r"].compilations) == 2 - earlier


def test_one_finding_for_a_loop_and_as_many_traces_as_without(jax_nb):
    jax_nb("traces = []\nf = jax.jit(lambda v: traces.append(v.shape) or v + 1)")
    jax_nb("def call(n):\n    return f(np.ones(n))")
    helper = jax_nb.last_number
    jax_nb("%%recompiles -o r\nfor n in [1, 2, 3, 2, 1, 4]:\n    call(n)")
    jax_nb("call(3)")
    (finding,) = jax_nb["r"].findings
    assert (finding.line, finding.count) == (3, 3)
    assert f"3 times (In [{helper}], line 2)" in finding.message
    assert jax_nb["traces"] == [(1,), (2,), (3,), (4,)]


def test_a_new_function_each_time(jax_nb):
    jax_nb("%%recompiles -o r\nfor i in range(3):\n    jax.jit(lambda v: v + i)(x)")
    (finding,) = jax_nb["r"].findings
    assert finding.count == 2
    assert "new function object" in finding.message


def test_first_compilations_are_no_findings(jax_nb):
    jax_nb("def loss(v):\n    return (v * v).sum()\nf = jax.jit(loss)\njax.eval_shape(f, w)")
    jax_nb("%%recompiles -o r\nf(x)\njax.jit(jax.grad(loss))(x)\njax.grad(f)(x)\njax.vmap(f)(w)")
    report = jax_nb["r"]
    assert not report.findings
    assert [c.function for c in report.compilations] == ["loss", "loss", "grad(loss)", "vmap(loss)"]


@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_under_a_transformation(jax_nb, transform):
    jax_nb("f = jax.jit(lambda v: jnp.sin(v).sum())")
    jax_nb(f"%%recompiles -o r\njax.{transform}(f)(x)\njax.{transform}(f)(np.ones(5, 'float32'))")
    (finding,) = jax_nb["r"].findings
    assert finding.compilations[0].changes == (Change("shape", "v", "float32[4]", "float32[5]"),)


def test_jaxs_own_operations_are_apart_until_a_line_repeats_them(jax_nb):
    jax_nb("""
        %%recompiles -o r
        jnp.cosh(np.ones((3, 71)))
        for n in range(4):
            jnp.sinh(np.ones((n, 73)))
        for n in range(3):
            lax.scan(lambda c, e: (c + e, c), x[0], x)
    """)
    report = jax_nb["r"]
    assert not report.compilations
    assert "cosh" in {each.function for each in report.operations}
    shapes, scan = report.findings
    assert (shapes.line, shapes.count, scan.line, scan.count) == (4, 4, 6, 3)
    assert "`float32[0,73]` → `float32[1,73]`" in shapes.message
    assert "body" in scan.message


def test_a_large_pytree_is_one_short_finding(jax_nb):
    jax_nb(DEFINE + "f(a)\ntree = {f'w{i}': a for i in range(9)}\nf(tree)")
    jax_nb("""
        %%recompiles -o r
        f({name: a.astype('int32') for name in tree})
        f(tree | {'bias': a})
    """)
    dtypes, keys = jax_nb["r"].findings
    assert "`p['w2']` changed dtype, `float32` → `int32`; and 6 more." in dtypes.message
    assert "`{…}` → `{'bias', …}`" in keys.message


def test_a_flax_modules_mode_is_named(jax_nb):
    jax_nb("""
        from flax import nnx
        net = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        call = nnx.jit(lambda net, x: net(x))
    """)
    jax_nb("%%recompiles -o report\ncall(net, x); net.eval(); call(net, x)")
    (finding,) = jax_nb["report"].findings
    assert "`deterministic=False` → `deterministic=True`" in finding.message
