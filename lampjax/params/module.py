"""The Module: an immutable description of a model, which names its Parameters."""

import abc
import copy
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax
from jax.typing import DTypeLike

from lampjax.core import context
from lampjax.core.keys import check_key
from lampjax.core.shapes import Shape
from lampjax.core.types import KeyArray
from lampjax.params import display, fields
from lampjax.params.functions import held_by, is_of_a_library, portable
from lampjax.params.globs import matching
from lampjax.params.parameter import Parameter
from lampjax.params.registry import Registry, initialize
from lampjax.params.scope import Scope
from lampjax.params.sharding import MeshLike
from lampjax.params.spec import layout_of, stacked_axes

M = TypeVar("M")
_OWN_FIELDS = ("_lj_fields", "_lj_path", "_lj_token")


class _FreezesAfterInit(abc.ABCMeta):
    """Names a Module's Parameters and freezes it, once its outermost `__init__` has returned."""

    def __call__(cls: type[M], *args: Any, **kwargs: Any) -> M:
        if dataclasses.is_dataclass(cls) and cls.__eq__ is not Module.__eq__:
            # A dataclass compares only its declared fields, so two different layers could be equal,
            # and share compiled code.
            for name in ("__eq__", "__hash__"):
                setattr(cls, name, getattr(Module, name))
        module = abc.ABCMeta.__call__(cls, *args, **kwargs)
        names = tuple(vars(module))
        vars(module).update(_lj_fields=names, _lj_path="", _lj_token=object())
        _make_root(module)
        return module

    @property
    def __signature__(cls) -> inspect.Signature:
        init = cls.__init__  # type: ignore[misc]
        found = [] if init is object.__init__ else inspect.signature(init).parameters.values()
        return inspect.Signature(list(found)[1:])


