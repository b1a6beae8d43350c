"""Cases for `quantize`."""

import itertools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import torch_ck
from torch_ck._check.judge import Cases, drifting, require_close

_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_LARGEST: dict[Any, float] = {dtype: torch.finfo(dtype).max for dtype in _FP8}
_LARGEST |= {torch.int8: 127, "int4": 7, "fp4": 6}
# Each with the dtypes of its input and of its scales.
_BLOCKS = {
    (1, 128): (torch.bfloat16, torch.float32),
    (1, 32): (torch.float16, torch.uint8),
    (1, -1): (torch.bfloat16, torch.bfloat16),
    (128, 128): (torch.float32, torch.float32),
    (-1, -1): (torch.float16, torch.float32),
}


def _check(
    device: torch.device,
    dtype: Any,
    block: tuple[int, int],
    input_dtype: torch.dtype,
    scale_dtype: torch.dtype,
) -> None:
    x = drifting(130, 288).to(input_dtype)
    q, scale = (
        t.cpu() for t in torch_ck.quantize(x.to(device), dtype, block, scale_dtype=scale_dtype)
    )

    sizes = [size if b == -1 else b for size, b in zip(x.shape, block, strict=True)]
    exact = F.max_pool2d(x.double().abs()[None], sizes, ceil_mode=True)[0] / _LARGEST[dtype]
    if scale_dtype == torch.uint8:
        scales = 2 ** (scale.double() - 127)
        require_close(scales, 2 ** exact.log2().ceil(), 0)
    else:
        scales = scale.double()
        require_close(scales, exact, exact * torch.finfo(scale_dtype).eps / 2)

    # No value of the format may lie nearer to the quotient, which was rounded to float32.
    spread = scales.repeat_interleave(sizes[0], 0).repeat_interleave(sizes[1], 1)
    quotient = x.double() / spread[: x.shape[0], : x.shape[1]]
    decode = partial(
        torch_ck.dequantize,
        format=dtype if dtype in ("int4", "fp4") else None,
        out_dtype=torch.float64,
    )
    values = decode(torch.arange(256, dtype=torch.uint8).view(q.dtype))
    values = values[values.isfinite()].unique()
    nearest = values[torch.bucketize(quotient, (values[1:] + values[:-1]) / 2)]
    require_close(decode(q), quotient, (nearest - quotient).abs() + 2**-22 * quotient.abs())


def cases(device: torch.device) -> Cases:
    for dtype, block in itertools.product(_LARGEST, _BLOCKS):
        if dtype != "int4" or _BLOCKS[block][1] != torch.uint8:
            name = f"{str(dtype).removeprefix('torch.')} in blocks of {block}"
            yield name, partial(_check, device, dtype, block, *_BLOCKS[block])
    yield "nvfp4", partial(_check, device, "fp4", (1, 16), torch.bfloat16, torch.float8_e4m3fn)
