"""Sharded JAX programs on eight CPU devices, against jax.jit itself and bytes counted by hand."""

import collections
import importlib.util
import re

import jax
import numpy as np
import pytest

from kernelext.backends.jax.xla import collectives, hlo
from kernelext.backends.jax.xla.program import Tags
from kernelext.support.errors import Unavailable, UsageError

pytestmark = pytest.mark.jax_release

SETUP = """
from jax import P
kind = getattr(jax.sharding.AxisType, {kind!r})
mesh = jax.make_mesh((4, 2), ('data', 'model'), (kind, kind), devices=jax.devices('cpu'))
on = lambda *axes: jax.NamedSharding(mesh, P(*axes))
whole = jnp.arange(128.0).reshape(8, 16) / 128
x = jax.device_put(whole, on('data'))
w = jax.device_put(jnp.arange(512.0).reshape(16, 32) / 512, on(None, 'model'))
"""
HAS_PLUGIN = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))


@pytest.fixture
def auto(jax_nb):
    jax_nb(SETUP.format(kind="Auto"))
    return jax_nb


@pytest.fixture(params=["Auto", "Explicit"])
def sharded(request, jax_nb):
    jax_nb(SETUP.format(kind=request.param))
    return jax_nb


def listed(trace):
    return [(c.kind, c.nbytes, c.group_size, c.line) for c in trace.collectives]


def instructions(text):
    return collections.Counter(re.findall(r" = (\(.*?\)|\S+) ([\w-]+)\(", text))


def shardings(stage, op):
    return {node.name: node.sharding for node in stage.terminals if node.op == op}


def test_collectives_name_the_line_that_exchanges_the_most(sharded):
    sharded("def both(a, b):\n    small = a.max()\n    return small, jnp.tanh(a @ b).sum(0)")
    number = sharded.last_number
    (finding,) = sharded("%kernels -t cpu both(x, w)").findings
    assert "They come from 2 lines" in finding.message
    assert finding.message.endswith(f"(In [{number}], line 3)")


def test_the_hlo_is_what_jit_compiles(sharded):
    trace = sharded("%%kernels -t cpu\nh = jnp.tanh(x @ w)\ny = h.sum(0)")
    own = sharded("jax.jit(lambda x, w: jnp.tanh(x @ w).sum(0)).lower(x, w).compile().as_text()")
    assert instructions(trace.stages["hlo"].text) == instructions(own)
    assert listed(trace) == [("all-reduce", 16 * 4, 4, 3)]  # half of the 32 columns
    assert [(f.kind, f.line) for f in trace.findings] == [("collective", 3)]
    table = trace.stages["collectives"]
    (row,) = table.lines_for(3)
    assert re.match("64 B .* all-reduce +groups of 4", table.text.split("\n")[row - 1])
    assert [k.language for k in trace.kernels if "all-reduce" in k.ops] == ["library"]
    inputs = {"x": "P('data', None)", "w": "P(None, 'model')"}
    assert shardings(trace.stages["jaxpr"], "input") == inputs
    assert shardings(trace.stages["hlo"], "input") == inputs
    assert shardings(trace.stages["hlo"], "output") == {"y": "P('model')"}
    product = trace.stages["jaxpr"].nodes[0].sharding
    assert product == ("P('data', 'model')" if sharded["kind"].name == "Explicit" else None)


def test_an_unsharded_cell_has_no_such_stage(auto):
    trace = auto("%trace whole.sum()")
    assert "collectives" not in trace.stages
    assert trace.collectives == ()


def test_the_same_types_with_another_sharding_compile_again(auto):
    assert listed(auto("%trace -t cpu x.sum(0)")) == [("all-reduce", 64, 4, 1)]
    auto("%%run_on\ny = x * 2")
    auto("x = jax.device_put(whole, on(None, 'model'))")
    assert listed(auto("%trace -t cpu x.sum(0)")) == []
    auto("%%run_on\ny = x * 2")
    assert auto("y.sharding.is_equivalent_to(on(None, 'model'), 2)")


def test_a_constraint_is_shown_and_gathers(auto):
    trace = auto("%%trace -t cpu\ny = lax.with_sharding_constraint(x, on())")
    assert trace.stages["jaxpr"].nodes[0].sharding == "P(None, None)"
    assert listed(trace) == [("all-gather", 8 * 16 * 4, 4, 2)]


