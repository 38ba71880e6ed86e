"""JAX's stages and kernels."""

import collections
import re

import jax
import numpy as np
import pytest

from kernelext import Unavailable

pytestmark = pytest.mark.jax_release


def ops(stage):
    return [node.op for node in stage.nodes]


def linked(listing, line):
    text = listing.text.split("\n")
    return "\n".join(text[n - 1] for n in listing.lines_for(line))


def test_every_stage_links_to_its_lines(jax_nb):
    trace = jax_nb("%%kernels -t cpu\ny = jnp.sin(x)\njnp.sqrt(y)")
    assert list(trace.stages) == ["jaxpr", "stablehlo", "hlo", "llvm", "asm"]
    for name, sine, root in [
        ("jaxpr", "sin ", "sqrt"),
        ("stablehlo", "sine", "sqrt"),
        ("hlo", " sine(", " sqrt("),
    ]:
        stage = trace.stages[name]
        assert sine in linked(stage, 2)
        assert root in linked(stage, 3)
        assert sine not in linked(stage, 3)
        assert not re.search(r"kx\d|loc\(|metadata", stage.text)
    (kernel,) = trace.kernels
    assert (kernel.language, kernel.lines, kernel.ops) == ("hlo", (2, 3), ("sine", "sqrt"))
    assert (kernel.bytes_read, kernel.bytes_written) == (16, 16)
    assert " sqrt(" in linked(kernel, 3)
    assert " sqrt(" not in linked(kernel, 2)
    for name in ("llvm", "asm"):
        assert "sqrt" in linked(trace.stages[name], 3)
        assert "sqrt" in kernel.stages[name].text


def test_the_hlo_is_what_jit_compiles(jax_nb):
    jax_nb("def f(x, w):\n    return jax.nn.softmax(jnp.where(x > 2, x @ w, 0.0))")
    ours = jax_nb("%trace -t cpu f(x, w)").stages["hlo"].text
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax_nb(
            "jax.jit(f).lower(np.ones(4, 'f4'), np.ones((4, 4), 'f4')).compile().as_text()"
        )

    def instructions(text):
        return collections.Counter(re.findall(r" = (\S+ [\w-]+)\(", text))

    assert instructions(ours) == instructions(theirs)


def test_a_gradient_that_is_not_jitted_is_drawn_whole(jax_nb):
    nodes = jax_nb("%trace jax.grad(lambda x: jnp.sin(x) * x)(x[0])").stages["jaxpr"].nodes
    assert {"sin", "cos", "mul", "add_any"} <= {node.op for node in nodes}
    assert [node.group for node in nodes if node.op == "add_any"] == [("backward",)]


def test_bodies_open_up(jax_nb):
    jax_nb("""
        @jax.custom_jvp
        def smooth(a): return jnp.log1p(a)
        smooth.defjvp(lambda p, t: (smooth(*p), t[0]))
        @jax.custom_vjp
        def clipped(a): return jnp.expm1(a)
        clipped.defvjp(lambda a: (clipped(a), None), lambda _, g: (g,))
    """)
    trace = jax_nb("""
        %%trace -t cpu
        y = jax.jit(lambda a: jnp.sinh(a))(x)
        y, _ = lax.scan(lambda c, row: (jnp.cosh(c) + row, None), y, w)
        y = lax.while_loop(lambda a: a[0] < 9, lambda a: jnp.exp(a), y)
        y = lax.cond(y[0] > 0, lax.sin, lax.cos, y)
        y = jax.checkpoint(jnp.tanh)(y)
        clipped(smooth(y))
    """)
    stage = trace.stages["jaxpr"]
    found = {node.op: (node.lines, node.group) for node in stage.nodes}
    assert found["sinh"] == ((2,), ("<lambda>",))
    assert found["cosh"] == ((3,), ("scan",))
    assert found["exp"] == ((4,), ("while", "body"))
    assert found["sin"] == ((5,), ("cond", "branch 1"))
    assert found["tanh"][0] == (6,)
    assert found["log1p"] == ((7,), ("smooth",))
    assert found["expm1"] == ((7,), ("clipped",))
    for graph in (stage, trace.stages["hlo"]):
        every = {node.id: node for node in graph.nodes + graph.terminals}
        assert sorted(every) == list(range(len(every)))
        assert all(edge.node < node.id for node in every.values() for edge in node.inputs)
    assert {line for kernel in trace.kernels for line in kernel.lines} == {2, 3, 4, 5, 6, 7}


def test_a_shared_body_links_to_each_caller_apart(jax_nb):
    trace = jax_nb(
        "%%kernels -t cpu\na = jnp.where(x > 1, x, w[0])\nb = jnp.sort(a)\njnp.where(b > 2, b, w[1])"
    )
    assert [n.lines for n in trace.stages["jaxpr"].nodes if n.op == "select_n"] == [(2,), (4,)]
    assert [k.lines for k in trace.kernels if "select" in k.ops and "sort" not in k.ops] == [
        (2,),
        (4,),
    ]


