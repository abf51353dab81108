"""Loading the compiled kernels that suit this processor, and calling them."""

import concurrent.futures
import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lampjax.core.convert import widened
from lampjax.core.shapes import Shape
from lampjax.kernels.native import build

KERNELS = (
    *("attend_to_cache", "attend_to_cache_backward", "write_to_cache"),
    *("attend", "attend_backward", "convolve", "convolve_backward", "product", "short_product"),
    *("column_moments", "column_sums", "normalize_groups", "normalize_groups_backward"),
    *("normalize", "normalize_backward", "unroll", "unroll_backward"),
    *("tree_lstm", "tree_lstm_backward", "winograd_convolve", "winograd_convolve_backward"),
    *("depthwise_convolve", "depthwise_convolve_backward", "resample"),
    *("integer_product", "grouped_product", "grouped_gradient", "pool", "pool_backward"),
    *("exponential_sums", "cross_entropy_backward", "activate", "compare", "rescale_columns"),
    *("scale_rows", "cosines", "look_up", "look_up_backward", "running_sums"),
    *("align", "align_backward", "reduce"),
)
_SETTING = "LAMPJAX_KERNELS"
#: The type of one result. A shape alone means float32, and None means an empty array.
Result: TypeAlias = Shape | jax.ShapeDtypeStruct | None


class LibraryStatus(NamedTuple):
    """Which build of the native kernels is in use, and why."""

    #: A name in `build.LIBRARIES`, such as "avx2"; None if no native kernel is in use.
    instructions: str | None
    reason: str


@functools.cache
def status() -> LibraryStatus:
    # A new thread escapes the caller's trace, mesh and settings, which are thread-local.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        loading = thread.submit(_load)
    if (error := loading.exception()) is not None:
        return LibraryStatus(None, f"they could not be loaded: {error}")
    return loading.result()


def available() -> bool:
    return status().instructions is not None


def multiplies_bfloat16() -> bool:
    """Whether to use the native bfloat16 products.

    They are not used if the processor has a faster way that this build lacks, such as AMX.
    """
    if status().instructions in ("avx2", "avx512"):
        return not _processor().lampjax_bfloat16_level()
    return available()


def multiplies_pairs() -> bool:
    """Whether the kernels multiply bfloat16 faster than float32."""
    return status().instructions == "avx512bf16"


def _processor() -> ctypes.CDLL:
    return ctypes.CDLL(str(build.path_of("processor")))


def _load() -> LibraryStatus:
    chosen = _chosen()
    if chosen.instructions is None:
        return chosen
    library = ctypes.CDLL(str(build.path_of(chosen.instructions)))
    # Start the backend first, so that a handler that XLA refuses raises an error here, and not
    # later when JAX starts.
    device = jax.local_devices(backend="cpu")[0]
    for name in (f"lampjax_{kernel}" for kernel in KERNELS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]))
    if not _passes_self_test(device):
        return LibraryStatus(
            None, f"the build {chosen.instructions} gave a wrong result on this machine"
        )
    return chosen


def _passes_self_test(device: Any) -> bool:
    """Checks the loaded library on a product of small integers, whose result is exact."""
    x, y = np.arange(17 * 7).reshape(17, 7) % 11 - 3, np.arange(7 * 19).reshape(7, 19) % 13 - 4
    factors = jax.device_put([x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)], device)
    return np.array_equal(
        call("product", [*factors, None], [(17, 19)], [False, False, 1])[0], x @ y
    )


def _chosen() -> LibraryStatus:
    asked = os.environ.get(_SETTING)
    if asked == "none":
        return LibraryStatus(None, f"{_SETTING} is none")
    if build.FAILURE.exists():
        return LibraryStatus(
            None, f"they could not be built: {build.FAILURE.read_text(encoding='utf-8')}"
        )
    built = [
        name for name in build.LIBRARIES.get(build.MACHINE, ()) if build.path_of(name).exists()
    ]
    if not built:
        return LibraryStatus(
            None, "they have not been built from this source; install lampjax again"
        )
    if built[0] == "processor":
        built = built[1 : 1 + _processor().lampjax_level()]
    if asked in built:
        return LibraryStatus(asked, f"{_SETTING} asks for it")
    if asked:
        return LibraryStatus(
            None, f"{_SETTING} is {asked}, and this machine has {[*built, 'none']}"
        )
    if built == ["neon"]:
        return LibraryStatus(
            None, f"their speed on ARM is unmeasured; to try them, set {_SETTING}=neon"
        )
    if not built:
        return LibraryStatus(None, "this processor has no AVX2")
    return LibraryStatus(built[-1], "it is the best that this processor has")


def readable(x: Array) -> Array:
    """`x` in a dtype that the C++ reads: bfloat16 stays as it is, and float16 becomes float32."""
    return x if x.dtype == jnp.bfloat16 else widened(x)


def like(x: Array, shape: Shape | None = None) -> Result:
    """A result in the dtype of `x`, and by default in its shape."""
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)


def type_of(result: Result) -> jax.ShapeDtypeStruct:
    if isinstance(result, jax.ShapeDtypeStruct):
        return result
    return jax.ShapeDtypeStruct((0,) if result is None else result, np.float32)


def call(
    name: str,
    operands: Sequence[Any],
    results: Sequence[Result],
    settings: Sequence[int] = (),
    in_place: dict[int, int] | None = None,
) -> Sequence[Array]:
    """Calls the C++ kernel `name`, which gets an empty array in place of each None.

    `in_place` maps the index of an operand to the index of the result that reuses its memory.
    """
    arrays = [np.zeros(0, np.float32) if x is None else x for x in operands]
    kernel = jax.ffi.ffi_call(
        f"lampjax_{name}", [*map(type_of, results)], input_output_aliases=in_place
    )
    # XLA needs at least one setting, so a 0 is appended.
    return kernel(*arrays, settings=np.array([*settings, 0], np.int64))
