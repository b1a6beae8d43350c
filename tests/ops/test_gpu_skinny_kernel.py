"""Up to 16 rows in every pairing, at sizes that reach the skinny kernel on sm_90."""

import itertools

import pytest
import torch
from problems import BLOCK, GROUP, ROW, STORAGES, TENSOR, Case, check_list, every, padded_rows
from reference import FLOATS, assert_exact_or_not_finite, bits, decode, encode

import torch_ck

WEIGHTS = ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "int4", "fp4"]
ACTIVATIONS = ["bf16", "fp16", *WEIGHTS]
LAYOUTS = ["plain", "preshuffled"]


def pairing(a, b, group=16, **changes):
    a_block = None if a in ("bf16", "fp16") else (1, group)
    return Case(m=13, n=264, k=1024, a=a, b=b, a_block=a_block, b_block=(1, group)).but(**changes)


def is_skinny(problem, **views):
    choice = torch_ck.explain(**problem.arguments(**views), target="sm_90")
    return choice.kernel.startswith("skinny")


def check(cases, device):
    for case in cases:
        problem = case.build(device)
        assert is_skinny(problem), case
        try:
            problem.check()
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from None


@pytest.mark.parametrize("a", ACTIVATIONS)
@pytest.mark.parametrize("b", WEIGHTS)
def test_every_kernel(cuda, a, b):
    for group in (16, 32):
        check(every(pairing(a, b, group), m=[1, 8, 9, 16], layout=LAYOUTS), cuda)


@pytest.mark.parametrize("data", ["gaussian", "positive", "outliers"])
@pytest.mark.parametrize("a", ACTIVATIONS)
@pytest.mark.parametrize("b", WEIGHTS)
def test_error_bound_on_many_outputs(cuda, a, b, data):
    case = pairing(a, b, m=16, data=data, zero_points=b == "int4")
    check([case.but(n=132 * 24 * 16, k=256), case.but(n=6144, k=4096)], cuda)


@pytest.mark.parametrize(("a", "b"), [("bf16", "int4"), ("e5m2", "int8"), ("fp4", "fp4")])
def test_every_share_of_strips_and_steps(cuda, a, b):
    # From one strip for a block to two waves of them, and from idle warps to several steps each.
    sizes = zip(
        [8, 24, 1000, *(132 * 16 * strips - 40 for strips in range(1, 27))],
        itertools.cycle([64, 128, 960, 1088, 2048]),
        itertools.cycle([1, 5, 8, 11, 16, 2]),
        itertools.cycle([None, "bf16", "fp32", "fp16"]),
        itertools.cycle([None, ROW, None, TENSOR, None, None, None]),
        strict=False,
    )
    cases = [
        pairing(a, b, m=m, n=n, k=k, bias=bias, outer=outer, out=FLOATS[i % 3])
        for i, (n, k, m, bias, outer) in enumerate(sizes)
    ]
    check((case.but(layout=layout) for case in cases for layout in LAYOUTS), cuda)
    check([pairing(a, b, n=2112, k=64 * 85)], cuda)


@pytest.mark.parametrize("b", ["int8", "int4"])
def test_every_scale_mode(cuda, b):
    blocks = [(1, 32), (1, 64), GROUP, (1, 256), (64, 64), BLOCK, ROW, TENSOR]
    check(every(pairing("fp16", b), b_block=[*blocks, (16, 16)], m=[3, 16]), cuda)
    for a_block in (ROW, TENSOR, None):
        check(every(pairing("e5m2", b, a_block=a_block), b_block=blocks), cuda)
    check(every(pairing("e5m2", b, 128), b_block=[BLOCK, ROW, TENSOR]), cuda)
    check(every(pairing("bf16", b), a_block=[ROW, TENSOR]), cuda)


@pytest.mark.parametrize("group", [16, 32, 128])
def test_scales_of_every_dtype(cuda, group):
    dtypes = ["fp32", "bf16", "fp16", "e8m0", "e4m3"]
    check(every(pairing("int8", "int4", group), a_scale=dtypes, b_scale=dtypes), cuda)


@pytest.mark.parametrize("a", ["bf16", "fp16", "int4"])
@pytest.mark.parametrize("group", [16, 32, 128])
def test_zero_points_of_every_size(cuda, a, group):
    problem = pairing(a, "int4", group, zero_points=True).build(cuda)
    problem.b_zero = problem.integers(0, 255, problem.b_zero.shape).to(torch.uint8)
    assert is_skinny(problem)
    problem.check()


def check_with_nans(problem):
    assert is_skinny(problem)
    assert_exact_or_not_finite(problem.run(), problem.expected())


@pytest.mark.parametrize("a", ["bf16", "fp16", "int8"])
@pytest.mark.parametrize("b", WEIGHTS)
def test_every_code_of_a_weight_in_every_byte_of_a_word(cuda, a, b):
    # The tokens are rows of the identity, so each result is one weight. A NaN takes its whole row.
    problem = pairing(a, b, m=16, n=1024, k=64).build(cuda)
    problem.a = encode(torch.eye(16, 64, device=cuda), a)
    row = torch.arange(1024, device=cuda)
    bits(problem.b)[row, row // 256] = (row % 256).to(bits(problem.b).dtype)
    check_with_nans(problem)


@pytest.mark.parametrize("a", WEIGHTS)
def test_every_code_of_an_activation(cuda, a):
    problem = pairing(a, "int8", m=16, n=64, k=64).build(cuda)
    problem.b = encode(torch.eye(64, device=cuda), "int8")
    row = torch.arange(16, device=cuda)
    for first in range(0, 256, 16):
        bits(problem.a)[row, row] = (first + row).to(bits(problem.a).dtype)
        check_with_nans(problem)


def test_a_nan_scale_spoils_only_its_own_results(cuda):
    problem = pairing("e4m3", "fp4", 32, a_scale="e8m0", b_scale="e8m0").build(cuda)
    bits(problem.a_scale)[9, 5] = bits(problem.b_scale)[263, 31] = 255
    check_with_nans(problem)


@pytest.mark.parametrize("exponent", [-120, 120])
def test_extreme_scales_that_cancel(cuda, exponent):
    problem = pairing("e4m3", "fp4", 32, a_scale="e8m0", b_scale="e8m0").build(cuda)
    problem.a_scale = encode(decode(problem.a_scale, "e8m0").float() * 2.0**exponent, "e8m0")
    problem.b_scale = encode(decode(problem.b_scale, "e8m0").float() * 2.0**-exponent, "e8m0")
    check_with_nans(problem)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("name", ["a_scale", "b_scale", "b_zero"])
def test_strided_scales_and_padded_rows(cuda, name, storage):
    problem = pairing("int8", "int4", 32, zero_points=True, b_scale="bf16").build(cuda)
    views = {"a": padded_rows(problem.a, 1280), "b": padded_rows(problem.b, 1120)}
    views[name] = STORAGES[storage](getattr(problem, name))
    assert is_skinny(problem, **views) or storage not in ("dense", "aligned_padding")
    problem.check(**views)


def test_a_list_with_a_large_weight(cuda):
    sizes = [(3, 4096, 2048), (16, 64, 128), (12, 2112, 4096)]
    check_list([pairing("e5m2", "int4", m=m, n=n, k=k) for m, n, k in sizes], cuda)
