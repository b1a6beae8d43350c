"""Tensor parallelism on `torch.distributed`."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed, nn

from torch_ck._linear import QuantLinear, require_width
from torch_ck._regroup import input_shard, output_shard

Group: TypeAlias = "distributed.ProcessGroup | None"


def _share(size: int, what: str, group: Group) -> int:
    ranks = distributed.get_world_size(group)
    if size % ranks:
        raise ValueError(f"{size} {what} cannot be shared equally by {ranks} ranks")
    return size // ranks


def _plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
    return linear


def _gather(x: Tensor, group: Group) -> Tensor:
    x = x.contiguous()
    parts = [torch.empty_like(x) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(parts, x, group)
    return torch.cat(parts, dim=-1)


class ColumnParallelLinear(nn.Module):
    """This rank's share of a layer's outputs.

    Args:
        layer: The whole layer, the same on every rank. It is not kept.
        group: The process group. None is the default one.
        gather_output: Returns all the outputs on every rank.
    """

    def __init__(
        self, layer: QuantLinear | nn.Linear, group: Group = None, *, gather_output: bool = False
    ) -> None:
        super().__init__()
        self.group, self.gather_output = group, gather_output
        rank, width = distributed.get_rank(group), _share(layer.out_features, "outputs", group)
        self.shard: QuantLinear | nn.Linear
        if isinstance(layer, QuantLinear):
            self.shard = output_shard(layer, rank, width)
        else:
            bias = None if layer.bias is None else layer.bias.split(width)[rank]
            self.shard = _plain_linear(layer.weight.split(width)[rank], bias)

    def forward(self, x: Tensor) -> Tensor:
        return _gather(self.shard(x), self.group) if self.gather_output else self.shard(x)


class RowParallelLinear(nn.Module):
    """This rank's share of a layer's inputs. Every rank returns the whole layer's result.

    Partial sums are added in fp32. Where a group of the input spans several ranks, they first agree
    on its scale, so the input is quantized exactly as in one process.

    Args:
        layer: The whole layer, the same on every rank. It is not kept.
        group: The process group. None is the default one.
        split_input: Takes the whole input, rather than this rank's share of it.
    """

    input_groups: Tensor | None
    input_order: Tensor | None

    def __init__(
        self, layer: QuantLinear | nn.Linear, group: Group = None, *, split_input: bool = False
    ) -> None:
        super().__init__()
        self.group, self.split_input = group, split_input
        rank, width = distributed.get_rank(group), _share(layer.in_features, "inputs", group)
        self.start, self.width = rank * width, width
        self.input_width = layer.in_features if split_input else width
        self.shard: QuantLinear | nn.Linear
        input_groups = None  # for each of the shard's input groups, the whole layer's group
        if isinstance(layer, QuantLinear):
            self.shard = input_shard(layer, rank, width)
            size, local_size = (
                x.in_features if x.input_block_size[1] == -1 else x.input_block_size[1]
                for x in (layer, self.shard)
            )
            if layer.activations != "none" and layer.input_scale is None and size != local_size:
                first = torch.arange(0, width, local_size, device=layer.weight.device)
                input_groups = (self.start + first) // size
                self.group_count = -(-layer.in_features // size)
        else:
            bias = layer.bias if rank == 0 else None
            self.shard = _plain_linear(layer.weight.split(width, dim=1)[rank], bias)
        self.register_buffer("input_groups", input_groups, persistent=False)
        order = layer.input_order if isinstance(layer, QuantLinear) else None
        self.register_buffer(
            "input_order", None if order is None else order.split(width)[rank].clone()
        )

    def forward(self, x: Tensor) -> Tensor:
        shard = self.shard
        require_width(x.shape[-1], self.input_width)
        if self.input_order is not None:
            # Activation order scatters a shard's columns over the whole input.
            x = (x if self.split_input else _gather(x, self.group))[..., self.input_order]
        elif self.split_input:
            x = x[..., self.start : self.start + self.width]
        if isinstance(shard, QuantLinear):
            scale = self._input_scale(shard, x)
            a, a_scale = shard._quantize_input(x, shard.input_block_size, scale)
            total = shard._multiply(a, a_scale, torch.float32)
        else:
            total = shard(x).detach().float()
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def _input_scale(self, shard: QuantLinear, x: Tensor) -> Tensor | None:
        groups = self.input_groups
        if groups is None or x.numel() == 0:
            return shard.input_scale
        local = x.detach().abs().unflatten(-1, (len(groups), -1)).amax(-1).float()
        if shard.input_block_size[0] == -1:
            local = local.amax().reshape(1)
        largest = local.new_zeros((*local.shape[:-1], self.group_count))
        largest.scatter_reduce_(-1, groups.expand_as(local), local, "amax")
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, self.group)
        # A pair of a group's largest magnitude gets the scale that the whole group would.
        pairs = largest[..., groups, None].expand(*local.shape, 2)
        scale = shard._quantize_input(pairs, (1, -1), None)[1]
        return None if scale is None else scale.squeeze(-1)


def sharder_for(model: Any, group: Group) -> Callable[[str, nn.Module], nn.Module]:
    """Shards each layer as the Transformers model's own plan says."""
    if not distributed.is_initialized():
        raise ValueError("tensor_parallel needs torch.distributed.init_process_group() first")
    plan = dict(model.tp_plan or {})
    config = model.config.get_text_config()
    splits_heads = [key for key, style in plan.items() if style == "colwise" and "attn" in key]
    if not any(style.startswith("rowwise") for style in plan.values()):
        raise ValueError(f"{type(model).__name__} has no plan for tensor parallelism")
    known = ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input")
    for key, style in plan.items():
        if style not in known and not style.startswith(("replicated", "embedding")):
            raise ValueError(f"the model's plan shards {key} as {style!r}; expected one of {known}")
    for heads in ("num_attention_heads", "num_key_value_heads") if splits_heads else ():
        _share(getattr(config, heads, None) or 0, heads, group)
    # Sharding a tied head would add to the memory that the embedding already takes.
    is_tied = getattr(config, "tie_word_embeddings", False)

    def shard(name: str, layer: Any) -> nn.Module:
        style = next((style for key, style in plan.items() if fnmatchcase(name, key)), "")
        is_uneven = style.endswith("output") and layer.out_features % distributed.get_world_size(
            group
        )
        if style not in known or is_uneven or (is_tied and name == "lm_head"):
            return layer
        try:
            if style.startswith("colwise"):
                return ColumnParallelLinear(layer, group, gather_output=style != "colwise")
            return RowParallelLinear(layer, group, split_input=style != "rowwise")
        except ValueError as error:
            raise ValueError(f"cannot shard {name}: {error}") from error

    return shard
