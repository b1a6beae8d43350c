"""Manifold-constrained hyper-connections: the typed functions and the fake kernels."""

from typing import Any

import torch
from torch import Tensor

from torch_ck._ops.registration import _require_device_of, register_for_inference

MHC_PRE = torch.ops.ck.mhc_pre.default
MHC_POST = torch.ops.ck.mhc_post.default


def mhc_pre(
    residual: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    rms_eps: float = 1e-6,
    pre_eps: float = 1e-6,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
    sinkhorn_iters: int = 20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Mixes each token's residual streams into a layer's input, and finds the gates for after it.

    With `x` a token's streams laid end to end, its logits are
    `alpha * (phi @ x) / sqrt(mean(x**2) + rms_eps) + bias`: `s` for the gates that weigh the
    streams here, `s` for `post`, and `s * s`, row by row, for `comb`.

    Args:
        residual: `[..., s, C]` in bfloat16 or float16, with 2 to 8 streams.
        phi: `[2s + s*s, s*C]`, in float32 or the residual's dtype.
        alpha: `[3]` in float32, a factor for each of the three parts of the logits.
        bias: `[2s + s*s]` in float32.
        rms_eps: Added to the mean square.
        pre_eps: Added to the sigmoids that weigh the streams.
        sinkhorn_eps: Added to the softmax that starts `comb`, and to each sum that divides it.
        post_mult: The factor on the sigmoids of `post`. AITER's default is 1.
        sinkhorn_iters: How many times the columns of `comb` are normalized, with the rows
            normalized in between. At least 1.

    Returns:
        `post` as `[..., s, 1]` and `comb` as `[..., s, s]`, both in float32 and meant for
        `mhc_post`, and the layer's input as `[..., C]` in the residual's dtype.
    """
    return MHC_PRE(
        residual,
        phi,
        alpha,
        bias,
        rms_eps=rms_eps,
        pre_eps=pre_eps,
        sinkhorn_eps=sinkhorn_eps,
        post_mult=post_mult,
        sinkhorn_iters=sinkhorn_iters,
    )


def mhc_post(layer_output: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Writes a layer's output back into the residual streams, and mixes those.

    Stream `j` of the result is `post[j] * layer_output + sum(comb[i, j] * residual[i])` over `i`.

    Args:
        layer_output: `[..., C]` in the residual's dtype.
        residual: `[..., s, C]`, as it was given to `mhc_pre`.
        post: `[..., s, 1]` in float32.
        comb: `[..., s, s]` in float32.

    Returns:
        The new residual, a contiguous tensor of the old one's shape and dtype.
    """
    return MHC_POST(layer_output, residual, post, comb)


def _check_residual(residual: Tensor, **others: Tensor) -> None:
    _require_device_of("residual", residual, **others)
    if residual.ndim < 2:
        raise RuntimeError(
            f"torch_ck: residual has shape {list(residual.shape)}; expected [..., s, C]"
        )


@torch.library.register_fake("ck::mhc_pre")
def _fake_mhc_pre(
    residual: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    _check_residual(residual, phi=phi, alpha=alpha, bias=bias)
    *leading, streams, width = residual.shape
    return (
        residual.new_empty((*leading, streams, 1), dtype=torch.float32),
        residual.new_empty((*leading, streams, streams), dtype=torch.float32),
        residual.new_empty((*leading, width)),
    )


@torch.library.register_fake("ck::mhc_post")
def _fake_mhc_post(layer_output: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    _check_residual(residual, layer_output=layer_output, post=post, comb=comb)
    return residual.new_empty(residual.shape)


register_for_inference("mhc_pre", "mhc_post")
