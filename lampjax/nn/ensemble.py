"""Many models of one kind, side by side."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.autodiff.passes import reopening, state_of
from lampjax.autodiff.transforms import for_example
from lampjax.core.convert import narrow_leaves
from lampjax.core.shapes import at_least
from lampjax.core.types import PyTree
from lampjax.nn.repeat import Stacked
from lampjax.params import Module, Params, Registry, Scope
from lampjax.params.module import path_of


class Ensemble(Stacked):
    """Runs `n` copies of a model side by side, under one `vmap`.

    Each member has its own weights, random keys and Buffers.

    Args:
        model: The Module to copy.
        n: The number of members.
        split: Whether each member gets different data. The positional arguments of a call then have
            a leading axis of length `n`. By default all members get the same arguments.

    Attributes:
        model: The stacked model. Each of its entries has a further leading axis of length `n`.

    Raises:
        ValueError: If `model` has a sparse table.

    Examples:
        >>> ensemble = nn.Ensemble(nn.Linear(3, 2), 5)
        >>> params = ensemble.init(jax.random.key(0))
        >>> ensemble(params, np.ones((4, 3))).shape, ensemble.member(params, 0)["weight"].shape
        ((5, 4, 2), (3, 2))
    """

    def __init__(self, model: Module, n: int, *, split: bool = False) -> None:
        self.model, self.split = self._stacked_copy(model, n), bool(split)

    def __call__(self, params: Params, *args: Any, **kwargs: Any) -> PyTree:
        """Runs every member.

        Args:
            params: The Registry of the whole model, or the Scope of a pass.
            *args: The model's inputs. With `split`, each has a leading axis of length `n`.
            **kwargs: Keyword arguments, which are the same for all members.

        Returns:
            The model's output, in which each array has a further leading axis of length `n`.
        """
        state = state_of(params, "Ensemble")
        arrays = state.registry.arrays()
        names = [state.registry.entry(x).name for x in self.model.parameters().values()]

        def run_member(i: jax.Array, own: dict[str, jax.Array], parts: tuple[Any, ...]) -> Any:
            registry = state.registry.with_arrays(own)
            here = for_example(dataclasses.replace(state, registry=registry), i)
            first = here if isinstance(params, Scope) else registry
            out, writes = reopening(self.model)(first, *(parts or args), **kwargs)
            return out, writes[0] if writes else {}

        parts = narrow_leaves(args) if self.split else ()
        out, written = jax.vmap(run_member)(
            jnp.arange(self.n), {n: arrays[n] for n in names}, parts
        )
        if isinstance(params, Scope):
            params.commit(written)
        return out

    def member(self, params: Registry, i: int) -> Registry:
        """Extracts the values of one member.

        Args:
            params: The Registry of the ensemble, or of a model that contains it.
            i: The index of the member, from 0 to `n - 1`.

        Returns:
            A Registry for the model that the Ensemble was built from.

        Raises:
            IndexError: If `i` is `n` or more.
        """
        if at_least("a member's number", i, 0) >= self.n:
            raise IndexError(f"there is no member {i} among {self.n}.")
        own = params.under(path_of(self.model))
        pairs = zip(own.entries, own.arrays().values(), strict=True)
        return Registry.from_entries((e._replace(shape=e.shape[1:]), x[i]) for e, x in pairs)
