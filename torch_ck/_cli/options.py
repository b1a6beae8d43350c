"""What several commands take."""

import argparse
from typing import get_args

from torch_ck._models.choice import DEFAULT_SKIP
from torch_ck._nn.schemes import SCHEMES, Activations


def add_scheme(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheme", choices=SCHEMES, default="fp8-block", help="default: %(default)s"
    )


def add_layer_choice(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip", nargs="*", default=DEFAULT_SKIP, help="layers to leave alone (default: lm_head)"
    )
    parser.add_argument(
        "--activations",
        choices=get_args(Activations),
        help="the format of the inputs, where none is 16-bit (default: the scheme's)",
    )


def positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number from 1 up")
    return int(text)
