"""The FP8 and FP4 formats that model makers publish in themselves."""

import torch

from torch_ck._checkpoint.settings import (
    MXFP8_INPUTS,
    Inputs,
    Recipe,
    RecipeFinder,
    Settings,
    get,
    get_block,
    require,
    require_known,
)

# The second line repeats in auto-round's words what the tensors show.
_FP8 = """
    fmt activation_scheme weight_block_size scale_fmt is_checkpoint_fp8_serialized
    bits group_size sym data_type act_bits act_group_size act_sym act_data_type act_dynamic
"""


def _with_fp4_experts(settings: Settings, recipe: Recipe) -> RecipeFinder:
    require("expert_dtype", settings.get("expert_dtype"), None, "fp8", "fp4")
    if settings.get("expert_dtype") != "fp4":
        return lambda layer: recipe
    of_experts = Recipe("fp4", (1, 32), recipe.inputs, bits=4)
    return lambda layer: of_experts if "experts" in layer.names[0].split(".") else recipe


def block_fp8(settings: Settings, _: bool) -> RecipeFinder:
    require_known(settings, f"{_FP8} original_block_size export weight_per_tensor act_per_tensor")
    scheme = get(settings, "activation_scheme", str, "dynamic").lower()
    require("activation_scheme", scheme, "dynamic", "static")
    require("scale_fmt", settings.get("scale_fmt"), None, "float", "float32", "ue8m0")
    block = get_block(settings, "weight_block_size", (-1, -1))
    original = get_block(settings, "original_block_size", block)
    if any(size % part for size, part in zip(original, block, strict=True)):
        raise ValueError(f"original_block_size is {original}; expected multiples of {block}")
    scale_dtype = torch.uint8 if settings.get("scale_fmt") == "ue8m0" else torch.float32
    inputs = Inputs("fp8", (1, original[1]), scheme == "static", scale_dtype)
    recipe = Recipe("bytes", block, inputs, 8, None if original == block else original)
    return _with_fp4_experts(settings, recipe)


def mxfp8(settings: Settings, _: bool) -> RecipeFinder:
    require_known(settings, _FP8)
    require("activation_scheme", settings.get("activation_scheme"), None, "dynamic")
    block = get_block(settings, "weight_block_size", (1, 32))
    return _with_fp4_experts(settings, Recipe("bytes", block, MXFP8_INPUTS))


def fbgemm_fp8(settings: Settings, _: bool) -> RecipeFinder:
    # The bound makes FBGEMM clip a token's outliers. Inputs are truer to the model without it.
    require_known(settings, "activation_scale_ub")
    return lambda layer: Recipe("bytes", (1, -1), Inputs("fp8"))


def mxfp4(settings: Settings, _: bool) -> RecipeFinder:
    require_known(settings, "")
    return lambda layer: Recipe("fp4", (1, 32), bits=4)
