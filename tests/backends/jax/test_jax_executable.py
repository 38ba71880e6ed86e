"""`%%run_on`, `%%check` and `%%bench` compile a JAX cell once, and show that compilation."""

import gc
import re

import jax
import pytest
from test_jax import linked

from kernelext.support import caches

pytestmark = pytest.mark.jax_release


CELL = "\ny = jnp.tanh(x @ w) + np.arange(4, dtype='f4')\njnp.sin(y).sum()"
SHARDED = """
mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
s = jax.device_put(jnp.ones((64, 4)), jax.NamedSharding(mesh, jax.P("d")))
"""


@pytest.fixture
def compilations():
    """XLA's compilations of a whole cell, as JAX reports them."""
    seen = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("/backend_compile_duration") and fun_name == "jit(cell)":
            seen.append(seconds)

    caches.clear_all()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def ran(monkeypatch):
    """The optimized HLO, less its metadata, of each ahead-of-time executable that is called."""
    texts, call = {}, jax.stages.Compiled.__call__

    def calling(compiled, *arguments):
        if id(compiled) not in texts:
            texts[id(compiled)] = re.sub(r", metadata=\{.*?\}", "", compiled.as_text())
        return call(compiled, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", calling)
    return texts.values()


def instructions(text):
    return [line.strip() for line in text.splitlines() if re.match(r"\s+(ROOT )?%", line)]


def test_a_bench_shows_the_executable_that_it_timed(jax_nb, compilations, ran):
    trace = jax_nb(f"%%bench -d cpu:1{CELL}").trace
    (text,) = ran
    assert instructions(trace.stages["hlo"].text) == instructions(text)
    assert "tanh" in linked(trace.stages["stablehlo"], 2)
    assert "sine" in linked(trace.stages["hlo"], 3)
    (kernel,) = [kernel for kernel in trace.kernels if "sine" in kernel.ops]
    assert kernel.name in kernel.stages["llvm"].text
    assert len(compilations) == 1
    assert "tanh" in linked(trace.on("tpu").stages["stablehlo"], 2)


def test_a_sharded_bench_shows_its_own_collectives(jax_nb, compilations, ran):
    jax_nb(SHARDED)
    trace = jax_nb("%%bench\ny = s @ w\ny.sum()").trace
    (text,), (collective,) = ran, trace.collectives
    assert (collective.kind, collective.line) == ("all-reduce", 3)
    assert f"%{collective.name} = " in text
    assert len(compilations) == 1


def test_a_check_shows_the_executable_that_it_compared(jax_nb, compilations, ran):
    cell = f"%%check -t cpu{CELL}"
    first, again = jax_nb(cell), jax_nb(cell)
    (text,) = ran
    launched = re.findall(r" (?:fusion|dot|reduce)\(", text.partition("ENTRY")[2])
    for (row,) in first.rows, again.rows:
        assert (row.status, row.kernels_run + row.library_calls) == ("match", len(launched))
    assert len(compilations) == 1


def test_a_wrong_kernel_is_one_that_ran(jax_nb, ran):
    jax_nb("""
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        import itertools
        scale, factors = Primitive("scale"), itertools.count(100)
        scale.def_impl(lambda a: a * 2)
        scale.def_abstract_eval(lambda a: a)
        anew = lambda a: a * next(factors)  # no two lowerings are alike
        mlir.register_lowering(scale, mlir.lower_fun(anew, multiple_results=False))
    """)
    (row,) = jax_nb("%%check -t cpu\ny = x + np.ones(4, 'f4')\nscale.bind(y)").rows
    assert (row.line, row.mismatch.got) == (3, 500) and "constant(100)" in row.kernel.text
    assert set(instructions(row.kernel.text)) <= set(instructions(next(iter(ran))))


def test_run_on_compiles_once_and_dumps_nothing(jax_nb, compilations, monkeypatch):
    monkeypatch.setattr("kernelext.backends.jax.xla.lowering.Dumps", None)
    for offset in range(3):
        jax_nb(f"offset = {offset}")
        assert jax_nb("%%run_on cpu\nx + np.full(4, offset, 'f4')")[0] == 1 + offset
    assert len(compilations) == 1


def test_a_repeated_check_calls_its_own_callback(jax_nb, compilations):
    for factor in (2, 3):
        jax_nb(f"factor = {factor}")
        assert jax_nb("%check -t cpu jax.pure_callback(lambda a, f=factor: a * f, x, x)").ok
    assert len(compilations) == 1


def test_a_kept_bench_holds_no_executable_or_array(jax_nb):
    def alive():
        gc.collect()
        client = jax.devices("cpu")[0].client
        names = [each.hlo_modules()[0].name for each in client.live_executables()]
        return names.count("jit_cell"), sum(a.shape == (37,) for a in client.live_arrays())

    before = alive()
    jax_nb("odd = jnp.ones(37)")
    bench = jax_nb("%bench lax.cbrt(odd)")
    jax_nb("del odd")
    assert alive() == before
    assert "cbrt" in bench.trace.stages["hlo"].text


def test_a_mesh_of_one_device(jax_nb):
    jax_nb(SHARDED.replace(":2", ":1"))
    assert jax_nb("%check -t cpu (s @ w).sum()").ok
    assert jax_nb("%bench (s @ w).sum()").trace.kernels
