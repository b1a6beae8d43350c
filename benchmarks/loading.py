"""Peak host memory of `from_pretrained`, for a checkpoint and for one ten times its size.

Both a dense model and a mixture of experts are loaded. Each load runs in a fresh process, and is
measured from that process's memory after its imports.
"""

import argparse
import itertools
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_ck


def write_checkpoint(folder: Path, architecture: str, layers: int, width: int) -> int:
    """Returns the bytes of the largest tensor in the file, where experts are not stacked."""
    config = AutoConfig.for_model(
        architecture,
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        moe_intermediate_size=width // 2,
        num_experts=8,
        num_experts_per_tok=2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = torch.randn(8 * width * width, dtype=torch.bfloat16) / 50
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.copy_(noise[: weight.numel()].view_as(weight))
    model.save_pretrained(folder)
    return noise.nbytes


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(warm_up: Path, folder: Path, scheme: str | None, save_as: Path) -> list[float]:
    """Returns the model's bytes, the peak bytes and the seconds."""
    torch_ck.from_pretrained(warm_up, "cpu", scheme="fp8-block", progress=False)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, start = status_bytes("VmRSS"), time.perf_counter()
    model = torch_ck.from_pretrained(folder, "cpu", scheme=scheme, progress=False)
    peak, seconds = status_bytes("VmHWM") - baseline, time.perf_counter() - start
    if scheme:
        model.save_pretrained(save_as)
    return [sum(t.nbytes for t in (*model.parameters(), *model.buffers())), peak, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="fp8-block")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 38])
    parser.add_argument("--architectures", nargs="+", default=["llama", "qwen3_moe"])
    arguments = parser.parse_args()
    print("model      layers  stored as   model MB   peak MB   excess / largest tensor   seconds")
    for architecture, layers in itertools.product(arguments.architectures, arguments.layers):
        with tempfile.TemporaryDirectory() as scratch:
            warm_up, plain, quantized = (Path(scratch) / name for name in "abc")
            write_checkpoint(warm_up, architecture, 1, 32)
            largest = write_checkpoint(plain, architecture, layers, 1024)
            for folder, scheme in ((plain, arguments.scheme), (quantized, None)):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    job = process.submit(measure, warm_up, folder, scheme, quantized)
                    size, peak, seconds = job.result()
                print(
                    f"{architecture:<11}{layers:>6}  "
                    f"{'bfloat16' if scheme else arguments.scheme:<10}"
                    f"{size / 1e6:>10.0f}{peak / 1e6:>10.0f}"
                    f"{(peak - size) / largest:>26.2f}{seconds:>10.1f}"
                )


if __name__ == "__main__":
    main()
