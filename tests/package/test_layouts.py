import hashlib
import json
from pathlib import Path

import pytest
import torch
from emulation import same_bits

import torch_ck
from torch_ck import layouts

E4M3 = torch.float8_e4m3fn


def digest(shuffle, rows, columns, element_bytes=1):
    """Hashes the permutation that `shuffle` applies, which is found one byte of index at a time."""
    index = torch.arange(rows * columns, dtype=torch.int32).view(rows, columns)
    dtype = {1: torch.uint8, 2: torch.int16}[element_bytes]
    moved = sum(shuffle((index >> bit & 0xFF).to(dtype)).int() << bit for bit in (0, 8, 16))
    return hashlib.sha256(bytes(moved.flatten().view(torch.uint8).tolist())).hexdigest()


def shuffle_for(entry):
    """Our function for a recorded call."""
    name, family, p = entry["fn"], entry["arch"], entry["params"]
    tile = {key: p[key] for key in ("n_warp_tile", "k_warp_tile", "n_tile") if key in p}
    tile |= {"n_warps": p["n_warp"]} if "n_warp" in p else {}
    if name in ("shuffle_b", "shuffle_b_permuteN"):
        return lambda b: getattr(layouts, name)(b, family, **tile)
    if name in ("shuffle_aq", "shuffle_bq"):
        return lambda scale: getattr(layouts, name)(scale, p["block_k"])
    if name == "bq_permuteN":
        return lambda scale: layouts.bq_permuteN(scale, **tile)
    if name == "bq_permuteN+shuffle_bq":
        return lambda scale: layouts.shuffle_bq(layouts.bq_permuteN(scale, **tile), p["block_k"])
    if entry.get("equals") == "T(16,16)" and p["elem_bytes"] == 1:
        return torch_ck.preshuffle
    return lambda b: layouts.shuffle_b(b, "gfx9", n_warp_tile=p["layout"][0], k_warp_tile=64)


@pytest.fixture(scope="module")
def vectors():
    return json.loads((Path(__file__).parents[1] / "data" / "layout_vectors.json").read_text())


def test_shuffles_give_the_recorded_bytes(vectors):
    covered = set()
    for entry in vectors:
        p = entry["params"]
        shape = p.get("N") or p.get("M") or p["QN"], p.get("K") or p["QK"]
        assert digest(shuffle_for(entry), *shape, p.get("elem_bytes", 1)) == entry["sha256"], entry
        covered.add(entry["fn"])
    assert covered >= {
        *("shuffle_b", "shuffle_b_permuteN", "shuffle_aq", "shuffle_bq", "bq_permuteN"),
        *("bq_permuteN+shuffle_bq", "preShuffleBuffer", "shuffle_weight", "shuffle_weight_f4"),
    }


def test_permute_n_is_one_of_cks_configurations(vectors):
    wanted = {"N": 256, "K": 256, "elem_bytes": 1, "n_tile": 128, "n_warp": 4}
    wanted |= {"n_warp_tile": 16, "k_warp_tile": 64}
    entry = next(e for e in vectors if (e["arch"], e["params"]) == ("gfx9", wanted))
    assert digest(lambda b: torch_ck.preshuffle(b, True), 256, 256) == entry["sha256"]


def random_bytes(*shape, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)


def test_preshuffle_places_each_byte(device):
    b = random_bytes(48, 80, device=device)
    n, k = torch.meshgrid(torch.arange(48), torch.arange(80), indexing="ij")
    position = n // 16 * 16 * 80 + k // 16 * 256 + n % 16 * 16 + k % 16
    assert torch.equal(torch_ck.preshuffle(b).flatten()[position], b)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8, torch.float4_e2m1fn_x2])
