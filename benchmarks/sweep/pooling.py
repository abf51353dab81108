"""Maximum and average pooling."""

from functools import partial

from torch.nn import functional

import lampjax as lj
from benchmarks.sweep.case import Case, batch_for, choose, normal


def _images(rng, sides=(14, 28, 32, 56, 112)):
    side, channels = choose(rng, *sides), choose(rng, 16, 24, 32, 64, 96, 128, 256, 512)
    return normal(rng, batch_for(rng, side**2 * channels, 2e5, 4e6), side, side, channels)


def _pool(name, x, window, stride, padding):
    options = {"stride": stride, "padding": padding}
    return Case(
        f"{name} {window} × {window}, stride {stride}, on {x.shape}",
        partial(getattr(lj, name), window=window, **options),
        partial(getattr(functional, name), kernel_size=window, **options),
        (x,),
        channels_second=True,
    )


def max_pool(rng):
    """As in VGG, ResNet, AlexNet and Inception."""
    return _pool(
        "max_pool2d", _images(rng), *choose(rng, (2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1))
    )


def large_max_pool(rng):
    """As in YOLO's spatial pyramid."""
    window = choose(rng, 5, 7, 9, 13)
    return _pool("max_pool2d", _images(rng, (13, 19, 20, 40)), window, 1, window // 2)


def average_pool(rng):
    windows = choose(rng, (2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 3, 0), (7, 7, 0), (7, 1, 3))
    return _pool("avg_pool2d", _images(rng), *windows)


def global_pool(rng):
    x = _images(rng, (7, 8, 14, 28, 56))
    sides = partial(lj.mean, axis=(1, 2)), lambda x: functional.adaptive_avg_pool2d(x, 1).flatten(1)
    return Case(f"mean over the cells of {x.shape}", *sides, (x,), channels_second=True)


CASES = [max_pool, large_max_pool, average_pool, global_pool]
