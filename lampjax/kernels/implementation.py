"""An implementation: one way to compute a kernel, with the conditions under which it applies."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from lampjax.core.types import PyTree
from lampjax.kernels.backward import with_backward


def _always(*_: object) -> bool:
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class Implementation:
    """One implementation of a kernel. Its functions take the static options, then the arrays."""

    name: str
    #: "cpu" or "cuda", as in `lax.platform_dependent`. None means every platform.
    platform: str | None
    #: (options, *arrays) -> result, or (result, saved) if there is a `backward`.
    forward: Callable[..., Any]
    #: (options, arrays, saved, the result's cotangent) -> a gradient for each of the arrays that
    #: holds floats. If `backward` is None, JAX differentiates `forward`.
    backward: Callable[..., Any] | None = None
    #: (options, *arrays) -> whether to use it for this call, judged by shapes and dtypes alone.
    supports: Callable[..., bool] = _always
    #: Whether the hardware and the libraries that it needs are present.
    available: Callable[[], bool] = _always

    def __call__(self, options: Hashable, *arrays: PyTree) -> PyTree:
        if self.backward is None:
            return self.forward(options, *arrays)
        return with_backward(self.forward, self.backward, options, arrays)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OpaqueImplementation(Implementation):
    """An implementation that JAX cannot transform, such as a call to cuDNN or to our C++.

    It must have a `backward`. If it supports a call on a mesh, the first two axes of its result
    must be the batch and the heads. The same holds for each input, except for axes of length 1.
    """

    #: (options, *arrays) -> (options, shapes of arrays): a small call that takes the same code path
    #: through a third-party library. Each such call is compared with the reference once.
    trial: Callable[..., tuple[Hashable, tuple[Any, ...]]] | None = None
    #: Whether `vmap` calls this implementation once for each example. If not, `vmap` uses the plain
    #: JAX fallback (see `opaque.py`).
    maps_in_a_loop: bool = False
