"""Writes checkpoints in the block-FP8 and compressed-tensors formats."""

import copy
import json
import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._checkpoint.load import empty_model
from torch_ck._checkpoint.settings import Settings
from torch_ck._formats import decode_scale, pack_nibbles
from torch_ck._linear import QuantLinear
from torch_ck._regroup import refine

_ELEMENTS = {
    "float8_e4m3fn": (8, "float", "float-quantized"),
    "fp8": (8, "float", "float-quantized"),
    "int8": (8, "int", "int-quantized"),
    "int4": (4, "int", "pack-quantized"),
    "fp4": (4, "float", "mxfp4-pack-quantized"),
}


def require_no_checkpoint(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; expected a folder")
    if (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} already holds a checkpoint; remove it or name another")


def _quantized_layers(model: Any) -> tuple[dict[str, QuantLinear], list[str]]:
    """The quantized linear layers by name, and the names of the others."""
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, QuantLinear)}
    standard = empty_model(type(model), model.config, torch.bfloat16)
    linears = [name for name, m in standard.named_modules() if isinstance(m, nn.Linear)]
    for name, layer in layers.items():
        if name not in linears:
            cause = "is merged, sharded or a Conv1D"
        elif layer.input_order is not None:
            cause = "has an activation order"
        elif layer.weight_format not in _ELEMENTS:
            cause = f"holds {layer.weight_format}"
        else:
            continue
        raise ValueError(f"{name} {cause}, which the standard formats cannot describe")
    return layers, [name for name in linears if name not in layers]


def _block_fp8_settings(layers: Collection[QuantLinear]) -> Settings | None:
    kinds = {(x.weight_format, x.activations, x.block_size, x.input_block_size) for x in layers}
    scale_dtypes = {x.input_scale_dtype for x in layers}
    if kinds != {("float8_e4m3fn", "fp8", (128, 128), (1, 128))} or len(scale_dtypes) > 1:
        return None
    settings: Settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0" if scale_dtypes == {torch.uint8} else "float",
    }
    # Transformers misreads a short last block, so smaller blocks repeat the scales.
    whole = math.gcd(128, *(size for x in layers for size in (x.in_features, x.out_features)))
    if 16 <= whole < 128:
        settings |= {"weight_block_size": [whole, whole], "original_block_size": [128, 128]}
    return settings


def _stored_block(layer: QuantLinear, block_size: tuple[int, int]) -> tuple[int, int]:
    """compressed-tensors wants groups that divide K, and smaller ones can repeat a scale."""
    gn, gk = block_size
    whole = math.gcd(gk, layer.in_features)
    return (gn, whole) if gn == 1 and gk > 0 and whole >= 16 else block_size


def _compressed_entry(format: str, block: tuple[int, int], rows: str, e8m0: bool) -> Settings:
    bits, kind, _ = _ELEMENTS[format]
    entry: Settings = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}
    if block == (-1, -1):
        entry["strategy"] = "tensor"
    elif block == (1, -1):
        entry["strategy"] = rows
    elif block[0] == 1:
        entry |= {"strategy": "group", "group_size": block[1]}
    else:
        entry |= {"strategy": "block", "block_structure": list(block)}
    return entry | ({"scale_dtype": "torch.uint8"} if e8m0 else {})


def _compressed_group(layer: QuantLinear) -> Settings:
    block = _stored_block(layer, layer.block_size)
    e8m0 = layer.weight_scale.dtype == torch.uint8 and layer.weight_format == "fp4"
    weights = _compressed_entry(layer.weight_format, block, "channel", e8m0)
    inputs = None
    if layer.activations != "none":
        e8m0 = layer.input_scale_dtype == torch.uint8
        inputs = _compressed_entry(layer.activations, layer.input_block_size, "token", e8m0)
        inputs["dynamic"] = layer.input_scale is None
    return {
        "format": _ELEMENTS[layer.weight_format][2],
        "weights": weights | {"symmetric": layer.weight_zero is None},
        "input_activations": inputs,
    }


