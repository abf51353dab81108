"""Generating tokens: the prompt in one pass, then one compiled loop over a cache."""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lampjax import autodiff
from lampjax.core.bounds import check_index, poison
from lampjax.core.convert import widened
from lampjax.core.errors import NonFiniteError
from lampjax.core.keys import check_key
from lampjax.params import Params
from lampjax.variable import Variable

if TYPE_CHECKING:
    from lampjax.models.decoder import GPT2


def positions_of(real: Array) -> Array:
    """Each token's place among the real tokens of its sequence."""
    return jnp.maximum(real.cumsum(-1) - 1, 0)


def generate(
    model: "GPT2",
    params: Params,
    ids: Variable,
    mask: Variable | None,
    count: int,
    key: Array | None,
    temperature: float | None,
    top_k: int | None,
    stop_id: int | None,
) -> Variable:
    """`GPT2.generate`, once the sizes have been checked."""
    key = None if key is None else check_key(key)
    samples = temperature is not None or top_k is not None
    temperature = 1.0 if temperature is None else temperature
    if not isinstance(temperature, jax.core.Tracer):
        temperature = float(temperature)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, but is {temperature}.")
        samples &= temperature > 0
    if key is None and samples and top_k != 1:
        raise ValueError(
            "temperature and top_k are for sampling, which needs key=jax.random.key(...). For the "
            "likeliest tokens, leave them out."
        )
    if count == 0:
        return ids
    real = None if mask is None else mask.value
    tokens, sound = _compiled(
        model, params, ids.value, real, key, temperature, stop_id, count=count, top_k=top_k
    )
    if not isinstance(sound, jax.core.Tracer) and not sound:
        raise NonFiniteError(
            "generate met logits that are NaN or infinite, or a prompt that is all padding. "
            "lj.explain(model, params, ids) names the op where a non-finite value begins."
        )
    return Variable(tokens)


@functools.partial(autodiff.jit, static_argnames=("count", "top_k"))
def _compiled(
    model: "GPT2",
    params: Any,
    ids: Array,
    mask: Array | None,
    *args: Any,
    count: int,
    top_k: int | None,
) -> tuple[Array, Array]:
    # XLA reshapes batch axes of length 1 away by itself, and then copies the cache at every step.
    lone = [axis for axis, size in enumerate(ids.shape[:-1]) if size == 1]
    prompts = ids.squeeze(lone), None if mask is None else mask.squeeze(lone)
    run = functools.partial(_continue, model, count, top_k)
    tokens, sound = autodiff.apply(run, params.freeze("*"), *prompts, *args, training=False)[0]
    return jnp.expand_dims(tokens, lone), sound


def _continue(
    model: "GPT2",
    count: int,
    top_k: int | None,
    params: Params,
    ids: Array,
    mask: Array | None,
    key: Array | None,
    temperature: Array,
    stop_id: Array | None,
) -> tuple[Array, Array]:
    batch, prompt = ids.shape[:-1], ids.shape[-1]
    sound = jnp.ones(batch, bool)
    if mask is not None:
        mask, valid = check_index(mask, 2, "generate", "mask value")
        sound, mask = valid.all(-1) & mask.any(-1), mask == 1

    dtype = params[model.positions.weight].dtype
    cache = model.init_cache(batch, prompt + count - 1, dtype)
    features, cache = model.advance(params, ids, cache, mask)
    if mask is None:
        features = features[..., -1:, :]
    else:
        last_real = prompt - 1 - mask[..., ::-1].argmax(-1)
        features = Variable(jnp.take_along_axis(features.value, last_real[..., None, None], -2))

    def chosen(i: Any, features: Variable, done: Array, sound: Array) -> tuple[Array, Array, Array]:
        logits = widened(model.logits(params, features).value[..., 0, :])
        token = _choose(
            logits, key if key is None else jax.random.fold_in(key, i), temperature, top_k
        )
        sound &= done | jnp.isfinite(logits.max(-1)) & ~jnp.isnan(logits).any(-1)
        if stop_id is not None:
            token = jnp.where(done, stop_id, token)
            done = token == stop_id
        return token, done, sound

    def step(state: Any) -> Any:
        i, tokens, cache, done, sound = state
        newest = lax.dynamic_slice_in_dim(tokens, i - 1, 1, len(batch))
        features, cache = model.advance(params, newest, cache)
        token, done, sound = chosen(i, features, done, sound)
        return i + 1, tokens.at[..., i].set(token), cache, done, sound

    token, done, sound = chosen(0, features, jnp.zeros(batch, bool), sound)
    tokens = jnp.full((*batch, count), 0 if stop_id is None else stop_id, int).at[..., 0].set(token)
    _, tokens, _, _, sound = lax.while_loop(
        lambda state: (state[0] < count) & ~state[3].all(), step, (1, tokens, cache, done, sound)
    )
    return jnp.concatenate([ids.astype(int), poison(tokens, sound[..., None])], -1), sound.all()


def _choose(logits: Array, key: Array | None, temperature: Array, top_k: int | None) -> Array:
    if key is None:
        return logits.argmax(-1)
    logits, tokens = (logits, None) if top_k is None else lax.top_k(logits, top_k)
    # Scaling the noise rather than dividing the logits keeps a temperature of 0 well defined.
    drawn = (logits + temperature * jax.random.gumbel(key, logits.shape, logits.dtype)).argmax(-1)
    return drawn if tokens is None else jnp.take_along_axis(tokens, drawn[..., None], -1)[..., 0]
