"""Quantized GEMM for PyTorch. Importing this package registers `torch.ops.ck`."""

from torch_ck import _library  # noqa: F401 (first, so that an old PyTorch gets a clear error)

# isort: split
from torch_ck import layouts
from torch_ck._dequantize import dequantize
from torch_ck._linear import QuantLinear
from torch_ck._model import quantize_model
from torch_ck._ops import quant_gemm, quantize
from torch_ck._preshuffle import preshuffle, unshuffle

__version__ = "0.1.0"

__all__ = [
    "QuantLinear",
    "dequantize",
    "layouts",
    "preshuffle",
    "quant_gemm",
    "quantize",
    "quantize_model",
    "unshuffle",
]
