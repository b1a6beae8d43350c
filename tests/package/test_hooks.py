import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import torch_ck
from torch_ck import QuantLinear


def test_forward_hooks_move_over_and_their_handles_still_work():
    model, x = nn.Sequential(nn.Linear(32, 8)).eval(), torch.randn(3, 32)
    twin = QuantLinear.from_linear(model[0])
    handles = [
        model[0].register_forward_pre_hook(lambda _, args: args[0].flip(0)),
        model[0].register_forward_hook(lambda _, args, kwargs, out: -out, with_kwargs=True),
    ]
    torch_ck.quantize_model(model)
    assert torch.equal(model(x), -twin(x.flip(0)))
    for handle in handles:
        handle.remove()
    assert torch.equal(model(x), twin(x))


def test_a_patched_forward_draws_a_warning():
    model = nn.Sequential(nn.Linear(32, 8))
    model[0].forward = torch.relu
    with pytest.warns(UserWarning, match="patched forward"):
        torch_ck.quantize_model(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda x: prune.identity(x, "bias")]
)
def test_a_layer_whose_tensors_a_hook_computes_is_left(wrap):
    hooked = wrap(nn.Linear(8, 8))
    model = nn.Sequential(nn.Linear(8, 8), hooked)
    with pytest.warns(UserWarning, match="such as 1, stay unquantized"):
        torch_ck.quantize_model(model)
    assert isinstance(model[0], QuantLinear)
    assert model[1] is hooked
    with pytest.raises(ValueError, match="a hook computes"):
        QuantLinear.from_linear(hooked)


def test_projections_with_hooks_stay_apart():
    mlp = nn.ModuleDict({name: nn.Linear(32, 16) for name in ("gate_proj", "up_proj")})
    mlp.up_proj.register_forward_hook(lambda _, args, out: out * 0)
    torch_ck.merge_projections(torch_ck.quantize_model(mlp))
    assert not mlp.up_proj(torch.ones(32)).any()
