"""grouped_quant_gemm: formats, routing, strides and slices of K."""

import itertools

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
    GroupedCase,
    check_all,
    dirty_the_allocator,
    every,
    grouped,
    grouped_quant_gemm,
    ones,
    poisoned,
    restrided,
    skewed,
)
from reference import FLOATS, OPERANDS, SCALES, assert_exact, assert_same_bits, bits

import torch_ck

# Decoding and prefill, which run on different kernels.
FEW, MANY = (2, 0, 1, 5, 3), (130, 0, 1, 77, 200)
MAIN_FAMILIES = ["fp8-block", "fp8-row", "int8-row", "w4-zeros", "w4-mxfp4"]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(device, family, layout):
    base = grouped(FAMILIES[family].but(layout=layout, bias="bf16"), spare_rows=3)
    cases = [base.but(counts=FEW, n=130, k=416), base.but(counts=MANY, out="bf16")]
    check_all([*cases, base.but(data="gaussian", out="fp16", bias=None, m=0)], device)


def test_every_pair_of_formats(device):
    check_all(every(GroupedCase(n=40, k=160, counts=(2, 0, 19)), a=OPERANDS, b=OPERANDS), device)


@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_every_pair_of_scale_modes(device, counts):
    cases = every(
        GroupedCase(counts=counts, k=256),
        a_block=[None, TENSOR, ROW, GROUP, (1, 32)],
        b_block=[None, TENSOR, ROW, GROUP, BLOCK, (1, 16), (32, 64), (-1, 128), (64, -1)],
    )
    check_all((case.but(layout=LAYOUTS[i // 2 % 3]) for i, case in enumerate(cases)), device)


@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_every_dtype_of_scale_bias_and_result(device, counts):
    base = GroupedCase(counts=counts, k=256, m=2)
    scales = [base.but(a_scale=name, b_scale=name) for name in SCALES]
    check_all([*scales, *every(base, bias=FLOATS, out=FLOATS)], device)


@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_one_scale_and_zero_point_for_each_expert(device, counts):
    problem = grouped(FAMILIES["fp8-tensor"], counts).build(device)
    problem.check(a_scale=problem.a_scale.view(()), b_scale=problem.b_scale.flatten())
    problem = grouped(FAMILIES["w4-zeros"].but(b_block=TENSOR), counts).build(device)
    problem.check(b_scale=problem.b_scale.flatten(), b_zero=problem.b_zero.flatten())


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_routing(device, family):
    routings = [
        (1,),
        (150,),
        (0, 0, 0, 9),
        (140, 0, 0, 0),
        (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129),
        (1,) * 70,
        (0,) * 40 + (3,) + (0,) * 30,
        (1,) * 20 + (300,) + (1,) * 20,
    ]
    base = grouped(FAMILIES[family].but(n=48, k=256, bias="fp32", layout="preshuffled"))
    check_all(every(base, counts=routings, m=[0, 5]), device)


def test_thousands_of_experts(device):
    check_all(every(GroupedCase(n=4, k=16), counts=[skewed(2500, 1), (0,) * 69999 + (2,)]), device)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_ragged_sizes(device, layout):
    base = GroupedCase(layout=layout, m=1, bias="fp16")
    sizes = [(1, 1), (1, 256), (7, 130), (17, 16), (129, 127), (200, 400), (272, 1040)]
    check_all((base.but(n=n, k=k, out=out) for n, k in sizes for out in ("fp32", "bf16")), device)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "w4-zeros"])
def test_empty_axes(device, family, layout):
    base = grouped(FAMILIES[family].but(layout=layout, bias="fp32"), spare_rows=4)
    no_tokens = base.but(counts=(0, 0, 0), m=0)
    no_experts = base.but(counts=())
    for case in (no_tokens, no_experts, no_experts.but(m=0), base.but(n=0), base.but(k=0)):
        problem = case.build(device)
        dirty_the_allocator(device)
        problem.check()


@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize("counts", [(0, 0), (3, 0, 1, 0), MANY], ids=str)
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_nan_in_unused_rows_and_experts(device, family, counts, split_k):
    case = FAMILIES[family].but(bias="fp32", split_k=split_k, n=136)
    for spare_rows, out in ((12, "fp32"), (300, "bf16")):
        problem = grouped(case.but(out=out), counts, spare_rows).build(device)
        call = problem.arguments()
        idle = torch.tensor(counts, device=device) == 0
        for name in ("a", "a_scale", "b", "b_scale", "b_zero", "bias"):
            if call[name] is not None:
                unused = slice(sum(counts), None) if name.startswith("a") else idle
                poison = poisoned(call[name].shape, call[name].dtype, device)
                call[name] = call[name].clone()
                bits(call[name])[unused] = bits(poison)[unused]
        dirty_the_allocator(device)
        problem.check(**call)


@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "w8-fp8"])
def test_nan_stays_with_its_row_or_its_expert(device, family, counts):
    # Each lies where a tile of the neighbouring expert reaches.
    places = {"a": (counts[0], 5), "a_scale": (counts[0], 0), "b": (3, 0, 7), "b_scale": (3, 0, 0)}
    for name, place in (places | {"bias": (3, 0)}).items():
        problem = grouped(FAMILIES[family].but(n=136, bias="fp32"), counts, 2).build(device)
        if (tensor := getattr(problem, name)) is not None:
            bits(tensor)[place] = bits(poisoned((1,), tensor.dtype, device))[0]
            out = problem.run()
            assert out.isnan().any()
            problem.verify(out)


