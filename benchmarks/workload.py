"""The data of one measurement, and the check of its result."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timing import copy_count
from torch import Tensor

import torch_ck

GROUP, BLOCK, ROW, TENSOR = (1, 128), (128, 128), (1, -1), (-1, -1)


@dataclass(frozen=True)
class Scheme:
    weights: str
    weight_block: tuple[int, int]
    activations: str = "none"
    activation_block: tuple[int, int] | None = None
    scale_dtype: torch.dtype = torch.float32


SCHEMES = {
    "fp8-block": Scheme("fp8", BLOCK, "fp8", GROUP),
    "fp8-row": Scheme("fp8", ROW, "fp8", ROW),
    "fp8-tensor": Scheme("fp8", TENSOR, "fp8", TENSOR),
    "int8-row": Scheme("int8", ROW, "int8", ROW),
    "int4-group": Scheme("int4", GROUP, scale_dtype=torch.bfloat16),
    "mxfp4": Scheme("fp4", (1, 32), scale_dtype=torch.uint8),
    "fp8-block-a16": Scheme("fp8", BLOCK),
    "fp8-row-a16": Scheme("fp8", ROW),
    "int8-row-a16": Scheme("int8", ROW),
    "int4-group-a8": Scheme("int4", GROUP, "fp8", GROUP, torch.bfloat16),
    "mxfp4-a8": Scheme("fp4", (1, 32), "fp8", ROW, torch.uint8),
}


def element_type(name: str, device: torch.device) -> Any:
    """What quantize takes for a format. FP8 is the kind that the device computes in."""
    if name != "fp8":
        return torch.int8 if name == "int8" else name
    is_amd = device.type == "cuda" and torch.version.hip
    is_mi300 = is_amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942")
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def gaussian(rows: int, k: int, device: torch.device) -> Tensor:
    """Random data whose size drifts along both axes, so that a misread scale shows."""
    drift = [2 ** torch.linspace(-0.5, 0.5, size, device=device) for size in (rows, k)]
    return torch.randn(rows, k, device=device).mul_(drift[0][:, None]).mul_(drift[1]).bfloat16()


class Weight:
    """One quantized weight, and the copies that contenders rotate through at every M."""

    def __init__(self, name: str, n: int, k: int, device: torch.device, rotated_bytes: int) -> None:
        self.scheme_name, self.scheme = name, SCHEMES[name]
        self.n, self.k, self.device = n, k, device
        self.rotated_bytes = rotated_bytes
        block = self.scheme.weight_block
        self.q, self.scale = torch_ck.quantize(
            gaussian(n, k, device),
            element_type(self.scheme.weights, device),
            block,
            scale_dtype=self.scheme.scale_dtype,
        )
        self.values = torch_ck.dequantize(self.q, self.scale, block)
        self.copy_count = copy_count(self.q.nbytes, rotated_bytes)
        self.prepared: dict[str, list[Any]] = {}

    def copies(self, form: str, make: Callable[[], Tensor], count: int | None = None) -> list[Any]:
        """Clones of what `make` returns, which runs once for each `form`."""
        if form not in self.prepared:
            first = make()
            self.prepared[form] = [first.clone() for _ in range(count or self.copy_count)]
        return self.prepared[form]

    def plain(self) -> list[Tensor]:
        return self.copies("plain", lambda: self.q)

    def scales(self) -> list[Tensor]:
        return self.copies("scale", lambda: self.scale)


class Workload:
    """A weight and M rows of activations: `x` as a layer gets them, `a` as a GEMM does."""

    def __init__(self, weight: Weight, m: int) -> None:
        self.weight, self.m = weight, m
        self.x = gaussian(m, weight.k, weight.device)
        self.a, self.a_scale, self.values = self.x, None, self.x.float()
        if block := weight.scheme.activation_block:
            dtype = element_type(weight.scheme.activations, weight.device)
            self.a, self.a_scale = torch_ck.quantize(self.x, dtype, block)
            self.values = torch_ck.dequantize(self.a, self.a_scale, block)

    @property
    def bytes(self) -> int:
        moved = (self.a, self.a_scale, self.weight.q, self.weight.scale)
        return sum(t.nbytes for t in moved if t is not None) + 2 * self.m * self.weight.n

    def floor_seconds(self, terabytes_per_second: float, fp8_teraflops: float) -> float:
        teraflops = fp8_teraflops / self.a.element_size()
        operations = 2 * self.m * self.weight.n * self.weight.k
        return max(self.bytes / terabytes_per_second, operations / teraflops) / 1e12

    @functools.cached_property
    def _expected_and_bound(self) -> tuple[Tensor, Tensor]:
        # float32's own error is a ten-thousandth of the bound.
        expected = self.values @ self.weight.values.T
        bound = (self.values.square() @ self.weight.values.square().T).sqrt_().mul_(2**-6)
        return expected, bound.add_(expected.abs(), alpha=2**-8 + 2**-9)

    def share_of_bound(self, out: Tensor) -> float:
        """The worst element's error over its error bound. Rows beyond M are a peer's padding."""
        expected, bound = self._expected_and_bound
        shares = (out[: self.m] - expected).abs_().div_(bound)
        return shares.nan_to_num_(nan=torch.inf, posinf=torch.inf).max().item()
