"""Quantized GEMM for PyTorch. Importing this package registers `torch.ops.ck`."""

from torch_ck import _library  # noqa: F401 (first, so that an old PyTorch gets a clear error)

# isort: split
from torch_ck import layouts
from torch_ck._dequantize import dequantize
from torch_ck._experts import QuantExperts
from torch_ck._linear import QuantLinear
from torch_ck._loading import from_pretrained
from torch_ck._merge import merge_projections
from torch_ck._mhc import mhc_post, mhc_pre
from torch_ck._model import quantize_model
from torch_ck._ops import grouped_quant_gemm, quant_gemm, quant_gemm_list, quantize
from torch_ck._parallel import ColumnParallelLinear, RowParallelLinear
from torch_ck._preshuffle import preshuffle, unshuffle
from torch_ck._regroup import merge_linears
from torch_ck._saving import save_pretrained

__version__ = "0.1.0"

__all__ = [
    "ColumnParallelLinear",
    "QuantExperts",
    "QuantLinear",
    "RowParallelLinear",
    "dequantize",
    "from_pretrained",
    "grouped_quant_gemm",
    "layouts",
    "merge_linears",
    "merge_projections",
    "mhc_post",
    "mhc_pre",
    "preshuffle",
    "quant_gemm",
    "quant_gemm_list",
    "quantize",
    "quantize_model",
    "save_pretrained",
    "unshuffle",
]
