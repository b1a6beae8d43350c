"""Has Transformers load a checkpoint through our quantizer, whichever producer's it is.

Its own `from_pretrained` would choose that producer's quantizer, so it gets the config without the
quantization settings, and the tensors as a state dict that reads each when it is asked for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import logging

from torch_ck._checkpoint import limits
from torch_ck._checkpoint.files import Checkpoint, read_json
from torch_ck._models.architecture import architecture_of, refusal
from torch_ck._models.config import TorchCkConfig
from torch_ck._models.quantizer import Request
from torch_ck._ops.formats import FLOAT_DTYPES


@dataclass
class _Unread:
    checkpoint: Checkpoint
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.checkpoint.read(self.key)[index]


def _dtype_for(config: Any, named: torch.dtype | str | None) -> torch.dtype:
    if named in (None, "auto"):
        return config.dtype if config.dtype in FLOAT_DTYPES else torch.bfloat16
    dtype = getattr(torch, named.removeprefix("torch."), None) if isinstance(named, str) else named
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype is {named}; expected bfloat16, float16 or float32")
    return dtype


def _generation_config(path: Path) -> Any:
    fields = read_json(path)
    try:
        return transformers.GenerationConfig.from_dict(fields)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


@contextmanager
def _progress_bars(show: bool) -> Iterator[None]:
    """Transformers' switch for its bars would also flip the hub's."""
    was_on = logging._tqdm_active
    logging._tqdm_active = was_on and show
    try:
        yield
    finally:
        logging._tqdm_active = was_on


def load(
    name: str,
    request: Request,
    settings: TorchCkConfig,
    dtype: torch.dtype | str | None,
    options: dict[str, Any],
) -> Any:
    checkpoint = request.checkpoint
    if (adapter := checkpoint.folder / "adapter_config.json").exists():
        raise ValueError(f"{adapter} would be ignored; move the adapter out, and use load_adapter")
    limits.check_config(options, checkpoint.config_file)  # they override its fields
    # The config would take these for fields of its own.
    kept = {
        x: options.pop(x) for x in ("attn_implementation", "experts_implementation") if x in options
    }
    try:
        model_type, config, options = architecture_of(checkpoint, options)
    except Exception as error:
        raise refusal(checkpoint, error) from error
    dtype = _dtype_for(config, dtype)
    if (path := checkpoint.folder / "generation_config.json").exists():
        options.setdefault("generation_config", _generation_config(path))

    settings.request = request  # type: ignore[attr-defined]
    state = {key: _Unread(checkpoint, key) for key in checkpoint.headers}
    options |= kept | {"config": config, "state_dict": state, "dtype": dtype}
    try:
        with _progress_bars(request.progress):
            loaded = model_type.from_pretrained(None, **options | {"quantization_config": settings})
    except Exception as error:
        is_callers = isinstance(error, ImportError) or "unexpected keyword" in str(error)
        if request.has_model or is_callers:
            raise
        raise refusal(checkpoint, error) from error

    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.requires_grad_(False)
    model.name_or_path = model.config.name_or_path = name
    # As after quantize_model. With this flag, Transformers would forbid casts and Trainer.
    del model.config.quantization_config, model.is_quantized
    return loaded
