"""A layer's product on random data, and the other libraries' calls for it."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ck
from torch_ck._nn.fnuz import computes_in_fnuz
from torch_ck._nn.schemes import quantized, scheme_named
from torch_ck._nn.weight import dequantized

_MOST_COPIES = 128

# A call for each copy of the weight, and the workload whose result it must give.
Peer = tuple[Callable[[int], Tensor], "Workload"]


class Workload:
    """One weight in several copies, so that each call finds its own in memory, not in a cache."""

    def __init__(self, name: str, n: int, k: int, device: torch.device, rotated_bytes: int) -> None:
        self.name, self.scheme = name, scheme_named(name)
        if self.scheme.weight_dtype == torch.float8_e4m3fn and computes_in_fnuz(device):
            self.scheme = dataclasses.replace(self.scheme, weight_dtype=torch.float8_e4m3fnuz)
        self.weight = quantized(torch.randn(n, k, device=device).bfloat16(), self.scheme)
        self.values = dequantized(self.weight, torch.float32)
        self.copies = min(rotated_bytes // self.weight.elements.nbytes + 1, _MOST_COPIES)
        self._shuffled = self._copied(torch_ck.preshuffle(self.weight.elements, pad=True))
        self._rotated_bytes = rotated_bytes

    def _copied(self, tensor: Tensor) -> list[Tensor]:
        return [tensor.clone() for _ in range(self.copies)]

    def draw_input(self, m: int) -> None:
        scheme, (n, k) = self.scheme, self.weight.shape
        self.a = self.x = torch.randn(m, k, device=self.values.device).bfloat16()
        self.a_scale, values = None, self.x.float()
        if scheme.activations != "none":
            block = (-1, -1) if scheme.block_size == (-1, -1) else (1, scheme.block_size[1])
            self.a, self.a_scale = torch_ck.quantize(
                self.x, scheme.weight_dtype, block, scale_dtype=self.weight.scale.dtype
            )
            values = torch_ck.dequantize(self.a, self.a_scale, block)
            self.x = values.bfloat16()
        self._expected = values @ self.values.T
        self._tolerance = 2**-5 * (self._expected.abs() + self._expected.square().mean().sqrt())
        self._keywords: dict[str, Any] = {
            "b_zero": self.weight.zero,
            "outer_scale": self.weight.outer_scale,
            "block_size": self.weight.block_size,
            "b_format": self.weight.format if self.weight.format in ("int4", "fp4") else None,
            "n": n,
        }

    def is_right(self, out: Tensor) -> bool:
        return bool(((out.float() - self._expected).abs() <= self._tolerance).all())

    def ours(self, copy: int, function: Callable[..., Any] = torch_ck.quant_gemm) -> Any:
        b, b_scale = self._shuffled[copy], self.weight.scale
        return function(self.a, b, self.a_scale, b_scale, **self._keywords)

    def peers(self) -> dict[str, Callable[[], Peer]]:
        """Each prepares its own copies of the weight when called, and may raise."""
        found = {"bfloat16": self._bfloat16}
        if self.name in ("fp8-row", "fp8-tensor"):
            found["_scaled_mm"] = self._scaled_mm
        else:
            found["_scaled_mm as fp8-row"] = self._scaled_mm_by_rows
        if self.name in ("fp8-block", "fp8-row", "int8-row") and find_spec("aiter"):
            found["aiter"] = self._aiter
        return found

    def _bfloat16(self) -> Peer:
        b = self._copied(self.values.bfloat16())
        return lambda copy: F.linear(self.x, b[copy]), self

    def _scaled_mm(self) -> Peer:
        b = [plain.T for plain in self._copied(self.weight.elements)]
        a_scale, b_scale = self.a_scale, self.weight.scale.view(1, -1)
        assert a_scale is not None
        product = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
        return lambda copy: product(self.a, b[copy], a_scale, b_scale), self

    def _scaled_mm_by_rows(self) -> Peer:
        """It takes few of the schemes, and under ROCm no blocks."""
        n, k = self.weight.shape
        rows = Workload("fp8-row", n, k, self.values.device, self._rotated_bytes)
        rows.draw_input(len(self.x))
        return rows._scaled_mm()

    def _aiter(self) -> Peer:
        # Its preshuffled kernels are for FP8, and read group scales in column-major order.
        aiter, plain, a_scale = importlib.import_module("aiter"), self.weight.elements, self.a_scale
        assert a_scale is not None
        if self.name == "int8-row":
            gemm, b = aiter.gemm_a8w8, self._copied(plain)
        else:
            kind = "blockscale_" if self.name == "fp8-block" else ""
            gemm = getattr(aiter, f"gemm_a8w8_{kind}bpreshuffle")
            b = [shuffled.view(plain.shape) for shuffled in self._shuffled]
            a_scale = a_scale.T.contiguous().view(a_scale.shape)
        product = functools.partial(gemm, dtype=torch.bfloat16)
        return lambda copy: product(self.a, b[copy], a_scale, self.weight.scale), self
