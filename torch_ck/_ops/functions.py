"""The typed faces of the ops. Validation is in C++, so that C++ callers get it too."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torch_ck._ops.formats import AITER_MARK_ERROR, PackedFormat, name_of
from torch_ck._ops.outer_scale import along_rows, outer_scale_for
from torch_ck._ops.registration import (
    GROUPED_QUANT_GEMM,
    QUANT_GEMM,
    QUANT_GEMM_LIST,
    QUANT_GEMM_OUT,
    QUANTIZE,
)


def quant_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    b_zero: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    n: int | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    batch_invariant: bool = False,
    a_format: PackedFormat | None = None,
    b_format: PackedFormat | None = None,
    outer_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `(a * a_scale) @ (b * b_scale).T + bias` in fp32, without dequantized copies.

    Args:
        a: `[..., K]` in an FP8 type, int8, bfloat16 or float16, or `[..., K/2]` packed 4-bit.
        b: `[N, K]` in any of those formats, or the result of `preshuffle`.
        a_scale: One element, one for each row, or `[..., ceil(K/gk)]` for groups along K.
        b_scale: One element, one for each row, or `[ceil(N/gn), ceil(K/gk)]` for blocks.
        bias: `[N]`, in bfloat16, float16 or float32.
        b_zero: uint8 zero points of an INT4 `b`, shaped like `b_scale`. The default is 8.
        block_size: `b`'s `(gn, gk)`, where -1 is the whole axis. Needed only where the scale's
            shape leaves doubt.
        n: The true N of a weight that `preshuffle` padded.
        out_dtype: bfloat16, float16 or float32. The default is float16 for a float16 `a`, and
            bfloat16 otherwise.
        split_k: The number of slices of K, from 1 to `ceil(K/128)`. The default is planned.
        batch_invariant: Makes a row's bits independent of M and of the row's position.
        a_format: How to read a uint8 `a`. The default is FP4 under an E8M0 scale, else INT4.
        b_format: The same for `b`.
        outer_scale: float32, one element or `[N]`. It multiplies the sum, before the bias.
        out: Where to write the result. It must not overlap an input, or require grad while grad
            mode is on.

    Returns:
        `[..., N]`, with no autograd graph.

    Raises:
        RuntimeError: If an argument is invalid. Nothing has been launched or written then.
    """
    if getattr(b, "is_shuffled", False) and b.ndim == 2:
        raise RuntimeError(AITER_MARK_ERROR)
    if out is None:
        is_plain = bias is None and b_zero is None and block_size is None and n is None
        is_plain = is_plain and out_dtype is None and split_k is None and not batch_invariant
        if is_plain and a_format is None and b_format is None and outer_scale is None:
            return QUANT_GEMM(a, b, a_scale, b_scale)  # keywords nearly double the host time
        return QUANT_GEMM(
            a,
            b,
            a_scale,
            b_scale,
            bias=bias,
            b_zero=b_zero,
            block_size=block_size,
            n=n,
            out_dtype=out_dtype,
            split_k=split_k,
            batch_invariant=batch_invariant,
            a_format=a_format,
            b_format=b_format,
            outer_scale=outer_scale,
        )
    if out_dtype is not None and out_dtype != out.dtype:
        raise RuntimeError(f"out_dtype is {out_dtype}; expected None or out's dtype, {out.dtype}")
    QUANT_GEMM_OUT(
        out,
        a,
        b,
        a_scale,
        b_scale,
        bias=bias,
        b_zero=b_zero,
        block_size=block_size,
        n=n,
        split_k=split_k,
        batch_invariant=batch_invariant,
        a_format=a_format,
        b_format=b_format,
        outer_scale=outer_scale,
    )
    return out


def grouped_quant_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    b_zero: Tensor | None = None,
    block_size: Sequence[int] | None = None,
    n: int | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: int | None = None,
    batch_invariant: bool = False,
    a_format: PackedFormat | None = None,
    b_format: PackedFormat | None = None,
    outer_scale: Tensor | None = None,
) -> Tensor:
    """`quant_gemm` for a mixture of experts: each run of rows meets its own expert's weight.

    Args:
        a: `[T, K]`, sorted by expert.
        b: `[E, N, K]`, or what `preshuffle` makes of that.
        offsets: int32 `[E]`, the end row of each expert, on `a`'s device. Experts may be empty.
            Offsets that decrease or pass T are an error on the CPU, and are clamped on a GPU.
        a_scale: One element, or `[T, ceil(K/gk)]`.
        b_scale: `[E]`, or `[E, ceil(N/gn), ceil(K/gk)]`.
        bias: `[E, N]`.
        outer_scale: float32, `[E]` or `[E, N]`.
        b_zero: uint8 zero points of an INT4 `b`, shaped like `b_scale`.

    The other arguments are those of `quant_gemm`, and hold for every expert.

    Returns:
        `[T, N]`, with no autograd graph. Rows past the last offset are zeros.

    Raises:
        RuntimeError: If an argument is invalid.
    """
    if getattr(b, "is_shuffled", False) and b.ndim == 3:
        raise RuntimeError(AITER_MARK_ERROR)
    is_plain = bias is None and b_zero is None and block_size is None and n is None
    is_plain = is_plain and out_dtype is None and split_k is None and not batch_invariant
    if is_plain and a_format is None and b_format is None and outer_scale is None:
        return GROUPED_QUANT_GEMM(a, b, offsets, a_scale, b_scale)
    return GROUPED_QUANT_GEMM(
        a,
        b,
        offsets,
        a_scale,
        b_scale,
        bias=bias,
        b_zero=b_zero,
        block_size=block_size,
        n=n,
        out_dtype=out_dtype,
        split_k=split_k,
        batch_invariant=batch_invariant,
        a_format=a_format,
        b_format=b_format,
        outer_scale=outer_scale,
    )


