"""Cuts and joins quantized layers exactly. Scale grids are refined; nothing is requantized."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.linear import QuantLinear
from torch_ck._ops.formats import (
    INT4_DEFAULT_ZERO,
    SMALLEST_GROUP,
    as_integers,
    block_count,
    decode_scale,
)

Block = tuple[int, int]

_GRIDS = ("weight_scale", "weight_zero")


def refine(
    grid: Tensor, shape: tuple[int, int], old: Block, new: Block, start: tuple[int, int] = (0, 0)
) -> Tensor:
    """The grid for the window of `shape` at `start`. Each `new` block lies in one `old` one."""
    bits = as_integers(grid)
    for axis in (0, 1):
        blocks = torch.arange(block_count(shape[axis], new[axis]), device=grid.device)
        first = start[axis] + blocks * max(new[axis], 1)
        bits = bits.index_select(axis, first * 0 if old[axis] == -1 else first // old[axis])
    return bits.view(grid.dtype)


def _arguments_of(layer: QuantLayer, tensors: dict[str, Any] | None = None) -> dict[str, Any]:
    """What would construct the layer again, or one like it on other plain `tensors`."""
    arguments: dict[str, Any] = dict.fromkeys(layer._buffers) | (tensors or layer.state_dict())
    if layer.weight_format == "fp4":
        arguments["weight"] = arguments["weight"].view(torch.float4_e2m1fn_x2)
    for name in ("block_size", "activations", "input_block_size", "input_scale_dtype"):
        arguments[name] = getattr(layer, name)
    if layer.activations == "none":
        arguments["input_block_size"] = None
    return arguments


def layer_from(like: QuantLayer, tensors: dict[str, Any]) -> QuantLinear:
    return QuantLinear(**_arguments_of(like, tensors))


def _regrid(arguments: dict[str, Any], shape: Block, new: Block, start: Block = (0, 0)) -> None:
    for name in _GRIDS:
        if arguments[name] is not None:
            arguments[name] = refine(arguments[name], shape, arguments["block_size"], new, start)
    arguments["block_size"] = new


def output_shard(layer: QuantLinear, start: int, width: int) -> QuantLinear:
    """The layer that computes `width` outputs from `start` on."""
    arguments, rows = _arguments_of(layer), slice(start, start + width)
    gn, gk = layer.block_size
    # Kernels are tuned for whole blocks and for single rows, so nothing in between is chosen.
    block = (gn if gn == -1 or rows.start % gn == 0 else 1, gk)
    _regrid(arguments, (width, layer.in_features), block, (rows.start, 0))
    for name in ("weight", "bias"):
        if arguments[name] is not None:
            arguments[name] = arguments[name][rows]
    return QuantLinear(**arguments).train(layer.training)


def select_outputs(layer: QuantLinear, rows: Tensor) -> QuantLinear:
    """The layer that computes these outputs, in this order."""
    arguments = _arguments_of(layer)
    _regrid(arguments, (layer.out_features, layer.in_features), (1, layer.block_size[1]))
    for name in ("weight", "bias", *_GRIDS):
        if (tensor := arguments[name]) is not None:
            arguments[name] = as_integers(tensor)[rows].view(tensor.dtype)
    return QuantLinear(**arguments).train(layer.training)


def coarsened(layer: QuantLinear, block: Block) -> QuantLinear:
    """Undoes a refinement. If the scales do more than repeat, the layer stays as it is."""
    if block == layer.block_size:
        return layer
    arguments, shape = _arguments_of(layer), (layer.out_features, layer.in_features)
    fine = dict(arguments)
    _regrid(arguments, shape, block)
    for name in (name for name in _GRIDS if fine[name] is not None):
        again = refine(arguments[name], shape, block, layer.block_size)
        if not torch.equal(as_integers(again), as_integers(fine[name])):
            return layer
    return QuantLinear(**arguments).train(layer.training)


def _group_within(group: int, width: int) -> int:
    """The largest group size that no shard of `width` inputs cuts through."""
    if group != -1 and math.gcd(group, width) < SMALLEST_GROUP:
        raise ValueError(
            f"shards of {width} inputs cut through groups of {group}; expected a multiple of "
            f"{SMALLEST_GROUP}"
        )
    return -1 if group == -1 else math.gcd(group, width)


def input_shard(layer: QuantLinear, start: int, width: int, unit: int) -> QuantLinear:
    """The layer that adds up `width` weight columns from `start` on. The first adds the bias.

    Every shard's width is a multiple of `unit`, so that they all get the same groups.
    """
    arguments = _arguments_of(layer)
    block = (layer.block_size[0], _group_within(layer.block_size[1], unit))
    _regrid(arguments, (layer.out_features, width), block, (0, start))
    per_byte = layer.in_features // arguments["weight"].shape[1]
    if width % per_byte:
        raise ValueError(f"shards of {width} inputs cut through bytes; expected an even number")
    arguments["weight"] = arguments["weight"][:, start // per_byte : (start + width) // per_byte]
    if layer.activations != "none":
        rows, group = layer.input_block_size
        arguments["input_block_size"] = (rows, _group_within(group, unit))
    arguments["input_order"] = None  # it indexes the whole input, so the caller applies it
    if start > 0:
        arguments["bias"] = None
    return QuantLinear(**arguments).train(layer.training)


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


def align_grids(parts: Sequence[dict[str, Any]], shapes: Sequence[Block], gn: int) -> None:
    """Gives layers' arguments the same blocks and dtypes, and zero points and biases if any has."""
    gk = min((p["block_size"][1] for p in parts if p["block_size"][1] != -1), default=-1)
    is_mixed = len({part["weight_scale"].dtype for part in parts}) > 1
    bias = next((part["bias"] for part in parts if part["bias"] is not None), None)
    has_zeros = any(part["weight_zero"] is not None for part in parts)
    for part, shape in zip(parts, shapes, strict=True):
        if part["block_size"] != (gn, gk):
            _regrid(part, shape, (gn, gk))
        scale = part["weight_scale"]
        part["weight_scale"] = decode_scale(scale) if is_mixed else scale
        if has_zeros and part["weight_zero"] is None:
            part["weight_zero"] = torch.full_like(scale, INT4_DEFAULT_ZERO, dtype=torch.uint8)
        if bias is not None and part["bias"] is None:
            part["bias"] = bias.new_zeros(shape[0])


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
    gn = layers[0].block_size[0]
    is_aligned = all(layer.out_features % gn == 0 for layer in layers[:-1])
    if gn == -1 or not is_aligned or any(layer.block_size[0] != gn for layer in layers):
        gn = 1
    parts = [_arguments_of(layer) for layer in layers]
    align_grids(parts, [(layer.out_features, layer.in_features) for layer in layers], gn)

    merged = parts[0]
    for name in ("weight", *_GRIDS):
        if merged[name] is not None:
            merged[name] = torch.cat([as_integers(p[name]) for p in parts]).view(merged[name].dtype)
    if merged["bias"] is not None:
        merged["bias"] = torch.cat([part["bias"] for part in parts])
    return QuantLinear(**merged).train(layers[0].training)
