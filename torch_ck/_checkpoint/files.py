"""A checkpoint's files, read one tensor at a time."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torch_ck._checkpoint import limits

# What a model needs besides its weights and config: the tokenizer, processors and the licence.
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*tokens*.json"),
    *("chat_template*", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
# Some tools keep their settings in a file of their own.
_SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
}


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > limits.JSON_BYTES:
        raise ValueError(f"{path} is larger than the limit of {limits.JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object")
    return content


def _inside(name: Any, source: Path, field: str) -> str:
    """Judged by the name alone, since the hub's cache links each file to another folder."""
    if not isinstance(name, str) or PurePath(name).anchor or ".." in PurePath(name).parts:
        raise ValueError(f"{source}: {field} names {name!r}; expected a file inside the folder")
    return name


def _weight_files(folder: Path, variant: str | None) -> tuple[list[str], dict[str, str]]:
    """The files' names, and the index's file for each tensor if there are shards."""
    stems, tag = ["model"], f".{variant}" if variant else ""
    if (autogptq := folder / "quantize_config.json").exists():
        if stem := read_json(autogptq).get("model_file_base_name"):
            stems.append(_inside(stem, autogptq, "model_file_base_name"))
        default = "gptq_model-*bit*"  # before the download, the pattern stands for the file
        stems.append(min((x.stem for x in folder.glob(f"{default}.safetensors")), default=default))
    config = folder / "config.json"
    if config.exists() and (named := read_json(config).get("transformers_weights")):
        named = _inside(named, config, "transformers_weights")
        stems, tag = [named.removesuffix(".index.json").removesuffix(".safetensors")], ""
    for stem in stems:
        index = folder / f"{stem}.safetensors.index{tag}.json"
        if (single := folder / f"{stem}{tag}.safetensors").exists():
            # Transformers leaves a single file in place when it saves shards over it.
            shards = folder.glob(f"{stem}{tag}-*-of-*.safetensors") if index.exists() else ()
            if any(shard.stat().st_mtime > single.stat().st_mtime for shard in shards):
                raise ValueError(f"{single} is older than the shards of {index.name}; remove one")
            break
        if index.exists():
            places = read_json(index).get("weight_map")
            if not places or not isinstance(places, dict):
                raise ValueError(f"{index}: weight_map is missing; expected each tensor's file")
            return sorted({_inside(name, index, "weight_map") for name in places.values()}), places
    return [f"{stem}{tag}.safetensors" for stem in stems], {}


def locate(
    source: str | os.PathLike[str],
    subfolder: str | None = None,
    variant: str | None = None,
    **hub_options: Any,
) -> Path:
    """The folder itself, or a download of the hub's model."""
    if Path(source).is_dir():
        return Path(source, subfolder or "")
    name = str(source)
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"{name} is not a folder")

    def download(*patterns: str) -> Path:
        wanted = [PurePath(subfolder or "", pattern).as_posix() for pattern in patterns]
        deeper = PurePath(subfolder or "", "*/*").as_posix()
        options = {"allow_patterns": wanted, "ignore_patterns": [deeper], **hub_options}
        return Path(snapshot_download(name, **options), subfolder or "")

    # Some repositories hold their weights twice, so the index decides what else to fetch.
    return download(*_weight_files(download("*.json", *COMPANIONS), variant)[0])


class Header(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint:
    """The config, the quantization settings and every tensor's header. No tensor is read yet."""

    def __init__(
        self, folder: Path, files: Iterable[Path] | None = None, variant: str | None = None
    ) -> None:
        self.folder, self.config_file = folder, folder / "config.json"
        self.config = read_json(self.config_file)
        limits.check_config(self.config, self.config_file)
        self.settings_file, self.settings = self._find_settings()
        self.headers: dict[str, Header] = {}
        self._open_files: dict[Path, Any] = {}
        places: dict[str, str] = {}
        if files is None:
            names, places = _weight_files(folder, variant)
            files = [folder / name for name in names]
            if not places:  # then they are the names that a single file may have
                files = [next(filter(Path.exists, files), files[0])]
        for path in files:
            self._open(path, places)

    def _find_settings(self) -> tuple[Path, dict[str, Any] | None]:
        text_config = self.config.get("text_config")
        for config in (self.config, text_config if isinstance(text_config, dict) else {}):
            settings = config.get("quantization_config") or config.get("compression_config")
            if settings and not isinstance(settings, dict):
                cause = f"quantization_config is {settings!r:.80}; expected an object"
                raise ValueError(f"{self.config_file}: {cause}")
            sidecar = self.folder / "quantize_config.json"
            if settings and settings.get("quant_method") == "gptq" and sidecar.exists():
                more = read_json(sidecar)  # Transformers' copy of GPTQ's settings may lack these
                kept = {"format", "checkpoint_format", "dynamic", "rotation"} & more.keys()
                settings = {name: more[name] for name in kept} | settings
            if settings:
                return self.config_file, {"expert_dtype": config.get("expert_dtype")} | settings
        for name, method in _SETTINGS_FILES.items():
            if (path := self.folder / name).exists():
                return path, {"quant_method": method} | read_json(path)
        return self.config_file, None

    def _open(self, path: Path, places: dict[str, str]) -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. Only safetensors files are loaded")
        if path.suffix != ".safetensors":
            raise ValueError(f"{path} is no safetensors file. Only those are loaded")
        try:
            # It stays open: with a tensor for each expert, a header takes longer than a tensor.
            file = self._open_files[path] = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error
        for key in file.keys():  # noqa: SIM118 (not a dict)
            if key in self.headers and key not in places:
                raise self.error(key, f"is also in {path.name}, and no index says which holds")
            if key in self.headers and self.folder / places[key] != path:
                continue
            stored = file.get_slice(key)
            if (dtype := _DTYPES.get(stored.get_dtype())) is None:
                raise ValueError(f"{path}: {key} has the unsupported dtype {stored.get_dtype()}")
            shape = stored.get_shape()
            if dtype == torch.float4_e2m1fn_x2:
                shape[-1] //= 2  # the header counts elements, and PyTorch pairs
            self.headers[key] = Header(path, dtype, tuple(shape))

    def read(self, key: str, index: int | None = None) -> Tensor:
        """A tensor, or one entry of its first axis. It may be backed by the file: keep a copy."""
        header = self.headers[key]
        if index is None and header.dtype != torch.float4_e2m1fn_x2:
            return self._open_files[header.file].get_tensor(key)
        # Only a mapping reads part of a tensor, or FP4. The pages read leave memory with it.
        with safe_open(header.file, "pt") as file:
            return file.get_tensor(key) if index is None else file.get_tensor(key)[index]

    def error(self, key: str, cause: str, beside: str | None = None) -> ValueError:
        """Names the file of `key`, or of the tensor `beside` which it should be."""
        header = self.headers.get(key) or self.headers.get(beside or key)
        return ValueError(f"{header.file if header else self.folder}: {key} {cause}")
