"""A match means that the plain cell's results were compared with the target's, and agree."""

import pytest

from kernelext.views.check import check_text

pytestmark = pytest.mark.release


def row_of(nb, cell, flags="-t cpu"):
    (row,) = nb(f"%%check {flags} --text\n{cell}").rows
    return row


def test_a_dropped_cast_is_a_mismatch_where_the_result_is_about_it(torch_nb):
    torch_nb("w = torch.linspace(1, 2, 64)")
    row = row_of(torch_nb, "w - w.bfloat16().float()")
    assert (row.status, row.line) == ("mismatch", 2)
    assert "emulate_precision_casts" in row.message
    assert (row.mismatch.got, abs(row.mismatch.expected)) == (0, pytest.approx(0.004, abs=3e-4))
    assert "rounding" in row_of(torch_nb, "w + w.bfloat16().float()").message


def test_a_cast_that_xla_drops(jax_nb):
    jax_nb(
        "w = jnp.linspace(1, 2, 64); lost = lambda w: w - w.astype(jnp.bfloat16).astype(jnp.float32)"
    )
    is_dropped = jax_nb("not jax.jit(lost)(w).any()")
    row = row_of(jax_nb, "lost(w)")
    assert (row.status == "mismatch", "xla_allow_excess" in row.message) == (is_dropped, is_dropped)


def test_jaxs_reference_is_the_plain_cell(jax_nb):
    jax_nb(
        "p = jnp.array([[.3, .7, .11]])\ndef ratio(p):\n    c = jnp.cross(p, p)\n    return c / c"
    )
    agree = jax_nb("np.array_equal(ratio(p), jax.jit(ratio)(p), equal_nan=True)")  # with no FMA
    assert row_of(jax_nb, "c = jnp.cross(p, p); c / c").status == ("match" if agree else "mismatch")
    row = row_of(jax_nb, "x * (2 if isinstance(x, jax.core.Tracer) else 3)")
    assert (row.status, row.mismatch.got, row.mismatch.expected) == ("mismatch", 8, 12)
    assert "tracing has changed" in row.message


def test_python_that_dynamo_bakes_in_is_a_mismatch(torch_nb):
    torch_nb("""
        import random, time
        random.seed(0)
        @torch.compile(backend="eager")
        def shuffled(t):
            order = [0, 1, 2, 3]
            random.shuffle(order)
            return t[order] + 1
    """)
    row = row_of(torch_nb, "shuffled(x), shuffled(x), shuffled(x)")
    repeats = torch_nb("len({tuple(shuffled(x).tolist()) for _ in range(9)}) == 1")
    assert (row.status == "mismatch", "Dynamo" in row.message) == (repeats, repeats)
    # What differs between two plain runs is no fault of Dynamo's.
    assert row_of(torch_nb, "x + 1, time.perf_counter_ns() % 1000003").status == "match"


def test_a_result_that_is_its_inputs_memory_is_a_finding(torch_nb):
    is_alias = torch_nb("torch.compile(lambda x: x * 1)(x).data_ptr() == x.data_ptr()")
    findings = torch_nb("%check -t cpu x * 1").findings
    assert ["`result` is `x`'s own memory" in each.message for each in findings] == [
        True
    ] * is_alias
    assert not torch_nb("%check -t cpu x + 1, w.t()").findings


@pytest.mark.triton
def test_a_match_says_that_the_kernels_generator_was_not_checked(torch_nb):
    check = torch_nb("%check -t h100 F.dropout(w) + 1")
    assert check.ok and "own generator wasn't checked" in check_text(check)


@pytest.mark.parametrize(
    ("flags", "cell", "reason"),
    [
        ("-t cpu", "out = x.sin()\nout.shape", "nothing to compare"),
        ("-t metal", "w @ w", "only calls metal's libraries"),
        ("-t metal", "w.t()", "launches no kernel"),
    ],
)
def test_comparing_nothing_of_the_targets_is_no_match(torch_nb, flags, cell, reason):
    check = torch_nb(f"%%check {flags}\n{cell}")
    assert not check.ok and "✓" not in check_text(check)
    assert reason in check.rows[0].message


def test_inputs_that_share_memory_and_are_both_written(torch_nb):
    writes = "t0 = v.mul_(2); t2 = A[0].copy_(A[-1] * 2)"
    torch_nb(
        f"A = torch.arange(16.0).view(4, 4).clone(); v = A[1]\ndef f(): {writes}; return t0, t2"
    )
    row = row_of(torch_nb, f"{writes}; (t0, t2)")
    # torch 2.11 itself compiles this wrongly.
    is_right = torch_nb("torch.compile(f, backend='aot_eager')()[0].shape == v.shape")
    assert row.status == ("match" if is_right else "mismatch")
    assert not is_right or "A (in place)" in row.compared
