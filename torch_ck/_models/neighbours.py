"""Makes a model's quantized layers known to the libraries that tie, save or adapt it."""

import sys
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from torch_ck._models import lora
from torch_ck._models.callers import savers
from torch_ck._nn.layer import STATE_GUARDS, QuantLayer
from torch_ck._nn.linear import QuantLinear

QUANT_METHOD = "torch_ck"


def pretrained_models(model: nn.Module) -> list[tuple[str, Any]]:
    """The Transformers models within, each with the prefix of its names."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    modules = model.named_modules()
    return [(f"{name}.".removeprefix("."), x) for name, x in modules if isinstance(x, base)]


def untie(model: nn.Module, names: Collection[str]) -> None:
    """Or `tie_weights` would put a plain weight into one of these layers."""
    names = set(names)
    for prefix, part in pretrained_models(model):
        ties = getattr(part, "all_tied_weights_keys", {})
        kept = {
            target: source
            for target, source in ties.items()
            if names.isdisjoint((prefix + key).rpartition(".")[0] for key in (target, source))
        }
        if kept != ties:
            part.all_tied_weights_keys, part._tied_weights_keys = kept, dict(kept)


def _guard_state(layer: QuantLayer, state: dict[str, Tensor], prefix: str) -> None:
    """These libraries would write the codes as weights, and read them back so.

    They offer no hook of their own, and a layer cannot know the models that hold it.
    """
    library, model = next(savers(), ("", None))
    if library == "transformers" and not getattr(model, "_hf_peft_config_loaded", False):
        settings = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
        if getattr(settings, "quant_method", None) != QUANT_METHOD:
            raise ValueError(
                f"{prefix[:-1]} is quantized, but the model that is being saved does not know it. "
                "Save it with torch_ck.save_pretrained(model, folder)"
            )
    elif library in ("diffusers", "sentence_transformers") and isinstance(layer, QuantLinear):
        warnings.warn(
            f"{library} has no format for quantized layers: they are saved dequantized",
            stacklevel=1,
        )
        for name in layer._buffers.keys() - {"bias"}:
            state.pop(prefix + name, None)
        state[prefix + "weight"] = layer.dequantize().cpu()


STATE_GUARDS.append(_guard_state)


def introduce(model: nn.Module) -> None:
    for _, part in pretrained_models(model):
        from torch_ck._models.saver import SavingQuantizer

        is_quantized = any(isinstance(layer, QuantLayer) for layer in part.modules())
        if is_quantized and getattr(part, "hf_quantizer", None) is None:
            part.hf_quantizer = SavingQuantizer()
    lora.register()
