"""Rounding or error: the verdict on one array."""

import numpy as np
import pytest

from kernelext.analysis.compare import Array, Tolerance, compare, roundings

NAN, INF = np.nan, np.inf


class Known:
    def __init__(self, eager, exact, nearby, dtype):
        self.expected = lambda key: Array(eager, dtype)
        self.exact = lambda key: None if exact is None else np.array(exact, float)
        self.nearby = lambda key: [np.array(each, float) for each in nearby]
        self.as_cast = lambda key: None
        self.unset = lambda key: False


def verdict(got, eager, exact=None, nearby=(), dtype="float32", **given):
    kind = dtype if dtype.startswith("int") else np.float32
    reference = Known(np.array(eager, kind), exact, nearby, dtype)
    return compare("y", Array(np.array(got, kind), dtype), 0, reference, Tolerance(**given))


@pytest.mark.parametrize(
    ("dtype", "right"), [("float32", False), ("float16", False), ("bfloat16", True)]
)
def test_the_tolerance_follows_the_dtype(dtype, right):
    assert (verdict([1.008], [1], dtype=dtype).mismatch is None) == right


def test_large_integers_must_be_equal():
    assert verdict([2**60 + 1], [2**60], dtype="int64").mismatch.got == 2**60 + 1


def test_tiny_arrays_are_not_all_equal():
    assert verdict([2e-9, 1e-9], [1e-9, 1e-9]).mismatch.index == (0,)


@pytest.mark.parametrize(
    ("got", "eager"), [(NAN, 1), (1, NAN), (INF, -INF), (3e38, INF), (NAN, INF)]
)
def test_a_nan_or_infinity_must_be_in_the_same_place(got, eager):
    assert verdict([0, got], [0, eager], exact=[0, got], nearby=[[0, got]]).mismatch.index == (1,)
    assert verdict([0, got], [0, got]).mismatch is None


def test_float64_excuses_what_is_as_near_to_it_as_eager():
    assert verdict([1.01], [0.99], exact=[1]).rounded
    assert verdict([1.2], [0.99], exact=[1]).mismatch.exact == 1
    assert verdict([1.01], [0.99], exact=[1], rtol=1e-3).mismatch


def test_a_tipped_tie_excuses_only_itself():
    zeros = [0] * 5
    assert verdict([1, 0, 0, 0, 0], zeros, zeros, [[1, 0, 0, 0, 0]]).rounded
    assert verdict([1, 0, 1, 0, 0], zeros, zeros, [[1, 0, 0, 0, 0]]).mismatch.index == (2,)


def test_another_shape_is_said_in_words():
    assert verdict([1, 1], [[1, 1]]).message == "`y` is float32[2], and eager's is float32[1, 2]."


def test_the_picture_of_a_large_array_is_small():
    got = np.zeros((1000, 1000))
    got[999, 0] = 3
    errors = verdict(got, np.zeros_like(got)).mismatch.errors
    assert errors.shape == (64, 128)
    assert errors[-1, 0] == errors.sum() == 3


@pytest.mark.parametrize("rounding", roundings("float32"))
def test_a_rounding_is_slight_and_keeps_what_it_has_rounded(rounding):
    values = np.array([*np.random.default_rng(0).normal(size=99), 0, 64, INF, NAN])
    once = rounding(values)
    np.testing.assert_allclose(once, values, rtol=2**-20)
    assert (once[:99] != values[:99]).all()
    np.testing.assert_array_equal(rounding(once), once)
