"""A layer's settings and tensors in the block-FP8 and compressed-tensors formats."""

import json
import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from torch_ck._checkpoint.settings import Settings
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.regroup import refine
from torch_ck._ops.formats import decode_scale, pack_nibbles

_ELEMENTS = {
    "float8_e4m3fn": (8, "float", "float-quantized"),
    "fp8": (8, "float", "float-quantized"),
    "int8": (8, "int", "int-quantized"),
    "int4": (4, "int", "pack-quantized"),
    "fp4": (4, "float", "mxfp4-pack-quantized"),
}


_EXPERT_LAYERS = r"re:.*\.experts\.\d+\..*"


def _is_nvfp4(layer: QuantLinear) -> bool:
    kind = layer.weight_format, layer.block_size, layer.weight_scale.dtype
    has_one_outer_scale = layer.outer_scale is not None and len(layer.outer_scale) == 1
    return has_one_outer_scale and kind == ("fp4", (1, 16), torch.float8_e4m3fn)


def _keeps_e8m0(layer: QuantLinear, block: tuple[int, int]) -> bool:
    """The format has such scales only for MXFP4 and MXFP8."""
    is_mxfp8 = (layer.weight_format, block) == ("float8_e4m3fn", (1, 32))
    is_e8m0 = layer._stored_scale_dtype == torch.uint8 and layer.outer_scale is None
    return is_e8m0 and (layer.weight_format == "fp4" or is_mxfp8)


def obstacle_to_saving(layer: QuantLinear) -> str | None:
    if layer.input_order is not None:
        return "has an activation order"
    outer = None if _is_nvfp4(layer) else layer.outer_scale
    if outer is not None and (layer.weight_format == "fp4" or len(outer) > 1):
        return "has an outer scale outside NVFP4"
    return None if layer.weight_format in _ELEMENTS else f"holds {layer.weight_format}"


def block_fp8_settings(layers: Collection[QuantLinear]) -> Settings | None:
    kinds = {(x.weight_format, x.activations, x.block_size, x.input_block_size) for x in layers}
    scale_dtypes = {x.input_scale_dtype for x in layers}
    if kinds != {("float8_e4m3fn", "fp8", (128, 128), (1, 128))} or len(scale_dtypes) > 1:
        return None
    settings: Settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0" if scale_dtypes == {torch.uint8} else "float",
    }
    # Transformers misreads a short last block, so smaller blocks repeat the scales.
    whole = math.gcd(128, *(size for x in layers for size in (x.in_features, x.out_features)))
    if 16 <= whole < 128:
        settings |= {"weight_block_size": [whole, whole], "original_block_size": [128, 128]}
    return settings


def _stored_block(layer: QuantLinear, is_expert: bool) -> tuple[int, int]:
    """compressed-tensors wants groups that divide K, and smaller ones can repeat a scale."""
    gn, gk = block_size = layer.block_size
    # One setting covers an expert's layers, and the outputs of one are the inputs of another.
    whole = math.gcd(gk, layer.in_features, layer.out_features if is_expert else 0)
    return (gn, whole) if gn == 1 and gk > 0 and whole >= 16 else block_size


def _compressed_entry(format: str, block: tuple[int, int], rows: str, e8m0: bool) -> Settings:
    bits, kind, _ = _ELEMENTS[format]
    entry: Settings = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}
    if block == (-1, -1):
        entry["strategy"] = "tensor"
    elif block == (1, -1):
        entry["strategy"] = rows
    elif block[0] == 1:
        entry |= {"strategy": "group", "group_size": block[1]}
    else:
        entry |= {"strategy": "block", "block_structure": list(block)}
    return entry | ({"scale_dtype": "torch.uint8"} if e8m0 else {})


