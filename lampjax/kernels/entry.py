"""An entry: one way to compute a kernel, and where and when it applies."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from lampjax.kernels.backward import with_backward


def _always(*_: object) -> bool:
    return True


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """Its functions take the kernel's static options, and then its arrays."""

    name: str
    #: As `lax.platform_dependent` calls it. None stands for all.
    platform: str | None
    #: (options, *arrays) -> result, or (result, saved) if there is a `backward`.
    forward: Callable[..., Any]
    #: (options, arrays, saved, the result's cotangent) -> a gradient for each of the arrays that
    #: holds floats. Without it, JAX differentiates `forward`.
    backward: Callable[..., Any] | None = None
    #: (options, *arrays) -> whether it takes that call. It sees shapes and dtypes alone.
    supports: Callable[..., bool] = _always
    #: Whether this machine has what it needs.
    available: Callable[[], bool] = _always

    def __call__(self, options: Hashable, *arrays: Any) -> Any:
        if self.backward is None:
            return self.forward(options, *arrays)
        return with_backward(self.forward, self.backward, options, arrays)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OpaqueEntry(Entry):
    """An entry that JAX cannot see into, such as a call to a library. It needs a `backward`.

    If it supports a call on a mesh, the first two axes of its result are the batch and the heads.
    So are those of each array, except where their length is 1.
    """

    #: (options, *arrays) -> (options, shapes of arrays): a small call that takes the same path
    #: through another maker's library. Each such call is compared with the reference once.
    trial: Callable[..., tuple[Hashable, tuple[Any, ...]]] | None = None
    #: Whether `vmap` calls it once for each example. Otherwise the next plain form stands in.
    maps_in_a_loop: bool = False
