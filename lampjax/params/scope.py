"""The Scope: a Registry for the length of one pass, with random keys and writable Buffers."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from lampjax import ops
from lampjax.core.convert import is_float
from lampjax.core.storage import TensorLike, detach, unwrap
from lampjax.core.types import KeyArray, PyTree
from lampjax.params.parameter import DerivedWeight, Parameter
from lampjax.params.registry import Registry, float_dtype_name
from lampjax.params.spec import Entry
from lampjax.variable import Variable

_INSIDE_PLAIN_TRANSFORM = (
    "inside a plain JAX transform, which would reuse one key for every step or example, and lose "
    "what is written. Use lj.scan, lj.vmap, lj.fori_loop, lj.while_loop, lj.cond, lj.switch, "
    "lj.remat, lj.jit, lj.grad or lj.vjp. If you already use one of those, your function "
    "closes over the outer params. Pass them as an argument, and use that argument inside: "
    "lj.grad(lambda params, x: ..., argnums=1)(params, x). To carry weights in a loop or return "
    "them from a transform, use params.trainable, and then params.set(weights)."
)


class RowSource(Protocol):
    """A pytree that stands in for a sparse table in a training step, and tracks the rows read."""

    def rows(self, table: Variable, ids: TensorLike) -> Variable: ...


class Mode(NamedTuple):
    """The static settings of a pass."""

    training: bool
    #: The dtype that weights are read in, under mixed precision.
    compute_dtype: str | None = None
    #: True once a plain JAX transform lies between the Scope and the `lj.apply` that began the
    #: pass. A sealed Scope can be read, but cannot draw keys or write Buffers.
    sealed: bool = False
    #: Whether the rows are one step of `lj.fold`, and so an arbitrary group of nodes, not a batch.
    in_fold_step: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PassState:
    """A Scope as a plain pytree, which can be passed into a transform and opened there."""

    registry: Registry
    key: KeyArray | None
    step: int | jax.Array | None
    #: The sparse tables of a training step, by name.
    sparse: dict[str, RowSource]
    mode: Mode = dataclasses.field(metadata={"static": True})
    #: Maps the length of each padded array in the batch to its mask of real rows. The value is None
    #: if two masks have the same length, since it is then unclear which mask applies.
    real_rows: dict[int, Any] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def open(self, earlier_draws: int | jax.Array = 0) -> Iterator["Scope"]:
        """Gives a Scope for the length of a `with` block.

        `earlier_draws`, which may be traced, is how many keys have been drawn from `key` already.
        """
        progress = _Progress(get_opaque_trace_state(), self, earlier_draws)
        try:
            yield Scope(self, progress)
        finally:
            progress.ended = True


@dataclasses.dataclass(eq=False)
class _Progress:
    """The mutable part of a pass, which all the Scopes of that pass share."""

    #: The JAX trace in which the pass was opened. The pass may draw keys and write Buffers only in
    #: this trace.
    trace: Any
    #: The state that the pass was opened with.
    state: PassState
    #: How many keys were drawn before the pass was opened, and how many since.
    earlier_draws: int | jax.Array = 0
    draws: int = 0
    written: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    ended: bool = False


class Scope(Mapping[str, Variable]):
    """The params during one pass: a Registry's values, with random keys and writable Buffers.

    A *pass* is one call of [`lj.apply`][lj.apply], which gives its function a Scope in place of the
    Registry. The Trainer does the same for the loss. A Scope is read like a Registry, and has the
    same methods and the same pytree leaves. Under mixed precision, `params[...]` gives a weight in
    half precision, unless it is a frozen vector or scalar.

    A Scope that is made from another, by a method or by `jax.tree.map`, belongs to the same pass,
    and shares its random keys and Buffers. Inside a plain JAX transform, such as `jax.vmap`, a
    Scope can be read, but drawing a key or writing a Buffer raises. Use lampjax's form of the
    transform there, such as [`lj.vmap`][lj.vmap] or [`lj.scan`][lj.scan].

    Only lampjax itself constructs a Scope.

    Args:
        state: The values, the key, the step and the mode.
        progress: The count of keys drawn and the Buffers written, which all Scopes of a pass share.
        prefix: What `under` has taken off the entries' names.
        mapped: The leaves that JAX rebuilt this Scope from, if it did.

    Examples:
        >>> lj.apply(lambda params: params.training, lj.Registry({}))[0]
        True
    """

    def __init__(
        self,
        state: PassState,
        progress: _Progress,
        prefix: str = "",
        mapped: Registry | None = None,
    ) -> None:
        self._state, self._progress = state, progress
        #: The prefix that `under` has taken off the names. The pass knows entries by their full
        #: names.
        self._prefix = prefix
        #: For a Scope made by `jax.tree.map`, the mapped leaves. They are kept so that flattening
        #: the Scope returns the same leaves. Layers still read the unmapped Buffers from the pass.
        self._mapped = mapped

    # Reading

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.registry)

    def __len__(self) -> int:
        return len(self._state.registry)

    def __contains__(self, name: object) -> bool:
        return name in self._state.registry

    def __getitem__(self, key: str | Parameter | DerivedWeight) -> Variable:
        if isinstance(key, DerivedWeight):
            return key.read(self)
        entry = self._state.registry.entry(key)
        if entry.name in self._state.sparse:
            raise _not_sparse(entry.name, "read whole")
        if entry.kind == "buffer":
            return self._current()[key]
        x = self._state.registry[key]
        # A frozen vector or scalar, such as a table of frequencies, is a fixed setting of the
        # model. Do not round it to the compute dtype.
        is_setting = entry.frozen and x.ndim <= 1
        return x if is_setting else self._in_compute_dtype(x)

    def rows(self, table: str | Parameter | DerivedWeight, ids: TensorLike) -> Variable:
        """Reads the rows of a table that the ids name.

        In the Trainer, a [`LookupParameter`][lj.LookupParameter] is updated only in the rows that
        were read in this way.

        Args:
            table: The table's name or declaration.
            ids: Integers of any shape, each from 0 to the number of rows less one.

        Returns:
            One row for each id, of shape `(*ids.shape, *table.shape[1:])`.

        Raises:
            IndexError: If an id is out of range. Under plain `jax.jit` the row is NaN instead.
        """
        if isinstance(table, DerivedWeight):
            return table.read_rows(self, ids)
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
        """The Registry, with the Buffers that have been written so far."""
        registry, prefix = self._state.registry, self._prefix
        ours = (name for name in self._progress.written if name.startswith(prefix))
        return registry.with_arrays(
            {n.removeprefix(prefix): self._progress.written[n] for n in ours}
        )

    def _dense_entries(self, use: str, *globs: str) -> Registry:
        """The current entries, or only the entries that match `globs`, as whole arrays.

        Raises if any of these entries is a sparse table. `use` says what the caller does with the
        entries, for the error message.
        """
        registry = self._current().select(*globs) if globs else self._current()
        for name in self._state.sparse:
            if name in registry and registry.entry(name).trainable:
                raise _not_sparse(name, use)
        return registry

    def is_frozen(self, key: str | Parameter) -> bool:
        """The same as [`Registry.is_frozen`][lj.Registry.is_frozen]."""
        return self._state.registry.is_frozen(key)

    def entry(self, key: str | Parameter) -> Entry:
        """The same as [`Registry.entry`][lj.Registry.entry]."""
        return self._state.registry.entry(key)

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The description of every entry, as `entry` gives it, in the order of the names."""
        return self._state.registry.entries

    @property
    def layout(self) -> str:
        """A digest of the names and shapes of the whole model that these values belong to."""
        return self._state.registry.layout

    @property
    def count(self) -> int:
        """The total number of scalars in all entries, including frozen entries and Buffers."""
        return self._state.registry.count

    def arrays(self) -> dict[str, Any]:
        """Gives the values as plain arrays, which are the Scope's pytree leaves.

        Returns:
            A new dict from each name to its JAX array, with the Buffers as written so far.

        Raises:
            ValueError: If the Trainer is updating one of the entries as a sparse table.
        """
        return (self._mapped or self._dense_entries("part of params.arrays()")).arrays()

    def labels(self, labels: Mapping[str, Any], default: Any = None, **options: Any) -> PyTree:
        """The same as [`Registry.labels`][lj.Registry.labels]."""
        return self._state.registry.labels(labels, default, **options)

    def mask(self, *globs: str, **options: Any) -> PyTree:
        """The same as [`Registry.mask`][lj.Registry.mask]."""
        return self._state.registry.mask(*globs, **options)

    @property
    def training(self) -> bool:
        """Whether layers such as Dropout and BatchNorm should behave as in training."""
        return self._state.mode.training

    @property
    def step(self) -> int | jax.Array:
        """The number of training steps taken so far, for a schedule inside a loss.

        In the Trainer it is a traced integer. Otherwise it is the `step` given to `lj.apply`.

        Raises:
            ValueError: If the Scope was passed as an argument to a plain JAX transform.
        """
        if self._state.step is None:
            raise ValueError(f"params.step was read {_INSIDE_PLAIN_TRANSFORM}")
        return self._state.step

    def real_rows(self, x: TensorLike) -> Any:
        """Tells which rows of `x` are real, if the pass was given a padded graph or forest.

        A layer such as BatchNorm uses this to leave the padding out of its statistics. Nodes and
        edges are padded to different lengths, so the length of `x` tells which mask applies.

        Args:
            x: A tensor of shape `(rows, ...)`.

        Returns:
            A boolean mask of shape `(rows,)` if the batch has that many padded nodes or edges, and
            otherwise None.

        Raises:
            ValueError: If the batch has two kinds of padded rows of that length.
        """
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
        """A Registry of the entries that an optimizer updates: no frozen entries and no Buffers.

        To carry weights through a loop, carry this, and put them back with `params.set`.

        Raises:
            ValueError: If the Trainer is updating one of the entries as a sparse table.
        """
        return self._dense_entries("part of params.trainable").trainable

    def select(self, glob: str, *globs: str) -> Registry:
        """Picks out the entries that match any of some patterns, for a penalty on them, say.

        Args:
            glob: A pattern of names, such as `"*.weight"`.
            *globs: Any further patterns.

        Returns:
            A Registry of the matching entries, under the same names.

        Raises:
            KeyError: If a pattern matches nothing.
            ValueError: If the Trainer is updating a matching entry as a sparse table.
        """
        return self._dense_entries("part of params.select(...)", glob, *globs)

    # Keys and Buffers

    def _sealed(self) -> bool:
        """Whether a plain JAX transform forbids this Scope to draw keys and write Buffers."""
        return self._state.mode.sealed or self._progress.trace != get_opaque_trace_state()

    def _check_open(self, action: str) -> None:
        if self._progress.ended:
            raise ValueError(f"{action} after the call that this Scope belongs to had returned.")
        if self._sealed():
            raise ValueError(f"{action} {_INSIDE_PLAIN_TRANSFORM}")

    def next_key(self) -> KeyArray:
        """Draws a new random key.

        Returns:
            A key that no other call in this pass gets. It is derived from the pass's key and the
            number of earlier draws.

        Raises:
            ValueError: If the pass was given no key, if it has ended, or if this is called inside a
                plain JAX transform.
        """
        self._check_open("a random key was drawn")
        if self._state.key is None:
            raise ValueError(
                "this pass needs a random key and was given none. Pass key= to lj.apply, "
                "trainer.evaluate or lj.predict; inside another pass, key=params.next_key()."
            )
        self._progress.draws += 1
        return jax.random.fold_in(self._state.key, self.draws)

    def update(self, buffer: str | Parameter, value: TensorLike) -> None:
        """Writes a Buffer. Later reads see the new value, and `lj.apply` returns it.

        Writing a frozen Buffer does nothing. No gradient flows through the value.

        Args:
            buffer: The Buffer's name or declaration.
            value: A tensor of the Buffer's shape. It is converted to the Buffer's dtype.

        Raises:
            TypeError: If the entry is not a Buffer, or it holds integers and is given floats.
            ShapeError: If `value` has another shape than the Buffer.
            ValueError: If the pass has ended, or this is called inside a plain JAX transform.

        Examples:
            >>> count = lambda params: params.update("calls", params["calls"] + 1)
            >>> lj.apply(count, lj.Registry({"calls": 0}))[1]["calls"].item()
            1
        """
        entry = self._state.registry.entry(buffer)
        if entry.kind != "buffer":
            raise TypeError(f"{entry.name} is a weight; only an lj.Buffer is written in a pass.")
        if not entry.frozen:
            self.commit({entry.name: detach(self._state.registry.fitted(entry.name, value))})

    # Other weights in the same pass

    def _derived(self, registry: Registry, prefix: str = "", **changes: Any) -> "Scope":
        state = dataclasses.replace(self._state, registry=registry, **changes)
        return Scope(state, self._progress, self._prefix + prefix)

    def set(self, values: Mapping[str, TensorLike]) -> "Scope":
        """Gives some weights other values, as [`Registry.set`][lj.Registry.set] does.

        Args:
            values: The new values by name, each of its entry's shape.

        Returns:
            A Scope with those weights, which shares this one's random keys and Buffers. The new
            weights are not part of what `lj.apply` returns.

        Raises:
            TypeError: If a name is a Buffer's. Write a Buffer with `update`.
            ValueError: If the Trainer is updating one of those entries as a sparse table.
        """
        self._check_settable(values)
        return self._derived(self._state.registry.set(values))

    def merge(self, other: Mapping[str, TensorLike], at: str = "") -> "Scope":
        """Copies in other weights, as [`Registry.merge`][lj.Registry.merge] does.

        Args:
            other: The weights by name. As for `set`, none may be a Buffer or a sparse table.
            at: The prefix to put before those names, such as `"encoder"`. By default there is none.

        Returns:
            A Scope with those weights, which shares this one's random keys and Buffers.
        """
        self._check_settable([at.removesuffix(".") + "." + name if at else name for name in other])
        return self._derived(self._state.registry.merge(other, at))

    def astype(self, dtype: DTypeLike) -> "Scope":
        """Converts the float weights. Buffers keep their dtype, as they do in mixed precision.

        Args:
            dtype: A float dtype, such as `"bfloat16"`.

        Returns:
            A Scope with the converted weights, which shares this one's random keys and Buffers.
        """
        registry, mode = self._state.registry, self._state.mode
        kept = {e.name for e in registry.entries if e.kind == "buffer"} | self._state.sparse.keys()
        name = float_dtype_name(dtype)
        # Under mixed precision, reads cast to the compute dtype, which would undo this conversion.
        # Sparse tables are cast only when their rows are read. So in both cases, change the compute
        # dtype too.
        if mode.compute_dtype or self._state.sparse:
            mode = mode._replace(compute_dtype=name)
        converted = registry.converted({weight: name for weight in registry if weight not in kept})
        return self._derived(converted, mode=mode)

    def under(self, prefix: str) -> "Scope":
        """Takes out the entries of one sub-model, as [`Registry.under`][lj.Registry.under] does.

        Args:
            prefix: The sub-model's path, such as `"encoder"`.

        Returns:
            A Scope for the same sub-model built on its own. It shares this one's random keys, and
            the Buffers that it writes go into this pass under their full names.
        """
        start = prefix.removesuffix(".") + "."
        tables = self._state.sparse.items()
        sparse = {name.removeprefix(start): x for name, x in tables if name.startswith(start)}
        return self._derived(self._state.registry.under(prefix), start, sparse=sparse)

    def apply_updates(self, updates: Mapping[str, TensorLike]) -> "Scope":
        """Adds updates to some weights, as in the inner step of MAML.

        Args:
            updates: The amounts to add, by name. They are checked as by
                [`Registry.apply_updates`][lj.Registry.apply_updates].

        Returns:
            A Scope with the updated weights, which shares this one's random keys and Buffers.
        """
        self._check_settable(updates)
        return self._derived(self._state.registry.apply_updates(updates))

    def freeze(self, *globs: str) -> "Scope":
        """Freezes entries for a part of the pass.

        Args:
            *globs: One or more patterns of names, such as `"encoder.*"`.

        Returns:
            A Scope of the same pass, through which matching weights get no gradient and matching
            Buffers are not written.
        """
        return self._derived(self._state.registry.freeze(*globs))

    def unfreeze(self, *globs: str) -> "Scope":
        """Reverses `freeze`, for entries that were frozen within this pass.

        Args:
            *globs: One or more patterns of names.

        Returns:
            A Scope of the same pass, in which the matching entries are not frozen.

        Raises:
            ValueError: If a matching entry was frozen before the pass began.
        """
        registry = self._state.registry.unfreeze(*globs)
        for entry in registry.entries:
            if not entry.frozen and self._progress.state.registry.is_frozen(
                self._prefix + entry.name
            ):
                raise ValueError(
                    f"{entry.name} was frozen before this pass began, so nothing would update it. "
                    "Unfreeze it in the Registry that the pass is given."
                )
        return self._derived(registry)

    def _check_settable(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._state.sparse:
                raise _not_sparse(name, "replaced whole")
            if self._state.registry.entry(name).kind == "buffer":
                raise TypeError(f"{name} is a Buffer; in a pass, write it with params.update.")

    # For transforms

    def pass_state(self, own_keys: bool = True) -> PassState:
        """Packs the pass up to cross into a JAX transform. Only lampjax itself calls this.

        Args:
            own_keys: Whether to draw a new key for the transform. If False, the transform continues
                this pass's sequence of keys, and must be told `draws`.

        Returns:
            A plain pytree, which is opened as a new Scope inside the transform.
        """
        sealed = self._progress.ended or self._sealed()
        key = None if sealed else self._state.key
        key = self.next_key() if own_keys and key is not None else key
        mode = self._state.mode._replace(sealed=sealed)
        return dataclasses.replace(self._state, registry=self._current(), key=key, mode=mode)

    @property
    def written(self) -> dict[str, jax.Array]:
        """The Buffers written so far, by name. Only lampjax itself reads this."""
        return self._progress.written

    @property
    def draws(self) -> int | jax.Array:
        """How many keys the pass has drawn, which may be traced. Only lampjax itself reads this."""
        return self._progress.earlier_draws + self._progress.draws

    @property
    def own_draws(self) -> int:
        """How many keys were drawn since the Scope was opened. Only lampjax itself reads this."""
        return self._progress.draws

    def commit(self, written: Mapping[str, jax.Array], draws: int = 0) -> None:
        """Records what happened inside a transform. Only lampjax itself calls this.

        Args:
            written: The new values of the Buffers that were written there, by name.
            draws: How many of this pass's keys were drawn there, and so must be skipped.
        """
        self._progress.draws += draws
        if written:
            self._check_open(f"the Buffer {next(iter(written))} was written")
            self._progress.written.update({self._prefix + name: x for name, x in written.items()})

    def __repr__(self) -> str:
        return f"Scope({len(self)} entries, training={self.training})"


def in_compute_dtype(params: object, x: Variable) -> Variable:
    """`x` in the dtype that `params` gives its weights under mixed precision."""
    return params._in_compute_dtype(x) if isinstance(params, Scope) else x


def in_fold_step(params: object) -> bool:
    """Whether `params` is the Scope that `lj.fold` passes to its function for inner nodes."""
    return isinstance(params, Scope) and params._state.mode.in_fold_step


def _not_sparse(name: str, use: str) -> ValueError:
    return ValueError(
        f"the sparse table {name} is {use}, so its update would not be sparse. Read it only "
        "through params.rows, or make it dense: nn.Embedding(..., sparse=False), or lj.Parameter."
    )


@dataclasses.dataclass(frozen=True)
class _Structure:
    """The static part of a flattened Scope, which lets `jax.tree.map` rebuild it in the same pass.

    JAX keeps tree structures in its caches. So `progress` is a weak reference, which does not keep
    the pass alive, and is left out of comparisons, so that a new pass still hits the caches.
    """

    registry: Any
    mode: Mode
    progress: "weakref.ref[_Progress] | None" = dataclasses.field(compare=False, repr=False)
    prefix: str = dataclasses.field(compare=False, repr=False)


def _flatten(scope: Scope) -> tuple[Any, _Structure]:
    """Gives only the Registry's leaves, so that a penalty over them sees no key or step count."""
    registry = scope._mapped or scope._dense_entries(
        "among the leaves given to a plain JAX function"
    )
    leaves, tree = jax.tree.flatten(registry, lambda x: x is not registry)
    progress = None if scope._progress.ended or scope._sealed() else weakref.ref(scope._progress)
    mode = scope._state.mode._replace(sealed=False)
    return leaves, _Structure(tree, mode, progress, scope._prefix)


def _flatten_with_keys(scope: Scope) -> tuple[Any, _Structure]:
    leaves, structure = _flatten(scope)
    return tuple(zip(map(jax.tree_util.DictKey, scope), leaves, strict=True)), structure


def _unflatten(structure: _Structure, leaves: Iterable[Any]) -> Scope:
    registry, prefix = structure.registry.unflatten(leaves), structure.prefix
    progress = structure.progress() if structure.progress else None
    if progress is None or progress.ended or progress.trace != get_opaque_trace_state():
        # Inside a plain JAX transform, or after one, the Scope can only be read.
        state = PassState(registry, None, None, {}, structure.mode._replace(sealed=True))
        return Scope(state, _Progress(None, state))
    # Use the pass's original Buffers, not the mapped leaves. Otherwise, noise or rounding that
    # `jax.tree.map` applies to the weights would also build up in the running statistics.
    first = progress.state.registry.arrays()
    buffers = {e.name: first[prefix + e.name] for e in registry.entries if e.kind == "buffer"}
    read = unwrap(registry).with_arrays(buffers)
    state = dataclasses.replace(progress.state, registry=read, sparse={}, mode=structure.mode)
    return Scope(state, progress, prefix, mapped=registry)


jax.tree_util.register_pytree_with_keys(Scope, _flatten_with_keys, _unflatten, _flatten)
