"""Small models with random weights. Importing this skips a test file if Transformers is absent."""

import pytest
import torch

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