@pytest.mark.parametrize("shape", [(128, 32), (192, 40), (23, 7), (0, 16), (16, 0), (3, 96, 20)])
@pytest.mark.parametrize("permute_n", [False, True])
def test_unshuffle_undoes_preshuffle(device, dtype, shape, permute_n):
    b = random_bytes(*shape, device=device).mT.contiguous().mT.view(dtype)
    shuffled = torch_ck.preshuffle(b, permute_n, pad=True)
    assert (shuffled.ndim, shuffled.dtype) == (len(shape) + (4 if permute_n else 2), dtype)
    assert shuffled.is_contiguous()
    assert shuffled.view(torch.uint8).sum() == b.view(torch.uint8).sum()  # the padding is zero
    assert torch_ck.preshuffle(shuffled, permute_n) is shuffled
    for layout in (shuffled, torch_ck.preshuffle(shuffled, not permute_n)):
        plain = torch_ck.unshuffle(layout, *shape[-2:])
        assert plain.dtype == dtype
        assert torch.equal(plain.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.parametrize("permute_n", [False, True])
def test_experts_are_shuffled_one_by_one(permute_n):
    experts = random_bytes(3, 128, 48)
    expected = torch.stack([torch_ck.preshuffle(b, permute_n) for b in experts])
    assert torch.equal(torch_ck.preshuffle(experts, permute_n), expected)


@pytest.fixture
def problem(device):
    """Small integers and scales, so that the product is exact."""
    torch.manual_seed(0)
    a, b = torch.randint(-4, 5, (5, 512)).float(), torch.randint(-4, 5, (256, 512)).float()
    a_scale, b_scale = (2.0 ** torch.randint(-1, 2, (len(x), 4)) for x in (a, b))
    exact = (a * a_scale.repeat_interleave(128, 1)) @ (b * b_scale.repeat_interleave(128, 1)).T
    return [t.to(device) for t in (a.to(E4M3), b.to(E4M3), a_scale, b_scale, exact)]


def gemm(*operands):
    return torch_ck.quant_gemm(*operands, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("family", "k_warp_tile", "runs_plain", "runs_permuted"),
    [
        ("gfx9", 32, False, False),
        ("gfx9", 64, True, True),
        ("gfx9", 128, True, True),
        ("gfx11", 16, True, True),
        ("gfx12", 16, False, False),
        ("gfx1250", 64, False, True),
    ],
)
def test_weights_run_or_name_their_inverse(problem, family, k_warp_tile, runs_plain, runs_permuted):
    a, b, a_scale, b_scale, exact = problem
    plain = layouts.shuffle_b(b, family, k_warp_tile=k_warp_tile)
    permuted = layouts.shuffle_b_permuteN(b, family, n_tile=256, n_warps=4, k_warp_tile=k_warp_tile)
    for shuffled, inverse, runs in [
        (plain, layouts.unshuffle_b, runs_plain),
        (permuted, layouts.unshuffle_b_permuteN, runs_permuted),
    ]:
        assert same_bits(inverse(shuffled), b)
        if runs:
            assert torch.equal(gemm(a, shuffled, a_scale, b_scale), exact)
        else:
            with pytest.raises(RuntimeError, match=inverse.__name__):
                gemm(a, shuffled, a_scale, b_scale)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_the_op_reads_shuffled_scales(problem, groups):
    a, b, a_scale, b_scale, exact = problem
    aq, bq = layouts.shuffle_aq(a_scale, groups), layouts.shuffle_bq(b_scale, groups)
    permuted = layouts.bq_permuteN(b_scale, n_tile=128, n_warps=4)
    both = layouts.shuffle_bq(permuted, groups)
    for scale in (bq, permuted, both):
        assert torch.equal(gemm(a, torch_ck.preshuffle(b, True), aq, scale), exact)
    assert torch.equal(layouts.unshuffle_aq(aq), a_scale)
    assert torch.equal(layouts.unshuffle_bq(bq), b_scale)
    assert torch.equal(layouts.bq_unpermuteN(layouts.unshuffle_bq(both)), b_scale)


def test_aiter_weights_need_from_aiter(problem):
    a, b, a_scale, b_scale, exact = problem
    marked = b.view(16, 16, 32, 16).transpose(1, 2).reshape(256, 512)
    marked.is_shuffled = True
    viewed = layouts.from_aiter(marked)
    assert viewed.data_ptr() == marked.data_ptr()
    assert torch.equal(gemm(a, viewed, a_scale, b_scale), exact)
    with pytest.raises(RuntimeError, match="from_aiter"):
        gemm(a, marked, a_scale, b_scale)
    for entry in (torch_ck.preshuffle, torch_ck.unshuffle, torch_ck.dequantize):
        with pytest.raises(ValueError, match="from_aiter"):
            entry(marked)
    with pytest.raises(ValueError, match="from_aiter"):
        torch_ck.QuantLinear(marked, b_scale)


def test_int4_order():
    # CK's host bytes 01 23 45 67 hold the elements 0 to 7, high nibble first.
    packed = torch.tensor([[0x10, 0x32, 0x54, 0x76]], dtype=torch.uint8)
    assert layouts.to_ck_int4(packed).tolist() == [[[0x20, 0x64, 0x31, 0x75]]]
    b = random_bytes(32, 64)
    assert torch.equal(layouts.from_ck_int4(layouts.to_ck_int4(b)), b)
    for weight in (b, torch_ck.preshuffle(b)):
        with pytest.raises(RuntimeError, match="b has shape"):
            torch_ck.quant_gemm(torch.ones(1, 128).bfloat16(), layouts.to_ck_int4(weight))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: torch_ck.preshuffle(b[:40]), "pad=True"),
        (lambda b: torch_ck.preshuffle(b.half()), "8-bit or packed"),
        (lambda b: torch_ck.preshuffle(b.view(4, 8, 16, 8)), "unshuffle_b"),
        (lambda b: torch_ck.unshuffle(torch_ck.preshuffle(b), k=128), "counted in bytes"),
        (lambda b: layouts.shuffle_b(b, "gfx10", k_warp_tile=16), "family"),
        (lambda b: layouts.shuffle_b(b[:40], "gfx9", k_warp_tile=64), "N is 40"),
        (lambda b: layouts.shuffle_b(b, "gfx9", k_warp_tile=128), "K is 64"),
        (
            lambda b: layouts.shuffle_b_permuteN(b, "gfx9", n_tile=128, n_warps=4, k_warp_tile=64),
            "N is 64",
        ),
        (lambda b: layouts.bq_permuteN(b, n_tile=64, n_warps=3), "n_tile is 64"),
        (lambda b: layouts.bq_permuteN(b, n_tile=64, n_warps=2, group_n=2), "group_n is 2"),
        (lambda b: layouts.shuffle_aq(b, 3), "groups_per_tile"),
        (lambda b: layouts.unshuffle_b(b), "a result of shuffle_b"),
        (lambda b: layouts.from_aiter(b[:, :40]), "K is 40"),
        (lambda b: layouts.to_ck_int4(b[:, :6]), "multiple of 4"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_bytes(64, 64))
