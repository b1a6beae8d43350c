"""Quantized models in the hands of Transformers and of the libraries around it."""

import gc
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_models import TOKENS, save_with_tokenizer, tiny_llama, tiny_mixture, transformers

# isort: split
from emulation import distance, same_state

import torch_ck
from torch_ck import QuantExperts, QuantLinear

pytestmark = pytest.mark.slow


def load(folder, **options):
    return torch_ck.from_pretrained(folder, "cpu", progress=False, **options)


def auto_load(folder, scheme="fp8-block", **options):
    config = torch_ck.TorchCkConfig(scheme)
    auto_model = transformers.AutoModelForCausalLM
    return auto_model.from_pretrained(folder, quantization_config=config, **options)


@torch.no_grad()
def logits_of(model):
    device = getattr(getattr(model, "_hf_hook", None), "execution_device", model.device)
    return model(TOKENS.to(device), use_cache=False).logits.cpu()


@pytest.mark.parametrize("make", [tiny_llama, tiny_mixture])
def test_the_config_quantizes_as_quantize_model_does(device, tmp_path, make):
    pytest.importorskip("accelerate")
    model = make(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "plain", max_shard_size="1MB")
    loaded, report = auto_load(tmp_path / "plain", device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert same_state(loaded.state_dict(), torch_ck.quantize_model(model).state_dict())
    assert {tensor.device.type for tensor in loaded.state_dict().values()} == {device}
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.is_quantized
    loaded.save_pretrained(tmp_path / "saved")
    assert same_state(load(tmp_path / "saved").state_dict(), model.state_dict())


def test_the_config_checks_its_arguments_and_survives_json():
    config = torch_ck.TorchCkConfig("nvfp4", "mlp", activations="fp8")
    assert type(config).from_dict(config.to_dict()) == config != torch_ck.TorchCkConfig()
    with pytest.raises(ValueError, match="scheme is 'fp9'"):
        torch_ck.TorchCkConfig("fp9")


def test_a_pipeline(tmp_path):
    save_with_tokenizer(tiny_llama(), tmp_path)
    options = {"quantization_config": torch_ck.TorchCkConfig("int4-group")}
    generator = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options)
    assert isinstance(generator.model.model.layers[0].mlp.up_proj, QuantLinear)
    (answer,) = generator("w5 w6", max_new_tokens=2, do_sample=False, return_tensors=True)
    prompt = torch.tensor([[5, 6]], device=generator.model.device)
    assert (
        answer["generated_token_ids"]
        == generator.model.generate(prompt, max_new_tokens=2)[0].tolist()
    )


@pytest.mark.filterwarnings("ignore:quantized layers that are mapped to disk")
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("make", [tiny_llama, tiny_mixture])
def test_offloading(device, tmp_path, make):
    pytest.importorskip("accelerate")
    make(num_hidden_layers=2).save_pretrained(tmp_path / "plain")
    main, away = (0, "cpu") if device == "cuda" else ("cpu", "disk")
    places = dict.fromkeys(
        ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), main
    )
    places |= {"model.layers.0": main, "model.layers.1": away}
    model = auto_load(tmp_path / "plain", device_map=places, offload_folder=tmp_path / "offload")
    whole = auto_load(tmp_path / "plain", device_map=device)
    for _ in range(2):
        assert torch.equal(logits_of(model), logits_of(whole))
        homes = [{x.device.type for x in layer.buffers()} for layer in model.model.layers]
        assert homes == [{device}, {"cpu"}]
    model.save_pretrained(tmp_path / "saved")
    assert same_state(load(tmp_path / "saved").state_dict(), whole.state_dict())
    options = {"device_map": places, "offload_folder": tmp_path / "again"}
    stored = torch_ck.from_pretrained(tmp_path / "saved", progress=False, **options)
    assert torch.equal(logits_of(stored), logits_of(whole))


def test_an_automatic_device_map_counts_quantized_bytes(tmp_path):
    pytest.importorskip("accelerate")
    plain = tiny_llama(num_hidden_layers=8)
    plain.save_pretrained(tmp_path)
    room = {"cpu": plain.get_memory_footprint() // 3}
    model = auto_load(tmp_path, "int4-group", device_map="auto", max_memory=room)
    assert not any(parameter.is_meta for parameter in model.parameters())
    assert torch.equal(logits_of(model), logits_of(torch_ck.quantize_model(plain, "int4-group")))


def test_pushing_to_a_mock_of_the_hub(tmp_path, monkeypatch):
    import huggingface_hub

    def commit(_, repo_id, operations, **options):
        for added in operations:
            (tmp_path / added.path_in_repo).write_bytes(Path(added.path_or_fileobj).read_bytes())

    made = SimpleNamespace(repo_id="a/b")
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: made)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", commit)
    card = huggingface_hub.ModelCard("")
    monkeypatch.setattr(huggingface_hub.ModelCard, "load", lambda *_, **__: card)
    model = torch_ck.quantize_model(tiny_llama(), "int8-row")
    model.push_to_hub("a/b")
    assert same_state(load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp"])
def test_a_model_that_was_quantized_in_part_is_never_saved_as_plain(tmp_path, part):
    model = tiny_llama()
    torch_ck.quantize_model(model.get_submodule(part), "int8-row")
    with pytest.raises(ValueError, match=r"torch_ck\.save_pretrained\(model"):
        model.save_pretrained(tmp_path / "refused")
    with pytest.raises(ValueError, match=r"torch_ck\.save_pretrained\(model"):
        model.save_pretrained(tmp_path / "refused", state_dict=model.state_dict())
    assert not list(tmp_path.glob("*/*.safetensors"))
    torch_ck.save_pretrained(model, tmp_path / "saved")
    assert same_state(load(tmp_path / "saved").state_dict(), model.state_dict())


def test_a_layer_that_was_swapped_by_hand_is_never_saved_as_plain(tmp_path):
    model = tiny_llama()
    model.lm_head = QuantLinear.from_linear(model.lm_head)
    with pytest.raises(ValueError, match="lm_head is quantized"):
        model.save_pretrained(tmp_path)


def test_the_inner_model_can_be_saved_alone(tmp_path):
    model = torch_ck.quantize_model(tiny_llama(), "int8-row")
    model.model.save_pretrained(tmp_path)
    assert same_state(load(tmp_path).state_dict(), model.model.state_dict())


@pytest.mark.parametrize("way", ["quantize_model", "from_pretrained", "TorchCkConfig"])
def test_a_model_is_freed_without_the_collector(tmp_path, way):
    tiny_mixture().save_pretrained(tmp_path)
    make = {
        "quantize_model": lambda: torch_ck.quantize_model(tiny_mixture()),
        "from_pretrained": lambda: load(tmp_path, scheme="fp8-block"),
        "TorchCkConfig": lambda: auto_load(tmp_path),
    }[way]
    make()  # a first import may leave frames in cycles
    gc.disable()
    try:
        model = make()
        assert "save_pretrained" not in vars(model)
        weights = [weakref.ref(x) for x in (*model.parameters(), *model.buffers())]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_the_trainer_evaluates_and_saves(tmp_path):
    pytest.importorskip("accelerate")
    model = torch_ck.quantize_model(tiny_llama(), "int8-row")
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, settings)
    loss = trainer.evaluate([{"input_ids": row, "labels": row} for row in TOKENS])["eval_loss"]
    assert loss == pytest.approx(model(TOKENS, labels=TOKENS).loss.item(), rel=1e-4)
    for _ in range(2):
        trainer.save_model()
    assert same_state(load(tmp_path).state_dict(), model.state_dict())


