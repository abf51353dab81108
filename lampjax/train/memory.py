"""Copying the state, and managing host memory.

On a CPU under Linux, a large copy of the state is put in huge pages. NumPy requests them for its
large arrays, but XLA does not. With ordinary pages, copying a large table is mostly page faults,
and reading its rows at random is mostly address translation.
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
    """Whether the state is too large to keep a backup copy of."""
    return bytes_in(state) > _MOST_BYTES_TO_COPY


def outgrows_cache(state: PyTree) -> bool:
    """Whether the state is too large for the processor's cache, so each pass reads main memory."""
    return bytes_in(state) > _MOST_BYTES_TO_COPY // 2


def copied(tree: PyTree) -> PyTree:
    """A copy of `tree` in new buffers, which can be donated. Weak types become strong."""
    return jax.tree.map(lambda x: jnp.array(x, dtype=jnp.result_type(x), copy=True), tree)


def donatable(tree: PyTree, kept: PyTree) -> PyTree:
    """Makes `tree` safe to donate, by copying each array that occurs twice or is also in `kept`."""
    seen = {id(x) for x in jax.tree.leaves(kept)}

    def one(x: Any) -> Any:
        is_own = isinstance(x, jax.Array) and id(x) not in seen and not x.weak_type
        seen.add(id(x))
        return x if is_own else copied(x)

    return jax.tree.map(one, tree)


@contextlib.contextmanager
def out_of_memory_hints(donates: bool) -> Iterator[None]:
    """Adds a note to an out-of-memory error, with the ways to need less memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            error.add_note(
                "The device ran out of memory. "
                + "With donate=True it holds the state once and not twice. " * (not donates)
                + "To store fewer activations, wrap each block in lj.remat, pass "
                "lj.models.load(..., remat=True), or use a smaller batch with "
                "Trainer(..., accumulate=). To see what a step needs: "
                "trainer.lower(state, *batch).compile().memory_analysis()."
            )
        raise


def _advise(context: object, buffer: object) -> None:
    """Asks Linux to back the buffer with huge pages."""
    array = np.asarray(buffer)
    start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
    size = ctypes.c_size_t(array.nbytes)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_HUGEPAGE)


@functools.cache
def _allocator(shape: tuple[int, ...], dtype: DTypeLike) -> Callable[[], jax.Array]:
    from jax.experimental.buffer_callback import buffer_callback

    # `madvise` must come before the first write. A callback's output is the only XLA buffer that
    # can be reached before it is written.
    return jax.jit(buffer_callback(_advise, jax.ShapeDtypeStruct(shape, dtype)))


def jit_into_huge_pages(f: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
    """Like `jax.jit(f)`, but large results on a CPU are written into huge pages.

    XLA reuses donated buffers for results, so the call donates buffers that are in huge pages.
    """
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
    """Returns freed heap memory to the system. glibc keeps hundreds of MB after a compilation."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
