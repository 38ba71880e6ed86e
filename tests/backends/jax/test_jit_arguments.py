"""The arguments of a `jax.jit` that a cell calls: donation, shardings and compiler options."""

import re

import pytest

pytestmark = pytest.mark.jax_release

CACHE = """
S = jax.ShapeDtypeStruct
cache, row, at = S((8192, 8192), "float32"), S((1, 8192), "float32"), S((), "int32")
update = jax.jit(lax.dynamic_update_slice, donate_argnums=0)
"""
MESH = """
mesh = jax.make_mesh((8,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
rows, columns = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P(None, "d"))
m = jnp.ones((8, 64))
"""


def kinds(result):
    return [(finding.kind, finding.line) for finding in result.findings]


def reused(trace):
    """Return the label of the output that takes each donated input's buffer."""
    main = next(line for line in trace.stages["stablehlo"].text.split("\n") if "@main" in line)
    outputs = [node.name for node in trace.stages["jaxpr"].terminals if node.op == "output"]
    pairs = re.findall(r"%arg(\d+): \S+ \{tf.aliasing_output = (\d+)", main)
    return {trace.inputs[int(given)]: outputs[int(taken)] for given, taken in pairs}


@pytest.mark.parametrize(
    "call",
    [
        "update(cache, row, (at, 0))",
        "update(update(cache, row, (at, 0)), row, (0, 0))",
        "jax.jit(lambda c: c.at[:1].set(row), donate_argnames='c', inline=True)(cache)",
    ],
)
def test_a_donated_cache_is_updated_in_place(jax_nb, call):
    jax_nb(CACHE)
    trace = jax_nb(f"%kernels {call}")
    assert {kernel.bytes_written for kernel in trace.kernels} == {8192 * 4}
    assert (trace.findings, reused(trace)) == ((), {"cache": "result"})


def test_without_donation_the_cache_is_copied(jax_nb):
    jax_nb(CACHE)
    trace = jax_nb("%kernels lax.dynamic_update_slice(cache, row, (at, 0))")
    assert max(kernel.bytes_written for kernel in trace.kernels) == 8192 * 8192 * 4


def test_a_training_step_keeps_its_update_and_pairs_its_buffers_as_jit_does(jax_nb):
    jax_nb("""
        params, momentum = {"a": w + 1, "b": w + 2}, {"a": w + 3, "b": w + 4}
        def step(params, momentum):
            loss, grads = jax.value_and_grad(lambda p: jnp.tanh(x @ p["a"] @ p["b"]).sum())(params)
            momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
            return jax.tree.map(lambda p, m: p - m, params, momentum), momentum, loss
        step = jax.jit(step, donate_argnums=(0, 1))
    """)
    trace = jax_nb("%%kernels\np, m, loss = step(params, momentum)\nm, p")
    assert reused(trace) == {
        f"{name}[{key!r}]": f"result[{at}][{key!r}]"
        for at, name in enumerate(["momentum", "params"])
        for key in "ab"
    }
    only_loss = jax_nb("%%kernels\np, m, loss = step(params, momentum)\nloss")
    assert reused(only_loss)["params['a']"] == "new params['a']"
    assert any("subtract" in kernel.ops for kernel in only_loss.kernels)
    assert jax_nb("%check step(params, momentum)").ok
    assert jax_nb("params['a'][0, 0].item(), momentum['b'][0, 1].item()") == (3, 4)


def test_flax_and_equinox_donate(jax_nb):
    jax_nb("""
        import equinox as eqx
        from flax import nnx
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0), kernel_init=nnx.initializers.ones)
        @nnx.jit(donate_argnames="model")
        def decay(model):
            model.kernel[...] *= 0.5
        halve = eqx.filter_jit(lambda a, m: (m[0] * a, m[1]), donate="all-except-first")
    """)
    assert reused(jax_nb("%trace decay(model)"))["model.kernel"] == "new model.kernel"
    assert reused(jax_nb("%trace halve(x, (w, 'static'))")) == {"w": "result[0]"}
    assert jax_nb("model.kernel[0, 0].item(), w[0, 0].item()") == (1, 2)


