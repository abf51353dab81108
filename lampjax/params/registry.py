"""The Registry: an immutable mapping from dotted names to values, and a pytree of arrays."""

import abc
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from lampjax import ops
from lampjax.core import context
from lampjax.core.convert import as_dtype, is_float, is_half, is_inexact, to_array, to_operand
from lampjax.core.errors import ShapeError, did_you_mean
from lampjax.core.keys import check_key
from lampjax.core.sharding import meshes_of, replicated
from lampjax.core.storage import TensorLike, wrap
from lampjax.core.types import KeyArray, PyTree
from lampjax.params import display
from lampjax.params.globs import matching
from lampjax.params.parameter import DerivedWeight, Parameter
from lampjax.params.sharding import MeshLike, in_place_of_ambient, mesh_in, new_layouts
from lampjax.params.spec import (
    Entry,
    Spec,
    first_difference,
    kind_of,
    layout_of,
    other_scale,
    stacked_axes,
)
from lampjax.variable import CONSTANT_NOTE, Variable


class _HintInRepr(abc.ABCMeta):
    """Puts a hint in the `repr` of the class Registry.

    When two Registries have different names, as params and their gradient may, JAX's error shows
    the names and the class. The class's `repr` is then the only text that lampjax controls.
    """

    def __repr__(cls) -> str:
        repair = "its gradient leaves out frozen entries and Buffers, as params.trainable does"
        return f"{super().__repr__()} ({repair})"


