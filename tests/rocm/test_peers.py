"""The benchmarks call AITER and hipBLASLt as their sources require. A mock AITER judges that."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torch_ck

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import contenders
from workload import Weight, Workload


def tiles(matrix, rows):
    """AITER's shuffle of 8-bit weights, for instructions that take this many rows."""
    return matrix.unflatten(0, (-1, rows)).unflatten(2, (-1, 16)).transpose(1, 2).flatten()


def unshuffled(matrix, rows):
    order = tiles(torch.arange(matrix.numel()).view(matrix.shape), rows).argsort()
    return matrix.view(torch.uint8).flatten()[order].view(matrix.shape).view(matrix.dtype)


def plain(a, b, a_scale, b_scale, dtype=torch.bfloat16):
    return (torch_ck.dequantize(a, a_scale) @ torch_ck.dequantize(b, b_scale).T).to(dtype)


def preshuffled_rows(a, b, a_scale, b_scale, dtype):
    assert b.dtype.is_floating_point
    return plain(a, unshuffled(b, 16), a_scale, b_scale, dtype)


def preshuffled_blocks(a, b, a_scale, b_scale, dtype):
    column_major = a_scale.view(a_scale.shape[::-1]).T
    return plain(a, unshuffled(b, 16), column_major, b_scale, dtype)


def assembly(a, b, a_scale, b_scale, bias):
    assert (b.dtype, bias.dtype) == (torch.int8, torch.float32)
    return plain(a, unshuffled(b, 32), a_scale, b_scale) + bias


@pytest.fixture
def rocm(monkeypatch):
    aiter = SimpleNamespace(
        gemm_a8w8=plain,
        gemm_a8w8_blockscale=plain,
        gemm_a8w8_bpreshuffle=preshuffled_rows,
        gemm_a8w8_blockscale_bpreshuffle=preshuffled_blocks,
        gemm_a8w8_ASM=assembly,
    )
    shuffle = SimpleNamespace(shuffle_weight=lambda w, layout: tiles(w, layout[0]).view(w.shape))
    monkeypatch.setitem(sys.modules, "aiter.ops.shuffle", shuffle)
    monkeypatch.setattr(contenders, "optional_import", {"aiter": aiter}.get)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    contenders.leave_out.cache_clear()


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-row", "int8-row"])
@pytest.mark.parametrize("peer", ["aiter", "aiter-shuffled"])
def test_aiter_gets_what_it_reads(rocm, scheme, peer):
    work = Workload(Weight(scheme, 256, 384, torch.device("cpu"), 1), 5)
    contender = contenders.peers(scheme, torch.device("cuda"))[peer](work)
    assert work.share_of_bound(contender.call(0)) <= 1


def test_block_scale_blas_is_left_out_with_the_reason(rocm, capsys):
    assert contenders.BLAS not in contenders.peers("fp8-block", torch.device("cuda"))
    assert "takes no 128 x 128 block scales" in capsys.readouterr().err
