"""`save_pretrained`. It imports Transformers only when it is called."""

import os
import shutil
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

DEFAULT_SHARD_SIZE = "5GB"


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("this needs Transformers; install torch_ck with its `models` extra")


def save(model: Any, folder: Path, extras: Iterable[Path] = (), **options: Any) -> None:
    """`extras` are files to copy beside the model's."""
    require_transformers()
    from torch_ck._checkpoint.publish import staging
    from torch_ck._models.saver import twin_for_saving

    twin = twin_for_saving(model)
    with staging(folder) as staged:
        type(model).save_pretrained(twin, staged, **options)
        for path in extras:
            shutil.copyfile(path, staged / path.name)


def save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    safe_serialization: bool = True,
) -> None:
    """Writes what a Transformers model's own `save_pretrained` does, but whole or not at all.

    `fp8-block` is written in the block FP8 format and everything else as compressed-tensors.
    The files are safetensors whatever `safe_serialization` says, as in Transformers.

    Raises:
        FileExistsError: If the folder already holds a checkpoint.
    """
    save(model, Path(save_directory), max_shard_size=max_shard_size)
