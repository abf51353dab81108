"""A report of the kernel implementations that are available on this machine."""

import dataclasses

import jax

from lampjax import kernels
from lampjax.kernels.dispatch import Kernel
from lampjax.kernels.native import library


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport:
    """The result of `lj.kernel_report`.

    Attributes:
        native: The build of the native CPU kernels in use, such as `"avx2"`, or None.
        reason: Why that build, or none, is in use.
        forms: For each kernel, the names of its implementations, best first. A call uses the first
            that supports its shapes.
    """

    native: str | None
    reason: str
    forms: dict[str, list[str]]

    def __repr__(self) -> str:
        lines = [f"{name}: {'; '.join(forms)}" for name, forms in self.forms.items()]
        return "\n".join(
            [f"Native CPU kernels: {self.native or 'none'}, as {self.reason}.", *lines]
        )


def kernel_report() -> KernelReport:
    """Reports which implementations of the heavy ops are available on the default device.

    Returns:
        A report that prints as a summary. Its `native` is the build of the native CPU kernels in
        use, such as `"avx2"`, or None, and its `reason` says why. Its `forms` maps the name of each
        kernel to the names of its implementations, best first. A call uses the first implementation
        that supports its shapes.

    Examples:
        >>> lj.kernel_report().forms["attend"][-1]
        'reference'
    """
    platforms = None, "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
    forms = {
        name: [
            *(x.name for x in kernel.implementations if x.platform in platforms and x.available()),
            "reference",
        ]
        for name, kernel in vars(kernels).items()
        if isinstance(kernel, Kernel)
    }
    return KernelReport(*library.status(), forms)