@pytest.mark.parametrize(
    ("flags", "code", "kind", "words"),
    [
        ("", "y = spend(x)\ny + x", "unsupported", "needs `x` later"),
        ("", "jax.jit(jnp.sum, donate_argnums=0)(x)", "jit_argument", "`x` saves nothing"),
        ("--grad", "spend(x)", "jit_argument", "--grad needs"),
        ("-t metal", "spend(x)", "jit_argument", "can't donate on metal"),
    ],
)
def test_a_donation_that_cannot_be_had(jax_nb, flags, code, kind, words):
    jax_nb("spend = jax.jit(jnp.sin, donate_argnums=0)")
    trace = jax_nb(f"%%trace {flags}\n{code}")
    (finding,) = trace.findings
    assert (finding.kind, words in finding.message, reused(trace)) == (kind, True, {})


def test_compiler_options(jax_nb):
    jax_nb("""
        def f(a):
            return jnp.sin(a) * 2
        apart = jax.jit(f, compiler_options={"xla_disable_hlo_passes": "fusion"})
        other = jax.jit(f, compiler_options={"xla_disable_hlo_passes": "cse"})
    """)
    assert len(jax_nb("%kernels jax.jit(f)(x)").kernels) == 1
    trace = jax_nb("%kernels apart(x)")
    own = jax_nb("apart.lower(x).compile().as_text()").partition("ENTRY")[2]
    assert len(trace.kernels) == own.count(" fusion(") > 1
    assert trace.findings == ()
    assert kinds(jax_nb("%%trace\ny = apart(x)\ny + 1")) == [("jit_argument", 2)]
    assert kinds(jax_nb("%%trace\ny = apart(x)\nother(y)")) == [("jit_argument", 3)]
    assert jax_nb("%run_on apart(x)").tolist() == jax_nb("apart(x)").tolist()
    nested = "jax.jit(lambda a: apart(a))"
    if jax_nb("jax.__version_info__") < (0, 12, 2):
        with pytest.raises(ValueError, match="top-level"):  # as in a plain cell
            jax_nb(f"%trace {nested}(x)")
    else:  # JAX now ignores the inner function's options
        own = jax_nb(f"{nested}.lower(x).compile().as_text()").partition("ENTRY")[2]
        assert len(jax_nb(f"%kernels {nested}(x)").kernels) == own.count(" fusion(") == 1
    wrong = jax_nb("%kernels jax.jit(f, compiler_options={'nope': 1})(x)")
    assert "No such compile option: 'nope'" in wrong.findings[0].message


def test_shardings(jax_nb):
    jax_nb(MESH + "f = jax.jit(jnp.sin, in_shardings=rows, out_shardings=columns)")
    trace = jax_nb("%kernels f(m)")
    ends = {n.name: (n.sharding, n.shapes) for n in trace.stages["hlo"].terminals}
    assert ends["m"] == ("P('d', None)", ((1, 64),))
    assert ends["result"] == ("P(None, 'd')", ((8, 8),))
    assert [each.kind for each in trace.collectives] == ["all-to-all"]
    jax_nb("by_rows, by_columns = jax.device_put(m, rows), jax.device_put(m, columns)")
    assert kinds(jax_nb("%trace f(by_rows)")) == []
    assert kinds(jax_nb("%trace f(by_columns)")) == [("unsupported", 1)]
    with pytest.raises(ValueError, match="does not match"):
        jax_nb("f(by_columns)")
    offloaded = "%trace jax.jit(jnp.sin, out_shardings=rows.with_memory_kind('pinned_host'))(m)"
    assert kinds(jax_nb(offloaded)) == [("jit_argument", 1)]
