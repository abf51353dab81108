"""Which fast forms the ops have on this machine."""

import dataclasses

import jax

from lampjax import kernels
from lampjax.kernels.dispatch import Kernel
from lampjax.kernels.native import library


@dataclasses.dataclass(frozen=True, repr=False)
class KernelReport:
    #: The build of the native CPU kernels that is in use, such as "avx2", or None; and why.
    native: str | None
    reason: str
    #: For each kernel, its forms, best first. A call takes the first that suits its shapes.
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
            *(x.name for x in kernel.entries if x.platform in platforms and x.available()),
            "reference",
        ]
        for name, kernel in vars(kernels).items()
        if isinstance(kernel, Kernel)
    }
    return KernelReport(*library.status(), forms)
