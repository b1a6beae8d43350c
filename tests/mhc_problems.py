"""Seeded mHC calls, and the equations in float64 that judge their results."""

import functools
import math

import torch
from reference import assert_everywhere

import torch_ck

# Of a residual, as float64 takes much memory.
ELEMENTS_AT_ONCE = 2**25


def _normal(device, seed):
    generator = torch.Generator(device).manual_seed(seed)
    return functools.partial(torch.randn, device=device, generator=generator)


def pre_arguments(shape, device, dtype=torch.bfloat16, phi_dtype=torch.float32, seed=0):
    """The logits have a variance of about one."""
    normal = _normal(device, seed)
    *_, s, width = shape
    phi = normal((2 * s + s * s, s * width)) / math.sqrt(max(s * width, 1))
    alpha = torch.tensor([0.7, 1.3, 1.0], device=device)
    return normal(shape, dtype=dtype), phi.to(phi_dtype), alpha, normal((len(phi),)) / 2


def post_arguments(shape, device, dtype=torch.bfloat16):
    normal = _normal(device, 1)
    *leading, s, width = shape
    layer_output, residual = normal((*leading, width), dtype=dtype), normal(shape, dtype=dtype)
    return layer_output, residual, normal((*leading, s, 1)), normal((*leading, s, s))


def padded(x, before, after):
    """The same values, in rows that have NaN on both sides."""
    return torch.nn.functional.pad(x, (before, after), value=math.nan).narrow(
        -1, before, x.shape[-1]
    )


def expected_pre(
    residual,
    phi,
    alpha,
    bias,
    rms_eps=1e-6,
    pre_eps=1e-6,
    sinkhorn_eps=1e-6,
    post_mult=2.0,
    sinkhorn_iters=20,
):
    s = residual.shape[-2]
    x = residual.double().flatten(-2)
    normed = x / (x.square().sum(-1, keepdim=True) / max(x.shape[-1], 1) + rms_eps).sqrt()
    factors = torch.cat([alpha[0].expand(s), alpha[1].expand(s), alpha[2].expand(s * s)])
    z = factors * (normed @ phi.double().T) + bias
    comb = z[..., 2 * s :].unflatten(-1, (s, s)).softmax(-1) + sinkhorn_eps
    for axis in [-2, *[-1, -2] * (sinkhorn_iters - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + sinkhorn_eps)
    layer_input = ((z[..., :s, None].sigmoid() + pre_eps) * residual.double()).sum(-2)
    return post_mult * z[..., s : 2 * s, None].sigmoid(), comb, layer_input


def expected_post(layer_output, residual, post, comb):
    mixed = torch.einsum("...ij,...ic->...jc", comb.double(), residual.double())
    return post.double() * layer_output.double()[..., None, :] + mixed


def _assert_close(out, expected, dtype, error, unit=1.0):
    """`error` is relative to `unit`, and comes on top of one rounding."""
    assert (out.shape, out.dtype) == (expected.shape, dtype)
    limits = torch.finfo(dtype)
    bound = error * unit + limits.eps / 2 * expected.abs().clamp(min=limits.tiny)
    assert_everywhere((out - expected).abs() <= bound, out, expected, "are out of bounds")


def verify_pre(results, residual, *others, unit=1.0, **options):
    """Several times tighter than the documented bound, so that an iteration too few shows."""
    post, comb, layer_input = expected_pre(residual, *others, **options)
    _assert_close(results[0], post, torch.float32, 1e-3)
    _assert_close(results[1], comb, torch.float32, 1e-3)
    _assert_close(results[2], layer_input, residual.dtype, 2e-3, unit)
    assert all(result.is_contiguous() for result in results)


def verify_post(out, layer_output, residual, post, comb):
    _assert_close(out, expected_post(layer_output, residual, post, comb), residual.dtype, 1e-5)
    assert out.is_contiguous()


def check(shape, device, dtype=torch.bfloat16, phi_dtype=torch.float32):
    """Runs both ops around a layer that reverses the columns."""
    residual, *others = pre_arguments(shape, device, dtype, phi_dtype)
    post, comb, layer_input = torch_ck.mhc_pre(residual, *others)
    layer_output = layer_input.flip(-1)
    out = torch_ck.mhc_post(layer_output, residual, post, comb)
    tensors = [post, comb, layer_input, layer_output, residual, out]
    pieces = min(residual.numel() // ELEMENTS_AT_ONCE + 1, max(len(residual), 1))
    for post, comb, layer_input, layer_output, residual, out in zip(
        *(x.tensor_split(pieces) for x in tensors), strict=True
    ):
        verify_pre((post, comb, layer_input), residual, *others)
        verify_post(out, layer_output, residual, post, comb)
