"""Times contenders side by side: each as a graph of back-to-back calls, replayed in turn."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

# Several times any GPU's last-level cache but the MI300's, so that data comes from memory.
ROTATED_BYTES = 200_000_000
# Long enough to hide the launch of a graph.
GRAPH_SECONDS = 1e-3
EAGER_CALLS = 200


@dataclass
class Contender:
    """`call(i)` works on copy `i` of the data.

    One whose result is not simply the workload's brings its own `share_of_bound` to judge it.
    """

    call: Callable[[int], Any]
    copies: int
    share_of_bound: Callable[[Any], float] | None = None


def copy_count(size: int, rotated_bytes: int) -> int:
    return max(2, -(-rotated_bytes // size))


def use_device(name: str) -> torch.device:
    """Moves off the default stream, on which nothing can be captured."""
    device = torch.device(name)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU; benchmarks/cpu.py measures the CPU")
        torch.cuda.set_device(device.index or 0)
        torch.cuda.set_stream(_capture_stream(torch.cuda.current_device()))
    return device


def describe(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, PyTorch {torch.__version__}"


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def _capture(run: Callable[[], Any], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Any]:
    # torch.cuda.graph() would also collect garbage and empty the allocator, which takes longer
    # than the measurement.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        result = run()
    finally:
        graph.capture_end()
    return graph, result


@functools.cache
def _pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one memory pool alive for all graphs, so that they reuse each other's outputs."""
    return _capture(lambda: torch.zeros(1, device="cuda"))[0]


class Replay:
    """A whole number of rotations through a contender's copies."""

    def __init__(
        self,
        contender: Contender,
        device: torch.device,
        call_seconds: float = GRAPH_SECONDS,
        between: Callable[[], Any] | None = None,
        calls: int | None = None,
    ) -> None:
        wanted = calls or max(4, int(GRAPH_SECONDS / call_seconds)) if device.type == "cuda" else 1
        self.calls = -(-wanted // contender.copies) * contender.copies

        def run() -> Any:
            for index in range(self.calls):
                # Freed first, so that every call writes the same memory.
                result = None
                if between:
                    between()
                result = contender.call(index % contender.copies)
            return result

        if device.type == "cuda":
            graph, self.result = _capture(run, _pool_owner().pool())
            self.run = graph.replay
            self.run()
        else:
            self.run, self.result = run, run()


def _in_turn(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts one further on, so that nobody always inherits the same clocks."""
    for turn in range(rounds):
        start = turn % len(names)
        yield from names[start:] + names[:start]


def _mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def device_microseconds(
    replays: dict[str, Replay], device: torch.device, rounds: int
) -> dict[str, float]:
    """The median time of one call. An untimed round first puts the host ahead of the GPU."""
    order = list(_in_turn(list(replays), rounds))
    for replay in replays.values():
        replay.run()
    marks = [_mark(device)]
    for name in order:
        replays[name].run()
        marks.append(_mark(device))
    if device.type == "cuda":
        torch.cuda.synchronize()
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for name, start, end in zip(order, marks, marks[1:], strict=False):
        elapsed = start.elapsed_time(end) * 1e3 if device.type == "cuda" else (end - start) * 1e6
        samples[name].append(elapsed / replays[name].calls)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_microseconds(
    contenders: dict[str, Contender], device: torch.device, rounds: int
) -> dict[str, float]:
    """The median time until an eager call returns. Too few are queued for the GPU to push back."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in _in_turn(list(contenders), rounds):
        call, copies = contenders[name].call, contenders[name].copies
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(EAGER_CALLS):
            call(index % copies)
        samples[name].append((time.perf_counter() - start) * 1e6 / EAGER_CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def call_with_scratch(contender: Contender, device: torch.device) -> tuple[Any, int]:
    """The result of one eager call, and the most bytes that it held beyond what it kept."""
    if device.type != "cuda":
        return contender.call(0), 0
    torch.cuda.reset_peak_memory_stats()
    result = contender.call(0)
    held = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
    return result, held["peak"] - held["current"]
