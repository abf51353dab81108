"""The estimate for a whole program."""

import collections
from dataclasses import dataclass

import jax

from benchmarks.estimate import hlo
from benchmarks.estimate.costs import Costs, costs_of


@dataclass(frozen=True, repr=False)
class Estimate:
    """One run of a program on an H100. With several cards, the figures are those of each."""

    costs: Costs
    #: The peak of the arguments, results and temporaries together. A card has 85 GB.
    peak_gb: float

    @property
    def ms(self):
        return sum(self.ms_by_kind.values())

    @property
    def ms_by_kind(self):
        """The time in products, attention, convolutions and other kernels."""
        return dict(self._ms_by(lambda kernel: kernel.kind))

    @property
    def kernels(self):
        return sum(kernel.launches for kernel in self.costs.kernels)

    @property
    def waits(self):
        """At how many places the card waits for the host."""
        return len(self.costs.waits)

    @property
    def attention_calls(self):
        """The calls to cuDNN's attention. In training, a layer has one for each pass."""
        return sum(kernel.launches for kernel in self.costs.kernels if kernel.kind == "attention")

    def largest(self, count=12):
        """(ms, launches, description) for the costliest kernels. Like ones are added together."""
        launches = collections.Counter()
        for kernel in self.costs.kernels:
            launches[_description(kernel)] += kernel.launches
        times = self._ms_by(_description).most_common(count)
        return [(ms, launches[description], description) for description, ms in times]

    def _ms_by(self, label):
        times = collections.Counter()
        for kernel in self.costs.kernels:
            times[label(kernel)] += 1000 * kernel.seconds * kernel.launches
        return times

    def __repr__(self):
        return (
            f"{self.ms:.2f} ms, {self.kernels} kernels, {self.waits} waits on the host, "
            f"{self.attention_calls} calls to cuDNN's attention, {self.peak_gb:.1f} GB"
        )


def estimate(lowered):
    """Compiles a `jax.stages.Lowered` whose arguments are on `h100s`, and gives its Estimate."""
    # Without a card XLA cannot tune Triton's products, so they all go to cuBLAS.
    compiled = lowered.compile({"xla_gpu_enable_triton_gemm": False})
    shardings = jax.tree.leaves(compiled.output_shardings)
    if any(device.platform == "cpu" for sharding in shardings for device in sharding.device_set):
        raise ValueError(
            "estimate got a program for the CPU. Lower it with arguments from on_h100(...), or "
            "with a mesh of h100s(n)."
        )
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak_gb = (held + memory.temp_size_in_bytes) / 1e9
    return Estimate(costs_of(hlo.parse(compiled.as_text())), peak_gb)


def source_of(instruction):
    """The path of JAX operations that an instruction came from, or "" if XLA added it."""
    return instruction.find(r'op_name="(.*?)"') or ""


def _description(kernel):
    instruction = kernel.instruction
    name = instruction.name.rstrip(".0123456789") if kernel.kind == "other" else kernel.kind
    operation = source_of(instruction).rpartition("/")[2]
    return " ".join([name, *map(str, instruction.results[:3]), operation]).strip()
