import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj

A, B = np.float32([[1, 2], [3, 4]]), np.float32([[2, 2], [1, 3]])
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARITHMETIC = "add sub mul truediv floordiv mod pow matmul eq ne lt le gt ge"


@pytest.mark.parametrize("name", [*ARITHMETIC.split(), "and_", "or_", "xor"])
def test_an_operator_gives_a_variable_from_either_side(name):
    f = getattr(operator, name)
    a, b = (A, B) if name in ARITHMETIC.split() else (A > 2, B > 1)
    for kind in (np.asarray, jnp.asarray, np.ndarray.tolist, lj.Constant):
        for got in (f(lj.Variable(a), kind(b)), f(kind(a), lj.Variable(b))):
            assert type(got) is lj.Variable
            np.testing.assert_allclose(got.numpy(), f(a, b), rtol=1e-6, strict=True)


def test_unary_operators_and_numbers():
    x = lj.Constant([-1.0, 2.0])
    results = [-x, +x, abs(x), ~(x > 0), 2**x, np.float64(1) - x, round(x / 3)]
    assert [y.tolist() for y in results] == [
        [1, -2], [-1, 2], [1, 2], [True, False], [0.5, 4], [2, -1], [0, 1]
    ]  # fmt: skip
    assert {type(y) for y in results} == {lj.Constant}


def test_it_differs_from_what_is_no_tensor():
    assert lj.Variable(1.0) not in (None, "one")
    assert lj.Variable(1.0) == pytest.approx(1.0)


def test_methods_are_the_free_functions():
    shared = set(vars(lj.Variable)) & set(lj.ops.__all__)
    assert {"softmax", "reshape", "max", "clip"} <= shared
    assert all(
        getattr(lj.Variable, name) is getattr(lj, name) for name in shared - {*dir(jax.Array)}
    )
    x = lj.Variable(CUBE)
    assert x.reshape(6, 4).shape == x.reshape((6, 4)).shape == x.view(shape=[-1, 4]).shape
    assert (x.T.shape, x.mT.shape, x.permute(1, 0, 2).shape) == ((4, 3, 2), (2, 4, 3), (3, 2, 4))
    assert x.astype("float16").dtype == np.float16


@pytest.mark.parametrize(
    "index",
    [
        -1,
        (..., 1),
        (None, slice(1, None), slice(None, None, -1)),
        [1, 1, -2],
        (slice(None), [0, 2], [1, -1]),
        ([1], ..., [[0], [3]]),
        (0, slice(None), [3]),
        CUBE > 20,
        (slice(None), np.array([True, False, True]), [0, 1]),
        [],
    ],
    ids=str,
)
def test_indexing_is_numpys(index):
    x = lj.Variable(CUBE)
    for got in (x[index], jax.jit(lambda x: x[index])(x)):
        np.testing.assert_array_equal(got.numpy(), CUBE[index], strict=True)


def test_a_bad_index_is_never_clamped():
    x = lj.Variable(A)
    for index in (2, -3, (0, 2), [0, 2], (0, 0, 0), lj.Variable(2)):
        with pytest.raises(IndexError, match="getitem: "):
            x[index]
    ids = np.int32([0, 2])
    with pytest.raises(IndexError, match="index 2"):
        lj.jit(operator.getitem)(x, ids)
    np.testing.assert_array_equal(jax.jit(operator.getitem)(x, ids), [[1, 2], [np.nan] * 2])
    assert np.isnan(jax.jit(jax.grad(lambda x, i: x[i].sum().value))(x, ids).numpy()).any()
    with pytest.raises(IndexError, match="mask_select"):
        jax.jit(lambda x: x[x > 0])(x)
    with pytest.raises(TypeError, match="float32"):
        x[[0.5]]


def test_it_is_immutable_and_owns_its_data():
    data = A.copy()
    x = lj.Variable(data)
    data[:] = 0
    assert x.tolist() == A.tolist()
    with pytest.raises(TypeError, match="immutable"):
        x[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        x.value = data


def test_a_constant_stops_the_gradient_when_built_and_when_read():
    assert jax.grad(lambda x: (lj.Variable(x).detached().with_grad() * x).value)(3.0) == 3
    assert jax.grad(lambda c: (c * c).value)(lj.Constant(3.0)).item() == 0


@pytest.mark.parametrize("cls", [lj.Variable, lj.Constant])
def test_copies_keep_the_class_and_the_dtype(cls):
    x = cls(A, "bfloat16")
    for y in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), jax.tree.map(lambda a: a, x)):
        assert (type(y), y.dtype, y.tolist()) == (cls, x.dtype, A.tolist())
    assert jax.tree.leaves(jax.tree.map(lambda _: "anything", x)) == ["anything"]


def test_python_and_numpy_read_it():
    x, one = lj.Variable(A), lj.Variable([2.5])
    assert (float(one), int(one), bool(one), f"{one:.2f}", len(x)) == (2.5, 2, True, "2.50", 2)
    assert [row.tolist() for row in x] == A.tolist()
    assert np.mean(x) == 2.5 and np.all(x == A) and np.allclose(x, A)
    assert np.concatenate([x, A]).shape == (4, 2)
    assert jax.eval_shape(lambda x: jnp.zeros(np.shape(x)), x).shape == (2, 2)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)


def test_accessors():
    x = lj.Variable([1.9, -1.9])
    assert x.sizes == x.get_input_shape() == x.get_output_shape() == (2,)
    assert x.options() == {"dtype": np.float32, "device": jax.devices()[0]}
    assert jax.jit(lambda x: x.options()["device"])(x) is None
    assert (x.to_mat().dtype, x[0].to_mat().shape) == (np.float64, (1, 1))
    np.testing.assert_array_equal(x.to_long_mat(), np.int64([[1, -1]]), strict=True)
    assert x.check_shape(..., None) is x
    with pytest.raises(lj.ShapeError, match="to_mat"):
        lj.Variable(CUBE).to_mat()
    with pytest.raises(ValueError, match="NaN"):
        lj.Variable(np.nan).to_long_mat()


def test_repr():
    assert repr(lj.Constant([1, 2])) == "Constant([1, 2], dtype=int32)"
    assert repr(lj.Variable(np.arange(1000))) == (
        "Variable([  0,   1,   2, ..., 997, 998, 999], shape=(1000,), dtype=int32)"
    )
    for shape in ((300, 300), (2,) * 16, (9,) * 4):
        assert len(repr(lj.zeros(shape))) < 600
    assert "(2, 2)" in lj.Variable(A)._repr_html_()
    gone = lj.Variable(A)
    gone.value.delete()
    assert "deleted" in repr(gone)