class Module(metaclass=_FreezesAfterInit):
    """The base class of every model and layer.

    Assign Parameters and sub-modules as attributes in `__init__`, alone or inside lists, tuples,
    dicts and dataclasses. Each Parameter is named by its path, such as
    `blocks.0.attn.query.weight`. Then define `__call__(self, params, ...)`, and read a weight there
    as `params[self.weight]`. A Module holds no trained values. They are in the Registry from
    [`init`][lj.Module.init], and every sub-module is called with that same, whole Registry.

    - A Module is frozen when its outermost `__init__` ends, and so are its lists and dicts.
    - It pickles, and compares by structure. Equal models share compiled code. Functions compare by
      identity, so define an activation outside `__init__`, not as a lambda in it.
    - It owns copies of its children. Call `model.encoder`, not the object that you passed in.
    - An object that is used in two places has one set of weights, under its first name. So
      `[layer] * 3` is one layer used three times, and `copy.deepcopy(layer)` is an independent one.

    Raises:
        TypeError: If a field holds a Registry or an unhashable object that could change, or if
            layers are kept in a set, a generator or an array.
        AttributeError: If a field is assigned after `__init__` has ended.

    Examples:
        >>> class Scale(lj.Module):
        ...     def __init__(self):
        ...         self.gain = lj.Parameter((2,), init=lj.init.constant(3.0))
        ...     def __call__(self, params, x):
        ...         return params[self.gain] * x
        >>> model = Scale()
        >>> model(model.init(jax.random.key(0)), 2.0)
        Variable([6., 6.], dtype=float32)
    """

    #: The name of a field that is left out of its children's paths. nn.Sequential uses this so that
    #: a weight is named `0.weight` and not `layers.0.weight`.
    _unnamed_field: ClassVar[str | None] = None
    #: A transform of `__call__`, such as gradient checkpointing. See `transformed`.
    _lj_transform: Callable[[Any], Any] | None = None
    #: The names of the attributes that `__init__` assigned.
    _lj_fields: tuple[str, ...]
    #: The module's dotted name in its model.
    _lj_path: str
    #: Shared by all copies of one module, so that a layer used in two places stays tied.
    _lj_token: object

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_static(cls)
        if inspect.isfunction(call := vars(cls).get("__call__")):
            cls.__call__ = _observed(call)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: object) -> None:
        if "_lj_fields" in vars(self):
            repair = "Keep state in an lj.Buffer"
            if isinstance(value, Parameter):
                repair = (
                    "To tie weights, use one layer twice, or read its Parameter in __call__: "
                    "x @ params[self.a.weight].T. An Embedding has attend for that"
                )
            raise AttributeError(
                f"{describe(self)} is frozen, so {name} cannot be set. {repair}; for another "
                "architecture, build a new model or use model.replace."
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)
        super().__delattr__(name)

    def parameters(self) -> dict[str, Parameter]:
        """Lists the model's declarations. Their values are in the Registry.

        Returns:
            Each Parameter and Buffer by its full name, in the order in which they were assigned. A
            tied Parameter appears once, under its first name.

        Examples:
            >>> nn.Linear(3, 2).parameters()["weight"].shape
            (3, 2)
        """
        return dict(self._lj_parameters)

    @functools.cached_property
    def _lj_parameters(self) -> dict[str, Parameter]:
        return {x.name: x for _, x in walk(self) if isinstance(x, Parameter) and x.name}

    def init(
        self, key: KeyArray, dtype: DTypeLike | None = None, *, mesh: MeshLike | None = None
    ) -> Registry:
        """Makes the starting values of all the model's Parameters and Buffers.

        Each value depends only on `key` and the Parameter's name, so adding a layer leaves the
        other values as they were. Call this as it is: under `jax.jit` it takes longer to compile.

        Args:
            key: A random key, such as `jax.random.key(0)`.
            dtype: The float dtype of the entries that declare none of their own. None is float32,
                except that a float64 `value` stays float64 in x64 mode. A complex start stays
                complex.
            mesh: A `jax.sharding.Mesh` or an [`lj.Sharding`][lj.Sharding]. The values are then made
                directly in their shards, so that no device holds the whole model. On a plain mesh,
                each is split along its longest axis that divides by the number of devices.

        Returns:
            The Registry to call the model with.

        Raises:
            TypeError: If `key` is not one random key, or `dtype` is not a float dtype.

        Examples:
            >>> list(nn.Linear(3, 2).init(jax.random.key(0)))
            ['bias', 'weight']
        """
        declared = self.parameters()
        layout = next((parameter.layout for parameter in declared.values()), None)
        return initialize(declared, key, dtype, layout, mesh)

    def reinit(self, params: Registry, key: KeyArray, *globs: str) -> Registry:
        """Draws new starting values for some entries, such as a head that is to be trained afresh.

        Args:
            params: This model's Registry.
            key: A random key.
            *globs: One or more patterns of names, such as `"head.*"`. A `*` also matches dots.

        Returns:
            `params` with new values for the matching entries, which keep their dtypes, frozen flags
            and shardings.

        Raises:
            KeyError: If a pattern matches nothing, or `params` belongs to another model.
        """
        declared, key = self.parameters(), check_key(key)
        arrays = params.arrays()

        def fresh(name: str) -> jax.Array:
            dtype, old = params.entry(declared[name]).dtype, arrays[name]
            is_placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", False)
            new = declared[name].draw(key, name, dtype)
            return jax.device_put(new, old.sharding) if is_placed else new

        return params.set({name: fresh(name) for name in matching(globs, declared)})

    def replace(
        self, glob: str | Sequence[str], *more: Any, fn: Callable[[Any], Any] | None = None
    ) -> Self:
        """Makes a new model in which each matching sub-module is replaced by `fn(sub_module)`.

        Call it as `model.replace("blocks.*", fn)`, with the patterns first and the function last.
        If a module and one inside it both match, only the outer one is passed to `fn`. Tied layers
        stay tied. If the new model has other names or shapes, it needs a new Registry: move the old
        values into that with [`merge`][lj.Registry.merge].

        Args:
            glob: A pattern of the sub-modules' paths, or a list of patterns. A `*` also matches
                dots.
            *more: Any further patterns, and then the function, unless that is given as `fn=`.
            fn: A function from the old sub-module to its replacement. To wrap a layer, return a
                Module that holds it, as `nn.Sequential(layer, f)` and `lj.remat(layer)` do.

        Returns:
            The new model. This one is unchanged.

        Raises:
            KeyError: If a pattern matches no sub-module.
            TypeError: If a replacement is not callable, or holds the old layer inside a plain
                function, where the model could not find its weights.

        Warns:
            UserWarning: If any other plain function takes the place of a layer that had weights.

        Examples:
            >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
            >>> model.replace("1", lambda old: nn.Linear(8, 5)).parameters()["1.weight"].shape
            (8, 5)
        """
        if fn is None and more:
            more, fn = more[:-1], more[-1]
        if not callable(fn):
            raise TypeError(f"replace takes patterns and then a function, but got {fn!r}.")
        globs = [*(glob if isinstance(glob, list | tuple) else [glob]), *more]
        below = {path: x for path, x in walk(self) if isinstance(x, Module)}
        chosen = {below[path]._lj_token for path in matching(globs, below, "sub-module")}
        done: dict[object, Any] = {}

        def rebuild(x: Module, path: str, stack: Shape) -> Any:
            inside = stack + x._stack()
            return _remade(x, path, lambda child, at: swap(child, at, inside))

        def swap(x: Any, path: str, stack: Shape) -> Any:
            if not isinstance(x, Module):
                return x
            if (token := x._lj_token) not in done:
                done[token] = (
                    _replaced(x, fn, stack) if token in chosen else rebuild(x, path, stack)
                )
            return done[token]

        return _make_root(rebuild(self, self._lj_path, ()))

    def _stack(self) -> Shape:
        """The leading axes that this module adds to the entries below it, as nn.Repeat does."""
        return ()

    @functools.cached_property
    def _lj_identity(self) -> tuple[int, Hashable]:
        identity = (type(self), self._lj_path, fields.identity(fields_of(self)))
        return hash(identity), identity

    @functools.cached_property
    def _lj_architecture(self) -> Hashable | None:
        numbers: dict[object, int] = {}
        code: list[Any] = []

        def nameless(x: Any, path: str) -> Any:
            if isinstance(x, Module):
                code.append(type(x))
                return type(x), _mapped_fields(x, path, nameless)
            if isinstance(x, Parameter):
                return numbers.setdefault(x.token, len(numbers)), x.shape, x.stack
            code.append(x)
            return x

        found = fields.identity(nameless(self, ""))
        return found if all(map(is_of_a_library, filter(callable, held_by(code)))) else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Module) and self._lj_identity == other._lj_identity

    def __hash__(self) -> int:
        return self._lj_identity[0]

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        vars(new).update({name: vars(self)[name] for name in (*self._lj_fields, *_OWN_FIELDS)})
        return new

    def __getstate__(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in _OWN_FIELDS}
        return _mapped_fields(self, "", lambda x, _: portable(x)) | own

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An independent layer, as if built alone: it shares no entry with the original."""
        new = memo[id(self)] = object.__new__(type(self))
        vars(new).update(copy.deepcopy(self.__getstate__(), memo))
        return _make_root(new)

    def __repr__(self) -> str:
        return display.module_text(self)

    def _repr_html_(self) -> str:
        return display.module_html(self)


def path_of(module: Module) -> str:
    """The module's dotted name in its model; empty for the model itself."""
    return module._lj_path


