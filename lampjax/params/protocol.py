"""The Params protocol: the methods that a Registry and a Scope both have."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import jax
from jax.typing import DTypeLike

from lampjax.core.storage import TensorLike
from lampjax.core.types import KeyArray
from lampjax.params.parameter import DerivedWeight, Parameter
from lampjax.variable import Variable

if TYPE_CHECKING:
    from lampjax.params.registry import Registry


@runtime_checkable
class Params(Protocol):
    """The type of a layer's or a loss's first argument: a Registry or a Scope.

    Use it as an annotation. The argument is a [`Registry`][lj.Registry] in inference, and a
    [`Scope`][lj.Scope] inside [`lj.apply`][lj.apply] and the Trainer. With either,
    `params[self.weight]` or `params["name"]` reads an entry. The result is a Variable, or a
    Constant if the entry is frozen or a Buffer.
    """

    def __getitem__(self, key: str | Parameter | DerivedWeight, /) -> Variable: ...

    def rows(self, table: str | Parameter | DerivedWeight, ids: TensorLike) -> Variable:
        """The same as [`Registry.rows`][lj.Registry.rows], which reads some rows of a table."""

    def is_frozen(self, key: str | Parameter) -> bool:
        """The same as [`Registry.is_frozen`][lj.Registry.is_frozen]."""

    @property
    def training(self) -> bool:
        """Whether layers should behave as in training. It is False on a Registry."""

    @property
    def step(self) -> int | jax.Array:
        """The number of training steps taken so far. It is 0 on a Registry."""

    def real_rows(self, x: TensorLike) -> Any:
        """The same as [`Scope.real_rows`][lj.Scope.real_rows]. A Registry gives None."""

    def next_key(self) -> KeyArray:
        """The same as [`Scope.next_key`][lj.Scope.next_key]. A Registry raises `ValueError`."""

    def update(self, buffer: str | Parameter, value: TensorLike) -> None:
        """The same as [`Scope.update`][lj.Scope.update]. A Registry raises `ValueError`."""

    @property
    def trainable(self) -> "Registry":
        """A Registry of the entries that an optimizer updates."""

    def select(self, glob: str, /, *globs: str) -> "Registry":
        """The same as [`Registry.select`][lj.Registry.select]. A Scope gives a Registry too."""

    def arrays(self) -> dict[str, Any]:
        """The same as [`Registry.arrays`][lj.Registry.arrays]."""

    def under(self, prefix: str) -> Self:
        """The same as [`Registry.under`][lj.Registry.under]. A Scope gives a Scope."""

    def astype(self, dtype: DTypeLike) -> Self:
        """The same as [`Registry.astype`][lj.Registry.astype], but a Scope leaves out Buffers."""

    def freeze(self, *globs: str) -> Self:
        """The same as [`Registry.freeze`][lj.Registry.freeze]. A Scope gives a Scope."""

    def unfreeze(self, *globs: str) -> Self:
        """The same as [`Registry.unfreeze`][lj.Registry.unfreeze]. A Scope gives a Scope."""

    def merge(self, other: Mapping[str, TensorLike], at: str = "") -> Self:
        """The same as [`Registry.merge`][lj.Registry.merge]. A Scope gives a Scope."""

    def set(self, values: Mapping[str, TensorLike]) -> Self:
        """The same as [`Registry.set`][lj.Registry.set]. A Scope gives a Scope."""

    def apply_updates(self, updates: Mapping[str, TensorLike]) -> Self:
        """The same as [`Registry.apply_updates`][lj.Registry.apply_updates], or a Scope's."""