def test_four_live_rows_in_a_buffer_of_sixteen(device):
    a = poisoned((16, 128), torch.float8_e4m3fn, device)
    a[:4] = ones(4, 128, device)
    b = ones(4 * 32, 128, device).view(4, 32, 128)
    offsets = torch.tensor([3, 3, 4, 4], dtype=torch.int32, device=device)
    out = torch_ck.grouped_quant_gemm(a, b, offsets, None, torch.arange(1.0, 5.0, device=device))
    assert out.dtype == torch.bfloat16
    assert out.tolist() == [[value] * 32 for value in [128, 128, 128, 384] + [0] * 12]


# Offsets for 40 rows, and the counts that they are clamped to.
BAD_OFFSETS = {
    "decreasing": ([10, 5, 20, 15], [10, 0, 10, 0]),
    "back to zero": ([30, 0, 0, 35], [30, 0, 0, 5]),
    "negative": ([-3, 7, -(2**31), 40], [0, 7, 0, 33]),
    "one too far": ([10, 20, 30, 41], [10, 10, 10, 10]),
    "far too far": ([10, 2**31 - 1, 20, 2**31 - 1], [10, 30, 0, 0]),
    "all negative": ([-1, -1, -1, -1], [0, 0, 0, 0]),
}


@pytest.mark.parametrize(("offsets", "counts"), BAD_OFFSETS.values(), ids=BAD_OFFSETS)
def test_bad_offsets(device, offsets, counts):
    for family, split_k in itertools.product(["fp8-block", "w4-int4"], [None, 2]):
        case = FAMILIES[family].but(split_k=split_k, bias="fp32")
        problem = grouped(case, counts, 40 - sum(counts)).build(device)
        bad = torch.tensor(offsets, dtype=torch.int32, device=device)
        if device == "cpu":
            with pytest.raises(RuntimeError, match=r"offsets\[\d\] is -?\d+; expected \d+ to 40"):
                problem.run(offsets=bad)
        else:
            dirty_the_allocator(device)
            problem.check(offsets=bad)


