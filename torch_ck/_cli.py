"""The `torch-ck` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import torch_ck
from torch_ck import _library
from torch_ck._model import DEFAULT_SKIP
from torch_ck._saving import DEFAULT_SHARD_SIZE, require_transformers
from torch_ck._schemes import SCHEMES


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    target = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    try:
        torch_ck.quantize(torch.ones(1, 16, device=f"cuda:{index}"))
        status = "ready"
    except RuntimeError as error:
        status = str(error)
    return f"{gpu.name}, {target}, {gpu.total_memory / 2**30:.0f} GiB: {status}"


def _info(_: argparse.Namespace) -> None:
    print(f"torch_ck {torch_ck.__version__}, PyTorch {torch.__version__}")
    print("Backends")
    for backend in ("cpu", "cuda", "hip"):
        if backend in _library.LOADED_BACKENDS:
            status = _library.targets_of(backend)
        elif backend in _library.built_backends():
            status = "built, but not loaded under this PyTorch"
        else:
            status = "not built"
        print(f"  {backend:<7} {status}")
    print(f"Devices\n  cpu     threads: {torch.get_num_threads()}")
    for index in range(torch.cuda.device_count()):
        print(f"  cuda:{index:<2} {_describe_gpu(index)}")


def _demo(arguments: argparse.Namespace) -> None:
    require_transformers()
    from torch_ck._demo import run_demo

    device = torch.device(arguments.device or _library.default_device())
    if device.type == "cpu" and torch.cuda.is_available() and not arguments.device:
        print("Running on the CPU: this build has no backend for the GPU. See `torch-ck info`.")
    run_demo(arguments.model, arguments.scheme, device, arguments.prompt, arguments.tokens)


def _quantize(arguments: argparse.Namespace) -> None:
    require_transformers()
    from torch_ck._checkpoint.files import COMPANIONS, locate
    from torch_ck._checkpoint.save import require_no_checkpoint, save

    require_no_checkpoint(arguments.out)
    source = locate(arguments.model)
    # Every device gives the same bytes, and the CPU has room for larger models.
    device = arguments.device or "cpu"
    model = torch_ck.from_pretrained(source, device, scheme=arguments.scheme, skip=arguments.skip)
    extras = {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}
    save(model, arguments.out, DEFAULT_SHARD_SIZE, extras)
    size = sum(path.stat().st_size for path in arguments.out.glob("*.safetensors"))
    print(f"Wrote {arguments.out}: {arguments.scheme}, {size / 1e6:.0f} MB")


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torch-ck", description="Quantized GEMM for PyTorch.")
    parser.add_argument("--version", action="version", version=torch_ck.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="list the backends, targets and devices").set_defaults(
        run=_info
    )

    options = argparse.ArgumentParser(add_help=False)
    options.add_argument(
        "--scheme", choices=SCHEMES, default="fp8-block", help="default: %(default)s"
    )

    demo = commands.add_parser("demo", parents=[options], help="quantize a model and generate text")
    demo.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face id or a folder (default: %(default)s)",
    )
    demo.add_argument("--device", help="default: the GPU if the build covers it, else the CPU")
    demo.add_argument("--prompt", default="Why is the sky blue?")
    demo.add_argument("--tokens", type=_positive, default=48, help="the most tokens to generate")
    demo.set_defaults(run=_demo)

    quantize = commands.add_parser(
        "quantize", parents=[options], help="write a quantized checkpoint"
    )
    quantize.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    quantize.add_argument("out", metavar="OUT", type=Path, help="a folder without a checkpoint")
    quantize.add_argument("--device", help="default: cpu")
    quantize.add_argument(
        "--skip", nargs="*", default=DEFAULT_SKIP, help="layers to leave alone (default: lm_head)"
    )
    quantize.set_defaults(run=_quantize)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"torch-ck: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
