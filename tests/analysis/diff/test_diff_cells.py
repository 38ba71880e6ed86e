"""Edits of real cells."""

import re
import textwrap

import pytest

import kernelext


def diff(nb, before, after, flags="", **options):
    traces = [nb(f"%%trace {flags}\n{textwrap.dedent(cell).strip()}") for cell in (before, after)]
    return kernelext.irdiff(*traces, **{"kernels": False, **options})


def listed(found):
    return [repr(pair) for pair in found.operations if pair.status != "same"]


RENAMED = (
    """
    def act(v):
        return xp.tanh(v) * 2
    a = xp.sin(x)
    b = act(w @ x)
    xp.concatenate([a - b, b, x])
    """,
    """
    # the same, in other words
    def squash(value):
        return 2 * xp.tanh(value)

    second = squash(weights @ data)
    first = xp.sin(data)
    xp.concatenate([first - second, second, data])
    """,
)


@pytest.mark.parametrize("flags", ["", "--grad"])
def test_names_comments_and_order_are_no_difference(either_nb, flags):
    either_nb("data, weights = x + 0, w + 0")
    found = diff(either_nb, *RENAMED, flags, kernels=True)
    assert (found.added, found.removed, found.changed) == ((), (), ())
    assert repr(found) == "Diff(the same operations)"
    assert found.flops == found.nbytes == 0
    assert any(pair.latest.backward for pair in found.operations) == bool(flags)
    # A new release can have an operation whose FLOPs are not counted yet.
    [renamed] = [finding for finding in found.findings if finding.kind != "approximate"]
    assert "`x` → `data`" in renamed.message and "`w` → `weights`" in renamed.message


def test_one_inserted_operation_is_one_added(either_nb):
    cells = "h = w @ x\nxp.sin(h) + h", "h = w @ x\nh = xp.exp(h)\nxp.sin(h) + h"
    assert repr(diff(either_nb, *cells)) == "Diff(\n  + exp (line 3)\n)"
    found = diff(either_nb, *cells[::-1])
    assert [(pair.op, pair.lines) for pair in found.removed] == [("exp", (3,))]
    assert not found.added and not found.changed


@pytest.mark.parametrize(
    ("before", "after", "op", "words"),
    [
        ("xp.sin(x * 2.5)", "xp.sin(x * 3.5)", "mul", "operand 2.5 → 3.5"),
        ("xp.sin(w.sum(0))", "xp.sin(w.sum(1))", "sum", "1"),
        ("xp.sin(x - y)", "xp.sin(y - x)", "sub", "operand 0 x → y; operand 1 y → x"),
        ("xp.sin(x * x) + y", "xp.sin(x * y) + y", "mul", "operand x → y"),
        ("xp.sin(x) + y * x", "xp.sin(y) + y * x", "sin", "operand 0 x → y"),
        ("xp.concatenate([x, y, x])", "xp.concatenate([x, y, y])", "concatenate", "2 x → y"),
        ("xp.sin(w).reshape(2, 8)", "xp.sin(w).reshape(8, 2)", "reshape", "f32[2,8] → f32[8,2]"),
    ],
)
def test_a_change_says_what_changed(either_nb, before, after, op, words):
    either_nb("y = x + 1")
    [line] = listed(diff(either_nb, before, after))
    assert line.startswith("~") and op in line and words in line


def test_another_operator_is_removed_and_added(either_nb):
    found = diff(either_nb, "xp.exp(xp.sin(x))", "xp.exp(xp.cos(x))")
    assert listed(found) == ["- sin (line 2)", "+ cos (line 2)"]


def test_an_operand_that_is_used_twice_can_gain_an_operation(either_nb):
    assert listed(diff(either_nb, "x * x", "xp.sin(x) * x")) == ["+ sin (line 2)"]


def test_another_dtype_changes_what_it_reaches(jax_nb):
    jax_nb("h = x.astype('float16')")
    assert listed(diff(jax_nb, "lax.sin(x), lax.cos(w)", "lax.sin(h), lax.cos(w)")) == [
        "~ sin (line 2): result f32[4] → f16[4]"
    ]


def test_another_constant_is_a_change(jax_nb):
    [line] = listed(diff(jax_nb, "x + jnp.array([1., 2, 3, 4])", "x + jnp.array([1., 2, 3, 5])"))
    assert line.startswith("~ add") and line.endswith("1.0 2.0 3.0 5.0")
    long = "x[0] + np.where(np.arange(99) == {}, 1, 0).astype('float32')"
    assert len(diff(jax_nb, long.format(50), long.format(51)).changed) == 1


def test_another_output_is_a_finding(jax_nb):
    found = diff(
        jax_nb, "a = jnp.sin(x); b = jnp.cos(a)\nb, a", "a = jnp.sin(x); b = jnp.cos(a)\nb, x"
    )
    assert not listed(found)
    assert [finding.kind for finding in found.findings] == ["outputs", "skipped"]


