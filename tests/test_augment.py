import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lampjax as lj

KEY = jax.random.key(0)
IMAGE = np.arange(1, 13, dtype=np.uint8).reshape(2, 3, 2)
#: Each image is filled with its number.
NUMBERED = np.broadcast_to(np.arange(200.0)[:, None, None, None], (200, 8, 6, 1))


def test_every_crop_is_equally_likely():
    crops = lj.augment.random_crop(np.stack([IMAGE] * 1200), (2, 3), padding=(1, 1), key=KEY)
    padded = np.pad(IMAGE, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[y : y + 2, x : x + 3] for y in range(3) for x in range(3)]
    counts = [(crops.numpy() == window).all((1, 2, 3)).sum() for window in windows]
    assert crops.dtype == np.uint8 and sum(counts) == 1200 and min(counts) > 100


@pytest.mark.parametrize("vertical", [False, True])
def test_some_are_flipped(vertical):
    flipped = lj.augment.random_flip(np.stack([IMAGE] * 1000), rate=0.3, vertical=vertical, key=KEY)
    mirror = np.flip(IMAGE, 0 if vertical else 1)
    same, other = ((flipped.numpy() == x).all((1, 2, 3)).sum() for x in (IMAGE, mirror))
    assert same + other == 1000 and 250 < other < 350


@pytest.mark.parametrize("mix", [lj.augment.mixup, lj.augment.cutmix])
def test_a_label_has_the_shares_of_its_image(mix):
    images, labels = lj.jit(
        lambda key: mix(NUMBERED, np.arange(200), classes=200, alpha=1, key=key)
    )(KEY)
    assert_allclose(labels.sum(1), 1, rtol=1e-6)
    assert_allclose(labels @ np.arange(200.0), images.mean((1, 2, 3)), atol=1e-3)
    assert 0.1 < labels.numpy().diagonal().std() < 0.35


def test_cutmix_pastes_a_box():
    pasted = (lj.augment.cutmix(NUMBERED, np.eye(200), key=KEY)[0] != NUMBERED).numpy()[..., 0]
    assert pasted.any() and (pasted == pasted.any(1)[:, None] & pasted.any(2)[..., None]).all()


def test_bad_input():
    with pytest.raises(lj.ShapeError, match="does not fit"):
        lj.augment.random_crop(IMAGE, 3, key=KEY)
    with pytest.raises(TypeError, match="classes="):
        lj.augment.mixup(NUMBERED, np.arange(200), key=KEY)
    with pytest.raises(lj.ShapeError, match="a row for each"):
        lj.augment.cutmix(NUMBERED, np.eye(3), key=KEY)
    with pytest.raises(ValueError, match="alpha"):
        lj.augment.mixup(NUMBERED, np.eye(200), alpha=0, key=KEY)