def _compressed_settings(layers: dict[str, QuantLinear], skipped: list[str]) -> Settings:
    names_by_group: dict[str, list[str]] = {}
    for name, layer in layers.items():
        names_by_group.setdefault(json.dumps(_compressed_group(layer)), []).append(name)
    groups = [
        json.loads(group) | {"targets": names if len(names_by_group) > 1 else ["Linear"]}
        for group, names in names_by_group.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": skipped,
    }


def _words(packed: Tensor) -> Tensor:
    return nn.functional.pad(packed, (0, -packed.shape[1] % 4)).contiguous().view(torch.int32)


def _compressed_tensors(layer: QuantLinear, state: dict[str, Tensor]) -> dict[str, Tensor]:
    shape = (layer.out_features, layer.in_features)
    block = _stored_block(layer, layer.block_size)
    for part in {"weight_scale", "weight_zero"} & state.keys():
        state[part] = refine(state[part], shape, layer.block_size, block)
    if block == (-1, -1):
        state["weight_scale"] = state["weight_scale"].reshape(1)
    if layer.weight_format == "fp4":
        state["weight_packed"] = state.pop("weight")
    elif layer.weight_format == "int4":
        state["weight_packed"] = _words(state.pop("weight"))
        state["weight_shape"] = torch.tensor(shape)
    if "weight_zero" in state:
        along_n = state.pop("weight_zero").T
        along_n = nn.functional.pad(along_n, (0, along_n.shape[1] % 2))
        state["weight_zero_point"] = _words(pack_nibbles(along_n)).T.contiguous()
    return state


def _to_standard(
    block_fp8: Settings | None, layer: QuantLinear, state: dict[str, Tensor], prefix: str, _: Any
) -> None:
    """A state-dict hook. It runs layer by layer, so a GPU never holds the model twice."""
    parts = [part for part in layer._buffers if prefix + part in state]
    tensors = {part: state.pop(prefix + part).to("cpu", copy=True) for part in parts}
    if layer.weight_format != "fp4" and tensors["weight_scale"].element_size() == 1:
        tensors["weight_scale"] = decode_scale(tensors["weight_scale"])
    if block_fp8:
        shape, scale = (layer.out_features, layer.in_features), tensors.pop("weight_scale")
        block = block_fp8["weight_block_size"]
        tensors["weight_scale_inv"] = refine(scale, shape, layer.block_size, block)
    else:
        tensors = _compressed_tensors(layer, tensors)
    state.update({prefix + part: tensor for part, tensor in tensors.items()})


def _publish(staged: Path, folder: Path) -> None:
    for path in staged.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    if not folder.exists():
        staged.rename(folder)
        return
    # The folder's own files stay. It becomes a checkpoint with the last move, that of config.json.
    require_no_checkpoint(folder)
    with ExitStack() as undo:
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            if not (folder / path.name).exists():
                undo.callback((folder / path.name).unlink, missing_ok=True)
                path.rename(folder / path.name)
        undo.pop_all()


def save(model: Any, folder: Path, max_shard_size: int | str, extras: Iterable[Path] = ()) -> None:
    require_no_checkpoint(folder)
    layers, skipped = _quantized_layers(model)
    if not layers:
        raise ValueError("the model has no quantized layer; call torch_ck.quantize_model first")
    block_fp8 = _block_fp8_settings(layers.values())
    with ExitStack() as hooks:
        for layer in set(layers.values()):
            hook = partial(_to_standard, block_fp8)
            hooks.enter_context(layer.register_state_dict_post_hook(hook))
        state = model.state_dict()

    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    twin.config.quantization_config = (
        block_fp8 | {"modules_to_not_convert": skipped}
        if block_fp8
        else _compressed_settings(layers, skipped)
    )
    if isinstance(model.get_output_embeddings(), QuantLinear):
        twin.config.tie_word_embeddings = False

    # Staged on the target's file system, so that publishing is a matter of renaming.
    beside = folder if folder.exists() else folder.absolute().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torch_ck-", dir=beside) as scratch:
        staged = Path(scratch) / "checkpoint"
        type(model).save_pretrained(twin, staged, state_dict=state, max_shard_size=max_shard_size)
        if not (staged / "config.json").exists():
            return  # in a process group, Transformers writes on the first rank alone
        for path in extras:
            shutil.copyfile(path, staged / path.name)
        _publish(staged, folder)
