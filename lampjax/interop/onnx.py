"""ONNX through jax2onnx, and running the result in onnxruntime."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from lampjax.interop.plain import plain
from lampjax.interop.pruning import run_for


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise ImportError(
            'ONNX export needs jax2onnx and onnxruntime: pip install "lampjax[onnx]".'
        )


def convert(f: Callable[..., Any], inputs: Sequence[Any]) -> bytes:
    """The ONNX model of `f`, whose inputs and outputs are the leaves of those of `f`."""
    specs = jax.tree.leaves(inputs)
    traced = jax.make_jaxpr(f)(*inputs)
    # The converter patches JAX's functions while it traces. Trace the model first and give the
    # converter only the primitives, so that the patches reach neither the model nor JAX's caches.
    program = jax.make_jaxpr(lambda *args: plain(traced, args))(*specs)
    x64 = jax.dtypes.canonicalize_dtype(float) == "float64"
    double = any(x.dtype == "float64" for x in (*specs, *program.out_avals))

    def replay(*args: Any) -> list[Any]:
        # Set x64 mode explicitly, because the converter enables it only if all floats are float64.
        with jax.enable_x64(x64):
            return run_for(range(len(program.out_avals)), program, args)

    @_without_side_effects()
    def to_onnx() -> Any:
        import jax2onnx

        return jax2onnx.to_onnx(replay, specs, model_name="lampjax", enable_double_precision=double)

    # Run the converter in a separate thread. In the caller's thread, the converter would turn the
    # setting of an enclosing `with jax.enable_x64()` into the global setting.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(to_onnx).result().SerializeToString()


def load(model: bytes) -> Callable[..., Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Log nothing, since errors are also raised.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *args: session.run(None, dict(zip(names, jax.tree.leaves(args), strict=True)))


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    """Undoes the changes that jax2onnx makes to the whole process, and silences it.

    Its first use replaces `jnp.cumsum` permanently and configures the root logger. It also logs a
    traceback for each of its Flax plugins that cannot be imported, none of which is needed here.
    """
    cumsum, silence = jnp.cumsum, logging.NullHandler()
    logging.root.addHandler(silence)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        jnp.cumsum = cumsum
        logging.root.removeHandler(silence)
