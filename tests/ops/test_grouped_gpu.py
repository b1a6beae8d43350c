"""grouped_quant_gemm at sizes that only a GPU gets through quickly."""

import itertools

import pytest
from problems import (
    BLOCK,
    FAMILIES,
    GROUP,
    LAYOUTS,
    ROW,
    TENSOR,
    GroupedCase,
    check_all,
    every,
    grouped,
    skewed,
)
from reference import FLOATS

# The tile follows the average, and a skewed routing gives it experts far above and below that.
AVERAGES = [1, 4, 9, 16, 17, 24, 33, 48, 64, 65, 100, 128, 129, 200, 300]
ROUTINGS = {"even": lambda experts, average: (average,) * experts, "skewed": skewed}


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("b_block", [TENSOR, ROW, GROUP, BLOCK], ids=str)
def test_fp8_at_every_average(cuda, b_block, layout, routing):
    # The lengths of these cycles are coprime, so the choices meet in ever new ways.
    choices = zip(
        AVERAGES,
        itertools.cycle([GROUP, ROW, GROUP, TENSOR]),
        itertools.cycle(FLOATS),
        itertools.cycle([(576, 1024), (2112, 400), (1024, 128), (200, 2304), (1100, 640)]),
        itertools.cycle([None, "bf16", None, "fp32", None, "fp16", None]),
        strict=False,
    )
    base = GroupedCase(b_block=b_block, layout=layout, m=7 if routing == "skewed" else 0)
    check_all(
        (
            base.but(
                counts=ROUTINGS[routing](9, average), n=n, k=k, a_block=a_block, out=out, bias=bias
            )
            for average, a_block, out, (n, k), bias in choices
        ),
        cuda,
    )


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("experts", [31, 33, 128, 257, 512, 513, 1100])
def test_many_experts(cuda, experts, routing):
    base = GroupedCase(n=208, k=256, layout="preshuffled", out="bf16", m=3)
    counts = [ROUTINGS[routing](experts, average) for average in (1, 20, 140)]
    check_all(every(base, counts=counts), cuda)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_over_several_waves(cuda, family):
    base = grouped(FAMILIES[family].but(n=2064, k=1280, out="bf16"), spare_rows=9)
    cases = every(base, counts=[skewed(24, average) for average in (1, 12, 50, 260)])
    check_all((case.but(layout=LAYOUTS[i % 3]) for i, case in enumerate(cases)), cuda)


@pytest.mark.parametrize("average", [2, 40, 200])
def test_every_pipeline_remainder(cuda, average):
    base = GroupedCase(counts=skewed(50, average), n=784, layout="preshuffled", split_k=1)
    check_all(every(base, k=[16, *range(128, 128 * 12, 128), 128 * 17 + 48]), cuda)


@pytest.mark.parametrize(("n", "k"), [(4096, 7168), (7168, 2048)])
def test_fp8_at_model_sizes(cuda, n, k):
    base = GroupedCase(n=n, k=k, layout="preshuffled", data="gaussian", out="bf16")
    check_all(every(base, counts=[skewed(6, average) for average in (4, 32, 256)]), cuda)


def test_many_slices_of_a_large_output(cuda):
    GroupedCase(counts=skewed(4, 1000), m=50, n=4096, k=4096, split_k=32).check(cuda)
