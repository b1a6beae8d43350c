"""Lays out quantized experts the way Transformers reads them for the model's architecture."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from torch_ck._checkpoint import standard
from torch_ck._checkpoint.settings import Settings
from torch_ck._models.expert_modules import (
    LAYER_NAMES,
    is_experts,
    stack_names,
    takes_every_token,
    with_common_interface,
)
from torch_ck._nn.experts import Expert, QuantExperts
from torch_ck._nn.parallel import ParallelExperts
from torch_ck._ops.formats import as_integers


def _layer_names(model: Any, name: str) -> tuple[str, ...] | None:
    """What Transformers calls each expert's layers in files, or None if it wants stacks."""
    converters = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightConverter)]
    for names in LAYER_NAMES:
        if rename_source_key(f"{name}.0.{names[0]}.weight", [], converters)[1]:
            return names
    return None


class ExpertsWriter:
    def __init__(self, empty_model: Any, name: str, experts: QuantExperts) -> None:
        self.name, self.experts = name, experts
        modules: Any = dict(empty_model.named_modules())
        self.is_llama4 = takes_every_token(modules.get(name.removesuffix(".routed")))
        self.module = with_common_interface(modules.get(name.removesuffix(".routed")))
        if isinstance(experts, ParallelExperts) or not is_experts(self.module):
            raise self._error("is sharded or not part of the architecture")
        self.is_gpt_oss = empty_model.config.model_type == "gpt_oss"
        self.layer_names = LAYER_NAMES[0] if self.is_llama4 else _layer_names(empty_model, name)
        self.first_expert = next(self._each_expert())
        for layer in self.first_expert:
            if cause := standard.obstacle_to_saving(layer):
                raise self._error(cause)
            if layer.bias is not None and not self.is_gpt_oss:
                raise self._error("has biases")
        if not self.layer_names and not self.is_gpt_oss and self.module.is_transposed:
            raise self._error("is stored transposed")

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self.name} {cause}, and Transformers reads no such quantized experts")

    def _each_expert(self) -> Iterator[Expert]:
        return self.experts._unstacked(split=self.module.is_concatenated)

    def require_mxfp4(self, others: list[str]) -> None:
        kinds = {
            (x.weight_format, x.block_size, x.weight_scale.dtype, x.activations, x.in_features % 32)
            for x in self.first_expert
        }
        if others or kinds != {("fp4", (1, 32), torch.uint8, "none", 0)}:
            raise ValueError(
                "Transformers reads gpt-oss only with MXFP4 experts and nothing else quantized; "
                "expected the scheme mxfp4, with self_attn and lm_head in skip"
            )

    def compressed_groups(self) -> list[Settings]:
        if not self.layer_names:
            raise self._error("is stored stacked but is not in the scheme fp8-block")
        groups = [standard.compressed_group(layer, is_expert=True) for layer in self.first_expert]
        for weights in (group["weights"] for group in groups):
            is_fp8 = (weights["type"], weights["num_bits"]) == ("float", 8)
            read = ("tensor", "channel") if is_fp8 else ("tensor", "channel", "group", "block")
            if not self.is_llama4 and not (weights["symmetric"] and weights["strategy"] in read):
                warnings.warn(
                    "Transformers' own reader drops the zero points, outer scales and groups of "
                    "FP8 of experts. Load this checkpoint with torch_ck.from_pretrained",
                    stacklevel=1,
                )
        return groups

    def to_standard(
        self, block_fp8: Settings | None, _: Any, state: dict[str, Tensor], prefix: str, __: Any
    ) -> None:
        """A state-dict hook, which replaces the stacks with the file's tensors on the CPU."""
        for key in [key for key in state if key.startswith(prefix)]:
            del state[key]
        prefix = prefix.removesuffix("routed.")
        stored = [self._tensors_of(expert, block_fp8) for expert in self._each_expert()]
        if self.layer_names:
            for index, expert in enumerate(stored):
                for layer, tensors in zip(self.layer_names, expert, strict=True):
                    state.update({f"{prefix}{index}.{layer}.{k}": t for k, t in tensors.items()})
            return
        for stack, layers in zip(
            stack_names(self.module), (slice(-1), slice(-1, None)), strict=True
        ):
            for suffix, example in stored[0][layers][0].items():
                parts = [
                    as_integers(layer[suffix]) for expert in stored for layer in expert[layers]
                ]
                joined = torch.cat(parts).unflatten(0, (len(stored), -1)).view(example.dtype)
                state[prefix + stack + suffix.removeprefix("weight")] = joined

    def _tensors_of(self, expert: Expert, block_fp8: Settings | None) -> list[dict[str, Tensor]]:
        if [x.block_size for x in expert] != [x.block_size for x in self.first_expert]:
            raise self._error("has scales in blocks of several sizes")
        states = [layer.state_dict() for layer in expert]
        if not self.is_gpt_oss:
            return [
                standard.standard_tensors(layer, state, block_fp8, is_expert=True)
                for layer, state in zip(expert, states, strict=True)
            ]
        return [
            {
                "_blocks": state["weight"].unflatten(1, (-1, 16)).cpu(),
                "_scales": state["weight_scale"].cpu(),
                "_bias": state["bias"].cpu(),
            }
            for state in states
        ]