class Registry(Mapping[str, Variable], metaclass=_HintInRepr):
    """The values of a model's parameters, as an immutable mapping from dotted names to Variables.

    A Registry usually comes from [`model.init`][lj.Module.init] or from a file. Read an entry by
    its name, as `params["bias"]`, or inside a Module by its declaration, as `params[self.bias]`.
    The result is a Variable, or a Constant if the entry is frozen or a Buffer. Methods such as
    `set` and `freeze` return a new Registry. A model that is called with a Registry does inference;
    [`lj.apply`][lj.apply] runs it in training mode.

    To JAX, a Registry is a pytree of plain arrays, in the order of their names. Its tree structure
    holds the names, shapes, dtypes, kinds and frozen flags.

    Several methods take *globs*: shell patterns of names, such as `"encoder.*"`, in which `*` also
    matches dots. A glob that matches nothing raises a `KeyError` that suggests the nearest name.

    Args:
        values: The entries' values by name. Floats and complex numbers become trainable weights,
            and integers and booleans become Buffers. Gradients flow through to the values, so they
            may be the output of another model.

    Raises:
        KeyError: From `params[...]`, for an unknown name, or for a declaration of a model whose
            names and shapes differ from this Registry's.

    Examples:
        >>> params = lj.Registry({"w": [1.0, 2.0], "b": 0.5}).freeze("b")
        >>> params["w"]
        Variable([1., 2.], dtype=float32)
        >>> list(params.trainable)
        ['w']
    """

    __slots__ = ("_guarded_trace", "_leaf_layout", "_leaves", "_spec")
    _leaves: tuple[Any, ...]
    _spec: Spec
    #: A cache for `_layout_of_leaves`.
    _leaf_layout: str
    #: The JAX trace in which `training` last called `_forbid_gradient`.
    _guarded_trace: Any

    def __init__(self, values: Mapping[str, TensorLike]) -> None:
        arrays = {name: to_array(value) for name, value in values.items()}
        self._spec = Spec(
            Entry(name, x.shape, x.dtype.name, kind_of(x.dtype)) for name, x in arrays.items()
        )
        self._leaves = tuple(arrays[name] for name in self._spec.positions)

    @staticmethod
    def from_entries(pairs: Iterable[tuple[Entry, Any]], layout: str | None = None) -> "Registry":
        """Builds a Registry from entries and arrays, unchecked. Only lampjax itself calls this.

        Args:
            pairs: For each entry, its description, as [`entry`][lj.Registry.entry] gives it, and
                its array.
            layout: The [`layout`][lj.Registry.layout] of the model that the entries belong to. None
                means that they are the whole model.

        Returns:
            A Registry of those entries.
        """
        arrays = dict(pairs)
        spec = Spec(arrays, layout)
        return _unflatten(spec, [arrays[entry] for entry in spec.entries])

    @staticmethod
    def init(key: KeyArray, /, **parameters: Parameter) -> "Registry":
        """Makes a Registry without a Module, for plain functions that read it by name.

        Args:
            key: A random key.
            **parameters: The declaration of each entry, under the entry's name.

        Returns:
            A Registry of the starting values.

        Examples:
            >>> lj.Registry.init(jax.random.key(0), w=lj.Parameter(2, init=lj.init.ones))["w"]
            Variable([1., 1.], dtype=float32)
        """
        return initialize(parameters, key, None)

    # Reading

    def __iter__(self) -> Iterator[str]:
        return iter(self._spec.positions)

    def __len__(self) -> int:
        return len(self._leaves)

    def __contains__(self, name: object) -> bool:
        return name in self._spec.positions

    def __getitem__(self, key: str | Parameter | DerivedWeight) -> Variable:
        if isinstance(key, DerivedWeight):
            return key.read(self)
        position = self._position(key)
        leaf = self._leaves[position]
        if isinstance(leaf, np.ndarray | np.generic):
            leaf = to_array(leaf)
        if not isinstance(leaf, jax.Array):  # A tree of labels, masks or shapes.
            return leaf
        if isinstance(key, Parameter) and leaf.shape != key.shape:
            raise ShapeError(
                f"{key.name} is declared with shape {key.shape} but holds {leaf.shape}. Call a "
                "stack of registries under jax.vmap, and a repeated layer through its nn.Repeat."
            )
        if not (entry := self._spec.entries[position]).trainable:
            CONSTANT_NOTE.entries.append(entry.name)
        return wrap(leaf, entry.trainable)

    def _position(self, key: str | Parameter) -> int:
        """The index of an entry's leaf. A Parameter must belong to a model with the same layout."""
        if not isinstance(key, Parameter):
            return self._spec.position(key)
        if key.name is None:
            raise KeyError(
                f"{key!r} belongs to no model. Read a Module's own attribute, "
                "params[self.weight], or read by name."
            )
        if key.layout != self._spec.layout and key.layout != self._layout_of_leaves():
            shapes = {name: getattr(x, "shape", ()) for name, x in self.arrays().items()}
            difference = first_difference(shapes, getattr(key.layout, "shapes", shapes))
            raise KeyError(
                f"{key.name!r} was declared in a model whose names and shapes differ from this "
                f"registry's{f', which {difference}' if difference else ''}. "
                "Call a layer through the model that made the registry "
                "(model.encoder(params, x)), take a sub-model's part with params.under(prefix), "
                "or move values across with model.init(key).merge(params)."
            )
        position = self._spec.position(key.name)
        if complaint := other_scale(key.name, self.entries[position].scale, key.scale):
            raise ValueError(f"{complaint}, or take bare values: params.set(other.arrays()).")
        return position

    def _layout_of_leaves(self) -> str:
        """The layout that the leaves' present shapes give.

        It differs from `layout` under `vmap`, where a Registry that was built from stacked values
        holds the values of a single model.
        """
        if not hasattr(self, "_leaf_layout"):
            arrays = self.arrays().items()
            self._leaf_layout = layout_of((name, getattr(x, "shape", ())) for name, x in arrays)
        return self._leaf_layout

    def rows(self, table: str | Parameter | DerivedWeight, ids: TensorLike) -> Variable:
        """Reads the rows of a table that the ids name.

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
        return ops.lookup(self[table], ids)

    def entry(self, key: str | Parameter) -> Entry:
        """Describes one entry.

        Args:
            key: The entry's name or declaration.

        Returns:
            A named tuple with the entry's `name`, `shape`, `dtype`, `kind` (`"parameter"`,
            `"buffer"` or `"lookup"`), `frozen` flag and `scale` (a LoRA's `alpha / rank`, or None).
            Its property `trainable` says whether an optimizer updates the entry.

        Examples:
            >>> lj.Registry({"w": [1.0, 2.0]}).entry("w").shape
            (2,)
        """
        return self._spec.entries[self._position(key)]

    def is_frozen(self, key: str | Parameter) -> bool:
        """Tells whether an entry is frozen.

        Args:
            key: The entry's name or declaration.

        Returns:
            True if it is frozen. A Buffer is never trained, but is frozen only if it may not be
            written.
        """
        return self.entry(key).frozen

    @property
    def entries(self) -> tuple[Entry, ...]:
        """The description of every entry, as `entry` gives it, in the order of the names."""
        return self._spec.entries

    @property
    def layout(self) -> str:
        """A digest of the names and shapes of the whole model that these values belong to.

        A layer reads only a Registry that has the layout of the layer's own model.
        """
        return self._spec.layout

    @property
    def count(self) -> int:
        """The total number of scalars in all entries, including frozen entries and Buffers."""
        return sum(math.prod(np.shape(leaf)) for leaf in self._leaves)

    def arrays(self) -> dict[str, Any]:
        """Gives the values as plain arrays.

        Returns:
            A new dict from each name to its JAX array.
        """
        return dict(zip(self, self._leaves, strict=True))

    # The methods of a Scope, for inference

    @property
    def training(self) -> bool:
        """False, since a model that is called with a Registry does inference.

        Raises:
            ValueError: Where inference is probably a mistake: inside another training pass, or
                while the trainable weights are being differentiated. State the mode there with
                [`lj.apply`][lj.apply].
        """
        now = context.current()
        if now.in_training_pass:
            raise _needs_a_mode("inside another training pass")
        # Call `_forbid_gradient` only once per trace. Skip the call in an exported program, since
        # converters would not know how to translate it.
        trace = get_opaque_trace_state()
        if (
            now.asks_for_mode
            and not now.portable
            and getattr(self, "_guarded_trace", None) != trace
        ):
            leaves = jax.tree.leaves([x for entry, x in self._pairs() if entry.trainable])
            if weights := [x for x in leaves if isinstance(x, jax.core.Tracer)]:
                _forbid_gradient(*weights)
            self._guarded_trace = trace
        return False

    @property
    def step(self) -> int:
        """Always 0. Only a [`Scope`][lj.Scope.step] knows the number of training steps."""
        return 0

    def real_rows(self, x: TensorLike) -> None:
        """Gives None. Only a [`Scope`][lj.Scope.real_rows] knows the padding of its batch.

        Args:
            x: Any tensor, which is ignored.
        """

    def next_key(self) -> NoReturn:
        """Raises, because only a [`Scope`][lj.Scope.next_key] has random keys.

        Raises:
            ValueError: Always. Run the function as `lj.apply(f, params, ..., key=key)`.
        """
        raise ValueError(
            "a Registry has no random keys. Run this as lj.apply(f, params, ..., key=key)."
        )

    def update(self, buffer: str | Parameter, value: TensorLike) -> NoReturn:
        """Raises, because only a [`Scope`][lj.Scope.update] can write a Buffer.

        To get a Registry with other values, use [`set`][lj.Registry.set].

        Args:
            buffer: The Buffer's name or declaration.
            value: Its new value.

        Raises:
            ValueError: Always. Run the function as `out, params = lj.apply(f, params, ...)`.
        """
        raise ValueError(
            "a Registry is immutable. To write Buffers, run this as "
            "out, params = lj.apply(f, params, ...)."
        )

    # New values

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Registry":
        """Replaces some leaves, unchecked. Only lampjax itself calls this; use `set`.

        Args:
            arrays: The new leaves by name. Their shapes and dtypes are not checked or converted.

        Returns:
            A Registry with the same tree structure.
        """
        leaves = list(self._leaves)
        for name, array in arrays.items():
            leaves[self._spec.position(name)] = array
        return _unflatten(self._spec, leaves)

    def fitted(self, name: str, value: TensorLike) -> jax.Array:
        """Checks and converts a new value for an entry. Only lampjax itself calls this.

        Args:
            name: The entry's name.
            value: A tensor of the entry's shape.

        Returns:
            `value` as an array of the entry's dtype.
        """
        old, new = self._leaves[self._spec.position(name)], to_operand(value)
        if np.shape(new) != old.shape:
            repair = (
                " If the first axis is from vmap, as with a gradient for each example, reduce it "
                "first: jax.tree.map(lambda x: x.mean(0), tree)."
            )
            raise ShapeError(
                f"{name} has shape {old.shape} but was given {np.shape(new)}."
                + (repair if np.shape(new)[1:] == old.shape else "")
            )
        if old.dtype.kind in "biu" and is_float(jnp.result_type(new)):
            raise TypeError(f"{name} holds {old.dtype} but was given floats.")
        return to_array(new, old.dtype)

    def set(self, values: Mapping[str, TensorLike]) -> "Registry":
        """Gives some entries new values.

        Args:
            values: The new values by name, as a dict or a Registry. Each must have its entry's
                shape, and is converted to its entry's dtype.

        Returns:
            A Registry with those values, and the same names and frozen flags. Gradients flow
            through it to the values, except in frozen entries.

        Raises:
            KeyError: If a name is unknown.
            ShapeError: If a value has another shape than its entry.
            TypeError: If an entry of integers or booleans is given floats.
            ValueError: If `values` holds a LoRA's weights that were made for another
                `alpha / rank`.

        Examples:
            >>> lj.Registry({"w": [1.0, 2.0], "b": 0.5}).set({"b": 3})["b"]
            Variable(3., dtype=float32)
        """
        return self._set(values, "")

    def merge(self, other: Mapping[str, TensorLike], at: str = "") -> "Registry":
        """Copies in the values of another Registry, such as those of a pretrained sub-model.

        The values are checked and converted to these entries' dtypes, as by
        [`set`][lj.Registry.set], which lists the errors. There is one exception: base weights that
        are merged into a model with LoRA adapters stay in half precision if they were.

        Args:
            other: The values by name. Each name, after the prefix, must be one of this Registry's.
            at: The prefix to put before those names, such as `"encoder"`. By default there is none.

        Returns:
            A Registry with this one's names and frozen flags. Entries that `other` lacks keep their
            values.

        Examples:
            >>> params = lj.Registry({"encoder.w": 1.0, "head.w": 2.0})
            >>> params.merge(lj.Registry({"w": 5.0}), at="encoder")["encoder.w"]
            Variable(5., dtype=float32)
        """
        prefix = at.removesuffix(".") + "." if at else ""
        theirs = {prefix + e.name: e for e in other.entries} if isinstance(other, Registry) else {}
        is_adapted = any(e.scale is not None and e.name not in theirs for e in self.entries)
        halves = {name: e.dtype for name, e in theirs.items() if is_half(jnp.dtype(e.dtype))}
        into = self.converted(halves) if is_adapted else self
        return into._set(other, prefix)

    def _set(self, values: Mapping[str, TensorLike], prefix: str) -> "Registry":
        for entry in values.entries if isinstance(values, Registry) else ():
            name = prefix + entry.name
            if complaint := other_scale(name, entry.scale, self.entry(name).scale):
                raise ValueError(f"{complaint}, or take bare values: params.set(other.arrays()).")
        return self.with_arrays({prefix + n: self.fitted(prefix + n, x) for n, x in values.items()})

    def apply_updates(self, updates: Mapping[str, TensorLike]) -> "Registry":
        """Adds an optimizer's updates to the entries that they name.

        Args:
            updates: The amounts to add, by name, as an optax optimizer returns them for
                `params.trainable`.

        Returns:
            The updated Registry. Frozen entries and Buffers are unchanged.

        Raises:
            ValueError: If there is an update for a frozen entry or a Buffer.
            TypeError: If an updated entry is in half precision, in which small updates round to
                nothing.
            ShapeError: If an update has another shape than its entry.

        Examples:
            >>> lj.Registry({"w": 1.0}).apply_updates({"w": -0.25})["w"]
            Variable(0.75, dtype=float32)
        """
        for name in updates:
            if not self.entry(name).trainable:
                raise ValueError(
                    f"{name} is not trainable but has an update. Give the optimizer "
                    "params.trainable, and gradients from lj.grad."
                )
            if is_half(dtype := self._leaves[self._spec.position(name)].dtype):
                raise TypeError(
                    f"{name} is {dtype}, in which small updates round to nothing. Train "
                    'params.astype("float32"), and convert to half precision inside the loss.'
                )
        old = self.arrays()
        return self.with_arrays({n: old[n] + self.fitted(n, x) for n, x in updates.items()})

    def astype(self, dtype: DTypeLike) -> "Registry":
        """Converts all float entries, Buffers included, to another dtype.

        Args:
            dtype: A float dtype, such as `"bfloat16"`.

        Returns:
            A Registry in which the floats are converted. Integers, booleans and complex numbers are
            unchanged.

        Raises:
            TypeError: If `dtype` is not a float dtype.
        """
        return self.converted(dict.fromkeys(self, float_dtype_name(dtype)))

    def converted(self, dtypes: Mapping[str, str]) -> "Registry":
        """Converts some float entries. Only lampjax itself calls this; use `astype`.

        Args:
            dtypes: The name of the new dtype, for each entry to convert.

        Returns:
            A Registry in which those entries are converted, if they hold floats.
        """
        pairs = (
            (e._replace(dtype=dtypes[e.name]), x.astype(dtypes[e.name]))
            if e.name in dtypes and is_float(x.dtype)
            else (e, x)
            for e, x in self._pairs()
        )
        return Registry.from_entries(pairs, self.layout)

    # Flags and parts

    def _pairs(self) -> Iterator[tuple[Entry, Any]]:
        return zip(self._spec.entries, self._leaves, strict=True)

    def _flagged(self, names: Collection[str], frozen: bool) -> "Registry":
        entries = (e._replace(frozen=frozen) if e.name in names else e for e in self.entries)
        return _unflatten(Spec(entries, self.layout), self._leaves)

    def freeze(self, *globs: str) -> "Registry":
        """Freezes entries: a weight is no longer trained, and a Buffer is no longer written.

        A frozen weight costs no gradient and no optimizer state, and weight decay leaves it alone.

        Args:
            *globs: One or more patterns of names, such as `"encoder.*"`.

        Returns:
            A Registry with the same values, in which the matching entries are frozen.

        Raises:
            KeyError: If a pattern matches nothing.

        Examples:
            >>> list(lj.Registry({"encoder.w": 1.0, "head.w": 2.0}).freeze("encoder.*").trainable)
            ['head.w']
        """
        return self._flagged(matching(globs, self), True)

    def unfreeze(self, *globs: str) -> "Registry":
        """Reverses `freeze`: a weight is trained again, and a Buffer is written again.

        Args:
            *globs: One or more patterns of names. `"*"` matches every entry.

        Returns:
            A Registry with the same values, in which the matching entries are not frozen. A Buffer
            never becomes trainable.

        Raises:
            KeyError: If a pattern matches nothing.
            TypeError: If a matching weight holds integers, as a quantized one does.
        """
        names = matching(globs, self)
        for e in self.entries:
            if e.name in names and e.kind != "buffer" and not is_inexact(jnp.dtype(e.dtype)):
                raise TypeError(
                    f"{e.name} holds {e.dtype}, which has no gradient, so it cannot be unfrozen. "
                    "Leave it out of the patterns. A quantized layer learns through a LoRA."
                )
        return self._flagged(names, False)

    def select(self, *globs: str) -> "Registry":
        """Picks out the entries that match any of some patterns.

        Args:
            *globs: One or more patterns of names, such as `"*.bias"`.

        Returns:
            A Registry of the matching entries, under the same names.

        Raises:
            KeyError: If a pattern matches nothing.

        Examples:
            >>> list(lj.Registry({"encoder.w": 1.0, "head.w": 2.0}).select("head.*"))
            ['head.w']
        """
        names = matching(globs, self)
        return Registry.from_entries((p for p in self._pairs() if p[0].name in names), self.layout)

    @property
    def trainable(self) -> "Registry":
        """A Registry of the entries that an optimizer updates: no frozen entries and no Buffers.

        It has the structure of the gradient, so this is what to pass to an optax optimizer.
        """
        return _unflatten(self._spec.trainable, [x for e, x in self._pairs() if e.trainable])

    def under(self, prefix: str) -> "Registry":
        """Takes out the entries of one sub-model.

        Args:
            prefix: The sub-model's path, such as `"encoder"`.

        Returns:
            The entries below `prefix`, with the prefix taken off their names. That is the Registry
            of the same sub-model built on its own.

        Raises:
            KeyError: If no name begins with that prefix and a dot.

        Examples:
            >>> list(lj.Registry({"encoder.w": 1.0, "head.w": 2.0}).under("encoder"))
            ['w']
        """
        start = prefix.removesuffix(".") + "."
        pairs = [
            (entry._replace(name=entry.name.removeprefix(start)), x)
            for entry, x in self._pairs()
            if entry.name.startswith(start)
        ]
        if not pairs:
            prefixes = {name[:i] for name in self for i, c in enumerate(name) if c == "."}
            raise KeyError(f"no parameter is under {prefix!r}.{did_you_mean(prefix, prefixes)}")
        return Registry.from_entries(pairs)

    def labels(
        self,
        labels: Mapping[str, Any],
        default: Any = None,
        *,
        but: str | Sequence[str] = (),
        min_rank: int = 0,
    ) -> PyTree:
        """Labels each trainable entry, so that `optax.partition` can choose an optimizer for it.

        Args:
            labels: A label for each pattern of names. An entry gets that of the first pattern that
                matches it.
            default: The label of the remaining entries. With None, there must be none left.
            but: A pattern, or several, of entries that get the default even if they match.
            min_rank: Entries with fewer axes than this get the default too. The axis that
                `nn.Repeat` adds is not counted.

        Returns:
            A Registry with the structure of `params.trainable`, whose leaves are the labels.

        Raises:
            KeyError: If a pattern matches nothing, or an entry is left without a label.

        Examples:
            >>> params = lj.Registry({"encoder.w": 1.0, "head.w": 2.0})
            >>> params.labels({"head.*": "fast"}, default="slow").arrays()
            {'encoder.w': 'slow', 'head.w': 'fast'}
        """
        found: dict[str, Any] = {}
        for glob, label in labels.items():
            found = dict.fromkeys(self._chosen([glob], but, min_rank), label) | found
        if default is None and (rest := [name for name in self.trainable if name not in found]):
            raise KeyError(f"no pattern labels {', '.join(rest)}. Add one, or pass default=.")
        return self._per_trainable(lambda name: found.get(name, default))

    def mask(self, *globs: str, but: str | Sequence[str] = (), min_rank: int = 0) -> PyTree:
        """Says which trainable entries match, for the `mask` of optax's weight decay.

        Args:
            *globs: Patterns of the names that get True. With `but` or `min_rank`, they default to
                all names.
            but: A pattern, or several, of entries that get False even if they match.
            min_rank: Entries with fewer axes than this get False too, so 2 leaves out biases and
                norms. The axis that `nn.Repeat` adds is not counted.

        Returns:
            A Registry with the structure of `params.trainable`, whose leaves are True or False.

        Raises:
            KeyError: If a pattern matches nothing.

        Examples:
            >>> nn.Linear(3, 2).init(jax.random.key(0)).mask(min_rank=2).arrays()
            {'bias': False, 'weight': True}
        """
        globs = globs or ("*",) * bool(but or min_rank)
        return self._per_trainable(self._chosen(globs, but, min_rank).__contains__)

    def _chosen(
        self, globs: Sequence[str], but: str | Sequence[str], min_rank: int
    ) -> Collection[str]:
        """The names that match `globs` and not `but`, and have at least `min_rank` axes."""
        names, stacked = matching(globs, self), stacked_axes.get(self.layout, {})
        if but:
            names -= matching([but] if isinstance(but, str) else but, self)
        return {n for n in names if len(self.entry(n).shape) - stacked.get(n, 0) >= min_rank}

    def _per_trainable(self, leaf: Callable[[str], Any]) -> "Registry":
        """A tree with the structure of `self.trainable`, whose leaves are `leaf(name)`."""
        return _unflatten(self._spec.trainable, map(leaf, self._spec.trainable.positions))

    def __eq__(self, other: object) -> bool:
        """Whether the structure and every number are the same."""
        return (
            isinstance(other, Registry)
            and self._spec == other._spec
            and all(map(np.array_equal, self._leaves, other._leaves))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unflatten, (self._spec, self._leaves)

    def __repr__(self) -> str:
        return display.registry_text(self.entries, self.arrays())

    def _repr_html_(self) -> str:
        return display.registry_html(self.entries, self.arrays())

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)


def _needs_a_mode(where: str) -> ValueError:
    return ValueError(
        "a layer that differs in training, such as Dropout or BatchNorm, got a bare Registry "
        f"{where}. State the mode: lj.apply(f, params, *args, key=key, training=True), or "
        "training=False for inference."
    )


@jax.custom_jvp
def _forbid_gradient(*weights: jax.Array) -> Any:
    """Compiles to nothing, but raises when any transform differentiates one of `weights`.

    That may happen long after this call. In `jax.grad(jax.jit(f))`, for example, `f` is traced
    first, and its tracers do not show that a gradient will follow.
    """
    return np.float32(0)


@functools.partial(_forbid_gradient.defjvp, symbolic_zeros=True)
def _forbid_gradient_jvp(weights: Any, tangents: Any) -> tuple[Any, Any]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in tangents):
        raise _needs_a_mode("whose weights are being differentiated")
    return _forbid_gradient(*weights), np.float32(0)


def initialize(
    parameters: Mapping[str, Parameter],
    key: KeyArray,
    dtype: DTypeLike | None,
    layout: str | None = None,
    mesh: MeshLike | None = None,
) -> Registry:
    """A Registry with a starting value for each declaration. See `Module.init`."""
    key, dtype = check_key(key), None if dtype is None else as_dtype(dtype)
    if dtype is not None and not is_inexact(dtype):
        raise TypeError(f"weights are initialised in a float dtype, not in {dtype}.")
    for name, declared in parameters.items():
        if not isinstance(declared, Parameter):
            raise TypeError(f"{name} must be an lj.Parameter, not {type(declared).__name__}.")
    layouts = new_layouts(mesh, {name: x.stored_shape for name, x in parameters.items()})
    if mesh is not None and any(x.explicit_axes for x in meshes_of(key)):
        key = jax.device_put(key, replicated(mesh_in(mesh)))
    pairs = []
    for name, declared in parameters.items():
        with in_place_of_ambient(mesh):
            x = declared.draw(key, name, dtype, layouts.get(name))
        pairs.append((declared.entry(name, x.dtype.name), x))
    return Registry.from_entries(pairs, layout)


def float_dtype_name(dtype: DTypeLike) -> str:
    if not is_float(dtype := as_dtype(dtype)):
        raise TypeError(f"weights convert to a float dtype, not to {dtype}.")
    return dtype.name


def _unflatten(spec: Spec, leaves: Iterable[Any]) -> Registry:
    registry = object.__new__(Registry)
    registry._spec, registry._leaves = spec, tuple(leaves)
    return registry


jax.tree_util.register_pytree_with_keys(
    Registry,
    lambda r: (tuple(zip(r._spec.key_paths, r._leaves, strict=True)), r._spec),
    _unflatten,
    lambda r: (r._leaves, r._spec),
)
