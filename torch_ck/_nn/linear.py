"""A linear layer on a quantized, preshuffled weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._compat.pytorch import export_garbles_dtypes
from torch_ck._nn.layer import QuantLayer, require_width, warn_of_missing_gradient
from torch_ck._nn.schemes import Activations, check_activations, quantized, scheme_named
from torch_ck._nn.weight import QuantWeight, checked_weight, dequantized, plain, preshuffled
from torch_ck._ops import formats
from torch_ck._ops.formats import E8M0_DTYPES, FLOAT_DTYPES, SCALE_DTYPES
from torch_ck._ops.registration import QUANT_GEMM, QUANT_GEMM_OUT, QUANT_LINEAR


def has_hook_made_tensors(linear: nn.Module) -> bool:
    """`weight_norm`, `spectral_norm` and pruning leave a tensor that is stale between calls."""
    return any(isinstance(vars(linear).get(name), Tensor) for name in ("weight", "bias"))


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
        outer_scale: A second level of the weight's scales: one element, or `[N]`.
        batch_invariant: Makes a row's bits independent of the other rows. It is an attribute too.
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
        outer_scale: Tensor | None = None,
        batch_invariant: bool = False,
    ) -> None:
        check_activations(activations, optional=False)
        value = checked_weight(
            weight,
            weight_scale,
            block_size,
            zero=weight_zero,
            outer_scale=outer_scale,
            input_order=input_order,
        )
        n, k = value.shape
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
        is_by_row = input_scale is not None or tuple(input_block_size or ())[1:] == (-1,)
        if block_size is None and is_by_row and n > 1 and weight_scale.shape == (1, n):
            raise ValueError(
                f"weight_scale has shape [1, {n}], which could be a scale for each output or one "
                f"block of 128 rows; expected [{n}, 1], or block_size=(128, 128)"
            )
        if activations == "fp4" and k % 2:
            raise ValueError(f"the layer has {k} inputs; expected an even number for 4 bits")
        if bias is not None:
            formats.require_dtype("bias", bias.dtype, FLOAT_DTYPES)
            if bias.shape != (n,):
                raise ValueError(f"bias has shape {list(bias.shape)}; expected [{n}]")
        super().__init__(
            preshuffled(value),
            bias,
            activations=activations,
            input_block_size=input_block_size,
            input_scale_dtype=input_scale_dtype,
            input_scale=input_scale,
            batch_invariant=batch_invariant,
        )

    @classmethod
    def from_weight(
        cls, weight: QuantWeight, bias: Tensor | None, **settings: Any
    ) -> "QuantLinear":
        """`settings` are the constructor's keywords that do not describe the weight."""
        elements = plain(weight).elements if weight.elements.ndim > 2 else weight.elements
        optional = {"weight_zero": weight.zero, "outer_scale": weight.outer_scale}
        optional["input_order"] = weight.input_order
        settings |= {name: tensor for name, tensor in optional.items() if tensor is not None}
        if weight.format == "fp4":
            elements = elements.view(torch.float4_e2m1fn_x2)
        return cls(elements, weight.scale, bias, block_size=weight.block_size, **settings)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        scheme: str = "fp8-block",
        *,
        activations: Activations | None = None,
        batch_invariant: bool = False,
    ) -> "QuantLinear":
        """Quantizes a layer on its own device, and leaves it unchanged.

        Args:
            linear: A layer in float32, bfloat16 or float16.
            scheme: `fp8-block`, `fp8-row`, `fp8-tensor`, `mxfp8`, `int8-row`, `int4-group`,
                `int4-32-zeros`, `mxfp4` or `nvfp4`.
            activations: Overrides the scheme's format for inputs.
            batch_invariant: Makes a row's bits independent of the other rows.
        """
        if has_hook_made_tensors(linear):
            raise ValueError(
                "a hook computes the layer's weight or bias; expected parameters. Make them "
                "permanent first, as torch.nn.utils.remove_weight_norm does"
            )
        layer = quantize_layer(linear.weight, linear.bias, scheme, activations, cls)
        layer.batch_invariant = batch_invariant
        return layer.train(linear.training)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The `[N, K]` weight of the `nn.Linear` that this layer stands for. float64 is exact."""
        return dequantized(self.quantized_weight(), dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Maps `[..., K]` in float32, bfloat16 or float16 to `[..., N]` in the same dtype."""
        if x.requires_grad and self.training:
            warn_of_missing_gradient(self)
        tensors = self._buffers  # far quicker than nn.Module's attribute look-up
        if x.shape[-1] != self.in_features:
            require_width(x.shape[-1], self.in_features)
        if tensors["input_order"] is not None:
            x = x.index_select(-1, tensors["input_order"])
        needs_cast = x.dtype is torch.float32 and self.activations == "none"
        # A compiler gets the public ops, and can quantize once for layers that share an input.
        if needs_cast or self._common_group or torch.compiler.is_compiling():
            a, a_scale = self._quantize_input(x, self._input_blocks, tensors["input_scale"])
            return self._multiply(a, a_scale, x.dtype)
        return QUANT_LINEAR(
            x,
            tensors["weight"],
            tensors["weight_scale"],
            tensors["bias"],
            tensors["weight_zero"],
            tensors["outer_scale"],
            tensors["input_scale"],
            *self._linear_arguments,
        )

    def _plan_calls(self) -> None:
        super()._plan_calls()
        blocks = (*self.block_size, *self._input_blocks)
        # As csrc/ops/quant_linear.cpp unpacks them.
        settings = [255 if size == -1 else size.bit_length() - 1 for size in blocks]
        settings += [self.weight_format == "fp4", self.batch_invariant]
        self._linear_arguments = (
            self.out_features,
            int.from_bytes(settings, "little"),
            None if self.activations == "none" else self._input_format,
            None if self._input_scale_name == "float32" else self._input_scale_name,
        )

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
    activations = activations or recipe.activations
    is_microscaled = activations == "fp4" or recipe.scale_dtype in E8M0_DTYPES
    return layer_type.from_weight(
        quantized(weight, recipe),
        bias,
        activations=activations,
        input_block_size=(1, 32) if is_microscaled and activations != "none" else None,
        input_scale_dtype=torch.uint8 if is_microscaled else torch.float32,
    )


def linear_like(
    layer: QuantLayer, weight: QuantWeight, bias: Tensor | None, **changes: Any
) -> QuantLinear:
    """A layer on another weight that treats its input as `layer` does, but for `changes`."""
    return QuantLinear.from_weight(weight, bias, **layer._settings() | changes).train(
        layer.training
    )
