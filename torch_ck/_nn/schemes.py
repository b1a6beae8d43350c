"""The named ways of quantizing a layer."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch

Activations = Literal["fp8", "int8", "fp4", "none"]


@dataclass(frozen=True)
class Scheme:
    weight_dtype: torch.dtype | Literal["int4", "fp4"]
    block_size: tuple[int, int]
    scale_dtype: torch.dtype | None  # None stands for the dtype of the weight being quantized
    activations: Activations


SCHEMES = {
    "fp8-block": Scheme(torch.float8_e4m3fn, (128, 128), torch.float32, "fp8"),
    "fp8-row": Scheme(torch.float8_e4m3fn, (1, -1), torch.float32, "fp8"),
    "fp8-tensor": Scheme(torch.float8_e4m3fn, (-1, -1), torch.float32, "fp8"),
    "int8-row": Scheme(torch.int8, (1, -1), torch.float32, "int8"),
    "int4-group": Scheme("int4", (1, 128), None, "none"),
    "mxfp4": Scheme("fp4", (1, 32), torch.uint8, "none"),
}


def scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise ValueError(f"scheme is {name!r}; expected one of {', '.join(SCHEMES)}")
    return SCHEMES[name]


def check_activations(activations: str | None, optional: bool = True) -> None:
    if activations not in get_args(Activations) and not (optional and activations is None):
        raise ValueError(f"activations is {activations!r}; expected 'fp8', 'int8', 'fp4' or 'none'")
