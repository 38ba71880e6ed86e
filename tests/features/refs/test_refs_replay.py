"""Replays the events of random programs in NumPy, and compares with what JAX computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import ds
from numpy.testing import assert_array_equal

import kernelext

SHAPE = (4, 3, 5)
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@st.composite
def indices(draw, shape, strays):
    """For each axis, ("int", i), ("slice", start, size, stride) or ("array", [...])."""
    parts, arrays = [], draw(st.sampled_from([(3,), (2, 1)]))
    for size in shape[: draw(st.integers(1, len(shape)))]:
        element = st.integers(-size - 2 * strays, size - 1 + 2 * strays)
        kind = draw(st.sampled_from(["int", "slice", "array"]))
        if kind == "slice":
            stride = draw(st.integers(1, 2))
            length = draw(st.integers(1, (size + stride - 1) // stride))
            start = draw(element if strays else st.integers(0, size - 1 - (length - 1) * stride))
            parts.append((kind, start, length, stride))
        elif kind == "array":
            count = int(np.prod(arrays))
            parts.append(
                (kind, np.reshape(draw(st.lists(element, min_size=count, max_size=count)), arrays))
            )
        else:
            parts.append((kind, draw(element)))
    return parts


def programs(strays):
    step = st.tuples(st.sampled_from(["read", "write", "accumulate"]), indices(SHAPE, strays))
    return st.lists(step, min_size=1, max_size=5)


def for_jax(parts, zero):
    """Adding a traced zero makes every index dynamic."""
    return tuple(ds(p[1] + zero, *p[2:]) if p[0] == "slice" else p[1] + zero for p in parts)


def for_numpy(parts):
    return tuple(slice(p[1], p[1] + p[2] * p[3], p[3]) if p[0] == "slice" else p[1] for p in parts)


def operand(shape, number):
    return np.arange(np.prod(shape), dtype="i4").reshape(shape) + 100 * (number + 1)


def run(program, x, zero):
    """What each read gave is summed, with weights, into a second Ref."""
    r, sums = jax.new_ref(x), jax.new_ref(jnp.zeros(len(program), "int32"))
    for number, (kind, parts) in enumerate(program):
        index = for_jax(parts, zero)
        value = operand(r.at[index].shape, number)
        if kind == "read":
            sums[number] = (r[index] * value).sum()
        elif kind == "write":
            r[index] = value
        else:
            jax.ref.addupdate(r, index, value)
    return jax.freeze(r), jax.freeze(sums)


def recorded_and_compared(program):
    x, zero = jnp.arange(60).reshape(SHAPE), jnp.int32(0)
    refs = kernelext.refs(lambda x, zero: run(program, x, zero), x, zero)
    expected = jax.jit(lambda x, zero: run(program, x, zero))(x, zero)
    for lane, value in zip(refs.lanes.values(), expected, strict=True):
        assert_array_equal(lane.final, value)
    return [event for event in refs.events if event.ref == "r"], np.array(x), expected[0]


@quick
@given(programs(strays=False))
def test_each_event_is_what_numpy_does(program):
    events, state, expected = recorded_and_compared(program)
    for number, ((kind, parts), event) in enumerate(zip(program, events, strict=True)):
        index, touched = for_numpy(parts), np.zeros(SHAPE, bool)
        touched[index] = True
        assert event.kind == kind
        assert_array_equal(event.before, state)
        assert_array_equal(event.touched, touched)
        if kind == "write":
            state[index] = operand(state[index].shape, number)
            assert ("duplicate" in event.problems) == (touched.sum() < state[index].size)
        elif kind == "accumulate":
            np.add.at(state, index, operand(state[index].shape, number))
        assert_array_equal(event.after, state)
    assert_array_equal(state, expected)


@quick
@given(programs(strays=True))
def test_indices_out_of_range_go_where_jax_puts_them(program):
    events, state, expected = recorded_and_compared(program)
    for event in events:
        state[event.touched] = event.after[event.touched]
    assert_array_equal(state, expected)


@settings(quick, max_examples=6)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.booleans(), st.integers(0, 3))
@pytest.mark.jax_release
def test_loops_branches_and_views_reach_jaxs_values(picks, reverse, row):
    def program(picks):
        r = jax.new_ref(jnp.arange(24).reshape(4, 6))

        def step(carry, pick):
            def double():
                r.at[1:][row % 3, pick] *= 2

            jax.lax.cond(pick % 2 == 0, double, lambda: jax.ref.addupdate(r, (row, pick), carry))
            return carry + r.reshape(2, 12)[1, pick], None

        jax.lax.scan(step, 1, picks, reverse=reverse)
        return jax.freeze(r)

    state = np.arange(24).reshape(4, 6)
    for event in kernelext.refs(program, jnp.array(picks)).events:
        assert_array_equal(event.before, state)
        state[event.touched] = event.after[event.touched]
    assert_array_equal(state, jax.jit(program)(jnp.array(picks)))