def stack_storages(tensor):
    """The same stack with other strides."""
    inner = tensor[0].numel()
    dense = tensor.stride()[1:]
    yield restrided(tensor, ((inner + 63) // 16 * 16, *dense), 32)
    yield restrided(tensor, (inner + 1, *dense))
    yield restrided(tensor, tensor.stride(), 1)
    yield restrided(tensor, [2 * stride for stride in tensor.stride()])
    for first, second in itertools.combinations(range(tensor.dim()), 2):
        swapped = bits(tensor).transpose(first, second).contiguous()
        yield swapped.transpose(first, second).view(tensor.dtype)
    if tensor.dim() > 1:
        wider = torch.empty(tensor.shape[0], tensor.shape[1] + 2, *tensor.shape[2:], device="meta")
        yield restrided(tensor, wider.stride())
    if tensor.dim() == 3:
        pitch = tensor.shape[2] + 16
        yield restrided(tensor, (tensor.shape[1] * pitch, pitch, 1))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", ["fp8-block", "w4-zeros"])
def test_every_stride_of_the_stacks(device, family, layout):
    problem = grouped(FAMILIES[family].but(layout=layout, bias="bf16", k=256)).build(device)
    call, expected = problem.arguments(), problem.expected()
    for name in ("b", "b_scale", "b_zero", "bias", "offsets"):
        for view in () if call[name] is None else stack_storages(call[name]):
            out = grouped_quant_gemm(**call | {name: view}, out_dtype=torch.float32)
            assert_exact(out, expected)


def test_strided_16_bit_weights(device):
    problem = GroupedCase(a="bf16", b="bf16", n=40, k=72).build(device)
    for view in stack_storages(problem.b):
        problem.check(b=view)


@pytest.mark.parametrize("name", ["b", "b_scale", "bias"])
def test_one_tensor_expanded_over_the_experts(device, name):
    problem = GroupedCase(bias="fp32").build(device)
    stack = getattr(problem, name)
    setattr(problem, name, stack[:1].expand_as(stack))
    problem.check()


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_every_storage_of_the_rows(device, counts, storage):
    problem = GroupedCase(counts=counts, m=2).build(device)
    problem.check(a=STORAGES[storage](problem.a))
    problem.check(a_scale=STORAGES[storage](problem.a_scale))


@pytest.mark.parametrize("permute_n", [False, True])
def test_preshuffle_and_unshuffle_of_a_stack(device, permute_n):
    for experts, n, k in ((3, 256, 256), (16, 16, 16), (2, 100, 200), (0, 32, 32)):
        problem = GroupedCase(counts=(3,) * experts, n=n, k=k).build(device)
        tiles = torch_ck.preshuffle(problem.b, permute_n, pad=True)
        assert tiles.dim() == (7 if permute_n else 5)
        assert torch_ck.preshuffle(tiles, permute_n) is tiles
        problem.check(b=tiles, n=n)
        problem.check(b=torch_ck.preshuffle(tiles, not permute_n), n=n)
        assert_same_bits(torch_ck.unshuffle(tiles, n, k), problem.b)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_every_split(device, family, layout):
    for counts in (FEW, (70, 0, 33)):
        case = FAMILIES[family].but(k=6 * 128 + 32, layout=layout, bias="fp32")
        problem = grouped(case, counts, 3).build(device)
        call, expected = problem.arguments(), problem.expected()
        for split_k in range(1, 8):
            out = grouped_quant_gemm(**call | {"split_k": split_k}, out_dtype=torch.bfloat16)
            assert_exact(out, expected)


@pytest.mark.parametrize("storage", ["dense", "column_major"])
@pytest.mark.parametrize("counts", [FEW, MANY], ids=["few", "many"])
def test_slices_under_scales_that_differ_in_every_block(device, counts, storage):
    problem = GroupedCase(counts=counts, k=4 * 128 + 48, data="positive").build(device)
    # A neighbour's scale, along any axis, is off by a factor of 1.5 or more.
    for scale in (problem.a_scale, problem.b_scale):
        indices = torch.meshgrid(*map(torch.arange, scale.shape), indexing="ij")
        scale *= (4.0 ** (sum(indices) % 3)).to(device)
    for split_k in (2, 3, 4, 5):
        problem.check(a_scale=STORAGES[storage](problem.a_scale), split_k=split_k)


@pytest.mark.parametrize("split_k", [None, 5])
@pytest.mark.parametrize("family", ["fp8-block", "w4-int4"])
def test_same_call_gives_same_bits(device, family, split_k):
    problem = grouped(FAMILIES[family].but(k=2048, split_k=split_k, data="gaussian")).build(device)
    first = problem.run()
    problem.verify(first)
    assert_same_bits(torch.stack([problem.run() for _ in range(10)]), first.expand(10, -1, -1))


@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "w8-fp8"])
def test_batch_invariant_rows(device, family, split_k):
    n, k = (512, 4096) if device == "cuda" else (48, 640)
    case = FAMILIES[family].but(n=n, k=k, split_k=split_k, batch_invariant=True, data="gaussian")
    problem = grouped(case, (300, 150, 200)).build(device)
    whole = problem.run()
    problem.verify(whole)
    for counts in ((0, 1, 0), (1, 1, 1), (5, 0, 2), (17, 33, 9), (1, 130, 64)):
        tails = zip(problem.ends, counts, strict=True)
        rows = [row for end, count in tails for row in range(end - count, end)]
        part = {"offsets": problem.offsets.new_tensor(counts).cumsum(0).int()}
        for name in ("a", "a_scale"):
            if (tensor := getattr(problem, name)) is not None:
                part[name] = bits(tensor)[rows].view(tensor.dtype)
        assert_same_bits(problem.run(**part), whole[rows])


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [Case(), Case(layout="preshuffled"), FAMILIES["w4-int4"].but(layout=(2, 4))],
    ids=["plain", "preshuffled", "int4"],
)
def test_stack_past_2_32_bytes(device, case):
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    # An expert's size does not divide 2^32, so an offset that wraps lands on other values.
    case = case.but(n=384, k=32768 + 128 if device == "cuda" else 1152, bias="fp32")
    problem = grouped(case, (3, 40, 1, 130)).build(device)
    call = problem.arguments()
    size = call["b"][0].numel()
    active = [0, 2**31 // size, 2**32 // size, 2**32 // size + 2]
    # The CPU never backs the idle experts with memory.
    for name in ("b", "b_scale", "bias"):
        stack = call[name].new_empty(active[-1] + 1, *call[name].shape[1:])
        bits(stack)[active] = bits(call[name])
        call[name] = stack
    counts = torch.zeros(active[-1] + 1, dtype=torch.int32)
    counts[active] = torch.tensor(problem.case.counts, dtype=torch.int32)
    problem.check(**call | {"offsets": counts.cumsum(0).int().to(device)})


def test_python_function_passes_every_argument(device):
    case = FAMILIES["w4-zeros"].but(a="fp4", n=100, k=208, b_block=(4, 32), b_scale="e8m0")
    case = case.but(a_block=ROW, layout="preshuffled", bias="fp32", split_k=2)
    problem = grouped(case).build(device)
    call = problem.arguments(out_dtype=torch.float32)
    assert {"block_size", "n", "a_format", "b_format"} <= set(call)
    problem.verify(torch_ck.grouped_quant_gemm(**call))
    with pytest.raises(RuntimeError, match="split_k is 3"):
        torch_ck.grouped_quant_gemm(**call | {"split_k": 3})
