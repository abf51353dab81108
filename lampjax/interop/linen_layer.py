"""A Flax Linen module as a layer."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors, linen

from lampjax.core.convert import narrow_leaves
from lampjax.core.errors import ShapeError
from lampjax.core.storage import unwrap
from lampjax.interop import bridge
from lampjax.interop.pruning import run_for
from lampjax.params import Params, fields


class LinenLayer(bridge.FlaxLayer):
    def __init__(
        self, module: linen.Module, args: Any, kwargs: Any, variables: Mapping[str, Any] | None
    ) -> None:
        if module.scope is not None:
            module, bound = module.unbind()
            variables = bound if variables is None else variables
        self.linen = _Linen(module, *narrow_leaves(unwrap((args, kwargs))))
        shapes = self.linen.start[1]
        paths = jax.tree.leaves_with_path(shapes)
        if variables is None:
            starts: Any = [{"init": _VariableInit(self.linen, i)} for i in range(len(paths))]
        else:
            starts = [{"value": x} for x in _matching(variables, shapes)]
        # Drop the collection (such as "batch_stats") from a variable's name unless names would
        # clash, so that one glob freezes both the weights and the statistics of a layer.
        uses = collections.Counter(bridge.dotted(path[1:]) for path, _ in paths)
        self.entries = {}
        for (path, like), start in zip(paths, starts, strict=True):
            trained, name = path[0].key == "params", bridge.dotted(path[1:])
            name = name if trained or uses[name] == 1 else bridge.dotted(path)
            self.entries[name] = bridge.declare(like, trained, **start)

    def __call__(self, params: Params, *args: Any, **kwargs: Any) -> Any:
        structure: Any = jax.tree.structure(self.linen.start[1])

        def run(values: dict[str, Any], args: Any, kwargs: Any) -> Any:
            variables = structure.unflatten([values[name] for name in self.entries])
            state = [name for name in variables if name != "params" and bridge.writes_state(params)]
            output, changed = self._apply(params, variables, state, args, kwargs)
            after = structure.flatten_up_to(variables | linen.meta.unbox(changed))
            pairs = zip(self.entries, after, strict=True)
            return output, {name: x for name, x in pairs if x is not values[name]}

        return self._run(params, type(self.linen.module), run, args, kwargs)

    def _apply(
        self, params: Params, variables: Any, mutable: list[str], args: Any, kwargs: Any
    ) -> Any:
        frozen = functools.partial(self._statistics_frozen, params)
        mode = bridge.mode_arguments(lambda: params.training)
        module, args, kwargs = _in_mode(self.linen.module, mode, args, kwargs)
        # Flax reveals that a call needs a random stream only by raising, so retry with each stream
        # that it asks for.
        rngs: dict[str, jax.Array] = {}
        while True:
            try:
                with linen.intercept_methods(functools.partial(_intercept, mode, frozen)):
                    return module.apply(variables, *args, rngs=rngs, mutable=mutable, **kwargs)
            except errors.InvalidRngError as error:
                stream = re.search('needs PRNG for "(.*?)"', str(error))
                if stream is None or stream[1] in rngs:
                    raise
            rngs[stream[1]] = params.next_key()


_Mode = Mapping[str, Callable[[], Any]]
_Frozen = Callable[[tuple[str, ...]], bool]


def _in_mode(module: Any, mode: _Mode, args: Any, kwargs: Any) -> Any:
    """Sets each mode flag that the module has, as a field or as an argument of the called method.

    Returns the new module, args and kwargs.
    """
    if bridge.never_drops(module):
        mode = bridge.mode_arguments(lambda: False)
    own = {field.name for field in dataclasses.fields(module)} & mode.keys()
    method = kwargs.get("method") or "__call__"
    method = getattr(module, method if isinstance(method, str) else method.__name__)
    passed = {name: x for name, x in kwargs.items() if name != "method"}
    offered = {name: value for name, value in mode.items() if name not in own}
    args, passed = bridge.with_arguments(method, args, passed, offered)
    flags = {name: None if name in kwargs else mode[name]() for name in own}
    return module.clone(**flags), args, kwargs | passed


def _intercept(
    mode: _Mode, frozen: _Frozen, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Passes the mode to a Dropout or BatchNorm whose parent does not, as in linen.Sequential."""
    module = context.module
    if context.method_name != "__call__" or not isinstance(module, linen.Dropout | linen.BatchNorm):
        return call(*args, **kwargs)
    flag = "deterministic" if isinstance(module, linen.Dropout) else "use_running_average"
    if flag == "use_running_average" and frozen(module.path):
        # Mutating the module is safe, because Flax copied it for this call.
        object.__setattr__(module, flag, None)
        args, kwargs = args[:1], kwargs | {flag: True}
    elif getattr(module, flag) is None and len(args) < 2 and kwargs.get(flag) is None:
        kwargs = kwargs | {flag: bridge.never_drops(module) or mode[flag]()}
    return call(*args, **kwargs)


