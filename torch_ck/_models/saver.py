"""Writes a quantized model as a checkpoint that Transformers reads by itself."""

import copy
import shutil
import tempfile
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._checkpoint import standard
from torch_ck._checkpoint.files import publish, require_no_checkpoint
from torch_ck._checkpoint.settings import Settings
from torch_ck._models import expert_modules
from torch_ck._models.save_experts import ExpertsWriter
from torch_ck._nn.experts import QuantExperts
from torch_ck._nn.linear import QuantLinear


def empty_model(model_type: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return model_type._from_config(copy.deepcopy(config), dtype=dtype)


def _quantized_layers(model: Any, empty: Any) -> tuple[dict[str, QuantLinear], list[str]]:
    """The quantized linear layers by name, and the names of whatever stays unquantized."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, QuantLinear)}
    linears = {name: m for name, m in empty.named_modules() if isinstance(m, nn.Linear)}
    for name, layer in layers.items():
        is_whole = name in linears and linears[name].out_features == layer.out_features
        cause = standard.obstacle_to_saving(layer) if is_whole else "is merged, sharded or a Conv1D"
        if cause:
            raise ValueError(f"{name} {cause}, which the standard formats cannot describe")
    experts = [name for name, module in modules.items() if expert_modules.is_experts(module)]
    # Other engines hold routers, and each expert's projections, as linear layers.
    skipped = [*linears, *expert_modules.routers(empty), *experts]
    return layers, [name for name in dict.fromkeys(skipped) if name not in layers]


def _settings(
    layers: dict[str, QuantLinear], writers: list[ExpertsWriter], skipped: list[str]
) -> Settings:
    if any(writer.is_gpt_oss for writer in writers):
        for writer in writers:
            writer.require_mxfp4(others=list(layers))
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    samples = [layer for writer in writers for layer in writer.first_expert]
    if block_fp8 := standard.block_fp8_settings([*layers.values(), *samples]):
        if not all(writer.layer_names for writer in writers):
            warnings.warn(
                "this architecture stores its experts stacked. Transformers applies their scales "
                "only on a GPU with FP8, and gives wrong results where it dequantizes instead",
                stacklevel=4,
            )
        return block_fp8 | {"modules_to_not_convert": skipped}
    groups = [group for writer in writers for group in writer.compressed_groups()]
    if any(group != groups[0] for group in groups):
        raise ValueError("the experts are in several formats; Transformers reads only one")
    plain = [rf"re:{name}\..*" for name in skipped if name.endswith(".experts")]
    return standard.compressed_settings(layers, groups[0] if groups else None, skipped + plain)


def _must_keep_stacks(model: Any, writers: list[ExpertsWriter], settings: Settings) -> bool:
    """Transformers takes stacks of experts apart as it saves, unless it is told not to."""
    if not all(writer.layer_names for writer in writers):
        return True  # it would overlook their scales
    # In compressed-tensors it expects that experts which lie apart are quantized.
    has_plain_experts = any(map(expert_modules.is_experts, model.modules()))
    return has_plain_experts and settings["quant_method"] == "compressed-tensors"


def _to_standard(
    block_fp8: Settings | None, layer: QuantLinear, state: dict[str, Tensor], prefix: str, _: Any
) -> None:
    """A state-dict hook. It runs layer by layer, so a GPU never holds the model twice."""
    own = {part: state.pop(prefix + part) for part in layer._buffers if prefix + part in state}
    tensors = standard.standard_tensors(layer, own, block_fp8, is_expert=False)
    state.update({prefix + part: tensor for part, tensor in tensors.items()})


def save(model: Any, folder: Path, max_shard_size: int | str, extras: Iterable[Path] = ()) -> None:
    require_no_checkpoint(folder)
    empty = empty_model(type(model), model.config, torch.bfloat16)
    layers, skipped = _quantized_layers(model, empty)
    writers = [
        ExpertsWriter(empty, name, module)
        for name, module in model.named_modules()
        if isinstance(module, QuantExperts)
    ]
    if not layers and not writers:
        raise ValueError("the model has no quantized layer; call torch_ck.quantize_model first")
    settings = _settings(layers, writers, skipped)
    block_fp8 = settings if settings["quant_method"] == "fp8" else None
    with ExitStack() as hooks:
        for layer in set(layers.values()):
            hook = partial(_to_standard, block_fp8)
            hooks.enter_context(layer.register_state_dict_post_hook(hook))
        for writer in writers:
            hook = partial(writer.to_standard, block_fp8)
            hooks.enter_context(writer.experts.register_state_dict_post_hook(hook))
        state = model.state_dict()

    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    twin.config.quantization_config = settings
    if isinstance(model.get_output_embeddings(), QuantLinear):
        twin.config.tie_word_embeddings = False

    # Staged on the target's file system, so that publishing is a matter of renaming.
    beside = folder if folder.exists() else folder.absolute().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torch_ck-", dir=beside) as scratch:
        staged = Path(scratch) / "checkpoint"
        type(model).save_pretrained(
            twin,
            staged,
            state_dict=state,
            max_shard_size=max_shard_size,
            save_original_format=not _must_keep_stacks(model, writers, settings),
        )
        if not (staged / "config.json").exists():
            return  # in a process group, Transformers writes on the first rank alone
        for path in extras:
            shutil.copyfile(path, staged / path.name)
        publish(staged, folder)
