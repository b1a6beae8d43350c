"""The second level of scales, which NVFP4 needs because its e4m3 scales span so little."""

import torch
from torch import Tensor

from torch_ck._ops.formats import FLOAT_DTYPES, FP8_DTYPES, name_of

_LARGEST_ELEMENT = {"int8": 127.0, "int4": 7.0, "fp4": 6.0} | {
    name_of(dtype): torch.finfo(dtype).max for dtype in FP8_DTYPES
}


def outer_scale_for(x: Tensor, dtype: torch.dtype | str, scale_dtype: torch.dtype) -> Tensor:
    """The one under which `x`'s largest magnitude gets the largest scale. Zeros get 1."""
    if name_of(dtype) not in _LARGEST_ELEMENT or scale_dtype not in FP8_DTYPES:
        raise RuntimeError(
            f"dtype is {name_of(dtype)} and scale_dtype {name_of(scale_dtype)}; to compute an "
            "outer scale expected an 8-bit or 4-bit format and FP8 scales"
        )
    if x.numel() == 0:
        return x.new_ones(1, dtype=torch.float32)
    largest = torch.stack(x.detach().aminmax()).float().abs().amax().reshape(1)
    limit = _LARGEST_ELEMENT[name_of(dtype)] * torch.finfo(scale_dtype).max
    # Checkpoints store the divisor. A reciprocal survives being inverted twice.
    divisor = (torch.full_like(largest, limit) / largest).clamp(max=2.0**126)
    return divisor.reciprocal().where(largest != 0, 1)


def along_rows(outer_scale: Tensor, x: Tensor) -> Tensor:
    """Reshapes one element, or one for each index of `x`'s first axes, to broadcast over `x`."""
    if outer_scale.dtype != torch.float32 or x.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise ValueError(
            f"outer_scale has dtype {name_of(outer_scale.dtype)} and its values {name_of(x.dtype)};"
            " expected float32, and floats of 16 bits or more"
        )
    if outer_scale.numel() == 1:
        return outer_scale.detach().reshape(1)
    sizes, leading = outer_scale.shape, x.shape[:-1]
    if len(sizes) > len(leading) or any(
        a not in (1, b) for a, b in zip(sizes, leading, strict=False)
    ):
        raise ValueError(
            f"outer_scale has shape {list(sizes)}; expected one element, or the first axes of "
            f"{list(leading)}"
        )
    return outer_scale.detach().reshape(*sizes, *[1] * (x.ndim - len(sizes)))
