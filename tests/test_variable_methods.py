"""Each member that Variable shares with `jax.Array` gives the array's result, or raises."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj

_NUMBERS = np.array([3, -1, 100, 0, 2, 100, -7, 1, 5, 4, 90, 6])
ARRAYS = [
    (_NUMBERS[:6].reshape(3, 2) / 4).astype(np.float32),
    _NUMBERS.reshape(2, 2, 3).astype(np.int8),
    np.array([[True], [False], [True]]),
    np.array([1.5, -2.5, 0.25], jnp.bfloat16),
    np.array(2 - 1j, np.complex64),
]
SHARED = sorted(name for name in {*dir(lj.Variable)} & {*dir(jnp.ones(1))} if name[0] != "_")
POSITIONAL = [(), (0,), (-1,), (None,), (0, 1), (1, 0), (1, None), ((1, 0),), ("float16",), ("F",)]
POSITIONAL += [(0, "float32"), (0, True), (0, None, True), (0, None, None, 1), (2, 1, 0)]
POSITIONAL += [([1, 0],), (np.array([1, 0]),)]
KEYWORDS = {
    "axis": [0, None],
    "axis1": [1],
    "axis2": [0],
    "correction": [1],
    "ddof": [1],
    "decimals": [1, -1],
    "descending": [True],
    "dtype": ["float16"],
    "initial": [1],
    "keepdims": [True],
    "max": [1, 0.5],
    "min": [1, 0.5],
    "mode": ["clip", "fill"],
    "offset": [1],
    "order": ["F"],
    "side": ["right"],
    "size": [2],
    "where": [False],
}
#: What they return is no tensor, or depends on the values, so they cannot be traced.
EAGER = {"compress", "item", "nonzero", "tobytes", "tolist", "choose"}
#: They concern the array's memory, and have a test of their own.
OF_MEMORY = {"addressable_data", "addressable_shards", "global_shards", "delete", "at", "to_device"}
OF_MEMORY |= {"block_until_ready", "copy_to_host_async", "devices", "is_deleted", "is_ready"}
METHODS = [n for n in SHARED if n not in OF_MEMORY and callable(getattr(jnp.ones((1, 1)), n))]


def calls_of(name):
    """Arguments to try: none, positional ones, and each keyword that the array's method has."""
    try:
        keywords = inspect.signature(getattr(jnp.ones(1), name)).parameters
    except ValueError:
        keywords = {}
    required = [(1,)] if name in ("repeat", "searchsorted", "take", "argpartition") else [()]
    named = [(*required, {key: value}) for key in keywords for value in KEYWORDS.get(key, ())]
    return [(args, {}) for args in POSITIONAL] + named


def attempt(x, name, args, kwargs):
    try:
        return getattr(x, name)(*args, **kwargs)
    except Exception:  # JAX refuses bad arguments with errors of many types.
        return None


def results(array, names):
    """For each call that an array accepts and a Variable does not refuse, both results."""
    pairs = {}
    for name in names:
        for call in calls_of(name):
            if (theirs := attempt(array, name, *call)) is None:
                continue
            if (ours := attempt(lj.Variable(array), name, *call)) is not None:
                pairs[f"{name}{call}"] = ours, theirs
    return pairs


def assert_same(ours, theirs, what):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if not isinstance(b, jax.Array):
            assert a == b, what
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype), what
        tolerance = 4 * float(jnp.finfo(b.dtype).eps) if jnp.issubdtype(b.dtype, jnp.inexact) else 0
        a, b = (np.asarray(x).astype(complex) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, err_msg=what)


def sweep(array, names):
    array = jnp.asarray(array)
    # One program for all of the calls compiles much faster than one for each.
    pairs = jax.jit(lambda x: results(x, {*names} - EAGER))(array)
    pairs |= results(array, {*names} & EAGER)
    for what, (ours, theirs) in pairs.items():
        assert_same(ours, theirs, what)
    return {what.partition("(")[0] for what in pairs}


def test_every_method_of_a_matrix_gives_the_arrays_result_or_raises():
    # These three take no matrix of floats, and the next test has them.
    assert {*METHODS} - sweep(ARRAYS[0], METHODS) <= {"choose", "searchsorted", "compress"}


def test_the_methods_for_vectors():
    names = {"choose", "searchsorted", "compress"}
    assert sweep(np.int32([0, 1]), names) == names


@pytest.mark.parametrize("array", ARRAYS[1:], ids=lambda x: f"{x.dtype}{x.shape}")
def test_the_methods_that_are_ops_agree_in_other_shapes_and_dtypes(array):
    """The other methods call the array's own, whatever its shape and dtype."""
    forwards = "The same as `jax.Array.{}`.".format
    names = [n for n in METHODS if getattr(lj.Variable, n).__doc__ != forwards(n)]
    assert len(sweep(array, names)) > 15


def test_integers_agree_in_x64_mode():
    with jax.enable_x64():
        for dtype, names in (("int64", "argmax argmin mean std var"), ("int32", "cumsum sum")):
            x = jnp.asarray(_NUMBERS, dtype)
            both = jax.jit(lambda *xs, n=names: [[getattr(y, m)() for m in n.split()] for y in xs])
            assert_same(*both(lj.Variable(x), x), names)


def test_the_properties_agree():
    x = jnp.asarray(ARRAYS[0] * 1j + 1)
    for name in {*SHARED} - OF_MEMORY - {*METHODS}:
        assert_same(getattr(lj.Variable(x), name), getattr(x, name), name)


def test_the_members_about_memory_agree():
    x = jnp.arange(3.0)
    v = lj.Variable(x)
    for name in ("block_until_ready", "copy_to_host_async", "devices", "is_deleted", "is_ready"):
        assert_same(getattr(v, name)(), getattr(x, name)(), name)
    for name in ("addressable_shards", "global_shards"):
        assert_same(*([shard.data for shard in getattr(y, name)] for y in (v, x)), name)
    assert_same(v.addressable_data(0), x.addressable_data(0), "addressable_data")
    assert_same(v.to_device(x.device), x, "to_device")
    assert_same(v.at[1].add(2), x.at[1].add(2), "at")
    v.delete()
    assert v.is_deleted()


def test_clip_promotes_to_the_dtype_of_its_bounds():
    x, bound = jnp.asarray(ARRAYS[3]), jnp.float32(0.123)
    assert_same(lj.Variable(x).clip(max=bound), x.clip(max=bound), "clip")


def test_a_call_with_two_meanings_names_the_repair():
    x = lj.Variable(ARRAYS[0])
    with pytest.raises(TypeError, match=r"x.cumsum\(-1\).*x.cumsum\(None\)"):
        x.cumsum()
    for axes in ((0, 1), (-2, -1)):
        with pytest.raises(ValueError, match="swapaxes"):
            x.transpose(*axes)
    with pytest.raises(TypeError, match='dtype="int32"'):
        lj.Variable(ARRAYS[1]).cumsum(0)
    assert x[:, 0].cumsum().tolist() == np.cumsum(ARRAYS[0][:, 0]).tolist()
    assert x.transpose(1, 0).shape == (2, 3) and x[None].transpose(-2, -1).shape == (1, 2, 3)
