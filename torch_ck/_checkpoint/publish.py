"""Writes a checkpoint so that it appears whole or not at all."""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SCRATCH = ".torch_ck-"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def require_no_checkpoint(folder: Path) -> None:
    """Weights without a config, or a config without weights, are what an interruption leaves."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; expected a folder")
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    are_shards = all(re.search(r"-of-\d+$", path.stem) for path in weights)
    is_whole = not are_shards or any(folder.glob("*.index.json"))
    if (folder / "config.json").exists() and weights and is_whole:
        raise FileExistsError(f"{folder} already holds a checkpoint; remove it or name another")


def _set_aside(paths: list[Path], undo: ExitStack) -> Path:
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=paths[0].parent))
    undo.callback(aside.rmdir)
    for path in paths:
        path.rename(aside / path.name)
        undo.callback(os.replace, aside / path.name, path)
    return aside


def _move_into(staged: Path, folder: Path) -> None:
    """The folder's other files stay. It becomes a checkpoint with the last move, of config.json."""
    require_no_checkpoint(folder)
    old = [x for x in folder.iterdir() if _WEIGHTS.fullmatch(x.name) or x.name == "config.json"]
    old += folder.glob("generation_config.json") if old else []
    # A process that was killed leaves its scratch folder, with the config that it never moved.
    dead = [path.parents[1] for path in folder.glob(f"{_SCRATCH}*/*/config.json")]
    dead = [path for path in dead if path != staged.parent]
    with ExitStack() as undo:
        aside = _set_aside(old, undo) if old else None
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            if not (folder / path.name).exists():
                undo.callback((folder / path.name).unlink, missing_ok=True)
                path.rename(folder / path.name)
        undo.pop_all()
    if aside:
        warnings.warn(f"the files of an incomplete checkpoint were moved to {aside}", stacklevel=6)
    for path in dead:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write to. It is on the folder's file system, so that publishing only renames."""
    require_no_checkpoint(folder)
    beside = folder if folder.exists() else folder.absolute().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=beside) as scratch:
        staged = Path(scratch) / "checkpoint"
        yield staged
        if not (staged / "config.json").exists():
            return  # in a process group, Transformers writes on the first rank alone
        for path in staged.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if folder.exists():
            _move_into(staged, folder)
        else:
            staged.rename(folder)
