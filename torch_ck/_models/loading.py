"""`from_pretrained`. It imports Transformers only when it is called."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed

from torch_ck._models.saving import require_transformers, save_in_standard_format
from torch_ck._models.sharding import Sharder
from torch_ck._models.swap import DEFAULT_SKIP
from torch_ck._nn.schemes import Activations, check_activations, scheme_named
from torch_ck._ops.library import default_device


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    scheme: str | None = None,
    skip: str | Iterable[str] = DEFAULT_SKIP,
    activations: Activations | None = None,
    dtype: torch.dtype | None = None,
    tensor_parallel: "bool | distributed.ProcessGroup" = False,
    revision: str | None = None,
    progress: bool = True,
) -> Any:
    """Loads a Transformers model whose linear layers and experts run on the quantized ops.

    Block FP8, compressed-tensors, Quark, GPTQ, AWQ and gpt-oss checkpoints are read as they are
    stored. No pickle is loaded and none of a checkpoint's code is run.

    Args:
        folder_or_hub_id: A folder with `config.json` and safetensors files, or a Hugging Face id.
        device: The default is the current GPU if the build has a backend for it, else the CPU.
        scheme: How to quantize an unquantized checkpoint while loading; see `quantize_model`.
        skip: The layers that `scheme` leaves alone.
        activations: Overrides the scheme's input format. A quantized checkpoint takes `"none"`.
        dtype: Of the activations and unquantized weights. The default is the checkpoint's.
        tensor_parallel: A process group, or True for the default one. Each rank keeps its share
            of the linear layers and the experts.
        revision: The hub's branch, tag or commit.
        progress: Shows a progress bar.

    Raises:
        ValueError: If the checkpoint cannot be honoured, with the file, the tensor and the cause.
    """
    require_transformers()
    from torch_ck._checkpoint.files import Checkpoint, locate
    from torch_ck._models.loader import Loader

    check_activations(activations)
    if scheme is not None:
        scheme_named(scheme)
    checkpoint = Checkpoint(locate(folder_or_hub_id, revision))
    place = default_device() if device is None else torch.device(device)
    loader = Loader(checkpoint, place, dtype, scheme, skip, activations)
    sharder = None
    if tensor_parallel:
        group = None if tensor_parallel is True else tensor_parallel
        sharder = Sharder(loader.model, group)
        progress = progress and distributed.get_rank(group) == 0
    model = loader.load(sharder, progress)
    save_in_standard_format(model)
    return model
