"""What each of vLLM's quantization methods loads into a layer. Imports nothing from vLLM."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch_ck._nn.weight import Block


class Unsupported(ValueError):
    """Why a layer stays with vLLM's own kernels."""


@dataclass(frozen=True)
class Format:
    """The names are those of a layer's parameters. Experts put `w13_` or `w2_` before them."""

    label: str
    elements: str = "weight"
    scale: str = "weight_scale"
    # "rows" is [N, K] with the low nibble first. The others are transposed, scales included.
    packing: Literal["rows", "gptq", "awq"] = "rows"
    is_fp4: bool = False
    # None: one scale for each row or for each merged part, as the scale's shape says.
    block_size: Block | None = None
    zero: str | None = None  # packed along N
    outer_scale: str | None = None
    outer_divides: bool = False
    inputs: Literal["fp8", "int8", "none"] = "none"
    is_static: bool = False  # then `input_scale` holds the input's
    drops_input_format: bool = False  # the checkpoint's is FP4, and inputs stay 16-bit

    @property
    def input_group(self) -> int:
        return self.block_size[1] if self.block_size else -1


def _fp8(block: Any, is_static: bool, scale: str = "weight_scale") -> Format:
    block_size = (block[0], block[1]) if block else None
    return Format("FP8", scale=scale, block_size=block_size, inputs="fp8", is_static=is_static)


def _native_fp8(method: Any, block: Any) -> Format:
    is_static = method.quant_config.activation_scheme == "static"
    return _fp8(block, is_static, "weight_scale_inv" if block else "weight_scale")


def _int8(is_static: bool, is_symmetric: bool) -> Format:
    if not is_symmetric:
        raise Unsupported("its inputs have zero points")
    return Format("INT8", inputs="int8", is_static=is_static)


def _int4(bits: int, group: int, **names: Any) -> Format:
    if bits != 4:
        raise Unsupported(f"its weights are packed in {bits} bits")
    return Format("INT4", block_size=(1, group), **names)


def _compressed_int4(scheme: Any) -> Format:
    zero = None if scheme.symmetric else "weight_zero_point"
    return _int4(scheme.num_bits, scheme.group_size, elements="weight_packed", zero=zero)


def _quantized(config: Any, packing: str, has_zeros: bool) -> Format:
    names = {"elements": "qweight", "scale": "scales", "zero": "qzeros" if has_zeros else None}
    return _int4(config.weight_bits, config.group_size, packing=packing, **names)


def _gptq(method: Any) -> Format:
    if not method.quant_config.is_sym:
        raise Unsupported("it is GPTQ with zero points")
    return _quantized(method.quant_config, "gptq", has_zeros=False)


def _awq(method: Any) -> Format:
    return _quantized(method.quant_config, "awq", method.quant_config.zero_point)


def _repacked_experts(method: Any) -> Format:
    """This method brings GPTQ and AWQ into rows as it loads, in groups that divide the shards."""
    config, moe = method.quant_config, method.moe
    group = math.gcd(config.group_size, moe.hidden_dim, moe.intermediate_size_per_partition)
    return replace(_quantized(config, "rows", config.has_zp), block_size=(1, group))


def _mxfp4(elements: str, is_weight_only: bool) -> Format:
    names: dict[str, Any] = {"elements": elements, "drops_input_format": not is_weight_only}
    return Format("MXFP4", is_fp4=True, block_size=(1, 32), **names)


def _nvfp4(is_weight_only: bool, is_compressed: bool) -> Format:
    return Format(
        "NVFP4",
        elements="weight_packed" if is_compressed else "weight",
        is_fp4=True,
        block_size=(1, 16),
        outer_scale="weight_global_scale" if is_compressed else "weight_scale_2",
        outer_divides=is_compressed,
        drops_input_format=not is_weight_only,
    )


def _modelopt(method: Any) -> Format:
    weight, inputs = type(method.wkey).__name__, method.spec.activation
    if type(method.fmt).__name__ in ("FormatScheme", "_DropInputScale"):
        if weight == "KNvfp4Static":
            return _nvfp4(inputs is None, is_compressed=False)
        if weight in ("KFp8StaticTensor", "KFp8StaticChannel") and inputs is not None:
            return _fp8(None, inputs.scale.static)
    raise Unsupported(f"it is ModelOpt's {method.spec.weight}")


# By the exact class of a method, or of a compressed-tensors scheme: a subclass may mean more.
_FORMATS: dict[str, Callable[[Any], Format]] = {
    "Fp8LinearMethod": lambda m: _native_fp8(m, m.weight_block_size),
    "Fp8MoEMethod": lambda m: _native_fp8(m, m.moe_block_shape),
    "AutoGPTQLinearMethod": _gptq,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQLinearMethod": _awq,
    "AutoAWQMarlinLinearMethod": _awq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _repacked_experts,
    "CompressedTensorsW8A8Fp8": lambda s: _fp8(s.weight_block_size, s.is_static_input_scheme),
    "CompressedTensorsW8A16Fp8": lambda s: replace(_fp8(s.weight_block_size, False), inputs="none"),
    "CompressedTensorsW8A8Fp8MoEMethod": lambda m: _fp8(m.weight_block_size, m.static_input_scales),
    "CompressedTensorsW8A8Int8": lambda s: _int8(s.is_static_input_scheme, s.input_symmetric),
    "CompressedTensorsW8A8Int8MoEMethod": lambda m: _int8(False, m.input_quant.symmetric),
    "CompressedTensorsWNA16": _compressed_int4,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A4Mxfp4": lambda _: _mxfp4("weight_packed", is_weight_only=False),
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: _mxfp4("weight_packed", is_weight_only=False),
    "GptOssMxfp4MoEMethod": lambda _: _mxfp4("weight", is_weight_only=True),
    "CompressedTensorsW4A4Fp4": lambda s: _nvfp4(s.use_a16, is_compressed=True),
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda m: _nvfp4(m.use_a16, is_compressed=True),
    "ModelOptLinearMethod": _modelopt,
    "ModelOptFp8MoEMethod": lambda _: _fp8(None, is_static=True),
    "ModelOptNvFp4FusedMoE": lambda m: _nvfp4(m.use_a16, is_compressed=False),
}


def format_of(method: Any, layer: Any) -> Format:
    described = layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method
    if (name := type(described).__name__) not in _FORMATS:
        raise Unsupported(f"torch_ck does not read {name}")
    return _FORMATS[name](described)