@pytest.mark.parametrize(
    ("call", "kind", "nbytes"),
    [
        ("psum(a, 'data')", "all-reduce", 128),  # a device has 2 x 16 floats
        ("all_gather(a, 'data')", "all-gather", 4 * 128),
        ("psum_scatter(a, 'data', scatter_dimension=1, tiled=True)", "reduce-scatter", 128),
        ("all_to_all(a, 'data', 1, 0, tiled=True)", "all-to-all", 128),
        ("ppermute(a, 'data', [(0, 1), (1, 2), (2, 3), (3, 0)])", "collective-permute", 128),
    ],
)
def test_collectives_that_the_user_wrote(sharded, call, kind, nbytes):
    trace = sharded(f"""
        %%trace -t cpu
        def body(a):
            return lax.{call}
        jax.shard_map(body, mesh=mesh, in_specs=P('data'), out_specs=P('data'))(x)
    """)
    assert listed(trace) == [(kind, nbytes, 4, 3)]
    assert shardings(trace.stages["jaxpr"], "output")["result"].startswith("P('data', None")


def test_a_loop_multiplies_its_collectives(auto):
    trace = auto("%trace -t cpu lax.fori_loop(0, 5, lambda i, a: jnp.sin(a) / a.sum(0), x)")
    assert [(c.nbytes, c.runs) for c in trace.collectives] == [(64, 5)]
    assert "320 bytes per device" in trace.stages["collectives"].text


def test_transformations(sharded):
    trace = sharded("%%trace -t cpu --wrt w\njnp.tanh(x @ w)")
    assert listed(trace) == [("all-reduce", 16 * 16 * 4, 4, 2)]
    assert shardings(trace.stages["hlo"], "output") == {"grad w": "P(None, 'model')"}
    for flag in ("--jvp", "--vmap x"):
        trace = sharded(f"%trace -t cpu {flag} jnp.tanh(x @ w)")
        assert shardings(trace.stages["hlo"], "output")["result"] == "P('data', 'model')"


def test_shapes_alone_on_an_abstract_mesh(auto):
    spread = "jax.NamedSharding(jax.sharding.AbstractMesh(({},), ('d',), (kind,)), P('d'))".format
    auto(f"s = jax.ShapeDtypeStruct((2**20, 2**10), 'bfloat16', sharding={spread(8)})")
    trace = auto("%trace -t cpu s.astype('float32').sum(0)")
    assert listed(trace) == [("all-reduce", 4096, 8, 1)]
    assert shardings(trace.stages["hlo"], "output") == {"result": "P(None)"}
    auto(f"s = jax.ShapeDtypeStruct((64, 4), 'float32', sharding={spread(64)})")
    trace = auto("%trace -t cpu s.sum(0)")
    assert "num_partitions = 64" in trace.stages["stablehlo"].text
    with pytest.raises(Unavailable, match=r"64 devices, and JAX has 8.*jax_num_cpu_devices"):
        listed(trace)


def test_absent_targets(auto):
    trace = auto("%trace -t tpu (x @ w).sum(0)")
    assert "num_partitions = 8" in trace.stages["stablehlo"].text
    with pytest.raises(Unavailable, match="only on that device"):
        listed(trace)
    if HAS_PLUGIN:
        assert listed(trace.on("a100")) == [("all-reduce", 64, 4, 1)]
        assert shardings(trace.on("a100").stages["hlo"], "output") == {"result": "P('model')"}
        estimate, (sent,) = trace.on("a100").estimate, trace.on("a100").collectives
        by_hand = 6 * 2e-6 + 1.5 * 64 / (0.75 * 300e9)  # six hops, and 2(n-1)/n of the bytes
        assert sent.estimated_seconds == pytest.approx(by_hand) and "300 GB/s" in estimate.basis
        assert estimate.bounds["communication"] >= by_hand
        assert any("one machine" in note for k in trace.on("a100").kernels for note in k.notes)
    else:
        with pytest.raises(Unavailable, match="CUDA plugin"):
            listed(trace.on("a100"))


@pytest.mark.parametrize("flag", ["", "cpu", "--eager"])
def test_run_on_gives_what_the_plain_cell_does(sharded, flag):
    cell = "h = jnp.tanh(x @ w)\nput = jax.device_put(whole, on('model')) * 2\nref[...] += x"
    sharded(f"ref = jax.new_ref(x)\n{cell}")
    plain = {name: sharded[name] for name in ("h", "put")}
    sharded(f"%%run_on {flag} -o run\n{cell}")
    assert sharded["run"].device == "cpu:0-7"
    for name, expected in plain.items():
        assert sharded[name] is not expected
        np.testing.assert_allclose(sharded[name], expected, rtol=1e-5)
        assert sharded[name].sharding.is_equivalent_to(expected.sharding, 2)
    np.testing.assert_allclose(sharded["ref"][...], sharded["whole"] * 3, rtol=1e-6)


