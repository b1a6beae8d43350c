import pytest
import torch
from emulation import fake_quantize

import torch_ck

DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": "int4", "fp4": "fp4"}


@pytest.mark.parametrize("block", [(1, 128), (1, 32), (1, -1), (-1, -1), (128, 128), (8, 64)])
@pytest.mark.parametrize(
    ("format", "scale_dtype"),
    [
        ("fp8", torch.float32),
        ("int8", torch.float16),
        ("int4", torch.bfloat16),
        ("fp4", torch.uint8),
        ("fp4", torch.float32),
    ],
)
def test_inverts_quantize(device, format, scale_dtype, block):
    torch.manual_seed(0)
    x = torch.randn(150, 288) * torch.linspace(0.1, 4, 288)
    pair = torch_ck.quantize(x.to(device), DTYPES[format], block, scale_dtype=scale_dtype)
    named = block if block == (8, 64) else None
    values = torch_ck.dequantize(*pair, named, out_dtype=torch.float64)
    assert torch.equal(values.cpu(), fake_quantize(x, format, block, scale_dtype))


def test_blocks_stay_inside_each_matrix_of_a_stack(device):
    x = torch.randn(3, 130, 160)
    pair = torch_ck.quantize(x.to(device), block_size=(128, 128))
    expected = torch.stack([fake_quantize(matrix, "fp8", (128, 128)) for matrix in x])
    assert torch.equal(torch_ck.dequantize(*pair, out_dtype=torch.float64).cpu(), expected)


def test_reads_bytes_as_the_op_does():
    byte, two = torch.tensor([[0x2F]], dtype=torch.uint8), torch.tensor([2.0])
    assert torch_ck.dequantize(byte, torch.tensor([128]).byte()).tolist() == [[-12, 2]]
    assert torch_ck.dequantize(byte, two, format="fp4").tolist() == [[-12, 2]]
    assert torch_ck.dequantize(byte, two).tolist() == [[14, -12]]
    assert torch_ck.dequantize(byte, two, zero=torch.tensor([0]).byte()).tolist() == [[30, 4]]


def test_refuses_a_scale_that_does_not_fit():
    q = torch.ones(64, 256, dtype=torch.int8)
    with pytest.raises(ValueError, match="block_size"):
        torch_ck.dequantize(q, torch.ones(2, 4))
    with pytest.raises(ValueError, match=r"expected \[2, 2\]"):
        torch_ck.dequantize(q, torch.ones(2, 4), (32, 128))
