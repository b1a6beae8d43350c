"""Tokens per second of vLLM with the plugin, and with each of its own backends, on dummy weights.

Each contender is a process with an empty compile cache. They start together and are timed in turn,
so the GPU must hold them all: name fewer with --backends if it does not.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "dtype": "bfloat16"}
QWEN3 |= {"tie_word_embeddings": True}  # the same work in less memory
DENSE = QWEN3 | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
DENSE |= {"hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_hidden_layers": 36, "num_key_value_heads": 8}
MIXTURE = QWEN3 | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
MIXTURE |= {"hidden_size": 2048, "moe_intermediate_size": 768, "norm_topk_prob": True}
MIXTURE |= {"num_hidden_layers": 48, "num_key_value_heads": 4}
MIXTURE |= {"num_experts": 128, "num_experts_per_tok": 8}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
W4A16 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
W4A16 |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}}}
ROUTERS = {"modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)]}
MODELS = {
    "qwen3-8b-fp8": DENSE | {"quantization_config": FP8},
    "qwen3-8b-w4a16": DENSE | {"quantization_config": W4A16},
    "qwen3-30b-a3b-fp8": MIXTURE | {"quantization_config": FP8 | ROUTERS},
}

# The number of prompts, their length, and the tokens decoded after the first.
LOADS = {"decode 1": (1, 64, 64), "decode 32": (32, 64, 64), "prefill 8192": (8, 1024, 0)}


def tokens_per_second(engine: Any, prompts: int, length: int, decoded: int) -> float:
    from vllm import SamplingParams

    rng = random.Random(0)
    batch = [{"prompt_token_ids": rng.choices(range(100_000), k=length)} for _ in range(prompts)]

    def seconds(tokens: int) -> float:
        greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(batch, greedy, use_tqdm=False)
        return time.perf_counter() - start

    prefill = seconds(1)
    return (
        prompts * decoded / (seconds(1 + decoded) - prefill)
        if decoded
        else prompts * length / prefill
    )


def contend(model: str, backend: str, options: dict[str, Any], parent: Connection) -> None:
    """Sends its start-up time, and then a round of figures whenever it is asked."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        caches = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        os.environ |= {name: f"{folder}/{name}" for name in caches}
        os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
        if backend == "torch_ck":
            os.environ["VLLM_USE_TORCH_CK"] = "1"
        else:
            os.environ.pop("VLLM_USE_TORCH_CK", None)
            options = options | dict(
                zip(("linear_backend", "moe_backend"), backend.split("+"), strict=False)
            )
        from vllm import LLM

        start = time.perf_counter()
        engine = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            max_model_len=2048,
            max_num_seqs=32,
            max_num_batched_tokens=8192,
            kv_cache_memory_bytes=1400 * 2**20,
            gpu_memory_utilization=0.05,  # only what must be free: the cache's size is given
            compilation_config={"cudagraph_capture_sizes": [1, 32]},
            **options,
        )
        for load in LOADS.values():  # some backends compile at a size's first use
            tokens_per_second(engine, *load)
        parent.send(time.perf_counter() - start)
        while parent.recv():
            parent.send([tokens_per_second(engine, *load) for load in LOADS.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "--backends", nargs="+", default=["auto"], metavar="LINEAR[+MOE]", help="vLLM's own"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="JSON keywords of vllm.LLM")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for backend in ("torch_ck", *arguments.backends):
        pipes[backend], theirs = context.Pipe()
        job = (arguments.model, backend, arguments.options, theirs)
        context.Process(target=contend, args=job).start()
        theirs.close()
    start_up = {}
    for backend, pipe in pipes.items():
        try:
            start_up[backend] = pipe.recv()
        except EOFError:
            print(f"{backend} did not start; its error is above")
    report(
        arguments.model, start_up, timed({name: pipes[name] for name in start_up}, arguments.rounds)
    )


def timed(pipes: dict[str, Connection], rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[list[float]]] = {name: [] for name in pipes}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            figures[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {
        name: [*map(statistics.median, zip(*each, strict=True))] for name, each in figures.items()
    }


def report(model: str, start_up: dict[str, float], speeds: dict[str, list[float]]) -> None:
    print(f"{model:<24}{''.join(f'{load:>14}' for load in LOADS)}{'start-up, s':>14}")
    for name, row in speeds.items():
        print(f"{name:<24}{''.join(f'{speed:>14.1f}' for speed in row)}{start_up[name]:>14.0f}")
    if "torch_ck" not in speeds or len(speeds) == 1:
        raise SystemExit("there is nothing to compare")
    ours = speeds.pop("torch_ck")
    ratios = [mine / max(theirs) for mine, *theirs in zip(ours, *speeds.values(), strict=True)]
    print(f"{'over the fastest':<24}{''.join(f'{ratio:>14.3f}' for ratio in ratios)}", flush=True)


if __name__ == "__main__":
    main()
