"""quant_gemm_list: problems of different sizes in one call."""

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
    check_list,
    dirty_the_allocator,
    list_arguments,
    quant_gemm_list,
    verify_list,
)
from reference import assert_same_bits

import torch_ck

SIZES = [(5, 144, 384), (130, 40, 128), (1, 272, 1056), (70, 130, 416), (16, 16, 32)]


def sized(case, sizes=SIZES):
    return [case.but(m=m, n=n, k=k, seed=seed) for seed, (m, n, k) in enumerate(sizes)]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(device, family, layout):
    case = FAMILIES[family].but(layout=layout)
    check_list(sized(case.but(bias="bf16")), device)
    check_list(sized(case.but(data="gaussian", out="bf16"), SIZES[::2]), device)


@pytest.mark.parametrize("a_block", [None, TENSOR, ROW, GROUP], ids=str)
def test_every_pair_of_scale_modes(device, a_block):
    for b_block in (None, TENSOR, ROW, GROUP, BLOCK, (32, 128)):
        check_list(sized(Case(a_block=a_block, b_block=b_block, out="fp16")), device)


def test_formats_without_a_native_kernel(device):
    for a, b in (("e5m2", "int8"), ("int4", "e4m3fnuz"), ("fp16", "bf16")):
        check_list(sized(Case(a=a, b=b)), device)


def test_layouts_modes_and_scale_dtypes_may_differ(device):
    kinds = [
        Case(layout=(2, 4)),
        Case(a_block=ROW, b_block=ROW, b_scale="bf16"),
        Case(a_block=(1, 32), b_block=(1, 16), layout="preshuffled"),
        Case(a_block=TENSOR, b_block=GROUP, a_scale="e8m0"),
    ]
    cases = [kind.but(m=m, n=n, k=k) for kind, (m, n, k) in zip(kinds, SIZES, strict=False)]
    check_list(cases, device)
    check_list(cases[::-1], device)


@pytest.mark.parametrize("storage", STORAGES)
def test_one_problem_stored_otherwise(device, storage):
    problems = [case.build(device) for case in sized(Case())]
    for name in ("a", "b", "a_scale", "b_scale"):
        call = list_arguments(problems)
        call[name][3] = STORAGES[storage](call[name][3])
        verify_list(problems, quant_gemm_list(**call))


