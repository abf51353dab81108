"""Writing a model and its weights as one program that runs without lampjax."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lampjax.core import context
from lampjax.core.bounds import checked_jit
from lampjax.core.convert import is_half, to_array, widened
from lampjax.core.storage import is_variable, unwrap
from lampjax.core.types import PyTree
from lampjax.interop import onnx
from lampjax.io.files import PathLike, as_path, on_host, replacing
from lampjax.params import Registry


def export(
    f: Callable[..., Any],
    params: Registry,
    *example_inputs: PyTree,
    path: PathLike,
    fixed_batch: bool = False,
) -> None:
    """Writes a model with its weights as one file for inference, which runs without lampjax.

    Before the file is put in place, it is run on the examples and on a batch of another size. Each
    output must match that of `f` to 1e-4 of its largest value, or in half precision to four
    roundings, so pass realistic examples. The exported program cannot raise: an index out of range
    gives NaN.

    Args:
        f: A model, or any function `f(params, *inputs)`. For the batch size it must use
            `x.shape[0]` and not `len(x)`.
        params: The Registry to store in the file.
        *example_inputs: At least one input of `f`. The examples fix the dtypes and all lengths but
            the batch size. That is the first axis of the first input, and of each other input whose
            first axis is as long.
        path: The file to write. A name that ends in `.onnx` gives ONNX, which needs the `onnx`
            extra. Any other gives StableHLO for CPU, CUDA, ROCm and TPU, which
            `jax.export.deserialize` reads.
        fixed_batch: Whether to fix the batch size too. By default the file takes any batch size.

    Raises:
        ValueError: If `f` cannot be exported, for instance because it has a Python callback, or if
            the file's outputs differ from those of `f`. An earlier file at the path stays as it
            was.
        ImportError: If the path asks for ONNX, and jax2onnx or onnxruntime is missing.

    Examples:
        >>> path = getfixture("tmp_path") / "linear.stablehlo"
        >>> model = nn.Linear(3, 2)
        >>> lj.interop.export(model, model.init(jax.random.key(0)), np.ones((1, 3)), path=path)
        >>> jax.export.deserialize(path.read_bytes()).call(jnp.ones((5, 3))).shape
        (5, 2)
    """
    target = as_path(path)
    to_onnx = target.suffix.lower() == ".onnx"
    if not callable(f) or not isinstance(params, Registry) or not example_inputs:
        raise TypeError(
            "export takes a model or a function, its Registry and at least one example input, but "
            f"got {type(f).__name__}, {type(params).__name__} and {len(example_inputs)} inputs."
        )
    if to_onnx:
        onnx.check_installed()
        params = jax.tree.map(widened, params)  # onnxruntime has few half-precision kernels.
    # Take the weights off their mesh, so that the program needs only one device.
    params = jax.tree.map(lambda x: to_array(on_host(x, "export's params")), params)
    inputs = jax.tree.map(
        lambda x: on_host(to_array(x), "export's example"),
        example_inputs,
        is_leaf=lambda x: is_variable(x) or isinstance(x, list),
    )
    batch = None if fixed_batch else _batch_size(inputs)
    trials = [inputs] if batch is None else [inputs, _resized(inputs, batch)]

    def run(params: Registry, *inputs: PyTree) -> Any:
        return unwrap(f(params, *inputs))

    with replacing(target) as scratch:
        with jax.default_matmul_precision("highest"):
            reference = checked_jit(run)
            expected = [reference(params, *inputs)]
        with _as_export_error(f, target), context.changed(portable=True):
            convert, load = (
                (onnx.convert, onnx.load) if to_onnx else (_to_stablehlo, _from_stablehlo)
            )
            with jax.default_matmul_precision("highest"):
                data = convert(lambda *xs: run(params, *xs), _specs(inputs, batch))
        with _as_export_error(f, target), jax.default_matmul_precision("highest"):
            expected += [reference(params, *trial) for trial in trials[1:]]
            exported = load(data)
            for trial, wanted in zip(trials, expected, strict=True):
                _compare(exported(*trial), wanted)
        scratch.write_bytes(data)


def _batch_size(inputs: PyTree) -> int | None:
    size = next((len(x) for x in jax.tree.leaves(inputs) if x.ndim), None)
    if size == 0:
        raise ValueError("export needs at least one example, but the batch is empty.")
    return size


def _resized(inputs: PyTree, batch: int) -> PyTree:
    """Makes a batch of another size, and in another order, from the example inputs."""
    rows = np.arange(batch + 2 if batch < 4 else 3)[::-1] % batch
    return jax.tree.map(lambda x: x[rows] if x.shape[:1] == (batch,) else x, inputs)


def _specs(inputs: PyTree, batch: int | None) -> PyTree:
    free = jax.export.symbolic_shape("batch")

    def spec(x: Any) -> jax.ShapeDtypeStruct:
        shape = (*free, *x.shape[1:]) if x.shape[:1] == (batch,) else x.shape
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return jax.tree.map(spec, inputs)


def _to_stablehlo(f: Callable[..., Any], inputs: Sequence[Any]) -> bytes:
    exported = jax.export.export(jax.jit(f), platforms=("cpu", "cuda", "rocm", "tpu"))(*inputs)
    return bytes(exported.serialize())


def _from_stablehlo(data: bytes) -> Callable[..., Any]:
    return jax.export.deserialize(bytearray(data)).call


def _compare(results: PyTree, expected: PyTree) -> None:
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    for i, (got, want) in enumerate(pairs):
        if got.shape != want.shape:
            raise ValueError(f"its output {i} comes out with shape {got.shape}, not {want.shape}")
        tolerance = 0.0
        if jnp.issubdtype(want.dtype, jnp.inexact):
            tolerance = 4 * float(jnp.finfo(want.dtype).eps) if is_half(want.dtype) else 1e-4
        got, want = np.asarray(got, complex), np.asarray(want, complex)
        tolerance *= np.abs(want[np.isfinite(want)]).max(initial=0.1)
        wrong = ~np.isclose(got, want, rtol=0, atol=tolerance, equal_nan=True)
        if wrong.any():
            got, want = (np.real_if_close(x[wrong][0]) for x in (got, want))
            raise ValueError(f"its output {i} comes out wrong, with {got} in place of {want}")


@contextlib.contextmanager
def _as_export_error(f: Any, target: Path) -> Iterator[None]:
    """Turns any error from tracing, converting or running `f` into one ValueError."""
    try:
        yield
    except Exception as error:
        name = getattr(f, "__name__", type(f).__name__)
        reason = str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__
        hint = ""
        if re.search(r"\bbatch\b|_DimExpr|static integer shape", reason):
            hint = (
                " The batch size is free, so it is no Python int: use x.shape[0] for len(x), or "
                "pass fixed_batch=True."
            )
        raise ValueError(
            f"{name} cannot be exported to {target}, and nothing was written: {reason}.{hint}"
        ) from error
