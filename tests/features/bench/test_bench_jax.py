"""`%%bench` on JAX cells."""

import jax
import numpy as np
import pytest
from brevity import brief  # noqa: F401

import kernelext
from kernelext.features.bench import sampling
from kernelext.support.errors import Unavailable, UsageError
from kernelext.views.bench.card import bench_html

pytestmark = pytest.mark.jax_release


def kinds(bench):
    return {finding.kind for finding in bench.findings}


def test_kernels_and_lines_of_a_loop(jax_nb):
    jax_nb("a = jnp.ones((384, 384)) / 384\ndef step(c, _): return jnp.tanh(c @ a), None")
    bench = jax_nb("""
        %%bench -o b
        y = lax.scan(step, a, None, length=3)[0]
        jnp.sin(y) < 1  # <b>
    """)
    assert bench is jax_nb["b"] and "y" not in jax_nb.names
    assert repr(bench) == "Bench(jax: eager and compiled on cpu:0)"
    eager, compiled = bench.rows
    assert 0 < eager.dispatch <= eager.median and 0 < compiled.dispatch <= compiled.median
    assert compiled.compile_seconds > 0 and compiled.peak_bytes >= 384 * 384 * 4
    profile, times = bench.profile, bench.trace.times
    assert len(times.kernels) == len(bench.trace.kernels)
    assert times.total == pytest.approx(profile.total)
    assert sum(profile.lines.values()) == pytest.approx(sum(times.kernels))
    assert profile.lines[2] > 0 and profile.lines[3] > 0
    product = max(profile.kernels, key=lambda timed: timed.kernel.flops or 0)
    assert product.launches == 3 and product.kernel.lines == (2,)
    assert product.intensity == pytest.approx(2 * 384**3 / (3 * 4 * 384**2), rel=0.05)
    html = bench_html(bench)
    assert "The roofline" in html and "not attributed" in html and "# &lt;b&gt;" in html


def test_refs_donations_and_containers_start_afresh(jax_nb, capsys):
    jax_nb("""
        import sys
        state, queue = jax.new_ref(jnp.zeros(4)), [1.0]
        donating = jax.jit(lambda v: v + 1, donate_argnums=0)
        @jax.jit
        def count(v): state[...] += v
    """)
    bench = jax_nb("""
        %%bench
        y = donating(x) * queue.pop()
        count(y)
        print("once")
    """)
    assert [row.mode for row in bench.rows] == ["eager", "compiled"]
    assert capsys.readouterr().out.count("once\n") == 2  # its tracing, and its first run
    assert jax_nb["queue"] == [1.0] and jax_nb["x"].tolist() == [1, 2, 3, 4]
    assert jax_nb("state[...].tolist()") == [0] * 4
    assert jax_nb("count(x); state[...].tolist()") == [1, 2, 3, 4]


def test_the_users_compilation_is_kept(jax_nb):
    jax_nb("traces = []\nf = jax.jit(lambda v: (traces.append(1), v * 2)[1])\nf(x)")
    jax_nb("%bench f(x)")
    jax_nb("f(x)")
    assert jax_nb["traces"] == [1]


def test_sweep_over_two_devices(jax_nb, capsys):
    bench = jax_nb("%bench -d cpu:0 -d cpu:1 --sweep n=2,4 --text x[:n] * 2")
    assert [(row.value, row.device, row.mode) for row in bench.rows] == [
        (n, device, mode)
        for n in (2, 4)
        for device in ("cpu:0", "cpu:1")
        for mode in ("eager", "compiled")
    ]
    assert "n" not in jax_nb.names and len(bench.traces) == 2
    assert "at n=4" in capsys.readouterr().out
    curves = bench.plot().axes[0].lines
    assert [list(curve.get_xdata()) for curve in curves] == [[2, 4]] * 4
    assert list(curves[1].get_ydata()) == [bench.rows[1].median, bench.rows[5].median]


def test_the_python_function_with_transformations():
    def scaled(v, power):
        return jax.numpy.sin(v) ** power

    bench = kernelext.bench(
        scaled, jax.numpy.ones((8, 4)), 2, grad=True, vmap="v", sweep={"power": [2, 3]}
    )
    assert repr(bench) == "Bench(jax: eager and compiled on cpu:0; power = 2, 3)"
    assert any(timed.kernel.backward for timed in bench.profile.kernels)


