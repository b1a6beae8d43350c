"""The cases of `torch-ck check`.

A section yields a name and a function for each case. The function draws its data on the CPU, runs
an op on the device, and raises unless the result agrees with float64.
"""

from collections.abc import Callable

import torch

from torch_ck._check import gemm, layers, mhc, moe, quantize
from torch_ck._check.judge import Cases

SECTIONS: dict[str, Callable[[torch.device], Cases]] = {
    "quantize": quantize.cases,
    "quant_gemm": gemm.dense_cases,
    "grouped_quant_gemm": gemm.grouped_cases,
    "quant_gemm_list": gemm.list_cases,
    "quant_moe": moe.cases,
    "mhc": mhc.cases,
    "QuantLinear": layers.cases,
    "streams and graphs": gemm.ordering_cases,
}
