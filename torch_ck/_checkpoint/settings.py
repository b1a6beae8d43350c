"""Turns each producer's `quantization_config` into one description of a stored layer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch

from torch_ck._nn.schemes import Activations

Settings = dict[str, Any]
Block = tuple[int, int]


@dataclass(frozen=True)
class Inputs:
    format: Activations = "none"
    block_size: Block = (1, -1)
    is_static: bool = False
    scale_dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Recipe:
    # How the elements lie: "bytes" is [N, K], "fp4" is [N, K/2], and the rest pack INT4 in int32.
    storage: Literal["bytes", "fp4", "compressed", "gptq", "awq"]
    block_size: Block
    inputs: Inputs = Inputs()
    original_block_size: Block | None = None  # if the stored blocks only repeat larger ones
    has_zeros: bool = False
    zero_offset: int = 0  # GPTQ's first version stores each zero point less one
    is_interleaved: bool = True  # AWQ's order of the nibbles in a word
    is_twos_complement: bool = False


# Finds a layer's recipe from its names: in the model, and in the file if that differs.
RecipeFinder = Callable[[Sequence[str]], Recipe]


def _require(name: str, value: Any, *expected: Any) -> None:
    if value not in expected:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, expected))}")


def _block_fp8(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    scheme = settings.get("activation_scheme") or "dynamic"
    _require("activation_scheme", scheme, "dynamic", "static")
    gn, gk = settings.get("weight_block_size") or (-1, -1)
    scale_dtype = torch.uint8 if settings.get("scale_fmt") == "ue8m0" else torch.float32
    original = settings.get("original_block_size")
    inputs = Inputs("fp8", (1, original[1] if original else gk), scheme == "static", scale_dtype)
    recipe = of_experts = Recipe("bytes", (gn, gk), Inputs() if keep_inputs else inputs, original)
    if settings.get("expert_dtype") == "fp4":
        of_experts = Recipe("fp4", (1, 32), recipe.inputs)
    return lambda names: of_experts if "experts" in names[0].split(".") else recipe


def _mxfp4(settings: Settings, _: bool) -> RecipeFinder:
    return lambda names: Recipe("fp4", (1, 32))


def _gptq(settings: Settings, _: bool) -> RecipeFinder:
    _require("bits", settings.get("bits", 4), 4)
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("checkpoint_format", version, "gptq", "gptq_v2")
    block_size = (1, settings.get("group_size", 128))
    has_zeros = not settings.get("sym", True)
    recipe = Recipe("gptq", block_size, has_zeros=has_zeros, zero_offset=int(version == "gptq"))
    return lambda names: recipe


def _awq(settings: Settings, _: bool) -> RecipeFinder:
    _require("bits", settings.get("bits", settings.get("w_bit", 4)), 4)
    version = settings.get("version") or settings.get("format") or "gemm"
    _require("version", version.lower(), "gemm")
    group = settings.get("group_size") or settings.get("q_group_size", 128)
    return lambda names: Recipe("awq", (1, group), has_zeros=settings.get("zero_point", True))


def _compressed_block(entry: Settings) -> Block:
    group = entry.get("group_size") or -1
    strategy = entry.get("strategy") or ("group" if group > 0 else "tensor")
    _require("strategy", strategy, "tensor", "channel", "token", "group", "block")
    if strategy == "block":
        sizes = entry["block_structure"]
        gn, gk = map(int, sizes.split("x") if isinstance(sizes, str) else sizes)
        return gn, gk
    return (-1, -1) if strategy == "tensor" else (1, group if strategy == "group" else -1)


def _compressed_format(entry: Settings) -> str:
    bits = entry.get("num_bits", 8)
    _require("num_bits", bits, 4, 8)
    return f"{'fp' if entry.get('type') == 'float' else 'int'}{bits}"


def _inputs(format: Any, block: Block, is_dynamic: Any, is_symmetric: Any, e8m0: bool) -> Inputs:
    if format not in ("fp8", "int8", "fp4") or not is_symmetric:
        kind = format if is_symmetric else f"asymmetric {format}"
    elif not is_dynamic and block != (-1, -1):
        kind = "under several static scales"
    elif block[0] != 1 and block != (-1, -1):
        kind = "scaled in blocks of several tokens"
    else:
        scale_dtype = torch.uint8 if e8m0 or format == "fp4" else torch.float32
        return Inputs(format, block, not is_dynamic, scale_dtype)
    raise ValueError(
        f"the activations are {kind}; expected symmetric FP8, INT8 or MXFP4. Pass "
        "activations='none' to keep them 16-bit"
    )


def _compressed_recipe(group: Settings, keep_inputs: bool) -> Recipe:
    weights, entry = group["weights"], group.get("input_activations")
    inputs = Inputs()
    if entry and not keep_inputs:
        inputs = _inputs(
            _compressed_format(entry),
            _compressed_block(entry),
            entry.get("dynamic"),
            entry.get("symmetric", True),
            "uint8" in str(entry.get("scale_dtype")),
        )
    recipe = Recipe("bytes", _compressed_block(weights), inputs)
    format = _compressed_format(weights)
    if format == "int4":
        return replace(recipe, storage="compressed", has_zeros=not weights.get("symmetric", True))
    return replace(recipe, storage="fp4") if format == "fp4" else recipe


def _compressed_tensors(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    if settings.get("transform_config"):
        raise ValueError("transform_config asks for rotations, which are not supported")
    sparse_format = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require("the sparsity format", sparse_format, "dense")
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    # A name outranks a pattern, which outranks the class.
    tests: list[Callable[[str, str], Any]] = [
        lambda target, name: target == name,
        lambda target, name: target.startswith("re:") and re.match(target[3:], name),
        lambda target, name: target == "Linear",
    ]

    def find(names: Sequence[str]) -> Recipe:
        for test in tests:
            for group in groups:
                if any(test(target, name) for target in group["targets"] for name in names):
                    return _compressed_recipe(group, keep_inputs)
        raise ValueError("no entry of config_groups targets it")

    return find


def _quark_block(entry: Settings) -> Block:
    scheme = entry["qscheme"]
    _require("qscheme", scheme, "per_tensor", "per_channel", "per_group", "per_block")
    if scheme == "per_block":
        gn, gk = entry["block_size"]
        return gn, gk
    group = entry["group_size"] if scheme == "per_group" else -1
    return (-1, -1) if scheme == "per_tensor" else (1, group)


def _quark_recipe(config: Settings, pack_method: str, keep_inputs: bool) -> Recipe:
    weight, entry = config["weight"], None if keep_inputs else config.get("input_tensors")
    if isinstance(weight, list) or isinstance(entry, list):
        raise ValueError("it is quantized in two stages; expected one")
    inputs = Inputs()
    if entry:
        inputs = _inputs(
            entry["dtype"].removesuffix("_e4m3"),
            _quark_block(entry),
            entry.get("is_dynamic"),
            entry.get("symmetric") is not False,
            entry.get("scale_format") == "e8m0",
        )
    dtype = weight["dtype"]
    _require("dtype", dtype, "fp8_e4m3", "fp8_e5m2", "int8", "fp4", "int4", "uint4")
    if "int4" not in dtype:
        return Recipe("fp4" if dtype == "fp4" else "bytes", _quark_block(weight), inputs)
    _require("pack_method", pack_method, "reorder", "order")
    return Recipe(
        "awq",
        _quark_block(weight),
        inputs,
        has_zeros=dtype == "uint4" or weight.get("symmetric") is False,
        is_interleaved=pack_method == "reorder",
        is_twos_complement=dtype == "int4",
    )


def _rotates_at_run_time(algorithm: Settings) -> bool:
    if "rot" not in str(algorithm.get("name")).lower():
        return False
    flags = [on for key, on in algorithm.items() if key.startswith("online") or key in ("r3", "r4")]
    return not flags or any(flags)


def _quark(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    algorithms = settings.get("algo_config") or []
    if any(map(_rotates_at_run_time, [algorithms] if isinstance(algorithms, dict) else algorithms)):
        raise ValueError("algo_config asks for a rotation of the inputs, which is not supported")
    export = settings.get("export") or {}
    _require("weight_format", export.get("weight_format", "real_quantized"), "real_quantized")
    by_name = settings.get("layer_quant_config") or {}
    by_type = settings.get("layer_type_quant_config") or {}

    def find(names: Sequence[str]) -> Recipe:
        named = [by_name[key] for key in by_name if any(fnmatchcase(name, key) for name in names)]
        config = named[0] if named else by_type.get("Linear") or settings["global_quant_config"]
        return _quark_recipe(config, export.get("pack_method", "reorder"), keep_inputs)

    return find


_PRODUCERS = {
    "fp8": _block_fp8,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}


def recipe_finder(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    """With `keep_inputs`, activations stay 16-bit whatever the settings say of them."""
    _require("quant_method", settings.get("quant_method"), *_PRODUCERS)
    return _PRODUCERS[settings["quant_method"]](settings, keep_inputs)
