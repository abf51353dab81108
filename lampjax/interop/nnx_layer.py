"""A Flax NNX module as a layer.

NNX is imported in the functions, as with some versions of JAX it cannot be imported at all.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.core.keys import is_key
from lampjax.core.tracing import jaxprs
from lampjax.interop import bridge
from lampjax.params import Params


class NNXLayer(bridge.FlaxLayer):
    def __init__(self, module: Any) -> None:
        from flax import nnx

        graph, state = nnx.split(module)
        self.entries, slots = {}, []
        for name, variable, x in _arrays(state):
            if isinstance(variable, nnx.RngState):
                slots.append((name, x.shape, None if is_key(x) else x.dtype))
            else:
                self.entries[name] = bridge.declare(x, isinstance(variable, nnx.Param), value=x)
                slots.append((name, x.shape, x.dtype))
        self.nnx = _ModuleStructure(type(module), graph, jax.tree.structure(state), tuple(slots))

    def __call__(self, params: Params, *args: Any, method: str = "__call__", **kwargs: Any) -> Any:
        from flax import nnx

        def run(values: dict[str, Any], args: Any, kwargs: Any) -> Any:
            def call(keys: _Keys) -> Any:
                module = self.nnx(values, keys)
                self._set_mode(module, params)
                offered = bridge.mode_arguments(lambda: params.training)
                offered = {name: x for name, x in offered.items() if name not in vars(module)}
                offered["rngs"] = lambda: nnx.Rngs(keys.next())
                bound = getattr(module, method)
                positional, named = bridge.with_arguments(bound, args, kwargs, offered)
                return module, lambda: bound(*positional, **named)

            # A module can hold random streams and never draw from them. Request a key from the
            # forward pass only if the module does draw, so that inference needs no key.
            module, forward = call(keys := _Keys(jax.random.key(0)))
            if keys.count and _draws(lambda: call(_Keys(jax.random.key(0)))[1]()):
                module, forward = call(_Keys(params.next_key()))
            output = forward()
            after = _arrays(nnx.state(module)) if bridge.writes_state(params) else ()
            buffers = {name for name, x in self.entries.items() if x.kind == "buffer"}
            return output, {n: x for n, _, x in after if n in buffers and x is not values[n]}

        return self._run(params, self.nnx.kind, run, args, kwargs)

    def _set_mode(self, root: Any, params: Params) -> None:
        from flax import nnx

        for path, module in nnx.iter_graph(root):
            if not isinstance(module, nnx.Module) or bridge.never_drops(module):
                continue
            frozen = isinstance(module, nnx.BatchNorm) and self._statistics_frozen(params, path)
            for flag in bridge.MODE_FLAGS.keys() & vars(module).keys():
                setattr(module, flag, (not frozen and params.training) == bridge.MODE_FLAGS[flag])


@dataclasses.dataclass
class _Keys:
    key: jax.Array
    count: int = 0

    def next(self, shape: tuple[int, ...] = ()) -> jax.Array:
        self.count += 1
        key = jax.random.fold_in(self.key, self.count)
        return jax.random.split(key, math.prod(shape)).reshape(shape) if shape else key


@dataclasses.dataclass(frozen=True)
class _ModuleStructure:
    """The structure of an NNX module, without its arrays."""

    kind: type
    graph: Any = dataclasses.field(hash=False, repr=False)
    structure: Any = dataclasses.field(hash=False, repr=False)
    #: The name, shape and dtype (None for a random key) of each leaf of the state.
    slots: tuple[tuple[str, tuple[int, ...], Any], ...] = dataclasses.field(repr=False)

    def __call__(self, values: dict[str, Any], keys: _Keys) -> Any:
        """Builds a module that holds `values`, whose random streams start afresh from `keys`."""
        from flax import nnx

        def leaf(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
            if name in values:
                return values[name]
            return keys.next(shape) if dtype is None else jnp.zeros(shape, dtype)

        return nnx.merge(self.graph, self.structure.unflatten(leaf(*slot) for slot in self.slots))


def _arrays(state: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name, the Variable and the array of each leaf, in the order of the state's leaves."""
    from flax import nnx

    for path, variable in jax.tree.leaves_with_path(state, lambda x: isinstance(x, nnx.Variable)):
        for inner, x in jax.tree.leaves_with_path(variable):
            yield bridge.dotted(path + inner[1:]), variable, jnp.asarray(x)


def _draws(f: Any) -> bool:
    """Whether calling `f` draws any random numbers."""
    names = {eqn.primitive.name for eqn in jaxprs.equations(jaxprs.trace(f)[0])}
    return not names.isdisjoint({"random_bits", "random_gamma"})
