"""Cases for `mhc_pre` and `mhc_post`."""

from functools import partial

import torch

import torch_ck
from torch_ck._check.judge import Cases, require_close


def _check(device: torch.device, tokens: int, s: int, width: int, dtype: torch.dtype) -> None:
    residual = torch.randn(tokens, s, width).to(dtype)
    phi = torch.randn(2 * s + s * s, s * width) / (s * width) ** 0.5
    alpha, bias = torch.tensor([0.7, 1.3, 1.0]), torch.randn(len(phi)) / 2
    arguments = [tensor.to(device) for tensor in (residual, phi, alpha, bias)]
    post, comb, layer_input = torch_ck.mhc_pre(*arguments)
    mixed = torch_ck.mhc_post(layer_input, arguments[0], post, comb)

    streams = residual.double()
    x = streams.flatten(1)
    z = x @ phi.double().T / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()
    z = z * alpha.repeat_interleave(torch.tensor([s, s, s * s])) + bias
    z_pre, z_post, z_comb = z.split([s, s, s * s], dim=1)
    balanced = z_comb.unflatten(1, (s, s)).softmax(2) + 1e-6
    for axis in [1, *[2, 1] * 19]:
        balanced = balanced / (balanced.sum(axis, keepdim=True) + 1e-6)
    gathered = ((z_pre.sigmoid() + 1e-6)[..., None] * streams).sum(1)
    gates = 2 * z_post.sigmoid()[..., None]
    for out, expected, tolerance in (
        (post, gates, 5e-3),
        (comb, balanced, 5e-3),
        (layer_input, gathered, 2e-2),
        (mixed, gates * layer_input.cpu().double()[:, None] + balanced.mT @ streams, 2e-2),
    ):
        require_close(out, expected, tolerance * (1 + expected.abs()))


def cases(device: torch.device) -> Cases:
    for tokens, s, width in ((1, 4, 1280), (70, 4, 256), (9, 2, 100), (5, 8, 64)):
        for dtype in (torch.bfloat16, torch.float16):
            name = f"{tokens}x{s}x{width} in {str(dtype).removeprefix('torch.')}"
            yield name, partial(_check, device, tokens, s, width, dtype)
