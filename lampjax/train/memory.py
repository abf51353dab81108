"""Copies of the state. On a CPU a large one is in huge pages, where Linux offers them on request.

NumPy asks for them for its large arrays, and XLA does not. With ordinary pages, copying a large
table is mostly page faults, and reading its rows at random is mostly address translation.
"""

import contextlib
import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from lampjax.core.types import PyTree

_LEAST_HUGE_PAGE_BYTES = 2**24
_MOST_BYTES_TO_COPY = 2**27


def bytes_in(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def is_large(state: PyTree) -> bool:
    """Whether a second copy of it is too much to hold."""
    return bytes_in(state) > _MOST_BYTES_TO_COPY


def outgrows_cache(state: PyTree) -> bool:
    """Whether each further pass over it goes to main memory."""
    return bytes_in(state) > _MOST_BYTES_TO_COPY // 2


def copied(tree: PyTree) -> PyTree:
    """`tree` in buffers of its own, which can be donated. Weak types become strong."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x), copy=True), tree)


def donatable(tree: PyTree, kept: PyTree) -> PyTree:
    """`tree`, with a copy of each array that occurs twice, or also among those to be `kept`."""
    seen = {id(x) for x in jax.tree.leaves(kept)}

    def one(x: Any) -> Any:
        is_own = isinstance(x, jax.Array) and id(x) not in seen and not x.weak_type
        seen.add(id(x))
        return x if is_own else copied(x)

    return jax.tree.map(one, tree)


@contextlib.contextmanager
def out_of_memory_hints(donates: bool) -> Iterator[None]:
    """Adds the ways to need less memory to the error of a device that has run out."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            error.add_note(
                "The device ran out of memory. "
                + "With donate=True it holds the state once and not twice. " * (not donates)
                + "lj.remat round each block, or lj.models.load(..., remat=True), stores fewer "
                "activations, and so does a smaller batch "
                "with Trainer(..., accumulate=). To see what a step needs: "
                "trainer.lower(state, *batch).compile().memory_analysis()."
            )
        raise


def _advise(context: object, buffer: object) -> None:
    array = np.asarray(buffer)
    start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
    size = ctypes.c_size_t(array.nbytes)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)


@functools.cache
def _allocator(shape: tuple[int, ...], dtype: DTypeLike) -> Callable[[], jax.Array]:
    from jax.experimental.buffer_callback import buffer_callback

    # The advice must come before the first write, and only a callback's result is not yet written.
    return jax.jit(buffer_callback(_advise, jax.ShapeDtypeStruct(shape, dtype)))


def jit_into_huge_pages(f: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """`jax.jit(f)`, whose large results are written into buffers that were advised beforehand."""
    compiled = jax.jit(lambda output_buffers, x: f(x), donate_argnums=0, keep_unused=True)

    def call(x: PyTree) -> PyTree:
        large = [
            leaf
            for leaf in jax.tree.leaves(x)
            if getattr(leaf, "nbytes", 0) >= _LEAST_HUGE_PAGE_BYTES
        ]
        output_buffers = []
        if sys.platform == "linux" and large and all(map(_is_on_default_cpu, large)):
            results = jax.tree.leaves(compiled.eval_shape([], x))
            wanted = [y for y in results if y.size * y.dtype.itemsize >= _LEAST_HUGE_PAGE_BYTES]
            output_buffers = [_allocator(y.shape, y.dtype)() for y in wanted]
        return compiled(output_buffers, x)

    return call


def _is_on_default_cpu(x: jax.Array) -> bool:
    concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return concrete and not x.committed and jax.default_backend() == "cpu"


def release_freed_memory() -> None:
    """Hands back what glibc holds on to. A large compilation leaves it hundreds of MB."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
