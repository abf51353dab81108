import numpy as np
import pytest

from lampjax import ShapeError
from lampjax.core.shapes import (
    as_axes,
    as_shape,
    broadcast_to,
    check_broadcast,
    check_features,
    check_shape,
)


def test_axes_count_from_the_front():
    assert (as_axes(None, 2), as_axes(-1, 2), as_axes([2, -3], 3)) == ((0, 1), (1,), (2, 0))
    for bad in (2, -3, (0, -2)):
        with pytest.raises(ShapeError):
            as_axes(bad, 2)


def test_a_shape_holds_whole_numbers():
    assert as_shape(np.int64(2)) == as_shape([2]) == (2,)
    with pytest.raises(TypeError):
        as_shape((2.0,))


@pytest.mark.parametrize(
    ("a", "b"), [((3, 1), (1, 3)), ((3, 1), (3,)), ((1, 1), (1,)), ((3, 1), ()), ((2, 3), (3,))]
)
def test_broadcasting_is_numpys(a, b):
    assert check_broadcast(np.ones(a), np.ones(b)) == np.broadcast_shapes(a, b)


@pytest.mark.parametrize(("a", "b"), [((3, 1), (4,)), ((2, 3), (2, 3, 1)), ((2,), (3,))])
def test_features_that_do_not_match(a, b):
    with pytest.raises(ShapeError):
        check_features(np.ones(a), np.ones(b))


def test_broadcast_to_never_changes_the_shape_asked_for():
    assert broadcast_to(np.ones((2, 1)), (4, 2, 3), "x").shape == (4, 2, 3)
    with pytest.raises(ShapeError, match=r"mask has shape \(1, 3\)"):
        broadcast_to(np.ones((1, 3)), (3,), "mask")


def test_patterns():
    for pattern in [(2, 3), (None, 3), (..., 3), (2, ..., 3), (...,)]:
        check_shape((2, 3), pattern)
    for pattern in [(3,), (None, 2), (..., None, 2, 3)]:
        with pytest.raises(ShapeError, match=r"got \(2, 3\)"):
            check_shape((2, 3), pattern)
