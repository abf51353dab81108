"""A mistake raises an error that names the op and says what it got."""

import operator
import re

import jax
import numpy as np
import pytest

import lampjax as lj
from lampjax import ShapeError
from tests.ops.table import KEY

X, V, COLUMN = (np.ones(shape, np.float32) for shape in [(2, 3), 3, (3, 1)])
INTS = np.arange(3, dtype=np.int32)

# The op, its arguments, the error, and a part of the message.
MISTAKES = [
    ("add", (X, X.T), ShapeError, "(2, 3) and (3, 2)"),
    ("add", (X, None), TypeError, "NoneType"),
    ("exp", ("text",), TypeError, "str"),
    ("exp", (np.array([0, 2**32 + 1]),), ValueError, "4294967297"),
    ("exp", (np.array([1.7e9, 1.7e9 + 1]),), ValueError, "1700000001"),
    ("multiply", (V, 1e300), ValueError, "1e+300"),
    ("remainder", (INTS, 0), ValueError, "division by zero"),
    ("clip", (X, 1, 0), ValueError, "min 1"),
    ("where", (X, X, X), TypeError, "boolean"),
    ("mask_fill", (INTS, INTS > 0, 0.5), ValueError, "0.5"),
    ("mask_fill", (V, INTS > 0, V), TypeError, "one number"),
    ("cast", (X, "float64"), ValueError, "x64"),
    ("cast", (lj.Variable([np.nan]), "int32"), ValueError, "NaN"),
    ("cast", (lj.Variable([2.0**31]), "int32"), ValueError, "int32"),
    ("cast", (lj.Variable([300]), "uint8"), ValueError, "uint8"),
    ("map2", (V, V, lambda a, b: a * V), ShapeError, "scalar"),
    ("sum", (X, 2), ShapeError, "axis 2"),
    ("sum", (X, (1, -1)), ShapeError, "twice"),
    ("sum", (X, True), TypeError, "True"),
    ("max", (X[:0], 0), ShapeError, "length 0"),
    ("argmax", (X, (0, 1)), TypeError, "one integer"),
    ("variance", (COLUMN, 1), ShapeError, "ddof=1"),
    ("moment", (X, 0), ValueError, "order"),
    ("moment", (X, 1.5), TypeError, "order"),
    ("col_sum", (V,), ShapeError, "float32(3,)"),
    ("average", ([],), ValueError, "empty"),
    ("top_k", (X, 4), ShapeError, "k is 4"),
    ("mse_loss", (X, V), ShapeError, "(3,)"),
    ("mse_loss", (X, X.T), ShapeError, "(3, 2)"),
    ("mse_loss", (X, X, "average"), ValueError, "average"),
    ("smooth_l1_loss", (X, X, "mean", -1), ValueError, "beta"),
    ("binary_cross_entropy_with_logits_loss", (X, V), ShapeError, "(3,)"),
    ("binary_cross_entropy_with_logits_loss", (X, X, V[:2]), ShapeError, "pos_weights"),
    ("binary_log_loss", (X, X[:, :1]), ShapeError, "(2, 1)"),
    ("cross_entropy", (X, [0, 1]), ShapeError, "(2,)"),
    ("cross_entropy", (-np.eye(3), INTS), ValueError, "nll_loss"),
    ("hinge", (X, [[0], [1]]), ShapeError, "(2, 1)"),
    ("sparsemax_loss", (X, []), ShapeError, "non-empty"),
    ("sparsemax_loss", (X, [1, 1]), ValueError, "twice"),
    ("sparsemax_loss", (X, X > 1), ValueError, "no class"),
    ("huber_distance", (X, X, -1.0), ValueError, "-1.0"),
    ("reshape", (X, (4, -1)), ShapeError, "(2, 3)"),
    ("reshape", (X, (-1, -1)), ShapeError, "(-1, -1)"),
    ("reshape", (X, 5), ShapeError, "6 entries"),
    ("flatten", (X, 1, 0), ShapeError, "start_axis 1"),
    ("flatten_last_dimensions", (X, 3), ShapeError, "rank 2"),
    ("t", (V,), ShapeError, "rank 1"),
    ("permute", (X, (0,)), ShapeError, "(0,)"),
    ("squeeze", (X, 0), ShapeError, "axis 0"),
    ("expand", (X, (-1, 2, 3)), ShapeError, "negative"),
    ("expand_as", (X, V), ShapeError, "(3,)"),
    ("concatenate", ([X, X.T],), ShapeError, "float32(3, 2)"),
    ("concatenate", (X,), TypeError, "list"),
    ("stack", ([],), ValueError, "empty"),
    ("unchunk", ([X, X[:1]],), ShapeError, "(1, 3)"),
    ("split", (X, 2, 1), ShapeError, "length 3"),
    ("pad", (X, [(1, 1)]), ShapeError, "2 pairs"),
    ("pad", (V, [(-1, 1)]), ValueError, "-1"),
    ("select", (X, 0, 2), IndexError, "index 2"),
    ("select", (X, 0, [0]), TypeError, "one int"),
    ("slice", (X, 1, -1), IndexError, "start -1"),
    ("slice", (X, 1, 2, 2), IndexError, "length 2"),
    ("slice", (X, 1, 2, -3), IndexError, "length -3"),
    ("pick_range", (X, 0, 4), IndexError, "stop 4"),
    ("strided_select", (X, [1], [3]), IndexError, "start 3"),
    ("strided_select", (X, [0]), ValueError, "stride"),
    ("as_strided", (X, (2, 2), (5, 1)), IndexError, "position 6"),
    ("as_strided", (X, (2,), (-1,)), IndexError, "position -1"),
    ("index_select", (X, 0, [[0]]), ShapeError, "vector"),
    ("lookup", (X, True), TypeError, "bool"),
    ("index_add", (X, [0], 0, 4), ShapeError, "index"),
    ("scatter_add", (X, INTS, 0, 4), ShapeError, "index"),
    ("sparse_input", (V, [0, 1, 0], (4,)), ValueError, "twice"),
    ("mask_select", (X, INTS), TypeError, "boolean"),
    ("repeat_interleave", (V, [2, -1, 1]), ValueError, "negative"),
    ("repeat_interleave", (V, [1, 1]), ShapeError, "repeats"),
    ("matmul", (X, X), ShapeError, "3 and 2"),
    ("mm", (X, V), ShapeError, "(3,)"),
    ("bmm", (X[None], np.ones((2, 3, 1))), ShapeError, "(2, 3, 1)"),
    ("einsum", ("ij,ij->i", X, X.T), ShapeError, "float32(3, 2)"),
    ("dot_product", (X, X[:, :1]), ShapeError, "(2, 1)"),
    ("affine_transform", ([V, V],), ValueError, "2 entries"),
    ("colwise_add", (X, V), ShapeError, "bias"),
    ("contract3d_1d", (X, V), ShapeError, "(2, 3)"),
    ("diag", (X[None],), ShapeError, "rank"),
    ("cross", (X, X, 0), ShapeError, "length 3"),
    ("inv", (X,), ShapeError, "square"),
    ("solve", (np.eye(2), V), ShapeError, "for b"),
    ("filter1d_narrow", (X, np.ones((3, 3))), ShapeError, "only 2"),
    ("kmh_ngram", (X, 0), ValueError, "at least 1"),
    ("kmax_pooling", (X, 3), ShapeError, "only 2"),
    ("fold_rows", (COLUMN,), ShapeError, "length 3"),
    ("random.normal", (0, (2,)), TypeError, "jax.random.key"),
    ("random.normal", (KEY, (2,), 0, -1), ValueError, "stddev"),
    ("random.uniform", (KEY, (2,), 1, 0), ValueError, "high - low"),
    ("random.bernoulli", (KEY, (2,), 1.5), ValueError, "1.5"),
    ("zip_backward", (X, lambda g: g.sum()), ShapeError, "shape ()"),
    ("zeros", ((2,), "float64"), ValueError, "x64"),
    ("ones", ((-1,),), ShapeError, "(-1,)"),
    ("full", ((2,), 1e300), ValueError, "1e+300"),
    ("scalar", (V,), ShapeError, "(3,)"),
    ("vector", (X,), ShapeError, "(2, 3)"),
    ("vector", ([1.7e9, 1.7e9 + 1],), ValueError, "1700000001"),
    ("vector", ([2**32], "int32"), ValueError, "4294967296"),
    ("matrix", (V, 2, 2), ShapeError, "need 4"),
]


