"""Pallas kernels under `%%refs`, against `interpret=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from numpy.testing import assert_array_equal

import kernelext

pytestmark = pytest.mark.jax_release


def numbers(*shape):
    return jnp.arange(np.prod(shape), dtype="float32").reshape(shape) % 7


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def followed(kernel, *arrays, wrap=lambda call: call, **options):
    """The timeline of the call as it is for a device, whose output must be the interpreter's."""
    call = wrap(pl.pallas_call(kernel, **options))
    refs = kernelext.refs(lambda *arrays: call(*arrays), *arrays)
    expected = wrap(pl.pallas_call(kernel, interpret=True, **options))(*arrays)
    [output] = [lane for lane in refs.lanes.values() if lane.role == "output"]
    assert_array_equal(output.final, expected)
    return refs


def kinds(refs):
    return [finding.kind for finding in refs.findings]


def matmul(a_ref, b_ref, o_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
        o_ref[...] = jnp.zeros_like(o_ref)

    o_ref[...] += a_ref[...] @ b_ref[...]


MATMUL = {
    "out_shape": shaped(4, 6),
    "grid": (2, 2, 2),
    "in_specs": [
        pl.BlockSpec((2, 4), lambda i, j, k: (i, k)),
        pl.BlockSpec((4, 3), lambda i, j, k: (k, j)),
    ],
    "out_specs": pl.BlockSpec((2, 3), lambda i, j, k: (i, j)),
}


def test_each_step_of_a_matmul_has_its_blocks():
    a, b = numbers(4, 8), numbers(8, 6)
    refs = followed(matmul, a, b, **MATMUL)
    assert_array_equal(refs.lanes["o_ref"].final, a @ b)
    assert [(e.kind, e.ref, e.block) for e in refs.events if e.grid == (1, 0, 1)] == [
        ("read", "o_ref", ((2, 4), (0, 3))),
        ("read", "a_ref", ((2, 4), (4, 8))),
        ("read", "b_ref", ((4, 8), (0, 3))),
        ("write", "o_ref", ((2, 4), (0, 3))),
    ]
    assert np.argwhere(refs.events[-1].touched).tolist() == [
        [r, c] for r in (2, 3) for c in (3, 4, 5)
    ]
    assert len(refs.events) == 8 * 4 + 4
    assert not refs.findings


def test_a_kernel_under_vmap_and_jit():
    followed(
        matmul, numbers(2, 4, 8), numbers(2, 8, 6), wrap=lambda f: jax.jit(jax.vmap(f)), **MATMUL
    )


def test_forgetting_to_initialise_or_to_accumulate_is_found():
    def unset(a_ref, b_ref, o_ref):
        o_ref[...] += a_ref[...] @ b_ref[...]

    def replaced(a_ref, b_ref, o_ref):
        o_ref[...] = a_ref[...] @ b_ref[...]

    assert kinds(followed(unset, numbers(4, 8), numbers(8, 6), **MATMUL)) == ["uninitialized"]
    assert kinds(followed(replaced, numbers(4, 8), numbers(8, 6), **MATMUL)) == ["dead_write"]


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([None, 3, 20]), st.integers(1, 24))
def test_squeezed_and_overhanging_blocks_cover_the_array_once(height, width, rows, columns):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + pl.program_id(0) * pl.num_programs(1) + pl.program_id(1)

    spec = pl.BlockSpec((rows, columns), lambda i, j: (i, j))
    grid = pl.cdiv(height, rows or 1), pl.cdiv(width, columns)
    x = numbers(height, width)
    refs = followed(kernel, x, out_shape=x, grid=grid, in_specs=[spec], out_specs=spec)
    assert (sum(e.touched.astype(int) for e in refs.events if e.kind == "write") == 1).all()
    assert not refs.findings


def test_scalar_prefetch_scratch_and_aliases():
    def kernel(order_ref, x_ref, o_ref, sum_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            sum_ref[...] = jnp.zeros(4)

        sum_ref[...] += x_ref[...]
        o_ref[...] = sum_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(2,),
        in_specs=[pl.BlockSpec((None, 4), lambda i, order: (order[i], 0))],
        out_specs=pl.BlockSpec((None, 4), lambda i, order: (i, 0)),
        scratch_shapes=[pltpu.VMEM((4,), jnp.float32)],
    )
    x = numbers(3, 4)
    options = {"out_shape": x, "grid_spec": spec, "input_output_aliases": {1: 0}}
    refs = followed(kernel, jnp.array([2, 1]), x, **options)
    assert [lane.role for lane in refs.lanes.values()] == ["scalars", "input", "output", "scratch"]
    assert [e.block[0] for e in refs.events if e.ref == "x_ref"] == [(2, 3), (1, 2)]
    assert not refs.findings


