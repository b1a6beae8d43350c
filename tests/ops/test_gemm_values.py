"""Element formats, scale modes, the error bound and non-finite values."""

import pytest
import reference
import torch
from problems import (
    BLOCK,
    FAMILIES,
    GROUP,
    LAYOUTS,
    ROW,
    TENSOR,
    Case,
    check_all,
    every,
    ones,
    poisoned,
    quant_gemm,
)
from reference import (
    DTYPES,
    FLOATS,
    FP8,
    OPERANDS,
    PACKED,
    QUANTIZED,
    SCALES,
    WHOLE,
    assert_exact,
    bits,
    code_values,
    decode,
    encode,
    stored,
)

# One M for the kernels of a few rows, and one for the tiled ones.
ROWS = (3, 70)


@pytest.mark.parametrize("a", OPERANDS)
@pytest.mark.parametrize("b", OPERANDS)
def test_every_pairing(device, a, b):
    base = Case(a=a, b=b, n=136, k=288)
    check_all(every(base, m=ROWS, data=["integer", "gaussian"]), device)


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("side", "ab")
def test_every_code_decodes_exactly(device, name, side):
    # Row i holds code i at column i % K, and zero elsewhere; the other operand is all ones.
    values = code_values(name, device)
    rows, k = 256, 128
    index = torch.arange(rows, device=device)
    codes = torch.full((rows, k), 8 if name == "int4" else 0, device=device)
    codes[index, index % k] = index % len(values)
    expected = values[index % len(values)]
    for other in dict.fromkeys([name, "e4m3", "bf16", "fp16"]):
        for count in (1, 16, 80):
            call = {side: stored(codes, name)}
            other_side = "b" if side == "a" else "a"
            call[other_side] = encode(torch.ones(count, k, device=device), other)
            for operand, format_name in ((side, name), (other_side, other)):
                if format_name in PACKED:
                    call[f"{operand}_format"] = format_name
            out = quant_gemm(**call, out_dtype=torch.float32)
            out = out.T if side == "a" else out
            finite = expected.isfinite()
            assert_exact(out[:, finite], expected[finite].expand(count, -1))
            assert out[:, expected.isnan()].isnan().all()
            assert not out[:, ~finite].isfinite().any()


@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("b", ["e4m3", "int8", "int4", "fp4", "bf16", "fp16"])
def test_16_bit_activations_keep_every_bit(device, name, b):
    for m in ROWS:
        a = Case(m=m, k=128, a=name, data="gaussian").build(device).a
        identity = encode(torch.eye(128, device=device), b)
        named = {"b_format": b} if b in PACKED else {}
        assert_exact(quant_gemm(a, identity, out_dtype=torch.float32, **named), a.double())


A_BLOCKS = [None, TENSOR, ROW, (1, 16), (1, 32), (1, 64), GROUP, (1, 256)]
B_BLOCKS = [*A_BLOCKS, BLOCK, (2, 16), (8, 128), (64, 64), (256, 512), (32, WHOLE), (WHOLE, 128)]


@pytest.mark.parametrize("b_block", B_BLOCKS, ids=str)
@pytest.mark.parametrize(("a", "b"), [("e4m3", "e4m3"), ("bf16", "int4"), ("int8", "int8")])
def test_any_a_scale_goes_with_any_b_scale(device, a, b, b_block):
    cases = every(Case(n=272, k=1024, a=a, b=b, b_block=b_block), a_block=A_BLOCKS)
    check_all((case.but(m=ROWS[i % 2]) for i, case in enumerate(cases)), device)


@pytest.mark.parametrize("gk", [16, 32, 64, 128, 256, 512])
@pytest.mark.parametrize(("a", "b"), [("e4m3", "e4m3"), ("bf16", "fp4")])
def test_last_block_may_be_short(device, a, b, gk):
    base = Case(n=150, a=a, b=b, a_block=(1, gk))
    blocks = [(1, gk), (4, gk), (128, gk)]
    check_all(every(base, m=ROWS, k=[gk + 2, 2 * gk + 16], b_block=blocks), device)


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "fp8-tensor", "w4-int4", "w4-mxfp4"])
def test_every_scale_dtype(device, family, name):
    base = FAMILIES[family].but(data="gaussian", b_scale=name)
    check_all(every(base, m=ROWS, a_scale=[name, "fp32"]), device)


