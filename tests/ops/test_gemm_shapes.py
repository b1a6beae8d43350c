"""Sizes, ranks, strides, weight layouts and the `out` form."""

import pytest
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
    every,
    poisoned,
    quant_gemm,
    quant_gemm_out,
    restrided,
)
from reference import DTYPES, FLOATS, QUANTIZED, assert_exact, bits

import torch_ck

EDGES = (1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 257)


@pytest.mark.parametrize("axis", "mnk")
@pytest.mark.parametrize("family", FAMILIES)
def test_ragged_sizes(device, family, axis):
    base = FAMILIES[family].but(n=48, k=160, bias="fp32")
    sizes = EDGES
    if axis == "k":
        sizes = [2 * size for size in EDGES] if family.startswith(("w4", "mx")) else EDGES
    cases = [
        base.but(m=(3, 40)[i % 2], layout=LAYOUTS[i % 3]).but(**{axis: size})
        for i, size in enumerate(sizes)
    ]
    check_all(cases, device)


@pytest.mark.parametrize("a", ["e4m3", "bf16"])
@pytest.mark.parametrize("b", ["bf16", "fp16"])
def test_16_bit_weights_with_every_tail_of_k(device, a, b):
    check_all(every(Case(n=40, a=a, b=b), m=[3, 70], k=range(129, 145)), device)


@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "w4-zeros"])
@pytest.mark.parametrize("empty", ["m", "n", "k", "mn", "mk", "nk", "mnk"])
def test_empty_axes(device, family, empty):
    base = FAMILIES[family].but(**dict.fromkeys(empty, 0))
    check_all(every(base, layout=LAYOUTS, bias=[None, "bf16"], split_k=[None, 1]), device)


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 3), (2, 1, 3), (4, 0)], ids=str)
@pytest.mark.parametrize("a_block", [TENSOR, ROW, GROUP], ids=str)
def test_leading_axes(device, leading, a_block):
    problem = Case(m=torch.Size(leading).numel(), a_block=a_block).build(device)
    a, scale = problem.a, problem.a_scale
    if a_block != TENSOR:
        scale = scale.view(*leading, scale.shape[1])
    out = problem.run(a=a.view(*leading, a.shape[1]), a_scale=scale)
    assert out.shape == (*leading, problem.case.n)
    assert out.is_contiguous()
    problem.verify(out.view(problem.case.m, problem.case.n))


def test_leading_axes_that_do_not_merge(device):
    problem = Case(m=6).build(device)
    a, scale = (t.view(2, 3, -1).transpose(0, 1) for t in (problem.a, problem.a_scale))
    problem.verify(problem.run(a=a, a_scale=scale).transpose(0, 1).reshape(6, -1))


def test_row_scales_may_be_vectors(device):
    problem = Case(m=6, a_block=ROW, b_block=ROW).build(device)
    vectors = {"a_scale": problem.a_scale.flatten(), "b_scale": problem.b_scale.flatten()}
    problem.check(**vectors)
    problem.verify(problem.run(a=problem.a.view(2, 3, -1), **vectors).view(6, -1))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_tensor_scales_may_have_any_rank(device, shape):
    problem = FAMILIES["fp8-tensor"].build(device)
    problem.check(a_scale=problem.a_scale.view(shape), b_scale=problem.b_scale.view(shape))


@pytest.mark.parametrize(
    ("b_block", "block_size"),
    [(BLOCK, BLOCK), (ROW, ROW), (TENSOR, TENSOR), (ROW, (1, 384)), (TENSOR, (144, 384))],
)
def test_block_size_may_repeat_what_the_shape_says(device, b_block, block_size):
    Case(b_block=b_block).build(device).check(block_size=block_size)


@pytest.mark.parametrize("storage", [name for name in STORAGES if name != "dense"])
@pytest.mark.parametrize("family", ["fp8-block", "int8-row", "w8-fp8", "w4-zeros", "mxfp4"])
def test_any_strides_with_nan_between(device, family, storage):
    for m, k in ((3, 288), (70, 288), (5, 200)):
        problem = FAMILIES[family].but(m=m, k=k, bias="bf16").build(device)
        expected = problem.expected()
        moved = {"bias": STORAGES[storage](problem.bias[None])[0]}
        for name in ("a", "b", "a_scale", "b_scale", "b_zero"):
            if getattr(problem, name) is not None:
                moved[name] = STORAGES[storage](getattr(problem, name))
        for changes in [*({name: view} for name, view in moved.items()), moved]:
            assert_exact(problem.run(**changes), expected)


@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias"])
@pytest.mark.parametrize("m", [3, 70])
def test_broadcast_arguments(device, name, m):
    for axis in range(1 if name == "bias" else 2):
        problem = Case(m=m, bias="fp32").build(device)
        tensor = getattr(problem, name)
        setattr(problem, name, tensor.narrow(axis, 0, 1).expand_as(tensor))
        problem.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a", "b", "a_scale", "out"])
