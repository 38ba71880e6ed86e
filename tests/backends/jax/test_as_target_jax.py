"""A JAX cell that asks about its device sees the target."""

import jax
import pytest

from kernelext.support.errors import UsageError

pytestmark = pytest.mark.jax_release

BRANCH = "print('once')\njnp.sin(x) if jax.default_backend() == 'gpu' else x @ w"


def operations(trace):
    return [node.op for node in trace.stages["jaxpr"].nodes]


@pytest.mark.parametrize(
    ("target", "answers"),
    [
        ("h100", "gpu gpu NVIDIA H100 9.0 cuda:0 CudaDevice(id=0)"),
        ("mi300x", "gpu gpu AMD Instinct MI300X gfx942 rocm:0 RocmDevice(id=0)"),
        ("tpu", "tpu tpu TPU None tpu:0 TpuDevice(id=0)"),
    ],
)
def test_the_answers_are_the_targets(jax_nb, capsys, target, answers):
    jax_nb("from jax import default_backend, local_devices")
    trace = jax_nb(f"""
        %%trace -t {target}
        d = local_devices(backend=default_backend())[0]
        capability = getattr(d, "compute_capability", None)
        print(default_backend(), jax.devices()[0].platform, d.device_kind, capability, d, repr(d))
        with jax.default_device(d):
            jnp.sin(jax.device_put(x, d)) + jnp.zeros(4, device=d)
    """)
    assert capsys.readouterr().out.split("\n")[0] == answers
    assert (trace.findings, "sin" in operations(trace)) == ((), True)


def test_the_notebooks_jax_is_as_before(jax_nb):
    def state():
        device = jax.devices()[0]
        return jax.default_backend(), repr(device), dict(vars(type(device)))

    before = state()
    with pytest.raises(ZeroDivisionError):
        jax_nb("%trace -t tpu jax.local_devices(backend='tpu'), jax.devices('tpu'), x, 1 / 0")
    assert state() == before
    for ask in (jax.devices, lambda name: jax.local_devices(backend=name)):
        with pytest.raises(RuntimeError):
            ask("tpu")


def test_a_module_that_the_cell_imports_is_told_the_truth(jax_nb, tmp_path, monkeypatch):
    (tmp_path / "asks_on_import.py").write_text("import jax\nBACKEND = jax.default_backend()")
    monkeypatch.syspath_prepend(tmp_path)
    jax_nb("%%trace -t tpu\nimport asks_on_import\nx + 1")
    assert jax_nb("import asks_on_import; asks_on_import.BACKEND") == jax.default_backend()


def test_each_kind_of_target_takes_its_own_branch(jax_nb, capsys):
    trace = jax_nb(f"%%trace -t h100 -t cpu\n{BRANCH}")
    assert capsys.readouterr().out.count("once\n") == 1
    assert (operations(trace), trace.flops) == (["sin"], 4)
    for other in (trace.on("cpu"), trace.on("a100")):
        assert other.findings == ()
    assert (operations(trace.on("cpu")), trace.on("cpu").flops) == (["dot_general"], 32)
    assert [kernel.lines for kernel in trace.on("cpu").kernels] == [(3,)]


def test_each_branch_has_its_own_saved_values(jax_nb):
    trace = jax_nb(f"%%trace --grad -t h100 -t cpu\n{BRANCH}")
    assert [value.op for value in trace.saved] == ["cos"]
    assert {value.name for value in trace.on("cpu").saved} == {"x", "w"}


def test_a_later_target_has_a_finding_only_if_the_cell_asked(jax_nb):
    (finding,) = jax_nb(f"%%trace -t cpu\n{BRANCH}").on("h100").findings
    assert (finding.kind, finding.line, "-t h100" in finding.message) == ("approximate", 3, True)
    trace = jax_nb("%trace -t cpu lax.platform_dependent(x, cuda=jnp.sin, default=lambda a: a @ w)")
    assert (trace.flops, trace.on("h100").flops, trace.on("h100").findings) == (32, 4, ())
    assert "dot_general" not in trace.on("h100").stages["stablehlo"].text


def test_what_cannot_be_answered_says_so(jax_nb):
    with pytest.raises(UsageError, match=r"Line 2: memory_stats.. needs the real h100"):
        jax_nb("%%trace -t h100\nx * jax.devices()[0].memory_stats()['bytes_limit']")
    with pytest.raises(jax.errors.ConcretizationTypeError, match="Ask jax.devices"):
        jax_nb("%trace -t h100 x.devices()")
    trace = jax_nb("%%trace -t h100\ny = x + 1\njax.device_put(y, jax.devices('cpu')[0])")
    assert [(finding.kind, finding.line) for finding in trace.findings] == [("approximate", 3)]


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [
        ("h100", "lax.linalg.schur(w)", "no `schur` for h100"),
        ("mi300x", "attend(q, q, q)", "no `dot_product_attention_fwd` for mi300x"),
        ("t4", "attend(q, q, q)", "needs sm_80"),
        ("cpu", "pl.pallas_call(lambda a, out: None, out_shape=x)(x)", "interpret=True"),
    ],
)
def test_what_the_target_would_refuse(jax_nb, target, code, words):
    jax_nb("""
        from jax.experimental import pallas as pl
        q = jax.ShapeDtypeStruct((1, 128, 2, 64), "float16")
        attend = lambda *arrays: jax.nn.dot_product_attention(*arrays, implementation="cudnn")
    """)
    trace = jax_nb(f"%%kernels -t {target}\n\n{code}")
    (finding,) = [finding for finding in trace.findings if finding.kind == "unsupported"]
    assert (finding.line, words in finding.message) == (3, True)
