"""A quantized weight as a value. Layers, checkpoints and the vLLM plugin all hold this one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_ck._ops import formats
from torch_ck._ops.dequantize import dequantize, inferred_block_size
from torch_ck._ops.formats import E8M0_DTYPES, SMALLEST_GROUP, block_count, require_dtype
from torch_ck._ops.preshuffle import preshuffle, unshuffle

Block = tuple[int, int]

_ELEMENT_DTYPES = (*formats.FP8_DTYPES, torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


@dataclass(frozen=True, eq=False)
class QuantWeight:
    """Stands for `(elements - zero) * scale * outer_scale`. `checked_weight` makes one.

    In a stack every tensor has a leading axis of experts. FP4 and E8M0 are held as uint8, since
    torch.export cannot save their own dtypes.
    """

    elements: Tensor  # [N, K], or [N, K/2] for 4 bits, or that preshuffled
    scale: Tensor  # [ceil(N/gn), ceil(K/gk)]
    shape: tuple[int, int]  # (N, K)
    format: str  # "int4", "fp4" or the name of an 8-bit dtype
    block_size: Block  # (gn, gk), where -1 is the whole axis
    zero: Tensor | None = None  # uint8, shaped like scale
    outer_scale: Tensor | None = None  # float32, [1] or [N]
    input_order: Tensor | None = None  # int64 [K]: each column's input feature

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Of one matrix of plain elements."""
        return self.shape[0], self.shape[1] // (2 if self.format in ("int4", "fp4") else 1)


def checked_weight(
    elements: Tensor,
    scale: Tensor,
    block_size: Sequence[int] | None = None,
    *,
    zero: Tensor | None = None,
    outer_scale: Tensor | None = None,
    input_order: Tensor | None = None,
) -> QuantWeight:
    """Takes one plain matrix as `quant_gemm` reads it, and refuses what that could not run."""
    if elements.ndim != 2 or elements.dtype not in _ELEMENT_DTYPES:
        raise ValueError(
            f"weight is {elements.dtype} of shape {list(elements.shape)}; expected a plain [N, K] "
            "in an 8-bit or packed 4-bit format. from_linear quantizes a layer"
        )
    if getattr(elements, "is_shuffled", False):
        raise ValueError(formats.AITER_MARK_ERROR)
    require_dtype("weight_scale", scale.dtype, formats.SCALE_DTYPES)
    packed = formats.packed_format(elements, scale)
    n, k = elements.shape[0], elements.shape[1] * (2 if packed else 1)
    if scale.ndim != 2:
        scale = _as_list("weight_scale", scale)[:, None]
    return QuantWeight(
        elements.view(torch.uint8) if packed else elements,
        scale.view(torch.uint8) if scale.dtype in E8M0_DTYPES else scale,
        (n, k),
        packed or formats.name_of(elements.dtype),
        _checked_blocks(n, k, scale, block_size),
        None if zero is None else _checked_zero(zero, scale, packed),
        None if outer_scale is None else _checked_outer_scale(outer_scale, n),
        None if input_order is None else _checked_order(input_order, k),
    )


def _as_list(name: str, values: Tensor) -> Tensor:
    if values.squeeze().ndim > 1:
        raise ValueError(
            f"{name} has shape {list(values.shape)}; expected no more axes than the weight needs. "
            "Undo a shuffle with torch_ck.layouts"
        )
    return values.flatten()


def canonical_block(size: int, axis: int, smallest: int) -> int | None:
    """A power of two, -1 for any other name of the whole axis, or None for an illegal size."""
    if size >= smallest and size.bit_count() == 1:
        return size
    return -1 if size == -1 or size == axis > 0 else None


def _checked_blocks(n: int, k: int, scale: Tensor, named: Sequence[int] | None) -> Block:
    rows, columns = named or inferred_block_size(n, k, scale.shape)
    gn, gk = canonical_block(rows, n, 1), canonical_block(columns, k, SMALLEST_GROUP)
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


def _checked_zero(zero: Tensor, scale: Tensor, packed: str | None) -> Tensor:
    if packed != "int4":
        raise ValueError("weight_zero was given, but the weight is not INT4; expected None")
    require_dtype("weight_zero", zero.dtype, [torch.uint8])
    if zero.squeeze().shape != scale.squeeze().shape:
        raise ValueError(
            f"weight_zero has shape {list(zero.shape)}; expected {list(scale.shape)}, like "
            "weight_scale"
        )
    return zero.reshape_as(scale)


def _checked_outer_scale(scale: Tensor, n: int) -> Tensor:
    require_dtype("outer_scale", scale.dtype, formats.FLOAT_DTYPES)
    if scale.numel() not in (1, n):
        raise ValueError(f"outer_scale has shape {list(scale.shape)}; expected [1] or [{n}]")
    return _as_list("outer_scale", scale).float()


def _checked_order(order: Tensor, k: int) -> Tensor:
    require_dtype("input_order", order.dtype, [torch.int32, torch.int64])
    if order.shape != (k,):
        raise ValueError(f"input_order has shape {list(order.shape)}; expected [{k}]")
    if not order.is_meta and ((order < 0) | (order >= k)).any():
        raise ValueError(f"input_order is out of range; expected indices from 0 to {k - 1}")
    return order.long()


def preshuffled(weight: QuantWeight) -> QuantWeight:
    return replace(weight, elements=preshuffle(weight.elements, pad=True))


def plain(weight: QuantWeight) -> QuantWeight:
    return replace(weight, elements=unshuffle(weight.elements, *weight.stored_shape))


def gemm_keywords(weight: QuantWeight) -> dict[str, Any]:
    """What the GEMM ops cannot always read from the tensors."""
    keywords: dict[str, Any] = {"block_size": weight.block_size}
    if weight.shape[0] % 16:
        keywords["n"] = weight.shape[0]
    if weight.format == "fp4" and weight.scale.dtype != torch.uint8:
        keywords["b_format"] = "fp4"
    return keywords


def dequantized(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    """One matrix as `[N, K]`, with its columns in the order of the input."""
    elements = plain(weight).elements
    values = dequantize(
        elements.view(torch.float4_e2m1fn_x2) if weight.format == "fp4" else elements,
        weight.scale,
        weight.block_size,
        zero=weight.zero,
        outer_scale=weight.outer_scale,
        out_dtype=dtype,
    )
    if weight.input_order is None:
        return values
    return torch.zeros_like(values).index_add_(1, weight.input_order, values)
