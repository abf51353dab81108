"""The cross-entropy of an output layer, computed one tile of classes at a time.

Tiles split the classes and not the rows. So the weight's gradient needs no sum across tiles, and
the batch may be sharded over devices. The forward pass also computes the gradient of the rows, so
if the layer is frozen, the backward pass need not recompute any logits.
"""

import dataclasses
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from lampjax.kernels.cpu.products import EARLY_XLA, inner_over_rows
from lampjax.kernels.implementation import Implementation
from lampjax.kernels.reference.capping import capped, through_cap
from lampjax.kernels.reference.cross_entropy import OutputLayer, picked
from lampjax.kernels.reference.products import Product, add_bias, wide_product

_Arrays: TypeAlias = tuple[Array, Array, Array | None, Array]
#: For each row: the logsumexp of its logits, the softmax-weighted mean of the classes' weight
#: vectors, and its label's logit. With a soft cap, each vector is first multiplied by the cap's
#: slope at its logit.
_Saved: TypeAlias = tuple[Array, Array, Array]


def weight_gradient(transposed: bool, rows: Array, slopes: Array) -> Array:
    """The gradient of an output layer's weight, from `slopes`, the gradient of its logits.

    The result has the dtype of `slopes`.
    """
    wide, factors = slopes.dtype, (rows, slopes.astype(rows.dtype))

    def plain(*factors: Array) -> Array:
        formula = "nd,nc->cd" if transposed else "nd,nc->dc"
        return jnp.einsum(formula, *factors, preferred_element_type=wide)

    def rows_turned(rows: Array, slopes: Array) -> Array:
        # Without the barrier, XLA would swap the factors in place of transposing the result.
        result = lax.optimization_barrier(inner_over_rows(rows, slopes, wide))
        return result.T if transposed else result

    return lax.platform_dependent(*factors, cpu=rows_turned if EARLY_XLA else plain, default=plain)


@dataclasses.dataclass(frozen=True)
class TiledCrossEntropy:
    """The tiled cross-entropy, with the sizes and the products that suit one platform."""

    #: How many logits a tile holds. For speed, a tile's greatest width is a multiple of
    #: `least_classes`.
    logits: int = 2**21
    least_classes: int = 1024
    #: The two matrix products, which a platform may replace with faster versions.
    wide_product: Product = wide_product
    weight_gradient: Product = weight_gradient

    def implementation(self, name: str) -> Implementation:
        return Implementation(name, None, self.forward, self.backward, self.supports)

    def supports(self, layer: OutputLayer, rows: Array, weight: Array, *_: Array | None) -> bool:
        return weight.shape[0 if layer.transposed else 1] >= 2 * self._widest(rows)

    def forward(
        self, layer: OutputLayer, rows: Array, weight: Array, bias: Array | None, labels: Array
    ) -> tuple[Array, _Saved]:
        transposed, wide = layer.transposed, jnp.promote_types(rows.dtype, jnp.float32)

        def add(i: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, chosen, vectors = sums
            classes, part, logits = self._tile(i, layer, rows, weight, bias)
            place = jnp.clip(labels - classes[0, 0], 0, classes.size - 1)
            chosen = jnp.where(classes[0, 0] + place == labels, picked(logits, place), chosen)
            unseen = logits + jnp.where(classes < i * classes.size, -jnp.inf, 0).astype(wide)
            higher = jnp.maximum(top, lax.stop_gradient(unseen).max(1))
            terms, shrink = jnp.exp(unseen - higher[:, None]), jnp.exp(top - higher)
            slopes = through_cap(terms, logits, layer.cap)
            more = self.wide_product(not transposed, slopes.astype(part.dtype), part)
            return higher, total * shrink + terms.sum(1), chosen, vectors * shrink[:, None] + more

        zeros = jnp.zeros_like(labels, wide)
        start = (zeros + jnp.finfo(wide).min, zeros, zeros, jnp.zeros_like(rows, wide))
        count = self._count(transposed, rows, weight)
        top, total, chosen, vectors = lax.fori_loop(0, count, add, start)
        losses = jnp.log(total) - (chosen - top)
        return losses, (top + jnp.log(total), vectors / total[:, None], chosen)

    def backward(
        self, layer: OutputLayer, arrays: _Arrays, saved: _Saved, g: Array
    ) -> tuple[Array, Array, Array | None, None]:
        (rows, weight, bias, labels), (log_total, mean, chosen) = arrays, saved
        transposed, axis = layer.transposed, 0 if layer.transposed else 1

        def fill(i: Array, grads: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            classes, _, logits = self._tile(i, layer, rows, weight, bias)
            probs = jnp.exp(logits - log_total[:, None])
            slopes = g[:, None] * jnp.where(classes == labels[:, None], probs - 1, probs)
            slopes = through_cap(slopes, logits, layer.cap)
            part = self.weight_gradient(transposed, rows, slopes)

            def put(whole: Array, part: Array, axis: int) -> Array:
                part = part.astype(whole.dtype)
                return lax.dynamic_update_slice_in_dim(whole, part, classes[0, 0], axis)

            of_bias = None if grads[1] is None else put(grads[1], slopes.sum(0), 0)
            return put(grads[0], part, axis), of_bias

        start = (jnp.zeros_like(weight), None if bias is None else jnp.zeros_like(bias))
        of_weight, of_bias = lax.fori_loop(0, self._count(transposed, rows, weight), fill, start)
        own = jnp.moveaxis(jnp.take(weight, labels, axis, mode="clip"), axis, 0)
        own = through_cap(own, chosen[:, None], layer.cap)
        return (g[:, None] * (mean - own)).astype(rows.dtype), of_weight, of_bias, None

    def _widest(self, rows: Array) -> int:
        return max(self.logits // len(rows) // self.least_classes, 1) * self.least_classes

    def _count(self, transposed: bool, rows: Array, weight: Array) -> int:
        return -(-weight.shape[0 if transposed else 1] // self._widest(rows))

    def _width(self, transposed: bool, rows: Array, weight: Array) -> int:
        """The number of classes in each tile.

        The last tile overlaps the previous tile, so a small width avoids repeated work.
        """
        classes, count = weight.shape[0 if transposed else 1], self._count(transposed, rows, weight)
        return min(-(-classes // (128 * count)) * 128, self._widest(rows))

    def _tile(
        self, i: Array, layer: OutputLayer, rows: Array, weight: Array, bias: Array | None
    ) -> tuple[Array, Array, Array]:
        """The classes (1, width), weights and logits of tile `i`.

        The last tile may overlap the previous tile.
        """
        axis, width = 0 if layer.transposed else 1, self._width(layer.transposed, rows, weight)
        first = jnp.minimum(i * width, weight.shape[axis] - width)
        # Without the barrier, older XLA widens the whole bfloat16 weight before the loop.
        weight, first = lax.optimization_barrier((weight, first))
        part = lax.dynamic_slice_in_dim(weight, first, width, axis)
        bias = None if bias is None else lax.dynamic_slice_in_dim(bias, first, width)
        logits = add_bias(self.wide_product(layer.transposed, rows, part), bias)
        return first + jnp.arange(width)[None], part, capped(logits, layer.cap)


TILES_OF_CLASSES = TiledCrossEntropy().implementation("tiles of classes")
