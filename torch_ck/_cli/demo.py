"""Quantize a model and generate text."""

import argparse
import itertools
import time
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._cli import options
from torch_ck._models.saving import require_transformers
from torch_ck._models.swap import quantize_model
from torch_ck._ops import library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_scheme(parser)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face id or a folder (default: %(default)s)",
    )
    parser.add_argument("--device", help="default: the GPU if the build covers it, else the CPU")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument(
        "--tokens", type=options.positive, default=48, help="the most tokens to generate"
    )
    parser.add_argument("--eager", action="store_true", help="on a GPU, spare the compilation")


def _megabytes(model: nn.Module) -> float:
    return sum(t.nbytes for t in itertools.chain(model.parameters(), model.buffers())) / 1e6


def _generate(model: Any, prompt: Tensor, tokens: int, compiles: bool) -> tuple[Tensor, float]:
    """Returns the prompt with its greedy continuation, and the tokens per second."""
    greedy = {"attention_mask": torch.ones_like(prompt), "do_sample": False}
    if compiles:
        greedy["cache_implementation"] = "static"
    # Warms up. A static cache of another length would be compiled again.
    model.generate(prompt, max_new_tokens=tokens if compiles else 2, **greedy)
    start = time.perf_counter()
    text = model.generate(prompt, max_new_tokens=tokens, **greedy).cpu()
    return text.to(prompt.device), (text.shape[1] - prompt.shape[1]) / (time.perf_counter() - start)


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    require_transformers()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source, scheme = arguments.model, arguments.scheme
    question, tokens = arguments.prompt, arguments.tokens
    device = torch.device(arguments.device or library.default_device())
    if device.type == "cpu" and torch.cuda.is_available() and not arguments.device:
        print("Running on the CPU: this build has no backend for the GPU. See `torch-ck info`.")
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

    compiles = device.type == "cuda" and not arguments.eager
    if compiles:
        print("Each model is compiled first, which may take minutes. --eager spares that.")
    original_text, original_speed = _generate(model, prompt, tokens, compiles)
    original_logits, original_size = predictions(original_text), _megabytes(model)
    quantize_model(model, scheme, progress=True)
    text, speed = _generate(model, prompt, tokens, compiles)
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
    call = 'generate(cache_implementation="static")' if compiles else "generate()"
    print(f"Speed    {speed:.1f} tokens/s, from {original_speed:.1f} in bfloat16, by {call}")
    print(
        f"Logits   same top token {same_choice:.0%}, cosine similarity {cosine:.4f}, "
        f"KL divergence {divergence:.4f}"
    )