def test_a_sharded_cell_is_timed_where_it_is(jax_nb):
    jax_nb("""
        mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("d",))
        s = jax.device_put(jnp.ones((64, 4)), jax.NamedSharding(mesh, jax.P("d")))
    """)
    bench = jax_nb("%bench (s @ w).sum()")
    assert [row.device for row in bench.rows] == ["cpu:0-1"] * 2
    assert any("all-reduce" in timed.kernel.name for timed in bench.profile.kernels)
    with pytest.raises(UsageError, match="Leave out -d"):
        jax_nb("%bench -d cpu s + 1")


def test_a_cell_that_needs_a_value_is_timed_eagerly(jax_nb):
    bench = jax_nb("%%bench\ny = x * 2\ny if y.sum() > 0 else x")
    assert [row.mode for row in bench.rows] == ["eager"] and bench.trace is None
    assert "line 3" in bench.findings[0].message
    assert "Eager on cpu:0" in bench_html(bench)


def test_eager_compiling_on_each_run_is_found(jax_nb):
    assert "recompile" in kinds(jax_nb("%bench jax.jit(lambda v: v + 1)(x)"))


def test_dropped_work_is_no_speed_up(jax_nb):
    assert "No comparison" in bench_html(jax_nb("%%bench\nunused = w @ w\nx + 1"))


def test_a_later_run_raises(jax_nb):
    jax_nb("items = iter([1.0])")
    with pytest.raises(StopIteration) as caught:
        jax_nb("%bench x * next(items)")
    assert "first run worked" in caught.value.__notes__[0]
    assert list(jax_nb["items"]) == [1.0]


def test_a_value_that_raises_leaves_the_others(jax_nb):
    bench = jax_nb("%%bench --sweep n=2,3,4\ny = x + 1\ny.reshape(n, -1)")
    assert {row.value for row in bench.rows} == {2, 4} and bench.profile
    (finding,) = [each for each in bench.findings if each.kind == "error"]
    assert finding.line == 3 and "at n=3 raised TypeError" in finding.message
    with pytest.raises(TypeError, match="reshape"):
        jax_nb("%bench --sweep n=3,5 x.reshape(n, -1)")


def test_a_size_that_does_not_fit_leaves_the_others(jax_nb):
    bench = jax_nb(f"%bench --sweep n=4,{2**58} x + len(bytearray(n))")
    assert {row.value for row in bench.rows} == {4} and "out_of_memory" in kinds(bench)
    with pytest.raises(Unavailable, match="ran out of memory"):
        jax_nb("%bench x + len(bytearray(2**58))")


def test_an_interrupt_stops_the_profiler(jax_nb, monkeypatch, tmp_path):
    def interrupt(name):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jax.profiler, "TraceAnnotation", interrupt)
        kernelext.bench(jax.numpy.sin, jax_nb["x"])
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    # This would refuse to start beside another, and a bench must leave it running.
    with jax.profiler.trace(tmp_path, profiler_options=options):
        bench = jax_nb("%bench x + 1")
    assert bench.trace.times is None and "unavailable" in kinds(bench)
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_a_slow_cell_is_not_profiled(jax_nb, monkeypatch):
    monkeypatch.setattr(sampling, "LONG_SECONDS", 0.0)
    bench = jax_nb("%bench x + 1")
    assert [row.runs for row in bench.rows] == [1, 1] and not bench.profiles
    assert {"few_runs", "unavailable"} <= kinds(bench)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%bench -d cdua x", "Did you mean 'cuda'"),
        ("%bench -d cpu:99 x + 1", "no device cpu:99"),
        ("%bench -d lazy x", "lazy device"),
        ("%bench --sweep n x[:n]", "such as n=256"),
        ("%bench --sweep n=a,b x[:n]", "such as n=256"),
        ("%bench --sweep sise=1,2 x[:size]", "Did you mean 'size'"),
        ("%%bench --sweep n=1,2\nn = 3\nx[:n]", "sets `n` itself"),
        ("a = jax.ShapeDtypeStruct((4,), 'float32')\n%bench a + 1", "`a` is a ShapeDtypeStruct"),
    ],
)
def test_refusals(jax_nb, cell, message):
    with pytest.raises(UsageError, match=message):
        jax_nb(cell)


@pytest.mark.cuda
def test_jax_on_a_gpu():
    bench = kernelext.bench(
        lambda a: jax.numpy.tanh(a @ a), np.ones((2048, 2048), "float32"), device="cuda"
    )
    assert [row.device for row in bench.rows] == ["cuda:0"] * 2
    assert bench.profile.kernels and bench.profile.peaks.flops > 0


def test_work_that_only_eager_does_is_named(jax_nb):
    bench = jax_nb("%%bench\nunused = w @ w\nx * np.sqrt(2)")
    found = {(finding.kind, finding.line) for finding in bench.findings}
    assert {("no_outputs", 2), ("approximate", 3)} <= found
