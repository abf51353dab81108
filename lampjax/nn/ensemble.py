"""Many models of one kind, side by side."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.autodiff.passes import reopening, state_of
from lampjax.autodiff.transforms import for_example
from lampjax.core.convert import narrow_leaves
from lampjax.core.shapes import at_least
from lampjax.nn.repeat import Stacked
from lampjax.params import Module, Params, Registry, Scope
from lampjax.params.module import path_of


class Ensemble(Stacked):
    """`n` members like `model`, each with its own weights, keys and Buffers, under one `vmap`.

    All get the same arguments, and the output gains a leading axis. With `split`, the positional
    arguments have that axis too, and each member gets its own part.

    >>> ensemble = nn.Ensemble(nn.Linear(3, 2), 5)
    >>> params = ensemble.init(jax.random.key(0))
    >>> ensemble(params, np.ones((4, 3))).shape, ensemble.member(params, 0)["weight"].shape
    ((5, 4, 2), (3, 2))
    """

    def __init__(self, model: Module, n: int, *, split: bool = False) -> None:
        self.model, self.split = self._stacking(model, n), bool(split)

    def __call__(self, params: Params, *args: Any, **kwargs: Any) -> Any:
        state = state_of(params, "Ensemble")
        arrays = state.registry.arrays()
        names = [state.registry.entry(x).name for x in self.model.parameters().values()]

        def one(i: jax.Array, own: dict[str, jax.Array], parts: tuple[Any, ...]) -> Any:
            registry = state.registry.with_arrays(own)
            here = for_example(dataclasses.replace(state, registry=registry), i)
            first = here if isinstance(params, Scope) else registry
            out, writes = reopening(self.model)(first, *(parts or args), **kwargs)
            return out, writes[0] if writes else {}

        parts = narrow_leaves(args) if self.split else ()
        out, written = jax.vmap(one)(jnp.arange(self.n), {n: arrays[n] for n in names}, parts)
        if isinstance(params, Scope):
            params.commit(written)
        return out

    def member(self, params: Registry, i: int) -> Registry:
        """The values of member `i`, as a Registry for the model that the Ensemble was given."""
        if at_least("a member's number", i, 0) >= self.n:
            raise IndexError(f"there is no member {i} among {self.n}.")
        own = params.under(path_of(self.model))
        pairs = zip(own.entries, own.arrays().values(), strict=True)
        return Registry.from_entries((e._replace(shape=e.shape[1:]), x[i]) for e, x in pairs)
