"""Times quantize beside a copy of its input, and checks each result."""

import argparse
import sys
from collections.abc import Sequence

import timing
import torch
from gemm import parse_shapes
from report import print_table
from runner import H100_LIMITS, SHORTEST_CALL_SECONDS
from workload import BLOCK, GROUP, ROW, TENSOR, element_type, gaussian

import torch_ck

BLOCKS = {"group": GROUP, "block": BLOCK, "row": ROW, "tensor": TENSOR}


def measure(shape: tuple[int, int], block: str, options: argparse.Namespace) -> list[str]:
    device = timing.use_device(options.device)
    x = gaussian(*shape, device)
    dtype, block_size = element_type(options.format, device), BLOCKS[block]
    # Outputs rotate too, or they would never leave the cache. A few rows stay there regardless.
    count = min(timing.copy_count(x.nbytes, options.rotate_mb * 10**6), 200)
    inputs, kept = [x.clone() for _ in range(count)], [None] * count

    def quantize(i: int) -> tuple[torch.Tensor, torch.Tensor]:
        kept[i] = torch_ck.quantize(inputs[i], dtype, block_size)
        return kept[i]

    targets = [torch.empty_like(x) for _ in range(count)]
    calls = {"quantize": quantize, "copy": lambda i: targets[i].copy_(inputs[i])}
    estimate = max(2 * x.nbytes / H100_LIMITS[0] / 1e12, SHORTEST_CALL_SECONDS)
    quantize(0)
    replays = {
        name: timing.Replay(timing.Contender(call, count), device, estimate)
        for name, call in calls.items()
    }
    q, scale = replays["quantize"].result
    for ours, cpu in zip((q, scale), torch_ck.quantize(x.cpu(), dtype, block_size), strict=True):
        if not torch.equal(ours.cpu().view(torch.uint8), cpu.view(torch.uint8)):
            raise SystemExit(f"quantize differs from the CPU's bytes at {shape} in {block} mode")
    times = timing.device_microseconds(replays, device, options.rounds)
    rate = (x.nbytes + q.nbytes + scale.nbytes) / times["quantize"] / 1e3
    copy_rate = 2 * x.nbytes / times["copy"] / 1e3
    figures = [f"{times['quantize']:.1f}", f"{rate:.0f}", f"{copy_rate:.0f}"]
    return ["{}x{}".format(*shape), block, *figures, f"{rate / copy_rate:.0%}"]


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", type=parse_shapes, default=[[(4096, 7168)]], metavar="MxK")
    add("--blocks", nargs="+", choices=BLOCKS, default=["group", "row"])
    add("--format", choices=["fp8", "int8", "int4", "fp4"], default="fp8")
    add("--rounds", type=int, default=7, help="replays to take the median of")
    add("--rotate-mb", type=int, default=timing.ROTATED_BYTES // 10**6, help="of input copies")
    add("--device", default="cuda")
    options = parser.parse_args(words)
    hardware = timing.describe(timing.use_device(options.device))
    print(f"{hardware}: bfloat16 to {options.format}, counting bytes read and written\n")
    shapes = [shape for group in options.shapes for shape in group]
    print_table(
        ["shape", "scales", "microseconds", "GB/s", "copy GB/s", "share of copy"],
        [measure(shape, block, options) for shape in shapes for block in options.blocks],
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
