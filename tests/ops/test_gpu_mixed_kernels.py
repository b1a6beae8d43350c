"""Every pairing but e4m3 x e4m3 in long groups, at sizes that reach each mixed kernel on sm_90."""

import itertools

import pytest
import reference
import torch
from problems import (
    BLOCK,
    GROUP,
    ROW,
    STORAGES,
    TENSOR,
    Case,
    check_all,
    every,
    grouped,
    padded_rows,
    skewed,
)
from reference import FLOATS, assert_exact_or_not_finite, assert_same_bits, bits, decode, encode

WEIGHT_ONLY = {
    "int4-128": Case(b="int4", b_block=GROUP, b_scale="bf16"),
    "int4-64-zeros": Case(b="int4", b_block=(1, 64), b_scale="fp16", zero_points=True),
    "int4-32": Case(b="int4", b_block=(1, 32)),
    "int4-row-zeros": Case(b="int4", b_block=ROW, zero_points=True),
    "int4-32-bf16-scales": Case(b="int4", b_block=(1, 32), b_scale="bf16"),
    "int4-128-zeros": Case(b="int4", b_block=GROUP, b_scale="bf16", zero_points=True),
    "mxfp4": Case(b="fp4", b_block=(1, 32), b_scale="e8m0"),
    "nvfp4": Case(b="fp4", b_block=(1, 16), b_scale="e4m3"),
    "fp4-64": Case(b="fp4", b_block=(1, 64)),
    "mxfp8": Case(b_block=(1, 32), b_scale="e8m0"),
    "fp8-64x64": Case(b_block=(64, 64)),
    "e5m2-row": Case(b="e5m2", b_block=ROW),
    "e5m2fnuz-tensor": Case(b="e5m2fnuz", b_block=TENSOR),
    "fnuz-256": Case(b="e4m3fnuz", b_block=(1, 256)),
    "int8-32": Case(b="int8", b_block=(1, 32), b_scale="bf16"),
    "fp8-tensor": Case(b_block=TENSOR),
    "fp8-block": Case(b_block=BLOCK),
    "int8-row": Case(b="int8", b_block=ROW, b_scale="bf16"),
    "int8-block": Case(b="int8", b_block=BLOCK),
    "int4-16-zeros": Case(b="int4", b_block=(1, 16), b_scale="bf16", zero_points=True),
    "int4-32-e4m3-scales": Case(b="int4", b_block=(1, 32), b_scale="e4m3"),
    "fp4-16": Case(b="fp4", b_block=(1, 16), b_scale="fp16"),
    "int8-16": Case(b="int8", b_block=(1, 16)),
    "e5m2-32": Case(b="e5m2", b_block=(1, 32), b_scale="e8m0"),
    "e5m2fnuz-16": Case(b="e5m2fnuz", b_block=(1, 16), b_scale="e8m0"),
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
    "int4-128-zeros-fp8-groups": WEIGHT_ONLY["int4-128-zeros"],
    "mxfp4-mxfp4": WEIGHT_ONLY["mxfp4"].but(a="fp4", a_block=(1, 32), a_scale="e8m0"),
    "nvfp4-nvfp4": WEIGHT_ONLY["nvfp4"].but(a="fp4", a_block=(1, 16), a_scale="e4m3"),
    "mxfp8-mxfp8": WEIGHT_ONLY["mxfp8"].but(a_block=(1, 32), a_scale="e8m0"),
    "int8-int8-block": WEIGHT_ONLY["int8-block"].but(a="int8"),
    "e5m2-e5m2-block": Case(a="e5m2", b="e5m2"),
    "int4-128-int4-groups": WEIGHT_ONLY["int4-128"].but(a="int4"),
    "int4-128-zeros-fp4-groups": WEIGHT_ONLY["int4-128-zeros"].but(a="fp4"),
    "int4-64-zeros-fp4-groups": WEIGHT_ONLY["int4-64-zeros"].but(a="fp4", a_block=(1, 64)),
    "int4-16-zeros-int4-groups": WEIGHT_ONLY["int4-16-zeros"].but(a="int4", a_block=(1, 16)),
    "fp8-fp8-64x64": WEIGHT_ONLY["fp8-64x64"].but(a_block=(1, 64)),
    "fp8-block-bf16-groups": WEIGHT_ONLY["fp8-block"].but(a="bf16"),
    "mxfp4-fp16-groups": WEIGHT_ONLY["mxfp4"].but(a="fp16", a_block=(1, 32)),
}
# Against wider group scales, float16 activations are widened unless the output is float16 too.
SCHEMES |= {
    f"{name}-all-fp16": SCHEMES[f"{name}-fp16"].but(b_scale="fp16")
    for name in ("int4-128", "int4-32", "fp8-block", "fp8-64x64", "fnuz-256", "int8-block")
}
GROUPED = [name for name, case in SCHEMES.items() if case.b_block not in (ROW, TENSOR)]
WIDE_SCALES = [name for name in GROUPED if SCHEMES[name].b_scale not in ("fp16", "e4m3")]
LAYOUTS = ["plain", "preshuffled"]

