"""The compiled programs of generation: to read a source, to read prompts, and to add tokens.

The last two depend not on the length of a prompt or the number of new tokens, but on the room in
the cache. Prompts are read in a varying number of pieces of one size.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax import autodiff
from lampjax.core.bounds import check_index
from lampjax.core.convert import is_float, widened
from lampjax.core.errors import ShapeError
from lampjax.core.storage import unwrap
from lampjax.models.generation.options import Plan
from lampjax.models.generation.search import Progress
from lampjax.params import Registry
from lampjax.params.module import describe
from lampjax.params.sharding import in_place_of_ambient, mesh_under

if TYPE_CHECKING:
    from lampjax.models.generation.decoder import Decoder, EncoderDecoder

Tree = TypeVar("Tree")


class State(NamedTuple):
    """A row is one beam of one prompt."""

    #: How many tokens have been chosen, and each row's last, which the cache has yet to read.
    step: Array
    newest: Array
    cache: Any
    #: (rows, vocabulary): the tokens that each row has had, if repeating one is penalised.
    seen: Array | None
    #: For each row, whether its prompt is one token.
    is_alone: Array
    progress: Progress
    #: For each prompt, whether it and all of its logits were sound.
    is_finite: Array


def _inference(f: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`f(model, params, ...)` compiled, without dropout or gradients."""

    @functools.wraps(f)
    def run(model: "Decoder", params: Any, *args: Any) -> Any:
        bound = functools.partial(f, model)
        return unwrap(autodiff.apply(bound, params.freeze("*"), *args, training=False)[0])

    compiled = autodiff.jit(run, **options)

    def call(model: "Decoder", params: Any, *args: Any) -> Any:
        has_ambient = isinstance(params, Registry) and not jax.sharding.get_abstract_mesh().empty
        with in_place_of_ambient(mesh_under(params) if has_ambient else None):
            return compiled(model, params, *args)

    return call


@functools.partial(_inference, static_argnums=4)
def encode(
    model: "EncoderDecoder", params: Any, source: Array, mask: Array | None, opens: bool
) -> tuple[Any, Array | None]:
    """The context, and if it `opens`, the decoder's first tokens."""
    context, rows = model.context(params, source, mask), len(source)
    if not opens:
        return context, None
    ids = jnp.full((rows, 1), model.start_id)
    for token in model.rules.opening:
        if token is None:
            cache = model.init_cache(rows, ids.shape[1], _weights_dtype(params))
            real = jnp.ones(ids.shape, bool)
            logits = unwrap(model.next_logits(params, ids, cache, context, mask=real)[0])
            languages = jnp.array(model.rules.languages)
            new = languages[logits[:, languages].argmax(1, keepdims=True)]
        else:
            new = jnp.full((rows, 1), token)
        ids = jnp.concatenate([ids, new], 1)
    return context, ids