def test_each_call_in_a_loop_is_a_group(jax_nb):
    jax_nb("def block(a):\n    return jnp.tanh(a.mean() * a @ w)")
    trace = jax_nb("%%trace\ny = jnp.full(4, 1.0)\nfor _ in range(12):\n    y = block(y)")
    groups = [node.group for node in trace.stages["jaxpr"].nodes if node.op == "tanh"]
    assert groups == [("block",), *((f"block #{n}",) for n in range(2, 13))]


def test_library_calls_are_kernels(jax_nb):
    kernels = jax_nb("%kernels -t cpu jnp.linalg.cholesky(w)").kernels
    (call,) = [kernel for kernel in kernels if kernel.language == "library"]
    assert "potrf" in call.ops[0]
    assert call.lines == (1,)
    assert not call.stages


def test_grad_and_wrt(jax_nb):
    jax_nb("params = {'w': w, 'b': x + 1}; index = jnp.array([0, 1])")
    cell = "h = jnp.tanh(x @ params['w'])\n(h + params['b'])[index]"

    def gradients(flags):
        trace = jax_nb(f"%%trace {flags}\n{cell}")
        return trace, [n.name for n in trace.stages["jaxpr"].terminals if n.op == "output"]

    trace, names = gradients("--grad")
    assert names == ["grad x", "grad params['w']", "grad params['b']"]
    assert gradients("--wrt params")[1] == names[1:]
    assert gradients('--grad --wrt params["b"],x')[1] == ["grad x", "grad params['b']"]
    assert any(kernel.backward and 2 in kernel.lines for kernel in trace.kernels)


def test_a_branch_on_a_value_is_an_error_with_the_way_out(jax_nb):
    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"jnp\.where.*lax\.cond"
    ) as caught:
        jax_nb("%%trace\ny = x\njnp.cos(y) if y.sum() > 0 else jnp.sin(y)")
    assert [entry.lineno + 1 for entry in caught.traceback if entry.name == "<module>"][-1:] == [3]


def test_abstract_inputs(jax_nb):
    jax_nb("huge = jax.ShapeDtypeStruct((200_000, 200_000), jnp.bfloat16)")
    trace = jax_nb("%trace huge @ huge")
    assert trace.inputs == ("huge",)
    assert trace.stages["jaxpr"].nodes[0].outputs == (((200_000, 200_000), "bfloat16"),)
    trace = jax_nb("%%trace\ny = jnp.exp(huge)\nif y.sum() > 0:\n    y = -y")
    assert [(f.kind, f.line) for f in trace.findings] == [("incomplete", 3)]
    assert "exponential" in trace.stages["stablehlo"].text


def test_numpy_arrays_keys_and_refs_are_inputs(jax_nb):
    jax_nb(
        "host, shape = np.ones(4), np.array([2, 2]); key = jax.random.key(0); ref = jax.new_ref(x)"
    )
    trace = jax_nb(
        "%%kernels -t cpu\nref[...] += host + jax.random.normal(key, (4,))\nref[...].reshape(*shape)"
    )
    assert set(trace.inputs) == {"ref", "host", "key"}
    assert trace.kernels


def test_a_cell_with_no_output_says_so(jax_nb):
    assert [(f.kind, f.line) for f in jax_nb("%%trace\n[].append(x + 1)").findings] == [
        ("no_outputs", 2)
    ]


def test_six_thousand_equations(jax_nb):
    stage = jax_nb("%%trace\na = x\nfor _ in range(3000):\n    a = lax.sin(a) + x").stages["jaxpr"]
    assert collections.Counter(ops(stage)) == {"sin": 3000, "add": 3000}
    assert len(stage.lines_for(4)) == 6000


def test_later_stages_use_the_settings_of_trace_time(jax_nb):
    with jax.enable_x64():
        trace = jax_nb("%trace -t cpu jnp.sin(x.astype('float64'))")
    assert "f64[4]" in trace.stages["hlo"].text


def test_assembly_without_objdump(jax_nb, monkeypatch):
    trace = jax_nb("%trace -t cpu jnp.sin(x)")
    assert trace.stages["llvm"].text
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Unavailable, match="needs objdump"):
        trace.stages["asm"]


@pytest.mark.parametrize("flags", ["", "--grad"])
def test_a_constant_beside_a_numpy_input(jax_nb, flags):
    jax_nb("scale = np.arange(4.0)")
    cell = "jnp.sin(x * np.array([1.0, 2, 3, 4])) * scale + x[np.array([3, 2, 1, 0])]"
    trace = jax_nb(f"%%kernels -t cpu {flags}\n{cell}")
    assert sorted(trace.inputs) == ["scale", "x"]
    assert "constant" in [end.op for end in trace.stages["jaxpr"].terminals]
    assert any(kernel.lines == (2,) for kernel in trace.kernels)
    assert jax_nb(f"%%check -t cpu {flags}\n{cell}").ok
    np.testing.assert_allclose(jax_nb(f"%%run_on cpu\n{cell}"), jax_nb(cell), rtol=1e-5)
    # The same program with another constant is another program.
    other = cell.replace("1.0, 2", "5.0, 2")
    np.testing.assert_allclose(jax_nb(f"%%run_on cpu\n{other}"), jax_nb(other), rtol=1e-5)
