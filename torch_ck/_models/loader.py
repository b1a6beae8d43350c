"""Streams a checkpoint into a Transformers model that starts without weights."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.layers import StoredLayer, read_layer
from torch_ck._checkpoint.settings import Recipe, recipe_finder
from torch_ck._models import expert_modules, swap
from torch_ck._models.saver import empty_model
from torch_ck._models.sharding import Sharder
from torch_ck._models.stored_experts import EXPERT_LAYER, StoredExperts
from torch_ck._nn.experts import Expert, LazyExperts, QuantExperts
from torch_ck._nn.linear import quantize_layer
from torch_ck._nn.schemes import Activations
from torch_ck._nn.stack import UnlikeExperts
from torch_ck._ops.formats import FLOAT_DTYPES

# Leftovers of older Transformers releases, and scales of a key-value cache that stays 16-bit.
_HARMLESS_KEYS = (r"position_ids$", r"inv_freq$", r"\.(masked_)?bias$", r"\.(k|v|q|kv|prob)_scale$")


def _compute_buffers(model: Any) -> None:
    """Fills the buffers that files omit, such as rotary tables, the way Transformers does."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, part = name.rpartition(".")
            setattr(model.get_submodule(owner), part, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # costs nothing for the parameters, which are still empty


def _model_for(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    for part in (config, getattr(config, "text_config", None)):
        if hasattr(part, "quantization_config"):
            delattr(part, "quantization_config")
    model_type = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", None)
    if not (isinstance(model_type, type) and issubclass(model_type, transformers.PreTrainedModel)):
        model_type = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model_type is None:
        raise ValueError(
            f"{checkpoint.folder / 'config.json'}: architectures is {config.architectures}; "
            "expected a class of Transformers"
        )
    dtype = dtype or (config.dtype if config.dtype in FLOAT_DTYPES else torch.bfloat16)
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype is {dtype}; expected bfloat16, float16 or float32")
    model = empty_model(model_type, config, dtype)
    _compute_buffers(model)
    return model


def _keys_by_module(model: Any, checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
    """For each module's name, its tensors' keys in the file, which may use older names."""
    transforms = get_model_conversion_mapping(model)
    renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    modules = dict(model.named_modules(remove_duplicate=False))
    experts = {name for name, module in modules.items() if expert_modules.is_experts(module)}
    prefix, state = f"{model.base_model_prefix}.", model.state_dict().keys()

    def holder_of(owner: str) -> str:
        """The module of the model. In files, each expert may have layers of its own."""
        layer = EXPERT_LAYER.fullmatch(owner)
        holders = (layer[1] if layer else None, owner.rpartition(".")[0])
        return next((name for name in holders if name in experts), None) or owner

    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in checkpoint.files:
        renamed, _ = rename_source_key(key, renamings, [])
        if key in state and renamed not in state:  # a pattern for older names caught a current one
            renamed = key
        owner, _, part = renamed.rpartition(".")
        candidates = (owner, prefix + owner, owner.removeprefix(prefix))
        owner = next((name for name in candidates if holder_of(name) in modules), owner)
        converted, conversion = rename_source_key(key, renamings, converters)
        # StoredExperts stacks and transposes. A layer of a mixture may also be one the model lacks.
        is_stacking = EXPERT_LAYER.fullmatch(owner) or (owner in experts and converted == renamed)
        if conversion is not None and not is_stacking:
            raise checkpoint.error(key, "must be split or joined to fit the model; not supported")
        keys[owner][part] = key
    return dict(keys)


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype | None,
        scheme: str | None,
        skip: str | Iterable[str],
        activations: Activations | None,
    ) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.scheme, self.activations = scheme, activations
        self.settings = checkpoint.quantization_settings()
        if self.settings and (scheme or activations not in (None, "none")):
            raise ValueError(
                f"{checkpoint.folder} is already quantized, and is never requantized; expected "
                "scheme=None, and activations=None or 'none'"
            )
        if not self.settings and not scheme:
            raise ValueError(
                f"{checkpoint.folder} is not quantized; expected a scheme, such as 'fp8-block'"
            )
        self.model = _model_for(checkpoint, dtype)
        self.keys = _keys_by_module(self.model, checkpoint)
        skip = [skip] if isinstance(skip, str) else list(skip)
        self.to_quantize = set(swap.layers_to_quantize(self.model, skip) if scheme else ())
        if scheme and not self.to_quantize:
            raise ValueError(f"{checkpoint.folder} has no plain nn.Linear to quantize outside skip")
        if scheme:
            swap.warn_of_other_experts(self.model, skip, stacklevel=3)
        self.unread = set(checkpoint.files)

        # Files hold a tied parameter under only one of its names.
        self.names_of: dict[int, list[str]] = defaultdict(list)
        self.empty_state = self.model.state_dict(keep_vars=True)
        for name, tensor in self.empty_state.items():
            self.names_of[id(tensor)].append(name)
        self.loaded: dict[int, Tensor] = {}

    def load(self, sharder: Sharder | None, progress: bool) -> Any:
        owners = list(dict.fromkeys(name.rpartition(".")[0] for name in self.empty_state))
        for name in swap.with_progress(owners, "Loading", progress):
            module = self.model.get_submodule(name)
            if swap.is_linear(module):
                module = self._linear(name, module)
                self.model.set_submodule(name, sharder.linear(name, module) if sharder else module)
            elif expert_modules.is_experts(module):
                self.model.set_submodule(name, self._experts(name, module, sharder))
            else:
                self._fill(name, module)
                continue
            swap.release_freed_memory()
        ignored = [*_HARMLESS_KEYS, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        if unused := sorted(k for k in self.unread if not any(re.search(p, k) for p in ignored)):
            warnings.warn(
                f"the model has no place for {len(unused)} stored tensors, such as {unused[0]}",
                stacklevel=3,
            )
        if (
            self.model.can_generate()
            and (self.checkpoint.folder / "generation_config.json").exists()
        ):
            settings = transformers.GenerationConfig.from_pretrained(self.checkpoint.folder)
            self.model.generation_config = settings
        return self.model.to(self.device).eval()

    def _key_of(self, name: str) -> str | None:
        owner, _, part = name.rpartition(".")
        return self.keys.get(owner, {}).get(part)

    def _read(self, name: str) -> Tensor:
        """An unquantized tensor of the model, still backed by the file."""
        empty = self.empty_state[name]
        key = next(filter(None, map(self._key_of, [name, *self.names_of[id(empty)]])), None)
        if key is None:
            if name.rpartition(".")[0] in expert_modules.other_experts(self.model):
                raise self.checkpoint.error(name, "is missing; such experts load only unquantized")
            raise self.checkpoint.error(name, "is missing")
        self.unread.discard(key)
        tensor = self.checkpoint.read(key)
        if empty.is_floating_point() and tensor.dtype not in (*FLOAT_DTYPES, torch.float64):
            raise self.checkpoint.error(key, f"has dtype {tensor.dtype}, outside a linear layer")
        if tensor.shape != empty.shape:
            cause = f"has shape {list(tensor.shape)}; expected {list(empty.shape)}"
            raise self.checkpoint.error(key, cause)
        return tensor

    def _dtype_of(self, name: str) -> torch.dtype:
        dtype = self.empty_state[name].dtype
        wide = list(self.model._keep_in_fp32_modules_strict or ())
        wide += (self.model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        return torch.float32 if dtype.is_floating_point and swap.matches(name, wide) else dtype

    def _fill(self, owner: str, module: nn.Module, filled: Sequence[str] = ()) -> None:
        for part in [*module._parameters, *module._buffers]:
            name = f"{owner}.{part}" if owner else part
            if part in filled or (empty := self.empty_state.get(name)) is None:
                continue
            tied = self.loaded.get(id(empty))
            if tied is None or self._key_of(name) in self.unread:
                tensor = self._read(name).to(self.device, self._dtype_of(name), copy=True)
                # A file may hold a tied pair twice, or hold two that differ after all.
                if tied is None or not torch.equal(tied, tensor):
                    is_parameter = isinstance(empty, nn.Parameter)
                    tied = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            if len(self.names_of[id(empty)]) > 1:
                self.loaded.setdefault(id(empty), tied)
            setattr(module, part, tied)

    def _recipe(self, names: Sequence[str]) -> Recipe:
        """`names` are a layer's, in the model and in the file."""
        try:
            if not self.settings:
                raise ValueError("there is no quantization_config")
            return recipe_finder(self.settings, self.activations == "none")(names)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"the setting {error} is missing" if isinstance(error, KeyError) else error
            config = self.checkpoint.folder / "config.json"
            raise ValueError(f"{config}: cannot load {names[-1]}: {cause}") from error

    def _linear(self, name: str, module: nn.Module) -> nn.Module:
        keys = self.keys.get(name)
        stored = StoredLayer(self.checkpoint, keys, self.device) if keys else None
        is_stored_quantized = stored is not None and stored.is_quantized
        if is_stored_quantized or name in self.to_quantize:
            n, k = swap.weight_of(module).shape
            dtype = self._dtype_of(f"{name}.weight")
            bias = None
            if getattr(module, "bias", None) is not None:
                bias = self._read(f"{name}.bias").to(dtype)
            elif stored:
                bias = stored.read_bias(n, dtype, is_expected=False)
            if stored and is_stored_quantized:
                module = read_layer(stored, self._recipe([name, stored.name]), n, k, bias)
            else:
                weight = self._read(f"{name}.weight").to(self.device, dtype)
                weight = weight.T if swap.is_transposed_linear(module) else weight
                swap.check_layer(name, module, str(self.scheme), self.activations)
                module = quantize_layer(weight, bias, str(self.scheme), self.activations)
        else:
            self._fill(name, module)
        if stored:
            stored.unread -= {"weight", "bias"}
            stored.require_all_read()
            self.unread -= set(stored.keys.values())
        return module

    def _experts(self, name: str, module: Any, sharder: Sharder | None) -> nn.Module:
        stored = StoredExperts(self.checkpoint, self.keys, name, module, self.device)

        def quantized_now(index: int) -> Expert:
            return expert_modules.quantize_expert(
                module, stored.plain(index), str(self.scheme), self.activations
            )

        if stored.is_quantized and not expert_modules.is_quantizable(module):
            raise self.checkpoint.error(min(stored.used), "belongs to experts of an unknown kind")
        if stored.is_quantized:
            make = partial(stored.quantized, self._recipe)
            module = self._stack(name, module, LazyExperts(stored.count, make), sharder)
        elif name in self.to_quantize:
            swap.check_layer(name, module, str(self.scheme), self.activations)
            module = self._stack(name, module, LazyExperts(stored.count, quantized_now), sharder)
        else:
            self._fill(name, module, filled=stored.fill_module())
        self.unread -= stored.used
        return module

    def _stack(
        self, name: str, module: Any, experts: LazyExperts, sharder: Sharder | None
    ) -> QuantExperts:
        try:
            if sharder:
                return sharder.experts(module, experts)
            return QuantExperts(experts, expert_modules.activation_of(module))
        except UnlikeExperts as error:
            raise self.checkpoint.error(name, f"cannot be stacked: {error}") from error
