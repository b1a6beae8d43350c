"""Architectures whose files rename, split, join or stack their tensors."""

import warnings

import pytest
import torch
from tiny_models import TOKENS, require_same_logits, tiny_mixture, transformers

# isort: split
from checkpoints import (
    BLOCK_FP8,
    FORMATS,
    compressed,
    edit_config,
    edit_tensors,
    fp8,
    mxfp4,
    quantize_files,
)
from emulation import same_state
from safetensors.torch import load_file
from transformers.conversion_mapping import (
    _build_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    Interleave,
    PermuteForRope,
    WeightConverter,
)

import torch_ck
from torch_ck import QuantExperts, QuantLinear

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 256, "hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.05}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = fp8((128, 128), "weight_scale_inv")


def load(folder, device="cpu", **options):
    return torch_ck.from_pretrained(folder, device, progress=False, activations="none", **options)


def tiny(architecture, **sizes):
    torch.manual_seed(0)
    model_type = getattr(transformers, architecture, None)
    if model_type is None:
        pytest.skip(f"this Transformers has no {architecture}")
    return model_type(model_type.config_class(**sizes)).eval()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.fixture
def phi3_with_conversions():
    """Phi-3 holds q, k and v as one layer. Its files here take it apart and reorder its rows."""
    parts = [f"{name}_proj.weight" for name in "qkv"]
    conversions = [
        WeightConverter(parts, "qkv_proj.weight", [Concatenate(0)]),
        WeightConverter("mixed.weight", "gate_up_proj.weight", [Interleave(0)]),
    ]
    register_checkpoint_conversion_mapping("phi3", conversions, overwrite=True)
    yield tiny("Phi3ForCausalLM", **SIZES)
    original = _build_checkpoint_conversion_mapping().get("phi3", [])
    register_checkpoint_conversion_mapping("phi3", original, overwrite=True)


@pytest.fixture
def helium_with_conversions():
    """Its files here join q, k and v, with q and k in another order for the rotary embedding."""
    parts = [f"{name}_proj.weight" for name in "qkv"]
    steps = [Chunk(0), PermuteForRope(permute_layer_names=["q_proj", "k_proj"])]
    conversions = [WeightConverter("fused.weight", parts, steps)]
    register_checkpoint_conversion_mapping("helium", conversions, overwrite=True)
    yield tiny("HeliumForCausalLM", **SIZES, head_dim=48)
    register_checkpoint_conversion_mapping("helium", [], overwrite=True)


@pytest.mark.parametrize("format", ["block", "gptq", "awq", "modelopt-nvfp4"])
@pytest.mark.parametrize("fixture", ["phi3_with_conversions", "helium_with_conversions"])
def test_layers_that_are_split_joined_or_reordered(request, device, tmp_path, fixture, format):
    model, (settings, write, _) = request.getfixturevalue(fixture), FORMATS[format]
    reference = quantize_files(tmp_path, model, {r"(_proj|mixed|fused)\.weight": write})
    edit_config(tmp_path, quantization_config=settings)
    loaded = load(tmp_path, device)
    for name, linear in reference.model.named_modules():
        if isinstance(linear, torch.nn.Linear):
            weight = loaded.model.get_submodule(name).dequantize().cpu()
            torch.testing.assert_close(weight, linear.weight)
    if (fixture[:4], format) != ("phi3", "modelopt-nvfp4"):  # no format has three outer scales
        loaded.save_pretrained(tmp_path / "saved")
        loaded = load(tmp_path / "saved", device)
    require_same_logits(loaded, reference)


def test_a_part_of_a_joined_tensor_can_be_skipped(tmp_path, helium_with_conversions):
    helium_with_conversions.save_pretrained(tmp_path)
    expected = torch_ck.quantize_model(helium_with_conversions, "int4-group", "k_proj")
    loaded = load(tmp_path, scheme="int4-group", skip="k_proj")
    assert same_state(loaded.state_dict(), expected.state_dict())


