"""The time of each kernel of a program on an H100.

A kernel costs its launch, and then the longer of two times: that of its memory traffic, and for a
call to cuBLAS or cuDNN, that of its arithmetic. The rates are those that an H100 was measured to
reach. They describe the card, so never adjust them to make a result of lampjax look right.

This leaves out the host's work, arithmetic in fused kernels, and the links between cards: a
collective counts only as traffic in its own card's memory.
"""

import math
import re
from typing import NamedTuple

from benchmarks.estimate.hlo import Instruction

LAUNCH_SECONDS = 1.5e-6
BYTES_A_SECOND = 2.8e12
#: Floating-point operations a second, in bfloat16.
PRODUCT_RATE, ATTENTION_RATE, CONVOLUTION_RATE = 680e12, 330e12, 500e12
#: How fast products in other dtypes are, beside those in bfloat16.
DTYPE_SPEEDS = {"f32": 0.45, "f8e4m3fn": 1.75, "f8e5m2": 1.75}
#: The same for a product with a last axis that is no multiple of 8, which rules out fast kernels.
UNALIGNED_SPEED = 0.4
#: The arithmetic of attention's backward pass, in forward passes.
BACKWARD_PASSES = 2.5

_WITHOUT_KERNEL = {
    *("parameter", "constant", "bitcast", "tuple", "get-tuple-element"),
    *("partition-id", "after-all", "fusion-done"),
}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_PARTIAL_WRITES = {"dynamic-update-slice", "scatter"}
_WORKSPACE_DTYPES = {"s8", "u8"}


class Kernel(NamedTuple):
    instruction: Instruction
    #: "product", "attention", "convolution" or "other".
    kind: str
    #: The time of one launch.
    seconds: float
    launches: int


class Costs(NamedTuple):
    kernels: list[Kernel]
    #: The conditionals and loops of unknown length. At each, the card idles until the host has
    #: read a flag.
    waits: list[Instruction]


def costs_of(program):
    """A loop of unknown length counts as one pass, and a conditional as all of its branches."""
    costs = Costs([], [])

    def visit(instructions, launches):
        for instruction in instructions:
            if instruction.opcode in ("while", "conditional", "call"):
                trips = instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
                if trips is None and instruction.opcode != "call":
                    costs.waits.append(instruction)
                for computation in program.called_by(instruction):
                    visit(computation, launches * int(trips or 1))
            elif call := _sliced_library_call(program, instruction):
                costs.kernels.append(_kernel(program, call, launches))
            elif instruction.opcode not in _WITHOUT_KERNEL:
                costs.kernels.append(_kernel(program, instruction, launches))

    visit(program.entry, 1)
    return costs


def _sliced_library_call(program, instruction):
    """In a loop, XLA wraps a call that reads or writes a slice in place as a fusion."""
    inner = program.called_by(instruction)[0] if instruction.opcode == "fusion" else ()
    return next((x for x in inner if x.opcode == "custom-call"), None)


def _kernel(program, instruction, launches):
    kind, arithmetic = "other", 0.0
    if instruction.opcode == "custom-call":
        kind, arithmetic = _library_call(instruction)
        results = [x for x in instruction.results if x.dtype not in _WORKSPACE_DTYPES]
        instruction = instruction._replace(results=results)
    if instruction.opcode == "fusion-start":  # Its results are its operands, its own, and a flag.
        own = instruction.results[len(instruction.operands) : -1]
        instruction = instruction._replace(opcode="fusion", results=own)
    traffic = instruction.nbytes + sum(operand.nbytes for operand in instruction.operands)
    if instruction.opcode == "fusion":
        traffic -= _untouched_bytes(program.called_by(instruction)[0])
    seconds = LAUNCH_SECONDS + max(arithmetic, traffic / BYTES_A_SECOND)
    return Kernel(instruction, kind, seconds, launches)


def _untouched_bytes(fusion):
    """The bytes in a fusion's operands and results that it neither reads nor writes."""
    untouched = 0
    for parameter in (x for x in fusion if x.opcode == "parameter"):
        views = {parameter.name}
        views |= {x.name for x in _users(fusion, views) if x.opcode == "bitcast"}
        users = [x for x in _users(fusion, views) if x.name not in views]
        if not users or any(x.operands[0].name not in views for x in users):
            continue
        opcodes = {x.opcode for x in users}
        if opcodes <= _PARTIAL_READS:
            untouched += max(parameter.nbytes - sum(x.nbytes for x in users), 0)
        elif opcodes <= _PARTIAL_WRITES:  # In place: the operand and the result are one buffer.
            untouched += 2 * parameter.nbytes
    return untouched


def _users(instructions, names):
    return [x for x in instructions if any(operand.name in names for operand in x.operands)]


def _library_call(call):
    """The kind of a custom call, and the seconds of its arithmetic."""
    target = call.find(r'custom_call_target="(.*?)"')
    inputs = [operand.results[0] for operand in call.operands if operand.results]
    if "cublas" in target:
        return "product", _product_seconds(call, *inputs[:2])
    if "fmha" in target:
        return "attention", _attention_seconds(call, inputs[0], "Backward" in target)
    if "cudnn$conv" in target:
        return "convolution", _convolution_seconds(call, *inputs[:2], "BackwardFilter" in target)
    return "other", 0.0


def _product_seconds(call, left, right):
    result = call.results[0]
    contracted = _integers(call.find(r'"lhs_contracting_dimensions":\[(.*?)\]'))
    operations = 2 * result.size * math.prod(left.shape[axis] for axis in contracted)
    rate = PRODUCT_RATE * DTYPE_SPEEDS.get(left.dtype, 1)
    if any(array.shape[-1] % 8 for array in (left, right, result)):
        rate *= UNALIGNED_SPEED
    return operations / rate


def _attention_seconds(call, query, is_backward):
    scores = _integers(call.find(r'"intermediate_tensor_shape".*?"dimensions": ?\[(.*?)\]'))
    operations = 4 * math.prod(scores) * query.shape[-1]  # Two products.
    if 'CAUSAL"' in call.attributes:
        operations /= 2
    return operations * (BACKWARD_PASSES if is_backward else 1) / ATTENTION_RATE


def _convolution_seconds(call, first, second, gives_filter):
    """Each weight of the filter is used once for each pixel of the smaller image."""
    result = call.results[0]
    weights, images = (result, (first, second)) if gives_filter else (second, (first, result))
    pixels = min(math.prod(image.shape[:-1]) for image in images)
    return 2 * pixels * weights.size / CONVOLUTION_RATE


def _integers(text):
    return [int(digits) for digits in re.findall(r"\d+", text)]
