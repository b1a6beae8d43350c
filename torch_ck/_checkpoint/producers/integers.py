"""GPTQ and AWQ, and auto-round, which writes the tensors of either."""

from typing import Any

from torch_ck._checkpoint.limits import Patterns
from torch_ck._checkpoint.settings import (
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

_CODES = "bits group_size sym desc_act format checkpoint_format pack_dtype data_type"


def _require_known(settings: Settings, more: str, keep_inputs: bool) -> None:
    inputs = "act_bits act_group_size act_sym act_data_type act_dynamic"
    require_known(settings, f"{_CODES} {inputs} {more}")
    if get(settings, "act_bits", int, 16) < 16 and not keep_inputs:
        cause = "expected 16. Pass activations='none' to keep them so"
        raise ValueError(f"act_bits is {settings['act_bits']}; {cause}")


def _bits(settings: Settings, *expected: int) -> int:
    require("data_type", settings.get("data_type"), None, "int", "int_sym", "int_asym")
    require("pack_dtype", settings.get("pack_dtype"), None, "int32", "torch.int32")
    bits: Any = settings.get("bits", settings.get("w_bit", 4))
    require("bits", bits, *expected)
    return int(bits)


def _gptq_recipe(settings: Settings, zero_offset: int) -> Recipe:
    block = get_groups(settings, default=128)
    is_scattered = get(settings, "desc_act", bool, False) and not settings.get("static_groups")
    return Recipe(
        "gptq",
        block,
        bits=_bits(settings, 4, 8),
        has_zeros=not get(settings, "sym", bool, True),
        zero_offset=zero_offset,
        has_order=is_scattered and block[1] != -1,
    )


def _overrides(table: Settings, patterns: Patterns, layer: Layer) -> Settings:
    """The first entry of the `dynamic` table that matches holds. "-:" excludes, "+:" changes."""
    for pattern, changes in table.items():
        bare = pattern.removeprefix("+:").removeprefix("-:")
        if not pattern.startswith("-:") and any(patterns.match(bare, x) for x in layer.names):
            return changes
    return {}


def gptq(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    table, patterns = get_all(settings, "dynamic", dict, dict), Patterns("dynamic")

    def find(layer: Layer) -> Recipe:
        own = settings | _overrides(table, patterns, layer)
        _require_known(own, "dynamic", keep_inputs)
        version = own.get("checkpoint_format") or own.get("format") or "gptq"
        require("checkpoint_format", version, "gptq", "gptq_v2")
        return _gptq_recipe(own, zero_offset=int(version == "gptq"))

    return find


def _awq_recipe(settings: Settings) -> Recipe:
    name = "group_size" if settings.get("group_size") else "q_group_size"
    has_zeros = get(settings, "zero_point", bool, True)
    order = settings.get("pack_method")
    require("pack_method", order, None, "reorder", "order")
    return Recipe(
        "awq",
        get_groups(settings, name, 128),
        bits=_bits(settings, 4),
        has_zeros=has_zeros,
        is_interleaved=order != "order",
        # Quark's export is signed if it has no zero points. Only Quark writes pack_method.
        is_twos_complement=None if order and not has_zeros else False,
    )


def awq(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    table, patterns = get_all(settings, "dynamic", dict, dict), Patterns("dynamic")

    def find(layer: Layer) -> Recipe:
        own = settings | _overrides(table, patterns, layer)
        _require_known(own, "dynamic w_bit q_group_size zero_point pack_method", keep_inputs)
        version = get(own, "version", str, None) or get(own, "format", str, "gemm")
        require("version", version.lower(), "gemm")
        return _awq_recipe(own)

    return find


def auto_round(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    table, patterns = get_all(settings, "extra_config", dict, dict), Patterns("extra_config")
    packing = get(settings, "packing_format", str, None) or get(settings, "backend", str, "gptq")
    # Unless it names GPTQ's packing or one of its kernels, zero points are stored as they are.
    offsets = {"auto_round": 0, "gptqmodel": 0, "auto_awq": 0, "awq": 0, "auto_gptq": 1, "gptq": 1}
    offsets |= {"exllamav2": int("gptq" in packing), "tritonv2": int("gptq" in packing)}
    kind = packing.rpartition(":")[2]
    require("packing_format", kind, *offsets)
    expressions = {key: table[key] for key in table if not set(key).isdisjoint("*+?^$[(|\\")}

    def find(layer: Layer) -> Recipe:
        named = [table[name] for name in layer.names if name in table]
        found = named or [
            changes
            for pattern, changes in expressions.items()
            if any(patterns.match(f".*(?:{pattern})", name) for name in layer.names)
        ]
        own = settings | {k: v for k, v in (found or [{}])[0].items() if v is not None}
        _require_known(own, "packing_format extra_config", keep_inputs)
        return _awq_recipe(own) if "awq" in kind else _gptq_recipe(own, offsets[kind])

    return find
