"""What other people's libraries do, in small: their containers, their state and their checks."""

import pytest

from kernelext import Unavailable
from kernelext.targets import needs

pytestmark = pytest.mark.release


def ends(stage):
    return [end.name for end in stage.terminals if end.op == "output"]


def test_a_mapping_that_wraps_a_dictionary_is_labelled_as_one(either_nb):
    either_nb("import collections\nbatch = collections.UserDict(ids=x + 1)")
    assert either_nb("%trace batch['ids'] * 2").inputs == ("batch['ids']",)


def test_outputs_are_labelled_as_written(either_nb):
    either_nb("""
        import collections, dataclasses
        Pair = collections.namedtuple("Pair", "left right")

        @dataclasses.dataclass
        class Output:
            logits: object
            rest: object
    """)
    trace = either_nb("%%trace -t cpu\nout = Output(x + 1, {'k': [Pair(x * 2, x * 3)]})")
    labels = {"out.logits", "out.rest['k'][0].left", "out.rest['k'][0].right"}
    assert set(ends(next(iter(trace.stages.values())))) == labels
    assert set(ends(trace.kernel_graph)) == labels


def test_a_gradient_is_not_labelled_as_the_output(torch_nb):
    trace = torch_nb("%%trace -t cpu --grad\ny = x * 2")
    assert ends(trace.stages["aten"]) == ["y"]
    assert ends(trace.stages["aten_backward"]) == ["grad x"]
    assert ends(trace.kernel_graph).count("y") == 1


def test_a_tensor_that_is_only_stored_keeps_its_name(torch_nb):
    torch_nb("log = []")
    trace = torch_nb("%%trace\nlog.append(x.sin())\ny = x.cos()")
    assert set(ends(trace.stages["fx"])) == {"y", "sin"}


def test_an_output_leads_to_no_global_of_its_class(jax_nb):
    jax_nb("""
        class Layer:
            def __init__(self, a): self.a = a
            def __call__(self): return self.a @ w
    """)
    trace = jax_nb("%trace Layer(x + 1)")
    assert (trace.inputs, ends(trace.stages["jaxpr"])) == (("x",), ["result.a"])


def test_what_a_jax_cell_stores_in_an_object_is_an_output(jax_nb):
    jax_nb("import types\nmodel = types.SimpleNamespace(weight=w, bias=x)")
    cell = "model.weight = jnp.sin(model.weight)\nx.sum()"
    trace = jax_nb(f"%%kernels -t cpu\n{cell}")
    assert ends(trace.stages["jaxpr"]) == ["result", "new model.weight"]
    assert any("sine" in kernel.ops for kernel in trace.kernels)
    assert jax_nb["model"].weight is jax_nb["w"]
    assert ends(jax_nb(f"%%trace --grad --wrt x\n{cell}").stages["jaxpr"]) == ["grad x"]


@pytest.mark.parametrize("magic", ["%%trace", "%%run_on cpu"])
def test_a_cell_is_at_the_trace_level_of_the_notebook(jax_nb, magic):
    """Flax asks, and refuses to change an object that was made at another."""
    jax_nb("import jax.extend.core as core\nmade = core.get_opaque_trace_state()")
    jax_nb("def is_inside(a):\n    assert core.get_opaque_trace_state() != made\n    return a")
    jax_nb(f"{magic}\nassert core.get_opaque_trace_state() == made\njax.jit(is_inside)(x + 1)")


def test_entering_no_grad_has_a_line(torch_nb):
    trace = torch_nb("%%trace\nwith torch.no_grad():\n    y = x + 1\ny")
    assert {node.lines for node in trace.stages["fx"].nodes} == {(2,), (3,)}


@pytest.mark.parametrize(("to", "moves"), [("w.device", False), ("'cpu'", True)])
def test_following_another_tensors_device_is_no_move(torch_nb, to, moves):
    trace = torch_nb(f"%kernels -t metal x.sin().to({to}) * 2")
    assert [kernel.language for kernel in trace.kernels] == ["metal", *["cpp"] * moves]
    assert trace.launches == 1


def test_a_branchs_kernels_come_in_the_order_of_running(torch_nb):
    trace = torch_nb("""
        %%kernels -t cpu
        y = x @ w
        z = torch.cond(y.sum() > 0, lambda a: a.exp(), lambda a: a.sin(), (y,))
        z.cumsum(0)
    """)
    lines = [max(kernel.lines) for kernel in trace.kernels]
    assert lines == sorted(lines)
    assert set(lines) == {2, 3, 4}


