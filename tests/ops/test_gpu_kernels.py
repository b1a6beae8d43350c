"""Sizes that only a GPU gets through quickly: whole waves of tiles, and tensors past 2^31."""

import gc
import itertools

import pytest
import reference
import torch
from problems import (
    BLOCK,
    FAMILIES,
    GROUP,
    LAYOUTS,
    ROW,
    STORAGES,
    TENSOR,
    Case,
    check_all,
    check_list,
    every,
    grouped,
    grouped_quant_gemm,
    ones,
    padded_rows,
    quant_gemm,
)
from reference import FLOATS, assert_exact, assert_same_bits, bits

import torch_ck

ROWS = [1, 2, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 127, 128, 129, 192, 255, 256, 257, 300]
ROWS += [512, 513, 1000, 2049, 4100]
FP8_SCALES = [None, TENSOR, ROW, GROUP]


@pytest.fixture
def roomy(cuda):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("b_block", [*FP8_SCALES, BLOCK], ids=str)
def test_fp8_across_tile_edges(cuda, b_block, layout):
    # The lengths of these cycles are coprime, so the choices meet in ever new ways.
    choices = zip(
        ROWS,
        itertools.cycle(FP8_SCALES),
        itertools.cycle(FLOATS),
        itertools.cycle([(576, 1024), (2112, 400), (4096, 128), (200, 2304), (7168, 640)]),
        itertools.cycle([None, "bf16", None, "fp32", None, "fp16", None]),
        strict=False,
    )
    base = Case(b_block=b_block, layout=layout)
    check_all(
        (
            base.but(m=m, n=n, k=k, a_block=a_block, out=out, bias=bias)
            for m, a_block, out, (n, k), bias in choices
        ),
        cuda,
    )


