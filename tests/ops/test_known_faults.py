"""Inputs that have broken other quantized GEMM libraries, with their answers worked by hand."""

import pytest
import torch
from problems import LAYOUTS, Case, dirty_the_allocator, ones, padded_rows, quant_gemm
from reference import bits, preshuffle

import torch_ck


@pytest.fixture(params=["plain", "preshuffled"])
def gemm(request, device):
    """Multiplies matrices of ones under the given scales, into float32."""

    def run(m, n, k, a_scale=None, b_scale=None, **options):
        b = ones(n, k, device)
        if request.param == "preshuffled":
            b = preshuffle(b)
        if a_scale is None:
            a_scale = torch.ones(m, -(-k // 128))
        if b_scale is None:
            b_scale = torch.ones(-(-n // 128), -(-k // 128))
        scales = a_scale.to(device), b_scale.to(device)
        return quant_gemm(ones(m, k, device), b, *scales, out_dtype=torch.float32, **options).cpu()

    return run


@pytest.mark.parametrize("m", [1, 8])
def test_slices_of_unequal_length(gemm, m):
    assert (gemm(m, 128, 12800, split_k=8) == 12800).all()
    rising = torch.arange(1.0, 101.0)[None]
    assert (gemm(m, 128, 12800, b_scale=rising, split_k=8) == 646400).all()


@pytest.mark.parametrize("split_k", [16, 32])
def test_recycled_memory_full_of_nan(gemm, device, split_k):
    dirty_the_allocator(device)
    assert (gemm(1, 128, 4096, split_k=split_k) == 4096).all()


def test_padded_weight_rows(device):
    a, b = ones(4, 512, device), padded_rows(ones(256, 512, device), 768)
    assert (quant_gemm(a, b) == 512).all()


def test_row_and_column_major_activation_scales(gemm):
    scale = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    for stored in (scale, scale.T.contiguous().T):
        assert (gemm(2, 128, 256, a_scale=stored) == torch.tensor([[384], [896]])).all()


def test_five_k_blocks(gemm):
    out = gemm(4, 256, 640, b_scale=torch.arange(1.0, 11.0).view(2, 5))
    assert (out[:, :128] == 1920).all()
    assert (out[:, 128:] == 5120).all()


@pytest.mark.parametrize("m", [1, pytest.param(16384, marks=pytest.mark.slow)])
def test_narrow_weight_at_any_m(gemm, m):
    columns = torch.arange(1.0, 33.0)
    assert (gemm(m, 32, 4096, a_scale=torch.ones(m), b_scale=columns) == 4096 * columns).all()


@pytest.mark.parametrize("n", [192, 576])
@pytest.mark.parametrize("m", [1, 200])
def test_ragged_last_block_is_short_not_shared_out(gemm, m, n):
    scale = torch.arange(1.0, n // 128 + 2)[:, None]
    assert (gemm(m, n, 128, b_scale=scale) == 128 * (torch.arange(n) // 128 + 1)).all()


def test_shard_that_starts_inside_a_block(gemm):
    # Rows 192 to 383 of a weight whose block i has scale i + 1, described in blocks of 64.
    halves = torch.arange(1.0, 13.0).repeat_interleave(2)[3:6]
    out = gemm(2, 192, 128, b_scale=halves[:, None], block_size=(64, 128))
    assert (out[:, :64] == 256).all()
    assert (out[:, 64:] == 384).all()
    along_k = gemm(2, 128, 192, torch.ones(()), halves[None], block_size=(128, 64))
    assert (along_k == 64 * 2 + 128 * 3).all()


@pytest.mark.parametrize("permute_n", [False, True])
def test_layout_survives_copies_and_a_second_preshuffle(device, permute_n, tmp_path):
    problem = Case(n=32, k=128).build(device)
    prepared = torch_ck.preshuffle(problem.b, permute_n)
    torch.save({"weight": prepared}, tmp_path / "weights.pt")
    for copy in (
        torch.nn.Parameter(prepared, requires_grad=False),
        prepared.clone(),
        prepared.detach(),
        prepared.cpu().to(device),
        torch.load(tmp_path / "weights.pt")["weight"],
        torch_ck.preshuffle(prepared, permute_n),
    ):
        problem.check(b=copy)


@pytest.mark.parametrize("m", [1, 70])
def test_negative_zero_is_not_nan(device, m):
    b = torch.zeros(16, 128, dtype=torch.uint8, device=device)
    b[:, :3] = torch.tensor([0x80, 0x7E, 0x38])
    out = quant_gemm(ones(m, 128, device), b.view(torch.float8_e4m3fn), out_dtype=torch.float32)
    assert (out == 449).all()


def test_e8m0_byte_is_an_exponent(gemm):
    byte = torch.tensor([[120]], dtype=torch.uint8)
    power = torch.tensor([[2.0**-7]])
    for scale in (byte, byte.view(torch.float8_e8m0fnu), power, power.bfloat16()):
        assert (gemm(2, 128, 128, b_scale=scale) == 1).all()


def test_no_tokens(gemm):
    assert gemm(0, 128, 7168).shape == (0, 128)


@pytest.mark.parametrize(
    ("code", "zero", "value"), [(8, 8, 0), (8, 7, 1), (15, 0, 15), (0, 15, -15)]
)
def test_zero_point_is_taken_as_stored(device, code, zero, value):
    a = torch.ones(1, 128, dtype=torch.float16, device=device)
    b = torch.full((16, 64), code * 17, dtype=torch.uint8, device=device)
    scale = torch.full((16, 1), 2.0**-7, device=device)
    zeros = torch.full((16, 1), zero, dtype=torch.uint8, device=device)
    assert (quant_gemm(a, b, None, scale, b_zero=zeros) == value).all()


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_weights_changed_in_place_are_seen(device, layout):
    old, new = (Case(m=70, layout=layout, seed=seed).build(device) for seed in (0, 1))
    weight = old.arguments()["b"]
    old.check(b=weight)
    bits(weight).copy_(bits(new.arguments()["b"]))
    new.check(b=weight)
