import os

import pytest
import torch
from tiny_models import TOKENS, check_against, tiny_llama, transformers

# isort: split
from checkpoints import write_checkpoint
from emulation import ALL_SCHEMES, EmulatedLinear, distance, emulate_model, same_state

import torch_ck

pytestmark = pytest.mark.slow


def load(folder, device="cpu"):
    return torch_ck.from_pretrained(folder, device, progress=False)


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_a_saved_model_loads_back(device, tmp_path, scheme):
    model = tiny_llama(tie_word_embeddings=True)
    emulated = emulate_model(model, scheme)
    torch_ck.quantize_model(model.to(device), scheme)
    torch_ck.save_pretrained(model, tmp_path / "a" / "b", max_shard_size="300KB")
    assert not hasattr(model.config, "quantization_config")
    check_against(load(tmp_path / "a" / "b", device), emulated)
    model.save_pretrained(tmp_path / "own", safe_serialization=True)
    assert same_state(*(load(tmp_path / name).state_dict() for name in ("own", "a/b")))


@pytest.mark.parametrize(
    "format",
    [
        "awq",
        "fp8-static",
        "block-ue8m0",
        "quark-mxfp4",
        "quark-w4a8",
        "modelopt-nvfp4",
        "gptq-int8",
    ],
)
def test_a_loaded_model_can_be_saved(tmp_path, format):
    emulated = write_checkpoint(tmp_path / "in", tiny_llama(), format)
    load(tmp_path / "in").save_pretrained(tmp_path / "out")
    check_against(load(tmp_path / "out"), emulated)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("scheme", [*ALL_SCHEMES, "awq"])
@torch.no_grad()
def test_transformers_reads_it_alone(tmp_path, scheme):
    pytest.importorskip("accelerate" if scheme == "fp8-block" else "compressed_tensors")
    model = tiny_llama()
    if scheme == "awq":
        emulated = write_checkpoint(tmp_path / "in", model, scheme)
        model = load(tmp_path / "in")
    else:
        emulated = emulate_model(model, scheme)
        torch_ck.quantize_model(model, scheme)
    torch_ck.save_pretrained(model, tmp_path / "out")

    config_type = "FineGrainedFP8Config" if "block" in scheme else "CompressedTensorsConfig"
    options = {"quantization_config": getattr(transformers, config_type)(dequantize=True)}
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, **options
    )
    assert not any(report.values())
    for name, twin in emulated.named_modules():
        if isinstance(twin, EmulatedLinear):
            weight = theirs.get_submodule(name).weight.double()
            torch.testing.assert_close(weight, twin.values, rtol=2**-7, atol=0)
    assert distance(theirs.float()(TOKENS).logits, model(TOKENS).logits) < 0.12


@pytest.mark.parametrize(("width", "block"), [(256, 128), (192, 32)])
def test_fp8_blocks_shrink_only_in_the_file(tmp_path, width, block):
    model = torch_ck.quantize_model(tiny_llama(hidden_size=width, intermediate_size=384))
    model.save_pretrained(tmp_path)
    settings = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    assert settings["weight_block_size"] == [block, block]
    assert same_state(load(tmp_path).state_dict(), model.state_dict())


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    model = torch_ck.quantize_model(tiny_llama(tie_word_embeddings=True), skip=())
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("step", ["fsync", "rename"])
@pytest.mark.parametrize("folder", ["new", "."])
def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch, step, folder):
    model = torch_ck.quantize_model(tiny_llama())
    (tmp_path / "tokenizer.json").write_text("kept")
    real_step = getattr(os, step)

    def interrupt(*arguments):
        if step == "fsync" or str(arguments[1]).endswith(("config.json", "new")):
            raise KeyboardInterrupt
        real_step(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, step, interrupt)
        torch_ck.save_pretrained(model, tmp_path / folder)
    assert [path.name for path in tmp_path.iterdir()] == ["tokenizer.json"]
    torch_ck.save_pretrained(model, tmp_path / folder)
    assert (tmp_path / "tokenizer.json").read_text() == "kept"
    assert torch.equal(load(tmp_path / folder)(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("was_killed", [True, False])
def test_saving_over_what_an_interrupted_save_left(tmp_path, was_killed):
    torch_ck.save_pretrained(torch_ck.quantize_model(tiny_llama(), "mxfp4"), tmp_path)
    old_bytes = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "config.json").unlink()
    if was_killed:
        (scratch := tmp_path / ".torch_ck-x" / "checkpoint").mkdir(parents=True)
        (scratch / "config.json").write_text("{}")
    model = torch_ck.quantize_model(tiny_llama(hidden_size=256, intermediate_size=256))
    with pytest.warns(UserWarning, match="were moved to"):
        torch_ck.save_pretrained(model, tmp_path, max_shard_size="300KB")
    assert same_state(load(tmp_path).state_dict(), model.state_dict())
    kept = [path.read_bytes() for path in tmp_path.glob("*/model.safetensors")]
    assert kept == [old_bytes]
    assert not list(tmp_path.glob(".torch_ck-*"))


def test_what_no_format_describes_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no quantized layer"):
        torch_ck.save_pretrained(tiny_llama(), tmp_path)
    with pytest.raises(ValueError, match="merged"):
        torch_ck.merge_projections(torch_ck.quantize_model(tiny_llama())).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
