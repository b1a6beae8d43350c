"""The `torch-ck` command."""

import argparse
import sys
from collections.abc import Sequence

import torch_ck
from torch_ck._cli import check, demo, evaluate, info, quantize, tune
from torch_ck._ops import library, tuning

# Each has add_arguments and run. Its docstring is its line of help.
_COMMANDS = {
    "info": info,
    "check": check,
    "tune": tune,
    "demo": demo,
    "quantize": quantize,
    "evaluate": evaluate,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torch-ck", description="Quantized GEMM for PyTorch.")
    parser.add_argument("--version", action="version", version=torch_ck.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.run not in (info.run, check.run):
            library.require_usable_hip()
        if arguments.run is not tune.run:
            tuning.use_named_file()
        arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"torch-ck: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