# With 132 tiles along N or just under, each of these is best served by one tile of its height.
# Naming a split keeps the shortest from the skinny kernel.
WIDE, WIDER = 132 * 128 - 16, 132 * 192 - 16
TILES = [(m, WIDE) for m in (16, 32, 64, 128, 192, 256)] + [(m, WIDER) for m in (32, 64, 128, 192)]


def rescale(problem, factors):
    name = problem.case.b_scale
    problem.b_scale = encode(decode(problem.b_scale, name).float() * factors, name)


def keep_only(problem, mask):
    problem.a = encode(decode(problem.a, problem.case.a).float() * mask, problem.case.a)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_tile(cuda, scheme, layout):
    for index, (m, n) in enumerate(TILES):
        out = FLOATS[(index - LAYOUTS.index(layout)) % 3]
        case = SCHEMES[scheme].but(m=m - 3, n=n, k=1216, layout=layout, out=out, split_k=1)
        problem = case.build(cuda)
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
        itertools.cycle([None] * 7 + [ROW, TENSOR] * 2),
        strict=False,
    )
    check_all(
        (
            SCHEMES[scheme].but(m=m, n=n, k=k, layout=layout, out=out, bias=bias, outer=outer)
            for m, layout, out, (n, k), bias, outer in choices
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
    check_all(every(base.but(n=15 * 192, out="bf16"), m=[20, 60, 120], split_k=range(5, 9)), cuda)
    largest = every(base.but(m=380, n=6144 - 16, split_k=2), out=FLOATS)
    check_all(
        [*largest, base.but(m=187, n=7488, split_k=3), base.but(m=190, n=4224, split_k=5)], cuda
    )
    check_all(every(base.but(split_k=1), m=[20, 250], k=range(64, 1600, 192)), cuda)


@pytest.mark.parametrize("data", ["gaussian", "positive", "outliers"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_error_bound_on_millions_of_outputs(cuda, scheme, data):
    base = SCHEMES[scheme].but(k=1536, layout="preshuffled", data=data)
    out = "fp16" if base.a == "fp16" else "fp32"
    check_all([base.but(m=1100, n=3072, out=out), base.but(m=60, n=2 * WIDE, out=out)], cuda)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_positive_activations_against_signed_weights(cuda, scheme):
    # The weights' roundings cannot cancel here, and no large result hides them.
    case = SCHEMES[scheme].but(m=4096, n=576, k=1536, data="gaussian")
    problem = case.but(out="fp16" if case.a == "fp16" else "fp32").build(cuda)
    problem.a = encode(decode(problem.a, case.a).float().abs(), case.a)
    problem.check()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts(cuda, scheme):
    choices = zip(
        [1, 12, 25, 50, 100, 150, 300],
        itertools.cycle(LAYOUTS),
        itertools.cycle(["fp16", "bf16", "fp32"]),
        itertools.cycle([(1100, 448), (2112, 704), (200, 2304), (1024, 128)]),
        itertools.cycle([None, "bf16", None, "fp32", None]),
        itertools.cycle([None, None, 2, None, None, None]),
        strict=False,
    )
    check_all(
        (
            grouped(SCHEMES[scheme], skewed(34, average), spare_rows=5).but(
                n=n, k=k, layout=layout, out=out, bias=bias, split_k=split_k, outer=bias and ROW
            )
            for average, layout, out, (n, k), bias, split_k in choices
        ),
        cuda,
    )


@pytest.mark.parametrize(("n", "k"), [(WIDE, 640), (WIDER, 640), (4096, 8192)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_batch_invariant_rows_in_every_tile(cuda, scheme, n, k):
    case = SCHEMES[scheme].but(m=256, n=n, k=k, data="gaussian", bias="fp32")
    problem = case.but(batch_invariant=True).build(cuda)
    whole = problem.run()
    for m in (1, 30, 60, 120, 190):
        rows = {"a": problem.a[-m:]}
        if case.a_block not in (None, TENSOR):
            rows["a_scale"] = problem.a_scale[-m:]
        assert_same_bits(problem.run(**rows), whole[-m:])


@pytest.mark.parametrize("exponent", [-120, -70, 70, 120])
@pytest.mark.parametrize("scheme", ["mxfp4-mxfp4", "mxfp8-mxfp8", "int8-int8-block"])
def test_extreme_scales_that_cancel(cuda, scheme, exponent):
    problem = SCHEMES[scheme].but(m=100, n=256, k=512).build(cuda)
    keep_only(problem, 30 * (torch.arange(100, device=cuda)[:, None] != 7))
    name = problem.case.a_scale
    problem.a_scale = encode(decode(problem.a_scale, name).float() * 2.0**exponent, name)
    rescale(problem, 2.0**-exponent)
    problem.check()


def test_one_activation_that_overflows_under_its_scale(cuda):
    # Every third group has extreme scales. Each row has one element in those, at its own place.
    problem = SCHEMES["mxfp8-mxfp8"].but(m=256, n=256, k=96 * 256).build(cuda)
    rows = torch.arange(256, device=cuda)
    keep_only(problem, torch.arange(problem.case.k, device=cuda) % 96 >= 32)
    bits(problem.a)[rows, 96 * rows + rows % 32] = bits(encode(torch.tensor(256.0), "e4m3")).item()
    problem.a_scale[:, ::3] = 127 + 120
    problem.b_scale[:, ::3] = 127 - 120
    problem.check()


@pytest.mark.parametrize("a", ["bf16", "fp16"])
def test_every_nvfp4_scale(cuda, a):
    problem = SCHEMES[f"nvfp4-{a}"].but(m=64, n=256, k=64).build(cuda)
    bits(problem.b_scale).copy_(torch.arange(256, device=cuda)[:, None].to(torch.uint8))
    problem.check()


@pytest.mark.parametrize("scheme", GROUPED)
def test_scales_of_every_size(cuda, scheme):
    # Each tile along N has its own power of two, and so is wholly on one side of any limit.
    case = SCHEMES[scheme].but(n=WIDE, k=256, data="gaussian")
    exponents = torch.arange(-66, 66, device=cuda).clamp(-20, 13)
    if case.b_scale not in ("fp16", "e4m3"):
        exponents = torch.cat([torch.arange(-110, -40, 3), torch.arange(-40, 20)])
        exponents = torch.cat([exponents, torch.arange(20, 116, 2)]).to(cuda)
    for m in (32, 256):
        problem = case.but(m=m).build(cuda)
        rows = torch.arange(len(problem.b_scale), device=cuda) * case.b_block[0]
        rescale(problem, 2.0 ** exponents[rows // 128, None].float())
        problem.check()


@pytest.mark.parametrize("a", ["bf16", "fp16"])
@pytest.mark.parametrize("weights", ["fp4-64", "int4-32", "int8-16", "fp8-64x64"])
def test_scales_just_under_a_power_of_two(cuda, weights, a):
    # Rounded to 16 bits they reach it, which must not overflow at the top of a window.
    problem = SCHEMES[f"{weights}-{a}"].but(m=40, n=128, k=128, out=a, data="gaussian").build(cuda)
    problem.a /= 32
    for exponent in range(-6, 4):
        problem.b_scale.fill_(2.0**exponent * (1 - 2.0**-24))
        problem.check()


@pytest.mark.parametrize("tiny", [0.0, 2.0**-140, 2.0**-101])
@pytest.mark.parametrize("weights", ["fp4-64", "int4-32", "int8-16"])
def test_a_scale_of_zero_or_too_small_to_fold(cuda, weights, tiny):
    # Cut to bfloat16, the second looks like the first.
    problem = SCHEMES[f"{weights}-bf16"].but(m=40, n=256, k=1024).build(cuda)
    problem.a *= 2.0**60
    problem.b_scale[::7] = tiny
    problem.check()


@pytest.mark.parametrize("scales", ["fp32", "bf16", "fp16", "e4m3", "e8m0"])
@pytest.mark.parametrize("a", ["bf16", "fp16"])
@pytest.mark.parametrize("b", ["int4", "fp4", "int8", "e4m3"])
def test_scales_of_every_dtype_in_runs_and_not(cuda, b, a, scales):
    base = Case(m=70, n=200, a=a, b=b, a_block=None, b_scale=scales, out=a)
    cases = every(base, k=[1024, 1088], b_block=[(1, 16), (1, 32), (1, 64)])
    check_all(cases, cuda)


@pytest.mark.parametrize("scheme", WIDE_SCALES)
def test_a_rare_scale_far_from_the_rest(cuda, scheme):
    # Token i sees only the i-th part of K, so a tiny scale cannot hide behind its neighbours.
    part = min(SCHEMES[scheme].b_block[1], 32)
    for m, n in TILES:
        problem = SCHEMES[scheme].but(m=m, n=n, k=2048, layout="preshuffled", split_k=1).build(cuda)
        token, k = (torch.arange(size, device=cuda) for size in (m, 2048))
        keep_only(problem, token[:, None] % (2048 // part) == k // part)
        chance = problem.uniform(problem.b_scale.shape) * len(problem.b_scale) / 132
        exponents = torch.where(chance < 0.05, -110.0, torch.where(chance < 0.1, 105.0, -8.0))
        rescale(problem, 2.0**exponents)
        problem.check()


@pytest.mark.parametrize("a", ["bf16", "fp16"])
@pytest.mark.parametrize("m", [32, 256])
def test_zero_points_of_every_size(cuda, a, m):
    problem = SCHEMES[f"int4-64-zeros-{a}"].but(m=m, n=512, k=256).build(cuda)
    problem.b_zero = problem.integers(0, 255, problem.b_zero.shape).to(torch.uint8)
    problem.check()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_code(cuda, scheme):
    # The tokens are rows of the identity, so each result is one weight. A NaN takes its whole row.
    problem = SCHEMES[scheme].but(m=256, n=256, k=256).build(cuda)
    problem.a = encode(torch.eye(256, device=cuda), problem.case.a)
    bits(problem.b).copy_(torch.arange(256, device=cuda)[:, None].to(torch.uint8))
    rescale(problem, 2.0**-8)
    assert_exact_or_not_finite(problem.run(), problem.expected())


@pytest.mark.parametrize("storage", ["dense", "odd_offset"])
@pytest.mark.parametrize("a", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "int4", "fp4"])
def test_every_code_of_widened_activations(cuda, a, storage):
    # Row i has the byte i among zeros, and FNUZ's NaN comes last. K = 262 ends in a short run.
    case = SCHEMES["int8-32-bf16"].but(a=a, a_block=(1, 32), m=256, n=256, layout="preshuffled")
    for k in (256, 262):
        problem = case.but(k=k).build(cuda)
        keep_only(problem, 0)
        rows = torch.arange(256, device=cuda)
        bits(problem.a)[rows, -1 - (rows ^ 0x80) % problem.a.shape[1]] = rows.to(torch.uint8)
        assert_exact_or_not_finite(problem.run(a=STORAGES[storage](problem.a)), problem.expected())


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
    for scale in (problem.a_scale, problem.b_scale):
        if scale is not None:
            scale.copy_(scale[:, :1].clone())
    if problem.b_zero is not None:
        problem.b_zero.fill_(8)
    problem.check()
