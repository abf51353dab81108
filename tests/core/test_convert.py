import jax
import numpy as np
import pytest

from lampjax.core.convert import narrow_leaves, to_array, to_operand


@pytest.mark.parametrize("door", [to_array, to_operand, narrow_leaves])
@pytest.mark.parametrize(
    "data",
    [
        np.array([0, 2**32 + 1]),
        np.array([-(2**31) - 1]),
        np.array([2**32], np.uint64),
        np.array([1.7e9, np.nan, 1.7e9 + 1]),
        1.7e9 + np.arange(50) / 8 + 1 / 16,
        1.7e12 + 864e5 * np.arange(30),
        1.7e12 + 1e7 * np.arange(3),
        1.7e18 + 1e9 * np.arange(3),
        np.array([1e6, 1e9, 123_456_789_012]),
        np.array([2.0**24 + 1, 2e7 + 0.5, 1e12]),
        np.random.default_rng(0).integers(2**62, size=9).astype(float),
        np.float64(1e300),
        np.array([1e300j]),
    ],
)
def test_numbers_that_would_change_are_refused(door, data):
    with pytest.raises(ValueError, match="x64"):
        door(data)


@pytest.mark.parametrize("door", [to_array, to_operand])
@pytest.mark.parametrize("data", [np.array([2**32 + 1]), np.array([1.7e9 + 1]), [1e300]])
def test_a_list_that_also_holds_jax_arrays_is_checked(door, data):
    beside = jax.numpy.ones(1, int)
    with pytest.raises(ValueError, match="x64"):
        door([[beside, data]])
    assert door([[beside, np.array([2])]]).tolist() == [[[1], [2]]]


def test_another_librarys_array_is_checked_on_its_way_into_a_transform():
    class Column:
        def __array__(self, dtype=None, copy=None):
            return np.array([2**32 + 1])

    with pytest.raises(ValueError, match="x64"):
        narrow_leaves([Column()])
    assert narrow_leaves([np.float32, "same"]) == [np.float32, "same"]


@pytest.mark.parametrize("data", [[0.1, -1e30, np.inf, np.nan], [2.0**40], [], [1, -(2**31)]])
def test_ordinary_data_becomes_32_bits(data):
    array = to_array(np.array(data))
    assert array.dtype.itemsize == 4
    np.testing.assert_allclose(array, data, rtol=1e-7)


def test_magnitudes_are_rounded():
    spaced = [np.logspace(6, top, n) for top in (12, 15, 18) for n in range(2, 60)]
    spaced += [np.geomspace(1e6, 1e12, n) for n in range(2, 60)]
    measured = np.random.default_rng(0).lognormal(27, 2, 50_000)  # Some are whole by chance.
    for data in (*spaced, measured, np.array([1e11]), np.array([-2.5e10, 7e9, 1.3e10, np.nan])):
        np.testing.assert_array_equal(narrow_leaves(data), data.astype(np.float32), strict=True)


def test_a_named_dtype_permits_rounding_but_not_wrapping():
    assert to_array([1.7e9 + 1], "float32") == 1.7e9
    for data in ([256], [-1], [np.nan]):
        with pytest.raises(ValueError, match="does not fit in uint8"):
            to_array(data, "uint8")


def test_64_bits_need_x64_mode_and_are_then_kept():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        to_array([1.0], "float64")
    with jax.enable_x64():
        assert to_array([1.7e9 + 1]).item() == 1.7e9 + 1
        assert to_array([2**40]).item() == 2**40


def test_the_other_byte_order_is_read():
    assert to_array(np.array([1, 2], ">i4")).tolist() == [1, 2]


@pytest.mark.parametrize(
    "data", ["1", None, [1, None], np.ma.array([1, 2], mask=[0, 1]), np.datetime64("2020-01-01")]
)
def test_what_is_not_plain_numbers_is_refused(data):
    with pytest.raises(TypeError):
        to_array(data)
