"""What the stable ABI cannot register from C++: fake kernels and autograd behaviour."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ck._ops import library  # noqa: F401 (defines the ops)

QUANT_GEMM = torch.ops.ck.quant_gemm.default
QUANT_GEMM_OUT = torch.ops.ck.quant_gemm_out.default
GROUPED_QUANT_GEMM = torch.ops.ck.grouped_quant_gemm.default
QUANT_GEMM_LIST = torch.ops.ck.quant_gemm_list.default
QUANT_LINEAR = torch.ops.ck._quant_linear.default
QUANTIZE = torch.ops.ck.quantize.default


def _require_device_of(name: str, reference: Tensor, **others: Tensor | None) -> None:
    """The fakes also serve real calls in which a single tensor is on the meta device."""
    for other, tensor in others.items():
        if tensor is not None and tensor.device != reference.device:
            raise RuntimeError(
                f"torch_ck: {other} is on {tensor.device}; expected the device of {name}, "
                f"{reference.device}"
            )


def _result(a: Tensor, weight: Sequence[int], n: int | None, dtype: torch.dtype | None) -> Tensor:
    if n is None:
        n = weight[0] if len(weight) == 2 else math.prod(weight[:-3]) * weight[-2]
    default_dtype = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
    return a.new_empty((*a.shape[:-1], n), dtype=dtype or default_dtype)


@torch.library.register_fake("ck::quant_gemm")
def _fake_quant_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    b_zero: Tensor | None = None,
    outer_scale: Tensor | None = None,
    n: int | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    _require_device_of("a", a, b=b, a_scale=a_scale, b_scale=b_scale)
    _require_device_of("a", a, bias=bias, b_zero=b_zero, outer_scale=outer_scale)
    if a.ndim == 0 or b.ndim not in (2, 4, 6):
        raise RuntimeError(
            f"a has shape {list(a.shape)} and b {list(b.shape)}; expected [..., K], and [N, K] or "
            "a result of torch_ck.preshuffle"
        )
    return _result(a, b.shape, n, out_dtype)


@torch.library.register_fake("ck::quant_gemm_out")
def _fake_quant_gemm_out(out: Tensor, a: Tensor, *arguments: Any, **options: Any) -> None:
    _require_device_of("a", a, out=out)
    _fake_quant_gemm(a, *arguments, **options)


@torch.library.register_fake("ck::grouped_quant_gemm")
def _fake_grouped_quant_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    b_zero: Tensor | None = None,
    outer_scale: Tensor | None = None,
    n: int | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    _require_device_of("a", a, b=b, offsets=offsets, a_scale=a_scale, b_scale=b_scale)
    _require_device_of("a", a, bias=bias, b_zero=b_zero, outer_scale=outer_scale)
    if a.ndim != 2 or b.ndim not in (3, 5, 7):
        raise RuntimeError(
            f"a has shape {list(a.shape)} and b {list(b.shape)}; expected [T, K], and [E, N, K] or "
            "what torch_ck.preshuffle makes of that"
        )
    return _result(a, b.shape[1:], n, out_dtype)


@torch.library.register_fake("ck::quant_gemm_list")
def _fake_quant_gemm_list(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    a_scale: Sequence[Tensor] | None = None,
    b_scale: Sequence[Tensor] | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> list[Tensor]:
    given = {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale}
    given |= {name: options.get(name) for name in ("bias", "b_zero", "outer_scale", "n", "split_k")}
    lists: dict[str, Sequence[Any]] = {
        name: entries for name, entries in given.items() if entries is not None
    }
    for name, entries in lists.items():
        if len(entries) != len(a):
            raise RuntimeError(
                f"torch_ck: {name} has {len(entries)} entries; expected {len(a)}, like a"
            )
    results = []
    for i in range(len(a)):
        _require_device_of("a[0]", a[0], a=a[i])
        problem = {name: entries[i] for name, entries in lists.items()}
        results.append(_fake_quant_gemm(**problem, out_dtype=out_dtype))
    return results


@torch.library.register_fake("ck::_quant_linear")
def _fake_quant_linear(x: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    b_scale, bias, b_zero, outer_scale, input_scale, n = arguments[:6]
    scales = {"weight_scale": b_scale, "outer_scale": outer_scale, "input_scale": input_scale}
    _require_device_of("x", x, weight=b, bias=bias, weight_zero=b_zero, **scales)
    return x.new_empty((*x.shape[:-1], n))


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


def _run_and_bump_version(
    op: Any, keyset: Any, out: Tensor, *arguments: Any, **options: Any
) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "torch_ck: out requires grad, and its graph would not describe the result; expected "
            "a tensor that does not, or a call under torch.no_grad()"
        )
    with torch._C._AutoDispatchBelowADInplaceOrView():
        below = keyset & torch._C._after_ADInplaceOrView_keyset
        op.redispatch(below, out, *arguments, **options)
    torch.autograd.graph.increment_version(out)


# The registrations last as long as this object.
_registry = torch.library.Library("ck", "IMPL")


def register_for_inference(*names: str) -> None:
    """Their results get no autograd graph, and an `out` counts as changed."""
    for name in names:
        _registry.impl(name, torch.library.fallthrough_kernel, "Autograd")
        if name.endswith("_out"):
            run = functools.partial(_run_and_bump_version, getattr(torch.ops.ck, name).default)
            _registry.impl(name, run, "ADInplaceOrView", with_keyset=True)


register_for_inference(
    "quant_gemm",
    "quant_gemm_out",
    "grouped_quant_gemm",
    "quant_gemm_list",
    "quantize",
    "_quant_linear",
)
