"""`from_pretrained`. It imports Transformers only when it is called."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed

from torch_ck._models.choice import DEFAULT_SKIP
from torch_ck._models.saving import require_transformers
from torch_ck._nn.schemes import Activations
from torch_ck._ops.library import default_device

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def from_pretrained(
    folder_or_hub_id: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    scheme: str | None = None,
    skip: str | Iterable[str] = DEFAULT_SKIP,
    activations: Activations | None = None,
    dtype: torch.dtype | str | None = None,
    tensor_parallel: "bool | distributed.ProcessGroup" = False,
    revision: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Any:
    """Loads a Transformers model whose linear layers and experts run on the quantized ops.

    A quantized checkpoint is read as it is stored. No pickle is loaded and none of a checkpoint's
    code is run.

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
        options: Transformers' own, such as `subfolder`, `token`, `cache_dir`, `local_files_only`,
            `attn_implementation`, `device_map`, and fields of the config to override.

    Raises:
        ValueError: If the checkpoint cannot be honoured, with the file, the tensor and the cause.
    """
    require_transformers()
    from torch_ck._checkpoint.files import Checkpoint, locate
    from torch_ck._models.config import TorchCkConfig
    from torch_ck._models.loader import load
    from torch_ck._models.quantizer import Request

    config = TorchCkConfig(scheme, skip, activations=activations)
    options.pop("trust_remote_code", None)  # it allows what is never done
    if options.pop("quantization_config", None):
        raise ValueError(
            "quantization_config is for Transformers' from_pretrained; expected scheme"
        )
    has_map = options.get("device_map") is not None
    if has_map and (device is not None or tensor_parallel):
        raise ValueError("device_map places the model; expected no device and no tensor_parallel")
    place = None if has_map else default_device() if device is None else torch.device(device)
    group = None if isinstance(tensor_parallel, bool) else tensor_parallel
    if tensor_parallel and distributed.is_initialized():
        progress = progress and distributed.get_rank(group) == 0

    options["revision"], variant = revision, options.pop("variant", None)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    folder = locate(folder_or_hub_id, options.pop("subfolder", None), variant, **hub)
    checkpoint = Checkpoint(folder, variant=variant)
    request = Request(checkpoint, place, bool(tensor_parallel), group, progress)
    dtype = dtype or options.pop("torch_dtype", None)
    return load(str(folder_or_hub_id), request, config, dtype, options)
