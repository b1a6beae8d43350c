"""Which share of each of a Transformers model's layers a rank keeps."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import distributed, nn

from torch_ck._models.expert_modules import activation_of, is_quantizable
from torch_ck._nn.experts import Expert
from torch_ck._nn.parallel import (
    ColumnParallelLinear,
    Group,
    ParallelExperts,
    RowParallelLinear,
    column_shard,
    equal_share,
)

_STYLES = ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input")
_WHOLE_STYLES = ("replicated", "embedding", "mla_kv_a_proj")


class Sharder:
    """Linear layers follow the model's own plan. Experts are always cut along their width."""

    def __init__(self, model: Any, group: Group) -> None:
        if not distributed.is_initialized():
            raise ValueError("tensor_parallel needs torch.distributed.init_process_group() first")
        self.model, self.group = model, group
        self.ranks = distributed.get_world_size(group)
        plan = model.tp_plan or {}
        self.plan = {key: style for key, style in plan.items() if "experts" not in key.split(".")}
        has_experts = any(map(is_quantizable, model.modules()))
        if not has_experts and not any(s.startswith("rowwise") for s in self.plan.values()):
            raise ValueError(f"{type(model).__name__} has no plan for tensor parallelism")
        for key, style in self.plan.items():
            if style not in _STYLES and not style.startswith(_WHOLE_STYLES):
                raise ValueError(
                    f"the model's plan shards {key} as {style!r}; expected one of {_STYLES}"
                )
        config = model.config.get_text_config()
        # Sharding a tied head would add to the memory that the embedding already takes.
        self.is_tied = getattr(config, "tie_word_embeddings", False)
        self.copies = 1  # of each key-value head
        if any(style == "colwise" and "attn" in key for key, style in self.plan.items()):
            equal_share(getattr(config, "num_attention_heads", 0), "num_attention_heads", group)
            heads = getattr(config, "num_key_value_heads", None) or 0
            if 0 < heads < self.ranks and self.ranks % heads == 0 and self._can_copy_heads():
                self.copies = self.ranks // heads
            else:
                equal_share(heads, "num_key_value_heads", group)

    def _style_of(self, name: str) -> str:
        return next((style for key, style in self.plan.items() if fnmatchcase(name, key)), "")

    def _can_copy_heads(self) -> bool:
        attentions = [
            module
            for name, module in self.model.named_modules()
            if self._style_of(f"{name}.k_proj") == "colwise" and hasattr(module, "k_proj")
        ]
        return bool(attentions) and all(hasattr(m, "num_key_value_groups") for m in attentions)

    def linear(self, name: str, layer: Any) -> nn.Module:
        style = self._style_of(name)
        is_uneven = style.endswith("output") and layer.out_features % self.ranks
        if style not in _STYLES or is_uneven or (self.is_tied and name == "lm_head"):
            return layer
        parent, _, part = name.rpartition(".")
        if self.copies > 1 and style == "colwise" and part in ("k_proj", "v_proj"):
            if part == "k_proj":
                self.model.get_submodule(parent).num_key_value_groups //= self.copies
            head = distributed.get_rank(self.group) // self.copies
            return column_shard(layer, head, layer.out_features * self.copies // self.ranks)
        try:
            if style.startswith("colwise"):
                return ColumnParallelLinear(layer, self.group, gather_output=style != "colwise")
            return RowParallelLinear(layer, self.group, split_input=style != "rowwise")
        except ValueError as error:
            raise ValueError(f"cannot shard {name}: {error}") from error

    def experts(self, module: Any, experts: Sequence[Expert]) -> ParallelExperts:
        is_interleaved = module.has_gate and not module.is_concatenated
        return ParallelExperts(experts, activation_of(module), self.group, is_interleaved)
