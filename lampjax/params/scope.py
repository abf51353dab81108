"""The Scope: a Registry for the length of one pass, with random keys and writable Buffers."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from lampjax import ops
from lampjax.core.convert import is_float
from lampjax.core.storage import TensorLike, detach
from lampjax.params.parameter import Parameter
from lampjax.params.registry import Registry
from lampjax.variable import Variable

_THREADED_FORMS = (
    "inside a plain JAX transform, which would reuse one key for every step or example, and lose "
    "what is written. Use lj.scan, lj.vmap, lj.cond, lj.remat, lj.jit, lj.grad or lj.vjp. If you "
    "did, your function closes over the outer params. Pass them as an argument, and use the ones "
    "that it gets: lj.grad(lambda params, x: ..., argnums=1)(params, x)."
)


class RowSource(Protocol):
    """Stands in for a sparse table during a training step. It is a pytree."""

    def rows(self, table: Variable, ids: TensorLike) -> Variable: ...


class Mode(NamedTuple):
    training: bool
    #: The dtype that weights are read in, under mixed precision.
    compute_dtype: str | None = None
    #: Set once a plain JAX transform lies between this pass and the `lj.apply` that began it.
    sealed: bool = False
    #: Whether the rows are one step of `lj.fold`, which holds whichever nodes were ready.
    in_fold_step: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PassState:
    """A Scope as a pytree: what crosses into a transform, where it is opened again."""

    registry: Registry
    key: jax.Array | None
    step: Any
    sparse: dict[str, RowSource]
    mode: Mode = dataclasses.field(metadata={"static": True})
    #: By their number, which rows of the batch's padded arrays are real. None if that is unclear.
    real_rows: dict[int, Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def open(self) -> Iterator["Scope"]:
        progress = _Pass(get_opaque_trace_state())
        try:
            yield Scope(self, progress)
        finally:
            progress.ended = True


@dataclasses.dataclass
class _Pass:
    """What changes during a pass. Scopes derived from one another share it."""

    trace: Any
    draws: int = 0
    written: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    ended: bool = False


class Scope(Mapping[str, Variable]):
    """What `lj.apply` passes to its function in place of the Registry."""

    def __init__(self, state: PassState, progress: _Pass) -> None:
        self._state, self._pass = state, progress

    # Reading

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.registry)

    def __len__(self) -> int:
        return len(self._state.registry)

    def __contains__(self, name: object) -> bool:
        return name in self._state.registry

    def __getitem__(self, key: str | Parameter) -> Variable:
        entry = self._state.registry.entry(key)
        if entry.name in self._state.sparse:
            raise _not_sparse(entry.name, "read whole")
        if entry.kind == "buffer":
            return self._current()[key]
        x = self._state.registry[key]
        # A frozen vector, such as one of frequencies, is a setting, which rounding would change.
        is_setting = entry.frozen and x.ndim <= 1
        return x if is_setting else self._in_compute_dtype(x)

    def rows(self, table: str | Parameter, ids: TensorLike) -> Variable:
        """The rows `ids` of a table. In the Trainer, a LookupParameter is updated in these only."""
        entry = self._state.registry.entry(table)
        if entry.kind == "buffer":
            return ops.lookup(self[table], ids)
        source = self._state.sparse.get(entry.name) if entry.trainable else None
        read = ops.lookup if source is None else source.rows
        # Rows are converted after the lookup, so that repeated ids add up in float32.
        return self._in_compute_dtype(read(self._state.registry[table], ids))

    def _in_compute_dtype(self, x: Variable) -> Variable:
        dtype = self._state.mode.compute_dtype
        return x.astype(dtype) if dtype and is_float(x.dtype) else x

    def _current(self) -> Registry:
        return self._state.registry.with_arrays(self._pass.written)

    def _whole(self, use: str, *globs: str) -> Registry:
        registry = self._current().select(*globs) if globs else self._current()
        for name in self._state.sparse:
            if name in registry and registry.entry(name).trainable:
                raise _not_sparse(name, use)
        return registry

    def is_frozen(self, key: str | Parameter) -> bool:
        return self._state.registry.is_frozen(key)

    @property
    def training(self) -> bool:
        return self._state.mode.training

    @property
    def step(self) -> Any:
        """The number of training steps taken so far, for schedules inside a loss."""
        if self._state.step is None:
            raise ValueError(f"params.step was read {_THREADED_FORMS}")
        return self._state.step

    def real_rows(self, x: TensorLike) -> Any:
        """If x has a row for each padded node or edge, which are real. Otherwise None."""
        rows = jnp.shape(x)[0]  # type: ignore[arg-type]
        known = [mask for count, mask in self._state.real_rows.items() if count == rows]
        if known and known[0] is None:
            raise ValueError(
                f"the batch has two kinds of padded rows that both number {rows}, so it is unclear "
                "which are real. Pass the mask, or batch the fields with one Graphs or Trees."
            )
        return known[0] if known else None

    @property
    def trainable(self) -> Registry:
        return self._whole("part of params.trainable").trainable

    def select(self, glob: str, *globs: str) -> Registry:
        """The matching entries as a Registry, for a penalty on some of the weights, say."""
        return self._whole("part of params.select(...)", glob, *globs)

    # Keys and Buffers

    def _sealed(self) -> bool:
        return self._state.mode.sealed or self._pass.trace != get_opaque_trace_state()

    def _check_open(self, action: str) -> None:
        if self._pass.ended:
            raise ValueError(f"{action} after the call that this Scope belongs to had returned.")
        if self._sealed():
            raise ValueError(f"{action} {_THREADED_FORMS}")

    def next_key(self) -> jax.Array:
        """A random key that no other call in this pass gets."""
        self._check_open("a random key was drawn")
        if self._state.key is None:
            raise ValueError(
                "this pass needs a random key and was given none. Pass key= to lj.apply, "
                "trainer.evaluate or lj.predict; inside another pass, key=params.next_key()."
            )
        self._pass.draws += 1
        return jax.random.fold_in(self._state.key, self._pass.draws)

    def update(self, buffer: str | Parameter, value: TensorLike) -> None:
        """Writes a Buffer, unless it is frozen. Later reads and `lj.apply`'s result see it."""
        entry = self._state.registry.entry(buffer)
        if entry.kind != "buffer":
            raise TypeError(f"{entry.name} is a weight; only an lj.Buffer is written in a pass.")
        if not entry.frozen:
            self.commit({entry.name: detach(self._state.registry.fitted(entry.name, value))})

    # Other weights in the same pass

    def _derived(self, registry: Registry) -> "Scope":
        return Scope(dataclasses.replace(self._state, registry=registry), self._pass)

    def set(self, values: Mapping[str, TensorLike]) -> "Scope":
        """This pass with other weights. Keys and Buffers stay shared with it."""
        self._check_settable(values)
        return self._derived(self._state.registry.set(values))

    def apply_updates(self, updates: Mapping[str, TensorLike]) -> "Scope":
        """This pass with `updates` added to the weights, as in MAML's inner step."""
        self._check_settable(updates)
        return self._derived(self._state.registry.apply_updates(updates))

    def freeze(self, *globs: str) -> "Scope":
        """This pass with no gradient to the matching weights, and no writes to such Buffers."""
        return self._derived(self._state.registry.freeze(*globs))

    def _check_settable(self, values: Mapping[str, Any]) -> None:
        for name in values:
            if name in self._state.sparse:
                raise _not_sparse(name, "replaced whole")
            if self._state.registry.entry(name).kind == "buffer":
                raise TypeError(f"{name} is a Buffer; in a pass, write it with params.update.")

    # For transforms

    def pass_state(self) -> PassState:
        """This pass for a transform to carry on, with keys of its own."""
        sealed = self._pass.ended or self._sealed()
        key = None if sealed or self._state.key is None else self.next_key()
        mode = self._state.mode._replace(sealed=sealed)
        return dataclasses.replace(self._state, registry=self._current(), key=key, mode=mode)

    @property
    def written(self) -> dict[str, jax.Array]:
        """The Buffers written so far."""
        return self._pass.written

    def commit(self, written: Mapping[str, jax.Array]) -> None:
        """Takes over what a transform wrote."""
        if written:
            self._check_open(f"the Buffer {next(iter(written))} was written")
            self._pass.written.update(written)

    def __repr__(self) -> str:
        return f"Scope({len(self)} entries, training={self.training})"


def in_compute_dtype(params: object, x: Variable) -> Variable:
    """`x` in the dtype that `params` gives its weights under mixed precision."""
    return params._in_compute_dtype(x) if isinstance(params, Scope) else x


def in_fold_step(params: object) -> bool:
    return isinstance(params, Scope) and params._state.mode.in_fold_step


def _not_sparse(name: str, use: str) -> ValueError:
    return ValueError(
        f"the sparse table {name} is {use}, so its update would not be sparse. Read it only "
        "through params.rows, or make it dense: nn.Embedding(..., sparse=False), or lj.Parameter."
    )


# Through a plain JAX transform a Scope comes out read-only. Its leaves are the values alone, so
# that a penalty over `jax.tree.leaves(params)` sees no key and no step count.
jax.tree_util.register_pytree_node(
    Scope,
    lambda scope: (
        (scope._whole("among the leaves given to a plain JAX function"),),
        scope._state.mode._replace(sealed=True),
    ),
    lambda mode, children: Scope(
        PassState(next(iter(children)), None, None, {}, mode), _Pass(None)
    ),
)
