"""`jax.jit` with the compiler options that suit each program on a GPU.

The options hold for that program alone, so nothing else in the process changes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from lampjax.core import context, devices
from lampjax.core.tracing import jaxprs

_OPTIONS = {
    # cuBLAS multiplies faster than the kernels that XLA would generate, and needs no compiling.
    "xla_gpu_enable_triton_gemm": False,
    # Do not merge matrix products that share an input: XLA would have to copy their weights
    # together and then split the result.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # This pass copies every activation to pad its rows to a multiple of 8, which cuBLAS does not
    # need. lampjax's kernels pad the lengths that do matter.
    "xla_disable_hlo_passes": "cublas-pad-for-gemms",
}
#: Autotuning the matrix products takes longer than the rest of compiling, and gains nothing.
#: Convolutions do need autotuning: cuDNN's first guess can be slower by orders of magnitude.
_WITHOUT_AUTOTUNING = _OPTIONS | {"xla_gpu_autotune_level": 0}

with jax.core.eval_context():
    _OUTSIDE_TRANSFORMS = get_opaque_trace_state()


def is_outside_transforms() -> bool:
    return get_opaque_trace_state() == _OUTSIDE_TRANSFORMS


class _HasConvolution(Exception):
    """Raised when a trace finds a convolution, so that TunedJit retries with autotuning on."""


class TunedJit:
    """Like `jax.jit(f, **options)`, with lampjax's compiler options on a GPU.

    Any `compiler_options` among the `options` take precedence.
    """

    def __init__(self, f: Callable[..., Any], **options: Any) -> None:
        self._f, self._options = f, options
        self._plain: Any = jax.jit(f, **options)
        self._autotunes = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.choose()(*args, **kwargs)

    def choose(self) -> Callable[..., Any]:
        """The function that a call would run now. Calling it directly saves a microsecond."""
        # Only the outermost jit may have compiler options.
        is_plain = devices.local_gpu() is None or not is_outside_transforms()
        return self._plain if is_plain else self._tuned

    def _tuned(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_tuned(lambda tuned: tuned(*args, **kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._staged(lambda jitted: jitted.lower(*args, **kwargs), (args, kwargs))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._staged(lambda jitted: jitted.trace(*args, **kwargs), (args, kwargs))

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        for name in ("_traced_once", "_without_autotuning", "_autotuned"):
            if name in vars(self):
                vars(self)[name].clear_cache()

    def _staged(self, use: Callable[[Any], Any], arguments: Any) -> Any:
        """Calls `use` on the jit that suits the arguments' devices.

        The devices may be absent from this machine, when a program is compiled ahead of time.
        """
        named = devices.devices_of(arguments)
        gpu = devices.gpu_among(named) if named else devices.local_gpu()
        if gpu is None:
            return use(self._plain)
        with context.changed(gpu=None if gpu.is_present else gpu):
            return self._with_tuned(use)

    def _with_tuned(self, use: Callable[[Any], Any]) -> Any:
        """Calls `use` on the tuned jit, which autotunes once a convolution has been seen."""
        if not self._autotunes:
            try:
                return use(self._without_autotuning)
            except _HasConvolution:
                self._autotunes = True
        return use(self._autotuned)

    @functools.cached_property
    def _traced_once(self) -> Any:
        """The inner jit that both tuned jits share, so that `f` is traced only once."""
        static = {name: x for name, x in self._options.items() if name.startswith("static_")}
        return jax.jit(self._f, inline=True, **static)

    @functools.cached_property
    def _without_autotuning(self) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            equations = jaxprs.distinct_equations(self._traced_once.trace(*args, **kwargs).jaxpr)
            if any(eqn.primitive.name == "conv_general_dilated" for eqn in equations):
                raise _HasConvolution
            return self._traced_once(*args, **kwargs)

        return self._compiled(run, _WITHOUT_AUTOTUNING)

    @functools.cached_property
    def _autotuned(self) -> Any:
        return self._compiled(lambda *args, **kwargs: self._traced_once(*args, **kwargs), _OPTIONS)

    def _compiled(self, run: Callable[..., Any], ours: dict[str, Any]) -> Any:
        options = dict(self._options)
        options["compiler_options"] = ours | (options.get("compiler_options") or {})
        return jax.jit(functools.wraps(self._f, updated=())(run), **options)
