"""Measure what quantizing costs a language model on a text."""

import argparse
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from torch_ck._cli import options
from torch_ck._models.loading import from_pretrained
from torch_ck._models.quality import Score, predictions, windows_of
from torch_ck._models.saving import require_transformers
from torch_ck._nn.schemes import SCHEMES
from torch_ck._ops.library import default_device

_MOST_CHARACTERS = 20_000_000
_CHARACTERS_PER_TOKEN = 64  # more than any text averages
_ROW = "{:<14}{:>10}{:>12}{:>15}{:>17}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("--text", metavar="FILE", type=Path, required=True, help="in UTF-8")
    parser.add_argument(
        "--scheme",
        action="append",
        choices=[*SCHEMES, "all"],
        help="may be given several times (default: fp8-block)",
    )
    options.add_layer_choice(parser)
    parser.add_argument(
        "--original", help="if MODEL is quantized already, the model that it was made from"
    )
    parser.add_argument("--tokens", type=options.positive, help="the most to use (default: all)")
    parser.add_argument(
        "--context", type=options.positive, default=1024, help="tokens in a window (default: 1024)"
    )
    parser.add_argument("--device", help="default: the GPU if the build covers it, else the CPU")


def _read_text(path: Path, tokens: int | None) -> str:
    wanted = tokens * _CHARACTERS_PER_TOKEN if tokens else _MOST_CHARACTERS + 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(min(wanted, _MOST_CHARACTERS + 1))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not in UTF-8: {error}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, as UTF-16 does; expected text in UTF-8")
    if len(text) > _MOST_CHARACTERS:
        raise ValueError(
            f"{path} has over {_MOST_CHARACTERS:,} characters; take less with --tokens"
        )
    return text


def _windows(arguments: argparse.Namespace, text: str, folder: Path) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    plain = {"split_special_tokens": True, "verbose": False}  # "<s>" in the text is text
    tokens = tokenizer(text, add_special_tokens=False, **plain).input_ids[: arguments.tokens]
    start = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    if len(tokens) < 2 or arguments.context < 2:
        raise ValueError(
            f"{arguments.text} gives {len(tokens)} tokens, in windows of {arguments.context}; "
            "expected 2 or more of each"
        )
    return windows_of(tokens, arguments.context, start)


def _print_row(label: str, model: Any, score: Score, is_compared: bool) -> None:
    size = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    divergence, agreement = score.divergence / score.tokens, score.agreements / score.tokens
    compared = (f"{divergence:.4f}", f"{agreement:.1%}") if is_compared else ("-", "-")
    print(
        _ROW.format(label, f"{size / 1e6:.1f} MB", f"{score.perplexity:.2f}", *compared), flush=True
    )


def _original(folder: Path, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    safely: Any = {"use_safetensors": True, "trust_remote_code": False}
    model: Any = AutoModelForCausalLM.from_pretrained(folder, **safely)
    return model.to(device)


def _sources(arguments: argparse.Namespace) -> tuple[Path, Path | None, list[Any]]:
    """The model's folder, the original's if there is one, and the schemes to load it with."""
    from torch_ck._checkpoint.files import Checkpoint, locate

    folder = locate(arguments.model)
    if Checkpoint(folder).settings is None:
        if arguments.original:
            raise ValueError(f"{arguments.model} is not quantized; expected no --original")
        schemes = arguments.scheme or ["fp8-block"]
        return folder, folder, list(SCHEMES) if "all" in schemes else schemes
    if arguments.scheme:
        raise ValueError(f"{arguments.model} is quantized already; expected no --scheme")
    original = locate(arguments.original) if arguments.original else None
    if original and Checkpoint(original).settings:
        raise ValueError(f"{arguments.original} is quantized; expected the original")
    return folder, original, [None]


def _context_of(model: Any, wanted: int) -> int:
    if model.config.is_encoder_decoder or not model.can_generate():
        raise ValueError(f"the model is a {type(model).__name__}; expected a causal language model")
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return min(wanted, positions) if positions > 0 else wanted


def _scores(model: Any, original: Any, windows: list[list[int]]) -> tuple[Score, Score]:
    """The model's and the original's. Without an original, the model stands for both."""
    from tqdm.auto import tqdm

    score, baseline = Score(), Score()
    for window in tqdm(windows, desc="Evaluating", leave=False):
        logits = predictions(model, window)
        expected = logits if original is None else predictions(original, window)
        score.add(window, logits, expected)
        baseline.add(window, expected, expected)
    return score, baseline


def run(arguments: argparse.Namespace) -> None:
    require_transformers()
    text = _read_text(arguments.text, arguments.tokens)
    device = torch.device(arguments.device or default_device())
    folder, source, schemes = _sources(arguments)
    original, windows = None, None
    for scheme in schemes:
        choice = {"skip": arguments.skip, "activations": arguments.activations}
        model = from_pretrained(folder, device, scheme=scheme, **choice)
        if is_first := windows is None:
            arguments.context = _context_of(model, arguments.context)
            original = source and _original(source, device)
        windows = windows or _windows(arguments, text, source or folder)
        score, baseline = _scores(model, original, windows)
        if is_first:
            print(f"{score.tokens} tokens of {arguments.text}, in windows of {arguments.context}")
            print(_ROW.format("Scheme", "Size", "Perplexity", "KL divergence", "Top-1 agreement"))
        if is_first and source:
            _print_row("original", original, baseline, is_compared=False)
        _print_row(scheme or "as stored", model, score, is_compared=bool(source))
        del model  # before the next one loads
    if not source:
        print("Name the unquantized model with --original for the divergence and the agreement.")
