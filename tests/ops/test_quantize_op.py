"""quantize gives the bytes that plain PyTorch computes on the CPU, on every device."""

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import BLOCK, GROUP, ROW, STORAGES, TENSOR, quant_gemm
from reference import (
    DTYPES,
    FLOATS,
    FP8,
    PACKED,
    QUANTIZED,
    SCALES,
    WHOLE,
    assert_exact,
    assert_same_bits,
    bits,
    code_values,
    decode,
    encode,
    spread,
)

import torch_ck

BLOCKS = [GROUP, BLOCK, ROW, TENSOR, (1, 16), (1, 32), (1, 512), (4, 64), (WHOLE, 32), (8, WHOLE)]


def target(name):
    return name if name in PACKED else DTYPES[name]


def sample(shape, name, x_name="bf16"):
    """Values whose scales are in the normal range of every scale dtype."""
    generator = torch.Generator().manual_seed(0)
    magnitude = torch.rand(shape, generator=generator) ** 4 + 0.05
    sign = torch.randint(2, shape, generator=generator) * 2 - 1
    return (magnitude * sign * code_values(name).nan_to_num(0, 0, 0).max()).to(DTYPES[x_name])


def check(x, name, block, device, scale_name="fp32", storage="dense"):
    expected_q, expected_scale = reference.quantize(x, name, block, scale_name)
    moved = STORAGES[storage](x.to(device))
    q, scale = torch_ck.quantize(moved, target(name), block, scale_dtype=DTYPES[scale_name])
    assert q.device == scale.device == moved.device
    assert_same_bits(scale, expected_scale)
    assert_same_bits(bits(q) if name == "fp4" else q, expected_q)


@pytest.mark.parametrize("x_name", FLOATS)
@pytest.mark.parametrize("name", QUANTIZED)
def test_every_format_and_blocking(device, name, x_name):
    for shape in ((130, 512), (5, 330)):
        x = sample(shape, name, x_name)
        for block in BLOCKS:
            check(x, name, block, device)


@pytest.mark.parametrize(
    ("name", "scale_name"),
    [(q, s) for q in QUANTIZED for s in SCALES if (q, s) != ("int4", "e8m0")],
)
def test_every_scale_dtype(device, name, scale_name):
    for block in (GROUP, (1, 32), BLOCK, ROW):
        check(sample((9, 384), name), name, block, device, scale_name)


@pytest.mark.parametrize("shape", [(1, 7168), (3, 70000), (2100, 256), (40000, 16)], ids=str)
def test_long_and_tall_inputs(device, shape):
    x = sample(shape, "e4m3")
    for block in (GROUP, BLOCK, ROW, TENSOR):
        check(x, "e4m3", block, device)


@settings(max_examples=100)
@given(
    rows=st.integers(1, 140),
    k=st.integers(1, 600),
    name=st.sampled_from(QUANTIZED),
    x_name=st.sampled_from(FLOATS),
    block=st.sampled_from(BLOCKS),
    storage=st.sampled_from(list(STORAGES)),
)
def test_random_calls(device, rows, k, name, x_name, block, storage):
    shape = (rows, k + k % 2 if name in PACKED else k)
    check(sample(shape, name, x_name), name, block, device, storage=storage)


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("x_name", ["bf16", "fp16"])
@pytest.mark.parametrize("value", [1.0, 3.0, -0.7])
def test_given_scale_rounds_and_saturates_every_input(device, name, x_name, value):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(DTYPES[x_name]).view(-1, 256)
    x = torch.where(x.isfinite(), x, 0)
    scales = torch.full((len(x), 2), value)
    quotient = (x.float() / scales[:, :1]).nan_to_num()
    for scale in (scales.to(device), scales[0, 0].to(device)):
        q, returned = torch_ck.quantize(x.to(device), target(name), GROUP, scale=scale)
        assert_same_bits(bits(q), bits(encode(quotient, name)))
        assert_same_bits(returned, scale)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quotients_next_to_a_tie(device, name):
    # Multiplying by a reciprocal instead of dividing moves these across the tie.
    values = code_values(name)
    values = values[values.isfinite()].unique().float()
    ties = (values[1:] + values[:-1]) / 2
    scale = torch.linspace(0.5, 1, 64)[:, None]
    x = ties * scale
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2), values.max() * scale], dim=1)
    x = torch.nn.functional.pad(x, (0, x.shape[1] % 2))
    q, _ = torch_ck.quantize(x.to(device), target(name), ROW, scale=scale.to(device))
    assert_same_bits(bits(q), bits(encode(x / scale, name)))
    check(x, name, ROW, device)


