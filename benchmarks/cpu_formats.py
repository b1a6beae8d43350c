"""Times every pairing of formats in every scale mode on the CPU, and prints the worst.

A case is ranked by its time over the time to read its weight, scales and zero points.
"""

import argparse
import functools
import sys
from collections.abc import Sequence

import formats
import report
import torch
from cpu import Arena, milliseconds, reading
from gemm import parse_shapes
from torch import Tensor
from workload import Workload

import torch_ck
from torch_ck._ops.library import targets_of


def multiply(work: Workload, b: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    block, n = work.weight.scheme.weight_block, work.weight.n
    return torch_ck.quant_gemm(work.a, b, work.a_scale, scale, b_zero=zero, block_size=block, n=n)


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

    arena, weight, ranked = Arena(), None, []
    for work in formats.workloads(options, torch.device("cpu")):
        if work.weight is not weight:
            weight = work.weight
            block, reductions = reading(weight.bytes)
            blocks = arena.copies(block)
            read = min(milliseconds(reduce, blocks, options.budget) for reduce in reductions)
            stored = [torch_ck.preshuffle(weight.q, pad=True), weight.scale, weight.zero]
            copies = arena.copies([tensor for tensor in stored if tensor is not None])
        call = functools.partial(multiply, work)
        if work.share_of_bound(call(*next(copies))) > 1:
            sys.exit(f"wrong result for {weight.scheme_name} at M={work.m}")
        took = milliseconds(call, copies, options.budget)
        cells = [weight.scheme_name, *map(str, (work.m, weight.n, weight.k)), f"{took:.2f}"]
        ranked.append((took / read, [*cells, f"{took / read:.2f}"]))

    ranked.sort(reverse=True)
    print(f"{targets_of('cpu')}, {options.threads} threads, PyTorch {torch.__version__}")
    print(f"{len(ranked)} cases; the median takes {ranked[len(ranked) // 2][0]:.2f} reads\n")
    header = ["a x b, scales", "M", "N", "K", "ms", "reads"]
    report.print_table(header, (cells for _, cells in ranked[: options.worst]))
    return 0


if __name__ == "__main__":
    sys.exit(main())