def test_bodies(jax_nb):
    scan = "def {0}(c, r):\n    return {1}, c\nlax.scan(jax.jit({0}), x, w)"
    before = scan.format("step", "c - r")
    assert not listed(diff(jax_nb, before, scan.format("go", "c - r")))
    assert listed(diff(jax_nb, before, scan.format("go", "lax.sin(c) - r"))) == [
        "+ sin (line 3, 4)"
    ]
    assert [p.op for p in diff(jax_nb, before, scan.format("go", "r - c")).changed] == ["sub"]
    cond = "lax.cond(x[0] > 0, lax.{}, lax.{}, x)"
    [line] = listed(diff(jax_nb, cond.format("sin", "cos"), cond.format("cos", "sin")))
    assert line.startswith("~ cond")


def test_a_loop_over_another_array_is_changed(jax_nb):
    jax_nb("v = w + 1")
    cell = "lax.scan(lambda c, r: (c - r, None), x, {})[0], v - w"
    assert listed(diff(jax_nb, cell.format("w"), cell.format("v"))) == [
        "~ scan (line 2): argument w → v"
    ]


def test_a_gradient_summed_in_another_order_is_no_difference(jax_nb):
    lines = ["a = lax.sin(x)", "b = lax.exp(x)", "c = lax.log(x)"]
    cells = ("\n".join([*order, "a * b * c"]) for order in (lines, lines[::-1]))
    assert not listed(diff(jax_nb, *cells, "--grad"))


def test_a_read_that_moves_past_a_write_is_changed(jax_nb):
    cell = "r = jax.new_ref(x)\n{}\n{}\nlax.sin(a)"
    lines = "a = r[...]", "r[0] = 2."
    assert listed(diff(jax_nb, cell.format(*lines), cell.format(*lines[::-1])))


def test_a_use_that_moves_past_an_in_place_operation_is_changed(torch_nb):
    cell = "h = x + 1\n{}\n{}\na + h"
    lines = "a = h.sin()", "h.mul_(2)"
    assert listed(diff(torch_nb, cell.format(*lines), cell.format(*lines[::-1])))


def test_graph_breaks(torch_nb):
    cell = "{0} = x.sin()\n{1}\n({0} * x){2}.cos()"
    whole, broken = cell.format("a", "", ""), cell.format("b", "torch._dynamo.graph_break()", "")
    found = diff(torch_nb, whole, broken)
    assert not listed(found)
    assert "Graph breaks went 0 → 1." in [finding.message for finding in found.findings]
    edited = cell.format("c", "torch._dynamo.graph_break()", ".exp()")
    assert listed(diff(torch_nb, broken, edited)) == ["+ exp (line 4)"]


@pytest.mark.parametrize("flags", ["", "--grad"])
def test_an_edit_lands_in_its_layer(jax_nb, flags):
    jax_nb("ws = [w + n for n in range(12)]; others = [w + n for n in range(12)]")
    cell = "h = x\nfor n, p in enumerate({}):\n    with jax.named_scope(f'layer{{n}}'):\n        h = h + lax.tanh(p @ h) * {}\nh"
    found = diff(jax_nb, cell.format("ws", 2), cell.format("others", "(3 if n == 7 else 2)"), flags)
    assert not found.added and not found.removed
    assert [(p.op, p.group[-1]) for p in found.changed] == [("mul", "layer7")] * (1 + bool(flags))


def test_kernels_and_costs(either_nb):
    same = diff(either_nb, "(w @ w).sum(0) * 2", "v = w @ w\nv.sum(0) * 2", kernels=True)
    assert {pair.status for pair in same.kernels} == {"same"}
    found = diff(either_nb, "xp.sin(w @ w)", "xp.sin(w @ w) * 3", kernels=True)
    assert len(found.changed_kernels) == 1
    assert not found.added_kernels and not found.removed_kernels
    assert found.flops == 16 and found.seconds is None


def test_a_kernel_that_no_longer_comes_last_is_the_same(jax_nb):
    found = diff(jax_nb, "jnp.tanh(w @ w)", "jnp.tanh(w @ w) @ w", kernels=True)
    assert len(found.added_kernels) == 1 and not found.changed_kernels


def test_renamed_inputs_change_no_kernel_or_later_stage(either_nb):
    either_nb("data, weights = x + 0, w + 0")
    is_jax = "jnp" in either_nb.names
    stages = (
        {"hlo": "", "stablehlo": "--grad"} if is_jax else {"aten": "", "aten_backward": "--grad"}
    )
    # A gradient keeps its order, which decides how its parts are summed and buffers are reused.
    renamed = re.sub(r"\bw\b", "weights", re.sub(r"\bx\b", "data", RENAMED[0]))
    for stage, flags in stages.items():
        after = renamed if flags else RENAMED[1]
        found = diff(either_nb, RENAMED[0], after, flags, stage=stage, kernels=True)
        assert not listed(found)
        assert [pair for pair in found.kernels if pair.status != "same"] == []


def test_two_targets_differ_in_their_kernels(torch_nb):
    torch_nb("t = %trace -t cpu x.sin() + 1")
    found = torch_nb("%irdiff t t.on('metal')")
    assert not listed(found)
    [kernel] = found.changed_kernels
    assert ("language", "cpp", "metal") in kernel.differences


def test_lazy_tensors(torch_nb):
    torch_nb("a = %lazy (x * 2).sin()\nb = %lazy (x * 2).exp().sin()")
    assert [pair.op for pair in torch_nb("%irdiff a b").added] == ["aten::exp"]
