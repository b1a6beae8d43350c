"""The data of one measurement, and the check of its result."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    zero_points: bool = False
    input_dtype: torch.dtype = torch.bfloat16
    activation_scale_dtype: torch.dtype = torch.float32


INT4 = Scheme("int4", GROUP, scale_dtype=torch.bfloat16)
MXFP4 = Scheme("fp4", (1, 32), scale_dtype=torch.uint8)
INT4_FP16 = replace(INT4, scale_dtype=torch.float16, input_dtype=torch.float16)

SCHEMES = {
    "fp8-block": Scheme("fp8", BLOCK, "fp8", GROUP),
    "fp8-row": Scheme("fp8", ROW, "fp8", ROW),
    "fp8-tensor": Scheme("fp8", TENSOR, "fp8", TENSOR),
    "int8-row": Scheme("int8", ROW, "int8", ROW),
    "int4-group": INT4,
    "int4-64": replace(INT4, weight_block=(1, 64)),
    "int4-32": replace(INT4, weight_block=(1, 32)),
    "int4-row": replace(INT4, weight_block=ROW),
    "int4-group-zeros": replace(INT4, zero_points=True),
    "int4-64-zeros": replace(INT4, weight_block=(1, 64), zero_points=True),
    "int4-32-zeros": replace(INT4, weight_block=(1, 32), zero_points=True),
    "mxfp4": MXFP4,
    "nvfp4": Scheme("fp4", (1, 16), scale_dtype=torch.float8_e4m3fn),
    "fp8-block-a16": Scheme("fp8", BLOCK),
    "fp8-row-a16": Scheme("fp8", ROW),
    "int8-row-a16": Scheme("int8", ROW),
    "int4-group-a8": Scheme("int4", GROUP, "fp8", GROUP, torch.bfloat16),
    "mxfp4-a8": Scheme("fp4", (1, 32), "fp8", ROW, torch.uint8),
    "int4-group-fp16": INT4_FP16,
    "int4-group-zeros-fp16": replace(INT4_FP16, zero_points=True),
    "mxfp4-fp16": replace(MXFP4, input_dtype=torch.float16),
    "fp8-row-fp16": Scheme("fp8", ROW, input_dtype=torch.float16),
    "int8-row-fp16": Scheme("int8", ROW, input_dtype=torch.float16),
}


def element_type(name: str, device: torch.device) -> Any:
    """What quantize takes for a format. FP8 is the kind that the device computes in."""
    if name != "fp8":
        return name if name in ("int4", "fp4") else getattr(torch, name)
    is_amd = device.type == "cuda" and torch.version.hip
    is_mi300 = is_amd and torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942")
    return torch.float8_e4m3fnuz if is_mi300 else torch.float8_e4m3fn


def gaussian(rows: int, k: int, device: torch.device) -> Tensor:
    """Random data whose size drifts along both axes, so that a misread scale shows."""
    drift = [2 ** torch.linspace(-0.5, 0.5, size, device=device) for size in (rows, k)]
    return torch.randn(rows, k, device=device).mul_(drift[0][:, None]).mul_(drift[1]).bfloat16()


class Weight:
    """One quantized weight, and the copies that contenders rotate through at every M."""

    def __init__(
        self,
        name: str,
        n: int,
        k: int,
        device: torch.device,
        rotated_bytes: int,
        scheme: Scheme | None = None,
    ) -> None:
        self.scheme_name, self.scheme = name, scheme or SCHEMES[name]
        self.n, self.k, self.device = n, k, device
        self.rotated_bytes = rotated_bytes
        block = self.scheme.weight_block
        self.q, self.scale = torch_ck.quantize(
            gaussian(n, k, device),
            element_type(self.scheme.weights, device),
            block,
            scale_dtype=self.scheme.scale_dtype,
        )
        self.zero = None
        if self.scheme.zero_points:
            self.zero = torch.randint_like(self.scale, 6, 11, dtype=torch.uint8)
        self.values = torch_ck.dequantize(self.q, self.scale, block, zero=self.zero)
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

    def zeros(self) -> list[Tensor] | None:
        return None if self.zero is None else self.copies("zero", self.zero.clone)

    @property
    def bytes(self) -> int:
        return sum(t.nbytes for t in (self.q, self.scale, self.zero) if t is not None)


class Stack(Weight):
    """The weights of several experts, under a leading axis."""

    def __init__(
        self, name: str, experts: int, n: int, k: int, device: torch.device, rotated_bytes: int
    ) -> None:
        super().__init__(name, n, k, device, rotated_bytes)
        each = [self, *(Weight(name, n, k, device, 0) for _ in range(experts - 1))]
        for field in ("q", "scale", "zero", "values"):
            if getattr(self, field) is not None:
                setattr(self, field, torch.stack([getattr(weight, field) for weight in each]))
        self.copy_count = copy_count(self.q.nbytes, rotated_bytes)


class Workload:
    """A weight and M rows of activations: `x` as a layer gets them, `a` as a GEMM does."""

    def __init__(self, weight: Weight, m: int) -> None:
        self.weight, self.m = weight, m
        self.x = gaussian(m, weight.k, weight.device).to(weight.scheme.input_dtype)
        self.a, self.a_scale, self.values = self.x, None, self.x.float()
        if block := weight.scheme.activation_block:
            dtype = element_type(weight.scheme.activations, weight.device)
            self.a, self.a_scale = torch_ck.quantize(
                self.x, dtype, block, scale_dtype=weight.scheme.activation_scale_dtype
            )
            self.values = torch_ck.dequantize(self.a, self.a_scale, block)

    @property
    def weight_bytes(self) -> int:
        return self.weight.bytes

    @property
    def bytes(self) -> int:
        inputs = sum(t.nbytes for t in (self.a, self.a_scale) if t is not None)
        return inputs + self.weight_bytes + 2 * self.m * self.weight.n

    def floor_seconds(self, terabytes_per_second: float, fp8_teraflops: float) -> float:
        teraflops = fp8_teraflops / self.a.element_size()
        operations = 2 * self.m * self.weight.n * self.weight.k
        return max(self.bytes / terabytes_per_second, operations / teraflops) / 1e12

    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        """Consecutive runs of rows, each with the weight that it meets."""
        return [(self.values, self.weight.values)]

    @functools.cached_property
    def _expected_and_bound(self) -> tuple[Tensor, Tensor]:
        # float32's own error is a ten-thousandth of the bound.
        expected = torch.cat([a @ b.T for a, b in self._factors()])
        bound = torch.cat([a.square() @ b.square().T for a, b in self._factors()])
        share = torch.finfo(self.x.dtype).eps / 2 + 2**-9
        return expected, bound.sqrt_().mul_(2**-6).add_(expected.abs(), alpha=share)

    def share_of_bound(self, out: Tensor) -> float:
        """The worst element's error over its error bound. Rows beyond M are a peer's padding."""
        expected, bound = self._expected_and_bound
        shares = (out[: self.m] - expected).abs_().div_(bound)
        return shares.nan_to_num_(nan=torch.inf, posinf=torch.inf).max().item()


class RoutedWorkload(Workload):
    """A stack, and rows that are sorted by expert: `counts` of them for each."""

    def __init__(self, weight: Stack, counts: list[int]) -> None:
        super().__init__(weight, sum(counts))
        self.counts = counts
        ends = list(itertools.accumulate(counts))
        self.offsets = torch.tensor(ends, dtype=torch.int32, device=weight.device)
        self.active = {e: slice(ends[e] - n, ends[e]) for e, n in enumerate(counts) if n}

    @property
    def weight_bytes(self) -> int:
        return self.weight.bytes // len(self.counts) * len(self.active)

    def _factors(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.values[rows], self.weight.values[e]) for e, rows in self.active.items()]
