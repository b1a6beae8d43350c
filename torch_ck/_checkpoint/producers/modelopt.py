"""NVIDIA's Model Optimizer."""

from dataclasses import replace

import torch

from torch_ck._checkpoint.settings import (
    MXFP8_INPUTS,
    NVFP4_INPUTS,
    Inputs,
    Layer,
    Recipe,
    RecipeFinder,
    Settings,
    get,
    get_all,
    get_groups,
    require,
    require_known,
)

_STATIC_FP8 = Inputs("fp8", (-1, -1), is_static=True)
_NVFP4 = Recipe("fp4", (1, 16), bits=4, outer="multiplier")
_MXFP4 = Recipe("fp4", (1, 32), bits=4)
_ALGORITHMS = {
    "FP8": Recipe("bytes", (-1, -1), _STATIC_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Recipe("bytes", (1, -1), Inputs("fp8")),
    "FP8_PB_WO": Recipe("bytes", (128, 128)),
    "MXFP8": Recipe("bytes", (1, 32), MXFP8_INPUTS),
    "W8A16": Recipe("bytes", (1, -1)),
    "NVFP4": replace(_NVFP4, inputs=NVFP4_INPUTS),
    "W4A16_NVFP4": _NVFP4,
    "W4A8_NVFP4_FP8": replace(_NVFP4, inputs=_STATIC_FP8),
    "MXFP4": replace(_MXFP4, inputs=Inputs("fp4", (1, 32), scale_dtype=torch.uint8)),
    "W4A16_MXFP4": _MXFP4,
    "W4A8_MXFP4_FP8": replace(_MXFP4, inputs=_STATIC_FP8),
}


def _recipe(entry: Settings) -> Recipe:
    algorithm = get(entry, "quant_algo", str).upper()
    require("quant_algo", algorithm, *_ALGORITHMS)
    require_known(entry, "quant_algo group_size config_groups quantized_layers")
    recipe = _ALGORITHMS[algorithm]
    rows, columns = recipe.block_size
    if columns == -1:
        return recipe
    # config.json may give the size only in its copy of the settings for compressed-tensors.
    copies = [
        get(x, "weights", dict, {}) for x in get_all(entry, "config_groups", dict, dict).values()
    ]
    sized = next((x for x in (entry, *copies) if x.get("group_size")), {})
    columns = get_groups(sized, default=columns)[1]
    return replace(recipe, block_size=(1 if rows == 1 else columns, columns))


def finder(settings: Settings, _: bool) -> RecipeFinder:
    nested = get(settings, "quantization", dict, {})
    settings = {key: settings[key] for key in settings if key != "quantization"} | nested
    if settings.get("quant_algo") != "MIXED_PRECISION":
        recipe = _recipe(settings)
        return lambda layer: recipe
    require_known(settings, "quant_algo group_size config_groups quantized_layers")
    table = get_all(settings, "quantized_layers", dict, dict)

    def find(layer: Layer) -> Recipe:
        # One entry may stand for all of a layer's experts.
        holders = [name.rsplit(".", depth)[0] for depth in range(3) for name in layer.names]
        if (name := next((name for name in holders if name in table), None)) is None:
            raise ValueError("quantized_layers has no entry for it")
        return _recipe(table[name])

    return find
