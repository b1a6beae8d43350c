"""Times every pairing of formats in every scale mode on the CPU, and prints the worst.

A case is ranked by its time over the time to read its weight, scales and zero points. Calls and
reads take turns, since the bandwidth of a shared machine wanders.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import formats
import report
import torch
from cpu import READS, Arena
from gemm import parse_shapes
from torch import Tensor
from workload import Workload

import torch_ck
from torch_ck._ops.library import targets_of

# A call, and the copies of its arguments.
Rotation = tuple[Callable[..., object], Iterator[Sequence[Tensor]]]


class Timed(NamedTuple):
    reads: float
    milliseconds: float
    name: str
    weights: str
    shape: tuple[int, int, int]


def in_turn(rotations: Sequence[Rotation], budget: float) -> list[float]:
    """Each call's median in milliseconds, over at least five rounds."""
    rounds: list[list[float]] = []
    while len(rounds) < 5 or sum(map(sum, rounds)) < budget:
        rounds.append([])
        for call, copies in rotations:
            arguments = next(copies)
            start = time.perf_counter()
            call(*arguments)
            rounds[-1].append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def multiply(work: Workload, b: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    block, n = work.weight.scheme.weight_block, work.weight.n
    return torch_ck.quant_gemm(work.a, b, work.a_scale, scale, b_zero=zero, block_size=block, n=n)


def sweep(options: argparse.Namespace) -> Iterator[Timed]:
    arena, words, weight = Arena(), Arena().bytes.zero_().view(torch.int64), None
    for work in formats.workloads(options, torch.device("cpu")):
        if work.weight is not weight:
            weight = work.weight
            stored = [torch_ck.preshuffle(weight.q, pad=True), weight.scale, weight.zero]
            copies = arena.copies([tensor for tensor in stored if tensor is not None])
            blocks = itertools.cycle(zip(words.split(weight.bytes // 8)[:-1], strict=True))
            reads = [(reduce, blocks) for reduce in READS.values()]
            times = in_turn(reads, options.budget)
            read = reads[times.index(min(times))]
        call = functools.partial(multiply, work)
        if work.share_of_bound(call(*next(copies))) > 1:
            sys.exit(f"wrong result for {weight.scheme_name} at M={work.m}")
        took, floor = in_turn([(call, copies), read], options.budget)
        shape = work.m, weight.n, weight.k
        yield Timed(took / floor, took, weight.scheme_name, weight.scheme.weights, shape)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--a", nargs="+", choices=formats.ACTIVATIONS, default=formats.ACTIVATIONS)
    add("--b", nargs="+", choices=formats.WEIGHTS, default=formats.WEIGHTS)
    add("--modes", nargs="+", choices=formats.MODES, default=list(formats.MODES))
    add("--m", nargs="+", type=int, default=[1])
    add("--shapes", type=parse_shapes, default=[(5120, 3200)], help="as for gemm.py")
    add("--worst", type=int, default=30, help="cases to print")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--budget", type=float, default=0.02, help="seconds for each figure")
    options = parser.parse_args(words, argparse.Namespace(rotate_mb=0))
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    cases = sorted(sweep(options), reverse=True)
    print(f"{targets_of('cpu')}, {options.threads} threads, PyTorch {torch.__version__}")
    print(f"{len(cases)} cases, in reads\n")
    summary = []
    for m, weights in itertools.product(options.m, options.b):
        if ratios := [c.reads for c in cases if (c.shape[0], c.weights) == (m, weights)]:
            figures = min(ratios), statistics.median(ratios), max(ratios)
            summary.append([weights, str(m), *(f"{x:.2f}" for x in figures)])
    report.print_table(["weights", "M", "best", "median", "worst"], summary)
    rows = ([c.name, *map(str, c.shape), f"{c.milliseconds:.2f}", f"{c.reads:.2f}"] for c in cases)
    header = ["a x b, scales", "M", "N", "K", "ms", "reads"]
    report.print_table(header, itertools.islice(rows, options.worst))
    return 0


if __name__ == "__main__":
    sys.exit(main())
