"""Weight-only quantization and INT8, at sizes that reach each of their wgmma kernels on sm_90."""

import itertools

import pytest
import reference
import torch
from problems import BLOCK, GROUP, ROW, STORAGES, TENSOR, Case, check_all, every, padded_rows
from reference import FLOATS, bits, decode, encode

WEIGHT_ONLY = {
    "int4-128": Case(b="int4", b_block=GROUP, b_scale="bf16"),
    "int4-64-zeros": Case(b="int4", b_block=(1, 64), b_scale="fp16", zero_points=True),
    "int4-32": Case(b="int4", b_block=(1, 32)),
    "int4-row-zeros": Case(b="int4", b_block=ROW, zero_points=True),
    "mxfp4": Case(b="fp4", b_block=(1, 32), b_scale="e8m0"),
    "fp8-tensor": Case(b_block=TENSOR),
    "fp8-block": Case(b_block=BLOCK),
    "int8-row": Case(b="int8", b_block=ROW, b_scale="bf16"),
    "int8-block": Case(b="int8", b_block=BLOCK),
}
SCHEMES = {
    f"{name}-{a}": case.but(a=a, a_block=None)
    for name, case in WEIGHT_ONLY.items()
    for a in ("bf16", "fp16")
} | {
    "int8-int8-row": Case(a="int8", b="int8", a_block=ROW, b_block=ROW),
    "int8-int8-tensor": Case(a="int8", b="int8", a_block=TENSOR, b_block=TENSOR),
    "int4-128-fp8-groups": WEIGHT_ONLY["int4-128"],
    "int4-row-fp8-tensor": Case(b="int4", a_block=TENSOR, b_block=ROW),
    "mxfp4-fp8-row": WEIGHT_ONLY["mxfp4"].but(a_block=ROW),
    "mxfp4-fp8-groups": WEIGHT_ONLY["mxfp4"],
}
# With float16 activations, wider group scales reach the wgmma kernels only for a float16 output.
SCHEMES |= {
    f"{name}-all-fp16": SCHEMES[f"{name}-fp16"].but(b_scale="fp16")
    for name in ("int4-128", "int4-32", "fp8-block", "int8-block")
}
GROUPED = [name for name, case in SCHEMES.items() if case.b_block not in (ROW, TENSOR)]
LAYOUTS = ["plain", "preshuffled"]

# With 132 tiles of channels or just under, each of these is best served by one tile of its height.
TILE_ROWS = [16, 32, 64, 128, 192, 256]
WIDE = 132 * 128 - 16