@pytest.mark.parametrize("storage", ["dense", "column_major"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", ["fp8-block", "int8-row", "w4-zeros", "w4-mxfp4"])
def test_each_problem_has_its_own_split(device, family, layout, storage):
    sizes = [(3, 144, 1312), (70, 200, 672), (17, 48, 128), (130, 130, 896)]
    cases = sized(FAMILIES[family].but(layout=layout, bias="fp32", out="bf16"), sizes)
    problems = [case.build(device) for case in cases]
    call = list_arguments(problems)
    if call["a_scale"]:
        call["a_scale"] = [STORAGES[storage](scale) for scale in call["a_scale"]]
    for split_k in ([1, 1, 1, 1], [11, 6, 1, 7], [4, 1, 1, 3], [1, 4, 1, 2]):
        dirty_the_allocator(device)
        verify_list(problems, quant_gemm_list(**call | {"split_k": split_k}))


def test_empty_problems(device):
    sizes = [(0, 32, 128), (5, 144, 384), (4, 0, 128), (20, 48, 0), (3, 16, 256), (0, 0, 0)]
    for chosen in (sizes, sizes[:1], sizes[3:4], sizes[3:]):
        dirty_the_allocator(device)
        check_list(sized(Case(bias="fp32"), chosen), device)
        check_list(sized(Case(layout="preshuffled"), chosen), device)


def test_empty_list():
    assert torch_ck.quant_gemm_list([], []) == []


@pytest.mark.parametrize("count", [1, 33, 300])
def test_short_and_long_lists(device, count):
    sizes = [(1 + i * 7 % 40, 16 + i * 5 % 50, 128 * (1 + i % 3)) for i in range(count)]
    cases = [case.but(split_k=1 + case.k // 256) for case in sized(Case(), sizes)]
    check_list(cases, device)


def test_leading_axes_and_defaults(device):
    cases = sized(Case(a="fp16", a_block=None, out="fp16"), [(6, 48, 128), (1, 16, 256)])
    first, second = problems = [case.build(device) for case in cases]
    outs = torch_ck.quant_gemm_list(
        (first.a.view(2, 3, 128), second.a[0]),
        (first.b, second.b),
        b_scale=(first.b_scale, second.b_scale),
    )
    assert [out.shape for out in outs] == [(2, 3, 48), (16,)]
    verify_list(problems, [out.flatten().view(-1, out.shape[-1]) for out in outs])


def test_python_function_passes_every_argument(device):
    case = FAMILIES["w4-zeros"].but(a="fp4", a_block=ROW, b_block=(4, 32), b_scale="e8m0")
    cases = sized(case.but(layout="preshuffled", bias="fp32", split_k=2), [(3, 100, 208)] * 2)
    problems = [case.build(device) for case in cases]
    call = list_arguments(problems)
    assert {"block_size", "a_format", "b_format"} <= set(call)
    verify_list(problems, torch_ck.quant_gemm_list(**call))
    with pytest.raises(RuntimeError, match="split_k is 3"):
        torch_ck.quant_gemm_list(**call | {"split_k": [1, 3]})


@pytest.mark.parametrize("family", ["fp8-block", "w8-fp8", "w4-int4"])
def test_batch_invariant_rows_do_not_depend_on_the_other_problems(device, family):
    case = FAMILIES[family].but(batch_invariant=True, data="gaussian")
    problems = [case.build(device) for case in sized(case, [(150, 64, 2048), (300, 272, 256)])]
    outs = quant_gemm_list(**list_arguments(problems))
    verify_list(problems, outs)
    for rows in (slice(149, 150), slice(3, 20)):
        call = list_arguments(problems[:1])
        for name in ("a", "a_scale"):
            call[name] = call[name] and [call[name][0][rows]]
        assert_same_bits(quant_gemm_list(**call)[0], outs[0][rows])


@pytest.mark.parametrize("name", ["a_scale", "b_scale", "bias"])
def test_a_view_with_a_pending_negation_keeps_its_sign(device, name):
    problems = [case.build(device) for case in sized(FAMILIES["fp8-block"].but(bias="fp32"))]
    call = list_arguments(problems)
    call[name] = [torch.complex(x, -x).conj().imag for x in call[name]]
    assert call[name][0].is_neg()
    verify_list(problems, torch_ck.quant_gemm_list(**call))


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        return NotImplemented


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("name", ["a_scale", "b_scale", "bias"])
def test_a_tensor_without_memory_is_refused(device, name, offset):
    problems = [case.build(device) for case in sized(FAMILIES["fp8-block"].but(bias="fp32"))]
    call = list_arguments(problems)
    x = call[name][1]
    call[name][1] = Wrapper._make_wrapper_subclass(
        Wrapper, x.shape, x.stride(), offset, dtype=x.dtype, device=x.device
    )
    with pytest.raises(RuntimeError, match=f"{name} has no memory.*problem 1"):
        quant_gemm_list(**call)


def test_arguments_and_results_are_released(device):
    problems = [case.build(device) for case in sized(FAMILIES["w4-zeros"].but(bias="fp32"))]
    call = list_arguments(problems)
    tensors = [tensor for name in ("a", "b", "b_scale", "b_zero", "bias") for tensor in call[name]]
    before = [tensor._use_count() for tensor in tensors]
    outs = quant_gemm_list(**call)
    with pytest.raises(RuntimeError, match="split_k is 9"):
        quant_gemm_list(**call | {"split_k": [1, 1, 1, 9, 1]})
    assert [tensor._use_count() for tensor in tensors] == before
    assert {out._use_count() for out in outs} == {torch.empty(1)._use_count()}


@pytest.mark.parametrize("family", ["fp8-block", "int8-row", "w4-int4"])
def test_several_waves(cuda, family):
    sizes = [(1, 6160, 1280), (1100, 2064, 640), (40, 512, 7168), (300, 4096, 144)]
    for layout in LAYOUTS:
        check_list(sized(FAMILIES[family].but(layout=layout, out="bf16"), sizes), cuda)
