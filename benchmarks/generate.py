"""Tokens a second of Transformers' `generate` at batch 1, on random weights of Qwen3-8B's shape.

`plain` is the call with no options, where the host sets the pace. `static` adds
`cache_implementation="static"`, under which Transformers compiles the step and replays a graph.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import torch_ck

CALLS = {"plain": {}, "static": {"cache_implementation": "static"}}
SHAPE = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


def tokens_per_second(model: Any, prompt: torch.Tensor, tokens: int, call: str) -> float:
    start = time.perf_counter()
    model.generate(prompt, do_sample=False, max_new_tokens=tokens, **CALLS[call]).cpu()
    return tokens / (time.perf_counter() - start)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["fp8-block", "int4-group"])
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=64, help="tokens generated in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--merge", action="store_true", help="adds each scheme with merged projections"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = Qwen3Config(num_hidden_layers=arguments.layers, **SHAPE)
        original = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, 16))
    models = {"bfloat16": original}
    for scheme in arguments.schemes:
        shared = {id(weight): weight for weight in original.parameters()}  # copied by reference
        models[scheme] = torch_ck.quantize_model(copy.deepcopy(original, shared), scheme)
        if arguments.merge:
            models[f"{scheme}, merged"] = torch_ck.merge_projections(copy.deepcopy(models[scheme]))
    expected = original(prompt).logits.flatten().float()
    for name, model in models.items():
        if not torch.cosine_similarity(model(prompt).logits.flatten().float(), expected, 0) > 0.7:
            raise SystemExit(f"the logits of {name} do not follow those of bfloat16")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.layers} layers")
    print(f"{'call':<8}{'scheme':<20}{'tokens/s':>10}{'ratio':>8}")
    for call in arguments.calls:
        rounds = [
            {
                name: tokens_per_second(m, prompt, arguments.tokens, call)
                for name, m in models.items()
            }
            for _ in range(1 + arguments.rounds)
        ][1:]  # the first one compiles
        for name in models:
            speed = statistics.median(each[name] for each in rounds)
            ratio = statistics.median(each[name] / each["bfloat16"] for each in rounds)
            print(f"{call:<8}{name:<20}{speed:>10.1f}{ratio:>8.3f}", flush=True)


if __name__ == "__main__":
    main()
