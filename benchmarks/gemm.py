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
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import contenders
import report
import runner
import torch
from contenders import BASELINE, INVARIANT, OURS, Builder
from workload import Weight, Workload

import torch_ck

Shape = tuple[int, int]

NAMED_SHAPES = {
    "deepseek": "2112x7168 576x7168 24576x1536 32768x512 7168x16384 4096x7168 7168x2048",
    "llama": "6144x4096 28672x4096 4096x14336",
}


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
    parser = runner.make_parser(__doc__)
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
    add("--modes", nargs="+", choices=["gemm", "between", "layer", "host"], default=["gemm"])
    add("--batch-invariant", action="store_true", help="time that too")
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
    if options.batch_invariant:
        gemm = functools.partial(torch_ck.quant_gemm, batch_invariant=True)
        ours[INVARIANT] = functools.partial(contenders.ours, gemm=gemm)
    if mode == "host":
        ours[f"{OURS}-op"] = functools.partial(contenders.ours, gemm=torch.ops.ck.quant_gemm)
    others = contenders.peers(weight.scheme_name, weight.device) | {BASELINE: contenders.bf16}
    return ours | runner.wanted(others, options)


def table(
    options: argparse.Namespace, device: torch.device, failed: list[str]
) -> Iterator[report.Row]:
    for scheme, (n, k) in itertools.product(options.schemes, options.shapes):
        weight = Weight(scheme, n, k, device, options.rotate_mb * 10**6)
        for m in options.m:
            work = Workload(weight, m)
            for mode in options.modes:
                yield runner.measure(work, mode, line_up(weight, mode, options), options, failed)


def main(words: Sequence[str] | None = None) -> int:
    return runner.run(table, parse_arguments(words))


if __name__ == "__main__":
    sys.exit(main())
