"""Write a quantized checkpoint."""

import argparse
from pathlib import Path

from torch_ck._cli import options
from torch_ck._models.loading import from_pretrained
from torch_ck._models.saving import DEFAULT_SHARD_SIZE, require_transformers
from torch_ck._models.swap import DEFAULT_SKIP


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_scheme(parser)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder without a checkpoint")
    parser.add_argument("--device", help="default: cpu")
    parser.add_argument(
        "--skip", nargs="*", default=DEFAULT_SKIP, help="layers to leave alone (default: lm_head)"
    )


def run(arguments: argparse.Namespace) -> None:
    require_transformers()
    from torch_ck._checkpoint.files import COMPANIONS, locate, require_no_checkpoint
    from torch_ck._models.saver import save

    require_no_checkpoint(arguments.out)
    source = locate(arguments.model)
    # Every device gives the same bytes, and the CPU has room for larger models.
    device = arguments.device or "cpu"
    model = from_pretrained(source, device, scheme=arguments.scheme, skip=arguments.skip)
    extras = {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}
    save(model, arguments.out, DEFAULT_SHARD_SIZE, extras)
    size = sum(path.stat().st_size for path in arguments.out.glob("*.safetensors"))
    print(f"Wrote {arguments.out}: {arguments.scheme}, {size / 1e6:.0f} MB")
