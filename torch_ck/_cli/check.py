"""Test every op and format on each device against float64."""

import argparse
import sys
import time
from collections.abc import Iterator

import torch

from torch_ck._check import SECTIONS
from torch_ck._cli import info
from torch_ck._cli.progress import show_progress

_FAILURES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", action="append", help="such as cpu or cuda:1; may be repeated (default: all)"
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names contain any"
    )
    parser.add_argument("--verbose", action="store_true", help="name each case before it runs")


def _devices(wanted: list[str] | None) -> list[str]:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    chosen = ["cuda:0" if name == "cuda" else name for name in wanted or present]
    for name in chosen:
        if name not in present:
            reason = f". {why}" if (why := info.why_no_gpu()) else ""
            raise ValueError(f"--device is {name}; expected {' or '.join(present)}{reason}")
    return list(dict.fromkeys(chosen))


def _show_progress(text: str, verbose: bool) -> None:
    # A GPU fault ends the process, and leaves this as the last word.
    if verbose and text:
        print(text, file=sys.stderr, flush=True)
    else:
        show_progress(text)


def _failures(device: torch.device, only: list[str], verbose: bool) -> Iterator[str]:
    if device.type == "cuda" and (reason := info.why_unusable(device.index)):
        yield f"not usable: {reason}"
        return
    for section, make_cases in SECTIONS.items():
        cases = [c for c in make_cases(device) if any(t in f"{section} {c[0]}" for t in only)]
        passed = 0
        for number, (name, case) in enumerate(cases, 1):
            _show_progress(f"{number}/{len(cases)} {section} {name}", verbose)
            try:
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    case()
                passed += 1
            except Exception as error:  # whatever goes wrong belongs in the report
                yield f"{section} {name}: {str(error) or type(error).__name__}"
        _show_progress("", verbose)
        if cases:
            print(f"  {section:<19} {passed} of {len(cases)} passed", flush=True)


def run(arguments: argparse.Namespace) -> None:
    devices = [torch.device(name) for name in _devices(arguments.device)]
    names = [f"{s} {name}" for d in devices for s, make in SECTIONS.items() for name, _ in make(d)]
    for text in arguments.only:
        if not any(text in name for name in names):
            raise ValueError(f"no case's name contains {text!r}; --verbose lists them")
    info.run(arguments)

    start, failed = time.monotonic(), False
    for device in devices:
        print(f"Checking {device}", flush=True)
        count = 0
        for count, failure in enumerate(_failures(device, arguments.only, arguments.verbose), 1):
            if count <= _FAILURES_SHOWN:
                show_progress("")
                print(f"  FAILED {failure}", flush=True)
        if count > _FAILURES_SHOWN:
            print(f"  {count - _FAILURES_SHOWN} more failures are not shown")
        failed |= count > 0
    # Nobody who expects a GPU runs this to learn that the CPU works.
    if not arguments.device and (reason := info.why_no_gpu()):
        print(f"FAILED to find a GPU. {reason} Pass --device cpu to check the CPU alone.")
        failed = True
    print(f"{'FAILED' if failed else 'All passed'}, in {time.monotonic() - start:.0f} s")
    if failed:
        sys.exit(1)
