"""The edges of quant_moe's kernels for sm_90. Other GPUs run the same cases on their own."""

import pytest
import torch
from mixtures import MIXTURES
from problems import GROUP, ROW
from reference import assert_same_bits

FP8 = MIXTURES["fp8-block"]
STREAMED = {
    **{name: MIXTURES[name] for name in ("fp8-block", "int4", "int4-fp16-zeros", "mxfp4", "nvfp4")},
    "int4-zeros": MIXTURES["int4"].with_weights(zero_points=True),
}
WIDENED = {
    **{name: MIXTURES[name] for name in ("int4-32-zeros", "w8-fp8", "w8-int8")},
    "int4-32-fp16": MIXTURES["int4"].but(x="fp16").with_weights(b_block=(1, 32)),
    "int4-64": MIXTURES["int4"].with_weights(b_block=(1, 64), b_scale="fp16"),
    "int4-64-fp16-zeros": MIXTURES["int4-fp16-zeros"].with_weights(b_block=(1, 64)),
    "w8-fp8-fp16-rows": MIXTURES["w8-fp8"].but(x="fp16").with_weights(b_block=ROW, b_scale="bf16"),
    "w8-int8-groups": MIXTURES["w8-int8"].but(x="bf16").with_weights(b_block=GROUP),
}


@pytest.mark.parametrize("name", STREAMED)
@pytest.mark.parametrize(
    ("hidden", "inner", "choices"),
    [(32, 32, 2), (2048, 768, 8), (4384, 96, 3), (160, 4256, 2), (416, 96, 32)],
)
def test_a_few_tokens_stream(name, hidden, inner, choices, cuda):
    """Runs of steps end inside strips, and strips inside a step."""
    case = STREAMED[name].but(hidden=hidden, inner=inner, choices=choices, experts=choices + 1)
    for tokens, layout in ((1, "preshuffled"), (2, "plain")):
        problem = case.but(tokens=tokens).with_weights(layout=layout, bias="bf16").build(cuda)
        problem.verify(problem.run())
        problem.expert_ids[0, 0] = -1
        problem.expert_weights[0, 0] = torch.nan
        problem.verify(problem.run())


@pytest.mark.parametrize(
    "case",
    [
        FP8.but(hidden=320, inner=704),
        FP8.but(hidden=272, inner=208),
        FP8.but(inner=256).with_weights(b_block=(64, 128), layout="plain"),
        FP8.with_weights(b_block=(32, 128)),
        FP8.but(hidden=272, inner=208).with_weights(b_block=ROW, outer=ROW, bias="fp32"),
        FP8.but(x="fp16").with_weights(bias="bf16").with_options(limit=0.5),
        FP8.but(inputs=("e4m3", 128, "e8m0")).with_options(activation="gelu"),
    ],
    ids=["704", "208", "blocks-of-64", "blocks-of-32", "terms", "clamped", "e8m0"],
)
def test_wide_fp8_tiles_give_the_bits_of_short_ones(case, cuda):
    problem = case.but(tokens=235, experts=2).with_options(batch_invariant=True).build(cuda)
    problem.x[3] *= 2**-13
    whole = problem.run()
    problem.verify(whole)
    problem.x[4], problem.x[5, 0] = 0, torch.inf
    whole = problem.run()
    assert whole[5].isnan().all()
    part = {key: getattr(problem, key)[:20] for key in ("x", "expert_ids", "expert_weights")}
    assert_same_bits(problem.run(**part).nan_to_num(), whole[:20].nan_to_num())


@pytest.mark.parametrize("name", WIDENED)
@pytest.mark.parametrize("layout", ["plain", "preshuffled"])
def test_widened_weights_in_tiles_of_every_width(name, layout, cuda):
    """K ends inside a block, and rows of scales start anywhere in a chunk."""
    counts = torch.tensor([*range(1, 114, 16), 112, 200])
    case = WIDENED[name].but(hidden=1184, inner=352, experts=len(counts), choices=1)
    case = case.with_weights(layout=layout, bias="fp32", outer=ROW)
    case = case.with_options(interleaved=layout == "plain", batch_invariant=True)
    problem = case.but(tokens=int(counts.sum())).build(cuda)
    ids = torch.arange(len(counts)).repeat_interleave(counts)
    problem.expert_ids = ids[torch.randperm(len(ids)), None].to(cuda)
    whole = problem.run()
    problem.verify(whole)
    part = {key: getattr(problem, key)[:90] for key in ("x", "expert_ids", "expert_weights")}
    assert_same_bits(problem.run(**part), whole[:90])


@pytest.mark.parametrize("name", ["int4-32-zeros", "int4-32-fp16", "int4-64"])
@pytest.mark.parametrize("tokens", [40, 300])
def test_neighbouring_groups_take_scales_of_any_size(name, tokens, cuda):
    """Every other group has the largest scale, and meets zeros."""
    problem = WIDENED[name].but(tokens=tokens).build(cuda)
    scales = problem.products["in"].b_scale
    problem.x.view(tokens, scales.shape[-1], -1)[:, ::2] = 0
    clean = problem.run()
    problem.verify(clean)
    scales[..., ::2] = torch.finfo(scales.dtype).max
    assert_same_bits(problem.run(), clean)