def test_a_fused_attention_with_biases(device, tmp_path):
    sizes = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
    model = tiny("JinaEmbeddingsV3Model", **sizes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    reference = quantize_files(tmp_path, model, {r"Wqkv\.weight": BLOCKS})
    edit_config(tmp_path, quantization_config=BLOCK_FP8)
    loaded = load(tmp_path, device)
    assert count(loaded, QuantLinear) == 3
    require_same_logits(loaded, reference)


def test_deepseek_v4_with_its_grouped_projection_in_fp8(device, tmp_path):
    def fp4_experts(n, k):
        tensors, weight = mxfp4(n, k)
        return {"weight": tensors["weight"].char(), "scale": tensors["weight_scale"]}, weight

    formats = {r"\.experts\.\d+\.": fp4_experts}
    formats[r"attn\.w[a-z_]*[abv]\.weight"] = fp8((128, 128), "scale", torch.uint8)
    reference = quantize_files(tmp_path, tiny_mixture("deepseek_v4"), formats)
    edit_config(tmp_path, quantization_config=BLOCK_FP8, expert_dtype="fp4")
    with pytest.warns(UserWarning, match=r"1 weights, such as .*o_a_proj"):
        require_same_logits(load(tmp_path, device), reference)


def test_a_known_class_under_a_model_type_of_its_own(tmp_path):
    settings, write, _ = FORMATS["awq"]
    reference = quantize_files(tmp_path, tiny_mixture("deepseek_v3"), {r"\.experts\.": write})
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "a.B"}, "scoring_func": "sigmoid"}
    edit_config(tmp_path, quantization_config=settings, **own)
    with pytest.warns(UserWarning, match="loading it as DeepseekV3ForCausalLM"):
        require_same_logits(load(tmp_path), reference)


def test_unquantized_convolutions_that_the_model_joins(tmp_path):
    model = tiny("OlmoHybridForCausalLM", **SIZES | {"num_hidden_layers": 2})
    reference = quantize_files(tmp_path, model, {r"mlp\..*weight": BLOCKS})
    edit_config(tmp_path, quantization_config=BLOCK_FP8)
    assert any("q_conv1d" in key for key in load_file(tmp_path / "model.safetensors"))
    require_same_logits(load(tmp_path), reference)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_llama_4(device, tmp_path, is_stacked):
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 128, "head_dim": 48}
    model, stored = tiny("Llama4ForCausalLM", **SIZES, **sizes), {}
    model.save_pretrained(tmp_path)
    for key, stack in model.named_parameters():
        if stack.ndim != 3:
            continue
        layers = [fp8((1, -1))(*stack.shape[:0:-1]) for _ in stack]
        stack.data = torch.stack([weight.T.float() for _, weight in layers])
        stored[key], (owner, _, name) = None, key.rpartition(".")
        names = ["gate_proj", "up_proj"] if name == "gate_up_proj" else [name]
        for part in ("weight", "weight_scale"):
            tensors = [tensors[part] for tensors, _ in layers]
            if is_stacked:
                stored[key + part.removeprefix("weight")] = torch.stack(tensors).mT
                continue
            for index, tensor in enumerate(tensors):
                for layer, rows in zip(names, tensor.chunk(len(names)), strict=True):
                    stored[f"{owner}.{index}.{layer}.{part}"] = rows
    edit_tensors(tmp_path, stored)
    settings = compressed({"num_bits": 8, "type": "float", "strategy": "channel"})
    edit_config(tmp_path, quantization_config=settings)
    loaded = load(tmp_path, device)
    assert count(loaded, QuantExperts) == 1
    require_same_logits(loaded, model)
    loaded.save_pretrained(tmp_path / "saved")
    assert same_state(load(tmp_path / "saved", device).state_dict(), loaded.state_dict())


def test_gate_and_up_apart_for_a_model_whose_rows_alternate(tmp_path):
    model, stored = tiny_mixture("gpt_oss"), {}
    model.save_pretrained(tmp_path)
    experts, key = model.model.layers[0].mlp.experts, "model.layers.0.mlp.experts"
    for name, stack, rows in [
        ("gate_proj", "gate_up_proj", slice(0, None, 2)),
        ("up_proj", "gate_up_proj", slice(1, None, 2)),
        ("down_proj", "down_proj", slice(None)),
    ]:
        stored |= {f"{key}.{stack}": None, f"{key}.{stack}_bias": None}
        for index, matrix in enumerate(getattr(experts, stack).data):
            tensors, weight = BLOCKS(*matrix.T[rows].shape)
            matrix.T[rows] = weight.float()
            tensors["bias"] = getattr(experts, f"{stack}_bias").data[index, rows]
            stored |= {f"{key}.{index}.{name}.{part}": x for part, x in tensors.items()}
    edit_tensors(tmp_path, stored)
    edit_config(tmp_path, quantization_config=BLOCK_FP8)
    require_same_logits(load(tmp_path), model)


@torch.no_grad()
def test_an_encoder_with_a_tied_head_and_an_unused_one(tmp_path):
    sizes = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
    tiny("BertForPreTraining", **sizes).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["BertForMaskedLM"])
    expected = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    torch_ck.quantize_model(expected, "int4-group", skip=())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model has no place")
        loaded = load(tmp_path, scheme="int4-group", skip=())
    assert torch.equal(loaded(TOKENS).logits, expected(TOKENS).logits)
