"""Pages of JAX primitives."""

import gc
import sysconfig
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive

import kernelext
from kernelext.model.op_search import PRIMITIVE_OF
from kernelext.support.errors import Unavailable, UsageError
from kernelext.views.op.answers import Pages
from kernelext.views.op.static import op_html

pytestmark = pytest.mark.jax_release

REFS = {"new_ref", "empty_ref", "get", "swap", "addupdate", "freeze", "free_ref"}
OWN = """
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
seen = []
twice_p = Primitive("twice")
@twice_p.def_impl
def twice(x):
    "Doubles <b>x</b>."
    return 2 * x
twice_p.def_abstract_eval(lambda x: seen.append(1) or x)
mlir.register_lowering(twice_p, mlir.lower_fun(twice, multiple_results=False))
ad.deflinear2(twice_p, lambda t, x: [twice_p.bind(t)])
"""


def exported(module):
    return {value.name for value in vars(module).values() if isinstance(value, Primitive)}


def run(code):
    """A sample, typed into a notebook as it stands."""
    scope = {"jax": jax, "jnp": jnp, "lax": lax, "sparse": sparse}
    *statements, value = code.split("\n")
    exec("\n".join(statements), scope)
    return eval(value, scope)


def bound(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive.name
        for body in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from bound(body)


@pytest.mark.filterwarnings("error")
def test_every_lax_ref_and_bcsr_primitive_has_a_page_and_most_a_working_call(nb):
    bcsr = {name for name in exported(sparse) if name.startswith("bcsr")}
    names = exported(lax) | exported(lax.linalg) | REFS | bcsr
    assert len(bcsr) >= 4 and len(names) > 175
    working = set()
    for name in sorted(names):
        page = nb.shell.run_line_magic("op", name)
        assert page.name == name
        if page.sample is None:
            assert [finding.kind for finding in page.findings] == ["no_sample"]
            continue
        assert name in bound(jax.make_jaxpr(lambda code=page.sample: run(code))().jaxpr)
        assert "func.func" in page.stages["stablehlo"].text
        working.add(name)
    assert REFS | bcsr <= working
    assert len(working) >= 0.9 * len(names), names - working


def test_a_page_has_documentation_rules_and_stages(nb):
    page = nb("%op dot_general")
    assert repr(page) == "Op(jax dot_general; stages: jaxpr, jvp, vjp, vmap, stablehlo)"
    assert "contraction" in page.doc  # followed from the alias to lax.dot
    assert "def _dot_general_shape_rule" in page.rules["abstract evaluation"].source
    assert "def _dot_general_transpose_lhs" in page.rules["transpose"].source
    assert page.rules["lowering"].source.startswith("# jax/_src/lax/lax.py:")
    assert page.rules["lowering for cpu"] and page.rules["batching"] and page.rules["JVP"]
    assert list(page.stages.computed) == ["jaxpr"]
    counts = {name: page.stages[name].text.count("= dot_general") for name in ("jaxpr", "jvp")}
    assert counts == {"jaxpr": 1, "jvp": 3}  # the product rule
    assert "f32[3,4,4] = dot_general" in page.stages["vmap"].text
    assert "stablehlo.dot_general" in page.stages["stablehlo"].text
    np.testing.assert_array_equal(run(page.sample), np.full((4, 4), 4))
    assert sysconfig.get_path("purelib") not in str(Pages().keep(page)) + op_html(page)


def test_the_transpose_of_a_read_accumulates():
    page = kernelext.op("get")
    assert "+=" in page.stages["vjp"].text and "+=" not in page.stages["jaxpr"].text
    assert page.rules["discharge"]


def test_a_sparse_product_is_differentiated_and_batched():
    page = kernelext.op("bcsr_dot_general")
    assert "bcsr_dot_general" in page.stages["vmap"].text
    assert page.stages["jvp"].text.count("= bcsr_dot_general") == 3


def test_a_missing_rule_is_said_plainly():
    page = kernelext.op("igamma_grad_a")
    assert not page.rules["JVP"] and page.rules["JVP"].note == "igamma_grad_a has no JVP rule."
    with pytest.raises(Unavailable, match="no jvp of this call.*igamma_grad_a"):
        page.stages["jvp"]
    with pytest.raises(Unavailable, match="no floating-point input"):
        kernelext.op("and").stages["vjp"]


@pytest.mark.parametrize(
    "name", ["scatter-add", "scatter_add", "lax.scatter_add_p", "jax.lax.scatter_add"]
)
def test_a_primitive_goes_by_several_names(jax_nb, name):
    assert jax_nb(f"%op {name}").name == "scatter-add"


def test_the_python_function_takes_a_name_a_primitive_a_function_or_a_call():
    assert {kernelext.op(each).name for each in ("sin", lax.sin_p, lax.sin)} == {"sin"}
    page = kernelext.op(jnp.cumsum, jnp.ones(7))
    assert page.name == "cumsum" and "f32[7]" in page.stages["jaxpr"].text
    with pytest.raises(UsageError, match="Give it arguments"):
        kernelext.op(jnp.max)  # which is reduce_max, not max


def test_the_users_call_is_the_sample(jax_nb):
    page = jax_nb("%op lax.cumsum(w[:3], axis=1)")
    assert page.name == "cumsum" and page.own_call
    assert page.sample == "# w: f32[4,4]\nlax.cumsum(w[:3], axis=1)"
    assert "f32[3,4] = cumsum[axis=1 reverse=False]" in page.stages["jaxpr"].text
    assert "cumsum[axis=1 reverse=True]" in page.stages["vjp"].text
    assert "cumsum[axis=2" in page.stages["vmap"].text
    assert [f.kind for f in page.findings] == ["several"] and "slice" in page.findings[0].message
    assert jax_nb("%op w @ x").name == "dot_general"


def test_the_users_call_changes_nothing_and_keeps_no_array(jax_nb):
    jax_nb("ref = jax.new_ref(x); big = jnp.ones(4); log = {}")
    jax_nb("def f(a):\n    log['a'] = a\n    return a")
    jax_nb("page = %op jax.ref.swap(ref, ..., f(big))")
    page, alive = jax_nb["page"], weakref.ref(jax_nb.names.pop("big"))
    gc.collect()
    assert alive() is None and jax_nb["log"] == {}
    np.testing.assert_array_equal(jax_nb["ref"][...], [1, 2, 3, 4])
    assert page.name == "swap" and "<-" in page.stages["jvp"].text


def test_the_users_own_error_is_raised_as_itself(jax_nb):
    with pytest.raises(TypeError, match="incompatible shapes"):
        jax_nb("%op lax.add(x[:3], x)")
    with pytest.raises(UsageError, match="calls no primitive"):
        jax_nb("%op (x)")


def test_a_primitive_of_the_notebook(jax_nb):
    jax_nb(OWN)
    number = jax_nb.last_number
    page = jax_nb("%op twice")
    assert page.sample.endswith("twice_p.bind(x)") and page.doc == "Doubles <b>x</b>."
    assert f"# In [{number}], line 5\n@twice_p.def_impl" in page.rules["lowering"].source
    assert page.stages["jvp"].text.count("= twice") == 2
    assert "stablehlo.multiply" in page.stages["stablehlo"].text
    assert not page.rules["batching"]
    with pytest.raises(Unavailable, match="Batching rule for 'twice'"):
        page.stages["vmap"]
    assert jax_nb["seen"] == []
    assert "<b>x" not in op_html(page)
    assert jax_nb("%op twice_p").name == jax_nb("%op twice_p.bind(w)").name == "twice"


def test_a_widgets_request_never_runs_the_users_rules(jax_nb):
    jax_nb(OWN)
    page = Pages().answer(["jax::twice"])
    assert jax_nb["seen"] == [] and "run `%op twice`" in page.findings[0].message


def test_each_node_of_a_trace_opens_its_primitive(jax_nb):
    trace = jax_nb("%jaxpr jnp.tanh(w @ x) * x")
    pages = Pages()

    def opened(stage, op):
        node = next(node for node in trace.stages[stage].nodes if node.op == op)
        return pages.of_node(trace, op, stage, [origin.id for origin in node.origins]).name

    assert opened("jaxpr", "tanh") == "tanh"
    assert opened("hlo", "multiply") == "mul"
    assert "= mul" in pages.answer(["mul", "stages", "vjp"]).listing.text
    with pytest.raises(Unavailable, match="which equation"):
        pages.of_node(trace, "copy", "hlo", [])


@pytest.mark.parametrize("name", ["cumprod", "cummax", "cumlogsumexp"])
def test_a_rule_comes_before_the_operation_that_it_is_given(name):
    source = kernelext.op(name).rules["JVP"].source
    assert source.split("\n")[1].startswith("def _cumulative_jvp_rule(")


def test_the_search_names_the_primitive_that_each_function_uses():
    calls = {
        "broadcast_to": "jnp.broadcast_to(v, (2, 4))",
        "astype": "jnp.astype(v, int)",
        "einsum": "jnp.einsum('i,i', v, v)",
        "tensordot": "jnp.tensordot(v, v, 1)",
        "take": "jnp.take(v, np.array([0, 2]))",
        "sigmoid": "jax.nn.sigmoid(v)",
        "where": "jnp.where(v > 0, v, 0)",
    }
    unary = ["all", "any", "amax", "amin", "prod", "sum", "mean", "flip"]
    for function, primitive in PRIMITIVE_OF.items():
        call = calls.get(function, f"jnp.{function}(v{', v' * (function not in unary)})")
        traced = jax.make_jaxpr(eval(f"lambda v: {call}"))(np.ones(4, np.float32))
        assert primitive in bound(traced.jaxpr), function
