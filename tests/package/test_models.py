import ctypes
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from emulation import ALL_SCHEMES, check_layers_as_they_run, distance, emulate_model, same_state
from tiny_models import TOKENS, tiny_llama, transformers
from torch import nn

import torch_ck
from torch_ck import QuantLinear
from torch_ck._models.progress import Trimmer

pytestmark = pytest.mark.slow


def quantized_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, QuantLinear)]


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
@torch.no_grad()
def test_logits_match_emulation(device, scheme):
    model, tokens = tiny_llama().to(device), TOKENS.to(device)
    original = model(tokens).logits
    emulated = emulate_model(model, scheme)
    assert torch_ck.quantize_model(model, scheme) is model
    checked = check_layers_as_they_run(model, emulated)
    logits, expected = model(tokens).logits, emulated(tokens).logits
    assert len(checked) == 14
    # A sum's last place can flip a later rounding, and FP8 tensor cores keep fewer places.
    share_of_quantization_error = 0.4 if device == "cpu" else 0.9
    assert distance(logits, expected) < share_of_quantization_error * distance(original, expected)


@torch.no_grad()
def test_a_pretrained_model_runs_on_the_gpu(cuda):
    """TORCH_CK_TEST_MINILM names a local copy of the model."""
    source = os.environ.get("TORCH_CK_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.bfloat16).to(cuda)
    sentences = [
        "A matrix product multiplies rows by columns and adds up the terms. " * 6,
        "Multiplying two matrices sums the products of a row and a column. " * 6,
        "The ferry leaves the harbour at dawn, unless the wind is too strong. " * 6,
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(sentences, padding=True, return_tensors="pt").to(cuda)

    def embed(model):
        states = model(**inputs).last_hidden_state.float() * inputs.attention_mask[..., None]
        return nn.functional.normalize(states.sum(1))

    original, emulated = embed(model), emulate_model(model, "fp8-block")
    torch_ck.quantize_model(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        embeddings = embed(model)
        torch.cuda.synchronize()
    checked = check_layers_as_they_run(model, emulated)
    assert torch.equal(embed(model), embeddings)
    assert len(checked) == 37
    assert (embeddings * embed(emulated)).sum(1).min() > 0.995
    assert (embeddings * original).sum(1).min() > 0.99
    assert embeddings[0] @ embeddings[1] > embeddings[0] @ embeddings[2] + 0.3

    is_hopper = torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)
    if is_hopper and not os.environ.get("TORCH_CK_ENGINE"):
        # All but the pooler, which sees only three rows.
        assert sum("hopper" in event.name for event in profile.events()) >= 36


@pytest.mark.parametrize(
    ("skip", "count"),
    [((), 15), ("lm_head", 14), (["layers.0", "lm_head"], 7), (["*_proj"], 1)],
)
def test_skip_matches_whole_parts_of_names(skip, count):
    assert len(quantized_names(torch_ck.quantize_model(tiny_llama(), skip=skip))) == count


def test_a_pattern_that_matches_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="'proj' of skip matches no layer"):
        assert len(quantized_names(torch_ck.quantize_model(tiny_llama(), skip="proj"))) == 15


def tiny_whisper():
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "vocab_size": 256}
    sizes |= {f"{x}coder_{y}": 1 for x in ("en", "de") for y in ("layers", "attention_heads")}
    config = transformers.WhisperConfig(**sizes, pad_token_id=0, begin_suppress_tokens=None)
    return transformers.WhisperForConditionalGeneration(config).eval()


def test_a_head_that_is_tied_under_another_name_stays(tmp_path):
    tiny_whisper().save_pretrained(tmp_path)
    loaded = torch_ck.from_pretrained(tmp_path, "cpu", scheme="fp8-block", progress=False)
    older = torch_ck.quantize_model(tiny_whisper(), skip=())
    older.tie_weights()
    assert isinstance(older.proj_out, QuantLinear)
    for model in (loaded, torch_ck.quantize_model(tiny_whisper())):
        assert model.proj_out.weight is model.model.decoder.embed_tokens.weight
        model.load_state_dict(older.state_dict())
        assert same_state(model.state_dict(), older.state_dict())


@pytest.mark.parametrize(
    ("architecture", "sizes", "left"),
    [
        ("mamba", {}, "dt_proj"),
        (
            "jamba",
            {"intermediate_size": 64, "num_experts": 1, "use_mamba_kernels": False},
            "dt_proj",
        ),
        ("bloom", {}, None),  # it reads weights only under a setting that is off
    ],
)
@torch.no_grad()
def test_layers_whose_parent_reads_the_weight_stay(architecture, sizes, left):
    torch.manual_seed(0)
    sizes = sizes | {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = model(TOKENS, use_cache=False).logits
    with pytest.warns(UserWarning, match="their parent reads") if left else nullcontext():
        torch_ck.quantize_model(model, "int8-row")
    plain = {n.rpartition(".")[2] for n, x in model.named_modules() if type(x) is nn.Linear}
    assert plain == {"lm_head", left} - {None}
    assert 0 < distance(model(TOKENS, use_cache=False).logits, expected) < 0.03


def test_freed_memory_is_given_back_a_bounded_number_of_times(monkeypatch):
    calls = []
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(malloc_trim=calls.append))
    trimmer = Trimmer(5000 * 10**8)
    for _ in range(5000):
        trimmer.count(10**8)
    assert 32 <= len(calls) <= 64


def test_shared_layers_stay_shared_and_a_second_call_changes_nothing():
    linear = nn.Linear(32, 32)
    model = torch_ck.quantize_model(nn.Sequential(linear, nn.ReLU(), linear))
    first = model[0]
    assert isinstance(first, QuantLinear)
    assert torch_ck.quantize_model(model, "mxfp4")[2] is first


def test_a_refusal_leaves_the_model_whole():
    model = nn.Sequential(nn.Linear(32, 33), nn.Linear(33, 8))
    with pytest.raises(ValueError, match="1 has 33 inputs"):
        torch_ck.quantize_model(model, "int4-group")
    with pytest.warns(UserWarning, match="Linear to quantize"):
        torch_ck.quantize_model(model, skip="*")
    assert not quantized_names(model)
    with pytest.raises(ValueError, match="from_linear"):
        torch_ck.quantize_model(model[0])


@torch.no_grad()
def test_pytorchs_encoder_uses_the_quantized_layers():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 64)
    expected = model(x)
    torch_ck.quantize_model(model, "int8-row")
    assert quantized_names(model) == ["layers.0.linear1", "layers.0.linear2"]
    assert 0 < distance(model(x), expected) < 0.01


@torch.no_grad()
def test_gpt2s_transposed_layers_are_quantized():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = model(TOKENS).logits
    assert len(quantized_names(torch_ck.quantize_model(model, "int8-row"))) == 4
    assert 0 < distance(model(TOKENS).logits, expected) < 0.01
