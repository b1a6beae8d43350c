"""A whole mixture-of-experts layer as one op."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_ck._ops.formats import AITER_MARK_ERROR, PackedFormat, name_of
from torch_ck._ops.registration import _require_device_of, register_for_inference

QUANT_MOE = torch.ops.ck.quant_moe.default
QUANT_MOE_OUT = torch.ops.ck.quant_moe_out.default

# The op's limits.
MOST_EXPERTS = 4096
MOST_CHOICES = 1024
LARGEST_INPUT_GROUP = 512


def quant_moe(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    w_in_scale: Tensor | None = None,
    w_out_scale: Tensor | None = None,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu2"] = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    w_in_zero: Tensor | None = None,
    w_out_zero: Tensor | None = None,
    w_in_outer_scale: Tensor | None = None,
    w_out_outer_scale: Tensor | None = None,
    w_in_block_size: Sequence[int] | None = None,
    w_out_block_size: Sequence[int] | None = None,
    w_format: PackedFormat | None = None,
    intermediate_size: int | None = None,
    input_dtype: torch.dtype | Literal["fp4"] | None = None,
    input_group: int = 128,
    input_scale_dtype: torch.dtype = torch.float32,
    w_in_input_scale: Tensor | None = None,
    w_out_input_scale: Tensor | None = None,
    expert_map: Tensor | None = None,
    weights_on_input: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token through its experts, and adds up their weighted outputs in fp32.

    Args:
        x: `[T, H]` in bfloat16 or float16.
        w_in: `[E, 2I, H]` with the gate's rows first, or `[E, I, H]` without a gate. It may be
            preshuffled, as may `w_out`.
        w_out: `[E, H, I]`.
        expert_ids: `[T, k]` in int32 or int64. An id that names no expert adds nothing.
        expert_weights: `[T, k]`.
        w_in_scale: Like `grouped_quant_gemm`'s `b_scale`. The keywords for biases, zero points,
            outer scales, block sizes and `w_format` are likewise that op's.
        activation: The `f` of `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.
        interleaved: Whether gate and up rows alternate.
        alpha: Makes SiLU `x * sigmoid(alpha * x)`.
        intermediate_size: I. Needed if `preshuffle` padded the rows of `w_in`.
        input_dtype: Quantizes both products' inputs, to an FP8 type, `torch.int8` or `"fp4"`.
        input_group: The elements that share an input's scale, or -1 for a row.
        w_in_input_scale: Static scales for the first product's input: float32, one or `[E]`.
        expert_map: The expert of each id, or -1.
        weights_on_input: Applies `expert_weights` to `x`, not to the experts' outputs.
        batch_invariant: Makes a token's bits independent of the other tokens.
        out: Where to write the result, in bfloat16, float16 or float32.

    Returns:
        `[T, H]` in `x`'s dtype, with no autograd graph.

    Raises:
        RuntimeError: If an argument is invalid.
    """
    if any(getattr(w, "is_shuffled", False) and w.ndim == 3 for w in (w_in, w_out)):
        raise RuntimeError(AITER_MARK_ERROR)
    tensors = x, w_in, w_out, expert_ids, expert_weights, w_in_scale, w_out_scale
    keywords: dict[str, Any] = {
        "activation": activation,
        "interleaved": interleaved,
        "limit": limit,
        "alpha": alpha,
        "up_offset": up_offset,
        "bias_in": bias_in,
        "bias_out": bias_out,
        "w_in_zero": w_in_zero,
        "w_out_zero": w_out_zero,
        "w_in_outer_scale": w_in_outer_scale,
        "w_out_outer_scale": w_out_outer_scale,
        "w_in_block_size": w_in_block_size,
        "w_out_block_size": w_out_block_size,
        "w_format": w_format,
        "intermediate_size": intermediate_size,
        "input_dtype": None if input_dtype is None else name_of(input_dtype),
        "input_group": input_group,
        "input_scale_dtype": name_of(input_scale_dtype),
        "w_in_input_scale": w_in_input_scale,
        "w_out_input_scale": w_out_input_scale,
        "expert_map": expert_map,
        "weights_on_input": weights_on_input,
        "batch_invariant": batch_invariant,
    }
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if out is None:
        return QUANT_MOE(*tensors, **keywords)
    QUANT_MOE_OUT(out, *tensors, **keywords)
    return out


@torch.library.register_fake("ck::quant_moe")
def _fake_quant_moe(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    names = "w_in", "w_out", "expert_ids", "expert_weights", "w_in_scale", "w_out_scale"
    given = dict(zip(names, arguments, strict=False)) | keywords
    _require_device_of("x", x, **{name: t for name, t in given.items() if isinstance(t, Tensor)})
    return x.new_empty(x.shape)


@torch.library.register_fake("ck::quant_moe_out")
def _fake_quant_moe_out(out: Tensor, x: Tensor, *arguments: Any, **keywords: Any) -> None:
    _fake_quant_moe(x, *arguments, out=out, **keywords)


register_for_inference("quant_moe", "quant_moe_out")
