import copy
import json

import pytest
import torch
from tiny_models import (
    TOKENS,
    check_against,
    require_same_logits,
    tiny_llama,
    tiny_mixture,
    transformers,
)

# isort: split
from checkpoints import (
    AUTO_ROUND,
    FORMATS,
    GPTQ,
    compressed,
    edit_config,
    edit_tensors,
    fp8,
    gptq,
    gptq_int8,
    int4_in_bytes,
    nvfp4,
    quantize_files,
    write_checkpoint,
)
from emulation import ALL_SCHEMES, EmulatedLinear, same_state

import torch_ck

pytestmark = pytest.mark.slow

LAYER = "model.layers.1.mlp.up_proj"


def load(folder, device="cpu", **options):
    return torch_ck.from_pretrained(folder, device, progress=False, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(device, tmp_path, format):
    emulated = write_checkpoint(tmp_path, tiny_llama(), format)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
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


def test_settings_by_layer(tmp_path):
    """Each table gives the attention another group size, which the shapes alone would not allow."""
    fine = {"group_size": 32}
    formats = {r"self_attn.*weight": gptq(32, True, 1), r"mlp.*weight": gptq(64, True, 1)}
    reference = quantize_files(tmp_path, tiny_llama(), formats)
    by_name = {name: fine for name, _ in reference.named_modules() if "self_attn." in name}
    auto_round = AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}
    for settings in (
        GPTQ | {"dynamic": {"-:.*lm_head": {}, r"+:.*\.self_attn\.": fine}},
        auto_round | {"extra_config": by_name},
        auto_round | {"extra_config": {".*self_attn.*": fine}},
    ):
        edit_config(tmp_path, quantization_config=settings)
        require_same_logits(load(tmp_path), reference)


def test_modelopts_own_file_and_mixed_precision(tmp_path):
    formats = {r"self_attn.*weight": fp8((1, -1)), r"mlp.*weight": nvfp4()}
    reference = quantize_files(tmp_path, tiny_llama(), formats)
    table = {
        name: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN" if "attn" in name else "NVFP4"}
        for name, _ in reference.named_modules()
        if name.endswith("_proj")
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    edit_tensors(tmp_path, {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())})
    require_same_logits(load(tmp_path, activations="none"), reference)


@pytest.mark.parametrize("is_mixture", [False, True])
def test_what_no_kernel_runs_is_dequantized(tmp_path, is_mixture):
    model = tiny_mixture() if is_mixture else tiny_llama()
    reference = quantize_files(tmp_path, model, {r"_proj\.weight": gptq_int8(symmetric=False)})
    edit_config(tmp_path, quantization_config=GPTQ | {"bits": 8, "sym": False})
    with pytest.warns(UserWarning, match="are dequantized"):
        loaded = load(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict())


@pytest.mark.parametrize("is_tied", [False, True])
def test_quantized_embeddings_and_routers(device, tmp_path, is_tied):
    model = tiny_mixture(tie_word_embeddings=is_tied)
    formats = {r"embed_tokens|mlp\.gate\.": int4_in_bytes, r"_proj\.weight": int4_in_bytes}
    reference = quantize_files(tmp_path, model, formats)
    targets = ["Linear", "Embedding"]
    settings = compressed({"num_bits": 4, "group_size": 32}, targets=targets)
    edit_config(tmp_path, quantization_config=settings)
    loaded = load(tmp_path, device)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
    require_same_logits(loaded, reference)


def test_autogptqs_file_name(tmp_path):
    emulated = write_checkpoint(tmp_path, tiny_llama(), "gptq")
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    check_against(load(tmp_path), emulated)


def test_the_keywords_of_transformers(tmp_path):
    pytest.importorskip("accelerate")
    write_checkpoint(tmp_path / "inner", tiny_llama(), "awq")
    options = {
        "subfolder": "inner",
        "token": False,
        "cache_dir": tmp_path,
        "local_files_only": True,
    }
    options |= {"attn_implementation": "eager", "dtype": "float16", "rms_norm_eps": 0.5}
    model = torch_ck.from_pretrained(tmp_path, device_map="cpu", **options)
    assert (model.dtype, model.config._attn_implementation) == (torch.float16, "eager")
    assert model.model.norm.variance_epsilon == 0.5
    assert model.float()(TOKENS).logits.dtype == torch.float32
    with pytest.raises(TypeError, match="no_such_keyword"):
        load(tmp_path / "inner", no_such_keyword=1)


def test_a_model_from_the_hubs_cache(tmp_path):
    """Its files are links into another folder."""
    model, repository = tiny_llama(), tmp_path / "models--a--b"
    model.save_pretrained(repository / "blobs", max_shard_size="1MB")
    (snapshot := repository / "snapshots" / ("1" * 40) / "inner").mkdir(parents=True)
    for blob in (repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(f"../../../blobs/{blob.name}")
    options = {"cache_dir": tmp_path, "local_files_only": True, "revision": "1" * 40}
    loaded = load("a/b", scheme="fp8-row", subfolder="inner", **options)
    assert loaded.name_or_path == "a/b"
    assert same_state(loaded.state_dict(), torch_ck.quantize_model(model, "fp8-row").state_dict())


def test_a_loaded_model_needs_its_files_no_more(tmp_path):
    write_checkpoint(tmp_path, tiny_llama(), "block")
    model, file = load(tmp_path), tmp_path / "model.safetensors"
    before = copy.deepcopy(model.state_dict())
    with file.open("r+b") as content:
        content.write(bytes(file.stat().st_size))
    assert same_state(model.state_dict(), before)
