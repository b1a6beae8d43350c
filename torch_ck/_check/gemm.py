"""Cases for the products: dense, grouped and in lists."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_ck
from torch_ck._check.judge import Cases, drifting, require_close, require_product

_TENSOR, _ROW, _GROUP, _MX, _BLOCK = (-1, -1), (1, -1), (1, 128), (1, 32), (128, 128)


@dataclass(frozen=True)
class Side:
    """How one operand is stored. Without a block it stays in 16 bits."""

    dtype: Any
    block: tuple[int, int] | None = None
    scale_dtype: torch.dtype = torch.float32
    zero_points: bool = False
    outer_scale: bool = False


def _fp8(dtype: torch.dtype) -> tuple[Side, Side]:
    return Side(dtype, _GROUP), Side(dtype, _BLOCK)


_E4M3, _BF16, _FP16 = torch.float8_e4m3fn, Side(torch.bfloat16), Side(torch.float16)
_MXFP4, _MXFP8 = Side("fp4", _MX, torch.uint8), Side(_E4M3, _MX, torch.uint8)
_NVFP4 = Side("fp4", (1, 16), _E4M3, outer_scale=True)
FORMATS = {
    "e4m3 blocks": _fp8(_E4M3),
    "e4m3fnuz blocks": _fp8(torch.float8_e4m3fnuz),
    "e5m2 blocks": _fp8(torch.float8_e5m2),
    "e5m2fnuz blocks": _fp8(torch.float8_e5m2fnuz),
    "e4m3 rows": (Side(_E4M3, _ROW), Side(_E4M3, _ROW)),
    "e4m3fnuz rows": (Side(torch.float8_e4m3fnuz, _ROW), Side(torch.float8_e4m3fnuz, _ROW)),
    "e4m3 tensors": (Side(_E4M3, _TENSOR), Side(_E4M3, _TENSOR)),
    "int8 rows": (Side(torch.int8, _ROW), Side(torch.int8, _ROW)),
    "mxfp8": (_MXFP8, _MXFP8),
    "mxfp4": (_MXFP4, _MXFP4),
    "nvfp4": (Side("fp4", (1, 16), _E4M3), _NVFP4),
    "e4m3 x int4": (Side(_E4M3, _GROUP), Side("int4", _GROUP, torch.bfloat16)),
    "e4m3 x mxfp4": (Side(_E4M3, _ROW), _MXFP4),
    "bf16 x e4m3": (_BF16, Side(_E4M3, _BLOCK)),
    "bf16 x int4": (_BF16, Side("int4", _GROUP, torch.bfloat16)),
    "bf16 x mxfp4": (_BF16, _MXFP4),
    "bf16 x nvfp4": (_BF16, _NVFP4),
    "bf16 x bf16": (_BF16, _BF16),
    "fp16 x int8": (_FP16, Side(torch.int8, _ROW)),
    "fp16 x int4 with zeros": (_FP16, Side("int4", _MX, torch.float16, zero_points=True)),
}


def _operand(name: str, side: Side, *shape: int) -> tuple[dict[str, Tensor], Tensor]:
    """The op's arguments for one operand, and its values in float64."""
    if side.block is None:
        data = drifting(*shape).to(side.dtype)
        return {name: data}, data.double()
    matrices = drifting(*shape).reshape(-1, *shape[-2:])
    each = (
        torch_ck.quantize(x, side.dtype, side.block, scale_dtype=side.scale_dtype) for x in matrices
    )
    data, scale = (
        torch.stack([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)
        for parts in zip(*each, strict=True)
    )
    tensors = {name: data, f"{name}_scale": scale}
    if side.zero_points:
        tensors["b_zero"] = torch.randint(5, 12, scale.shape, dtype=torch.uint8)
    zeros = tensors.get("b_zero", [None] * len(data))
    values = torch.stack(
        [
            torch_ck.dequantize(q, s, side.block, zero=zero, out_dtype=torch.float64)
            for q, s, zero in zip(data, scale, zeros, strict=True)
        ]
    )
    if side.outer_scale:
        tensors["outer_scale"] = torch.rand(values.shape[:2]) + 0.5
        values *= tensors["outer_scale"][..., None]
    if len(shape) == 2:
        return {key: tensor[0] for key, tensor in tensors.items()}, values[0]
    return tensors, values


class Product:
    """The tensors of one call on a device, and their values in float64."""

    def __init__(
        self, device: torch.device, format: str, layout: str, m: int, *b_shape: int
    ) -> None:
        a_side, b_side = FORMATS[format]
        a_tensors, self.a = _operand("a", a_side, m, b_shape[-1])
        b_tensors, self.b = _operand("b", b_side, *b_shape)
        if layout != "plain" and b_side.block:
            b_tensors["b"] = torch_ck.preshuffle(b_tensors["b"], layout == "permuteN")
        self.bias = 30 * torch.randn(b_shape[:-1])
        tensors = a_tensors | b_tensors | {"bias": self.bias}
        self.arguments: dict[str, Any] = {key: t.to(device) for key, t in tensors.items()}

    def verify(self, out: Tensor) -> None:
        require_product(out, self.a, self.b, self.bias)


def _dense(
    device: torch.device, format: str, layout: str, shape: tuple[int, int, int], **options: Any
) -> None:
    product = Product(device, format, layout, *shape)
    product.verify(torch_ck.quant_gemm(**product.arguments, **options))


def _into_out(device: torch.device, format: str) -> None:
    product = Product(device, format, "plain", 7, 50, 160)
    out = torch.full((7, 50), torch.nan).to(device)
    torch_ck.quant_gemm(**product.arguments, out=out, batch_invariant=True)
    product.verify(out)


def dense_cases(device: torch.device) -> Cases:
    # Decoding, a batch and a prompt, with sizes that end inside a tile and inside a block.
    calls = [
        ("plain", (1, 200, 672), None),
        ("preshuffled", (5, 208, 1024), 3),
        ("permuteN", (40, 192, 640), None),
        ("plain", (150, 136, 384), 2),
        ("preshuffled", (300, 272, 512), None),
    ]
    # The planners keep their largest tiles for products that fill a GPU.
    if device.type == "cuda":
        calls.append(("preshuffled", (2100, 2304, 512), None))
    for format in FORMATS:
        for layout, shape, split_k in calls:
            name = f"{format}, {'x'.join(map(str, shape))}, {layout}, split_k={split_k}"
            yield name, partial(_dense, device, format, layout, shape, split_k=split_k)
        yield f"{format}, batch-invariant into out", partial(_into_out, device, format)


def _grouped(device: torch.device, format: str, layout: str, counts: tuple[int, ...]) -> None:
    ends = list(itertools.accumulate(counts))
    product = Product(device, format, layout, ends[-1] + 2, len(counts), 144, 384)
    offsets = torch.tensor(ends, dtype=torch.int32).to(device)
    out = torch_ck.grouped_quant_gemm(**product.arguments, offsets=offsets).cpu()
    for expert, (begin, end) in enumerate(itertools.pairwise([0, *ends])):
        rows = slice(begin, end)
        require_product(out[rows], product.a[rows], product.b[expert], product.bias[expert])
    require_close(out[ends[-1] :], torch.zeros(2, 144), 0)


def grouped_cases(device: torch.device) -> Cases:
    for format in FORMATS:
        for layout, counts in (("plain", (1, 0, 3, 2)), ("preshuffled", (70, 0, 150))):
            name = f"{format}, {layout}, rows {counts}"
            yield name, partial(_grouped, device, format, layout, counts)


def _list(device: torch.device, format: str) -> None:
    products = [
        Product(device, format, "plain", 3, 40, 256),
        Product(device, format, "preshuffled", 33, 144, 384),
    ]
    lists: dict[str, Any] = {k: [p.arguments[k] for p in products] for k in products[0].arguments}
    for product, out in zip(products, torch_ck.quant_gemm_list(**lists), strict=True):
        product.verify(out)


def list_cases(device: torch.device) -> Cases:
    for format in FORMATS:
        yield format, partial(_list, device, format)


def _on_side_stream(device: torch.device, captured: bool) -> None:
    first, second = (Product(device, "e4m3 blocks", "preshuffled", 4, 256, 1024) for _ in range(2))
    call = partial(torch_ck.quant_gemm, **first.arguments, split_k=4)
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                out = call()
        with torch.cuda.stream(stream):
            # Only a launch that comes after these copies gives the second product.
            for key, tensor in first.arguments.items():
                tensor.copy_(second.arguments[key])
            if captured:
                graph.replay()
            else:
                out = call()
        stream.synchronize()
    second.verify(out)


def ordering_cases(device: torch.device) -> Cases:
    if device.type == "cuda":
        yield "a side stream", partial(_on_side_stream, device, captured=False)
        yield "a captured graph", partial(_on_side_stream, device, captured=True)
