"""The quantizer that Transformers calls as it loads a model.

Transformers builds the empty model and loads its ordinary tensors. The layers to be quantized are
hidden from it meanwhile, and are then built one at a time from the files.
"""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming
from transformers.integrations.accelerate import get_device
from transformers.quantizers import register_quantizer
from transformers.utils import logging

from torch_ck._checkpoint import limits
from torch_ck._checkpoint.files import Checkpoint
from torch_ck._models import expert_modules, neighbours, offload
from torch_ck._models.choice import is_linear
from torch_ck._models.config import TorchCkConfig
from torch_ck._models.plan import Plan
from torch_ck._models.progress import Trimmer, with_progress
from torch_ck._models.saver import SavingQuantizer
from torch_ck._models.sharding import Sharder
from torch_ck._models.swap import accept_older_states
from torch_ck._nn.experts import Expert, LazyExperts, QuantExperts
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.parallel import Group

# Stands in for a hidden layer's parameters: a device map weighs it and places it.
_MARKER = "torch_ck_marker"
_DIVERTED = re.compile(r"<torch_ck (\d*)>")


@dataclass
class Request:
    """What `torch_ck.from_pretrained` knows beyond the config. It travels as its attribute."""

    checkpoint: Checkpoint
    device: torch.device | None
    is_sharded: bool
    group: Group
    progress: bool
    has_model: bool = False

    def __deepcopy__(self, _: Any) -> "Request":
        return self


class _Divert(WeightRenaming):
    """Gives the keys that we read names which Transformers finds no place for."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__("<torch_ck>", "<torch_ck>")
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None


class _Supply(WeightConverter):
    """Hands Transformers the tensors that we dequantize or convert, to place, tie and offload."""

    def __init__(self, batches: list[dict[str, Callable[[], Tensor]]]) -> None:
        super().__init__("<torch_ck>", "<torch_ck>", [Concatenate()], force_cpu=True)
        self.batches = batches

    def __deepcopy__(self, _: Any) -> "_Supply":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        found = _DIVERTED.search(source_key)
        if not found or not found[1]:
            return source_key, None
        return next(iter(self.batches[int(found[1])])), self.source_patterns[0]

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        batch = next(batch for batch in self.batches if layer_name in batch)
        return {name: read().contiguous() for name, read in batch.items()}


def _hide(module: nn.Module, dtype: torch.dtype) -> None:
    """The empty weights stay as plain attributes, which the model's initialization may look at."""
    parameters = {name: x for name, x in module._parameters.items() if x is not None}
    module._parameters = {name: x for name, x in module._parameters.items() if x is None}
    vars(module).update(parameters)
    marker = nn.Parameter(torch.empty(1, dtype=dtype, device="meta"), requires_grad=False)
    module.register_parameter(_MARKER, marker)


def _require_matching_request(checkpoint: Checkpoint, config: TorchCkConfig) -> None:
    if checkpoint.settings and (config.scheme or config.activations not in (None, "none")):
        raise ValueError(
            f"{checkpoint.folder} is already quantized, and is never requantized; expected "
            "scheme=None, and activations=None or 'none'"
        )
    if not checkpoint.settings and not config.scheme:
        raise ValueError(
            f"{checkpoint.folder} is not quantized; expected a scheme, such as 'fp8-block'"
        )


