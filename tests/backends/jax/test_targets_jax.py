"""JAX's stages and kernels for devices that aren't here."""

import gc
import importlib.util

import pytest
from test_jax import linked

from kernelext import Unavailable
from kernelext.backends.jax.xla import lowering

pytestmark = pytest.mark.jax_release

HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
plugin = pytest.mark.skipif(not HAS_PLUGIN, reason="needs JAX's CUDA plugin")
PALLAS = """
from jax.experimental import pallas as pl
block = jnp.ones((128, 128))
def double(source, out):
    v = jnp.exp(source[...])
    out[...] = v * 2
"""


@pytest.mark.parametrize("target", ["cpu", "metal", "t4", "a100", "h100", "b200", "mi300x", "tpu"])
def test_stablehlo_for_every_target(jax_nb, target):
    trace = jax_nb("%%trace -t cpu\ny = jnp.sin(x)\ny @ w").on(target)
    assert "sine" in linked(trace.stages["stablehlo"], 2)
    assert "dot_general" in linked(trace.stages["stablehlo"], 3)


@pytest.mark.parametrize(
    ("target", "routine"),
    [
        ("cpu", "lapack_ssyevd"),
        ("h100", "cusolver_syevd"),
        ("mi300x", "hipsolver_syevd"),
        ("tpu", "Eigh"),
    ],
)
def test_library_calls_are_the_targets(jax_nb, target, routine):
    trace = jax_nb(f"%%kernels -t {target}\ny = w * 2\njnp.linalg.eigh(y)")
    assert routine in linked(trace.stages["stablehlo"], 3)
    (call,) = [k for k in trace.kernels if k.language == "library" and routine in k.ops[0]]
    assert call.lines == (3,)
    assert call.bytes_read >= 64


@pytest.mark.parametrize(
    ("target", "reason"), [("metal", "Metal source"), ("tpu", "only on that device")]
)
def test_a_pair_that_cannot_be_had_says_so(jax_nb, target, reason):
    trace = jax_nb(f"%kernels -t {target} jnp.sin(x)")
    assert [reason in finding.message for finding in trace.findings] == [True]
    with pytest.raises(Unavailable, match=reason):
        trace.stages["hlo"]
    assert trace.stages["stablehlo"].text


@pytest.mark.skipif(HAS_PLUGIN, reason="JAX's CUDA plugin is installed")
def test_without_the_plugin(jax_nb):
    with pytest.raises(Unavailable, match=r"pip install .jax\[cuda13\]"):
        jax_nb("%trace -t h100 jnp.sin(x)").stages["ptx"]


@plugin
@pytest.mark.parametrize(
    ("target", "arch"), [("t4", "sm_75"), ("a100", "sm_80"), ("h100", "sm_90"), ("b200", "sm_100")]
)
def test_hlo_and_ptx_for_nvidia(jax_nb, target, arch):
    jax_nb("m = jnp.ones((256, 256))")
    trace = jax_nb(f"%%kernels -t {target}\ny = jnp.tanh(m @ m)\nlax.rsqrt(jnp.sort(y))")
    assert f".target {arch}" in trace.stages["ptx"].text
    assert "rsqrt" in linked(trace.stages["ptx"], 3)
    (kernel,) = [k for k in trace.kernels if "rsqrt" in k.ops]
    assert " rsqrt(" in linked(kernel, 3)
    assert all("rsqrt" in stage.text for stage in kernel.stages.values())
    assert "ptx" in kernel.stages
    assert any("times tile sizes" in note for k in trace.kernels for note in k.notes)
    assert not kernel.notes
    assert all(f.line == 3 and "radix sort" in f.message for f in trace.findings)  # before JAX 0.12


@plugin
def test_bcsr_gets_cusparse(jax_nb):
    import jax

    if jax.__version_info__ < (0, 12):
        pytest.skip("this JAX starts cuSPARSE on a card as it lowers")
    jax_nb("from jax.experimental import sparse\nm = sparse.BCSR.fromdense(w)")
    jax.config.update("jax_bcoo_cusparse_lowering", True)
    try:
        trace = jax_nb("%trace -t h100 m @ x")
    finally:
        jax.config.update("jax_bcoo_cusparse_lowering", False)
    assert "cusparse" in linked(trace.stages["stablehlo"], 1)
    assert any("cusparse" in kernel.ops[0] for kernel in trace.kernels)


@pytest.mark.parametrize(
    ("target", "options", "language"),
    [
        ("h100", "compiler_params=plt.CompilerParams()", "triton"),
        ("mi300x", "compiler_params=plt.CompilerParams()", "triton"),
        ("tpu", "", "mosaic"),
    ],
)
def test_pallas(jax_nb, target, options, language):
    if language == "triton":
        jax_nb.names["plt"] = pytest.importorskip("jax.experimental.pallas.triton")
    jax_nb(PALLAS)
    trace = jax_nb(
        f"%%kernels -t {target}\npl.pallas_call(double, out_shape=block, {options})(block)"
    )
    (kernel,) = trace.kernels
    assert (kernel.name, kernel.language, kernel.lines) == ("double", language, (2,))
    assert kernel.bytes_read == kernel.bytes_written == 128 * 128 * 4
    lines = kernel.text.split("\n")
    sources = {
        origin.places[-1].line: lines[n - 1]
        for n, origins in kernel.links.items()
        for origin in origins
        if "exp" in lines[n - 1] and "expand" not in lines[n - 1]
    }
    assert list(sources) == [4]


@plugin
def test_pallas_mosaic_gpu(jax_nb):
    jax_nb(PALLAS + "from jax.experimental.pallas import mosaic_gpu as plg\nrow = block[0]")
    trace = jax_nb(
        "%%kernels -t h100\nplg.kernel(double, out_type=jax.ShapeDtypeStruct((128,), 'float32'))(row)"
    )
    (kernel,) = [kernel for kernel in trace.kernels if kernel.language == "mosaic"]
    assert "exp" in linked(kernel, 2)


def test_an_unchanged_program_is_lowered_once(jax_nb, monkeypatch):
    first = jax_nb("%%kernels -t cpu\njax.nn.relu(jnp.where(x > 1, x, 7.0))")
    monkeypatch.setattr(lowering, "Lowering", None)
    moved = jax_nb("%%kernels -t cpu\n\njax.nn.relu(jnp.where(x > 1, x, 7.0))")
    assert [k.text for k in moved.kernels] == [k.text for k in first.kernels]
    assert moved.kernels[0].lines == (3,)


def test_a_kept_trace_holds_no_executable(jax_nb):
    def executables():
        gc.collect()
        return len(jax_nb("jax.devices('cpu')[0].client.live_executables()"))

    before = executables()
    trace = jax_nb("%%kernels -t cpu\nlax.cbrt(x)")
    assert executables() <= before
    assert "cbrt" in linked(trace.stages["stablehlo"], 2)


@pytest.mark.cuda
def test_jax_kernels_for_the_attached_card(jax_nb):
    trace = jax_nb("%kernels lax.rsqrt(x)")
    assert (trace.target, trace.attached) == ("cuda", True)
    assert "rsqrt" in linked(trace.kernels[0], 1)
