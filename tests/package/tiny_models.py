"""Small models with random weights. Importing this skips a test file if Transformers is absent."""

import pytest
import torch
from emulation import check_layers_as_they_run, distance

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


def save_with_tokenizer(model, folder):
    """The tokenizer knows the words w0 to w255."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)


@torch.no_grad()
def check_against(model, emulated, layers=14):
    """Checks every quantized layer to the op's bound, and the logits for everything between."""
    checked = check_layers_as_they_run(model, emulated)
    logits = model(TOKENS.to(model.device)).logits
    assert len(checked) == layers
    rounds_inputs = any(getattr(m, "format", "none") != "none" for m in emulated.modules())
    expected = emulated.to(model.device)(TOKENS.to(model.device)).logits
    assert distance(logits, expected) < (0.12 if rounds_inputs else 0.01)
