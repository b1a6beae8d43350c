"""Triton's tutorial matmul, autotuned, with the scales of INT8 rows or of FP8 blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CONFIGS = [
    triton.Config({"tile_m": m, "tile_n": n}, num_warps=warps, num_stages=stages)
    for m, n, warps, stages in [
        (128, 256, 8, 3),
        (256, 128, 8, 3),
        (128, 128, 8, 4),
        (128, 128, 4, 3),
        (128, 64, 4, 4),
        (64, 256, 8, 4),
        (64, 128, 4, 4),
        (64, 64, 4, 4),
    ]
]


@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    blocks: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(m, tile_m), tl.cdiv(n, tile_n)
    tile = tl.program_id(0)
    index_m, index_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, 8)
    tokens = index_m * tile_m + tl.arange(0, tile_m)
    columns = index_n * tile_n + tl.arange(0, tile_n)
    a += (tokens % m)[:, None] * k + tl.arange(0, 128)[None, :]
    b += (columns % n)[None, :] * k + tl.arange(0, 128)[:, None]

    groups = k // 128
    sums = tl.zeros((tile_m, tile_n), tl.float32 if blocks else tl.int32)
    for group in range(groups):
        if blocks:
            token_scales = tl.load(a_scale + tokens % m * groups + group)
            column_scales = tl.load(b_scale + columns % n // 128 * groups + group)
            sums += tl.dot(tl.load(a), tl.load(b)) * token_scales[:, None] * column_scales[None, :]
        else:
            sums = tl.dot(tl.load(a), tl.load(b), sums, out_dtype=tl.int32)
        a += 128
        b += 128

    result = sums.to(tl.float32)
    if not blocks:
        result *= tl.load(a_scale + tokens % m)[:, None] * tl.load(b_scale + columns % n)[None, :]
    inside = (tokens < m)[:, None] & (columns < n)[None, :]
    tl.store(out + tokens[:, None] * n + columns[None, :], result.to(tl.bfloat16), inside)


def gemm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """All tensors are contiguous, and K is a multiple of 128."""
    (m, k), n = a.shape, len(b)
    out = a.new_empty(m, n, dtype=torch.bfloat16)
    launch = kernel[lambda tile: (triton.cdiv(m, tile["tile_m"]) * triton.cdiv(n, tile["tile_n"]),)]
    launch(a, b, a_scale, b_scale, out, m, n, k, blocks=a.is_floating_point())
    return out
