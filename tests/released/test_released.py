"""Programs written for version 0.1.0 still run, and what they stored still opens."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from release_fixtures import (
    SCHEMES,
    interface,
    linear_from,
    new_experts,
    new_layer,
    new_merged,
    public_objects,
)

import torch_ck

FOLDER = Path(__file__).parent / "0.1.0"
RELEASED = json.loads((FOLDER / "interface.json").read_text())
STATES = torch.load(FOLDER / "states.pt")
MODULES = [(kind, name) for kind in ("layers", "experts") for name in STATES[kind]]


def require_close(out, expected, share=2**-7):
    """Devices add in different orders, which may flip a later rounding."""
    assert out.dtype == expected.dtype
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=share * expected.abs().max())


def require_same_bits(state, expected):
    assert state.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (state[key].dtype, state[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(state[key].cpu().view(torch.uint8), tensor.view(torch.uint8)), key


def require_as_recorded(module, record, device):
    require_same_bits(module.state_dict(), record["state"])
    out = module.to(device)(*(tensor.to(device) for tensor in record["inputs"]))
    require_close(out, record["output"], 2**-7 if device == "cpu" else 2**-4)


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_only_grows(name):
    old, new = RELEASED["signatures"][name], interface()["signatures"][name]
    positional = [parameter for parameter in old if "POSITIONAL" in parameter]
    assert new[: len(positional)] == positional
    assert set(old) <= set(new)
    assert not [p for p in set(new) - set(old) if p.endswith("required") and "VAR_" not in p]


@pytest.mark.parametrize("name", RELEASED["schemas"])
def test_a_schema_only_grows(name):
    old = torch._C.parse_schema(RELEASED["schemas"][name])
    assert getattr(torch.ops.ck, name).default._schema.is_backward_compatible_with(old)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_only_gains_options(name):
    old, new = RELEASED["commands"][name], interface()["commands"][name]
    assert set(old) <= set(new)
    assert [a for a in new if a[0] != "-"] == [a for a in old if a[0] != "-"]


def test_pickled_functions_and_classes_are_found():
    old = pickle.loads((FOLDER / "names.pickle").read_bytes())
    assert old.items() <= public_objects().items()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_keeps_its_bytes(device, scheme):
    layer = torch_ck.QuantLinear.from_linear(linear_from(**STATES["original"]).to(device), scheme)
    require_same_bits(layer.state_dict(), STATES["layers"][scheme]["state"])


@pytest.mark.parametrize(("kind", "name"), MODULES)
def test_a_state_dict_loads(device, kind, name):
    module = (new_layer if kind == "layers" else new_experts)(name)
    module.load_state_dict(STATES[kind][name]["state"])
    require_as_recorded(module, STATES[kind][name], device)


@pytest.mark.parametrize(("kind", "name"), MODULES)
def test_a_pickled_module_runs_and_has_what_was_added_since(device, kind, name):
    module = torch.load(FOLDER / "modules.pt", weights_only=False)[kind][name]
    require_as_recorded(module, STATES[kind][name], device)
    assert module.batch_invariant is False
    assert all(weight.isfinite().all() for weight in module.dequantize())


def test_a_pickled_layer_loads_under_weights_only():
    with torch.serialization.safe_globals([torch_ck.QuantLinear]):
        layer = torch.load(FOLDER / "layer.pt")
    require_as_recorded(layer, STATES["layers"]["fp8-block"], "cpu")


def test_merged_projections_load():
    loaded = new_merged()
    loaded.load_state_dict(STATES["merged"]["state"])
    (x,) = STATES["layers"]["int8-row"]["inputs"]
    for merged in (loaded, torch.load(FOLDER / "modules.pt", weights_only=False)["merged"]):
        for projection, expected in zip(merged.values(), STATES["merged"]["outputs"], strict=True):
            require_close(projection(x), expected)


def test_preshuffled_weights_keep_their_meaning(device):
    plain, scale, shuffled = STATES["layouts"].values()
    identity = torch.eye(32, dtype=torch.bfloat16, device=device)
    for permute_n, weight in zip((False, True), shuffled, strict=True):
        require_same_bits({"b": torch_ck.preshuffle(plain, permute_n)}, {"b": weight})
        out = torch_ck.quant_gemm(identity, weight.to(device), None, scale.to(device))
        require_close(out.float().T, plain.float() * scale)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < RELEASED["torch"], reason="a later PyTorch exported them")
@pytest.mark.parametrize(("kind", "name"), [("layers", "fp8-block"), ("experts", "mxfp4")])
def test_an_exported_program_runs(kind, name):
    program, record = torch.export.load(FOLDER / f"{kind}.pt2"), STATES[kind][name]
    require_close(program.module()(*record["inputs"]), record["output"])


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir() if path.is_dir()))
def test_a_checkpoint_loads(name):
    pytest.importorskip("transformers")
    recorded = torch.load(FOLDER / "logits.pt")
    model = torch_ck.from_pretrained(FOLDER / name, "cpu", progress=False)
    with torch.no_grad():
        require_close(model(recorded["tokens"]).logits, recorded["logits"][name], 2**-5)
