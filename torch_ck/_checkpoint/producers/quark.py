"""AMD Quark."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch_ck._checkpoint.settings import (
    NVFP4_INPUTS,
    Block,
    Inputs,
    Layer,
    Recipe,
    RecipeFinder,
    Settings,
    get,
    get_all,
    get_block,
    get_groups,
    quantized_inputs,
    require,
    require_known,
)


def _block(entry: Settings) -> Block:
    require_known(
        entry,
        "dtype qscheme is_dynamic ch_axis group_size block_size symmetric round_method scale_type "
        "zero_point_type scale_format scale_calculation_mode observer_cls is_scale_quant "
        "mx_element_dtype enable_buffer_reuse max_input_numel",
    )
    # Scales in e5m3 are stored as bytes, like E8M0.
    for name in ("scale_type", "scale_format"):
        if "e5m3" in str(entry.get(name)):
            raise ValueError(f"{name} is {entry[name]!r}; expected a float type or E8M0")
    scheme = get(entry, "qscheme", str)
    require("qscheme", scheme, "per_tensor", "per_channel", "per_group", "per_block")
    if scheme == "per_block":
        return get_block(entry, "block_size")
    if scheme == "per_group":
        return get_groups(entry)
    return (-1, -1) if scheme == "per_tensor" else (1, -1)


def _stages(config: Settings, name: str) -> list[Settings]:
    entry = get(config, name, dict | list, [])
    return [entry] if isinstance(entry, dict) else get_all(config, name, list, dict)


def _is_tensor_fp8(entry: Settings) -> bool:
    return entry.get("dtype") == "fp8_e4m3" and _block(entry) == (-1, -1)


def _is_nvfp4(stages: list[Settings]) -> bool:
    if len(stages) != 2 or not stages[1].get("is_scale_quant") or not _is_tensor_fp8(stages[1]):
        return False
    return stages[0].get("dtype") == "fp4" and _block(stages[0]) == (1, 16)


def _inputs(stages: list[Settings]) -> Inputs:
    if not any(stages) or _is_nvfp4(stages):
        return NVFP4_INPUTS if any(stages) else Inputs()
    entry = stages[0]
    return quantized_inputs(
        get(entry, "dtype", str).removesuffix("_e4m3") if len(stages) == 1 else "in two stages",
        _block(entry),
        get(entry, "is_dynamic", bool, False),
        get(entry, "symmetric", bool, True),
        entry.get("scale_format") == "e8m0",
    )


def _one_stage(weight: Settings, pack_method: Any) -> Recipe:
    dtype, block = get(weight, "dtype", str), _block(weight)
    require("dtype", dtype, "fp8_e4m3", "fp8_e5m2", "int8", "fp4", "int4", "uint4")
    is_grouped = weight["qscheme"] == "per_group"
    if is_grouped or weight["qscheme"] == "per_channel":
        require("ch_axis", weight.get("ch_axis"), None, *((1, -1) if is_grouped else (0, -2)))
    has_zeros = dtype == "uint4" or not get(weight, "symmetric", bool, True)
    if dtype == "fp4":
        return Recipe("fp4", block, bits=4)
    if "int4" not in dtype:
        return Recipe("bytes", block, has_zeros=has_zeros and dtype == "int8")
    require("pack_method", pack_method, "reorder", "order")
    return Recipe(
        "awq" if is_grouped else "words",  # Quark transposes only weights in groups
        block,
        bits=4,
        has_zeros=has_zeros,
        is_interleaved=pack_method == "reorder",
        is_twos_complement=dtype == "int4",
    )


def _weights(stages: list[Settings], pack_method: Any) -> Recipe:
    if len(stages) == 1:
        return _one_stage(stages[0], pack_method)
    if _is_nvfp4(stages):
        return replace(_one_stage(stages[0], pack_method), outer="multiplier")
    is_w4a8 = len(stages) == 2 and _is_tensor_fp8(stages[0]) and stages[1].get("dtype") == "int4"
    if not is_w4a8 or any(stage.get("is_scale_quant") for stage in stages):
        raise ValueError(f"weight has {len(stages)} stages; expected one, NVFP4, or FP8 then INT4")
    return replace(_one_stage(stages[1], pack_method), outer="first stage")


def _rotates_at_run_time(algorithm: Settings) -> bool:
    if "rot" not in str(algorithm.get("name")).lower():
        return False
    flags = [on for key, on in algorithm.items() if key.startswith("online") or key in ("r3", "r4")]
    return not flags or any(flags)


def finder(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    require_known(
        settings,
        "global_quant_config layer_quant_config layer_type_quant_config algo_config export "
        "quant_mode softmax_quant_spec pack_method min_kv_scale log_severity_level",
    )
    if any(map(_rotates_at_run_time, _stages(settings, "algo_config"))):
        raise ValueError("algo_config asks for a rotation of the inputs, which is not supported")
    export = get(settings, "export", dict, {})
    require_known(export, "weight_format pack_method min_kv_scale weight_merge_groups")
    require("weight_format", export.get("weight_format", "real_quantized"), "real_quantized")
    pack_method = export.get("pack_method", settings.get("pack_method", "reorder"))
    by_name = get_all(settings, "layer_quant_config", dict, dict)
    by_type = get_all(settings, "layer_type_quant_config", dict, dict)
    patterns = [key for key in by_name if not set(key).isdisjoint("*?[")]

    def find(layer: Layer) -> Recipe:
        keys = [name for name in layer.names if name in by_name]
        keys = keys or [key for key in patterns if any(fnmatchcase(x, key) for x in layer.names)]
        found = [by_name[key] for key in keys] or [
            by_type[x] for x in layer.classes if x in by_type
        ]
        config = found[0] if found else get(settings, "global_quant_config", dict)
        require_known(config, "weight input_tensors output_tensors bias target_device")
        inputs = Inputs() if keep_inputs else _inputs(_stages(config, "input_tensors"))
        return replace(_weights(_stages(config, "weight"), pack_method), inputs=inputs)

    return find