def test_rows_more_than_4_gib_apart(device, name):
    # Only the pages under the rows are touched, so the CPU does not pay for the rest.
    problem = Case(m=5, n=5, k=256).build(device)
    dense = problem.run() if name == "out" else getattr(problem, name)
    pitch = (2**30 + 64) // dense.element_size()
    far = torch.empty_strided(dense.shape, (pitch, 1), dtype=dense.dtype, device=device)
    if name == "out":
        quant_gemm_out(far, **problem.arguments())
        problem.verify(far)
    else:
        bits(far).copy_(bits(dense))
        problem.check(**{name: far})


PERMUTATIONS = [(r, w) for r in (1, 2, 4, 8, 16) for w in (1, 2, 4, 8, 16) if r * w <= 16]


@pytest.mark.parametrize("layout", ["preshuffled", *PERMUTATIONS], ids=str)
def test_every_layout_with_every_block_height(device, layout):
    base = Case(n=500, k=256, layout=layout, bias="fp32")
    cases = every(base, m=[3, 70], b_block=[ROW, GROUP, (4, 128), BLOCK])
    packed = FAMILIES["w4-zeros"].but(n=500, k=256, layout=layout)
    check_all([*cases, *every(packed, m=[3, 70])], device)


@pytest.mark.parametrize("b", QUANTIZED)
@pytest.mark.parametrize("permute_n", [False, True])
def test_preshuffle_feeds_the_op(device, b, permute_n):
    for n, k in ((256, 256), (48, 200), (100, 130)):
        problem = Case(n=n, k=k, a="bf16", b=b, a_block=None).build(device)
        problem.check(b=torch_ck.preshuffle(problem.b, permute_n, pad=n % 16 != 0), n=n)


@pytest.mark.parametrize("m", [3, 70])
def test_slices_and_copies_of_preshuffled_weights(device, m):
    whole = Case(m=m, n=384, k=512, layout="preshuffled").build(device)
    tiles = whole.arguments()["b"]
    a, b, _ = whole.dequantized()
    columns = whole.run(b=tiles[8:], b_scale=whole.b_scale[1:])
    assert_exact(columns, a @ b[128:].T)
    scales = {"a_scale": whole.a_scale[:, 1:3], "b_scale": whole.b_scale[:, 1:3]}
    depth = whole.run(a=whole.a[:, 128:384], b=tiles[:, 8:24], **scales)
    assert_exact(depth, a[:, 128:384] @ b[:, 128:384].T)
    whole.check(b=restrided(tiles, tiles.stride(), offset=1))
    whole.check(b=restrided(tiles, (16, 24 * 256, 24 * 16, 1)))


@pytest.mark.parametrize("m", [4, 70])
@pytest.mark.parametrize("together", [1, 2, 4])
def test_shuffled_scales(device, m, together):
    def gather_groups(scale):
        return scale.unflatten(-1, (-1, together)).movedim(-2, 0).contiguous()

    def permute_rows(scale):
        return scale.view(-1, 4, 16, 2, 4).permute(0, 3, 1, 2, 4).contiguous()

    blocks = Case(m=m, n=256, k=512, layout=(2, 4)).build(device)
    blocks.check(a_scale=gather_groups(blocks.a_scale), b_scale=gather_groups(blocks.b_scale))
    groups = blocks.case.but(b_block=GROUP).build(device)
    groups.check(b_scale=gather_groups(groups.b_scale))
    groups.check(b_scale=permute_rows(groups.b_scale))
    groups.check(b_scale=gather_groups(permute_rows(groups.b_scale)))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_out_is_written_and_nothing_around_it(device, dtype, storage):
    for i, (m, n) in enumerate([(3, 144), (70, 144), (9, 37), (130, 250)]):
        case = Case(m=m, n=n, out=dtype, layout=LAYOUTS[i % 3], split_k=2 if i == 2 else None)
        problem = case.build(device)
        out = STORAGES[storage](poisoned((m, n), DTYPES[dtype], device))
        assert quant_gemm_out(out, **problem.arguments()) is None
        problem.verify(out)
        buffer = out.new_empty(0).set_(out.untyped_storage())
        assert (bits(buffer) != -1).sum() == m * n


def test_out_may_share_a_buffer_with_an_input(device):
    problem = FAMILIES["w8-fp8"].but(out="bf16").build(device)
    k, n = problem.case.k, problem.case.n
    buffer = poisoned((problem.case.m, k + n), torch.bfloat16, device)
    buffer[:, :k] = problem.a
    quant_gemm_out(buffer[:, k:], **problem.arguments(a=buffer[:, :k]))
    problem.verify(buffer[:, k:])


def test_python_function_has_both_forms(device):
    problem = FAMILIES["w4-zeros"].but(bias="fp16", split_k=2).build(device)
    problem.verify(torch_ck.quant_gemm(**problem.arguments(), out_dtype=torch.float32))
    out = torch.empty(problem.case.m, problem.case.n, device=device)
    assert torch_ck.quant_gemm(**problem.arguments(), out=out) is out
    problem.verify(out)


def test_inputs_are_left_alone(device):
    call = FAMILIES["w4-zeros"].but(bias="fp32", a_block=ROW).build(device).arguments()
    before = {name: t.clone() for name, t in call.items() if isinstance(t, torch.Tensor)}
    quant_gemm(**call)
    assert all(torch.equal(call[name], copy) for name, copy in before.items())
