"""What `QuantLinear` refuses, so that a layer which builds also runs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_ck._ops.dequantize import inferred_block_size
from torch_ck._ops.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    SMALLEST_GROUP,
    block_count,
    require_dtype,
)

_WEIGHT_DTYPES = (*FP8_DTYPES, torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def has_hook_made_tensors(linear: nn.Module) -> bool:
    """`weight_norm`, `spectral_norm` and pruning leave a tensor that is stale between calls."""
    return any(isinstance(vars(linear).get(name), Tensor) for name in ("weight", "bias"))


def check_weight(weight: Tensor) -> None:
    if weight.ndim != 2 or weight.dtype not in _WEIGHT_DTYPES:
        raise ValueError(
            f"weight is {weight.dtype} of shape {list(weight.shape)}; expected a plain [N, K] "
            "in an 8-bit or packed 4-bit format. from_linear quantizes a layer"
        )


def _canonical_block(size: int, axis: int, smallest: int) -> int | None:
    """A power of two, -1 for any other name of the whole axis, or None for an illegal size."""
    if size >= smallest and size.bit_count() == 1:
        return size
    return -1 if size == -1 or size == axis > 0 else None


def checked_blocks(n: int, k: int, scale: Tensor, named: Sequence[int] | None) -> tuple[int, int]:
    rows, columns = named or inferred_block_size(n, k, scale.shape)
    gn, gk = _canonical_block(rows, n, 1), _canonical_block(columns, k, SMALLEST_GROUP)
    if gn is None or gk is None:
        raise ValueError(
            f"block_size is {(rows, columns)}; expected powers of two, the second from 16 up, or -1"
        )
    expected = [block_count(n, gn), block_count(k, gk)]
    if list(scale.shape) != expected:
        raise ValueError(
            f"weight_scale has shape {list(scale.shape)}; for a weight of {n} x {k} in blocks of "
            f"{(rows, columns)} expected {expected}"
        )
    return gn, gk


def checked_input_blocks(
    k: int, weight_blocks: tuple[int, int], named: Sequence[int] | None, is_static: bool
) -> tuple[int, int]:
    if named is None:
        return (-1, -1) if is_static or weight_blocks == (-1, -1) else (1, weight_blocks[1])
    if tuple(named) == (-1, -1):
        return -1, -1
    if is_static:
        raise ValueError(f"input_block_size is {tuple(named)}; with input_scale expected (-1, -1)")
    is_per_row = len(named) == 2 and named[0] == 1
    gk = _canonical_block(named[1], k, SMALLEST_GROUP) if is_per_row else None
    if gk is None:
        raise ValueError(
            f"input_block_size is {tuple(named)}; expected (1, gk) with gk a power of two from 16 "
            "up, (1, -1) or (-1, -1)"
        )
    return 1, gk


def check_bias(bias: Tensor, n: int) -> None:
    require_dtype("bias", bias.dtype, FLOAT_DTYPES)
    if bias.shape != (n,):
        raise ValueError(f"bias has shape {list(bias.shape)}; expected [{n}]")


def check_zero_points(zero: Tensor, scale: Tensor, weight_format: str) -> None:
    if weight_format != "int4":
        raise ValueError("weight_zero was given, but the weight is not INT4; expected None")
    require_dtype("weight_zero", zero.dtype, [torch.uint8])
    if zero.squeeze().shape != scale.squeeze().shape:
        raise ValueError(
            f"weight_zero has shape {list(zero.shape)}; expected {list(scale.shape)}, like "
            "weight_scale"
        )


def check_input_order(order: Tensor, k: int) -> None:
    require_dtype("input_order", order.dtype, [torch.int32, torch.int64])
    if order.shape != (k,):
        raise ValueError(f"input_order has shape {list(order.shape)}; expected [{k}]")
    if not order.is_meta and ((order < 0) | (order >= k)).any():
        raise ValueError(f"input_order is out of range; expected indices from 0 to {k - 1}")
