"""How many launches a JAX cell makes, and whether its kernels are all of its work."""

import re

import jax
import pytest
from test_targets_jax import HAS_PLUGIN, plugin

pytestmark = pytest.mark.jax_release

LAYER = "layer = lambda c: jnp.tanh(c @ m)"
BIG = f"m = jnp.ones((128, 128))\n{LAYER}"
ATTENTION = """
q = jax.ShapeDtypeStruct((2, 1024, 8, 64), "bfloat16")
attend = lambda a: jax.nn.dot_product_attention(a, a, a, implementation="cudnn")
"""


def profiled_launches(function, arguments, folder):
    """Count what XLA's runtime executes on the CPU, apart from its loops and branches."""
    compiled = jax.jit(function).lower(*arguments).compile()
    control = re.findall(r"%(\S+) = .* (?:while|conditional)\(", compiled.as_text())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(compiled(*arguments))
    data = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    names = [dict(event.stats).get("hlo_op") for event in events]
    return sum(name is not None and name not in control for name in names)


@pytest.mark.parametrize(
    "body",
    [
        "lax.scan(lambda c, _: (lax.fori_loop(0, 3, lambda i, d: layer(d), c), c.sum()), a, length=5)",
        "lax.cond(a[0, 0] > 0, lambda c: layer(layer(c)), jnp.sin, a).reshape(-1)",
        "lax.fori_loop(0, 5, lambda i, c: jnp.sin(c), a[0, :4])",  # compiled as one function
    ],
)
def test_launches_are_what_the_profiler_counts(jax_nb, tmp_path, body):
    jax_nb(f"{BIG}\ndef f(a, m):\n    {LAYER}\n    return {body}\nstart = m * 2")
    trace = jax_nb("%kernels -t cpu f(start, m)")
    assert trace.launches == profiled_launches(jax_nb["f"], jax_nb("start, m"), tmp_path)
    assert trace.complete
    counted = sum(kernel.flops * kernel.runs for kernel in trace.kernels)
    assert counted == pytest.approx(trace.flops, rel=0.01)


def test_an_unknown_trip_count(jax_nb):
    jax_nb(BIG)
    trace = jax_nb("%kernels -t cpu lax.while_loop(lambda c: c[0, 0] < 9, layer, m * 2)")
    assert {kernel.runs for kernel in trace.kernels if "tanh" in kernel.ops} == {None}


@pytest.mark.parametrize("target", ["mi300x", "tpu"])
def test_only_library_calls_are_incomplete(jax_nb, target):
    loop = "lax.fori_loop(0, 3, lambda i, c: jax.ffi.ffi_call('mine', c)(c + 1), x)"
    trace = jax_nb(f"%kernels -t {target} {loop}")
    assert [(kernel.name, kernel.runs) for kernel in trace.kernels] == [("mine", 3)]
    assert ([finding.kind for finding in trace.findings], trace.complete) == (["incomplete"], False)


def test_cudnns_attention_and_the_rest_of_the_program(jax_nb):
    jax_nb(ATTENTION)
    trace = jax_nb("%%kernels -t h100 --grad\ny = q * 2\nz = attend(y)\njnp.tanh(z)")
    forward, backward = [kernel for kernel in trace.kernels if kernel.language == "library"]
    assert (forward.lines, backward.lines, backward.backward) == ((3,), (3,), True)
    product = 2 * 2 * 8 * 1024 * 1024 * 64
    assert trace.flops == pytest.approx(7 * product, rel=0.01)
    assert trace.complete == HAS_PLUGIN
    if HAS_PLUGIN:
        assert (forward.flops, backward.flops) == (2 * product, 5 * product)
        assert any("tanh" in kernel.ops and 4 in kernel.lines for kernel in trace.kernels)
        assert trace.findings == ()


@plugin
def test_a_large_sort_calls_cub_and_a_small_one_has_passes(jax_nb):
    jax_nb("many, few = (jax.ShapeDtypeStruct((n,), 'float32') for n in (2**20, 2**13))")
    trace = jax_nb("%%kernels -t h100\njnp.sort(many)")
    (call,) = [kernel for kernel in trace.kernels if kernel.language == "library"]
    assert ("cub_sort" in call.ops[0], call.lines, trace.findings) == (True, (2,), ())
    (own,) = (small := jax_nb("%%kernels -t h100\njnp.sort(few)")).kernels
    passes = small.stages["ptx"].text.count(".entry ")
    assert small.launches == own.calls == 1 + passes > 2  # a copy comes first


@plugin
def test_a_product_that_the_card_lacks(jax_nb):
    trace = jax_nb("%%kernels -t t4\ny = w @ w\njnp.dot(y, w, precision='BF16_BF16_F32_X3')")
    assert [f.line for f in trace.findings if f.kind == "unsupported"] == [3]
    assert not trace.complete


@plugin
def test_a_pallas_kernel_that_needs_too_much_shared_memory(jax_nb):
    pytest.importorskip("jax.experimental.pallas.triton")
    jax_nb("""
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton as plt
        def product(a, b, out):
            out[...] = jnp.dot(a[...], b[...], preferred_element_type="float32")
        a, b, out = (jax.ShapeDtypeStruct(*each) for each in (
            ((64, 1024), "bfloat16"), ((1024, 64), "bfloat16"), ((64, 64), "float32")
        ))
        call = pl.pallas_call(product, out_shape=out, compiler_params=plt.CompilerParams(num_warps=8))
    """)
    trace = jax_nb("%%kernels -t a100\ncall(a, b)")  # its operands take 262 kB
    assert [f.line for f in trace.findings if f.kind == "unsupported"] == [2], trace.findings


@plugin
def test_a_bfloat16_flax_step_dumps_none_of_tritons_passes(jax_nb):
    """With llvm-symbolizer on PATH, those dumps made this step take minutes."""
    from kernelext.backends.jax.xla.dumps import compiler_options

    assert not re.search(compiler_options("", {})["xla_dump_emitter_re"], "triton-to-llvm")
    jax_nb("""
        import optax
        from flax import nnx
        def layer(key):
            return nnx.Linear(512, 512, dtype=jnp.bfloat16, rngs=nnx.Rngs(key))
        model = nnx.Sequential(layer(0), nnx.gelu, layer(1))
        optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
        batch = jnp.ones((256, 512), jnp.bfloat16)
        @nnx.jit(donate_argnums=(0, 1))
        def step(model, optimizer, batch):
            loss, grads = nnx.value_and_grad(lambda m: nnx.log_softmax(m(batch)).mean())(model)
            optimizer.update(model, grads)
            return loss
    """)
    trace = jax_nb("%kernels -t h100 step(model, optimizer, batch)")
    assert trace.complete
    assert any("__triton" in kernel.text and kernel.stages["ptx"].text for kernel in trace.kernels)
    products = sum(k.flops for k in trace.kernels if "dot" in k.ops or "cublas" in k.ops[0])
    assert products == pytest.approx(5 * 2 * 256 * 512 * 512, rel=0.02)
    # XLA's own plan has an entry for each launch, and one for each CUDA graph around them.
    plan = trace._recipe.lowering.compiled.dumps.launches
    assert trace.launches == sum(not name.startswith("command_buffer") for name in plan.elements())