class _Linen:
    """A Linen module with its example inputs. Equal modules compare equal, whatever the inputs."""

    def __init__(self, module: linen.Module, args: Any, kwargs: Any) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs

    @functools.cached_property
    def start(self) -> tuple[Any, Any]:
        """The traced `init`, from a key to the starting variables, and the variables' shapes."""
        # In training mode, so that the variables which only training uses exist.
        mode = bridge.mode_arguments(lambda: True)
        module, args, kwargs = _in_mode(self.module, mode, self.args, self.kwargs)

        def init(key: jax.Array) -> Any:
            rngs = dict(zip(("params", "dropout"), jax.random.split(key), strict=True))
            with linen.intercept_methods(functools.partial(_intercept, mode, lambda _: False)):
                return _stored(module.init(rngs, *args, **kwargs))

        return jax.make_jaxpr(init, return_shape=True)(jax.random.key(0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Linen) and (
            self is other or _identity(self.module) == _identity(other.module)
        )

    def __hash__(self) -> int:
        return hash(type(self.module))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Linen, (self.module, self.args, self.kwargs)

    def __repr__(self) -> str:
        return type(self.module).__name__


def _identity(x: Any) -> Any:
    """Extends `fields.identity` to Linen modules, which are unhashable if they hold a list."""
    if not isinstance(x, linen.Module):
        return x
    values = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if f.name != "parent"}
    return type(x), fields.identity(jax.tree.map(_identity, values))


def _stored(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Plain dictionaries of arrays, without the collections that `sow` appends to on each call."""

    def sown(tree: Any) -> bool:
        return any(isinstance(x, tuple) for x in jax.tree.leaves(tree, lambda x: type(x) is tuple))

    plain: dict[str, Any] = linen.FrozenDict(linen.meta.unbox(dict(variables))).unfreeze()
    return {name: tree for name, tree in plain.items() if name == "params" or not sown(tree)}


def _matching(variables: Mapping[str, Any], shapes: Any) -> list[Any]:
    """The arrays of `variables`, which must have the names and shapes that the module declares."""
    given, wanted = (
        {bridge.dotted(path): x for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (_stored(variables), shapes)
    )
    differences = [f"{name} is missing" for name in wanted if name not in given]
    for name, x in given.items():
        if name not in wanted:
            differences.append(f"{name} is not the module's")
        elif x.shape != wanted[name].shape:
            differences.append(f"{name} has shape {x.shape} instead of {wanted[name].shape}")
    if differences:
        raise ShapeError(
            "from_flax: variables must be all that module.init gives, but "
            f"{'; '.join(differences)}."
        )
    return [given[name] for name in wanted]


@dataclasses.dataclass(frozen=True, repr=False)
class _VariableInit:
    """The init method of one variable, which runs only the part of `module.init` that it needs."""

    linen: _Linen
    index: int

    def __call__(self, key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
        return run_for([self.index], self.linen.start[0], [key])[0]

    def __repr__(self) -> str:
        return f"{self.linen}.init"
