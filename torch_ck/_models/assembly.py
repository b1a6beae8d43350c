"""Puts a matrix of the model together from the stored rows that it was traced to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ck._checkpoint import layers
from torch_ck._models.routes import Rows
from torch_ck._nn.layer_parts import merge_linears, output_shard, select_outputs
from torch_ck._nn.linear import QuantLinear, linear_like


def plain(rows: Rows, dtype: torch.dtype) -> Tensor:
    parts = [layers.read_matrix(stored, index, dtype) for stored, index in rows.matrices]
    matrix = torch.cat(parts) if len(parts) > 1 else parts[0]
    return matrix if rows.picked is None else matrix[rows.picked]


def plain_stack(stack: Sequence[Rows], dtype: torch.dtype, transpose: bool) -> Tensor:
    shape = plain(stack[0], dtype).shape
    out = torch.empty(len(stack), *(shape[::-1] if transpose else shape), dtype=dtype, device="cpu")
    for matrix, rows in zip(out.mT if transpose else out, stack, strict=True):
        matrix.copy_(plain(rows, dtype))
    return out


def quantized(
    rows: Rows,
    bias: Tensor | None,
    device: torch.device,
    dtype: torch.dtype,
    halves_apart: bool = False,
) -> list[QuantLinear]:
    """One layer. With `halves_apart`, a gate and an up that are stored apart stay two."""
    parts = [layers.read_layer(stored, index, device, dtype) for stored, index in rows.matrices]
    widths, picked = [part.out_features for part in parts], rows.picked
    if len(parts) > 1 and not (halves_apart and picked is None and widths == widths[:1] * 2):
        try:
            parts = [merge_linears(parts)]
        except ValueError as error:
            cause = f"cannot be joined with {rows.matrices[1][0].key}: {error}"
            raise rows.matrices[0][0].error("elements", cause) from error
    if picked is not None and (picked.diff() == 1).all():
        parts = [output_shard(parts[0], int(picked[0]), len(picked))]
    elif picked is not None:
        parts = [select_outputs(parts[0], picked.to(device))]
    if bias is None:
        return parts
    pairs = zip(parts, bias.chunk(len(parts)), strict=True)
    return [linear_like(part, part.quantized_weight(), share) for part, share in pairs]
