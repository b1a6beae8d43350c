"""gfx942 computes in e4m3fnuz, where a byte means half of what it does in OCP's e4m3fn.

So weights keep their bytes and scales double. Only negative zero and NaN change their codes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from torch_ck._nn.weight import QuantWeight
from torch_ck._ops.formats import decode_scale

_NEGATIVE_ZERO = _FNUZ_NAN = 0x80
_OCP_NAN = 0x7F


def computes_in_fnuz(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx942")


def weight_from_ocp(weight: Tensor) -> Tensor:
    codes = weight.view(torch.uint8)
    codes = codes.masked_fill(codes == _NEGATIVE_ZERO, 0)
    return codes.masked_fill_(codes & 0x7F == _OCP_NAN, _FNUZ_NAN).view(torch.float8_e4m3fnuz)


def weight_to_ocp(weight: Tensor) -> Tensor:
    codes = weight.view(torch.uint8)
    return codes.masked_fill(codes == _FNUZ_NAN, _OCP_NAN).view(torch.float8_e4m3fn)


def scale_from_ocp(scale: Tensor) -> Tensor:
    """Widens first, since the double may not fit the scale's own dtype."""
    return decode_scale(scale) * 2


def from_ocp(weight: QuantWeight) -> QuantWeight:
    elements, scale = weight_from_ocp(weight.elements), scale_from_ocp(weight.scale)
    return replace(weight, elements=elements, scale=scale, format="float8_e4m3fnuz")


def scale_to_ocp(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (scale / 2).to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype).view(dtype)
