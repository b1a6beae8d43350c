"""compressed-tensors, which LLM Compressor writes."""

from collections.abc import Callable
from dataclasses import replace

from torch_ck._checkpoint.limits import Patterns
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

_FORMATS = ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")


def _block(entry: Settings) -> Block:
    require_known(
        entry,
        "num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype "
        "zp_dtype observer observer_kwargs",
    )
    group = get(entry, "group_size", int, 0)
    strategy = entry.get("strategy") or {0: "tensor", -1: "channel"}.get(group, "group")
    require("strategy", strategy, "tensor", "channel", "token", "group", "tensor_group", "block")
    if strategy == "block":
        return get_block(entry, "block_structure")
    if strategy.endswith("group"):
        return get_groups(entry, default=-1)
    return (-1, -1) if strategy == "tensor" else (1, -1)


def _element(entry: Settings) -> str:
    bits, kind = entry.get("num_bits", 8), entry.get("type", "int")
    require("num_bits", bits, 4, 8)
    require("type", kind, "int", "float")
    return f"{'fp' if kind == 'float' else 'int'}{bits:.0f}"


def _inputs(entry: Settings) -> Inputs:
    if (_element(entry), _block(entry), entry.get("strategy")) == ("fp4", (1, 16), "tensor_group"):
        return NVFP4_INPUTS
    return quantized_inputs(
        _element(entry),
        _block(entry),
        get(entry, "dynamic", bool, False),
        get(entry, "symmetric", bool, True),
        "uint8" in str(entry.get("scale_dtype")),
    )


def _require_format(settings: Settings) -> None:
    formats = [f"{name}-quantized" for name in _FORMATS]
    require("format", settings.get("format"), None, "dense", "mixed-precision", *formats)


def _recipe(group: Settings, keep_inputs: bool) -> Recipe:
    require_known(group, "targets weights input_activations output_activations format")
    _require_format(group)
    weights, entry = get(group, "weights", dict), get(group, "input_activations", dict, None)
    element, block = _element(weights), _block(weights)
    inputs = _inputs(entry) if entry and not keep_inputs else Inputs()
    recipe = Recipe("bytes", block, inputs, bits=int(element[-1]))
    if element.startswith("int"):
        return replace(
            recipe,
            storage="words",
            has_zeros=not get(weights, "symmetric", bool, True),
            has_order=weights.get("actorder") in ("group", "dynamic", True) and block[1] != -1,
        )
    outer = "divisor" if weights.get("strategy") == "tensor_group" else None
    return replace(recipe, storage="fp4" if element == "fp4" else "bytes", outer=outer)  # type: ignore[arg-type]


def _require_folded(transforms: Settings) -> None:
    require_known(transforms, "config_groups")
    for scheme in get_all(transforms, "config_groups", dict, dict).values():
        for use in get_all(scheme, "apply", list, dict):
            if (place := use.get("location")) not in ("weight_input", "weight_output"):
                raise ValueError(
                    f"transform_config asks for rotations at {place!r}; expected only those that "
                    "are folded into the weights"
                )


def finder(settings: Settings, keep_inputs: bool) -> RecipeFinder:
    require_known(
        settings,
        "config_groups format quantization_status global_compression_ratio sparsity_config "
        "transform_config",
    )
    _require_format(settings)
    _require_folded(get(settings, "transform_config", dict, {}))
    sparsity = get(settings, "sparsity_config", dict, {})
    require("the format of sparsity_config", sparsity.get("format", "dense"), "dense")
    groups = [
        x for x in get_all(settings, "config_groups", dict, dict).values() if x.get("weights")
    ]
    targets = [(target, x) for x in groups for target in get_all(x, "targets", list, str)]
    literal = dict(targets)  # as in the library, the last group holds, and patterns go by alphabet
    expressions = [(x[3:], literal[x]) for x in sorted(literal) if x.startswith("re:")]
    match: Callable[[str, str], bool] = Patterns("targets").match

    def find(layer: Layer) -> Recipe:
        # A name outranks a pattern, which outranks the class.
        found = [literal[name] for name in layer.names if name in literal]
        found = found or [x for p, x in expressions if any(match(p, n) for n in layer.names)]
        found = found or [literal[name] for name in layer.classes if name in literal]
        if not found:
            raise ValueError("no entry of config_groups targets it")
        return _recipe(found[0], keep_inputs)

    return find