def save_adapter(folder, **settings):
    """Returns the plain model with it."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    vars(config).update(settings)
    adapted = peft.get_peft_model(tiny_llama(), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("scheme", ["fp8-row", "int4-32-zeros"])
@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_lora_adapters_run_on_quantized_layers(device, tmp_path, scheme, way):
    expected, peft = save_adapter(tmp_path), pytest.importorskip("peft")
    model = torch_ck.quantize_model(tiny_llama().to(device), scheme, activations="none")
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear):
            expected.model.get_submodule(name).weight.data = layer.dequantize().cpu()
    bare = logits_of(model)
    if way == "PeftModel":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    else:
        model.load_adapter(str(tmp_path))
        with pytest.raises(ValueError, match="has an adapter"):
            torch_ck.save_pretrained(model, tmp_path / "refused")
    assert (
        distance(logits_of(model), logits_of(expected))
        < 0.01
        < distance(bare, logits_of(expected)) / 10
    )
    model.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "again")
    assert same_state(*(peft.get_peft_model_state_dict(x) for x in (again, expected)))


def test_an_adapters_folder_loads_its_base_model_quantized(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "base")
    adapted = save_adapter(tmp_path / "adapter")
    adapted.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    adapted.save_pretrained(tmp_path / "adapter")
    model = auto_load(tmp_path / "adapter", "int8-row")
    assert isinstance(model.model.layers[0].self_attn.q_proj.base_layer, QuantLinear)
    assert distance(logits_of(model), logits_of(adapted)) < 0.05


def test_adapters_that_need_the_plain_weight_are_refused(tmp_path):
    peft = pytest.importorskip("peft")
    save_adapter(tmp_path / "lora")
    save_adapter(tmp_path / "dora", use_dora=True)
    with pytest.raises(ValueError, match="use_dora"):
        peft.PeftModel.from_pretrained(torch_ck.quantize_model(tiny_llama()), tmp_path / "dora")
    model = peft.PeftModel.from_pretrained(torch_ck.quantize_model(tiny_llama()), tmp_path / "lora")
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()


@pytest.mark.parametrize("way", ["PeftModel", "load_adapter"])
def test_an_adapter_for_quantized_experts_is_refused(tmp_path, way):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(tiny_mixture(), config).save_pretrained(tmp_path)
    model = torch_ck.quantize_model(tiny_mixture())
    assert isinstance(model.model.layers[0].mlp.experts, QuantExperts)
    with pytest.raises(ValueError, match="quantized experts"):
        peft.PeftModel.from_pretrained(
            model, tmp_path
        ) if way == "PeftModel" else model.load_adapter(str(tmp_path))


def test_a_sentence_transformer_is_saved_whole(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    pytest.importorskip("compressed_tensors")
    from sentence_transformers.base.modules import Dense

    save_with_tokenizer(tiny_llama().model, tmp_path / "plain")
    model = library.SentenceTransformer(str(tmp_path / "plain"), device="cpu")
    model.tokenizer.pad_token = "w0"
    torch_ck.quantize_model(model.append(Dense(192, 64)), "int8-row")
    with pytest.warns(UserWarning, match="saved dequantized"):
        model.save(str(tmp_path / "saved"), create_model_card=False)
    again = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert (
        distance(*(x.encode(["w1 w2 w3"], convert_to_tensor=True) for x in (again, model))) < 0.05
    )


@torch.no_grad()
def test_a_diffusers_model_is_saved_as_diffusers_reads_it(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    model = torch_ck.quantize_model(diffusers.DiTTransformer2DModel(**sizes).eval(), "int8-row")
    with pytest.warns(UserWarning, match="saved dequantized"):
        model.save_pretrained(tmp_path, safe_serialization=True)
    again = type(model).from_pretrained(tmp_path)
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([5])
    assert distance(again(*inputs).sample, model(*inputs).sample) < 0.03
