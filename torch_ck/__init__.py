"""Quantized GEMM for PyTorch. Importing this package registers `torch.ops.ck`."""

from torch_ck._dequantize import dequantize
from torch_ck._ops import quant_gemm, quantize
from torch_ck._preshuffle import preshuffle, unshuffle

__version__ = "0.1.0"

__all__ = ["dequantize", "preshuffle", "quant_gemm", "quantize", "unshuffle"]
