"""Times quant_gemm beside every peer that imports, and checks each result.

Modes:
  gemm     back-to-back calls in a graph
  between  the same with a small elementwise kernel before each call, whose time is included
  layer    a whole QuantLinear from bfloat16 input, against F.linear
  host     the time that an eager call takes the host
"""

import argparse
import csv
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import contenders
import report
import timing
import torch
from contenders import BASELINE, OURS, Builder
from workload import SCHEMES, Weight, Workload

Shape = tuple[int, int]

NAMED_SHAPES = {
    "deepseek": "2112x7168 576x7168 24576x1536 32768x512 7168x16384 4096x7168 7168x2048",
    "llama": "6144x4096 28672x4096 4096x14336",
}
# What an H100 SXM sustains: TB/s of memory traffic and FP8 TFLOPS.
H100_LIMITS = (3.0, 1600.0)
SHORTEST_CALL_SECONDS = 5e-6
# A peer may round more loosely than we promise to. Beyond this it is wrong, or was called wrongly.
PEER_TOLERANCE = 8


def parse_shapes(word: str) -> list[Shape]:
    if word in NAMED_SHAPES:
        return [shape for part in NAMED_SHAPES[word].split() for shape in parse_shapes(part)]
    if match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", word):
        return [(int(match[1]), int(match[2]))]
    try:
        with Path(word).open(newline="") as file:
            rows = list(csv.DictReader(file))
        return [(int(row["N"]), int(row["K"])) for row in rows if row.get("groups", "1") == "1"]
    except (OSError, KeyError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"got {word!r}; expected NxK, {', '.join(NAMED_SHAPES)}, or a CSV file with columns "
            "N and K"
        ) from error


def model_shapes(name: str) -> list[Shape]:
    """The linear layers of a model, but for its output head. Only its configuration is loaded."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModel.from_config(config)
    return [tuple(m.weight.shape) for m in model.modules() if isinstance(m, torch.nn.Linear)]


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        type=parse_shapes,
        default=[],
        help="NxK, deepseek (the default), llama, or a CSV file with columns N and K, less its "
        "rows with `groups` above 1",
    )
    add("--model", help="take the shapes from this Hugging Face id or folder")
    add("--m", nargs="+", type=int, default=[1, 16, 64, 128, 512, 4096])
    add("--schemes", nargs="+", choices=SCHEMES, default=["fp8-block"])
    add("--modes", nargs="+", choices=["gemm", "between", "layer", "host"], default=["gemm"])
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
    options = parser.parse_args(words)
    if min(*options.m, options.rounds) < 1:
        parser.error("--m and --rounds must be 1 or more")
    shapes = [shape for group in options.shapes for shape in group]
    if options.model:
        shapes += model_shapes(options.model)
    elif not options.shapes:
        shapes = parse_shapes("deepseek")
    if not shapes:
        parser.error("found no dense linear layer to time")
    options.shapes = list(dict.fromkeys(shapes))
    return options


def line_up(weight: Weight, mode: str, options: argparse.Namespace) -> dict[str, Builder]:
    if mode == "layer":
        return {OURS: contenders.our_layer, BASELINE: contenders.bf16}
    ours: dict[str, Builder] = {OURS: contenders.ours}
    for layout in options.layouts:
        ours[f"{OURS}-{layout}"] = functools.partial(contenders.ours, layout=layout)
    if mode == "host":
        ours[f"{OURS}-op"] = functools.partial(contenders.ours, gemm=torch.ops.ck.quant_gemm)
    others = contenders.peers(weight.scheme_name, weight.device) | {BASELINE: contenders.bf16}
    wanted = others if options.peers is None else options.peers
    return ours | {name: build for name, build in others.items() if name in wanted}


def measure(
    work: Workload, mode: str, options: argparse.Namespace, failed: list[str]
) -> report.Row:
    """Adds to `failed` the name of each contender that raises or gives a wrong result."""
    weight, device = work.weight, work.weight.device
    row = report.Row(weight.scheme_name, mode, work.m, weight.n, weight.k, {}, {}, 0)
    between = functools.partial(torch.zeros(4096, device=device).add_, 1)
    between()
    estimate = max(work.floor_seconds(*H100_LIMITS), SHORTEST_CALL_SECONDS)
    entrants, replays = {}, {}
    for name, build in line_up(weight, mode, options).items():
        try:
            contender = build(work)
            result, scratch = timing.call_with_scratch(contender, device)
            if mode != "host":
                step = between if mode == "between" else None
                replay = timing.Replay(contender, device, estimate, step)
                result = replay.result
            share = work.share_of_bound(result)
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


def main(words: Sequence[str] | None = None) -> int:
    options = parse_arguments(words)
    device = timing.use_device(options.device)
    hardware = timing.describe(device)
    if options.limits is None and "H100 80GB HBM3" in hardware:
        options.limits = H100_LIMITS
    torch.manual_seed(0)
    rows, failed = [], []
    try:
        for scheme in options.schemes:
            for n, k in options.shapes:
                weight = Weight(scheme, n, k, device, options.rotate_mb * 10**6)
                for m in options.m:
                    work = Workload(weight, m)
                    rows += [measure(work, mode, options, failed) for mode in options.modes]
    finally:
        # What was measured survives an interrupt, or a fault that takes the GPU down.
        write_report(rows, options, hardware)
    return 1 if any(name.startswith(OURS) for name in failed) else 0


if __name__ == "__main__":
    sys.exit(main())