def rescale(problem, factors):
    name = problem.case.b_scale
    problem.b_scale = encode(decode(problem.b_scale, name).float() * factors, name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_tile(cuda, scheme, layout):
    for m, out in zip(TILE_ROWS, itertools.cycle(FLOATS), strict=False):
        problem = SCHEMES[scheme].but(m=m - 3, n=WIDE, k=1216, layout=layout, out=out).build(cuda)
        # As small as real scales, which float16 weights can take in.
        rescale(problem, 2.0**-8)
        problem.check()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_edges_splits_and_outputs(cuda, scheme):
    # The lengths of these cycles are coprime, so the choices meet in ever new ways.
    choices = zip(
        [1, 9, 17, 24, 33, 48, 64, 65, 127, 129, 200, 256, 300, 512, 513, 1000, 2049],
        itertools.cycle(LAYOUTS),
        itertools.cycle(FLOATS),
        itertools.cycle([(577, 2048), (2112, 448), (8960, 64), (202, 2304), (4096, 1408)]),
        itertools.cycle([None, "bf16", None, "fp32", None, "fp16", None]),
        strict=False,
    )
    check_all(
        (
            SCHEMES[scheme].but(m=m, n=n, k=k, layout=layout, out=out, bias=bias)
            for m, layout, out, (n, k), bias in choices
        ),
        cuda,
    )


@pytest.mark.parametrize(
    "scheme",
    ["int4-32-bf16", "mxfp4-fp16", "fp8-block-bf16", "int8-int8-row", "int4-128-fp8-groups"],
)
def test_every_split_and_depth(cuda, scheme):
    base = SCHEMES[scheme].but(n=400, k=128 * 19, layout="preshuffled", bias="fp32")
    check_all(every(base, m=[20, 60, 250], split_k=range(1, 9)), cuda)
    check_all(every(base.but(split_k=1), m=[20, 250], k=range(64, 1600, 192)), cuda)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_error_bound_over_several_waves(cuda, scheme):
    base = SCHEMES[scheme].but(m=1100, n=6144, k=4096, layout="preshuffled", out="bf16")
    for case in (base.but(data="gaussian"), base.but(m=64, data="positive", out="fp32")):
        case.check(cuda)


@pytest.mark.parametrize("scheme", GROUPED)
def test_scales_of_every_size(cuda, scheme):
    # Each tile of channels has its own power of two, and so is wholly on one side of any limit.
    case = SCHEMES[scheme].but(n=WIDE, k=256, data="gaussian")
    exponents = torch.arange(-66, 66, device=cuda).clamp(-20, 13)
    if case.b_scale != "fp16":
        exponents = torch.cat([torch.arange(-110, -40, 3), torch.arange(-40, 20)])
        exponents = torch.cat([exponents, torch.arange(20, 116, 2)]).to(cuda)
    for m in (32, 256):
        problem = case.but(m=m).build(cuda)
        rows = torch.arange(len(problem.b_scale), device=cuda) * case.b_block[0]
        rescale(problem, 2.0 ** exponents[rows // 128, None].float())
        problem.check()


@pytest.mark.parametrize("scheme", [name for name in GROUPED if SCHEMES[name].b_scale != "fp16"])
def test_a_rare_scale_far_from_the_rest(cuda, scheme):
    # Token i sees only the i-th 32 of K, so a tiny scale cannot hide behind its neighbours.
    for m in TILE_ROWS:
        problem = SCHEMES[scheme].but(m=m, n=WIDE, k=2048, layout="preshuffled").build(cuda)
        token, k = (torch.arange(size, device=cuda) for size in (m, 2048))
        bits(problem.a).mul_(token[:, None] % 64 == k // 32)
        chance = problem.uniform(problem.b_scale.shape) * len(problem.b_scale) / 132
        exponents = torch.where(chance < 0.05, -110.0, torch.where(chance < 0.1, 105.0, -8.0))
        rescale(problem, 2.0**exponents)
        problem.check()


@pytest.mark.parametrize("m", [32, 256])
def test_mxfp4_scales_far_apart_against_fp8(cuda, m):
    # In each tile of channels, one group of every four is smaller by its own power of two.
    problem = SCHEMES["mxfp4-fp8-row"].but(m=m, n=20 * 128, k=512).build(cuda)
    token, k = (torch.arange(size, device=cuda) for size in (m, 512))
    bits(problem.a).mul_(token[:, None] % 16 == k // 32)
    problem.b_scale.fill_(127)
    problem.b_scale[:, ::5] -= (torch.arange(20 * 128, device=cuda)[:, None] // 128).to(torch.uint8)
    problem.check()


@pytest.mark.parametrize("a", ["bf16", "fp16"])
@pytest.mark.parametrize("m", [32, 256])
def test_zero_points_of_every_size(cuda, a, m):
    problem = SCHEMES[f"int4-64-zeros-{a}"].but(m=m, n=512, k=256).build(cuda)
    problem.b_zero = problem.integers(0, 255, problem.b_zero.shape).to(torch.uint8)
    problem.check()


@pytest.mark.parametrize("scheme", GROUPED)
def test_every_code_under_a_group_scale(cuda, scheme):
    # The tokens are rows of the identity, so each result is one weight. A NaN takes its whole row.
    problem = SCHEMES[scheme].but(m=256, n=256, k=256).build(cuda)
    problem.a = torch.eye(256, device=cuda).to(problem.a.dtype)
    bits(problem.b).copy_(torch.arange(256, device=cuda)[:, None].to(torch.uint8))
    rescale(problem, 2.0**-8)
    problem.check()


@pytest.mark.parametrize("storage", ["aligned_padding", "column_major", "every_other"])
@pytest.mark.parametrize("scheme", ["int4-64-zeros-fp16", "mxfp4-bf16", "fp8-block-bf16"])
def test_strided_scales_and_padded_rows(cuda, scheme, storage):
    for m in (40, 300):
        problem = SCHEMES[scheme].but(m=m, n=1000, k=1088, out="bf16").build(cuda)
        views = {"a": padded_rows(problem.a, 1280), "b": padded_rows(problem.b, 1120)}
        for name in ("b_scale", "b_zero"):
            if (tensor := getattr(problem, name)) is not None:
                views[name] = STORAGES[storage](tensor)
        problem.check(**views)


@pytest.mark.parametrize("k", [2**17 - 256, 2**17, 2**19])
def test_the_longest_int8_sums(cuda, k):
    a = torch.full((128, k), -128, dtype=torch.int8, device=cuda)
    for split_k in (None, 1):
        out = torch.ops.ck.quant_gemm(a, a, out_dtype=torch.float32, split_k=split_k)
        reference.assert_exact(out, torch.full((128, 128), k * 2.0**14, device=cuda))


@pytest.mark.parametrize("scheme", ["int4-128-bf16", "fp8-tensor-fp16"])
def test_the_longest_sum_of_floats(cuda, scheme):
    SCHEMES[scheme].but(m=64, n=128, k=2**17 - 256, data="positive", split_k=1).check(cuda)


@pytest.mark.parametrize("scheme", [name for name in GROUPED if SCHEMES[name].b_block[0] == 1])
def test_roundings_do_not_pile_up(cuda, scheme):
    # With positive data and one scale for all groups of a row, nothing cancels them.
    problem = SCHEMES[scheme].but(m=64, n=2048, k=16384, data="positive").build(cuda)
    problem.b_scale.copy_(problem.b_scale[:, :1].clone())
    if problem.b_zero is not None:
        problem.b_zero.fill_(8)
    problem.check()