def compressed_group(layer: QuantLinear, is_expert: bool) -> Settings:
    block = _stored_block(layer, is_expert)
    weights = _compressed_entry(layer.weight_format, block, "channel", _keeps_e8m0(layer, block))
    format = _ELEMENTS[layer.weight_format][2]
    if _is_nvfp4(layer):
        format = "nvfp4-pack-quantized"
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif _keeps_e8m0(layer, block) and layer.weight_format != "fp4":
        format = "mxfp8-quantized"
    elif is_expert and layer.weight_format == "int8":
        format = "pack-quantized"  # Transformers reads the integers of experts only if packed
    inputs = None
    if layer.activations != "none":
        e8m0 = layer.input_scale_dtype == torch.uint8
        inputs = _compressed_entry(layer.activations, layer.input_block_size, "token", e8m0)
        inputs["dynamic"] = layer.input_scale is None
    return {
        "format": format,
        "weights": weights | {"symmetric": layer.weight_zero is None},
        "input_activations": inputs,
    }


def compressed_settings(
    layers: dict[str, QuantLinear], of_experts: Settings | None, skipped: list[str]
) -> Settings:
    names_by_group: dict[str, list[str]] = {}
    for name, layer in layers.items():
        names_by_group.setdefault(json.dumps(compressed_group(layer, False)), []).append(name)
    groups = [
        json.loads(group) | {"targets": names if len(names_by_group) > 1 else ["Linear"]}
        for group, names in names_by_group.items()
    ]
    if of_experts and [json.dumps(of_experts)] != list(names_by_group):
        groups.append(of_experts | {"targets": [_EXPERT_LAYERS]})
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": skipped,
    }


def _words(packed: Tensor) -> Tensor:
    return nn.functional.pad(packed, (0, -packed.shape[1] % 4)).contiguous().view(torch.int32)


def _compressed_tensors(
    layer: QuantLinear, state: dict[str, Tensor], is_expert: bool
) -> dict[str, Tensor]:
    shape = (layer.out_features, layer.in_features)
    block = _stored_block(layer, is_expert)
    for part in {"weight_scale", "weight_zero"} & state.keys():
        state[part] = refine(state[part], shape, layer.block_size, block)
    if block == (-1, -1):
        state["weight_scale"] = state["weight_scale"].reshape(1)
    if layer.weight_format == "fp4":
        state["weight_packed"] = state.pop("weight")
    elif layer.weight_format == "int4" or (layer.weight_format == "int8" and is_expert):
        codes = state.pop("weight").view(torch.uint8)
        state["weight_packed"] = _words(codes ^ 0x80 if layer.weight_format == "int8" else codes)
        state["weight_shape"] = torch.tensor(shape)
    if "weight_zero" in state:
        along_n = state.pop("weight_zero").T
        along_n = nn.functional.pad(along_n, (0, along_n.shape[1] % 2))
        state["weight_zero_point"] = _words(pack_nibbles(along_n)).T.contiguous()
    return state


def standard_tensors(
    layer: QuantLinear, state: dict[str, Tensor], block_fp8: Settings | None, is_expert: bool
) -> dict[str, Tensor]:
    """From the layer's state to its tensors in the file, on the CPU."""
    tensors = {part: tensor.to("cpu", copy=True) for part, tensor in state.items()}
    scale = tensors["weight_scale"]
    if _is_nvfp4(layer):
        tensors["weight_global_scale"] = 1 / tensors.pop("outer_scale")
    elif "outer_scale" in tensors:
        tensors["weight_scale"] = decode_scale(scale) * tensors.pop("outer_scale")
    elif scale.element_size() == 1 and not _keeps_e8m0(layer, _stored_block(layer, is_expert)):
        tensors["weight_scale"] = decode_scale(scale)
    if block_fp8:
        shape, scale = (layer.out_features, layer.in_features), tensors.pop("weight_scale")
        block = block_fp8["weight_block_size"]
        tensors["weight_scale_inv"] = refine(scale, shape, layer.block_size, block)
        return tensors
    return _compressed_tensors(layer, tensors, is_expert)
