"""`--dynamic` for JAX, and calls of exported functions."""

import pytest
from test_jax import linked
from test_targets_jax import plugin

from kernelext.support.errors import UsageError

pytestmark = pytest.mark.jax_release

BATCH = "a, b = jnp.ones((6, 4)), jax.ShapeDtypeStruct((6, 4), 'float32')\nhost = np.ones((3, 4))"
EXPORT = """
m = jnp.ones((8, 64))
f = jax.jit(lambda a: jnp.tanh(a @ a.T).sum(0))
any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), "float32")
"""
FLOPS = 2 * 8 * 8 * 64 + 64 + 64


def figures(trace):
    kernels = [(k.ops, k.lines, k.runs, k.flops, k.bytes_read) for k in trace.kernels]
    return trace.flops, trace.costs.nbytes, trace.costs.memory.peak, kernels


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", "jnp.tanh(a @ w + b).reshape(-1, 2)"),
        ("--grad", "jnp.tanh(a @ w + b)"),
        ("--vmap a,b", "jnp.tanh(a @ w + b)"),
        ("", "lax.scan(lambda s, row: (s @ w + row, s), x, a + b)"),
    ],
)
def test_symbolic_stages_have_the_figures_of_the_present_size(jax_nb, flags, code):
    jax_nb(BATCH)
    trace = jax_nb(f"%%kernels {flags} --dynamic a:0,b:0\n{code}")
    assert "f32[s0,4]" in trace.stages["jaxpr"].text
    assert "tensor<?x4xf32>" in linked(trace.stages["stablehlo"], 2)
    assert ("s0", 4) in trace.stages["jaxpr"].terminals[0].shapes + trace.stages["jaxpr"].terminals[
        1
    ].shapes
    fixed = jax_nb(f"%%kernels {flags}\n{code}")
    assert figures(trace) == figures(fixed)
    assert [value.nbytes for value in trace.saved] == [value.nbytes for value in fixed.saved]


def test_sizes_as_values_and_several_symbols(jax_nb, capsys):
    jax_nb(BATCH)
    trace = jax_nb("%%kernels --dynamic a,host:0\nprint(a.shape)\n(a @ host.T) / a.shape[0]")
    assert capsys.readouterr().out.count("(s0, 4)") == 1
    assert trace.stages["jaxpr"].nodes[-1].shapes == (("s0", "s1"),)
    assert trace.flops == 2 * 6 * 3 * 4 + 6 * 3
    assert "constant(0.166666" in trace.stages["hlo"].text


def test_large_and_sharded_sizes(jax_nb):
    jax_nb("""
        mesh = jax.make_mesh((8,), ("d",))
        big = jax.ShapeDtypeStruct((2**20, 2**14), "float32", sharding=jax.NamedSharding(mesh, jax.P("d")))
    """)
    trace = jax_nb("%trace --dynamic big:0 jnp.sin(big.reshape(-1))")
    assert (trace.stages["jaxpr"].terminals[0].shapes, trace.flops) == ((("8*s0", 2**14),), 2**34)


@pytest.mark.parametrize(
    ("axes", "code", "words"),
    [
        ("a:0", "a + b", r"Line 2: .*\(s0, 4\), \(6, 4\).*s0 is axis 0 of `a`.*x:0,y:0"),
        ("a:0", "a * len(a)", "Line 2: --dynamic: this doesn't work for every size"),
        ("a:0", "a if a.shape[0] > 2 else -a", "Line 2: .*'s0' > '2'"),
        ("a:0", "a if a.shape != (6, 4) else -a", "Line 2: .*whether s0 is 6"),
        ("a:2", "a + 1", "has no axis 2"),
        ("c:0", "a + 1", "Unknown input 'c'"),
        ("a:0", "jax.freeze(jax.new_ref(a))", "a Ref needs fixed sizes"),
    ],
)
def test_what_needs_the_size_is_refused(jax_nb, axes, code, words):
    jax_nb(BATCH)
    with pytest.raises(UsageError, match=words):
        jax_nb(f"%%trace --dynamic {axes}\n{code}")


@pytest.mark.parametrize(
    ("export", "findings"),
    [
        ("jax.export.export(f)(m)", []),
        ("jax.export.export(f, platforms=['cuda', 'cpu'])(any_rows)", []),
        ("jax.export.export(f, platforms=['tpu'])(m)", [("unsupported", 2)]),
    ],
)
def test_an_exported_function_is_traced_like_the_function(jax_nb, export, findings):
    jax_nb(f"{EXPORT}exported = {export}")
    trace, plain = jax_nb("%%kernels\nexported.call(m)"), jax_nb("%%kernels\nf(m)")
    assert figures(trace)[3] == figures(plain)[3]
    assert (trace.flops, trace.costs.uncounted, trace.complete) == (FLOPS, (), True)
    assert [(finding.kind, finding.line) for finding in trace.findings] == findings


def test_a_deserialized_function(jax_nb):
    pytest.importorskip("flatbuffers")
    jax_nb(f"{EXPORT}exported = jax.export.deserialize(jax.export.export(f)(any_rows).serialize())")
    trace = jax_nb("%%kernels --dynamic m:0\nexported.call(m)")
    assert (trace.flops, {kernel.lines for kernel in trace.kernels}) == (FLOPS, {(2,)})


def test_loops_and_libraries_in_an_exported_function(jax_nb):
    jax_nb("""
        def exported(f):
            return jax.export.export(jax.jit(f))(w).call
        seven = exported(lambda a: lax.fori_loop(0, 7, lambda i, c: c @ c, a))
        until = exported(lambda a: lax.while_loop(lambda c: c[0, 0] < 9, lambda c: c @ c, a))
        factor = exported(jnp.linalg.cholesky)
    """)
    assert jax_nb("%trace seven(w)").flops == 7 * 2 * 4**3
    assert jax_nb("%trace until(w)").costs.uncounted == ("call_exported",)
    assert jax_nb("%trace factor(w)").costs.uncounted == ("call_exported",)


@plugin
def test_an_exported_function_for_an_absent_card(jax_nb):
    jax_nb(EXPORT)
    trace = jax_nb("%%kernels -t h100\nexported = jax.export.export(f)(any_rows)\nexported.call(m)")
    assert {kernel.lines for kernel in trace.kernels} == {(3,)}
    assert any("tanh" in kernel.ops for kernel in trace.kernels)
    assert "unsupported" not in {finding.kind for finding in trace.findings}
