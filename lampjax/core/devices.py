"""Finds which NVIDIA GPU a program is compiled for, which this machine need not have."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import AbstractMesh

from lampjax.core import context
from lampjax.core.context import Gpu
from lampjax.core.types import PyTree


def gpu_among(devices: Iterable[Any]) -> Gpu | None:
    """The oldest GPU among the devices, or None unless they are all NVIDIA GPUs."""
    devices = list(devices)
    if not devices or not all(_is_nvidia(device) for device in devices):
        return None
    generation = min(int(device.compute_capability.partition(".")[0]) for device in devices)
    return Gpu(generation, is_present=devices[0] in _nvidia_devices())


def _is_nvidia(device: Any) -> bool:
    return device.platform in ("gpu", "cuda") and "NVIDIA" in device.device_vendor


@functools.cache
def _nvidia_devices() -> list[Any]:
    try:
        return jax.devices("cuda")
    except RuntimeError:
        return []


@functools.cache
def local_gpu() -> Gpu | None:
    """The oldest NVIDIA GPU of this machine, or None if it has none."""
    return gpu_among(_nvidia_devices())


def target_gpu() -> Gpu | None:
    """The GPU that the function now being traced may run on."""
    return context.current().gpu or local_gpu()


def devices_of(tree: PyTree) -> set[Any]:
    """The devices in the shardings of a tree's arrays or `jax.ShapeDtypeStruct`s."""
    leaves = (x for x in jax.tree.leaves(tree) if not isinstance(x, jax.core.Tracer))
    shardings = {getattr(x, "sharding", None) for x in leaves}
    return {
        device
        for sharding in shardings
        if sharding is not None and not isinstance(getattr(sharding, "mesh", None), AbstractMesh)
        for device in sharding.device_set
    }
