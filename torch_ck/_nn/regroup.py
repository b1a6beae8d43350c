"""Cuts, joins and stacks quantized weights exactly: scales are repeated, nothing is requantized."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from torch_ck._nn.weight import Block, QuantWeight, plain, preshuffled
from torch_ck._ops.formats import (
    INT4_DEFAULT_ZERO,
    SMALLEST_GROUP,
    as_integers,
    block_count,
    decode_scale,
)

_GRIDS = ("scale", "zero")
_SMALL_TENSORS = (*_GRIDS, "outer_scale", "input_order")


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


def _changed(
    weight: QuantWeight, names: Sequence[str], change: Callable[[Tensor], Tensor], **others: Any
) -> QuantWeight:
    """Changes those of the named tensors that the weight has, through their bits."""
    for name in names:
        if (tensor := getattr(weight, name)) is not None:
            others[name] = change(as_integers(tensor)).view(tensor.dtype)
    return replace(weight, **others)


def _regridded(
    weight: QuantWeight, block: Block, shape: Block | None = None, start: Block = (0, 0)
) -> QuantWeight:
    window = shape or weight.shape, weight.block_size, block, start
    return _changed(
        weight, _GRIDS, lambda grid: refine(grid, *window), shape=window[0], block_size=block
    )


def _by_output(weight: QuantWeight) -> list[str]:
    is_one = weight.outer_scale is None or len(weight.outer_scale) == 1
    return ["elements"] if is_one else ["elements", "outer_scale"]


def row_range(weight: QuantWeight, start: int, count: int) -> QuantWeight:
    gn, gk = weight.block_size
    # Kernels are tuned for whole blocks and for single rows, so nothing in between is chosen.
    block = (gn if gn == -1 or start % gn == 0 else 1, gk)
    part = _regridded(plain(weight), block, (count, weight.shape[1]), (start, 0))
    return _changed(part, _by_output(weight), lambda rows: rows[start : start + count])


def selected_rows(weight: QuantWeight, rows: Tensor) -> QuantWeight:
    fine = _regridded(plain(weight), (1, weight.block_size[1]))
    names, shape = [*_by_output(weight), *_GRIDS], (len(rows), weight.shape[1])
    return _changed(fine, names, lambda tensor: tensor[rows], shape=shape)


def group_within(group: int, width: int) -> int:
    """The largest group size that no shard of `width` inputs cuts through."""
    if group != -1 and math.gcd(group, width) < SMALLEST_GROUP:
        raise ValueError(
            f"shards of {width} inputs cut through groups of {group}; expected a multiple of "
            f"{SMALLEST_GROUP}"
        )
    return -1 if group == -1 else math.gcd(group, width)


def column_range(weight: QuantWeight, start: int, count: int, unit: int) -> QuantWeight:
    """Every range's count is a multiple of `unit`, so that they all get the same groups.

    The input order is dropped: it indexes the whole input, so the caller applies it.
    """
    block = (weight.block_size[0], group_within(weight.block_size[1], unit))
    per_byte = weight.shape[1] // weight.stored_shape[1]
    if count % per_byte:
        raise ValueError(f"shards of {count} inputs cut through bytes; expected an even number")
    part = _regridded(plain(weight), block, (weight.shape[0], count), (0, start))
    elements = part.elements[:, start // per_byte : (start + count) // per_byte]
    return replace(part, elements=elements, input_order=None)


def coarsened(weight: QuantWeight, block: Block) -> QuantWeight:
    """Undoes a refinement or a merge, where the scales only repeat."""
    if (outer := weight.outer_scale) is not None and (outer == outer[:1]).all():
        weight = replace(weight, outer_scale=outer[:1])
    coarse = _regridded(weight, block)
    again = _regridded(coarse, weight.block_size)
    pairs = [(getattr(again, name), getattr(weight, name)) for name in _GRIDS]
    repeats = all(a is None or torch.equal(as_integers(a), as_integers(b)) for a, b in pairs)
    return coarse if repeats else weight


def _aligned(weights: Sequence[QuantWeight], gn: int, outer_by_row: bool) -> list[QuantWeight]:
    """Gives the weights the same blocks and dtypes, and each tensor that any of them has."""
    gk = min((w.block_size[1] for w in weights if w.block_size[1] != -1), default=-1)
    is_mixed = len({w.scale.dtype for w in weights}) > 1
    held = {name for name in _SMALL_TENSORS if any(getattr(w, name) is not None for w in weights)}
    aligned = []
    for weight in weights:
        w = weight if weight.block_size == (gn, gk) else _regridded(weight, (gn, gk))
        (n, k), device = w.shape, w.scale.device
        if is_mixed:
            w = replace(w, scale=decode_scale(w.scale))
        if "zero" in held and w.zero is None:
            w = replace(w, zero=torch.full_like(w.scale, INT4_DEFAULT_ZERO, dtype=torch.uint8))
        if "input_order" in held and w.input_order is None:
            w = replace(w, input_order=torch.arange(k, device=device))
        if "outer_scale" in held:
            outer = w.scale.new_ones(1, dtype=torch.float32)
            outer = outer if w.outer_scale is None else w.outer_scale
            w = replace(w, outer_scale=outer.expand(n if outer_by_row else 1))
        aligned.append(w)
    return aligned


def _joined(
    weights: Sequence[QuantWeight], names: Sequence[str], join: Callable[[list[Tensor]], Tensor]
) -> dict[str, Any]:
    return {
        name: join([as_integers(getattr(w, name)) for w in weights]).view(first.dtype)
        for name in names
        if (first := getattr(weights[0], name)) is not None
    }


def merged(weights: Sequence[QuantWeight]) -> QuantWeight:
    """The rows of weights that share a format, a K and an input order, one after the other."""
    gn = weights[0].block_size[0]
    is_aligned = all(w.shape[0] % gn == 0 for w in weights[:-1])
    if gn == -1 or not is_aligned or any(w.block_size[0] != gn for w in weights):
        gn = 1
    parts = _aligned([plain(w) for w in weights], gn, outer_by_row=True)
    tensors = _joined(parts, ("elements", *_GRIDS, "outer_scale"), torch.cat)
    return replace(parts[0], shape=(sum(w.shape[0] for w in parts), parts[0].shape[1]), **tensors)


class WeightStacker:
    """Takes weights of one shape and format one at a time, so that they never all exist twice."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.parts: list[QuantWeight] = []

    def add(self, weight: QuantWeight) -> None:
        elements = preshuffled(weight).elements
        if not self.parts:
            self.elements = elements.new_empty((self.count, *elements.shape))
        place = self.elements[len(self.parts)]
        as_integers(place).copy_(as_integers(elements))
        self.parts.append(replace(weight, elements=place))

    def finish(self) -> QuantWeight:
        heights = {w.block_size[0] for w in self.parts}
        by_row = any(len(_by_output(w)) > 1 for w in self.parts)
        parts = _aligned(self.parts, heights.pop() if len(heights) == 1 else 1, by_row)
        tensors = _joined(parts, _SMALL_TENSORS, torch.stack)
        return replace(parts[0], elements=self.elements, **tensors)


def unstacked(stack: QuantWeight) -> list[QuantWeight]:
    """Views of each expert's weight."""
    names = ("elements", *_SMALL_TENSORS)
    return [_changed(stack, names, itemgetter(index)) for index in range(len(stack.elements))]