def describe(module: Module) -> str:
    """The module as error messages name it, such as `encoder.0 (Linear)`."""
    path, kind = vars(module).get("_lj_path"), type(module).__name__
    return f"{path} ({kind})" if path else kind


def architecture_of(module: Module) -> Hashable | None:
    """A key that is equal for modules that compute the same function of their own entries.

    The entries' names do not count, so equal blocks of a model can share one trace. The key is None
    for a module that holds a user's code, which might read other entries or have side effects.
    """
    return module._lj_architecture


def fields_of(module: Module) -> dict[str, Any]:
    """The attributes that the module's `__init__` assigned, by name."""
    return {name: vars(module)[name] for name in module._lj_fields}


def children(module: Module, path: str | None = None) -> list[tuple[str, Module | Parameter]]:
    """The modules and Parameters directly inside `module`, with their paths."""
    found: list[tuple[str, Module | Parameter]] = []

    def note(x: Any, at: str) -> Any:
        if isinstance(x, Module | Parameter):
            found.append((at, x))
        return x

    _mapped_fields(module, module._lj_path if path is None else path, note)
    return found


def walk(module: Module, path: str | None = None) -> Iterator[tuple[str, Module | Parameter]]:
    """Yields every module and Parameter below `module`, with its path.

    A tied module or Parameter is yielded once for each place where it is used.
    """
    for at, child in children(module, path):
        yield at, child
        if isinstance(child, Module):
            yield from walk(child, at)


