"""A JAX that has lost a private name loses only what needs it, and says which releases work."""

import importlib

import jax
import pytest

from kernelext import Unavailable
from kernelext.backends.jax import hooks
from kernelext.support import caches

pytestmark = pytest.mark.jax_release

RELEASES = f"jax {jax.__version__} has no `", "kernelext is tested with jax 0.10 to 0.12."
SHARDED = """
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
s = jax.device_put(jnp.ones((64, 4)), jax.NamedSharding(mesh, jax.P("d")))
"""


@pytest.fixture
def delete(monkeypatch):
    caches.clear_all()
    yield lambda group, name: monkeypatch.delattr(*group.hooks[name].locate())
    caches.clear_all()


def names_the_releases(message):
    return all(part in str(message) for part in RELEASES)


def only_finding(result):
    (finding,) = [each for each in result.findings if each.kind == "missing_hook"]
    assert names_the_releases(finding.message)
    return finding.message


def refusal(work):
    with pytest.raises(Unavailable) as caught:
        work()
    assert names_the_releases(caught.value) and "MissingHook" not in str(caught.value)
    return str(caught.value)


def test_tracing_is_lost_and_an_eager_run_is_not(jax_nb, delete):
    delete(hooks.STAGING, "find_top_trace")
    for magic in ("%%trace", "%%run_on cpu", "%%check", "%%refs"):
        message = refusal(lambda magic=magic: jax_nb(f"{magic}\ny = x + 1"))
        assert "jax._src.core.find_top_trace" in message and "y" not in jax_nb.names
    assert jax_nb("%%run_on cpu --eager\nx + 1").tolist() == [2, 3, 4, 5]
    assert jax_nb("%op sin").name == "sin"


def test_kernels_are_lost_and_running_is_not(jax_nb, delete):
    delete(hooks.SETTINGS, "config_states")
    trace = jax_nb("%%trace -t cpu\nr = jax.new_ref(x)\nr[0] = 2.0\njax.freeze(r)")
    assert "new_ref" in trace.stages["jaxpr"].text
    for stage in ("discharged", "stablehlo", "hlo"):
        refusal(lambda stage=stage: trace.stages[stage])
    assert jax_nb("%%run_on cpu\nx + 1").tolist() == [2, 3, 4, 5]


def test_one_stage_is_lost(jax_nb, delete):
    trace = jax_nb("%%trace -t cpu\nr = jax.new_ref(x)\nr[0] = 2.0\njax.freeze(r)")
    assert trace.kernels
    delete(hooks.DISCHARGE, "discharge_state")
    assert "no `discharged` stage" in refusal(lambda: trace.stages["discharged"])


def test_a_pallas_kernel_is_lost_and_its_stablehlo_is_not(jax_nb, delete):
    jax_nb("from jax.experimental import pallas as pl\nblock = jnp.ones((128, 128))")
    jax_nb("def copy(source, out): out[...] = source[...]")
    trace = jax_nb("%trace -t tpu pl.pallas_call(copy, out_shape=block)(block)")
    assert "tpu_custom_call" in trace.stages["stablehlo"].text
    delete(hooks.MLIR, "register_tpu")
    assert refusal(lambda: trace.kernels).startswith("StableHLO can't be parsed")


def test_op_is_lost_and_no_other_magic(jax_nb, delete):
    delete(hooks.RULES, "primitive_linearizations")
    assert "%op can't read" in refusal(lambda: jax_nb("%op sin"))
    assert not jax_nb("%kernels -t cpu jnp.sin(x)").findings


def test_recompiles_still_runs_the_cell(jax_nb, delete):
    delete(hooks.RECOMPILES, "trace_context_names")
    jax_nb("%%recompiles -o report\ny = x + 1")
    (finding,) = jax_nb["report"].findings
    assert names_the_releases(finding.message) and jax_nb["y"].tolist() == [2, 3, 4, 5]


def test_without_private_caches_each_result_has_one_finding(jax_nb, delete):
    jax_nb("f = jax.jit(lambda a: a @ w)")
    delete(hooks.TRACE_CACHES, "weakref_lru_cache")
    trace, check = jax_nb("%kernels -t cpu f(x)"), jax_nb("%check -t cpu f(x)")
    assert trace.kernels and check.ok
    assert jax_nb("%%run_on cpu -o run\nf(x)").tolist() == [2, 4, 6, 8]
    for result in (trace, check, jax_nb["run"]):
        assert "stay in JAX's caches" in only_finding(result)
    assert jax_nb("f(x)").tolist() == [2, 4, 6, 8]


def test_without_the_flax_hook(jax_nb, delete):
    importlib.import_module("jax.extend.core")
    delete(hooks.FLAX, "get_opaque_trace_state")
    assert "Flax" in only_finding(jax_nb("%trace x + 1"))


def test_without_output_shardings_the_collectives_remain(jax_nb, delete):
    jax_nb(SHARDED)
    delete(hooks.OUTPUT_SHARDINGS, "parse_flatten_op_sharding")
    trace = jax_nb("%kernels -t cpu s.sum(0)")
    assert [each.kind for each in trace.collectives] == ["all-reduce"]
    assert "outputs are sharded" in only_finding(trace)
    assert not jax_nb("%kernels -t cpu x.sum()").findings
