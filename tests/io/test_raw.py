import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj

DTYPES = "uint8 uint16 int8 int16 int32 int64 bfloat16 float16 float32 float64 bool".split()  # noqa: SIM905


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.bin"


@pytest.mark.parametrize("dtype", DTYPES)
def test_round_trip(path, dtype):
    x = np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype))
    lj.io.save_raw(path, x)
    assert path.read_bytes() == x.tobytes()
    for y in lj.io.load_raw(path, dtype, (2, -1)), lj.io.from_bytes(x.tobytes(), dtype, (2, 3)):
        assert isinstance(y, lj.Variable) and y.dtype == jax.dtypes.canonicalize_dtype(x.dtype)
        np.testing.assert_array_equal(y.numpy(), x)
    view = lj.io.load_mapped(path, dtype, (2, 3))
    assert view.dtype == x.dtype and view.tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.array([[1, 2], [3, 4]], ">i2").T, struct.pack("<4h", 1, 3, 2, 4)),
        (np.array([2**40]), struct.pack("<q", 2**40)),
        ([1.5, 2.0], struct.pack("<2f", 1.5, 2)),
        (3, struct.pack("<i", 3)),
        (lj.Constant([True, False]), b"\1\0"),
        (np.zeros((0, 3)), b""),
    ],
)
def test_bytes_are_row_major_and_little_endian(path, x, expected):
    lj.io.save_raw(path, x)
    assert path.read_bytes() == expected


def test_empty_and_scalar(path):
    path.write_bytes(b"")
    assert lj.io.load_raw(path, "float32", (-1, 3)).shape == (0, 3)
    assert lj.io.load_mapped(path, "float32", (2, 0)).shape == (2, 0)
    assert lj.io.from_bytes(struct.pack("<f", 2), "float32", ()).item() == 2


def test_any_byte_but_zero_is_true(path):
    path.write_bytes(bytes([0, 2, 255]))
    assert lj.io.load_raw(path, "bool", 3).astype("int32").numpy().tolist() == [0, 1, 1]
    view = lj.io.load_mapped(path, "bool", 3)
    assert lj.Variable(view).astype("int32").numpy().tolist() == [0, 1, 1]


def test_a_loaded_tensor_owns_its_memory():
    data = bytearray(4096)
    x = lj.io.from_bytes(data, "uint8", -1)
    data[0] = 1
    assert not x.numpy().any()


@pytest.mark.parametrize("load", [lj.io.load_raw, lj.io.load_mapped])
def test_a_size_that_does_not_fit_gives_both_counts(path, load):
    path.write_bytes(bytes(20))
    for shape, needed in [((2, 3), 24), ((4,), 16), ((-1, 2), 8), ((2**40, 2**40), 2**82)]:
        with pytest.raises(lj.ShapeError, match=f"x.bin holds 20 bytes.* {needed} bytes"):
            load(path, "float32", shape)
    for shape in (-1, -1), (-1, 0), (-5, -1):
        with pytest.raises(lj.ShapeError, match="One length may be -1"):
            load(path, "float32", shape)
    for dtype in "S4", "flaot32", object, None, float:
        with pytest.raises(TypeError, match="x.bin"):
            load(path, dtype, -1)
    with pytest.raises(FileNotFoundError):
        load(path.with_name("missing"), "uint8", -1)
    with pytest.raises(IsADirectoryError):
        load(path.parent, "uint8", -1)


@pytest.mark.parametrize("x", [np.array([0, 2**32 + 1]), np.array([1.7e9 + 1]), np.array([1e300])])
def test_64_bit_numbers_are_not_changed(x):
    with pytest.raises(ValueError, match="from_bytes.*x64"):
        lj.io.from_bytes(x.tobytes(), x.dtype, -1)
    with jax.enable_x64():
        assert lj.io.from_bytes(x.tobytes(), x.dtype, -1).numpy().tobytes() == x.tobytes()


def test_mapped_views_against_their_formula(path):
    lj.io.save_raw(path, np.arange(40, dtype="int16"))
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        shape, strides, offset = rng.integers(1, 5, 2), rng.integers(-3, 9, 2), rng.integers(40)
        wanted = offset + np.tensordot(strides, np.indices(shape), 1)
        options = {"offset": offset, "strides": tuple(strides)}
        if wanted.min() >= 0 and wanted.max() < 40:
            view = lj.io.load_mapped(path, "int16", tuple(shape), **options)
            np.testing.assert_array_equal(view, wanted)
        else:
            refused += 1
            with pytest.raises(ValueError, match="holds 40 elements"):
                lj.io.load_mapped(path, "int16", tuple(shape), **options)
    assert 20 < refused < 180
    assert lj.io.load_mapped(path, "int16", 2, offset=3).tolist() == [3, 4]
    assert lj.io.load_mapped(path, "int16", (-1, 2), offset=38).tolist() == [[38, 39]]
    for offset in -1, 41:
        with pytest.raises(ValueError, match=f"offset {offset} is outside"):
            lj.io.load_mapped(path, "int16", -1, offset=offset)
    with pytest.raises(lj.ShapeError, match="one stride for each axis"):
        lj.io.load_mapped(path, "int16", (2, 2), strides=(1,))


def test_a_mapped_view_is_read_only_and_outlives_a_save(path):
    lj.io.save_raw(path, np.arange(4, dtype="float32"))
    view = lj.io.load_mapped(path, "float32", (2, 2))
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1
    lj.io.save_raw(path, view.T)
    assert lj.relu(view).numpy().tolist() == [[0, 1], [2, 3]]
    assert lj.io.load_raw(path, "float32", -1).numpy().tolist() == [0, 2, 1, 3]


def test_a_traced_value_cannot_be_saved(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda x: lj.io.save_raw(path, x), np.ones(2, "float32"))
