"""Times every pairing of formats in every scale mode against bfloat16, and prints the worst.

Weights have 8 or 4 bits. Quantized activations are scaled like the weights: by tensor, by row, or
in groups of the same length. A case is ranked by its time over its mark, which is 0.7 of
bfloat16's time up to M = 16, and 1.35 beyond.
"""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import contenders
import report
import runner
import timing
import torch
from contenders import BASELINE, OURS
from gemm import parse_shapes
from workload import BLOCK, GROUP, ROW, TENSOR, Scheme, Weight, Workload

import torch_ck

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
WEIGHTS = [*FP8, "int8", "int4", "fp4"]
ACTIVATIONS = ["bfloat16", "float16", *WEIGHTS]
# The block and the dtype of the weights' scales, and whether INT4 has zero points.
MODES = {
    "tensor": (TENSOR, torch.float32, False),
    "row": (ROW, torch.float32, False),
    "128x128": (BLOCK, torch.float32, False),
    "64x64": ((64, 64), torch.float32, False),
    "128": (GROUP, torch.bfloat16, False),
    "32": ((1, 32), torch.bfloat16, False),
    "128-zeros": (GROUP, torch.bfloat16, True),
    "32-zeros": ((1, 32), torch.bfloat16, True),
    "32-e8m0": ((1, 32), torch.uint8, False),
    "16-e4m3": ((1, 16), torch.float8_e4m3fn, False),
    "16": ((1, 16), torch.bfloat16, False),
}


def exists(name: str, mode: str) -> bool:
    """Whether `quantize` makes such an operand. e4m3 is too narrow for the scales of 8 bits."""
    if mode == "16-e4m3":
        return name in ("int4", "fp4", "bfloat16", "float16")
    return (name, mode) != ("int4", "32-e8m0")


def with_activations(scheme: Scheme, name: str) -> Scheme:
    if name in ("bfloat16", "float16"):
        return dataclasses.replace(scheme, input_dtype=getattr(torch, name))
    block = scheme.weight_block
    return dataclasses.replace(
        scheme,
        activations=name,
        activation_block=block if block == TENSOR else (1, block[1]),
        activation_scale_dtype=scheme.scale_dtype,
    )


def workloads(options: argparse.Namespace, device: torch.device) -> Iterator[Workload]:
    for (n, k), b, mode in itertools.product(options.shapes, options.b, options.modes):
        block, scale_dtype, zero_points = MODES[mode]
        if not exists(b, mode) or (zero_points and b != "int4"):
            continue
        scheme = Scheme(b, block, scale_dtype=scale_dtype, zero_points=zero_points)
        weight = Weight(b, n, k, device, options.rotate_mb * 10**6, scheme)
        for a, m in itertools.product(options.a, options.m):
            if exists(a, mode):
                weight.scheme = with_activations(scheme, a)
                weight.scheme_name = f"{a} x {b}, {mode}"
                yield Workload(weight, m)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--a", nargs="+", choices=ACTIVATIONS, default=ACTIVATIONS)
    add("--b", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--m", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    add("--shapes", type=parse_shapes, default=[(6144, 4096)], help="as for gemm.py")
    add("--worst", type=int, default=30, help="cases to print")
    add("--rounds", type=int, default=3, help="replays to take the median of")
    add("--rotate-mb", type=int, default=timing.ROTATED_BYTES // 10**6, help="of weight copies")
    add("--device", default="cuda")
    add("--output", type=Path, help="write every case to this CSV file")
    options = parser.parse_args(words)
    options.limits = None
    device = timing.use_device(options.device)
    torch.manual_seed(0)

    failed: list[str] = []
    baselines: dict[tuple[int, ...], float] = {}
    rows, ranked = [], []
    for work in workloads(options, device):
        shape = work.m, work.weight.n, work.weight.k
        line_up = {OURS: contenders.ours} | (
            {} if shape in baselines else {BASELINE: contenders.bf16}
        )
        row = runner.measure(work, "gemm", line_up, options, failed)
        if BASELINE in row.microseconds:
            baselines[shape] = row.microseconds[BASELINE]
        if OURS not in row.microseconds or shape not in baselines:
            print(f"no time for {row.scheme}", file=sys.stderr)
            continue
        rows.append(row)
        ratio = row.microseconds[OURS] / baselines[shape]
        choice = contenders.ours(work, gemm=torch_ck.explain).call(0)
        cells = [row.scheme, *map(str, shape), f"{row.microseconds[OURS]:.1f}", f"{ratio:.2f}"]
        ranked.append((ratio / (0.7 if work.m <= 16 else 1.35), [*cells, choice.kernel]))

    ranked.sort(reverse=True)
    missed = sum(share > 1 for share, _ in ranked)
    print(f"{timing.describe(device)}: {missed} of {len(ranked)} cases miss their mark\n")
    header = ["a x b, scales", "M", "N", "K", "us", "over bf16", "kernel"]
    report.print_table(header, (cells for _, cells in ranked[: options.worst]))
    if options.output:
        report.write_csv(rows, options.output)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
