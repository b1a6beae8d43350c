"""What several commands take."""

import argparse

from torch_ck._nn.schemes import SCHEMES


def add_scheme(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheme", choices=SCHEMES, default="fp8-block", help="default: %(default)s"
    )


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number from 1 up")
    return int(text)
