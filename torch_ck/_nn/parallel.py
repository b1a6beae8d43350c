"""Tensor parallelism on `torch.distributed`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed, nn

from torch_ck._nn.experts import Expert, LazyExperts, QuantExperts, weighted_sum
from torch_ck._nn.layer import QuantLayer, require_width
from torch_ck._nn.layer_parts import halves, input_shard, output_shard, select_outputs
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.stack import Routing
from torch_ck._ops.formats import SMALLEST_GROUP
from torch_ck._ops.moe import QUANT_MOE_OUT

Group: TypeAlias = "distributed.ProcessGroup | None"


def equal_share(size: int, what: str, group: Group) -> int:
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


def column_shard(layer: QuantLinear | nn.Linear, index: int, width: int) -> QuantLinear | nn.Linear:
    if isinstance(layer, QuantLinear):
        return output_shard(layer, index * width, width)
    bias = None if layer.bias is None else layer.bias.split(width)[index]
    return _plain_linear(layer.weight.split(width)[index], bias)


class _SharedScales(nn.Module):
    """Makes the ranks agree on the scale of each group of the input that spans several of them."""

    groups: Tensor | None  # for each of the shard's input groups, the whole layer's group

    def __init__(self, layer: QuantLayer, shard: QuantLayer, start: int, group: Group) -> None:
        super().__init__()
        self.group, groups, width = group, None, shard.in_features
        size, local_size = (
            x.in_features if x.input_block_size[1] == -1 else x.input_block_size[1]
            for x in (layer, shard)
        )
        if layer.activations != "none" and layer.input_scale is None and size != local_size:
            first = torch.arange(0, width, local_size, device=layer.weight.device)
            groups = (start + first) // size
            self.group_count = -(-layer.in_features // size)
        self.register_buffer("groups", groups, persistent=False)

    def forward(self, shard: QuantLayer, x: Tensor) -> Tensor | None:
        groups = self.groups
        if groups is None or x.numel() == 0:
            return shard.input_scale
        local = x.detach().abs().unflatten(-1, (len(groups), -1)).amax(-1).float()
        largest = local.new_zeros((*local.shape[:-1], self.group_count))
        largest.scatter_reduce_(-1, groups.expand_as(local), local, "amax")
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, self.group)
        return shard._input_scales_for(largest[..., groups])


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
        width = equal_share(layer.out_features, "outputs", group)
        self.shard = column_shard(layer, distributed.get_rank(group), width)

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

    input_order: Tensor | None

    def __init__(
        self, layer: QuantLinear | nn.Linear, group: Group = None, *, split_input: bool = False
    ) -> None:
        super().__init__()
        self.group, self.split_input = group, split_input
        rank, width = distributed.get_rank(group), equal_share(layer.in_features, "inputs", group)
        self.start, self.width = rank * width, width
        self.input_width = layer.in_features if split_input else width
        self.shard: QuantLinear | nn.Linear
        if isinstance(layer, QuantLinear):
            self.shard = input_shard(layer, self.start, width, width)
            self.shared_scales = _SharedScales(layer, self.shard, self.start, group)
        else:
            bias = layer.bias if rank == 0 else None
            self.shard = _plain_linear(layer.weight.split(width, dim=1)[rank], bias)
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
            scale = self.shared_scales(shard, x)
            blocks = shard._input_blocks if scale is None else (1, shard.input_block_size[1])
            a, a_scale = shard._quantize_input(x, blocks, scale)
            total = shard._multiply(a, a_scale, torch.float32)
        else:
            total = shard(x).detach().float()
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)


def _expert_span(size: int, group: Group) -> tuple[int, int, int]:
    """This rank's start and width, and the unit in which the features are dealt out."""
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    # Equal shares of gpt-oss's 2880 on 8 ranks would need groups smaller than the op's smallest.
    units = (2 * SMALLEST_GROUP, SMALLEST_GROUP) if size % (ranks * SMALLEST_GROUP) else ()
    unit = next((unit for unit in units if size % unit == 0 and size >= ranks * unit), None)
    unit = unit or equal_share(size, "inner features", group)
    start, end = (index * (size // unit) // ranks * unit for index in (rank, rank + 1))
    return start, end - start, unit


def _expert_shard(
    expert: Expert, start: int, width: int, unit: int, is_interleaved: bool
) -> Expert:
    *firsts, down = expert
    if not is_interleaved and firsts[0].out_features != down.in_features:
        firsts = halves(firsts[0])
    step = 2 if is_interleaved else 1
    if down.input_order is None:
        firsts = [output_shard(layer, step * start, step * width) for layer in firsts]
    else:
        # A rank computes the very features that its sorted columns need, so none are exchanged.
        features = down.input_order[start : start + width]
        rows = (step * features[:, None] + torch.arange(step, device=features.device)).flatten()
        firsts = [select_outputs(layer, rows) for layer in firsts]
    return [*firsts, input_shard(down, start, width, unit)]


class ParallelExperts(QuantExperts):
    """This rank's share of every expert's width. Every rank returns the whole result."""

    def __init__(
        self,
        experts: Sequence[Expert],
        activation: Callable[[Tensor], Tensor],
        group: Group,
        is_interleaved: bool,
    ) -> None:
        down = experts[0][-1]
        span = _expert_span(down.in_features, group)
        shards = LazyExperts(
            len(experts), lambda index: _expert_shard(experts[index], *span, is_interleaved)
        )
        super().__init__(shards, activation)
        self.group = group
        self.shared_scales = _SharedScales(down, self.down_proj, span[0], group)

    def _moe_keywords(self) -> dict[str, Any] | None:
        # Ranks that share an input scale must talk between the two products.
        return super()._moe_keywords() if self.shared_scales.groups is None else None

    def _run_op(self, **arguments: Any) -> Tensor:
        x = arguments["x"]
        total = x.new_empty(x.shape, dtype=torch.float32)
        QUANT_MOE_OUT(total, **arguments)
        distributed.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def _combine(self, inner: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        down = self.down_proj
        a, a_scale = down._quantize_pairs(inner, routing, self.shared_scales(down, inner))
        rows = down._multiply(a, a_scale, routing, torch.float32)
        total = weighted_sum(rows, routing, weights, self.batch_invariant)
        distributed.all_reduce(total, group=self.group)
        return total
