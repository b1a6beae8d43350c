import pytest
import torch
from emulation import fake_quantize, fake_quantize_nvfp4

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


def test_both_levels_of_nvfp4_are_made_and_undone(device):
    torch.manual_seed(0)
    x = torch.randn(3, 20, 64) * torch.tensor([1e-6, 1, 1e6])[:, None, None]
    nvfp4 = {"dtype": "fp4", "block_size": (1, 16), "scale_dtype": torch.float8_e4m3fn}
    outers = [torch_ck.quantize(matrix, **nvfp4, outer_scale=True)[2] for matrix in x.to(device)]
    outer = torch.cat(outers)
    q, scale = torch_ck.quantize(x.to(device), **nvfp4, outer_scale=outer)
    values = torch_ck.dequantize(q, scale, outer_scale=outer, out_dtype=torch.float64)
    assert torch.equal(values.cpu(), torch.stack([fake_quantize_nvfp4(matrix) for matrix in x]))
    assert scale.float().amax((1, 2)).tolist() == [448] * 3

    with pytest.raises(ValueError, match=r"first axes of \[3, 20\]"):
        torch_ck.dequantize(q, scale, outer_scale=outer[:2])
    with pytest.raises(RuntimeError, match="FP8 scales"):
        torch_ck.quantize(x, "fp4", outer_scale=True)


def test_blocks_stay_inside_each_matrix_of_a_stack(device):
    x = torch.randn(3, 130, 160)
    pair = torch_ck.quantize(x.to(device), block_size=(128, 128))
    expected = torch.stack([fake_quantize(matrix, "fp8", (128, 128)) for matrix in x])
    assert torch.equal(torch_ck.dequantize(*pair, out_dtype=torch.float64).cpu(), expected)


@pytest.mark.parametrize("block", [(1, 128), (1, -1), (128, 128), (-1, 128), (-1, -1)])
@pytest.mark.parametrize("shape", [(4, 1, 256), (4, 1, 128), (4, 64, 64), (2, 1, 3, 200), (256,)])
def test_inverts_quantize_on_stacks_of_small_matrices(device, shape, block):
    x = torch.randn(shape)
    pair = torch_ck.quantize(x.to(device), block_size=block)
    matrices = x.view(-1, *shape[-2:]) if block[0] == 128 else [x]
    expected = torch.stack([fake_quantize(matrix, "fp8", block) for matrix in matrices]).view(shape)
    for named in (None, block):
        values = torch_ck.dequantize(*pair, named, out_dtype=torch.float64)
        assert torch.equal(values.cpu(), expected)


@pytest.mark.parametrize("groups", [(), (1,), (2,)])
@pytest.mark.parametrize("leading", [(2, 3), (6, 1), (1, 1)])
def test_reads_scales_with_flattened_rows(leading, groups):
    q = torch.ones(*leading, 256, dtype=torch.int8)
    scale = torch.rand(leading[0] * leading[1], *groups)
    expected = scale.flatten().repeat_interleave(q.numel() // scale.numel()).view(q.shape)
    assert torch.equal(torch_ck.dequantize(q, scale), expected)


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
    with pytest.raises(ValueError, match="the scale has shape"):
        torch_ck.dequantize(q, torch_ck.layouts.shuffle_aq(torch.ones(64, 2), 1))
    with pytest.raises(ValueError, match="block_size is"):
        torch_ck.dequantize(q, torch.ones(2, 4), (0, 0))
    with pytest.raises(ValueError, match="scale has dtype float64"):
        torch_ck.dequantize(q, torch.ones(1).double())
