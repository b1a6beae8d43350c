"""Each documented fast case reaches its kernel. Planning needs no card, so CI checks every GPU."""

import itertools

import pytest
import torch
from problems import BLOCK, FAMILIES, GROUP, ROW, Case, grouped
from reference import DTYPES, PACKED, grid_shape

import torch_ck


def explain(case, target, experts=None):
    """Plans a call on tensors that are never filled."""
    stack = (experts,) if experts else ()

    def operand(shape, name, block, scale_name):
        stored = (*shape[:-1], shape[-1] // 2 if name in PACKED else shape[-1])
        data = torch.empty(stored, dtype=DTYPES[name])
        grid = block and (*shape[:-2], *grid_shape(shape[-2:], block))
        return data, grid and torch.empty(grid, dtype=DTYPES[scale_name])

    a, a_scale = operand((case.m, case.k), case.a, case.a_block, case.a_scale)
    b, b_scale = operand((*stack, case.n, case.k), case.b, case.b_block, case.b_scale)
    keywords = {"split_k": case.split_k, "batch_invariant": case.batch_invariant}
    if case.zero_points:
        keywords["b_zero"] = torch.empty(b_scale.shape, dtype=torch.uint8)
    keywords |= {f"{side}_format": "fp4" for side in "ab" if getattr(case, side) == "fp4"}
    if experts:
        keywords["offsets"] = torch.zeros(experts, dtype=torch.int32)
    if case.layout == "preshuffled":
        b = b.view(*stack, case.n // 16, -1, 16, 16)
    return torch_ck.explain(a, b, a_scale, b_scale, target=target, **keywords)


FAST_CASES = [
    # target, family, tokens, engine, the start of the kernel's name
    *(("sm_90", name, 1, "wgmma", "fp8/decode") for name in ("fp8-block", "fp8-row", "fp8-tensor")),
    *(("sm_90", name, 4096, "wgmma", "fp8/prefill") for name in ("fp8-block", "fp8-row")),
    *(
        ("sm_90", name, m, "wgmma", kernel)
        for name in ("w8-fp8", "w8-int8")
        for m, kernel in ((1, "skinny"), (32, "mixed"), (4096, "mixed"))
    ),
    *(
        ("sm_90", name, m, "wgmma", "skinny")
        for name in ("w4a8", "mxfp4", "fnuz-block")
        for m in (1, 16)
    ),
    *(
        ("sm_90", name, m, "wgmma", "mixed/192x192")
        for name in ("w4-int4", "w8-fp8")
        for m in (384, 768)
    ),
    *(
        ("sm_90", name, m, "wgmma", "mixed")
        for name in ("w4-int4", "w4-zeros", "w4-mxfp4")
        for m in (64, 4096)
    ),
    *(("sm_90", name, 4096, "wgmma", "widen+mixed") for name in ("w4a8", "mxfp4", "fnuz-block")),
    *(("sm_90", "int8-row", m, "wgmma", "mixed") for m in (1, 4096)),
    ("sm_90", "w4-int4", 1, "wgmma", "skinny"),
    ("sm_90", "w4-int4", 16, "tile", "w4-bf16/"),
    ("sm_90", "w4-mxfp4", 1, "tile", "mxfp4-bf16/"),
    *(
        (target, "fp8-block", m, "tile", "fp8/")
        for target in ("gfx950", "gfx1201", "gfx1250", "sm_89")
        for m in (1, 4096)
    ),
    *(("gfx942", "fnuz-block", m, "tile", "fp8/") for m in (1, 4096)),
    *((target, "int8-row", 4096, "tile", "int8") for target in ("gfx90a", "gfx1100", "sm_80")),
    *((target, "mxfp4", 4096, "tile", "mxfp4/") for target in ("gfx950", "gfx1250")),
    *((target, "w4-int4", 4096, "tile", "w4-bf16/") for target in ("gfx942", "gfx950", "gfx1100")),
    ("gfx942", "fnuz-block", 16384, "tile", "fp8/192x256"),
    ("gfx950", "fp8-block", 16384, "tile", "fp8/256x256"),
    ("gfx950", "mxfp4", 16384, "tile", "mxfp4/256x256"),
    ("gfx950", "int8-row", 16384, "tile", "int8-rows/256x256"),
    ("sm_80", "int8-row", 16384, "tile", "int8-rows/128x256"),
    ("gfx942", "w4-int4", 16384, "tile", "w4-bf16/96x256"),
    *((target, "w4-mxfp4", 4096, "tile", "mxfp4-bf16/") for target in ("gfx942", "gfx950")),
]


@pytest.mark.parametrize(("target", "family", "m", "engine", "kernel"), FAST_CASES)
@pytest.mark.parametrize("layout", ["plain", "preshuffled"])
def test_fast_case_reaches_its_kernel(target, family, m, engine, kernel, layout):
    case = FAMILIES[family].but(m=m, n=6144, k=4096, layout=layout)
    if case.a == "fp16":
        case = case.but(b_scale="fp16")
    choice = explain(case, target)
    assert choice.engine == engine
    assert choice.kernel.startswith(kernel)


def test_fp8_experts_reach_wgmma():
    case = FAMILIES["fp8-block"].but(m=1024, n=1024, k=2048)
    assert explain(case, "sm_90", experts=8).engine == "wgmma"
    assert explain(case, "gfx950", experts=8).kernel.startswith("fp8/")


def test_nvfp4_experts_reach_wgmma():
    case = FAMILIES["w4-mxfp4"].but(m=1024, n=1024, k=2048, b_block=(1, 16), b_scale="e4m3")
    assert explain(case, "sm_90", experts=8).kernel.startswith("mixed/")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_reaches_wgmma_as_experts_and_under_batch_invariance(family):
    case = FAMILIES[family].but(m=1024, n=1024, k=2048)
    assert explain(case, "sm_90", experts=8).engine == "wgmma"
    assert explain(case.but(m=1, batch_invariant=True), "sm_90").engine == "wgmma"


@pytest.mark.parametrize("a", ["bf16", "fp16", "e4m3", "e5m2fnuz", "int8", "int4", "fp4"])
@pytest.mark.parametrize("b", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "int4", "fp4"])
def test_every_pairing_reaches_wgmma_in_every_scale_mode(a, b):
    for block, scales in itertools.product([ROW, BLOCK, GROUP, (1, 32), (1, 16)], ["fp32", "e4m3"]):
        case = Case(a=a, b=b, a_block=(1, block[1]), b_block=block, b_scale=scales)
        case = case.but(m=4096, n=6144, k=4096, zero_points=b == "int4")
        assert explain(case, "sm_90").engine == "wgmma", case
        assert not explain(case.but(m=1), "sm_90").kernel.startswith("general"), case


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80"])
@pytest.mark.parametrize("m", [1, 4096])
def test_nvfp4_reaches_its_kernel(target, m):
    case = FAMILIES["w4-mxfp4"].but(m=m, n=6144, k=4096, b_block=(1, 16), b_scale="e4m3")
    assert explain(case, target).kernel.startswith("nvfp4-bf16/")


def test_a_ragged_weight_shows_the_general_kernel():
    case = FAMILIES["fp8-row"].but(k=100, b_block=ROW)
    assert explain(case, "gfx950").kernel.startswith("general")


def test_the_default_is_the_tensors_device(device):
    arguments = grouped(FAMILIES["fp8-block"].but(split_k=3)).build(device).arguments()
    choice = torch_ck.explain(**arguments)
    assert choice.engine in (["cpu"] if device == "cpu" else ["tile", "wgmma"])
    assert choice.split_k == 3


def test_refusals():
    case = FAMILIES["fp8-block"]
    with pytest.raises(RuntimeError, match=r"target is 'gfx803'; expected one of .*gfx942"):
        explain(case, "gfx803")
    with pytest.raises(RuntimeError, match="split_k is 9"):
        explain(case.but(split_k=9), "gfx942")
    assert explain(case.but(m=0), "gfx942").engine == "none"
