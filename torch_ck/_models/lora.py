"""Lets PEFT put LoRA adapters on quantized layers."""

import sys
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

from torch_ck._nn.experts import QuantExperts
from torch_ck._nn.linear import QuantLinear

_PEFT_MODULE = "peft.tuners.lora.model"


def _require_no_experts(model: nn.Module, config: Any) -> None:
    """PEFT would find no such parameters, and run the adapter without them."""
    for name, module in model.named_modules():
        for target in getattr(config, "target_parameters", None) or ():
            holder = f".{target}".rpartition(".")[0]
            is_stack = target.endswith(("gate_up_proj", "up_proj", "down_proj"))
            if isinstance(module, QuantExperts) and is_stack and holder in f".{name}":
                raise ValueError(
                    f"the adapter targets {target} of the quantized experts {name}. Merge it "
                    "before quantizing, or name the experts in skip"
                )


def _extend(module: Any) -> None:
    """PEFT takes custom layers only from each config, and an adapter's config comes from a file."""
    inject = module.LoraModel.inject_adapter
    if getattr(inject, "knows_torch_ck", False):
        return

    @wraps(inject)
    def inject_any(
        tuner: Any, model: nn.Module, adapter_name: str, *more: Any, **options: Any
    ) -> Any:
        config = tuner.peft_config[adapter_name]
        _require_no_experts(model, config)
        is_quantized = any(isinstance(layer, QuantLinear) for layer in model.modules())
        if is_quantized and QuantLinear not in (config._custom_modules or ()):
            from torch_ck._models.lora_layer import QuantLoraLinear

            config._register_custom_module({QuantLinear: QuantLoraLinear})
        result = inject(tuner, model, adapter_name, *more, **options)
        _require_no_experts(model, config)  # older adapters get such targets only as they go in
        return result

    inject_any.knows_torch_ck = True  # type: ignore[attr-defined]
    module.LoraModel.inject_adapter = inject_any


class _WhenImported:
    """Importing PEFT takes seconds, so that is left to those who use it."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _PEFT_MODULE else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_extend(module: Any) -> None:
                execute(module)
                _extend(module)

            spec.loader.exec_module = execute_and_extend
        return spec


def register() -> None:
    if _PEFT_MODULE in sys.modules:
        _extend(sys.modules[_PEFT_MODULE])
    elif _WhenImported not in sys.meta_path:
        sys.meta_path.insert(0, _WhenImported)
