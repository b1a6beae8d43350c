"""Element formats, in plain PyTorch."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

PackedFormat = Literal["int4", "fp4"]

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
SCALE_DTYPES = FLOAT_DTYPES + E8M0_DTYPES + FP8_DTYPES
INT4_DEFAULT_ZERO = 8
SMALLEST_GROUP = 16

AITER_MARK_ERROR = (
    "the weight carries AITER's is_shuffled mark but has a plain weight's shape; expected "
    "torch_ck.layouts.from_aiter(weight), whose shape says that it is shuffled"
)


def name_of(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def require_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        expected = " or ".join(map(name_of, allowed))
        raise ValueError(f"{name} has dtype {name_of(dtype)}; expected {expected}")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def block_count(size: int, block: int) -> int:
    return 1 if block == -1 else ceil_div(size, block)


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that every device can copy, index and pad."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.detach().view(integers[tensor.element_size()])


def packed_format(q: Tensor, scale: Tensor | None, named: str | None = None) -> PackedFormat | None:
    """The 4-bit format of `q` as the ops read it, or None for wider elements."""
    if named not in (None, "int4", "fp4"):
        raise ValueError(f"format is {named!r}; expected 'int4' or 'fp4'")
    if q.dtype == torch.float4_e2m1fn_x2 and named != "int4":
        return "fp4"
    if q.dtype != torch.uint8:
        if named is not None:
            raise ValueError(f"format is {named!r} for elements of dtype {q.dtype}; expected uint8")
        return None
    is_microscaled = scale is not None and scale.dtype in E8M0_DTYPES
    return "fp4" if named == "fp4" or (named is None and is_microscaled) else "int4"


def unpack_nibbles(packed: Tensor) -> Tensor:
    """`[..., K/2]` bytes to `[..., K]` codes. The low nibble is the even element."""
    packed = packed.view(torch.uint8)
    return torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | (codes[..., 1::2] << 4)).contiguous()


def decode_fp4(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    return torch.cat((magnitudes, -magnitudes)).to(codes.device)[codes.int()]


def decode_scale(scale: Tensor) -> Tensor:
    """Any scale as float32, exactly."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
