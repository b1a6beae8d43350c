"""A checkpoint gives the logits of its weights, or is refused with the name and the cause."""

import json
import re

import pytest
import torch
from tiny_models import check_against, tiny_llama, tiny_mixture, transformers

# isort: split
from checkpoints import GPTQ, edit_config, edit_tensors, entry, modelopt, quark, write_checkpoint
from safetensors.torch import load_file

import torch_ck
from torch_ck._checkpoint.files import Checkpoint

pytestmark = pytest.mark.slow

LAYER = "model.layers.1.mlp.up_proj"
ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


def load(folder, **options):
    return torch_ck.from_pretrained(folder, "cpu", progress=False, **options)


@pytest.fixture
def largest_read(monkeypatch):
    """The bytes of each tensor that was read."""
    sizes, read = [0], Checkpoint.read

    def record(checkpoint, key, index=None):
        sizes.append(checkpoint.headers[key].nbytes)
        return read(checkpoint, key, index)

    monkeypatch.setattr(Checkpoint, "read", record)
    return lambda: max(sizes)


@pytest.mark.parametrize(
    ("format", "part", "tensor", "cause"),
    [
        ("block", "weight_scale_inv", None, "weight_scale is missing"),
        ("block", "weight_scale_inv", torch.ones(2, 3), "has shape [2, 3]; expected [3, 2]"),
        ("block", "weight", torch.ones(320, 192), "weight_scale_inv is not part of"),
        ("block", "weight_global_scale", torch.ones(1), "weight_global_scale is not part of"),
        ("block", "weight_zero_point", torch.ones(3, 2), "weight_zero_point is not zero"),
        ("fp8-static", "input_scale", None, "input_scale is missing"),
        ("fp8-static", "input_scale", torch.tensor(0.0), "input_scale is 0; expected a positive"),
        ("fp8-static", "input_scale", torch.tensor(torch.nan), "input_scale is nan"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", "weight_scale", torch.ones(320, 12).byte(), "has dtype torch.uint8"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(192), "pre_quant_scale is not part of"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros(1), "weight_global_scale is 0"),
        ("gptq-order", "g_idx", None, "g_idx is missing"),
        ("gptq", "weight", torch.ones(320, 192), "hold the same weight"),
        ("gptq", "g_idx", torch.zeros(192).int(), "g_idx does not put 64 inputs"),
        ("gptq", "qweight", torch.ones(24, 320), "qweight has dtype torch.float32"),
        ("awq", "qzeros", None, "qzeros is missing"),
    ],
)
def test_bad_tensors_are_named(tmp_path, largest_read, format, part, tensor, cause):
    write_checkpoint(tmp_path, tiny_llama(), format)
    edit_tensors(tmp_path, {f"{LAYER}.{part}": tensor})
    with pytest.raises(ValueError, match=rf"model\.safetensors: {LAYER}\..*{re.escape(cause)}"):
        load(tmp_path)
    assert largest_read() < 2000  # no weight


def compressed(**group):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"}} | group
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation' is 'hadamard', and its meaning is unknown"),
        (GPTQ | {"group_size": "64"}, "group_size is '64'"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "dynamic is no regular expression"),
        (GPTQ | {"dynamic": {"+:(.*.*)*(.|..)*[XY]": {}}}, "dynamic takes longer"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (modelopt("W4A16_AWQ"), "quant_algo"),
        (quark(entry("fp8_e4m3", "per_channel", ch_axis=1)), "ch_axis is 1"),
        (quark(entry("fp4", "per_group", scale_type="float8_e5m3")), "scale_type"),
        (compressed(targets="Linear"), "targets is 'Linear'"),
        (compressed(weights={"type": "codebook"}), "type is 'codebook'"),
        (compressed(weights={"sub_block_structure": [1, 32]}), "sub_block_structure"),
        ({"quant_method": "awq", "version": "gemv"}, "version"),
        ({"quant_method": "bitsandbytes"}, "quant_method"),
        ({"quant_method": "quark"}, "'global_quant_config' is missing"),
        ({"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": True}]}, "rotation"),
        (compressed() | {"transform_config": ONLINE}, "rotations"),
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


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.mlp.act.scales",
        "model.layers.0.mlp.act_fn.scales",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.0.input_layernorm.bias",
        "model.embed_tokens.weight_scale",
        "lm_head.bias",
    ],
)
def test_a_stray_tensor_in_a_layer_that_runs_is_refused(tmp_path, key):
    write_checkpoint(tmp_path, tiny_llama(), "awq")
    edit_tensors(tmp_path, {key: torch.ones(8)})
    with pytest.raises(ValueError, match=rf"model\.safetensors: {key} "):
        load(tmp_path)


