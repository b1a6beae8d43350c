"""What the stable ABI cannot register from C++: fake kernels and autograd behaviour."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ck import _library  # noqa: F401 (defines the ops)

QUANT_GEMM = torch.ops.ck.quant_gemm.default
QUANT_GEMM_OUT = torch.ops.ck.quant_gemm_out.default
QUANTIZE = torch.ops.ck.quantize.default


def _require_device_of(name: str, reference: Tensor, **others: Tensor | None) -> None:
    """The fakes also serve real calls in which a single tensor is on the meta device."""
    for other, tensor in others.items():
        if tensor is not None and tensor.device != reference.device:
            raise RuntimeError(
                f"torch_ck: {other} is on {tensor.device}; expected the device of {name}, "
                f"{reference.device}"
            )


@torch.library.register_fake("ck::quant_gemm")
def _fake_quant_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    b_zero: Tensor | None = None,
    n: int | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    _require_device_of("a", a, b=b, a_scale=a_scale, b_scale=b_scale, bias=bias, b_zero=b_zero)
    if a.ndim == 0 or b.ndim not in (2, 4, 6):
        raise RuntimeError(
            f"a has shape {list(a.shape)} and b {list(b.shape)}; expected [..., K], and [N, K] or "
            "a result of torch_ck.preshuffle"
        )
    if n is None:
        n = b.shape[0] if b.ndim == 2 else math.prod(b.shape[:-3]) * b.shape[-2]
    default_dtype = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    return a.new_empty((*a.shape[:-1], n), dtype=out_dtype or default_dtype)


@torch.library.register_fake("ck::quant_gemm_out")
def _fake_quant_gemm_out(out: Tensor, a: Tensor, *arguments: Any, **options: Any) -> None:
    _require_device_of("a", a, out=out)
    _fake_quant_gemm(a, *arguments, **options)


def _scale_grid(shape: Sequence[int], block_size: Sequence[int]) -> list[int]:
    rows, columns = block_size
    grid = [1] * len(shape) if rows == -1 else list(shape)
    if len(shape) > 1 and rows > 1:
        grid[-2] = (shape[-2] + rows - 1) // rows
    grid[-1] = 1 if columns == -1 else (shape[-1] + columns - 1) // columns
    return grid


@torch.library.register_fake("ck::quantize")
def _fake_quantize(
    x: Tensor,
    dtype: str = "float8_e4m3fn",
    block_size: Sequence[int] = (1, 128),
    *,
    scale_dtype: str = "float32",
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _require_device_of("x", x, scale=scale)
    if scale is None:
        scale = x.new_empty(_scale_grid(x.shape, block_size), dtype=getattr(torch, scale_dtype))
    else:
        scale = scale.new_empty(scale.shape)
    if dtype not in ("int4", "fp4"):
        return x.new_empty(x.shape, dtype=getattr(torch, dtype)), scale
    # Bytes under any scale but E8M0 would be read back as INT4.
    needs_own_dtype = dtype == "fp4" and scale.dtype not in (torch.uint8, torch.float8_e8m0fnu)
    packed = torch.float4_e2m1fn_x2 if needs_own_dtype else torch.uint8
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=packed), scale


def _run_and_bump_version(keyset: Any, out: Tensor, *arguments: Any, **options: Any) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "torch_ck: out requires grad, and its graph would not describe the result; expected "
            "a tensor that does not, or a call under torch.no_grad()"
        )
    with torch._C._AutoDispatchBelowADInplaceOrView():
        below = keyset & torch._C._after_ADInplaceOrView_keyset
        QUANT_GEMM_OUT.redispatch(below, out, *arguments, **options)
    torch.autograd.graph.increment_version(out)


# The registrations last as long as this object.
_registry = torch.library.Library("ck", "IMPL")
for _name in ("quant_gemm", "quant_gemm_out", "quantize"):
    _registry.impl(_name, torch.library.fallthrough_kernel, "Autograd")
_registry.impl("quant_gemm_out", _run_and_bump_version, "ADInplaceOrView", with_keyset=True)
