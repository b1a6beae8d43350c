"""Cuts and joins `QuantLinear` layers: their weights by `regroup`, their biases and inputs here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ck._nn import regroup
from torch_ck._nn.linear import QuantLinear, linear_like


def output_shard(layer: QuantLinear, start: int, width: int) -> QuantLinear:
    """The layer that computes `width` outputs from `start` on."""
    bias = None if layer.bias is None else layer.bias[start : start + width]
    return linear_like(layer, regroup.row_range(layer.quantized_weight(), start, width), bias)


def select_outputs(layer: QuantLinear, rows: Tensor) -> QuantLinear:
    """The layer that computes these outputs, in this order."""
    bias = None if layer.bias is None else layer.bias[rows]
    return linear_like(layer, regroup.selected_rows(layer.quantized_weight(), rows), bias)


def halves(layer: QuantLinear) -> list[QuantLinear]:
    width = layer.out_features // 2
    return [output_shard(layer, start, width) for start in (0, width)]


def input_shard(layer: QuantLinear, start: int, width: int, unit: int) -> QuantLinear:
    """The layer on a `regroup.column_range` of the weight. The first adds the bias."""
    weight = regroup.column_range(layer.quantized_weight(), start, width, unit)
    changes = {}
    if layer.activations != "none":
        rows, group = layer.input_block_size
        changes["input_block_size"] = (rows, regroup.group_within(group, unit))
    return linear_like(layer, weight, None if start else layer.bias, **changes)


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return torch.equal(left, right)
    return type(left) is type(right) and left == right


def obstacle_to_merging(layers: Sequence[QuantLinear]) -> str | None:
    """The first attribute in which the layers differ and a merged one could not."""
    names = ["in_features", "weight_format", "activations", "input_scale", "input_order"]
    if layers[0].activations != "none":
        names += ["input_block_size", "input_scale_dtype"]
    for name in names:
        if not all(_same(getattr(layer, name), getattr(layers[0], name)) for layer in layers):
            return name
    return None


def filled_biases(biases: Sequence[Tensor | None], widths: Sequence[int]) -> list[Tensor]:
    """Zeros stand in for the missing ones. The list is empty if all are missing."""
    like = next((bias for bias in biases if bias is not None), None)
    if like is None:
        return []
    return [like.new_zeros(n) if b is None else b for b, n in zip(biases, widths, strict=True)]


def merge_linears(layers: Sequence[QuantLinear]) -> QuantLinear:
    """Joins layers that share an input into one whose output is theirs, side by side.

    Their weight scales may differ in value and blocking, and a part may end inside a block.

    Raises:
        ValueError: If the layers differ in their weight format or in how they treat the input.
    """
    if not layers or not all(isinstance(layer, QuantLinear) for layer in layers):
        raise ValueError("expected one QuantLinear or more")
    if name := obstacle_to_merging(layers):
        raise ValueError(f"the layers differ in {name}; expected the same")
    weight = regroup.merged([layer.quantized_weight() for layer in layers])
    biases = filled_biases([x.bias for x in layers], [x.out_features for x in layers])
    bias = torch.cat(biases) if biases else None
    is_invariant = any(layer.batch_invariant for layer in layers)
    return linear_like(layers[0], weight, bias, batch_invariant=is_invariant)
