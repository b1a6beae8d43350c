"""Cases for `quant_moe`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ck
from torch_ck._check.judge import Cases, require_close

_EXPERTS, _HIDDEN, _INNER = 6, 256, 160
# The weights' dtype, block and scale dtype, and whether inputs are quantized like them.
_FORMATS: dict[str, tuple[Any, tuple[int, int], torch.dtype, bool]] = {
    "e4m3 blocks": (torch.float8_e4m3fn, (128, 128), torch.float32, True),
    "e4m3fnuz blocks": (torch.float8_e4m3fnuz, (128, 128), torch.float32, True),
    "INT4 groups": ("int4", (1, 128), torch.bfloat16, False),
    "MXFP4": ("fp4", (1, 32), torch.uint8, False),
}


def _check(device: torch.device, format: str, tokens: int) -> None:
    dtype, block, scale_dtype, quantizes = _FORMATS[format]
    (w_in, in_scale), (w_out, out_scale) = [
        torch_ck.quantize(
            torch.randn(_EXPERTS, n, k) / k**0.5, dtype, block, scale_dtype=scale_dtype
        )
        for n, k in ((2 * _INNER, _HIDDEN), (_HIDDEN, _INNER))
    ]
    x = torch.randn(tokens, _HIDDEN).bfloat16()
    ids, weights = torch.randint(-1, _EXPERTS, (tokens, 3)), torch.rand(tokens, 3)
    tensors = (
        x,
        torch_ck.preshuffle(w_in),
        torch_ck.preshuffle(w_out),
        ids,
        weights,
        in_scale,
        out_scale,
    )
    moved: list[Any] = [tensor.to(device) for tensor in tensors]
    out = torch_ck.quant_moe(*moved, input_dtype=dtype if quantizes else None)

    def as_input(values: Tensor) -> Tensor:
        if not quantizes:
            return values.bfloat16().double()
        q, scale = torch_ck.quantize(values.float(), dtype)
        return torch_ck.dequantize(q, scale).double()

    first = torch_ck.dequantize(w_in, in_scale, block).double()
    second = torch_ck.dequantize(w_out, out_scale, block).double()
    gate, up = (as_input(x) @ first.mT).chunk(2, dim=-1)
    inner = as_input(torch.nn.functional.silu(gate) * up)
    shares = (weights * (ids == torch.arange(_EXPERTS)[:, None, None])).sum(-1, keepdim=True)
    outputs = shares * (inner @ second.mT)
    rss = (shares.square() * (inner.square() @ second.mT.square()) + outputs.square()).sum(0).sqrt()
    # An input of the second product that lies near a tie may be quantized the other way.
    require_close(
        out, outputs.sum(0), 2**-8 * outputs.sum(0).abs() + rss / (8 if quantizes else 64)
    )


def cases(device: torch.device) -> Cases:
    for format in _FORMATS:
        for tokens in (1, 50):
            yield f"{format}, {tokens} tokens", partial(_check, device, format, tokens)
