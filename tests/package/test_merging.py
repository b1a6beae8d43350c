import copy

import pytest
import torch
from emulation import SCHEMES, EmulatedLinear
from torch import nn

import torch_ck
from torch_ck import QuantLinear

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("widths", [(256, 128, 40), (192, 24, 200)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_merged_layers_keep_every_weight(device, scheme, widths):
    torch.manual_seed(0)
    linears = [nn.Linear(320, n, bias=index == 1).to(device) for index, n in enumerate(widths)]
    for index, linear in enumerate(linears):
        linear.weight.data *= 3**index
    merged = torch_ck.merge_linears([QuantLinear.from_linear(x, scheme) for x in linears])
    twins = [EmulatedLinear.of(linear, scheme) for linear in linears]

    state = merged.state_dict()
    values = torch_ck.dequantize(
        state["weight"], state["weight_scale"], merged.block_size, out_dtype=torch.float64
    )
    assert torch.equal(values.cpu(), torch.cat([twin.values for twin in twins]))
    x = torch.randn(5, 320).to(device)
    for twin, part in zip(twins, merged(x).split(widths, -1), strict=True):
        twin.check(x, part)


def test_groups_zero_points_and_scale_dtypes_may_differ(device):
    nines = torch.full((1, 32), 0x99, dtype=torch.uint8)
    zero = torch.tensor([[0, 4]], dtype=torch.uint8)
    layers = [
        QuantLinear(nines, torch.tensor([[1.0, 2.0]]), weight_zero=zero),
        QuantLinear(nines, torch.tensor([0.5], dtype=torch.float16)),
    ]
    merged = torch_ck.merge_linears(layers).to(device)
    assert merged(torch.ones(64, device=device)).tolist() == [32 * 9 + 32 * 5 * 2, 64 * 0.5]


def test_layers_that_round_their_input_differently_stay_apart():
    weight, one = torch.ones(16, 32).to(E4M3), torch.ones(1)
    mlp = nn.Module()
    mlp.gate_proj = QuantLinear(weight, one, activations="fp8", input_scale=one)
    mlp.up_proj = QuantLinear(weight, one, activations="fp8", input_scale=2 * one)
    with pytest.raises(ValueError, match="differ in input_scale"):
        torch_ck.merge_linears([mlp.gate_proj, mlp.up_proj])
    assert isinstance(torch_ck.merge_projections(mlp).up_proj, QuantLinear)


def test_a_merged_projection_answers_for_its_own_input(device):
    torch.manual_seed(0)
    names = ("q_proj", "k_proj", "v_proj")
    apart = nn.ModuleDict({name: nn.Linear(64, 48) for name in names}).eval()
    merged = torch_ck.merge_projections(copy.deepcopy(torch_ck.quantize_model(apart, "int8-row")))
    apart.to(device), merged.to(device)
    products = []
    merged.q_proj.merged.register_forward_hook(lambda *_: products.append(1))

    x, other = torch.randn(2, 3, 64).to(device)
    for name in names:
        torch.testing.assert_close(merged[name](x), apart[name](x))
    assert len(products) == 1
    x += 1
    for name, value in [("k_proj", x), ("q_proj", x), ("v_proj", other)]:
        torch.testing.assert_close(merged[name](value), apart[name](value))
