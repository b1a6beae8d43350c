"""`save_pretrained`. It imports Transformers only when it is called."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

DEFAULT_SHARD_SIZE = "5GB"


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("this needs Transformers; install torch_ck with its `models` extra")


def save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
) -> None:
    """Writes a quantized Transformers model as a checkpoint that loads without torch_ck.

    `fp8-block` is written in the block FP8 format and everything else as compressed-tensors. The
    checkpoint appears only once it is complete.

    Raises:
        FileExistsError: If the folder already holds a checkpoint.
    """
    require_transformers()
    from torch_ck._models.saver import save

    if not hasattr(type(model), "save_pretrained"):
        raise ValueError("model is not a Transformers model; save its state_dict instead")
    save(model, Path(save_directory), max_shard_size)


def save_in_standard_format(model: Any) -> None:
    """A model's own `save_pretrained` would write quantized weights without saying so."""
    if hasattr(type(model), "save_pretrained"):
        model.save_pretrained = partial(save_pretrained, model)
