import pytest
import torch
from torch import nn

import torch_ck


def operands(device):
    return {
        "a": torch.ones(2, 32, dtype=torch.bfloat16, device=device),
        "b": torch.full((4, 16), 0x99, dtype=torch.uint8, device=device),
        "a_scale": torch.ones(1, device=device),
        "b_scale": torch.ones(1, device=device),
        "bias": torch.ones(4, device=device),
        "b_zero": torch.full((1,), 8, dtype=torch.uint8, device=device),
    }


@pytest.mark.parametrize("name", [*operands("meta"), "out"])
def test_one_meta_tensor_is_refused(device, name):
    arguments = operands(device) | {"out": torch.zeros(2, 4, device=device)}
    arguments[name] = arguments[name].to("meta")
    message = "expected the device of a, meta" if name == "a" else f"{name} is on meta; expected"
    for out in [arguments.pop("out")] + ([] if name == "out" else [None]):
        with pytest.raises(RuntimeError, match=message):
            torch_ck.quant_gemm(**arguments, out=out)


def test_quantize_and_layers_refuse_a_mix_with_meta(device):
    x = torch.ones(2, 32, device=device)
    with pytest.raises(RuntimeError, match="scale is on meta; expected the device of x"):
        torch_ck.quantize(x, scale=torch.ones(1, device="meta"))
    layer = torch_ck.QuantLinear.from_linear(nn.Linear(32, 4, device="meta"))
    with pytest.raises(RuntimeError, match="weight is on meta; expected the device of x"):
        layer(x)
    assert layer(x.to("meta")).shape == (2, 4)


def test_out_may_require_grad_only_outside_grad_mode(device):
    arguments, leaf = operands(device), torch.ones(2, 4, device=device, requires_grad=True)
    for out in (leaf * 1, leaf):
        with pytest.raises(RuntimeError, match="out requires grad"):
            torch_ck.quant_gemm(**arguments, out=out)
        assert (out == 1).all()
    with torch.no_grad():
        assert (torch_ck.quant_gemm(**arguments, out=leaf) == 33).all()
    arguments["a"].requires_grad_()
    assert (torch_ck.quant_gemm(**arguments, out=torch.zeros_like(leaf)) == 33).all()
