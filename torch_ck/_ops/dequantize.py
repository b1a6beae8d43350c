"""The inverse of `quantize`, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ck._ops import formats
from torch_ck._ops.formats import PackedFormat, block_count, ceil_div
from torch_ck._ops.outer_scale import along_rows


def inferred_block_size(rows: int, k: int, grid: Sequence[int]) -> tuple[int, int]:
    """Reads the blocks from a `[row blocks, K groups]` grid, where `quant_gemm` would."""
    grid_rows, groups = grid
    if grid_rows == groups == 1:
        return -1, -1
    if grid_rows == rows:
        if groups == 1:
            return 1, -1
        if groups == ceil_div(k, 128):
            return 1, 128
        group = k // groups if groups and k % groups == 0 else 0
        if group >= 16 and group.bit_count() == 1:
            return 1, group
    if (grid_rows, groups) == (ceil_div(rows, 128), ceil_div(k, 128)):
        return 128, 128
    raise ValueError(
        f"the scale has shape {list(grid)}; for {rows} rows of {k} elements expected one element, "
        f"[{rows}, 1], [{rows}, {ceil_div(k, 128)}] or [{ceil_div(rows, 128)}, {ceil_div(k, 128)}]."
        " Name any other blocking with block_size"
    )


def _spread(grid: Tensor, shape: torch.Size, block_size: Sequence[int] | None) -> Tensor:
    """Repeats each block's value, so that the result broadcasts to `shape`."""
    if grid.numel() == 1:
        return grid.reshape(())
    rows, k = (1, *shape)[-2:]
    given = list(grid.shape)
    if grid.ndim in (1, 2) and grid.ndim != len(shape) and len(grid) == shape[:-1].numel():
        grid = grid.reshape(*shape[:-1], grid.shape[1:].numel())
    gn, gk = block_size or inferred_block_size(rows, k, (1, *grid.shape)[-2:])
    if not block_size:
        # A single row of scales spans a stack, unless each of its matrices has one.
        gn = -1 if grid.shape[:-1].numel() == 1 else max(rows, 1) if gn == -1 else gn
    stack = [1 if gn == -1 else size for size in shape[:-2]]
    expected = [*stack, block_count(rows, gn), block_count(k, gk)][-len(shape) :]
    if list(grid.shape) != expected:
        raise ValueError(
            f"the scale has shape {given}; for {list(shape)} elements and block_size "
            f"{(gn, gk)} expected {expected}"
        )
    if gn > 1 and len(shape) > 1:
        grid = grid.index_select(-2, torch.arange(rows, device=grid.device) // gn)
    if gk != -1:
        grid = grid.index_select(-1, torch.arange(k, device=grid.device) // gk)
    return grid


def dequantize(
    q: Tensor,
    scale: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    *,
    zero: Tensor | None = None,
    format: PackedFormat | None = None,
    out_dtype: torch.dtype = torch.float32,
    outer_scale: Tensor | None = None,
) -> Tensor:
    """Multiplies quantized elements by their scales: the inverse of `quantize`.

    Args:
        q: `[..., K]`, or `[..., K/2]` packed 4-bit, in the plain layout.
        scale: The scales as `quantize` returns them, or with the leading axes flattened.
        block_size: The rows and columns that share a scale. Needed only where `quant_gemm`
            needs it.
        zero: uint8 zero points of INT4 elements, shaped like `scale`. The default is 8.
        format: How to read a uint8 `q`. The default is FP4 under an E8M0 scale, else INT4.
        out_dtype: The result's dtype. In float64 the result is exact.
        outer_scale: A second level of scales, as `quantize` takes it.
    """
    if getattr(q, "is_shuffled", False):
        raise ValueError(formats.AITER_MARK_ERROR)
    if block_size is not None and [size == -1 or size > 0 for size in block_size] != [True, True]:
        raise ValueError(f"block_size is {tuple(block_size)}; expected two sizes from 1 up, or -1")
    if scale is not None:
        formats.require_dtype("scale", scale.dtype, formats.SCALE_DTYPES)
    packed = formats.packed_format(q, scale, format)
    if zero is not None and packed != "int4":
        raise ValueError("zero was given, but q is not INT4; expected None")
    values = q.detach() if packed is None else formats.unpack_nibbles(q)
    if packed == "fp4":
        values = formats.decode_fp4(values)
    values = values.to(torch.promote_types(out_dtype, torch.float32), copy=True)
    if zero is not None:
        values -= _spread(zero, values.shape, block_size)
    elif packed == "int4":
        values -= formats.INT4_DEFAULT_ZERO
    if scale is not None:
        values *= _spread(formats.decode_scale(scale.detach()), values.shape, block_size)
    if outer_scale is not None:
        values *= along_rows(outer_scale, values)
    return values.to(out_dtype)
