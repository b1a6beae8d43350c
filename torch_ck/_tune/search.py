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

_K_BLOCK = 128  # slices are whole numbers of these
_LARGEST_PARTIAL_SUMS = 64 * 10**6  # bytes; beyond it the engine works in panels
_PRODUCTS_IN_A_GRAPH = 5 * 10**11
_MOST_CALLS = 200  # enough to hide the launch of the graph
_ROUNDS = 3


class WrongResultError(RuntimeError):
    pass


def microseconds(call: Callable[[int], Tensor], work: Workload) -> float:
    """For each call of a graph that walks through the copies. The current stream is a side one."""
    if not work.is_right(call(0)):
        raise WrongResultError("its result is wrong")
    products = len(work.x) * work.values.numel()
    calls = min(_MOST_CALLS, _PRODUCTS_IN_A_GRAPH // products + 2)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for number in range(calls):
            call(number % work.copies)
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


def splits(m: int, n: int, k: int) -> list[int]:
    """Those that shorten the longest slice. The others only add partial sums."""
    blocks = -(-k // _K_BLOCK)
    shortening = {-(-blocks // length) for length in range(1, blocks + 1)}
    return sorted(s for s in shortening if s == 1 or 4 * s * m * n <= _LARGEST_PARTIAL_SUMS)


def candidates(card: str, work: Workload) -> Iterator[Winner]:
    """While one is yielded, the planner follows it, just as it would from a file."""
    m, (n, k) = len(work.x), work.weight.shape
    try:
        for kernel in tuning.kernels_of(card):
            for split in splits(m, n, k):
                candidate = Winner(m, n, k, split, kernel)
                tuning.use(card, [candidate])
                if work.ours(0, torch_ck.explain) == ("tile", kernel, split):
                    yield candidate
    finally:
        tuning.use()
