"""Generates text with a language model before and after quantizing it."""

import itertools
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_ck._model import quantize_model


def _megabytes(model: nn.Module) -> float:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers())) / 1e6


def _generate(model: Any, prompt: Tensor, tokens: int) -> tuple[Tensor, float]:
    """Returns the prompt with its greedy continuation, and the tokens per second."""
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    model.generate(prompt, max_new_tokens=2, **options)  # warms up
    start = time.perf_counter()
    text = model.generate(prompt, max_new_tokens=tokens, **options).cpu()
    return text.to(prompt.device), (text.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)


@torch.no_grad()
def run_demo(source: str, scheme: str, device: torch.device, question: str, tokens: int) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    model: Any = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
    )
    model.to(device)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": question}]
        encoded = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        encoded = tokenizer(question, return_tensors="pt")
    prompt = encoded["input_ids"].to(device)
    length = prompt.shape[1]

    def predictions(text: Tensor) -> Tensor:
        return model(text).logits[0, length - 1 : -1].float()

    original_text, original_speed = _generate(model, prompt, tokens)
    original_logits, original_size = predictions(original_text), _megabytes(model)
    quantize_model(model, scheme, progress=True)
    text, speed = _generate(model, prompt, tokens)
    logits, size = predictions(original_text), _megabytes(model)

    same_choice = (logits.argmax(-1) == original_logits.argmax(-1)).float().mean()
    cosine = torch.cosine_similarity(logits, original_logits).mean()
    divergence = nn.functional.kl_div(
        logits.log_softmax(-1), original_logits.log_softmax(-1), log_target=True, reduction="sum"
    ) / len(logits)
    print(f"\n> {question}\n{tokenizer.decode(text[0, length:], skip_special_tokens=True)}\n")
    print(f"Model    {source}, {scheme} on {device}")
    print(
        f"Memory   {size:.0f} MB, from {original_size:.0f} MB: {1 - size / original_size:.0%} saved"
    )
    print(f"Speed    {speed:.1f} tokens/s, from {original_speed:.1f} in bfloat16 (eager mode)")
    print(
        f"Logits   same top token {same_choice:.0%}, cosine similarity {cosine:.4f}, "
        f"KL divergence {divergence:.4f}"
    )