CALLS_BACK = "jax.debug.print('{}', x)\njax.pure_callback(np.sin, x, x * 2)"


@pytest.mark.parametrize(
    ("target", "call"), [("h100", "gpu_callback"), ("mi300x", "gpu_callback"), ("tpu", "send")]
)
def test_a_host_callback_is_lowered_for_an_absent_device(jax_nb, target, call):
    trace = jax_nb(f"%%trace -t {target}\n{CALLS_BACK}")
    assert call in trace.stages["stablehlo"].text
    if target == "h100" and needs.has_plugin():
        assert {k.lines for k in trace.kernels if k.language == "library"} == {(2,), (3,)}


def test_metal_has_no_host_callbacks(jax_nb):
    trace = jax_nb("%trace -t metal jax.pure_callback(np.sin, x, x)")
    with pytest.raises(Unavailable, match="no host callbacks on metal"):
        trace.stages["stablehlo"]


def test_a_new_callback_is_called_and_compiles_nothing(jax_nb):
    jax_nb("def adding(n):\n    return lambda a: a + n")
    cell = """
        %%run_on cpu -o run
        seen = []
        jax.debug.callback(seen.append, x)
        jax.jit(lambda a: jax.pure_callback(adding(n), a, a))(x) * jax.pure_callback(adding(1), x, x)
    """
    for n in (1, 2):
        jax_nb(f"n = {n}")
        assert jax_nb(cell).tolist() == [(a + n) * (a + 1) for a in (1, 2, 3, 4)]
        assert [a.tolist() for a in jax_nb["seen"]] == [[1, 2, 3, 4]]
    assert jax_nb["run"].compile_seconds == 0


def test_a_polynomial_is_counted_in_every_release(jax_nb):
    costs = jax_nb("%trace jnp.polyval(w[0], x)").costs
    assert not costs.uncounted
    assert costs.flops in (2 * 3 * 4, 2 * 4 * 4)  # some releases begin Horner's rule with a zero


def test_a_dictionary_in_another_order_compiles_nothing(jax_nb):
    jax_nb("params = {'w': w + 1, 'b': x + 1}")
    for _ in range(2):
        jax_nb("%%run_on cpu -o run\nparams = jax.tree.map(lambda p: p * 0.375, params)")
    assert list(jax_nb["params"]) == ["b", "w"]
    assert jax_nb["run"].compile_seconds == 0


def test_a_convolution_that_xla_rewrites_keeps_its_line(jax_nb):
    jax_nb("""
        image, filters = jnp.ones((3, 8, 8, 2)), jnp.ones((3, 3, 2, 4))
        layout = ("NHWC", "HWIO", "NHWC")
        def loss(f):
            return jnp.sin(lax.conv_general_dilated(image, f, (1, 1), "SAME", None, None, layout)).sum()
    """)
    trace = jax_nb("%%kernels -t cpu\ngrads = jax.grad(loss)(filters)\nfilters - 0.1 * grads")
    found = [(k.lines, k.backward) for k in trace.kernels if "convolution" in k.ops]
    assert found == [((2,), False), ((2,), True)]
    assert all(kernel.lines for kernel in trace.kernels)


def test_a_literal_on_the_meta_device(torch_nb):
    torch_nb("keys = torch.ones(2, 8, device='meta')")
    trace = torch_nb(
        "%kernels -t cpu torch.cat([torch.tensor([], device=keys.device), keys]).exp()"
    )
    assert trace.findings == ()
    assert "exp" in trace.kernels[0].ops


def test_inference_mode_around_a_slice(torch_nb):
    torch_nb("w.requires_grad_();")
    cell = "with torch.inference_mode():\n    y = w[:, :2].sin()"
    assert [kernel.lines for kernel in torch_nb(f"%%kernels -t cpu\n{cell}").kernels] == [(3,)]
    assert torch_nb(f"%%check -t cpu\n{cell}").ok
    torch_nb(f"%%run_on cpu\n{cell}")
    assert torch_nb("torch.allclose(y, w[:, :2].sin()) and not y.requires_grad")
    assert torch_nb("(w * 2).requires_grad")
