import json
import re

import pytest
import torch
from tiny_models import TOKENS, check_against, tiny_llama, transformers

# isort: split
from checkpoints import FORMATS, GPTQ, edit_config, edit_tensors, write_checkpoint
from emulation import SCHEMES, EmulatedLinear, same_state

import torch_ck

pytestmark = pytest.mark.slow

LAYER = "model.layers.1.mlp.up_proj"


def load(folder, device="cpu", **options):
    return torch_ck.from_pretrained(folder, device, progress=False, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(device, tmp_path, format):
    emulated = write_checkpoint(tmp_path, tiny_llama(), format)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantizes_while_loading(device, tmp_path, scheme):
    model = tiny_llama(torch.bfloat16, tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    loaded = load(tmp_path, device, scheme=scheme)
    torch_ck.quantize_model(model.to(device), scheme)
    assert same_state(loaded.state_dict(), model.state_dict())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    tokens = TOKENS[:1].to(device)
    assert torch.equal(loaded.generate(tokens), model.generate(tokens))


def test_a_tied_head_can_be_quantized(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    expected = torch_ck.quantize_model(model, skip=()).state_dict()
    assert same_state(load(tmp_path, scheme="fp8-block", skip=()).state_dict(), expected)


def test_activations_can_stay_16_bit(tmp_path):
    emulated = write_checkpoint(tmp_path, tiny_llama(), "fp8-static")
    for twin in emulated.modules():
        twin.format = "none"
    check_against(load(tmp_path, activations="none"), emulated)


def test_settings_in_a_file_of_their_own(tmp_path):
    emulated = write_checkpoint(tmp_path, tiny_llama(), "gptq")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    edit_tensors(tmp_path, {f"{LAYER}.bias": torch.zeros(320, dtype=torch.float16)})
    check_against(load(tmp_path), emulated)


@torch.no_grad()
def test_a_multimodal_model_with_nested_settings_and_older_names(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(**vision, num_attention_heads=1, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_llama().config)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    name = "layers.1.mlp.up_proj"
    tensors, weight = FORMATS["awq"][1](320, 192)
    stored = {
        f"language_model.model.{name}.{k}": t for k, t in ({"weight": None} | tensors).items()
    }
    edit_tensors(tmp_path, stored)
    text_config = config.text_config.to_dict() | {"quantization_config": FORMATS["awq"][0]}
    edit_config(tmp_path, text_config=text_config)
    model.model.language_model.set_submodule(name, EmulatedLinear(weight, None))
    check_against(load(tmp_path), model)


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("gpt2", {}),  # transposed layers
        ("gptj", {"rotary_dim": 8}),  # a computed table that bfloat16 would spoil
        ("gemma3_text", {"intermediate_size": 64, "head_dim": 16}),  # a computed embedding scale
    ],
)
def test_the_rest_of_a_model_is_as_transformers_loads_it(tmp_path, architecture, sizes):
    common = {
        "vocab_size": 256,
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(architecture, **common, **sizes)
    auto_model = transformers.AutoModelForCausalLM
    auto_model.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    expected = torch_ck.quantize_model(auto_model.from_pretrained(tmp_path), "int8-row")
    loaded = load(tmp_path, scheme="int8-row")
    assert same_state(dict(loaded.named_buffers()), dict(expected.named_buffers()))
    assert torch.equal(loaded(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize(
    ("format", "part", "tensor", "cause"),
    [
        ("block", "weight_scale_inv", None, "weight_scale is missing"),
        ("block", "weight_scale_inv", torch.ones(2, 3), "has shape [2, 3]; expected [3, 2]"),
        ("block", "weight", torch.ones(320, 192), "weight_scale_inv is not part of"),
        ("block", "weight_global_scale", torch.ones(1), "weight_global_scale is not part of"),
        ("block", "weight_zero_point", torch.ones(3, 2), "weight_zero_point is not zero"),
        ("fp8-static", "input_scale", None, "input_scale is missing"),
        ("gptq", "g_idx", torch.zeros(192).int(), "g_idx does not put 64 inputs"),
        ("gptq", "qweight", torch.ones(24, 320), "qweight has dtype torch.float32"),
        ("awq", "qzeros", None, "qzeros is missing"),
    ],
)
def test_bad_tensors_are_named(tmp_path, format, part, tensor, cause):
    write_checkpoint(tmp_path, tiny_llama(), format)
    edit_tensors(tmp_path, {f"{LAYER}.{part}": tensor})
    with pytest.raises(ValueError, match=rf"model\.safetensors: {LAYER}\..*{re.escape(cause)}"):
        load(tmp_path)


def compressed(**group):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}} | group
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ({"quant_method": "awq", "version": "gemv"}, "version"),
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"quant_method": "quark"}, "'global_quant_config' is missing"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": True}]}, "rotation"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "rotations"),
        (compressed(targets=["lm_head"]), "no entry"),
        (compressed(weights={"num_bits": 2}), "num_bits is 2"),
        (compressed(input_activations={"symmetric": False}), "activations='none'"),
    ],
)
def test_unsupported_settings_are_named(tmp_path, settings, cause):
    write_checkpoint(tmp_path, tiny_llama(), "block")
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(ValueError, match=rf"config\.json: .*q_proj: .*{cause}"):
        load(tmp_path)


def test_bad_files_are_named(tmp_path):
    tiny_llama().save_pretrained(tmp_path, max_shard_size="1MB")
    with pytest.raises(ValueError, match="not quantized; expected a scheme"):
        load(tmp_path)
    with pytest.raises(ValueError, match="Linear to quantize"):
        load(tmp_path, scheme="fp8-row", skip="*")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load(tmp_path, scheme="fp8-row")
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name} is missing"):
        load(tmp_path, scheme="fp8-row")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        load(tmp_path / "absent")


def test_a_missing_weight_is_never_made_up(tmp_path):
    write_checkpoint(tmp_path, tiny_llama(), "block")
    with pytest.raises(ValueError, match="already quantized"):
        load(tmp_path, scheme="mxfp4")
    edit_tensors(tmp_path, {"model.norm.weight": None})
    with pytest.raises(ValueError, match=r"model\.norm\.weight is missing"):
        load(tmp_path)
