"""What a layer may ask of its first argument."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import jax

from lampjax.core.storage import TensorLike
from lampjax.params.parameter import Parameter
from lampjax.variable import Variable

if TYPE_CHECKING:
    from lampjax.params.registry import Registry


@runtime_checkable
class Params(Protocol):
    """A Registry, for inference, or the Scope that `lj.apply` makes of one."""

    def __getitem__(self, key: str | Parameter, /) -> Variable: ...

    def rows(self, table: str | Parameter, ids: TensorLike) -> Variable: ...

    def is_frozen(self, key: str | Parameter) -> bool: ...

    @property
    def training(self) -> bool: ...

    @property
    def step(self) -> Any: ...

    def real_rows(self, x: TensorLike) -> Any: ...

    def next_key(self) -> jax.Array: ...

    def update(self, buffer: str | Parameter, value: TensorLike) -> None: ...

    @property
    def trainable(self) -> "Registry": ...

    def select(self, glob: str, /, *globs: str) -> "Registry": ...

    def set(self, values: Mapping[str, TensorLike]) -> Self: ...

    def apply_updates(self, updates: Mapping[str, TensorLike]) -> Self: ...
