"""Times every pairing of formats in every scale mode against bfloat16, and prints the worst.

Weights have 8 or 4 bits. Quantized activations are scaled like the weights: by tensor, by row, or
in groups of the same length. A case is ranked by its time over its mark, which is 0.7 of
bfloat16's time up to M = 16, and 1.35 beyond.
"""

import argparse
import copy
import csv
import dataclasses
import itertools
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import report
import timing
import torch
from gemm import parse_shapes
from workload import BLOCK, GROUP, ROW, TENSOR, Scheme, Weight, Workload

import torch_ck

# There are thousands of cases, so graphs are short and only some rows are checked.
GRAPH_CALLS = 32
CHECKED_ROWS = 64
BASELINE_EVERY = 32
LIST_LENGTH = 2
# From here on a call lasts long, and it makes no difference whether weights come from a cache.
MANY_ROWS = 1024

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
    "32-fp32": ((1, 32), torch.float32, False),
    "16-fp32": ((1, 16), torch.float32, False),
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


class Timed(NamedTuple):
    name: str
    shape: tuple[int, int, int]
    microseconds: float
    share_of_bound: float
    kernel: str


def workloads(options: argparse.Namespace, device: torch.device) -> Iterator[Workload]:
    """The weights of one mode share their activations."""
    for (n, k), mode in itertools.product(options.shapes, options.modes):
        block, scale_dtype, zero_points = MODES[mode]
        inputs: dict[tuple[str, int], Workload] = {}
        for b in options.b:
            if not exists(b, mode) or (zero_points and b != "int4"):
                continue
            scheme = Scheme(b, block, scale_dtype=scale_dtype, zero_points=zero_points)
            weight = Weight(b, n, k, device, options.rotate_mb * 10**6, scheme)
            for a, m in itertools.product(options.a, options.m):
                if not exists(a, mode):
                    continue
                weight.scheme = with_activations(scheme, a)
                weight.scheme_name = f"{a} x {b}, {mode}"
                if (a, m) not in inputs:
                    inputs[a, m] = Workload(weight, m)
                work = copy.copy(inputs[a, m])
                work.weight = weight
                yield work


def measure(work: Workload, build: contenders.Builder, rounds: int) -> tuple[float, torch.Tensor]:
    """The microseconds of one call, and its result."""
    contender, device = build(work), work.weight.device
    calls = GRAPH_CALLS
    if work.m >= MANY_ROWS:
        calls, contender.copies = 2, 2
    replay = timing.Replay(contender, device, calls=calls)
    return timing.device_microseconds({"": replay}, device, rounds)[""], replay.result


def in_lists(work: Workload) -> timing.Contender:
    """Hands every few calls to `quant_gemm_list` as one, and returns the last one's result."""
    waiting: list[tuple[tuple, dict]] = []

    def gemm(*operands: Any, **keywords: Any) -> torch.Tensor | None:
        waiting.append((operands, keywords))
        if len(waiting) < LIST_LENGTH:
            return None
        columns = zip(*(own for own, _ in waiting), strict=True)
        lists = [None if column[0] is None else list(column) for column in columns]
        for name in keywords.keys() - {"block_size"}:
            keywords[name] = [own[name] for _, own in waiting]
        waiting.clear()
        return torch_ck.quant_gemm_list(*lists, **keywords)[-1]

    contender = contenders.ours(work, gemm=gemm)
    contender.copies -= contender.copies % LIST_LENGTH
    return contender


def share_of_bound(work: Workload, out: torch.Tensor) -> float:
    every = -(-work.m // CHECKED_ROWS)
    sample = copy.copy(work)
    sample.values = work.values[::every]
    return sample.share_of_bound(out[::every])


def sweep(options: argparse.Namespace, baselines: dict[tuple, list[float]]) -> Iterator[Timed]:
    """Adds to `baselines` the times of bfloat16, taken all along."""
    counts: Counter[tuple] = Counter()
    for work in workloads(options, options.device):
        shape = work.m, work.weight.n, work.weight.k
        if counts[shape] % BASELINE_EVERY == 0:
            baselines[shape].append(measure(work, contenders.bf16, options.rounds)[0])
        counts[shape] += 1
        microseconds, out = measure(
            work, in_lists if options.lists else contenders.ours, options.rounds
        )
        kernel = contenders.ours(work, gemm=torch_ck.explain).call(0).kernel
        yield Timed(work.weight.scheme_name, shape, microseconds, share_of_bound(work, out), kernel)


def write_report(cases: list[Timed], bf16: dict[tuple, float], options: argparse.Namespace) -> None:
    def ratio(case: Timed) -> float:
        return case.microseconds / bf16[case.shape]

    def share_of_mark(case: Timed) -> float:
        return ratio(case) / (0.7 if case.shape[0] <= 16 else 1.35)

    print(f"{timing.describe(options.device)}\n")
    summary = []
    for shape, microseconds in bf16.items():
        own = [case for case in cases if case.shape == shape]
        met = sum(share_of_mark(case) <= 1 for case in own)
        ratios = [ratio(case) for case in own]
        figures = microseconds, statistics.geometric_mean(ratios), max(ratios)
        summary.append([*map(str, shape), f"{met} of {len(own)}", *(f"{x:.2f}" for x in figures)])
    report.print_table(["M", "N", "K", "within the mark", "bf16 us", "mean", "worst"], summary)

    header = ["a x b, scales", "M", "N", "K", "us", "over bf16", "of the bound", "kernel"]
    rows = []
    for case in sorted(cases, key=share_of_mark, reverse=True):
        figures = case.microseconds, ratio(case), case.share_of_bound
        rows.append([case.name, *map(str, case.shape), *(f"{x:.2f}" for x in figures), case.kernel])
    report.print_table(header, rows[: options.worst])
    if options.output:
        with options.output.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--a", nargs="+", choices=ACTIVATIONS, default=ACTIVATIONS)
    add("--b", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--m", nargs="+", type=int, default=[1, 16, 64, 256, 4096])
    add("--shapes", type=parse_shapes, default=[(6144, 4096)], help="as for gemm.py")
    add("--lists", action="store_true", help="time each product as one of a list's two")
    add("--worst", type=int, default=30, help="cases to print")
    add("--rounds", type=int, default=3, help="replays to take the median of")
    add("--rotate-mb", type=int, default=timing.ROTATED_BYTES // 10**6, help="of weight copies")
    add("--device", default="cuda")
    add("--output", type=Path, help="write every case to this CSV file")
    options = parser.parse_args(words)
    options.device = timing.use_device(options.device)
    torch.manual_seed(0)
    torch.nn.functional.linear(*torch.ones(2, 8, 8, device=options.device).bfloat16())  # set-up

    cases: list[Timed] = []
    baselines: dict[tuple, list[float]] = defaultdict(list)
    try:
        cases.extend(sweep(options, baselines))
    finally:
        # What was measured survives an interrupt.
        shapes = dict.fromkeys(case.shape for case in cases)
        write_report(cases, {s: statistics.median(baselines[s]) for s in shapes}, options)
    wrong = [case for case in cases if case.share_of_bound > 1]
    for case in wrong:
        print(f"{case.name} at {case.shape} is outside the error bound", file=sys.stderr)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
