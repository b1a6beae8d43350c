"""Small models with random weights. Importing this skips a test file if Transformers is absent."""

import copy

import pytest
import torch
from emulation import LoopedExperts, check_layers_as_they_run, distance
from torch import nn

from torch_ck import QuantExperts, QuantLinear

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(256, (2, 12), generator=torch.Generator().manual_seed(0))


def tiny_llama(dtype=torch.float32, **changes):
    """Its widths of 192, 96 and 320 all end inside a block of 128."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 192,
        "intermediate_size": 320,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.05,
        "attention_bias": True,
    }
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


_LATENT_ATTENTION = {"q_lora_rank": 192, "kv_lora_rank": 64, "num_key_value_heads": 4}
_LATENT_ATTENTION |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_GROUPED_ROUTING = {"n_routed_experts": 4, "n_group": 2, "topk_group": 2}
_MIXTURES = {
    "qwen3_moe": {"num_experts": 4},
    "qwen2_moe": {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "swiglu_limit": 1.0},
    "deepseek_v3": _LATENT_ATTENTION | _GROUPED_ROUTING | {"first_k_dense_replace": 0},
    "deepseek_v4": {"n_routed_experts": 4, "q_lora_rank": 64, "o_lora_rank": 32, "head_dim": 64}
    | {"o_groups": 2, "index_n_heads": 2, "num_key_value_heads": 1},
    "nemotron_h": {"n_routed_experts": 4, "layers_block_type": ["moe"]}
    | {"moe_shared_expert_intermediate_size": 128},
}


def tiny_mixture(architecture="qwen3_moe", inner=192, dtype=torch.float32, **changes):
    """One layer, whose gate ends inside a block of 128."""
    settings = {
        "vocab_size": 256,
        "hidden_size": 256,
        "intermediate_size": inner,
        "moe_intermediate_size": inner,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "initializer_range": 0.05,
    }
    torch.manual_seed(0)
    settings |= _MIXTURES[architecture] | changes
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def looped(model):
    """A copy whose experts have linear layers, which are named as in the model's checkpoints."""

    def linear(weight, bias):
        layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.detach().contiguous())
        layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
        return layer

    twin = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
            stacks = [getattr(module, n).clone() for n in names]
            stacks = [stack.mT if module.is_transposed else stack for stack in stacks]
            biases = [getattr(module, f"{n}_bias", [None] * len(stacks[0])) for n in names]
            if module.has_gate and module.is_concatenated:
                stacks, biases = [*stacks[0].chunk(2, 1), stacks[1]], [biases[0], *biases]
                is_mixtral = model.config.model_type == "mixtral"
                names = ["w1", "w3", "w2"] if is_mixtral else ["gate_proj", "up_proj", "down_proj"]
            layers = [map(linear, *pair) for pair in zip(stacks, biases, strict=True)]
            activation = module._apply_gate if module.has_gate else module.act_fn
            twin.set_submodule(name, LoopedExperts(zip(*layers, strict=True), names, activation))
    return twin


def save_with_tokenizer(model, folder):
    """The tokenizer knows the words w0 to w255."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)


def distance_of_mixtures(logits, expected):
    """Leaves out the worst sixth of the tokens: a last place can send one to another expert."""
    logits, expected = logits.cpu().flatten(0, 1), expected.cpu().flatten(0, 1)
    kept = (logits - expected).norm(dim=1).argsort()[: len(logits) - len(logits) // 6]
    return distance(logits[kept], expected[kept])


@torch.no_grad()
def check_against(model, emulated):
    """Checks every quantized layer to the op's bound, and the logits for everything between."""
    checked = check_layers_as_they_run(model, emulated)
    logits = model(TOKENS.to(model.device), use_cache=False).logits
    assert len(checked) == sum(isinstance(m, QuantLinear | QuantExperts) for m in model.modules())
    assert checked
    rounds_inputs = any(getattr(m, "format", "none") != "none" for m in emulated.modules())
    expected = emulated.to(model.device)(TOKENS.to(model.device), use_cache=False).logits
    is_mixture = any(isinstance(m, LoopedExperts) for m in emulated.modules())
    measure = distance_of_mixtures if is_mixture else distance
    assert measure(logits, expected) < (0.12 if rounds_inputs else 0.01)


@torch.no_grad()
def require_same_logits(model, reference):
    """For 16-bit inputs, against Transformers' model on the dequantized weights."""
    logits, expected = (
        x(input_ids=TOKENS.to(x.device), use_cache=False)[0] for x in (model, reference)
    )
    assert distance_of_mixtures(logits, expected) < 0.015
