"""A linear layer on a quantized, preshuffled weight."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_ck._compat.pytorch import export_garbles_dtypes
from torch_ck._nn import checks
from torch_ck._nn.layer import (
    QuantLayer,
    require_width,
    warn_of_missing_gradient,
)
from torch_ck._nn.schemes import Activations, check_activations, scheme_named
from torch_ck._ops import formats
from torch_ck._ops.formats import E8M0_DTYPES, SCALE_DTYPES, name_of
from torch_ck._ops.functions import quantize
from torch_ck._ops.preshuffle import preshuffle
from torch_ck._ops.registration import QUANT_GEMM, QUANT_GEMM_OUT


class QuantLinear(QuantLayer):
    """`nn.Linear` for inference, on a quantized weight.

    `from_linear` quantizes a layer. The constructor takes a weight that is already quantized, and
    never requantizes it. The layer holds one preshuffled copy, and its `state_dict` the plain one.

    Args:
        weight: `[N, K]` in an 8-bit format or `[N, K/2]` packed 4-bit, as `quant_gemm` reads it.
        weight_scale: One element, `[N]`, or `[ceil(N/gn), ceil(K/gk)]`.
        bias: `[N]`.
        block_size: The weight's `(gn, gk)`. Needed only where `quant_gemm` needs it.
        weight_zero: uint8 zero points of an INT4 weight, shaped like `weight_scale`.
        activations: The format that inputs are quantized to, or `"none"` to keep them 16-bit.
        input_block_size: `(1, gk)` for groups or rows of the input, `(-1, -1)` for all of it. The
            default follows the weight: its groups along K, else rows, else the whole tensor.
        input_scale_dtype: The dtype of the scales computed for the input. E8M0 gives powers of two.
        input_scale: One static scale for the input, in place of computed ones.
        input_order: For each of the weight's columns, the index of its input feature.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        block_size: Sequence[int] | None = None,
        weight_zero: Tensor | None = None,
        activations: Activations = "none",
        input_block_size: Sequence[int] | None = None,
        input_scale_dtype: torch.dtype = torch.float32,
        input_scale: Tensor | None = None,
        input_order: Tensor | None = None,
    ) -> None:
        check_activations(activations, optional=False)
        checks.check_weight(weight)
        formats.require_dtype("weight_scale", weight_scale.dtype, SCALE_DTYPES)
        formats.require_dtype("the input's scale", input_scale_dtype, SCALE_DTYPES)
        if activations == "none" and input_block_size is not None:
            raise ValueError("input_block_size needs quantized activations")
        if input_scale is not None:
            if activations == "none" or input_scale.numel() != 1:
                raise ValueError(
                    "input_scale needs quantized activations and must have one element"
                )
            formats.require_dtype("input_scale", input_scale.dtype, SCALE_DTYPES)
            input_scale = formats.decode_scale(input_scale).reshape(1)
        packed = formats.packed_format(weight, weight_scale)
        n, k = weight.shape[0], weight.shape[1] * (2 if packed else 1)
        weight_format = packed or name_of(weight.dtype)
        if weight_scale.ndim != 2:
            weight_scale = weight_scale.reshape(-1, 1)
        blocks = checks.checked_blocks(n, k, weight_scale, block_size)
        input_blocks = checks.checked_input_blocks(
            k, blocks, input_block_size, input_scale is not None
        )
        if activations == "fp4" and k % 2:
            raise ValueError(f"the layer has {k} inputs; expected an even number for 4 bits")
        if bias is not None:
            checks.check_bias(bias, n)
        if weight_zero is not None:
            checks.check_zero_points(weight_zero, weight_scale, weight_format)
        if input_order is not None:
            checks.check_input_order(input_order, k)
        # torch.export cannot save the E8M0 and FP4 dtypes, so such data is held as bytes.
        if weight_scale.dtype in E8M0_DTYPES:
            weight_scale = weight_scale.view(torch.uint8)
        weight = preshuffle(weight, pad=True)
        tensors = {
            "weight": weight.view(torch.uint8) if packed else weight,
            "weight_scale": weight_scale,
            "weight_zero": None if weight_zero is None else weight_zero.reshape_as(weight_scale),
            "input_scale": input_scale,
            "input_order": None if input_order is None else input_order.long(),
            "bias": bias,
        }
        for name, tensor in tensors.items():
            if tensor is not None and name != "weight":
                tensors[name] = tensor.detach().to(weight.device, copy=True).contiguous()
        super().__init__(
            tensors,
            (n, k),
            weight_format=weight_format,
            block_size=blocks,
            activations=activations,
            input_block_size=input_blocks,
            input_scale_dtype=torch.uint8
            if input_scale_dtype in E8M0_DTYPES
            else input_scale_dtype,
        )

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, scheme: str = "fp8-block", *, activations: Activations | None = None
    ) -> "QuantLinear":
        """Quantizes a layer on its own device, and leaves it unchanged.

        Args:
            linear: A layer in float32, bfloat16 or float16.
            scheme: `fp8-block`, `fp8-row`, `fp8-tensor`, `int8-row`, `int4-group` or `mxfp4`.
            activations: Overrides the scheme's format for inputs.
        """
        if checks.has_hook_made_tensors(linear):
            raise ValueError(
                "a hook computes the layer's weight or bias; expected parameters. Make them "
                "permanent first, as torch.nn.utils.remove_weight_norm does"
            )
        layer = quantize_layer(linear.weight, linear.bias, scheme, activations, cls)
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., K]` in float32, bfloat16 or float16 to `[..., N]` in the same dtype."""
        if x.requires_grad and self.training:
            warn_of_missing_gradient(self)
        tensors = self._buffers  # far quicker than nn.Module's attribute look-up
        if tensors["input_order"] is not None:
            require_width(x.shape[-1], self.in_features)
            x = x.index_select(-1, tensors["input_order"])
        a, a_scale = self._quantize_input(x, self.input_block_size, tensors["input_scale"])
        return self._multiply(a, a_scale, x.dtype)

    def _multiply(self, a: Tensor, a_scale: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        a_scale, b_scale, options = self._scales_and_options(a, a_scale)
        operands = a, self._buffers["weight"], a_scale, b_scale
        if out_dtype == torch.bfloat16:
            return QUANT_GEMM(*operands, **options)
        if export_garbles_dtypes():
            out = a.new_empty((*a.shape[:-1], self.out_features), dtype=out_dtype)
            QUANT_GEMM_OUT(out, *operands, **options)
            return out
        return QUANT_GEMM(*operands, out_dtype=out_dtype, **options)


def quantize_layer(
    weight: Tensor,
    bias: Tensor | None,
    scheme: str,
    activations: Activations | None,
    layer_type: type[QuantLinear] = QuantLinear,
) -> QuantLinear:
    recipe = scheme_named(scheme)
    scale_dtype = recipe.scale_dtype or weight.dtype
    q, scale = quantize(weight, recipe.weight_dtype, recipe.block_size, scale_dtype=scale_dtype)
    activations = activations or recipe.activations
    is_microscaled = activations == "fp4" or scale_dtype in E8M0_DTYPES
    return layer_type(
        q,
        scale,
        bias,
        block_size=recipe.block_size,
        activations=activations,
        input_block_size=(1, 32) if is_microscaled and activations != "none" else None,
        input_scale_dtype=torch.uint8 if is_microscaled else torch.float32,
    )
