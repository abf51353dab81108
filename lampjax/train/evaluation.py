"""Means of the loss and its metrics over batches, in inference mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.bounds import with_faults
from lampjax.params import Registry
from lampjax.params.scope import Mode, Ticket
from lampjax.train.diagnosis import diagnose, unexplained
from lampjax.train.feed import Feed
from lampjax.train.history import Steps, weighted_means
from lampjax.train.loop import Loop, Queue
from lampjax.train.measures import Measures, measure
from lampjax.train.placement import Placement


class Evaluator:
    def __init__(
        self, loss: Callable[..., Any], compute_dtype: str | None, placement: Placement
    ) -> None:
        self._loss, self._placement = loss, placement
        self._mode = Mode(training=False, compute_dtype=compute_dtype)
        self._loop = Loop(self._step, placement)

    def _ticket(self, index: Any, fixed: Any) -> Ticket:
        params, key, step = fixed
        key = None if key is None else jax.random.fold_in(key, index)
        return Ticket(params, key, step, {}, self._mode)

    def _step(self, index: Array, fixed: Any, batch: Any) -> tuple[Array, Measures, Array]:
        ticket = self._ticket(index, fixed)
        (measures, _), faults = with_faults(lambda: measure(self._loss, ticket, batch))
        return index + 1, measures, measures.sound & ~faults.any()

    def __call__(
        self, params: Registry, feed: Feed, key: Array | None, step: Any, again: bool = False
    ) -> dict[str, float]:
        start, fixed = self._placement.put((jnp.asarray(np.int32(0)), (params, key, step)))
        queue = Queue(self._loop, start, fixed)
        steps, weights = Steps(), []

        def receive() -> None:
            chunk, values, counted, sound = queue.receive()
            steps.extend(values)
            weights.append(counted)
            if not sound:
                i, place = len(counted), f"batch {steps.count} of {feed.name}"
                rows = None if chunk.rows is None else chunk.rows[i]
                ticket = self._ticket(steps.count, fixed)
                error = diagnose(place, self._loss, ticket, chunk.batch(i), self._placement, rows)
                raise error or unexplained(place)

        self._placement.agree(f"the length of {feed.name}", feed.describe())
        feed.seek(0, 0)
        queue.ask(feed, self._loop.steps_a_call)
        while chunk := queue.fetch(feed):
            while queue.full:
                receive()
            queue.ask(feed, self._loop.steps_a_call)
            queue.send(chunk)
        while queue:
            receive()
        if not steps.count:
            raise feed.empty_error(again)
        return weighted_means(steps, np.concatenate(weights))