@register_quantizer(neighbours.QUANT_METHOD)
class TorchCkQuantizer(SavingQuantizer):
    def __init__(self, quantization_config: TorchCkConfig, **_: Any) -> None:
        super().__init__(quantization_config)
        self.request: Request | None = vars(quantization_config).pop("request", None)

    def update_device_map(self, device_map: Any) -> Any:
        """A map that is made here needs no Accelerate."""
        self.weighs_layers = isinstance(device_map, str)
        device = self.request and self.request.device
        return {"": device} if device else device_map

    def update_attn_implementation(self, config: Any) -> Any:
        """The last hook before the model is built."""
        limits.check_config(vars(config), Path(config.name_or_path, "config.json"))
        return config

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        if model._tp_size or getattr(model.config, "distributed_config", None):
            raise ValueError(
                "expected torch_ck.from_pretrained(..., tensor_parallel=True) to shard"
            )
        if self.request is None:
            files = [Path(file) for file in options.get("checkpoint_files") or ()]
            if not files:
                raise ValueError(
                    "TorchCkConfig loads from files; for a state dict use quantize_model"
                )
            checkpoint = Checkpoint(files[0].parent, files)
            self.request = Request(checkpoint, None, False, None, logging.is_progress_bar_enabled())
        self.request.has_model, self.model = True, model
        _require_matching_request(self.request.checkpoint, self.quantization_config)
        self.sharder = Sharder(model, self.request.group) if self.request.is_sharded else None

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        assert self.request
        model = self.model
        plan = Plan(model, self.request.checkpoint, weight_conversions, self.quantization_config)
        plan.warn()
        self.plan = plan
        neighbours.untie(model, plan.swaps)
        for module in {plan.sources.modules[name] for name in plan.swaps}:
            _hide(module, model.config.dtype)
        self.ignored = {}
        for kind, pattern in (("missing", _MARKER), ("unexpected", _DIVERTED.pattern)):
            attribute = f"_keys_to_ignore_on_load_{kind}"
            self.ignored[attribute] = getattr(model, attribute)
            setattr(model, attribute, {*(self.ignored[attribute] or ()), pattern})

        names: dict[str, str] = {}
        batches: list[dict[str, Callable[[], Tensor]]] = []
        for key, targets in plan.diverted_keys().items():
            names[key] = f"<torch_ck {len(batches) if targets else ''}>"
            batches += [{name: plan.supplied[name] for name in targets}] if targets else []
        return [_Divert(names), _Supply(batches), *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Transformers also reserves this much of a GPU, which would be too much for a shard."""
        swap = self.plan.swaps.get(param_name.removesuffix(f".{_MARKER}"))
        return swap.nbytes if swap and self.weighs_layers else param.element_size()

    def _build(self, name: str, device: torch.device) -> nn.Module:
        swap, sharder, trimmer = self.plan.swaps[name], self.sharder, self.trimmer
        made = swap.build(device)
        if isinstance(made, QuantLinear):
            trimmer.count(2 * swap.nbytes)
            return sharder.linear(name, made) if sharder else made

        def expert(index: int) -> Expert:
            trimmer.count(2 * swap.nbytes // len(made))
            return made[index]

        module, built = self.plan.sources.experts[name], LazyExperts(len(made), expert)
        if sharder:
            experts: QuantExperts = sharder.experts(module, built)
        else:
            experts = QuantExperts(built, expert_modules.activation_of(module))
        is_routed = not expert_modules.takes_every_token(module)
        return experts if is_routed else expert_modules.EveryTokenExperts(experts)

    def _place(self, name: str, hidden: Any) -> nn.Module:
        hook = getattr(hidden, "_hf_hook", None)
        if hook is None:
            return self._build(name, getattr(hidden, _MARKER).device)
        hooks = getattr(hook, "hooks", [hook])
        device = torch.device(
            next(x.execution_device for x in hooks if x.execution_device is not None)
        )
        layer = self._build(name, device)
        home = get_device(self.model.hf_device_map, f"{name}.{_MARKER}")
        if home == "disk":
            warnings.warn(
                "quantized layers that are mapped to disk stay in host memory", stacklevel=1
            )
        is_offloaded = home in ("cpu", "disk") and device.type != "cpu"
        offload.run_on(layer, device, is_offloaded)
        return layer.cpu() if is_offloaded else layer

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        assert self.request
        plan, config = self.plan, self.quantization_config
        if self.sharder:
            for name in [
                x
                for x in plan.sources.modules
                if x not in plan.swaps and is_linear(plan.sources.modules[x])
            ]:
                model.set_submodule(name, self.sharder.linear(name, plan.sources.modules.pop(name)))
        built: dict[
            nn.Module, nn.Module
        ] = {}  # a layer that is used in several places stays shared
        self.trimmer = Trimmer(2 * sum(swap.nbytes for swap in plan.swaps.values()))
        for name in with_progress(plan.swaps, "Loading quantized layers", self.request.progress):
            if (hidden := plan.sources.modules[name]) not in built:
                built[hidden] = self._place(name, hidden).eval()
            model.set_submodule(name, built[hidden])
        if plan.choice:
            accept_older_states(model, plan.choice, config.scheme, config.activations)

        vars(model).update(self.ignored, _weight_conversions=None)
        model.hf_quantizer = SavingQuantizer(config)
        neighbours.introduce(model)
        # Transformers' own references to this object must not keep the model or its files.
        vars(plan).clear()
        del self.plan, self.model, self.request, self.sharder, self.trimmer
        return model