@pytest.mark.parametrize("name", [*FP8, "e8m0"])
@pytest.mark.parametrize("k", [128, 256])
def test_every_scale_code(device, name, k):
    # Only the first element of each row is set, so the result is its scale.
    values = code_values(name, device)
    usable = values.isnan() | (values.isfinite() & ((values == 0) | (values.abs() >= 2.0**-126)))
    codes = usable.nonzero()
    scale = stored(codes.expand(-1, k // 128).contiguous(), name)
    coded = ones(len(codes), k, device)
    bits(coded)[:, 1:] = 0
    plain = ones(2, k, device)
    expected = values[codes].expand(-1, 2)
    assert_exact(quant_gemm(coded, plain, scale, None, out_dtype=torch.float32), expected)
    assert_exact(quant_gemm(plain, coded, None, scale, out_dtype=torch.float32).T, expected)


@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "int8-row", "w8-int8", "w4-zeros"])
def test_scales_may_be_negative_or_zero(device, family):
    for m in ROWS:
        problem = FAMILIES[family].but(m=m, n=400).build(device)
        for scale in (problem.a_scale, problem.b_scale):
            if scale is not None:
                scale *= problem.integers(-1, 1, scale.shape)
        problem.check()


@pytest.mark.parametrize("block", [TENSOR, ROW])
@pytest.mark.parametrize(("a", "b"), [("bf16", "e4m3"), ("fp16", "int4"), ("e4m3", "e4m3")])
def test_row_and_tensor_scales_are_not_rounded(device, a, b, block):
    for m in ROWS:
        problem = Case(m=m, a=a, b=b, a_block=None, b_block=block).build(device)
        problem.b_scale *= 1 + 2**-12
        assert torch.allclose(problem.run().double(), problem.expected(), rtol=2**-22, atol=0)


@pytest.mark.parametrize("family", ["fp8-block", "w8-fp8", "w4-zeros", "w4-mxfp4"])
@pytest.mark.parametrize("exponent", [-40, 40])
def test_scales_beyond_the_range_of_float16(device, family, exponent):
    for a in dict.fromkeys([FAMILIES[family].a, "fp16"]):
        for m in ROWS:
            problem = FAMILIES[family].but(m=m, a=a, data="gaussian").build(device)
            name = problem.case.b_scale
            problem.b_scale = encode(decode(problem.b_scale, name).float() * 2.0**exponent, name)
            problem.check()


@pytest.mark.parametrize("block", [TENSOR, ROW, (1, 16), (1, 32), (1, 64), GROUP, BLOCK], ids=str)
@pytest.mark.parametrize("a", ["bf16", "fp16", "e4m3", "int8"])
def test_zero_points(device, a, block):
    base = Case(a=a, b="int4", a_block=None, b_block=block, zero_points=True, layout="preshuffled")
    check_all(every(base, m=ROWS, data=["integer", "gaussian"]), device)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_output_and_bias_dtype(device, family):
    cases = every(FAMILIES[family].but(k=256), out=FLOATS, bias=FLOATS)
    check_all((case.but(m=ROWS[i % 2]) for i, case in enumerate(cases)), device)


@pytest.mark.parametrize("a", OPERANDS)
def test_default_output_dtype(device, a):
    out = quant_gemm(**Case(a=a).build(device).arguments())
    assert out.dtype == (DTYPES[a] if a in FLOATS else torch.bfloat16)


@pytest.mark.parametrize("data", ["gaussian", "positive", "outliers"])
@pytest.mark.parametrize("family", FAMILIES)
def test_error_bound(device, family, data):
    base = FAMILIES[family].but(n=64, k=4096, data=data, bias="bf16")
    check_all([base.but(m=1, out="bf16"), base.but(m=16), base.but(m=130)], device)


@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "fp8-tensor", "w8-fp8"])
def test_long_sums_are_not_truncated(device, family):
    base = FAMILIES[family].but(n=16, k=32768, data="positive", split_k=1)
    check_all(every(base, m=[2, 130]), device)


