"""All that the plugin takes from vLLM beyond its public interface for quantization methods.

A name that another version lacks fails this import, and the plugin then stays off.
"""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization.online.requantization import (
    is_requantization_source,
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.utils import is_weights_pre_processed, refill_derived, replace_parameter

__all__ = [
    "is_requantization_source",
    "is_weights_pre_processed",
    "refill_derived",
    "replace_parameter",
    "skip_checkpoint_backend_selection",
]

# vLLM's models multiply by these layers' weights themselves.
READ_DIRECTLY = ("kv_b_proj", "indexer")


def add_to_compile_key(name: str, value: str) -> None:
    envs.environment_variables[name] = lambda: value


def rename_backend(method: Any, layer: Any) -> None:
    """vLLM's table of backends names the idle kernel that a method holds, or its `experts_cls`."""
    holder = getattr(layer, "scheme", None) or method
    for name, value in list(vars(holder).items()):
        if type(value).__module__.startswith("vllm.model_executor.kernels"):
            setattr(holder, name, None)
    holder.experts_cls = type("torch_ck", (getattr(holder, "experts_cls", None) or object,), {})


def has_kernels_of_its_own(model_config: Any) -> bool:
    """The models in `vllm.models` hand raw weights to kernels that are written for them."""
    model_class, _ = get_model_architecture(model_config)
    return any(base.__module__.startswith("vllm.models.") for base in model_class.__mro__)


def experts_obstacle(layer: Any) -> str | None:
    """What a layer of experts is set up to do that only vLLM's own classes can."""
    moe = layer.moe_config
    obstacles = {
        "LoRA on experts": moe.is_lora_enabled,
        "data parallelism": moe.moe_parallel_config.dp_size > 1,
        "the balancing of experts": moe.moe_parallel_config.enable_eplb,
        "fused shared experts": layer.expert_map_manager.num_fused_shared_experts,
    }
    return next((f"{name} needs them" for name, holds in obstacles.items() if holds), None)
