"""Runs the op from an installed package. Start it outside the checkout."""

import sys
from pathlib import Path

import torch

import torch_ck

assert Path(torch_ck.__file__).is_relative_to(sys.prefix), torch_ck.__file__
a, a_scale = torch_ck.quantize(torch.full((3, 256), 2.0))
b, b_scale = torch_ck.quantize(torch.full((32, 256), 0.5), block_size=(128, 128))
out = torch_ck.quant_gemm(a, torch_ck.preshuffle(b), a_scale, b_scale)
assert out.tolist() == [[256.0] * 32] * 3, out
print(f"torch_ck {torch_ck.__version__} runs under PyTorch {torch.__version__}")