@pytest.mark.parametrize("name", FP8)
def test_error_bound_on_codes_of_any_size(device, name):
    for m in ROWS:
        problem = Case(m=m, a=name, b=name).build(device)
        finite = code_values(name, device).isfinite().nonzero().flatten()
        for operand in (problem.a, problem.b):
            bits(operand).copy_(finite[problem.integers(0, len(finite) - 1, operand.shape)])
        reference.assert_within_bound(problem.run(), *problem.dequantized(), any_data=True)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("split_k", [None, 1])
def test_integer_sums_do_not_overflow(device, m, split_k):
    k = 2**18
    a = torch.full((m, k), -128, dtype=torch.int8, device=device)
    out = quant_gemm(a, a[:3], out_dtype=torch.float32, split_k=split_k)
    assert_exact(out, torch.full((m, 3), 2.0**32, device=device))


def test_uint8_means_what_its_scale_or_format_says(device):
    pairs = torch.full((1, 16), 0x7A, dtype=torch.uint8, device=device)
    even, odd = torch.eye(32, dtype=torch.bfloat16, device=device)[:2]
    a = torch.stack([even, odd])
    one = torch.ones(1, device=device)
    e8m0 = torch.full((1,), 127, dtype=torch.uint8, device=device)
    as_int4, as_fp4 = [[2.0], [-1.0]], [[-1.0], [6.0]]
    assert quant_gemm(a, pairs).tolist() == as_int4
    assert quant_gemm(a, pairs, None, one).tolist() == as_int4
    assert quant_gemm(a, pairs, e8m0, one).tolist() == as_int4
    assert quant_gemm(a, pairs, None, e8m0, b_format="int4").tolist() == as_int4
    assert quant_gemm(a, pairs, None, e8m0).tolist() == as_fp4
    assert quant_gemm(a, pairs, None, e8m0.view(torch.float8_e8m0fnu)).tolist() == as_fp4
    assert quant_gemm(a, pairs, None, one, b_format="fp4").tolist() == as_fp4
    assert quant_gemm(a, pairs.view(torch.float4_e2m1fn_x2), None, one).tolist() == as_fp4
    assert quant_gemm(pairs.view(torch.float4_e2m1fn_x2), a).T.tolist() == as_fp4
    assert quant_gemm(pairs, a, e8m0).T.tolist() == as_fp4
    assert quant_gemm(pairs, a, one).T.tolist() == as_int4


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("family", FAMILIES)
def test_nan_reaches_its_outputs_and_no_others(device, family, m):
    for layout, split_k in zip(LAYOUTS, (None, 1, 2), strict=True):
        case = FAMILIES[family].but(m=m, n=272, k=416, bias="fp32", layout=layout, split_k=split_k)
        for name in ("a", "b", "a_scale", "b_scale", "bias"):
            problem = case.build(device)
            tensor = getattr(problem, name)
            if tensor is None or getattr(case, name) in ("int8", *PACKED):
                continue
            # A row's first element is what a kernel meets if it runs off the end of the row before.
            place = (tensor.shape[0] // 2, 0)[: tensor.dim()]
            bits(tensor)[place] = bits(poisoned((), tensor.dtype, device))
            out = problem.run()
            assert out.isnan().any(), name
            problem.verify(out)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias"])
@pytest.mark.parametrize(("a", "b"), [("e5m2", "e5m2"), ("bf16", "e5m2"), ("fp16", "bf16")])
def test_infinity_makes_its_outputs_non_finite(device, a, b, name, m):
    problem = Case(m=m, n=272, k=400, a=a, b=b, bias="fp16").build(device)
    tensor = getattr(problem, name)
    place = (tensor.shape[0] // 2, -1)[: tensor.dim()]
    bits(tensor)[place] = bits(torch.tensor(torch.inf, device=device).to(tensor.dtype))
    out, expected = problem.run(), problem.expected()
    finite = expected.isfinite()
    assert not finite.all()
    assert torch.equal(out.isfinite(), finite)
    assert_exact(out[finite], expected[finite])
