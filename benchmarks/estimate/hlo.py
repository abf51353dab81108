"""Reads the text of a compiled XLA program into computations and their instructions."""

import math
import re
from typing import NamedTuple

_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) "
    r"(?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>,.*)?"
)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_REFERENCE = re.compile(r"%([^\s,{}]+)")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def nbytes(self):
        """The first number in a dtype's name is its bits: bf16, f8e4m3fn, s4. A token has none."""
        if self.dtype == "pred":
            return self.size
        bits = re.search(r"\d+", self.dtype)
        return self.size * int(bits[0]) / 8 if bits else 0

    def __str__(self):
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    opcode: str
    #: One array, or those of a tuple.
    results: list[Array]
    operands: list["Instruction"]
    #: The text after the operands.
    attributes: str

    @property
    def nbytes(self):
        return sum(array.nbytes for array in self.results)

    def find(self, pattern):
        """The first group of a regular expression in the attributes, or None."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else None


class Program(NamedTuple):
    #: The instructions of each computation, by its name.
    computations: dict[str, list[Instruction]]
    entry: list[Instruction]

    def called_by(self, instruction):
        """The computations that it names, such as a fusion's body or a conditional's branches."""
        names = _REFERENCE.findall(instruction.attributes.partition("metadata=")[0])
        return [self.computations[name] for name in names if name in self.computations]


def parse(text):
    """The Program in the text that `jax.stages.Compiled.as_text` gives."""
    computations, entry = {}, None
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            instructions = computations[header["name"]] = []
            by_name = {}
            entry = instructions if header["entry"] else entry
        elif parts := _INSTRUCTION.fullmatch(line):
            names = _REFERENCE.findall(parts["operands"])
            instruction = by_name[parts["name"]] = Instruction(
                parts["name"],
                parts["opcode"],
                results=_arrays(parts["type"]),
                operands=[by_name[name] for name in names if name in by_name],
                attributes=parts["attributes"] or "",
            )
            instructions.append(instruction)
    if entry is None:
        raise ValueError("This text has no ENTRY computation. Pass that of a compiled program.")
    return Program(computations, entry)


def _arrays(text):
    return [
        Array(dtype, tuple(int(length) for length in shape.split(",") if length))
        for dtype, shape in _ARRAY.findall(text)
    ]