def quant_gemm_list(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    a_scale: Sequence[Tensor] | None = None,
    b_scale: Sequence[Tensor] | None = None,
    *,
    bias: Sequence[Tensor] | None = None,
    b_zero: Sequence[Tensor] | None = None,
    block_size: Sequence[int] | None = None,
    n: Sequence[int] | None = None,
    out_dtype: torch.dtype | None = None,
    split_k: Sequence[int] | None = None,
    batch_invariant: bool = False,
    a_format: PackedFormat | None = None,
    b_format: PackedFormat | None = None,
    outer_scale: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Several `quant_gemm` problems at once, each with its own M, N, K and `split_k`.

    The tensors, `n` and `split_k` are lists with an entry for each problem. The other arguments
    hold for all. The problems share a device, a format of `a` and a format of `b`.

    Returns:
        Each problem's result, with no autograd graph.

    Raises:
        RuntimeError: If an argument is invalid. The message names the problem.
    """
    if any(getattr(weight, "is_shuffled", False) and weight.ndim == 2 for weight in b):
        raise RuntimeError(AITER_MARK_ERROR)
    return QUANT_GEMM_LIST(
        a,
        b,
        _resolved(a_scale),
        _resolved(b_scale),
        bias=_resolved(bias),
        b_zero=b_zero,
        block_size=block_size,
        n=n,
        out_dtype=out_dtype,
        split_k=split_k,
        batch_invariant=batch_invariant,
        a_format=a_format,
        b_format=b_format,
        outer_scale=_resolved(outer_scale),
    )


class KernelChoice(NamedTuple):
    """What would run a call. Kernels' names may change from one release to the next."""

    engine: str  # "cpu", "tile" or "wgmma"; "none" for an empty result
    kernel: str
    split_k: int


def explain(*arguments: Any, target: str | None = None, **keywords: Any) -> KernelChoice:
    """Says which kernel `quant_gemm` would run for these arguments, and runs nothing.

    Args:
        arguments: Those of `quant_gemm`, less `out`. With the keyword `offsets`, the call is
            `grouped_quant_gemm`'s.
        target: Plans for a common card of a target such as "gfx942" or "sm_90", which need not be
            present. The default is the tensors' device.
    """
    return KernelChoice(*torch.ops.ck.explain(*arguments, target=target, **keywords))


def _resolved(tensors: Sequence[Tensor] | None) -> Sequence[Tensor] | None:
    """The dispatcher applies a view's pending negation everywhere but in an optional list."""
    if not isinstance(tensors, list | tuple):
        return tensors
    return [x.resolve_neg() if isinstance(x, Tensor) else x for x in tensors]


def quantize(
    x: Tensor,
    dtype: torch.dtype | Literal["int4", "fp4"] = torch.float8_e4m3fn,
    block_size: Sequence[int] = (1, 128),
    *,
    scale_dtype: torch.dtype = torch.float32,
    scale: Tensor | None = None,
    outer_scale: Tensor | bool | None = None,
) -> tuple[Tensor, ...]:
    """Quantizes `x` block by block, rounding to nearest even and saturating.

    Args:
        x: `[..., K]` in float32, bfloat16 or float16.
        dtype: An FP8 type, `torch.int8`, `"int4"` or `"fp4"`.
        block_size: The rows and columns that share a scale, where -1 is the whole axis.
        scale_dtype: float32, bfloat16, float16, an FP8 type, or E8M0 as `float8_e8m0fnu` or uint8.
        scale: Scales to use as they are. By default a block's largest magnitude maps onto the
            format's largest value.
        outer_scale: A second level of scales, which `x` is divided by first: float32, with one
            element or one for each index of `x`'s first axes. True computes one, for FP8 scales.

    Returns:
        The elements and their scales, as `quant_gemm` and `dequantize` take them. With
        `outer_scale=True`, that comes third.
    """
    if outer_scale is True:
        outer = outer_scale_for(x, dtype, scale_dtype)
        pair = quantize(
            x, dtype, block_size, scale_dtype=scale_dtype, scale=scale, outer_scale=outer
        )
        return *pair, outer
    if isinstance(outer_scale, Tensor):
        x = x.detach() / along_rows(outer_scale, x)
    elif outer_scale is not None and outer_scale is not False:
        raise RuntimeError(f"outer_scale is {outer_scale!r}; expected a tensor, True or None")
    if scale is None and scale_dtype == torch.float32:
        return QUANTIZE(x, name_of(dtype), block_size)
    return QUANTIZE(x, name_of(dtype), block_size, scale_dtype=name_of(scale_dtype), scale=scale)
