"""The second level of scales."""

import pytest
import torch
from problems import FAMILIES, LAYOUTS, ROW, TENSOR, Case, check_all, check_list, every, grouped

NVFP4 = Case(a="bf16", b="fp4", a_block=None, b_block=(1, 16), b_scale="e4m3")
CASES = FAMILIES | {"nvfp4": NVFP4, "nvfp4-a4": NVFP4.but(a="fp4", a_block=(1, 16), a_scale="e4m3")}


@pytest.mark.parametrize("family", CASES)
def test_it_multiplies_the_sum_before_the_bias(family, device):
    base = CASES[family].but(bias="fp32")
    check_all(every(base, outer=(TENSOR, ROW), m=(1, 40, 300), split_k=(None, 3)), device)
    random = base.but(outer=ROW, data="gaussian", out="bf16")
    check_all(every(random, m=(5, 150), layout=LAYOUTS), device)


@pytest.mark.parametrize("family", ["fp8-block", "w4-int4", "nvfp4"])
def test_experts_and_lists_have_their_own(family, device):
    base = CASES[family].but(bias="bf16")
    check_all(every(grouped(base, spare_rows=2), outer=(TENSOR, ROW), split_k=(None, 2)), device)
    check_list(
        [base.but(outer=ROW, m=3), base.but(outer=TENSOR, n=48), base.but(outer=ROW)], device
    )


def test_strides_and_an_empty_sum(device):
    problem = Case(outer=ROW).build(device)
    problem.check(outer_scale=problem.outer_scale.repeat_interleave(3)[::3])
    problem.check(outer_scale=problem.outer_scale[:, None])
    empty = Case(k=0, bias="fp32").build(device)
    empty.check(outer_scale=torch.full((), torch.nan, device=device))


@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [
        ((144,), torch.bfloat16, "outer_scale has dtype bfloat16; expected float32"),
        ((143,), torch.float32, r"outer_scale has shape \[143\]; expected one element, or \[144\]"),
        ((144, 2), torch.float32, r"outer_scale has shape \[144, 2\]"),
    ],
)
def test_refusals(shape, dtype, message, device):
    with pytest.raises(RuntimeError, match=message):
        Case().build(device).run(outer_scale=torch.ones(shape, dtype=dtype, device=device))
    with pytest.raises(RuntimeError, match=r"with the experts of b expected \[5\]"):
        grouped(Case()).build(device).run(outer_scale=torch.ones(144, device=device))
