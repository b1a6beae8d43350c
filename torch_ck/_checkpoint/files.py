"""A checkpoint's files, read one tensor at a time."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# What a model needs besides its weights and config: the tokenizer, processors and the licence.
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "*tokens*.json"),
    *("chat_template*", "*processor_config.json", "LICENSE*", "NOTICE*"),
)
# Older GPTQ and AWQ tools keep their settings in a file of their own.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object")
    return content


def _shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    return sorted(set(_read_json(folder / INDEX_FILE).get("weight_map", {}).values()))


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder itself, or a download of the hub's model."""
    if Path(source).is_dir():
        return Path(source)
    name = str(source)
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError(f"{name} is not a folder")

    def download(*patterns: str) -> Path:
        wanted = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, **wanted))  # type: ignore[call-overload]

    # Some repositories hold their weights twice, so the index decides what else to fetch.
    return download(*_shard_names(download("*.json", *COMPANIONS)))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = _read_json(folder / "config.json")
        self.files: dict[str, Path] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them
        self.shapes: dict[str, list[int]] = {}
        self._open_files: dict[Path, Any] = {}
        for name in _shard_names(folder):
            self._index(folder / name)

    def _index(self, path: Path) -> None:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing. Only safetensors files are loaded")
        try:
            # It stays open: with a tensor for each expert, a header takes longer than a tensor.
            file = self._open_files[path] = safe_open(path, "pt", backend="pread")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(key)
                self.files[key] = path
                self.dtypes[key], self.shapes[key] = header.get_dtype(), header.get_shape()
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from error

    def quantization_settings(self) -> dict[str, Any] | None:
        for config in (self.config, self.config.get("text_config") or {}):
            if settings := config.get("quantization_config") or config.get("compression_config"):
                return {"expert_dtype": config.get("expert_dtype")} | settings
        for name, method in _SETTINGS_FILES.items():
            if (self.folder / name).exists():
                return {"quant_method": method} | _read_json(self.folder / name)
        return None

    def read(self, key: str, index: int | None = None) -> Tensor:
        """A tensor, or one entry of its first axis. It may be backed by the file: keep a copy."""
        if index is None and self.dtypes[key] != "F4":
            return self._open_files[self.files[key]].get_tensor(key)
        # Only a mapping reads part of a tensor, or FP4. The pages read leave memory with it.
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key) if index is None else file.get_tensor(key)[index]

    def error(self, key: str, cause: str) -> ValueError:
        return ValueError(f"{self.files.get(key, self.folder)}: {key} {cause}")


def require_no_checkpoint(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; expected a folder")
    if (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} already holds a checkpoint; remove it or name another")


def publish(staged: Path, folder: Path) -> None:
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
