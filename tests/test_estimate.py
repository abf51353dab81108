"""The benchmarks' estimate of an H100's time, on programs small enough to work out by hand."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import workloads
from benchmarks.estimate import Estimate, estimate, hlo
from benchmarks.estimate.costs import costs_of

LAUNCH, BANDWIDTH = 1.5e-6, 2.8e12
MATRIX = "bf16[4096,4096]{1,0}"
MATRIX_BYTES = 2 * 4096**2


def computation(name, *instructions):
    return "\n".join([f"{name} (p: f32[]) -> f32[] {{", *(f"  {x}" for x in instructions), "}\n"])


def estimated(*computations):
    return Estimate(costs_of(hlo.parse("\n".join(["HloModule step\n", *computations]))), 0.0)


def library_call(target, left, right, result, config="{}"):
    """The one kernel of a program that calls cuBLAS or cuDNN, which also returns a workspace."""
    entry = computation(
        "ENTRY %main",
        f"%a = {left} parameter(0)",
        f"%b = {right} parameter(1)",
        f'ROOT %call = ({result}, s8[33554432]) custom-call(%a, %b), custom_call_target="{target}"'
        f", backend_config={config}",
    )
    (kernel,) = estimated(entry).costs.kernels
    return kernel.kind, pytest.approx(kernel.seconds - LAUNCH)


def test_instructions_have_their_results_operands_and_callees():
    text = computation("%body.1", "ROOT %x = f32[] parameter(0)") + computation(
        "ENTRY %main.2",
        "%a = bf16[2,3]{1,0} parameter(0)",
        "ROOT %f.7 = (f32[], /*index=1*/pred[5]{0}) fusion(%a, /*index=1*/%a), calls=%body.1, "
        'metadata={op_name="jit(f)/%main.2"}',
    )
    program = hlo.parse(text)
    parameter, fusion = program.entry
    assert (fusion.name, fusion.opcode, fusion.operands) == ("f.7", "fusion", [parameter] * 2)
    assert fusion.results == [("f32", ()), ("pred", (5,))]
    assert program.called_by(fusion) == [program.computations["body.1"]]


def test_text_that_is_no_compiled_program_is_refused():
    with pytest.raises(ValueError, match="no ENTRY"):
        hlo.parse(jax.jit(jnp.sin).lower(1.0).as_text())


@pytest.mark.parametrize(
    ("dtype", "nbytes"),
    [("f32", 32), ("bf16", 16), ("f8e4m3fn", 8), ("s4", 4), ("pred", 8), ("c64", 64), ("token", 0)],
)
def test_bytes_of_each_dtype(dtype, nbytes):
    assert hlo.Array(dtype, (2, 4)).nbytes == nbytes


@pytest.mark.parametrize(
    ("result", "body", "traffic"),
    [
        (MATRIX, "negate(%whole)", 2 * MATRIX_BYTES + 8192),
        ("bf16[1,4096]", "slice(%whole), slice={[0:1], [0:4096]}", 3 * 8192),
        (MATRIX, "dynamic-update-slice(%whole, %part)", 8192),
    ],
)
def test_a_fusion_costs_the_bytes_that_it_touches(result, body, traffic):
    inputs = f"%whole = {MATRIX} parameter(0)", "%part = bf16[1,4096] parameter(1)"
    found = estimated(
        computation("%fused", *inputs, f"ROOT %y = {result} {body}"),
        computation("ENTRY %main", *inputs, f"%f = {result} fusion(%whole, %part), calls=%fused"),
    )
    assert found.kernels == 1
    assert found.ms == pytest.approx(1000 * (LAUNCH + traffic / BANDWIDTH))


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "seconds"),
    [
        ("bf16", 4096, 4096, 2 * 4096**3 / 680e12),
        ("f32", 4096, 4096, 2 * 4096**3 / 680e12 / 0.45),
        ("bf16", 4096, 4095, 2 * 4096**2 * 4095 / 680e12 / 0.4),
        ("bf16", 1, 4096, (MATRIX_BYTES + 2 * 8192) / BANDWIDTH),
    ],
)
def test_a_product_costs_the_longer_of_arithmetic_and_traffic(dtype, rows, columns, seconds):
    arrays = (f"{dtype}[{m},{n}]" for m, n in [(rows, 4096), (4096, columns), (rows, columns)])
    config = '{"lhs_contracting_dimensions":["1"]}'
    assert library_call("__cublas$lt$matmul", *arrays, config) == ("product", seconds)


@pytest.mark.parametrize(
    ("target", "mask", "passes"),
    [("Softmax", "NO_MASK", 1), ("Softmax", "CAUSAL", 0.5), ("SoftmaxBackward", "NO_MASK", 2.5)],
)
def test_attention_costs_two_products_for_each_score(target, mask, passes):
    scores = '"intermediate_tensor_shape":{"dimensions":["2","8","4096","4096"]}'
    config, arrays = f'{{{scores},"mask_type":"{mask}"}}', ["bf16[2,4096,8,64]"] * 3
    seconds = passes * 2 * (2 * 2 * 8 * 4096**2 * 64) / 330e12
    assert library_call(f"__cudnn$fmha{target}", *arrays, config) == ("attention", seconds)


def test_the_three_passes_of_a_strided_convolution_cost_the_same():
    x, weight, y = "bf16[64,56,56,256]", "bf16[512,3,3,256]", "bf16[64,28,28,512]"
    expected = "convolution", 2 * (64 * 28 * 28) * (512 * 3 * 3 * 256) / 500e12
    assert library_call("__cudnn$convForward", x, weight, y) == expected
    assert library_call("__cudnn$convBackwardInput", y, weight, x) == expected
    assert library_call("__cudnn$convBackwardFilter", x, y, weight) == expected


LOOP = "while(%x), condition=%idle, body=%busy"


@pytest.mark.parametrize(
    ("control", "kernels", "waits"),
    [
        (LOOP + ', backend_config={"known_trip_count":{"n":"12"}}', 12, 0),
        (LOOP, 1, 1),
        ("conditional(%x, %x, %x), branch_computations={%busy, %busy}", 2, 1),
        ("call(%x), to_apply=%busy", 1, 0),
    ],
)
def test_control_flow_waits_on_the_host_unless_its_course_is_known(control, kernels, waits):
    x = "%x = f32[8] parameter(0)"
    found = estimated(
        computation("%idle", x),
        computation("%busy", x, 'ROOT %copy.3 = f32[8] copy(%x), metadata={op_name="jit(f)/neg"}'),
        computation("ENTRY %main", x, f"ROOT %y = f32[8] {control}"),
    )
    assert (found.kernels, found.waits) == (kernels, waits)
    assert found.largest() == [(found.ms, kernels, "copy f32[8] neg")]


@pytest.mark.cpu
def test_a_program_for_the_cpu_is_refused():
    with pytest.raises(ValueError, match="program for the CPU"):
        estimate(jax.jit(jnp.sin).lower(1.0))


def test_a_blank_workload_has_the_real_shapes_and_holds_no_weights():
    real, blank = (workloads.build("gpt2-tiny", blank) for blank in (False, True))
    for part in (lambda x: x.x, lambda x: x.layers[0].tokens):
        assert (part(blank).shape, part(blank).dtype) == (part(real).shape, part(real).dtype)
        assert not any(part(blank).strides)
