"""Lays a quantized model out as a checkpoint that Transformers reads by itself."""

import copy
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, rename_source_key
from transformers.quantizers import HfQuantizer

from torch_ck._checkpoint import standard
from torch_ck._checkpoint.settings import Settings
from torch_ck._models import expert_modules
from torch_ck._models.callers import savers
from torch_ck._models.config import TorchCkConfig
from torch_ck._models.save_experts import ExpertsWriter
from torch_ck._nn.experts import QuantExperts
from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.linear import QuantLinear


def _quantized_layers(model: Any, empty: Any) -> tuple[dict[str, QuantLinear], list[str]]:
    """The quantized linear layers by name, and the names of whatever stays unquantized."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, QuantLinear)}
    linears = {name: m for name, m in empty.named_modules() if isinstance(m, nn.Linear)}
    for name, layer in layers.items():
        is_whole = name in linears and linears[name].out_features == layer.out_features
        cause = standard.obstacle_to_saving(layer)
        cause = cause if is_whole else "is merged, sharded, adapted or a Conv1D"
        if cause:
            raise ValueError(f"{name} {cause}, which the standard formats cannot describe")
    experts = [name for name, module in modules.items() if expert_modules.is_experts(module)]
    # Other engines hold routers, and each expert's projections, as linear layers.
    skipped = [*linears, *expert_modules.routers(empty), *experts]
    skipped += expert_modules.other_experts(model)
    return layers, [name for name in dict.fromkeys(skipped) if name not in layers]


def _settings(
    layers: dict[str, QuantLinear], writers: list[ExpertsWriter], skipped: list[str]
) -> Settings:
    if any(writer.is_gpt_oss for writer in writers):
        for writer in writers:
            writer.require_mxfp4(others=list(layers))
        return {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    samples = [layer for writer in writers for layer in writer.first_expert]
    block_fp8 = standard.block_fp8_settings([*layers.values(), *samples])
    if block_fp8 and not any(writer.is_llama4 for writer in writers):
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


def _original_names(model: Any, layers: dict[str, QuantLinear]) -> list[Any]:
    """The transforms that Transformers undoes as it saves, unless they would lose a scale."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    transforms = [x for x in transforms if not isinstance(x, PrefixChange)]
    undoing = [transform.reverse_transform() for transform in reversed(transforms)]
    converters = [x for x in undoing if isinstance(x, WeightConverter)]
    renamings: list[Any] = [x for x in undoing if not isinstance(x, WeightConverter)]
    for name in layers:
        weight, scale = (rename_source_key(f"{name}.{x}", renamings, []) for x in ("weight", "s"))
        is_converted = rename_source_key(f"{name}.weight", [], converters)[1]
        if is_converted or weight[0].removesuffix("weight") != scale[0].removesuffix("s"):
            return []
    return transforms


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(module, QuantLayer) for module in model.modules())


def _prepare(model: Any) -> dict[str, Tensor]:
    """Returns the tensors to save, and tells the model's config and naming what they are."""
    with torch.device("meta"):
        empty = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
    layers, skipped = _quantized_layers(model, empty)
    writers = [
        ExpertsWriter(empty, name, module)
        for name, module in model.named_modules()
        if isinstance(module, QuantExperts)
    ]
    settings = _settings(layers, writers, skipped)
    if any(map(expert_modules.takes_every_token, model.modules())):
        warnings.warn(
            "Transformers' own reader misses Llama 4's unquantized experts in a quantized "
            "checkpoint. Load this one with torch_ck.from_pretrained",
            stacklevel=1,
        )
    block_fp8 = settings if settings["quant_method"] == "fp8" else None
    with ExitStack() as hooks:
        for layer in set(layers.values()):
            hook = partial(_to_standard, block_fp8)
            hooks.enter_context(layer.register_state_dict_post_hook(hook))
        for writer in writers:
            hook = partial(writer.to_standard, block_fp8)
            hooks.enter_context(writer.experts.register_state_dict_post_hook(hook))
        state = model.state_dict()

    if len(settings.get("config_groups", ())) == 1 and "sentence_transformers" in dict(savers()):
        settings["dequantize"] = True  # it calls forward past the hook that would decompress
    model.config.quantization_config = settings
    # Encoder-decoders also scale their output by this flag.
    if (
        isinstance(model.get_output_embeddings(), QuantLinear)
        and not model.config.is_encoder_decoder
    ):
        model.config.tie_word_embeddings = False
    keeps_stacks = _must_keep_stacks(model, writers, settings)
    model._weight_conversions = [] if keeps_stacks else _original_names(empty, layers)
    return state


class SavingQuantizer(HfQuantizer):
    """A model's `hf_quantizer`, which `save_pretrained` and `push_to_hub` ask for tensors."""

    quantization_config: Any
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: TorchCkConfig | None = None) -> None:
        super().__init__(quantization_config or TorchCkConfig(None), pre_quantized=False)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        if not _is_quantized(model):
            vars(model.config).pop("quantization_config", None)
            return None, {}
        return _prepare(model), {}


def twin_for_saving(model: nn.Module) -> Any:
    """Shares the model's layers. Saving it changes nothing in the model."""
    if not isinstance(model, PreTrainedModel):
        raise ValueError("model is not a Transformers model; save its state_dict instead")
    if not _is_quantized(model):
        raise ValueError("the model has no quantized layer; call torch_ck.quantize_model first")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("the model has an adapter, which its own save_pretrained saves")
    twin: Any = copy.copy(model)
    twin.config, twin.hf_quantizer = copy.deepcopy(model.config), SavingQuantizer()
    return twin
