"""Times mhc_pre and mhc_post beside torch.compile of their formulas, and checks each result."""

import argparse
import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import timing
import torch
from report import print_table
from runner import H100_LIMITS, SHORTEST_CALL_SECONDS
from torch import Tensor

import torch_ck

EPS = 1e-6
MOST_COPIES = 200
CHECKED_TOKENS = 1024  # at a time, as float64 takes much memory
PEER = "torch.compile"

Tensors = tuple[Tensor, ...]


def pre_formulas(residual: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> Tensors:
    streams = residual.shape[-2]
    x = residual.to(bias.dtype)
    flat = x.flatten(-2)
    z = flat @ phi.to(x.dtype).T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + EPS)
    parts = [streams, streams, streams * streams]
    pre, post, comb = (
        part * alpha[i] + offset
        for i, (part, offset) in enumerate(zip(z.split(parts, -1), bias.split(parts), strict=True))
    )
    comb = comb.unflatten(-1, (streams, streams)).softmax(-1) + EPS
    comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    for _ in range(19):
        comb = comb / (comb.sum(-1, keepdim=True) + EPS)
        comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    layer_input = ((pre.sigmoid() + EPS)[..., None] * x).sum(-2)
    return 2 * post.sigmoid()[..., None], comb, layer_input.to(residual.dtype)


def post_formulas(layer_output: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensors:
    # Inductor fuses a product and a sum into one kernel, which it cannot do with a matmul.
    mixed = (comb[..., None] * residual[..., None, :]).sum(-3)
    return ((post * layer_output[..., None, :] + mixed).to(residual.dtype),)


FORMULAS: dict[str, Callable[..., Tensors]] = {"pre": pre_formulas, "post": post_formulas}


class Case(NamedTuple):
    op: str
    width: int
    tokens: int


def arguments_of(case: Case, options: argparse.Namespace, device: torch.device) -> Tensors:
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=device)
    streams, dtype = options.streams, getattr(torch, options.dtype)
    residual = normal(case.tokens, streams, case.width, dtype=dtype)
    if case.op == "post":
        layer_output = normal(case.tokens, case.width, dtype=dtype)
        comb = normal(case.tokens, streams, streams).softmax(-2)
        return layer_output, residual, 2 * normal(case.tokens, streams, 1).sigmoid(), comb
    rows, k = streams * (streams + 2), streams * case.width
    return residual, normal(rows, k) / k**0.5, 1 + normal(3) / 10, normal(rows) / 10


def check(name: str, case: Case, arguments: Tensors, results: Tensors) -> None:
    by_token = 1 if case.op == "pre" else len(arguments)
    for first in range(0, case.tokens, CHECKED_TOKENS):
        tokens = slice(first, first + CHECKED_TOKENS)
        exact = [(x[tokens] if i < by_token else x).double() for i, x in enumerate(arguments)]
        for result, expected in zip(results, FORMULAS[case.op](*exact), strict=True):
            bound = (5e-3 if result.dtype == torch.float32 else 2e-2) * (1 + expected.abs())
            if not ((result[tokens] - expected).abs() <= bound).all():
                raise RuntimeError(f"{name} exceeds the error bound at {case}")


def ours(op: str, *arguments: Tensor) -> Tensors:
    return torch_ck.mhc_pre(*arguments) if op == "pre" else (torch_ck.mhc_post(*arguments),)


def measure(
    case: Case, options: argparse.Namespace, alone: Callable[[], Any] = contextlib.nullcontext
) -> list[str]:
    device = timing.use_device(options.device)
    torch.set_float32_matmul_precision("high")  # TF32 keeps the bound, and speeds the peer up
    torch.compiler.reset()
    functions = {
        "torch_ck": functools.partial(ours, case.op),
        PEER: torch.compile(
            FORMULAS[case.op], fullgraph=True, dynamic=False, backend=options.backend
        ),
    }
    arguments = arguments_of(case, options, device)
    moved = sum(x.nbytes for x in (*arguments, *functions["torch_ck"](*arguments)))
    floor = moved / options.bandwidth / 1e12
    count = min(timing.copy_count(moved, options.rotate_mb * 10**6), MOST_COPIES)
    copies = [[x.clone() for x in arguments] for _ in range(count)]

    def replay(name: str) -> timing.Replay:
        functions[name](*copies[0])
        contender = timing.Contender(lambda i: functions[name](*copies[i]), count)
        captured = timing.Replay(contender, device, max(floor, SHORTEST_CALL_SECONDS))
        check(name, case, arguments, captured.result)
        return captured

    replays = {name: replay(name) for name in functions}
    with alone():
        times = timing.device_microseconds(replays, device, options.rounds)
    own, peer, least = times["torch_ck"], times[PEER], floor * 1e6
    figures = [f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}", f"{least:.1f}"]
    return [f"mhc_{case.op}", str(case.width), str(case.tokens), *figures, f"{own / least:.2f}"]


@contextlib.contextmanager
def in_turn(all_ready: Any, turn: Any) -> Iterator[None]:
    """Leaves the device to one process, once none is still compiling, and before any exits."""
    all_ready.wait()
    with turn:
        yield
    all_ready.wait()


def measure_in_turn(
    options: argparse.Namespace, all_ready: Any, turn: Any, case: Case
) -> list[str]:
    try:
        return measure(case, options, functools.partial(in_turn, all_ready, turn))
    except Exception as error:
        all_ready.abort()
        print(f"{case}: {error!r}", file=sys.stderr)
        raise


def measure_in_parallel(cases: list[Case], options: argparse.Namespace) -> list[list[str]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = options, manager.Barrier(len(cases)), manager.Lock()
        return list(pool.map(functools.partial(measure_in_turn, *shared), cases))


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ops", nargs="+", choices=FORMULAS, default=list(FORMULAS))
    add("--widths", nargs="+", type=int, default=[4096, 7168], metavar="C")
    add("--tokens", nargs="+", type=int, default=[1, 64, 8192])
    add("--streams", type=int, default=4)
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--parallel", action="store_true", help="compile each case in a process of its own")
    add("--backend", default="inductor", help="of torch.compile")
    add("--bandwidth", type=float, default=H100_LIMITS[0], help="in TB/s, for the floor")
    add("--rounds", type=int, default=7, help="replays to take the median of")
    add("--rotate-mb", type=int, default=timing.ROTATED_BYTES // 10**6, help="of input copies")
    add("--device", default="cuda")
    options = parser.parse_args(words)
    cases = [Case(o, c, t) for o in options.ops for c in options.widths for t in options.tokens]
    if options.parallel:
        rows = measure_in_parallel(cases, options)
    else:
        rows = [measure(case, options) for case in cases]
    hardware = timing.describe(timing.use_device(options.device))
    print(f"{hardware}: {options.streams} streams of {options.dtype}, in microseconds\n")
    print_table(["op", "C", "tokens", "torch_ck", PEER, "speedup", "floor", "over floor"], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
