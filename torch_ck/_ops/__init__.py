"""The compiled ops: their libraries, fake kernels, typed functions and layouts."""

from torch_ck._ops import library  # first, so that an old PyTorch gets a clear error

# isort: split
from torch_ck._ops import tuning
from torch_ck._ops.functions import grouped_quant_gemm, quant_gemm, quant_gemm_list, quantize

# Pickles of version 0.1.0 look for these here.
__all__ = ["grouped_quant_gemm", "quant_gemm", "quant_gemm_list", "quantize"]

# The command reads the file itself, since `torch-ck tune` must run beside one that is outdated.
if not library.started_as_command():
    tuning.use_named_file()
