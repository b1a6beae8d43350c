"""Judges the stored tensors that a model has no place for."""

import re
from typing import Any

from torch import nn

from torch_ck._checkpoint.stored import PLAIN_DTYPES, UNKNOWN, Stored
from torch_ck._models.neighbours import pretrained_models

_HARMLESS = (
    # Tables that older releases of Transformers stored, and that it now computes.
    r"(position_ids|inv_freq|(cos|sin)_cached|causal_mask|_float_tensor|num_batches_tracked)$",
    r"(attn|attention)\.(masked_)?bias$",
    r"\._extra_state$",
    # Scales and offsets of the key-value cache and of outputs, which stay 16-bit.
    r"\.(k|v|q|kv|prob|output)_(scale|zero_point|global_scale)$",
    r"\.(k_proj\.k_bias|v_proj\.v_bias|kv_cache_scaling_factor)$",
    # Bounds and second levels for inputs, which are finer without them.
    r"\.input_scale_(ub|2)$",
)


def _is_run(modules: dict[str, nn.Module], models: set[str], name: str) -> bool:
    """Whether a tensor of this name would belong to a part of the model that runs."""
    parts = name.split(".")
    paths = [".".join(parts[:end]) for end in range(len(parts))]
    paths = [path for path in paths if path in modules]
    holder = modules[paths[-1]]
    if f"{paths[-1]}.".removeprefix(".") in models:
        return False  # another head or tower, or layers for multi-token prediction
    is_in_block = any(isinstance(modules[path], nn.ModuleList) for path in paths[:-1])
    if isinstance(holder, nn.ModuleList) and not is_in_block:
        return False  # a layer after the last one
    return is_in_block or len(paths) == len(parts) or not holder._modules


def unused(model: Any, unplaced: dict[Stored, str]) -> list[str]:
    """Refuses those that could change the result. Returns the others, unless they are expected."""
    parts = pretrained_models(model)
    expected = [x for _, part in parts for x in part._keys_to_ignore_on_load_unexpected or ()]
    harmless = re.compile("|".join(f"(?:{pattern})" for pattern in (*_HARMLESS, *expected)))
    modules = dict(model.named_modules(remove_duplicate=False))
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    prefix, keys = f"{model.base_model_prefix}.", []
    for stored, renamed in unplaced.items():
        names = (renamed, prefix + renamed, renamed.removeprefix(prefix))
        if any(map(harmless.search, (stored.key, *names))) or not computed.isdisjoint(names):
            continue
        if not any(_is_run(modules, {path for path, _ in parts}, name) for name in names):
            keys += stored.all_keys()
            continue
        checkpoint, weight = stored.checkpoint, f"{stored.key.rpartition('.')[0]}.weight"
        if stored.key.endswith(".bias") and not checkpoint.read(stored.key).any():
            continue
        header = checkpoint.headers.get(weight)
        if header and weight != stored.key:
            is_plain = header.dtype in PLAIN_DTYPES
            raise stored.error(
                "elements", UNKNOWN + f": {weight} has dtype {header.dtype}" * is_plain
            )
        raise stored.error("elements", "belongs to a layer that runs, but has no place in it")
    return keys
