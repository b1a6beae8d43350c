"""Times each kernel and split that can run a product."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import torch_ck
from torch_ck._ops import tuning
from torch_ck._ops.tuning import Winner
from torch_ck._tune.workload import Workload

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LARGEST_PARTIAL_SUMS = 64 * 10**6  # bytes; beyond it the engine works in panels
_PRODUCTS_IN_A_GRAPH = 5 * 10**11
_ROUNDS = 3


class WrongResultError(RuntimeError):
    pass


def microseconds(call: Callable[[int], Tensor], work: Workload) -> float:
    """For each call of a graph that walks through the copies. The current stream is a side one."""
    if not work.is_right(call(0)):
        raise WrongResultError("its result is wrong")
    products = len(work.x) * work.values.numel()
    calls = min(work.copies, _PRODUCTS_IN_A_GRAPH // products + 2)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for copy in range(calls):
            call(copy)
    finally:
        graph.capture_end()
    times = []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    del graph
    torch.cuda.empty_cache()  # each graph has a pool of its own
    return statistics.median(times) / calls * 1e6


def candidates(card: str, work: Workload) -> Iterator[Winner]:
    """While one is yielded, the planner follows it, just as it would from a file."""
    m, (n, k) = len(work.x), work.weight.shape
    splits = [
        split for split in _SPLITS if split == 1 or 4 * split * m * n <= _LARGEST_PARTIAL_SUMS
    ]
    try:
        for kernel in tuning.kernels_of(card):
            for split in splits:
                candidate = Winner(m, n, k, split, kernel)
                tuning.use(card, [candidate])
                if work.ours(0, torch_ck.explain) == ("tile", kernel, split):
                    yield candidate
    finally:
        tuning.use()
