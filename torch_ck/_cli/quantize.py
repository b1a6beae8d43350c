"""Write a quantized checkpoint."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from torch import nn

from torch_ck._cli import options
from torch_ck._models.choice import Choice
from torch_ck._models.loading import from_pretrained
from torch_ck._models.saving import DEFAULT_SHARD_SIZE, require_transformers, save
from torch_ck._nn.experts import QuantExperts
from torch_ck._nn.linear import QuantLinear


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_scheme(parser)
    options.add_layer_choice(parser)
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder without a checkpoint")
    parser.add_argument("--device", help="default: cpu")


def _report(model: nn.Module, skip: list[str]) -> Iterator[str]:
    """A line for each kind of layer, with numbers in names replaced by a star."""
    left = Choice(model, skip).left
    kinds: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, QuantLinear | QuantExperts):
            layer = module.down_proj if isinstance(module, QuantExperts) else module
            inputs = "16-bit" if layer.activations == "none" else layer.activations
            heading, note = "Quantized", f"{layer.weight_format} weights, {inputs} inputs"
        elif name in left or isinstance(module, nn.Embedding):
            heading, note = "Left as they are", left.get(name, "an embedding")
        else:
            continue
        size = sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
        kinds[heading, re.sub(r"\.\d+\b", ".*", name), note].append(size)
    width = max(len(name) for _, name, _ in kinds)
    for heading in ("Quantized", "Left as they are"):
        rows = {kind[1:]: sizes for kind, sizes in kinds.items() if kind[0] == heading}
        yield f"{heading}: {sum(map(len, rows.values()))} layers"
        for (name, note), sizes in rows.items():
            yield f"  {len(sizes):>4} x {name:<{width}} {sum(sizes) / 1e6:>9.1f} MB  {note}"


def run(arguments: argparse.Namespace) -> None:
    require_transformers()
    from torch_ck._checkpoint.files import COMPANIONS, locate
    from torch_ck._checkpoint.publish import require_no_checkpoint

    require_no_checkpoint(arguments.out)
    source = locate(arguments.model)
    # Every device gives the same bytes, and the CPU has room for larger models.
    model = from_pretrained(
        source,
        arguments.device or "cpu",
        scheme=arguments.scheme,
        skip=arguments.skip,
        activations=arguments.activations,
    )
    extras = {path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()}
    save(model, arguments.out, extras, max_shard_size=DEFAULT_SHARD_SIZE)
    print(*_report(model, list(arguments.skip)), sep="\n")
    size = sum(path.stat().st_size for path in arguments.out.glob("*.safetensors"))
    print(f"Wrote {arguments.out}: {arguments.scheme}, {size / 1e6:.0f} MB")