def map_parameters(module: Module, fn: Callable[[Any], Any], kind: type = Parameter) -> Any:
    """A copy of `module` in which `fn` has replaced each Parameter, or each part of type `kind`."""
    tokens: dict[object, object] = {}  # A layer that is used twice stays one layer.

    def leaf(x: Any, path: str) -> Any:
        if isinstance(x, kind):
            return fn(x)
        if isinstance(x, Module):
            return _remade(x, path, leaf, tokens.setdefault(x._lj_token, object()))
        return x

    return _make_root(leaf(module, ""))


def with_fields(module: Module, **values: Any) -> Any:
    """A copy of `module` with the given fields changed or added."""
    new = copy.copy(module)
    names = tuple(dict.fromkeys((*module._lj_fields, *values)))
    vars(new).update(values, _lj_fields=names, _lj_token=object())
    return _make_root(new)


def transformed(module: M, transform: Callable[[Any], Any]) -> M:
    """A copy of `module`, with the same entries, whose `__call__` goes through `transform`."""
    new: Any = copy.copy(module)
    names = tuple(dict.fromkeys((*new._lj_fields, "_lj_transform")))
    vars(new).update(_lj_transform=transform, _lj_fields=names, _lj_token=object())
    return new


def _replaced(module: Module, fn: Callable[[Any], Any], stack: Shape) -> Any:
    """Calls `fn(module)` for `Module.replace`, and checks the result.

    `stack` has the leading axes that enclosing `nn.Repeat`s add. These axes are removed before the
    call, so that `fn` gets a single layer, and are then added to the replacement.
    """
    given = module
    if stack:
        given = map_parameters(module, lambda x: x.changed(stack=x.stack[len(stack) :]))
    new = fn(given)
    _check_for_lost_entries(given, new)
    if not isinstance(new, Module):
        if not callable(new):
            raise TypeError(f"replace needs a layer for {describe(module)}, but fn gave {new!r}.")
        return new
    return map_parameters(new, lambda x: x.changed(stack=stack + x.stack)) if stack else new


def _check_for_lost_entries(old: Module, new: object) -> None:
    """Raises or warns if the replacement `new` seems to drop Parameters of `old` by accident.

    A model finds its Parameters in the fields of its modules, and cannot see inside a function.
    """
    entries = {x.token: x.name for _, x in walk(old) if isinstance(x, Parameter)}
    parts = [new]
    if isinstance(new, Module):
        for _, x in walk(new):
            if isinstance(x, Parameter):
                entries.pop(x.token, None)
        modules = (new, *(x for _, x in walk(new) if isinstance(x, Module)))
        parts = jax.tree.leaves([*map(fields_of, modules)])
    if not entries or not callable(new):
        return
    names = [*map(str, entries.values())]
    listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    layers = {id(old), *(id(x) for _, x in walk(old))}
    if any(id(x) in layers for x in held_by([*filter(callable, parts)])):
        raise TypeError(
            f"replace would lose {listed}: the replacement of {describe(old)} holds that layer "
            "inside a function, where the model cannot find its weights. Keep the layer as a field "
            "of a Module, as nn.Sequential(layer, f) and lj.remat(layer) do."
        )
    if not isinstance(new, Module):
        warnings.warn(
            f"replace drops {listed}, because it puts a plain function in place of "
            f"{describe(old)}. If that is meant, wrap the function: nn.Sequential(f).",
            stacklevel=2,
        )


