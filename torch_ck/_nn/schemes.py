"""The named ways of quantizing a layer."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from torch_ck._nn.weight import QuantWeight, checked_weight
from torch_ck._ops import formats
from torch_ck._ops.functions import quantize
from torch_ck._ops.outer_scale import outer_scale_for

Activations = Literal["fp8", "int8", "fp4", "none"]

_ELEMENTS_AT_ONCE = 2**20  # bounds the float32 temporaries


@dataclass(frozen=True)
class Scheme:
    weight_dtype: torch.dtype | Literal["int4", "fp4"]
    block_size: tuple[int, int]
    scale_dtype: torch.dtype | None  # None stands for the dtype of the weight being quantized
    activations: Activations
    has_zeros: bool = False
    has_outer_scale: bool = False


SCHEMES = {
    "fp8-block": Scheme(torch.float8_e4m3fn, (128, 128), torch.float32, "fp8"),
    "fp8-row": Scheme(torch.float8_e4m3fn, (1, -1), torch.float32, "fp8"),
    "fp8-tensor": Scheme(torch.float8_e4m3fn, (-1, -1), torch.float32, "fp8"),
    "mxfp8": Scheme(torch.float8_e4m3fn, (1, 32), torch.uint8, "fp8"),
    "int8-row": Scheme(torch.int8, (1, -1), torch.float32, "int8"),
    "int4-group": Scheme("int4", (1, 128), None, "none"),
    "int4-32-zeros": Scheme("int4", (1, 32), None, "none", has_zeros=True),
    "mxfp4": Scheme("fp4", (1, 32), torch.uint8, "none"),
    "nvfp4": Scheme("fp4", (1, 16), torch.float8_e4m3fn, "none", has_outer_scale=True),
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"scheme is {name!r}; expected one of {', '.join(SCHEMES)}")
    return SCHEMES[name]


def check_activations(activations: str | None, optional: bool = True) -> None:
    if activations not in get_args(Activations) and not (optional and activations is None):
        raise ValueError(f"activations is {activations!r}; expected 'fp8', 'int8', 'fp4' or 'none'")


def _int4_with_zeros(x: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """Spreads the 16 codes over each group's range, widened to hold zero."""
    formats.require_dtype("the weight", x.dtype, formats.FLOAT_DTYPES)
    k = x.shape[1]
    if k % 2:
        raise ValueError(f"the layer has {k} inputs; expected an even number for 4 bits")
    groups = nn.functional.pad(x.float(), (0, -k % group)).unflatten(1, (-1, group))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    limits = torch.finfo(x.dtype)
    # In float64 the range cannot overflow, and every device rounds the scale alike.
    scale = ((high.double() - low) * (1 / 15)).clamp(min=limits.tiny * limits.eps).float()
    scale = scale.to(x.dtype)
    zero = (-low / scale).round().clamp(0, 15)
    codes = (groups / scale[..., None]).round_().add_(zero[..., None]).clamp_(0, 15)
    return formats.pack_nibbles(codes.flatten(1)[:, :k].byte()), scale, zero.byte()


def quantized(weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Quantizes an `[N, K]` weight on its own device."""
    weight, dtype, block = weight.detach(), scheme.weight_dtype, scheme.block_size
    scale_dtype = scheme.scale_dtype or weight.dtype
    runs = weight.split(max(1, _ELEMENTS_AT_ONCE // max(1, weight.shape[1])))
    if scheme.has_zeros:
        q, scale, zero = _concatenated([_int4_with_zeros(rows, block[1]) for rows in runs])
        return checked_weight(q, scale, block, zero=zero)
    if scheme.has_outer_scale:
        outer = outer_scale_for(weight, dtype, scale_dtype)
        q, scale = _concatenated(
            [quantize(x, dtype, block, scale_dtype=scale_dtype, outer_scale=outer) for x in runs]
        )
        return checked_weight(q, scale, block, outer_scale=outer)
    q, scale = quantize(weight, dtype, block, scale_dtype=scale_dtype)
    return checked_weight(q, scale, block)


def _concatenated(runs: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [
        torch.cat([formats.as_integers(part) for part in parts]).view(parts[0].dtype)
        for parts in zip(*runs, strict=True)
    ]
