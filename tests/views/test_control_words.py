"""The graph words a jaxpr's branches and loop arguments, and the trace keeps JAX's numbers."""

import jax
import jax.numpy as jnp
from jax import lax

import kernelext
from kernelext.views.trace.payload import stage_payload

X = jnp.ones((4, 8))


def drawn(function):
    stage = kernelext.trace(function, X).stages["jaxpr"]
    return stage, stage_payload(stage)


def branches(stage):
    return {node.op: node.group[-1] for node in stage.nodes if node.op in ("sin", "cos")}


def test_a_branch_says_when_it_is_taken():
    stage, shown = drawn(lambda x: lax.cond(x.sum() > 0, lax.sin, lax.cos, x))
    assert branches(shown) == {"sin": "if true", "cos": "if false"}
    assert branches(stage) == {"sin": "branch 1", "cos": "branch 0"}

    _, shown = drawn(lambda x: lax.switch(x.argmax(), [lax.sin, lax.cos], x))
    assert branches(shown) == {"sin": "if the index is 0", "cos": "if the index is 1"}

    _, shown = drawn(lambda x: lax.platform_dependent(x, cuda=lax.sin, default=lax.cos))
    assert branches(shown) == {"sin": "on cuda", "cos": "on other platforms"}


def test_a_scans_unnamed_arguments_say_what_they_are():
    def total(x):
        gain = x.sum()
        return lax.scan(lambda c, row: (jnp.sin(c * gain) * row.sum(), None), x[0, :2], x)[0].sum()

    _, shown = drawn(jax.grad(total))  # a backward loop's arguments have no names
    shapes = {(end.name, end.shapes[0]) for end in shown.terminals if end.backward}
    assert {
        ("carried value", (2,)),
        ("this step's slice", (2,)),
        ("same in each step", ()),
    } <= shapes
    assert not [end for end in shown.terminals if end.name.startswith("argument")]