@functools.partial(_inference, static_argnums=6)
def start(
    model: "Decoder", params: Any, plan: Plan, context: Any, ids: Array, mask: Array, piece: int
) -> tuple[State, Any]:
    """The state after one new token, and the context for each row. `ids` are (batch, room)."""
    batch, room = ids.shape
    mask, valid = check_index(mask, 2, "generate", "mask value")
    real, lengths = mask == 1, mask.sum(1)
    # The real tokens are moved to end together, at the end of a piece.
    pieces = -(-lengths.max() // piece)
    places = jnp.where(real, pieces * piece - lengths[:, None] + real.cumsum(1) - 1, room)
    at = (jnp.arange(batch)[:, None], places)
    ids, real = (jnp.zeros_like(x).at[at].set(x, mode="drop") for x in (ids, real))

    def read(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        i, before, cache = state
        part, flags = (lax.dynamic_slice_in_dim(x, i * piece, piece, 1) for x in (ids, real))
        logits, cache = _decoded(model, params, part, cache, context, flags)
        return i + 1, logits.astype(before.dtype), cache

    dtype = _weights_dtype(params)
    cache = unwrap(model.init_cache(batch, room, dtype))
    logits = widened(jnp.zeros((batch, model.vocabulary), dtype))
    _, logits, cache = _while(lambda state: state[0] < pieces, read, (jnp.int32(0), logits, cache))

    seen = None
    if plan.repetition_penalty is not None:
        tokens = jnp.where(real, ids, model.vocabulary)
        seen = jnp.zeros(logits.shape, bool).at[at[0], tokens].set(True, mode="drop")
    each: Any = (logits, cache, seen, lengths == 1, context)
    if plan.search.width > 1:
        each = _rows(model, each, jnp.arange(batch).repeat(plan.search.width), batch)
    logits, cache, seen, is_alone, context = each
    progress = plan.search.start(batch, room, logits.dtype)
    state = State(jnp.int32(0), ids, cache, seen, is_alone, progress, valid.all(1) & (lengths > 0))
    return _chosen(model, plan, state, logits), context


def advance(
    model: "Decoder", params: Any, plan: Plan, context: Any, state: State, until: int
) -> State:
    """The state with `until` tokens, or fewer if every prompt is done. The old one is spent."""
    is_traced = isinstance(state.newest, jax.core.Tracer)
    return (_traceable if is_traced else _donating)(model, params, plan, context, state, until)


def _advance(
    model: "Decoder", params: Any, plan: Plan, context: Any, state: State, until: Array
) -> State:
    def step(state: State) -> State:
        ids, real = state.newest[:, None], jnp.ones((len(state.newest), 1), bool)
        logits, cache = _decoded(model, params, ids, state.cache, context, real)
        return _chosen(model, plan, state._replace(cache=cache), logits)

    return _while(lambda state: (state.step < until) & ~state.progress.done.all(), step, state)


_traceable, _donating = _inference(_advance), _inference(_advance, donate_argnums=4)


def _decoded(
    model: "Decoder", params: Any, ids: Array, cache: Any, context: Any, real: Array
) -> tuple[Array, Any]:
    logits, after = unwrap(model.next_logits(params, ids, cache, *context, mask=real))
    if logits.shape != (len(ids), model.vocabulary):
        raise ShapeError(
            f"{describe(model)}.decode must give logits (batch, time, {model.vocabulary}), but at "
            f"the last of ids {ids.shape} they have shape {logits.shape}."
        )
    return widened(logits), jax.tree.map(jnp.astype, after, jax.tree.map(jnp.result_type, cache))


def _chosen(model: "Decoder", plan: Plan, state: State, logits: Array) -> State:
    sound = jnp.isfinite(logits.max(1)) & ~jnp.isnan(logits).any(1)
    is_finite = state.is_finite & (
        state.progress.done | sound.reshape(-1, plan.search.width).all(1)
    )
    scores, cache, seen = plan.search.scores(logits), state.cache, state.seen
    if seen is not None and (penalty := plan.repetition_penalty) is not None:
        scores = jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)
    is_last = state.step + 1 == plan.new_tokens
    scores = model.rules.applied(scores, state.step, is_last, state.is_alone)
    progress, tokens, parents = plan.search.choose(state.progress, scores, state.step, is_last)
    if parents is not None:
        cache, seen = _rows(model, (cache, seen), parents, len(parents))
    if seen is not None:
        seen = seen.at[jnp.arange(len(tokens)), tokens].set(True)
    return State(state.step + 1, tokens, cache, seen, state.is_alone, progress, is_finite)


def _rows(model: "Decoder", tree: Tree, order: Array, rows: int) -> Tree:
    def take(x: Array) -> Array:
        if jnp.ndim(x) and len(x) != rows:
            raise ShapeError(
                f"beams reorder the cache of {describe(model)}, so each of its arrays must be a "
                f"scalar or have the batch of {rows} first, but one has shape {x.shape}."
            )
        return x[order] if jnp.ndim(x) else x

    return jax.tree.map(take, tree)


def _while(go_on: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """XLA reshapes axes of length 1 away by itself, and then copies the cache at every step."""
    shapes = [jnp.shape(x) for x in jax.tree.leaves(state)]

    def squeezed(state: Tree) -> Tree:
        return jax.tree.map(jnp.squeeze, state)

    def whole(state: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, [*map(jnp.reshape, leaves, shapes)])

    return whole(
        lax.while_loop(
            lambda x: go_on(whole(x)), lambda x: squeezed(step(whole(x))), squeezed(state)
        )
    )


def _weights_dtype(params: Any) -> jnp.dtype:
    """That of the largest weight, so that small float32 ones beside half precision do not count."""
    floats = [x for x in params.values() if is_float(x.dtype)]
    return max(floats, key=lambda x: x.size).dtype if floats else jnp.dtype("float32")
