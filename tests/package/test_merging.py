import copy

import pytest
import torch
from emulation import ALL_SCHEMES, EmulatedLinear
from torch import nn

import torch_ck
from torch_ck import QuantLinear

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("widths", [(256, 128, 40), (192, 24, 200)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_merged_layers_keep_every_weight(device, scheme, widths):
    torch.manual_seed(0)
    linears = [nn.Linear(320, n, bias=index == 1).to(device) for index, n in enumerate(widths)]
    for index, linear in enumerate(linears):
        linear.weight.data *= 3**index
    merged = torch_ck.merge_linears([QuantLinear.from_linear(x, scheme) for x in linears])
    twins = [EmulatedLinear.of(linear, scheme) for linear in linears]

    values = merged.dequantize(torch.float64)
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


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({f"{name}_proj": nn.Linear(64, 48) for name in "qkv"})

    def forward(self, x, program):
        return program(x, *self.layers.values())


def in_turn(x, q, k, v):
    return q(x), k(x), v(x)


def on_other_inputs(x, q, k, v):
    return q(x), k(x + 1), v(x), k(x)


def with_changes_in_place(x, q, k, v):
    return q(x), k(x.add_(1)).mul_(2), k(x), v(x)


@pytest.fixture
def apart_and_merged(device):
    torch.manual_seed(0)
    apart = torch_ck.quantize_model(Attention().eval(), "int8-row")
    merged = copy.deepcopy(torch_ck.merge_projections(copy.deepcopy(apart)))
    return apart.to(device), merged.to(device)


@pytest.mark.parametrize("program", [in_turn, on_other_inputs, with_changes_in_place])
def test_merged_projections_answer_for_their_own_inputs(device, apart_and_merged, program):
    apart, merged = apart_and_merged
    products = []
    merged.layers.q_proj.merged.register_forward_hook(lambda *_: products.append(1))
    x = torch.randn(2, 3, 64).to(device)
    torch.testing.assert_close(merged(x.clone(), program), apart(x.clone(), program))
    assert (len(products) == 1) == (program is in_turn)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_projection_called_alone_leaves_nothing_stale(device, apart_and_merged, mode):
    apart, merged = apart_and_merged
    with mode():
        x = torch.randn(3, 64).to(device)
        with pytest.raises(ZeroDivisionError):
            merged(x, lambda x, q, k, v: (q(x), 1 / 0))
        for name in ("k_proj", "q_proj", "v_proj", "k_proj"):
            x.data.normal_()
            torch.testing.assert_close(merged.layers[name](x), apart.layers[name](x))