@pytest.mark.parametrize(
    ("m", "n"),
    [(250, 32 * width) for width in (32, 48, 64, 80)]
    + [(1000, 16 * width) for width in (64, 80, 96, 128, 144, 160, 192, 224, 256)],
)
def test_fp8_tiles_of_every_width(cuda, m, n):
    # On an H100 each shape is one wave of tiles of that width, some of which straddle scale blocks.
    base = Case(m=m, n=n, k=3200, layout="preshuffled", out="bf16")
    check_all(
        [
            base,
            base.but(n=n - 8, layout="plain", out="fp16", bias="fp32"),
            base.but(n=n - 3, layout="plain", a_block=ROW, b_block=ROW, bias="bf16"),
            base.but(layout=(2, 4), out="fp32", a_scale="bf16", b_scale="fp16"),
            base.but(m=m // 2, split_k=2, b_block=(64, 128), bias="fp16"),
            base.but(m=3 * m, k=1152),
        ],
        cuda,
    )


@pytest.mark.parametrize(
    ("n", "k"),
    [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (7168, 2048)],
)
@pytest.mark.parametrize("family", ["fp8-block", "fp8-row"])
def test_fp8_at_model_sizes(roomy, family, n, k):
    case = FAMILIES[family].but(m=4096, n=n, k=k, layout="preshuffled", data="gaussian", out="bf16")
    problem = case.build(roomy)
    call, (a, b, _) = problem.arguments(), problem.dequantized()
    for m in (1, 16, 24, 64, 128, 300, 512, 4096 if k < 16384 else 1024):
        out = quant_gemm(**call | {"a": problem.a[:m], "a_scale": problem.a_scale[:m]})
        reference.assert_within_bound(out, a[:m], b)


# On an H100 each of these shapes takes another of the FP8 kernels.
FP8_SHAPES = [(m, 2**21 // m) for m in (8, 16, 32)]
FP8_SHAPES += [(250, 32 * width) for width in (32, 48, 64, 80, 128)]
FP8_SHAPES += [(1000, 16 * width) for width in (64, 80, 96, 128, 144, 160, 192, 224, 256)]


@pytest.mark.parametrize("data", ["gaussian", "positive", "outliers"])
@pytest.mark.parametrize(("m", "n"), FP8_SHAPES)
def test_fp8_error_bound_on_millions_of_outputs(cuda, m, n, data):
    base = Case(m=m, n=n, k=1536, data=data)
    check_all(every(base, seed=range(-(-(2**21) // (m * n)))), cuda)


@pytest.mark.parametrize("data", ["gaussian", "positive", "outliers"])
def test_fp8_error_bound_with_row_groups_and_experts(cuda, data):
    base = Case(n=4096, k=1536, data=data)
    experts = [grouped(base, (rows,) * (1024 // rows)) for rows in (64, 128, 512)]
    check_all([base.but(m=64, n=2**15, b_block=GROUP), *experts], cuda)


# The narrower two split K: over a cluster for few rows, and within a block for many.
@pytest.mark.parametrize(("n", "k"), [(4096, 1280), (576, 7040), (2112, 4112)])
@pytest.mark.parametrize(("b_block", "bias"), [(ROW, "fp32"), (GROUP, "bf16"), (BLOCK, None)])
@pytest.mark.parametrize("out", ["fp32", "bf16"])
def test_fp8_batch_invariant_rows_in_every_tile(cuda, out, b_block, bias, n, k):
    case = Case(m=4096, n=n, k=k, b_block=b_block, bias=bias, out=out, data="gaussian")
    problem = case.but(batch_invariant=True).build(cuda)
    whole = problem.run()
    problem.verify(whole)
    for m in (1, 9, 17, 40, 64, 128, 250, 400, 512, 700, 1000, 2048):
        a = STORAGES["odd_offset" if m == 17 else "dense"](problem.a[-m:])
        assert_same_bits(problem.run(a=a, a_scale=problem.a_scale[-m:]), whole[-m:])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_list_of_large_and_small_problems(cuda, family):
    sizes = [(700, 2048, 2048), (3, 64, 128), (300, 4096, 1024), (5, 48, 96)]
    check_list([FAMILIES[family].but(m=m, n=n, k=k) for m, n, k in sizes], cuda)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_over_several_waves(cuda, family):
    cases = every(FAMILIES[family].but(n=6160, k=1280, out="bf16"), m=[1, 16, 33, 64, 200, 1100])
    check_all((case.but(layout=LAYOUTS[i % 3]) for i, case in enumerate(cases)), cuda)


@pytest.mark.parametrize("m", [1, 40, 128, 700])
def test_every_pipeline_remainder(cuda, m):
    depths = [16, *range(128, 128 * 14, 128), 128 * 25 + 48]
    check_all(every(Case(m=m, n=272, layout="preshuffled", split_k=1), k=depths), cuda)


@pytest.mark.parametrize("m", [16, 300, 2049])
def test_column_major_scales_and_padded_rows(cuda, m):
    problem = Case(m=m, n=2112, k=1040, out="bf16").build(cuda)
    scales = {
        name: STORAGES["column_major"](getattr(problem, name)) for name in ("a_scale", "b_scale")
    }
    problem.check(a=padded_rows(problem.a, 1280), b=padded_rows(problem.b, 1056), **scales)


def extra_memory(function):
    """The most bytes that a call holds beyond its result."""
    gc.collect()  # or what earlier tests have left could be freed meanwhile, and count
    torch.cuda.reset_peak_memory_stats()
    result = function()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


@pytest.mark.parametrize("family", ["fp8-block", "int8-row", "w8-fp8", "w4-zeros", "w4-mxfp4"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_weights_are_read_in_place(cuda, family, layout):
    for m in (1, 256):
        problem = FAMILIES[family].but(m=m, n=2048, k=2048, layout=layout, split_k=1).build(cuda)
        problem.b = padded_rows(problem.b, 2304)
        call = problem.arguments()
        assert extra_memory(lambda call=call: quant_gemm(**call)) < problem.b.numel() // 4


@pytest.mark.parametrize("family", ["fp8-block", "w4-zeros"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_other_expert_of_a_stack_is_read_in_place(cuda, family, layout):
    case = FAMILIES[family].but(n=1024, k=1024, layout=layout, split_k=1)
    call = grouped(case, (5, 0) * 4).build(cuda).arguments()
    call |= {k: call[k][::2] for k in ("b", "b_scale", "b_zero", "offsets") if call[k] is not None}
    assert extra_memory(lambda: grouped_quant_gemm(**call)) < call["b"].numel() // 4


def test_many_slices_of_a_large_output(cuda):
    problem = Case(m=4096, n=4096, k=8192, split_k=64).build(cuda)
    problem.check()
    all_partial_sums = 64 * 4096 * 4096 * 4
    assert extra_memory(problem.run) < all_partial_sums // 4


@pytest.mark.slow
@pytest.mark.parametrize(("m", "n"), [(30840, 34816), (65537, 32768)])
def test_output_past_2_gib_and_2_31_elements(roomy, m, n):
    scales = torch.ones(m, 1, device=roomy), torch.ones(n // 128, 1, device=roomy)
    scales[0][-1] = 2
    out = quant_gemm(ones(m, 128, roomy), ones(n, 128, roomy), *scales)
    assert [extreme.item() for extreme in out[:-1].aminmax()] == [128, 128]
    assert (out[-1] == 256).all()


def stacked(tensor, times):
    return bits(tensor).repeat(times, *[1] * (tensor.dim() - 1)).view(tensor.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "preshuffled"])
def test_weight_past_4_gib(roomy, layout):
    # 384 rows do not divide 2^32 bytes, so an offset that wraps lands on other values.
    problem = Case(m=130, n=384, k=32768 + 128, layout=layout).build(roomy)
    call, times = problem.arguments(), 345
    call |= {"b": stacked(call["b"], times), "b_scale": stacked(problem.b_scale, times)}
    for m in (2, 130):
        rows = {"a": problem.a[:m], "a_scale": problem.a_scale[:m]}
        out = quant_gemm(**call | rows, out_dtype=torch.float32)
        assert_exact(out, problem.expected()[:m].repeat(1, times))


@pytest.mark.slow
def test_activations_past_4_gib(roomy):
    problem, times = Case(m=383, n=32, k=32768 + 128).build(roomy), 345
    out = problem.run(a=stacked(problem.a, times), a_scale=stacked(problem.a_scale, times))
    assert_exact(out, problem.expected().repeat(times, 1))


@pytest.mark.slow
def test_more_rows_than_a_grid_axis_holds(roomy):
    problem, times = Case(m=383, n=16, k=16).build(roomy), 45000
    out = problem.run(a=stacked(problem.a, times), a_scale=stacked(problem.a_scale, times))
    assert (out.view(times, 383, 16) == problem.expected().float()).all()


@pytest.mark.slow
@pytest.mark.parametrize("block", [GROUP, ROW], ids=str)
def test_quantize_past_2_31_elements(roomy, block):
    x, times = Case(m=383, k=7168, a="bf16", data="gaussian").build(roomy).a, 790
    results = torch_ck.quantize(stacked(x, times), block_size=block)
    for out, expected in zip(results, reference.quantize(x, "e4m3", block), strict=True):
        for part in out.view(times, 383, -1).split(400):
            assert_same_bits(part, expected.expand(len(part), -1, -1))
