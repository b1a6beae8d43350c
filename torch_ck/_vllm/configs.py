"""Subclasses of vLLM's quantization configs, which give each layer to torch_ck if it can run it."""

import re
from dataclasses import replace
from functools import cache
from importlib import metadata
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import (
    get_quantization_config,
    register_quantization_config,
)
from vllm.platforms import current_platform

from torch_ck._ops.functions import quantize
from torch_ck._vllm import seams
from torch_ck._vllm.formats import Format, Unsupported, format_of
from torch_ck._vllm.methods import ExpertsMethod, LinearMethod, logger

_NAMES: tuple[str, ...] = ("fp8", "compressed-tensors", "mxfp4", "gpt_oss_mxfp4")
_NAMES += ("gptq", "auto_gptq", "gptq_marlin", "awq", "auto_awq", "awq_marlin")
_NAMES += ("modelopt", "modelopt_fp4", "modelopt_mixed")


@cache
def _subclass(mixin: type, base: type) -> type:
    """Keeps the name, by which vLLM's loaders know a class. Workers unpickle it from here."""
    subclass = type(base.__name__, (mixin, base), {"__module__": __name__})
    globals()[base.__name__] = subclass
    return subclass


@cache
def _device_obstacle(device_type: str) -> str | None:
    try:
        quantize(torch.ones(1, 16, device=device_type))
    except RuntimeError:
        return f"this build does not run on the {device_type} device; see `torch-ck info`"
    return None


def _checked_format(method: Any, layer: Any, prefix: str) -> Format:
    config, format = get_current_vllm_config(), format_of(method, layer)
    flag = "moe_backend" if isinstance(layer, RoutedExperts) else "linear_backend"
    if getattr(config.kernel_config, flag) != "auto":
        raise Unsupported(f"--{flag.replace('_', '-')} names them")
    if config.model_config.dtype not in (torch.bfloat16, torch.float16):
        raise Unsupported(f"the model's dtype is {config.model_config.dtype}")
    is_read_directly = not set(prefix.split(".")).isdisjoint(seams.READ_DIRECTLY)
    if is_read_directly or seams.has_kernels_of_its_own(config.model_config):
        raise Unsupported("the model's own code reads its weight")
    if obstacle := _device_obstacle(current_platform.device_type):
        raise Unsupported(obstacle)
    lacks_fp8 = current_platform.is_cuda_alike() and not current_platform.supports_fp8()
    if format.inputs == "fp8" and lacks_fp8:
        format = replace(format, inputs="none", is_static=False, drops_input_format=True)
    if format.drops_input_format and envs.VLLM_STRICT_QUANT_SCHEME:
        raise Unsupported("VLLM_STRICT_QUANT_SCHEME forbids keeping its inputs in 16 bits")
    return format


class _Config:
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        own_method = super().get_quant_method  # type: ignore[misc]
        if not isinstance(layer, LinearBase | RoutedExperts) or seams.is_requantization_source():
            return own_method(layer, prefix)
        # vLLM may have no kernel at all for a format that torch_ck runs.
        with seams.skip_checkpoint_backend_selection():
            method = own_method(layer, prefix)
        if method is None or type(method).__name__.startswith("Unquantized"):
            return own_method(layer, prefix)
        kind = re.sub(r"\.\d+\b", ".*", prefix)  # so that each is reported once

        def leave(reason: str) -> Any:
            logger.info_once("torch_ck leaves %s to vLLM's kernels: %s", kind, reason)
            return own_method(layer, prefix)

        mixin: type = LinearMethod if isinstance(layer, LinearBase) else ExpertsMethod
        try:
            format = _checked_format(method, layer, prefix)
            base: type = type(method)
            taken: Any = object.__new__(_subclass(mixin, base))
            vars(taken).update(vars(method))
            taken.adopt(layer, format, kind, leave)
        except Unsupported as reason:
            return leave(str(reason))
        except (AttributeError, TypeError) as error:
            return leave(f"this version of vLLM differs: {error}")
        return taken


_CONFIGS = {name: _subclass(_Config, get_quantization_config(name)) for name in _NAMES}


def install(setting: str) -> None:
    seams.add_to_compile_key(setting, metadata.version("torch_ck"))
    for name, config in _CONFIGS.items():
        register_quantization_config(name)(config)
