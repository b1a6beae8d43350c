"""Cases for `QuantLinear`, which converts its weight on the way to some GPUs."""

from functools import partial

import torch

import torch_ck
from torch_ck._check.judge import Cases, require_product
from torch_ck._nn.schemes import SCHEMES


def _check(device: torch.device, scheme: str) -> None:
    linear = torch.nn.Linear(256, 136, dtype=torch.bfloat16)
    layer = torch_ck.QuantLinear.from_linear(linear, scheme).eval()
    weight = layer.dequantize(torch.float64)
    # Every input format holds these exactly, so that the product's own bound applies.
    x = (torch.randint(2, (9, 256)) * 2 - 1) * 7 / 8 * 2 ** torch.randint(3, (9, 1))
    out = layer.to(device)(x.to(device, torch.bfloat16))
    require_product(out, x.double(), weight, linear.bias.detach())


def cases(device: torch.device) -> Cases:
    for scheme in SCHEMES:
        yield scheme, partial(_check, device, scheme)