@pytest.mark.parametrize(("name", "args", "error", "part"), MISTAKES, ids=[m[0] for m in MISTAKES])
def test_mistake(name, args, error, part):
    with pytest.raises(error, match=f"(?s)^{name}: .*{re.escape(part)}"):
        operator.attrgetter(name)(lj)(*args)


BY_FEATURE = """pairwise_rank_loss squared_distance l1_distance huber_distance euclidean_distance
cross_entropy weight_norm"""


@pytest.mark.parametrize(
    "f", [*(getattr(lj, name) for name in BY_FEATURE.split()), lambda a, b: lj.average([a, b])]
)
def test_a_column_is_not_stretched_over_the_features_of_a_vector(f):
    for a, b in ((COLUMN, V), (V, COLUMN), (COLUMN, V[:2])):
        with pytest.raises(ShapeError, match="all pairs"):
            f(a, b)


@pytest.mark.parametrize("f", [lj.mask_select, lj.repeat_interleave])
def test_a_length_that_depends_on_traced_data_asks_for_size(f):
    with pytest.raises(ValueError, match=f"{f.__name__}: .*size="):
        jax.jit(f)(V, INTS > 0 if f is lj.mask_select else INTS)


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda n: lj.repeat_interleave(V, n, size=3), np.int32([2, -1, 1])),
        (lambda ids: lj.sparse_input(V, ids, (4,)), np.int32([0, 1, 0])),
        (lambda mask: lj.log_softmax(V, restrict=mask), V > 1),
    ],
)
def test_checks_of_values_hold_under_jit(f, bad):
    with pytest.raises(ValueError):
        lj.jit(f)(bad)
    assert np.isnan(jax.jit(f)(bad).numpy()).all()