def _mapped_fields(module: Module, path: str, leaf: Callable[[Any, str], Any]) -> dict[str, Any]:
    """The module's fields, with each leaf `x` replaced by `leaf(x, path_of_x)`."""
    return {
        name: fields.rebuilt(
            value, path if name == module._unnamed_field else fields.join(path, name), leaf
        )
        for name, value in fields_of(module).items()
    }


def _remade(module: Any, path: str, leaf: Callable[[Any, str], Any], token: object = None) -> Any:
    """A copy of `module` at `path`, with its fields mapped by `leaf`.

    The copy is tied to the modules that have `token`. By default it is tied to none.
    """
    new = object.__new__(type(module))
    vars(new).update(_mapped_fields(module, path, leaf))
    vars(new).update(_lj_fields=module._lj_fields, _lj_path=path, _lj_token=token or object())
    return new


def _make_root(root: Any) -> Any:
    """Makes `root` the top-level module of a model, in place, and returns it.

    `root` gets its own copy of every module and Parameter below it. Each copy is named by its path
    from `root`, and each Parameter gets the digest of the model's layout.
    """
    first: dict[object, tuple[str, Parameter]] = {}
    for path, x in walk(root, ""):
        if isinstance(x, Parameter):
            name, tied = first.setdefault(x.token, (path, x))
            if tied.stack != x.stack:
                raise ValueError(
                    f"{name} and {path} are one Parameter, but nn.Repeat stacks them differently. "
                    "Use copy.deepcopy(layer) for an independent layer."
                )
    names = [name for name, _ in first.values()]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"two Parameters of {describe(root)} are both named {twice!r}.")
    layout = layout_of((name, x.stored_shape) for name, x in first.values())
    if stacked := {name: len(x.stack) for name, x in first.values() if x.stack}:
        stacked_axes[layout] = stacked
    named = {token: x.changed(name=name, layout=layout) for token, (name, x) in first.items()}

    def adopt(x: Any, path: str) -> Any:
        if isinstance(x, Module):
            return _remade(x, path, adopt, x._lj_token)
        if isinstance(x, Registry):
            raise TypeError(
                f"the field {path} holds a Registry, but a Module holds no weights. Pass the "
                "Registry as an argument, or keep its model as a field and move the values in: "
                "model.init(key).merge(values, at=field_name)."
            )
        return named[x.token] if isinstance(x, Parameter) else fields.immutable_leaf(x, path)

    vars(root).update(_mapped_fields(root, "", adopt), _lj_path="")
    for cached in ("_lj_identity", "_lj_architecture", "_lj_parameters"):
        vars(root).pop(cached, None)
    return root


def _observed(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a Module's `__call__` with what every layer's call needs.

    The wrapper applies the module's transform, if any. It runs the call through the context's
    observer, or else in a `jax.named_scope`, and adds the layer's name to errors.
    """
    takes_params = call.__code__.co_varnames[1:2] == ("params",)

    @functools.wraps(call)
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        observer, run = context.current().observer, call
        try:
            # A call through `super()` is part of the subclass's call.
            if type(self).__call__ is not observed:
                return call(self, *args, **kwargs)
            if self._lj_transform is not None:
                run = self._lj_transform(call)
            if observer is None:
                with jax.named_scope(self._lj_path or type(self).__name__):
                    return run(self, *args, **kwargs)
            return observer.layer(self, lambda: run(self, *args, **kwargs))
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            name = describe(self)
            if takes_params and args and not isinstance(args[0], Registry | Scope):
                repair = " For a dict of weights by name, pass lj.Registry(weights)."
                raise TypeError(
                    f"{name} is called as model(params, ...), with the Registry from model.init or "
                    f"state.params first, but got {type(args[0]).__name__}."
                    + (repair if isinstance(args[0], dict) else "")
                ) from None
            if path_of(self) and not hasattr(error, "__notes__") and name not in str(error):
                error.add_note(f"in the layer {name}")
            raise

    return observed
