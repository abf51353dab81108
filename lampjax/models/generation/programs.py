"""The compiled programs of generation. None depends on the length of a prompt or of its answer.

- `empty` makes the caches.
- `encode` runs the encoder of an encoder-decoder.
- `read` reads a few prompts into the small cache, one fixed-size piece at a time.
- `admit` copies them into free slots of the large cache, and chooses their first tokens.
- `step` adds a token in every slot, and `steps` does so in a loop.

The exception is `whole`, which generates one batch from start to end, for use under `jit`.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from lampjax import autodiff
from lampjax.autodiff.audit import auditing
from lampjax.core import context as ambient
from lampjax.core import devices
from lampjax.core.bounds import Faults, check_index, checked_jit, poison
from lampjax.core.convert import is_float, widened
from lampjax.core.errors import ShapeError
from lampjax.core.storage import unwrap
from lampjax.core.tuning import TunedJit
from lampjax.core.types import PyTree
from lampjax.models.generation.layout import CacheLayout
from lampjax.models.generation.plan import Plan
from lampjax.models.generation.search import Texts, where_rows
from lampjax.ops.cache import cpu_skips_empty_slots, written_at
from lampjax.params import Params, Registry
from lampjax.params.module import architecture_of, describe

if TYPE_CHECKING:
    from lampjax.models.generation.decoder import Decoder

Tree = TypeVar("Tree")


class Setup(NamedTuple):
    """What the programs are compiled for. It is their static first argument."""

    model: "Decoder"
    layout: CacheLayout
    #: Whether each row of the large cache is a separate cache of batch size 1, decoded under
    #: `vmap`. This lets a scalar in the cache, such as a position, differ between rows.
    maps_rows: bool = False


class _Program:
    """Compiles `f(setup, ...)`. A call returns the result, and its `Faults` or None."""

    def __init__(self, f: Callable[..., Any], donated: tuple[int, ...] = ()) -> None:
        @functools.wraps(f)
        def on_its_mesh(setup: Setup, *args: Any) -> Any:
            with ambient.changed(model_axes=tuple(sorted(setup.layout.weight_axes))):
                return f(setup, *args)

        @functools.wraps(f)
        def unchecked(*args: Any) -> tuple[Any, None]:
            return on_its_mesh(*args), None

        options: dict[str, Any] = {"static_argnums": 0, "donate_argnums": donated}
        self._checked = checked_jit(auditing(on_its_mesh), **options).deferred
        self._unchecked = TunedJit(unchecked, **options)

    def for_model(self, model: "Decoder") -> TunedJit:
        """The program to run. lampjax's own models skip the checks, which are slow to trace.

        Their ids are checked on the host instead.
        """
        return self._checked if architecture_of(model) is None else self._unchecked

    def __call__(self, setup: Setup, *args: Any) -> tuple[Any, Faults | None]:
        return self.for_model(setup.model)(setup, *args)


def _inference(f: Callable[..., Any], params: PyTree, *args: Any, **kwargs: Any) -> Any:
    """`f(params, ...)` without dropout or gradients, as bare arrays."""
    return unwrap(autodiff.apply(f, params.freeze("*"), *args, training=False, **kwargs)[0])


def weights_dtype(params: Params) -> jnp.dtype:
    """The dtype of the largest weight, so that a half-precision model may have float32 norms."""
    floats = [x for x in jax.tree.leaves(params) if is_float(x.dtype)]
    return max(floats, key=lambda x: x.size).dtype if floats else jnp.dtype("float32")


def logits_dtype(params: Params) -> jnp.dtype:
    return jnp.promote_types(weights_dtype(params), jnp.float32)


def encoded(
    model: Any, params: Params, source: Array, mask: Array | None, opens: bool
) -> tuple[Any, Array | None]:
    """The encoder's context and, if `opens` is true, the decoder's start tokens."""
    context, rows = _inference(model.context, params, source, mask), len(source)
    if not opens:
        return context, None
    ids = jnp.full((rows, 1), model.start_id)
    for token in model.rules.opening:
        if token is None:
            cache = unwrap(model.first_cache(rows, ids.shape[1], weights_dtype(params)))
            logits = _decoded(model, params, cache, (context,), ids, jnp.ones(ids.shape, bool))[0]
            languages = jnp.array(model.rules.languages)
            new = languages[logits[:, languages].argmax(1, keepdims=True)]
        else:
            new = jnp.full((rows, 1), token)
        ids = jnp.concatenate([ids, new], 1)
    return context, ids


@_Program
def encode(
    setup: Setup, params: Registry, source: Array, mask: Array | None, opens: tuple[()] | None
) -> Any:
    """`encoded`, compiled. `opens` is () for true and None for false, which `jit` keeps static."""
    context, opening = encoded(setup.model, params, source, mask, opens is not None)
    return setup.layout.split(context), setup.layout.replicate(opening)


@functools.partial(jax.jit, static_argnums=range(5))
def empty(
    setup: Setup, dtype: DTypeLike, room: int, readers: int, rows: int, context: PyTree
) -> PyTree:
    """The empty small cache and, unless `rows` is 0, the large cache with its context."""
    cache = unwrap(setup.model.first_cache(readers, room, dtype))
    cache = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), cache)

    def repeated(x: Array) -> Array:
        if setup.maps_rows:
            x = x[:1] if x.ndim else x
            return jnp.broadcast_to(x, (rows, *x.shape))
        return jnp.broadcast_to(x[:1], (rows, *x.shape[1:])) if x.ndim else x

    if rows:
        _check_rows(setup.model, (cache, context), readers)
    return setup.layout.split((cache, jax.tree.map(repeated, (cache, context)) if rows else None))


def empty_on_host(
    setup: Setup, dtype: DTypeLike, room: int, readers: int, rows: int, context: PyTree
) -> PyTree:
    """Like `empty`, for a cache that is all zeros. It compiles nothing."""
    shapes = empty.eval_shape(setup, dtype, room, readers, rows, context)
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    return jax.device_put(zeros, setup.layout.whole)


@functools.partial(_Program, donated=(2,))
def read(
    setup: Setup, params: Params, cache: PyTree, context: PyTree, ids: Array, real: Array
) -> Any:
    """Reads one piece of some prompts, and returns the last logits and the new cache."""
    logits, cache = _decoded(setup.model, params, cache, context, ids, real)
    return setup.layout.replicate(logits), setup.layout.split(cache)


class Move(NamedTuple):
    """Texts that go from the rows `sources` of the small cache to the slots `targets`."""

    texts: Texts
    sources: Any
    targets: Any


@functools.partial(_Program, donated=(2,))
def admit(
    setup: Setup, plan: Plan, slots: PyTree, texts: Texts, staged: PyTree, logits: Array, move: Move
) -> tuple[PyTree, Texts]:
    """Applies a move, and returns the new `slots` and `texts`.

    `slots` is the large cache with its context, and `staged` is the small cache with its context.
    Both are None if the small cache is the only cache.
    """
    width = plan.search.width
    sources = move.sources.repeat(width)
    rows = (width * move.targets[:, None] + jnp.arange(width)[None]).ravel()
    # The parent rows are ignored, because all the beams of a text still have the same cache.
    new, _ = plan.extended(setup.model.rules, plan.search.started(move.texts), logits[sources])

    def placed(large: Array, small: Array) -> Array:
        if not large.ndim:
            return small
        taken = small[sources] if small.ndim else jnp.broadcast_to(small, rows.shape)
        return _with_rows(large, rows, taken.reshape(len(rows), *large.shape[1:]))

    texts = jax.tree.map(lambda old, x: _with_rows(old, move.targets, x), texts, new)
    return setup.layout.split(jax.tree.map(placed, slots, staged)), setup.layout.replicate(texts)


def _with_rows(x: Array, rows: Array, new: Array) -> Array:
    new = new.astype(x.dtype)
    return written_at(rows, x, new, -x.ndim) if len(rows) == 1 else x.at[rows].set(new)


def _step(
    setup: Setup, params: Registry, plan: Plan, context: PyTree, cache: PyTree, texts: Texts
) -> tuple[PyTree, Texts]:
    ids = jnp.maximum(plan.search.rows(texts)[:, -1:], 0)
    is_running = texts.is_running.repeat(plan.search.width)
    decode = functools.partial(_decoded, setup.model, params)
    if setup.maps_rows:
        logits, after = jax.vmap(decode)(cache, context, ids[:, None], is_running[:, None, None])
        logits = logits[:, 0]
    else:
        logits, after = decode(cache, context, ids, is_running[:, None])
    texts, parents = plan.extended(setup.model.rules, texts, logits)

    def kept(new: Array, old: Array) -> Array:
        if new.ndim and not is_float(new.dtype):  # An idle row's position must not advance.
            new = where_rows(is_running, new, old)
        return new[parents] if new.ndim and parents is not None else new

    return setup.layout.split(jax.tree.map(kept, after, cache)), setup.layout.replicate(texts)


def _steps(
    setup: Setup,
    params: Registry,
    plan: Plan,
    context: PyTree,
    cache: PyTree,
    texts: Texts,
    most: int | Array,
    least_running: int | Array,
) -> tuple[PyTree, Texts]:
    """Runs up to `most` steps, while at least `least_running` texts are running."""

    def go_on(state: tuple[Array, PyTree, Texts]) -> Array:
        return (state[0] < most) & (state[2].is_running.sum() >= least_running)

    def step(state: tuple[Array, PyTree, Texts]) -> tuple[Array, PyTree, Texts]:
        return state[0] + 1, *_step(setup, params, plan, context, *state[1:])

    _, cache, texts = _while(go_on, step, (jnp.int32(0), cache, texts))
    return setup.layout.split(cache), setup.layout.replicate(texts)


step, steps = _Program(_step, donated=(4,)), _Program(_steps, donated=(4,))


@functools.partial(autodiff.jit, static_argnums=(0, 6))
def whole(
    model: "Decoder",
    params: Registry,
    plan: Plan,
    context: PyTree,
    ids: Array,
    mask: Array,
    count: int,
) -> Array:
    """`count` new tokens for each of the prompts (batch, time). A failed text gets negatives."""
    (batch, length), width = ids.shape, plan.search.width
    mask, valid = check_index(mask, 2, "generate", "mask value")
    order = jnp.argsort(mask, 1, stable=True)  # The padding goes first.
    ids, real = jnp.take_along_axis(ids, order, 1), jnp.take_along_axis(mask, order, 1) == 1
    cache = unwrap(model.first_cache(batch, length + count, weights_dtype(params)))
    logits, cache = _decoded(model, params, cache, context, jnp.where(real, ids, 0), real)
    if width > 1:
        _check_rows(model, (cache, context), batch)
        each = logits, cache, context
        logits, cache, context = jax.tree.map(lambda x: x.repeat(width, 0) if x.ndim else x, each)

    tokens = jnp.pad(
        jnp.where(real, ids, -1).astype("int32"), ((0, 0), (count, 0)), constant_values=-1
    )
    limits, no = jnp.full(batch, count, "int32"), jnp.zeros(batch, bool)
    texts = Texts(
        number=jnp.arange(batch, dtype="int32"),
        tokens=tokens,
        log_probs=jnp.zeros(tokens.shape, logits.dtype),
        prompt_length=real.sum(1, dtype="int32"),
        count=jnp.zeros_like(limits),
        limit=limits,
        capacity=limits,
        is_running=~no,
        has_stopped=no,
        has_failed=no,
    )
    texts, _ = plan.extended(model.rules, plan.search.started(texts), logits)
    setup = Setup(model, CacheLayout())
    _, texts = _steps(setup, params, plan, context, cache, texts, count, 1)
    # A text that stopped early is padded to `count` tokens by repeating its last token.
    places = jnp.minimum(jnp.arange(count)[None] - texts.count[:, None], -1) + length + count
    is_sound = valid.all(1) & real.any(1) & ~texts.has_failed
    return poison(jnp.take_along_axis(texts.tokens, places, 1).astype(int), is_sound[:, None])


def _decoded(
    model: "Decoder", params: Params, cache: PyTree, context: PyTree, ids: Array, real: Array
) -> tuple[Array, Any]:
    logits, after = _inference(model.next_logits, params, ids, cache, *context, mask=real)
    if logits.shape != (len(ids), model.vocabulary):
        raise ShapeError(
            f"{describe(model)}.decode must give logits (batch, time, {model.vocabulary}), but at "
            f"the last of ids {ids.shape} they have shape {logits.shape}."
        )
    after = jax.tree.map(jnp.astype, after, jax.tree.map(jnp.result_type, cache))
    return widened(logits).astype(logits_dtype(params)), after


def _check_rows(model: "Decoder", tree: PyTree, rows: int) -> None:
    for x in jax.tree.leaves(tree):
        if jnp.ndim(x) and len(x) != rows:
            raise ShapeError(
                f"generation moves the rows of the cache of {describe(model)}, so each of its "
                f"arrays must be a scalar or have the batch of {rows} first, but one has shape "
                f"{x.shape}."
            )


def _while(go_on: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`lax.while_loop`, with axes of length 1 squeezed out of the state.

    XLA would otherwise reshape those axes away by itself, and then copy the cache at every step.
    There is no need to squeeze where the native kernels write the cache.
    """
    if cpu_skips_empty_slots() and devices.local_gpu() is None:
        return lax.while_loop(go_on, step, state)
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
