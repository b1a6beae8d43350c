"""Quantized GEMM for PyTorch. Importing this package registers `torch.ops.ck`."""

from typing import TYPE_CHECKING

from torch_ck import _ops  # noqa: F401 (first, so that an old PyTorch gets a clear error)

# isort: split
from torch_ck import layouts
from torch_ck._compat import old_names as _old_names
from torch_ck._models.loading import from_pretrained
from torch_ck._models.saving import save_pretrained
from torch_ck._models.swap import quantize_model
from torch_ck._nn.activation import ExpertActivation
from torch_ck._nn.experts import QuantExperts
from torch_ck._nn.layer_parts import merge_linears
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.merge import merge_projections
from torch_ck._nn.parallel import ColumnParallelLinear, RowParallelLinear
from torch_ck._ops.dequantize import dequantize
from torch_ck._ops.functions import (
    explain,
    grouped_quant_gemm,
    quant_gemm,
    quant_gemm_list,
    quantize,
)
from torch_ck._ops.mhc import mhc_post, mhc_pre
from torch_ck._ops.moe import quant_moe
from torch_ck._ops.preshuffle import preshuffle, unshuffle

if TYPE_CHECKING:
    from torch_ck._models.config import TorchCkConfig as TorchCkConfig

_old_names.register()

__version__ = "0.1.0"

__all__ = [
    "ColumnParallelLinear",
    "ExpertActivation",
    "QuantExperts",
    "QuantLinear",
    "RowParallelLinear",
    "dequantize",
    "explain",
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
    "quant_moe",
    "quantize",
    "quantize_model",
    "save_pretrained",
    "unshuffle",
]


def __getattr__(name: str) -> object:
    """`TorchCkConfig` needs Transformers, which is optional and slow to import."""
    if name != "TorchCkConfig":
        raise AttributeError(f"module 'torch_ck' has no attribute {name!r}")
    from torch_ck._models.saving import require_transformers

    require_transformers()
    from torch_ck._models.quantizer import TorchCkConfig

    return TorchCkConfig