def test_a_sharded_ref_lowers(auto):
    auto("ref = jax.new_ref(x)")
    assert listed(auto("%trace -t cpu ref[...].sum(0)")) == [("all-reduce", 64, 4, 1)]


def test_jit_ignores_a_put_and_a_finding_says_so(auto):
    trace = auto("%trace -t cpu jax.device_put(whole, on('data')) * 2")
    assert [(f.kind, f.line) for f in trace.findings] == [("sharding", 1)]
    assert auto("jax.jit(lambda a: jax.device_put(a, on('data')) * 2)(whole).is_fully_replicated")


def test_a_mesh_set_in_the_cell_or_before_it(sharded):
    line = "y = jax.shard_map(lambda a: lax.psum(a, 'data'), in_specs=P('data'), out_specs=P())(x)"
    expected = np.asarray(sharded["whole"]).reshape(4, 2, 16).sum(0)
    block = f"with jax.set_mesh(mesh):\n    {line}"
    assert listed(sharded(f"%%trace -t cpu\n{block}")) == [("all-reduce", 128, 4, 3)]
    assert sharded(f"%%trace -t cpu --grad\n{block}").kernels
    sharded(f"%%run_on\n{block}")
    np.testing.assert_allclose(sharded.names.pop("y"), expected)
    with jax.set_mesh(sharded["mesh"]):
        trace = sharded(f"%%trace -t cpu\n{line}")
        sharded(f"%%run_on\n{line}")
    np.testing.assert_allclose(sharded["y"], expected)
    assert listed(trace) == [("all-reduce", 128, 4, 2)]  # lowered once the mesh is gone


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%run_on cpu:1\ny = x * 2", "8 cpu devices, and runs only there, not on cpu:1"),
        ("%%run_on cpu:1 --eager\ny = x * 2", "runs only there"),
        ("%%check -t cpu\ny = x * 2", "sharded over 8 devices"),
        ("%%run_on\njax.set_mesh(mesh)\ny = x * 2", "can't set the notebook's mesh"),
    ],
)
def test_refusals(auto, cell, message):
    with pytest.raises(UsageError, match=message):
        auto(cell)
    assert "y" not in auto.names
    assert jax.sharding.get_mesh().empty


@pytest.mark.parametrize(
    ("groups", "size"),
    [
        ("{{0,1},{2,3},{4,5},{6,7}}", 2),
        ("{}", 8),
        ("[2,4]<=[4,2]T(1,0)", 4),
        ("mesh['a'=4,'b'=2] {'a','b'}", 8),
        ("mesh['a'=2,'b'=4], device_ids=([2,2,2]T(0,2,1)) {'b':(2)2}", 2),
    ],
)
def test_each_spelling_of_replica_groups(groups, size):
    assert collectives.group(f"channel_id=1, replica_groups={groups}, x={{1}}", 8) == (size, size)


@pytest.mark.parametrize(
    ("attributes", "size", "per_machine"),
    [
        ("replica_groups={{0,8},{1,9}}", 2, 1),
        ("replica_groups={}", 16, 8),
        ("replica_groups=[4,4]<=[4,4]T(1,0)", 4, 2),
        ("replica_groups=mesh['a'=2,'b'=2,'c'=4] {'a','c'}", 8, 4),
        ("replica_groups=mesh['a'=2,'b'=8] {'b'}", 8, 8),
        ("replica_groups=mesh['a'=16] {'a':(1)2}", 2, 1),
        ("replica_groups=mesh['a'=4,'b'=1,'c'=4], device_ids=([4,4]T(1,0)) {'a'}", 4, 4),
        ("source_target_pairs={{6,7},{7,8},{8,6}}", 3, 1),
    ],
)
def test_a_group_may_span_machines_of_eight_cards(attributes, size, per_machine):
    assert collectives.group(attributes, 16) == (size, per_machine)


def test_an_async_pair_is_one_collective():
    text = """ENTRY %main (p: f32[2]) -> f32[8] {
      %p = f32[2]{0} parameter(0)
      %start = (f32[2]{0}, f32[8]{0}) all-gather-start(%p), replica_groups=[2,4]<=[8]
      ROOT %done = f32[8]{0} all-gather-done(%start)\n}"""
    (found,) = collectives.read(hlo.parse(text, Tags()), 8, {})
    assert (found.kind, found.nbytes, found.group_size) == ("all-gather", 32, 4)
