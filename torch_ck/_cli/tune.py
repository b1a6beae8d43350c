"""Time the tile engine's kernels on this GPU, and save the winners for TORCH_CK_TUNING."""

import argparse
import re
from pathlib import Path

import torch

import torch_ck
from torch_ck._cli import info
from torch_ck._cli.options import add_scheme, positive
from torch_ck._cli.progress import show_progress
from torch_ck._ops import tuning
from torch_ck._ops.tuning import Winner
from torch_ck._tune import search
from torch_ck._tune.workload import Workload

# Timings scatter by about this much, so a smaller gain is none.
_LEAST_GAIN = 1.02


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})[xX]([1-9]\d{0,8})", text)):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected NxK, such as 4096x7168")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", type=Path, help="the file to write, or to add to")
    add("--shapes", nargs="+", type=_shape, default=[], metavar="NxK", help="of weights")
    add("--model", metavar="ID_OR_FOLDER", help="take the shapes of its linear layers")
    add_scheme(parser)
    powers = [2**power for power in range(13)]
    add("--m", nargs="+", type=positive, default=powers, help="tokens (default: 1, 2, 4 ... 4096)")
    add("--gpu", type=int, default=0, metavar="INDEX", help="default: %(default)s")
    add("--rotate-mb", type=int, default=600, help="of weight copies, to defeat caches (600)")


def _model_shapes(name: str) -> list[tuple[int, int]]:
    """Only the configuration is loaded."""
    from transformers import AutoConfig, AutoModel
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        modules = list(AutoModel.from_config(AutoConfig.from_pretrained(name)).modules())
    linear = [(m.out_features, m.in_features) for m in modules if isinstance(m, torch.nn.Linear)]
    return linear + [(m.nf, m.nx) for m in modules if isinstance(m, Conv1D)]


def _time_peers(work: Workload) -> list[str]:
    cells = []
    for name, prepare in work.peers().items():
        try:
            cells.append(f"{name} {search.microseconds(*prepare()):.1f}")
        except Exception as error:  # peers raise all sorts, and one must not end the run
            cells.append(f"{name} failed: {' '.join(str(error).split())[:100]}")
    return cells


def _tune(card: str, work: Workload, label: str) -> tuple[Winner | None, dict[Winner, float]]:
    """Prints one line. Returns what beats the planner, and the time of every candidate."""
    planned = work.ours(0, torch_ck.explain)
    before = search.microseconds(work.ours, work)
    times = {}
    for candidate in search.candidates(card, work):
        show_progress(f"{label} {candidate.kernel} split {candidate.split_k}")
        try:
            times[candidate] = search.microseconds(work.ours, work)
        except search.WrongResultError:
            raise RuntimeError(f"{candidate} gives a wrong result. Please report it") from None
    best = min(times, key=times.__getitem__, default=None)
    cells = [label, f"planner {before:.1f} ({planned.kernel} split {planned.split_k})"]
    if best is None:
        cells.append(f"the {planned.engine} kernels are not tuned")
    else:
        cells.append(f"best of {len(times)} {times[best]:.1f} ({best.kernel} split {best.split_k})")
        if times[best] * _LEAST_GAIN > before or (best.kernel, best.split_k) == planned[1:]:
            best = None
    cells += _time_peers(work)
    show_progress("")
    print(" | ".join(cells), flush=True)
    return best, times


def _timing_lines(times: dict[Winner, float]) -> str:
    """As benchmarks/fit_tile_costs.cpp reads them."""
    return "".join(
        f"{w.m} {w.n} {w.k} {w.kernel} {w.split_k} {us:.2f}\n" for w, us in times.items()
    )


def _usable_card(index: int) -> str:
    if not 0 <= index < torch.cuda.device_count():
        raise ValueError(f"there is no GPU {index} to tune. {info.why_no_gpu() or ''}".strip())
    if reason := info.why_unusable(index):
        raise RuntimeError(reason)
    return tuning.card_of(index)


def run(arguments: argparse.Namespace) -> None:
    path, index = arguments.output, arguments.gpu
    if not arguments.shapes and not arguments.model:
        raise ValueError("name the weights to tune for, with --shapes or --model")
    card = _usable_card(index)
    its_card, winners = tuning.read(path) if path.exists() else (card, [])
    if its_card != card:
        raise ValueError(f"{path} is for a {its_card}, and GPU {index} is a {card}")
    shapes = arguments.shapes + (_model_shapes(arguments.model) if arguments.model else [])
    shapes = list(dict.fromkeys(shapes))
    timings = path.with_name(f"{path.name}.timings")
    if not path.exists():
        timings.unlink(missing_ok=True)  # they may be another card's or build's
    tuning.write(path, card, winners)  # a bad path fails now, not after the measurements

    info.run(arguments)
    print(
        f"Tuning {arguments.scheme} on cuda:{index}, {card}, build {tuning.build()}; microseconds"
    )
    device, rotated_bytes = torch.device("cuda", index), max(arguments.rotate_mb, 0) * 10**6
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        for number, (n, k) in enumerate(shapes, 1):
            work = Workload(arguments.scheme, n, k, device, rotated_bytes)
            for m in dict.fromkeys(arguments.m):
                work.draw_input(m)
                best, times = _tune(card, work, f"{number}/{len(shapes)} M={m} N={n} K={k}")
                with timings.open("a") as lines:
                    lines.write(_timing_lines(times))
                rivals = {candidate.kernel for candidate in times}
                winners = [w for w in winners if w[:3] != (m, n, k) or w.kernel not in rivals]
                winners += [best] if best else []
                tuning.write(path, card, winners)  # so that an interruption loses nothing
    print(f"Winners in {path}: {len(winners)}. To use them, name that file in {tuning.VARIABLE}.")
    print(f"Please send us this report and {timings}, which has every candidate's time.")