def test_defaults_are_e4m3_in_groups_of_128(device):
    x = sample((3, 300), "e4m3")
    expected = reference.quantize(x, "e4m3", GROUP)
    for function in (torch_ck.quantize, torch.ops.ck.quantize):
        for out, wanted in zip(function(x.to(device)), expected, strict=True):
            assert_same_bits(out, wanted)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("block", [GROUP, ROW], ids=str)
def test_leading_axes(device, leading, block):
    x = sample((torch.Size(leading).numel(), 256), "e4m3")
    results = torch_ck.quantize(x.view(*leading, 256).to(device), block_size=block)
    for out, expected in zip(results, reference.quantize(x, "e4m3", block), strict=True):
        assert_same_bits(out, expected.view(*leading, -1))


def test_blocks_stay_inside_each_matrix_of_a_stack(device):
    x = sample((3, 130, 256), "e4m3")
    q, scale = torch_ck.quantize(x.to(device), block_size=BLOCK)
    for i, matrix in enumerate(x):
        expected_q, expected_scale = reference.quantize(matrix, "e4m3", BLOCK)
        assert_same_bits(q[i], expected_q)
        assert_same_bits(scale[i], expected_scale)


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("block", [GROUP, ROW, TENSOR], ids=str)
def test_empty_input(device, shape, block):
    q, scale = torch_ck.quantize(torch.empty(shape, device=device), block_size=block)
    assert (q.shape, scale.shape) == (shape, reference.grid_shape(shape, block))
    assert scale.isfinite().all()


SCALED_FORMATS = [(q, "fp32") for q in QUANTIZED] + [("fp4", "e8m0"), ("e4m3", "e8m0")]


@pytest.mark.parametrize(("name", "scale_name"), [*SCALED_FORMATS, ("int4", "fp16")])
def test_all_zero_block(device, name, scale_name):
    x = sample((2, 256), name)
    x[0] = 0
    q, scale = torch_ck.quantize(x.to(device), target(name), scale_dtype=DTYPES[scale_name])
    assert decode(scale, scale_name).isfinite().all()
    assert (decode(q[0], name) == 0).all()
    assert_same_bits(bits(q[1:]), bits(reference.quantize(x[1:], name, GROUP, scale_name)[0]))


@pytest.mark.parametrize("magnitude", [1e-44, 1e-38, 3e38])
@pytest.mark.parametrize("name", QUANTIZED)
def test_extreme_finite_blocks_stay_finite(device, name, magnitude):
    x = torch.full((2, 128), magnitude, device=device)
    x[:, 1::2] = 0
    q, scale = torch_ck.quantize(x, target(name))
    assert torch.allclose(decode(q, name) * scale, x.double(), rtol=2**-4, atol=2**-126)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(("name", "scale_name"), SCALED_FORMATS)
def test_non_finite_input_never_gives_a_finite_product(device, name, scale_name, bad):
    x = sample((3, 256), name).to(device)
    x[1, 200] = bad
    weight = torch.ones(2, 256, dtype=torch.bfloat16, device=device)
    unit = encode(torch.ones(3, 2, device=device), scale_name)
    for block, given_scale in ((GROUP, None), (ROW, None), (GROUP, unit)):
        q, scale = torch_ck.quantize(
            x, target(name), block, scale_dtype=DTYPES[scale_name], scale=given_scale
        )
        finite = quant_gemm(q, weight, scale, out_dtype=torch.float32).isfinite()
        assert finite.tolist() == [[True, True], [False, False], [True, True]]


@pytest.mark.parametrize("name", [name for name in FP8 if "fnuz" in name])
def test_fnuz_has_no_negative_zero(device, name):
    q, _ = torch_ck.quantize(torch.tensor([1, -1e-12, -0.0], device=device), DTYPES[name])
    assert bits(q).tolist() == [0x7F, 0, 0]


@pytest.mark.parametrize(("name", "scale_name"), SCALED_FORMATS)
def test_pair_feeds_quant_gemm_and_dequantize(device, name, scale_name):
    operands = []
    for rows, block in ((5, GROUP), (200, BLOCK)):
        x = sample((rows, 320), name).to(device)
        q, scale = torch_ck.quantize(x, target(name), block, scale_dtype=DTYPES[scale_name])
        values = decode(q, name) * spread(decode(scale, scale_name), x.shape, block)
        restored = torch_ck.dequantize(q, scale)
        assert_exact(restored, values.float())
        operands.append((q, scale, values))
    (a, a_scale, a_values), (b, b_scale, b_values) = operands
    reference.assert_within_bound(quant_gemm(a, b, a_scale, b_scale), a_values, b_values)
