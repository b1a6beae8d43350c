"""From the parameters that vLLM has loaded to a `QuantWeight`, for one matrix or a stack."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch_ck._nn.weight import Block, QuantWeight, checked_weight, preshuffled
from torch_ck._ops.formats import E8M0_DTYPES, pack_nibbles, unpack_nibbles
from torch_ck._ops.preshuffle import TILE
from torch_ck._vllm.formats import Format, Unsupported

# Parameters that a format may leave unread without changing what the weight stands for.
_IDLE = {"bias", "input_global_scale", "input_scale", "qzeros", "w_zp", "weight_shape"}


def _bytes_of(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8) if words.dtype == torch.int32 else words


def _awq_codes(words: Tensor) -> Tensor:
    """A word holds its even elements, and then its odd ones."""
    return unpack_nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def _elements(format: Format, stored: Tensor) -> Tensor:
    if format.packing == "awq":
        return pack_nibbles(_awq_codes(stored).mT)
    return _bytes_of(stored.mT if format.packing == "gptq" else stored)


def _zero_points(format: Format, stored: Tensor, n: int) -> Tensor:
    codes = (
        _awq_codes(stored) if format.packing == "awq" else unpack_nibbles(stored.mT.contiguous())
    )
    return codes[..., :n].mT.contiguous()


def _by_part(values: Tensor, lead: torch.Size, widths: Sequence[int]) -> Tensor:
    """One value for each of the merged parts, as `[..., 1]` or `[..., N]`."""
    values = values.reshape(*lead, -1)
    if values.shape[-1] in (1, sum(widths)):
        return values
    parts = zip(values.split(1, -1), widths, strict=True)
    return torch.cat([value.expand(*lead, width) for value, width in parts], -1)


def _grid(
    format: Format, stored: Tensor, lead: torch.Size, widths: Sequence[int]
) -> tuple[Tensor, Block]:
    if format.block_size is None:
        scale = _by_part(stored, lead, widths).unsqueeze(-1)
        return scale, (-1, -1) if scale.shape[-2] == 1 else (1, -1)
    scale = stored if format.packing == "rows" else stored.mT.contiguous()
    return scale.view(torch.uint8) if scale.dtype in E8M0_DTYPES else scale, format.block_size


def read(format: Format, tensors: Mapping[str, Tensor], widths: Sequence[int]) -> QuantWeight:
    """`widths` are the outputs of each merged part.

    Raises:
        ValueError: If the tensors are not those of the format, or the ops could not run them.
    """
    names = {format.elements, format.scale, format.zero, format.outer_scale} - {None}
    names |= {"input_scale"} if format.is_static else set()
    if differing := (names - tensors.keys()) | (tensors.keys() - names - _IDLE):
        raise Unsupported(f"its parameters are unexpected in {', '.join(map(str, differing))}")
    elements = _elements(format, tensors[format.elements])
    lead, zero, outer = elements.shape[:-2], None, None
    scale, block = _grid(format, tensors[format.scale], lead, widths)
    if format.zero:
        zero = _zero_points(format, tensors[format.zero], sum(widths))
    if format.outer_scale:
        outer = _by_part(tensors[format.outer_scale], lead, widths)
        outer = outer.reciprocal() if format.outer_divides else outer

    index = (0,) * len(lead)  # one expert stands for all
    first = checked_weight(
        elements[index].view(torch.float4_e2m1fn_x2) if format.is_fp4 else elements[index],
        scale[index],
        block,
        zero=None if zero is None else zero[index],
        outer_scale=None if outer is None else outer[index],
    )
    if first.shape[0] != sum(widths):
        raise Unsupported(f"its weight has {first.shape[0]} rows for {sum(widths)} outputs")
    weight = replace(first, elements=elements, scale=scale, zero=zero, outer_scale=outer)
    # Padding would not fit the parameter's memory, which a reload has to write in place.
    return weight if any(size % TILE for size in weight.stored_shape) else preshuffled(weight)
