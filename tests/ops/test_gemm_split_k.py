"""Slices of K, determinism and batch invariance."""

import pytest
import torch
from problems import FAMILIES, LAYOUTS, Case, check_all, every, ones, quant_gemm
from reference import assert_exact, assert_same_bits


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_split(device, family, layout):
    for m in (3, 70):
        case = FAMILIES[family].but(m=m, k=10 * 128 + 32, layout=layout, bias="fp32", out="bf16")
        problem = case.build(device)
        call, expected = problem.arguments(), problem.expected()
        for split_k in range(1, 12):
            out = quant_gemm(**call | {"split_k": split_k}, out_dtype=torch.bfloat16)
            assert_exact(out, expected)


def test_one_block_to_a_slice(device):
    check_all(every(Case(n=40, k=128 * 300, split_k=300), m=[1, 40]), device)


def test_slices_may_end_inside_a_wide_group(device):
    base = Case(k=1536, a_block=(1, 512), b_block=(16, 256))
    check_all(every(base, m=[3, 70], split_k=[2, 5, 12]), device)


@pytest.mark.parametrize("m", [2, 70])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_partial_sums_are_rounded_once(device, m, dtype):
    # The slices give 2^17 + 1 and -2^17: neither fits in 16 bits, and their sum is 1.
    scale = torch.tensor([[2.0**10 + 2.0**-7, -(2.0**10)]], device=device)
    a, b = ones(m, 256, device), ones(128, 256, device)
    assert (quant_gemm(a, b, None, scale, out_dtype=dtype, split_k=2) == 1).all()


@pytest.mark.parametrize("m", [4, 70])
@pytest.mark.parametrize("split_k", [None, 8, 13])
@pytest.mark.parametrize("family", ["fp8-block", "w4-int4"])
def test_same_call_gives_same_bits(device, family, split_k, m):
    n = 7168 if device == "cuda" else 128
    problem = FAMILIES[family].but(m=m, n=n, k=4096, split_k=split_k, data="gaussian").build(device)
    first = problem.run()
    problem.verify(first)
    assert_same_bits(torch.stack([problem.run() for _ in range(20)]), first.expand(20, -1, -1))


@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_batch_invariant_rows(device, family, split_k):
    n, k = (512, 7168) if device == "cuda" else (48, 1152)
    layout = "plain" if split_k else "preshuffled"
    case = FAMILIES[family].but(m=513, n=n, k=k, layout=layout, split_k=split_k, data="gaussian")
    problem = case.but(batch_invariant=True).build(device)
    whole = problem.run()
    problem.verify(whole)
    for start, count in ((0, 1), (512, 1), (5, 2), (3, 8), (100, 17), (31, 64), (200, 130)):
        rows = slice(start, start + count)
        part = {"a": problem.a[rows]}
        if problem.a_scale is not None and len(problem.a_scale) > 1:
            part["a_scale"] = problem.a_scale[rows]
        assert_same_bits(problem.run(**part), whole[rows])