@pytest.mark.parametrize("through", ["x_ref", "o_ref"])
def test_a_later_step_sees_what_was_written_to_an_alias(through):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0) + 1
        (x_ref if through == "x_ref" else o_ref)[i] = x_ref[i] + x_ref[i - 1]

    x = jnp.arange(1.0, 5.0)
    call = pl.pallas_call(kernel, x, grid=(3,), input_output_aliases={0: 0})
    refs = kernelext.refs(lambda x: call(x), x)
    assert_array_equal(refs.lanes["o_ref"].final, np.cumsum(x))
    assert not refs.findings
    state = {name: lane.initial for name, lane in refs.lanes.items()}
    for event in refs.events:
        assert_array_equal(event.before, state[event.ref])
        state[event.ref] = event.after


def test_overlapping_padded_blocks_and_a_dynamic_grid():
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.nansum(x_ref[...], keepdims=True)

    refs = followed(
        kernel,
        numbers(5),
        out_shape=shaped(5),
        grid=(jnp.int32(5),),
        in_specs=[pl.BlockSpec((pl.Element(3, (1, 1)),), lambda i: (i,))],
        out_specs=pl.BlockSpec((1,), lambda i: (i,)),
    )
    assert (refs.events[0].block, refs.events[0].elements.tolist()) == (((-1, 2),), [0, 1])


def test_masks_and_atomics():
    plgpu = pytest.importorskip("jax.experimental.pallas.triton")

    def kernel(x_ref, _, o_ref):
        at = pl.program_id(0) * 4 + jnp.arange(4)
        values = plgpu.load(x_ref.at[at], mask=at < 6, other=0.0)
        plgpu.store(o_ref.at[pl.ds(pl.program_id(0) * 4, 4)], values * 2, mask=at < 5)
        plgpu.atomic_add(o_ref, (at[0] * 0 + 5,), values.sum())

    x = numbers(6)
    refs = followed(kernel, x, x + 1, out_shape=x, grid=(2,), input_output_aliases={1: 0})
    assert [e.elements.tolist() for e in refs.events[3:]] == [[4, 5], [4], [5]]
    assert not refs.findings


def test_copies_through_scoped_scratch():
    def kernel(x_ref, o_ref):
        def staged(row_ref):
            pltpu.sync_copy(x_ref.at[1], row_ref)
            o_ref[...] = row_ref[...] * 2

        pl.run_scoped(staged, pltpu.VMEM((4,), jnp.float32))

    refs = followed(kernel, numbers(3, 4), out_shape=shaped(4))
    assert [(e.kind, e.ref + e.index) for e in refs.events[:2]] == [
        ("read", "x_ref[1]"),
        ("write", "row_ref[...]"),
    ]


def test_a_block_outside_the_array_is_found():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    specs = {
        "in_specs": [pl.BlockSpec((2,), lambda i: (2 * i,))],
        "out_specs": pl.BlockSpec((2,), lambda i: (i,)),
    }
    assert kinds(followed(kernel, numbers(4), out_shape=shaped(4), grid=(2,), **specs)) == [
        "out_of_range"
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (
            "o_ref[...] = pltpu.prng_random_bits((4,)).astype('float32')",
            "can't run this on the CPU",
        ),
        (
            "o_ref[0] = pl.run_scoped(pl.semaphore_read, pltpu.SemaphoreType.REGULAR) * 1.0",
            "`semaphore_read` isn't followed",
        ),
    ],
)
def test_what_cannot_be_followed_is_said(jax_nb, line, said):
    refs = jax_nb(f"""
        %%refs
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...]
            {line}
        pl.pallas_call(kernel, x)(x)
    """)
    [finding] = refs.findings
    assert (finding.kind, finding.line, len(refs.events)) == ("incomplete", 6, 2)
    assert said in finding.message


def test_an_output_block_that_no_step_writes(jax_nb):
    refs = jax_nb("""
        %%refs
        from jax.experimental import pallas as pl
        def fill(out):
            out[...] = jnp.ones(4)
        spec = pl.BlockSpec((4,), lambda i: i)
        pl.pallas_call(fill, jax.ShapeDtypeStruct((12,), x.dtype), grid=(2,), out_specs=spec)()
    """)
    assert [(f.kind, f.line) for f in refs.findings] == [("uninitialized", 6)]
    assert "4 of `out`'s 12 elements" in refs.findings[0].message