def test_what_changes_no_result_is_let_through(tmp_path):
    emulated = write_checkpoint(tmp_path, tiny_llama(), "gptq")
    harmless = ["rotary_emb.inv_freq", "k_scale", "v_proj.output_scale"]
    unused = ["model.layers.2.mlp.up_proj.weight", "mtp.fc.weight", "model.visual.proj.weight"]
    keys = [*(f"model.layers.0.self_attn.{name}" for name in harmless), *unused]
    edit_tensors(tmp_path, dict.fromkeys(keys, torch.ones(8)) | {"lm_head.bias": torch.zeros(256)})
    records = {"damp_percent": 0.1, "meta": {"quantizer": ["x"]}, "rotation": None, "new": False}
    edit_config(tmp_path, quantization_config=GPTQ | records)
    with pytest.warns(UserWarning, match="no place for 3 stored tensors"):
        check_against(load(tmp_path), emulated)


def test_a_bias_that_only_the_file_has_is_added(tmp_path):
    emulated, bias = write_checkpoint(tmp_path, tiny_llama(), "gptq"), torch.randn(320)
    edit_tensors(tmp_path, {f"{LAYER}.bias": bias})
    emulated.get_submodule(LAYER).offsets = bias.double()
    check_against(load(tmp_path), emulated)


def test_a_gap_among_unquantized_experts_is_refused(tmp_path):
    tiny_mixture().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    moved = {key: tensors[key] for key in tensors if ".experts.1." in key}
    renamed = {key.replace(".experts.1.", ".experts.4."): x for key, x in moved.items()}
    edit_tensors(tmp_path, dict.fromkeys(moved) | renamed)
    with pytest.raises(ValueError, match=r"experts\.1\.\w+ is missing"):
        load(tmp_path, scheme="fp8-row", skip="experts")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; the limit is 1024"),
        ({"text_config": {"n_routed_experts": 10**6}}, "text_config.n_routed_experts"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"intermediate_size": -5}, "intermediate_size is -5"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"model_type": "own", "architectures": ["Own"]}, "own code is never run"),
        ({"model_type": "own", "scale_emb": 12}, "scale_emb is 12"),
        ({"quantization_config": "fp8"}, "quantization_config is 'fp8'"),
        ({"dtype": "float3"}, "float3"),
        ({"hidden_act": "none such"}, "hidden_act"),
    ],
)
def test_bad_configs_are_named(tmp_path, changes, cause):
    write_checkpoint(tmp_path, tiny_llama(), "block")
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=rf"config\.json.*{cause}"):
        load(tmp_path)


def test_sizes_that_no_file_backs_are_refused_before_they_are_allocated(tmp_path):
    write_checkpoint(tmp_path, tiny_llama(), "block")
    edit_config(tmp_path, vocab_size=10**11)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight has shape \[256, 192\]"):
        load(tmp_path)


def test_computed_tables_have_a_limit(tmp_path):
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "rotary_dim": 8, "vocab_size": 256}
    transformers.GPTJForCausalLM(transformers.GPTJConfig(**sizes)).save_pretrained(tmp_path)
    edit_config(tmp_path, n_positions=10**10)
    with pytest.raises(ValueError, match=r"config\.json.*the limit is 8 GiB"):
        load(tmp_path, scheme="fp8-row")


def test_a_config_as_windows_editors_save_it(tmp_path):
    emulated, path = write_checkpoint(tmp_path, tiny_llama(), "block"), tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    check_against(load(tmp_path), emulated)


def test_an_index_names_only_files_of_its_folder(tmp_path):
    emulated, folder = write_checkpoint(tmp_path / "a", tiny_llama(), "block"), tmp_path / "a"
    keys = load_file(folder / "model.safetensors")
    outside = (folder / "model.safetensors").rename(tmp_path / "b.safetensors")

    def name_shard(name):
        index = {"weight_map": dict.fromkeys(keys, name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    for name in ("../b.safetensors", str(outside), 5):
        name_shard(name)
        with pytest.raises(ValueError, match=r"index\.json: weight_map .*inside the folder"):
            load(folder)
    name_shard(outside.rename(folder / "b.safetensors").name)
    check_against(load(folder), emulated)


def test_no_other_file_that_changes_the_result_is_ignored(tmp_path):
    emulated = write_checkpoint(tmp_path, tiny_llama(), "gptq-v2")
    edit_config(tmp_path, quantization_config=GPTQ | {"sym": False})
    (tmp_path / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    (tmp_path / "model.safetensors").rename(tmp_path / "named.safetensors")
    (tmp_path / "model.safetensors").write_text("stale")
    edit_config(tmp_path, transformers_weights="named.safetensors")
    model = load(tmp_path)
    assert not any(parameter.requires_grad for parameter in model.parameters())
    check_against(model, emulated)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="adapter_config"):
        load(tmp_path)


def test_a_file_that_newer_shards_replaced_is_refused(tmp_path):
    model = torch_ck.quantize_model(tiny_llama())
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    with pytest.raises(ValueError, match="older than the shards"):
        load(tmp_path)
