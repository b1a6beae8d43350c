"""What the GEMM benchmarks share: options, the checked measurement of one row, and the run."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import report
import timing
import torch
from contenders import OURS, Builder
from workload import SCHEMES, Workload

# What an H100 SXM sustains: TB/s of memory traffic and FP8 TFLOPS.
H100_LIMITS = (3.0, 1600.0)
SHORTEST_CALL_SECONDS = 5e-6
# A peer may round more loosely than we promise to. Beyond this it is wrong, or was called wrongly.
PEER_TOLERANCE = 8


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--schemes", nargs="+", choices=SCHEMES, default=["fp8-block"])
    add("--layouts", nargs="+", choices=["plain", "permute-n"], default=[], help="time these too")
    add("--peers", nargs="*", help="only these, named as in the table (default: all)")
    add("--rounds", type=int, default=7, help="replays to take the median of")
    add("--rotate-mb", type=int, default=timing.ROTATED_BYTES // 10**6, help="of weight copies")
    add(
        "--limits",
        nargs=2,
        type=float,
        metavar=("TB/S", "TFLOPS"),
        help="memory bandwidth and FP8 throughput, for the floor (known for the H100 SXM)",
    )
    add("--device", default="cuda")
    add("--brief", action="store_true", help="print the means without the table of shapes")
    add("--output", type=Path, help="write OUTPUT.csv and OUTPUT.png")
    return parser


def wanted(others: dict[str, Builder], options: argparse.Namespace) -> dict[str, Builder]:
    names = others if options.peers is None else options.peers
    return {name: build for name, build in others.items() if name in names}


def measure(
    work: Workload,
    mode: str,
    line_up: dict[str, Builder],
    options: argparse.Namespace,
    failed: list[str],
) -> report.Row:
    """Adds to `failed` the name of each contender that raises or gives a wrong result."""
    weight, device = work.weight, work.weight.device
    row = report.Row(weight.scheme_name, mode, work.m, weight.n, weight.k, {}, {}, 0)
    between = functools.partial(torch.zeros(4096, device=device).add_, 1)
    between()
    estimate = max(work.floor_seconds(*H100_LIMITS), SHORTEST_CALL_SECONDS)
    entrants, replays = {}, {}
    for name, build in line_up.items():
        try:
            contender = build(work)
            result, scratch = timing.call_with_scratch(contender, device)
            if mode != "host":
                step = between if mode == "between" else None
                replay = timing.Replay(contender, device, estimate, step)
                result = replay.result
            share = (contender.share_of_bound or work.share_of_bound)(result)
            if share > (1 if name.startswith(OURS) else PEER_TOLERANCE):
                raise ArithmeticError(f"an element is off by {share:.3g} times the error bound")
        except Exception as error:  # peers raise all sorts, and one must not end the run
            reason = str(error).strip().partition("\n")[0][:300]
            print(f"{name} failed at {work.m}x{weight.n}x{weight.k}: {reason}", file=sys.stderr)
            failed.append(name)
            continue
        entrants[name], row.share_of_bound[name] = contender, share
        if mode != "host":
            replays[name] = replay
        if name == OURS:
            row.scratch_bytes = scratch
    if replays:
        row.microseconds = timing.device_microseconds(replays, device, options.rounds)
    elif entrants:
        row.microseconds = timing.host_microseconds(entrants, device, options.rounds)
    if options.limits and mode == "gemm":
        row.microseconds[report.FLOOR] = work.floor_seconds(*options.limits) * 1e6
    return row


def write_report(rows: list[report.Row], options: argparse.Namespace, hardware: str) -> None:
    print(f"{hardware}, {len(options.shapes)} shapes\n")
    for panel in report.grouped(rows, "title").values():
        if not options.brief:
            report.print_shapes(panel)
        report.print_summary(panel)
    if options.output and rows:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        report.write_csv(rows, Path(f"{options.output}.csv"))
        report.write_plot(rows, Path(f"{options.output}.png"), hardware)


def run(table: Callable[..., Iterator[report.Row]], options: argparse.Namespace) -> int:
    """Reports the rows of `table(options, device, failed)`, and returns the exit status."""
    device = timing.use_device(options.device)
    hardware = timing.describe(device)
    if options.limits is None and "H100 80GB HBM3" in hardware:
        options.limits = H100_LIMITS
    torch.manual_seed(0)
    rows, failed = [], []
    try:
        rows.extend(table(options, device, failed))
    finally:
        # What was measured survives an interrupt, or a fault that takes the GPU down.
        write_report(rows, options, hardware)
    return 1 if any(name.startswith(OURS) for name in failed) else 0
