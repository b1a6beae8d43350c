"""The edges of quant_moe's kernels for sm_90. Other GPUs run the same cases on their own."""

import pytest
import torch
from mixtures import MIXTURES
from problems import ROW
from reference import assert_same_bits

FP8 = MIXTURES["fp8-block"]
STREAMED = {
    **{name: MIXTURES[name] for name in ("fp8-block", "int4", "int4-fp16-zeros", "mxfp4", "nvfp4")},
    "int4-zeros": MIXTURES["int4"].with_weights(zero_points=True),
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
