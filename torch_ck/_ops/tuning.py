"""The file that `torch-ck tune` writes, and how its winners reach the planner."""

import ctypes
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch_ck._ops import library

VARIABLE = "TORCH_CK_TUNING"
_LARGEST_FILE = 2**24  # some 200,000 winners


class Winner(NamedTuple):
    m: int
    n: int
    k: int
    split_k: int
    kernel: str


class _Winner(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_int) for name in Winner._fields[:4]), ("kernel", ctypes.c_char_p))


def _text_of(backend: str, name: str, *arguments: int) -> str:
    function = getattr(library.handle_of(backend), name)
    function.restype = ctypes.c_char_p
    return function(*arguments).decode()


def card_of(index: int) -> str:
    """Of a GPU that is known to be usable."""
    return _text_of(library.LOADED_BACKENDS[-1], "torch_ck_card", index)


def kernels_of(card: str) -> list[str]:
    lines = (line.split() for line in _text_of("cpu", "torch_ck_tile_kernels").splitlines())
    return [kernel for family, kernel, *_ in lines if family == card.partition("/")[0]]


def build() -> str:
    """Changes whenever the table of kernels does."""
    return hashlib.sha256(_text_of("cpu", "torch_ck_tile_kernels").encode()).hexdigest()[:12]


def use(card: str = "", winners: Sequence[Winner] = ()) -> None:
    """With no arguments, the planner is on its own again."""
    array = (_Winner * len(winners))(*(_Winner(*w[:4], w.kernel.encode()) for w in winners))
    for backend in library.LOADED_BACKENDS:
        library.handle_of(backend).torch_ck_set_winners(card.encode(), array, len(winners))


def read(path: Path) -> tuple[str, list[Winner]]:
    """The card and the winners of a file that this build wrote."""
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is over {_LARGEST_FILE >> 20} MiB, so it is no tuning file")
    try:
        saved = json.loads(path.read_bytes())
        card, its_build = saved["card"], saved["build"]
        winners = [Winner(**entry) for entry in saved["winners"]]
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is no file of `torch-ck tune`: {error!r}") from None
    if its_build != build():
        raise ValueError(
            f"{path} was tuned for the kernels of build {its_build}, and this is {build()}; "
            "run `torch-ck tune` again, into a new file"
        )
    kernels = kernels_of(card) if isinstance(card, str) else []
    if not kernels:
        raise ValueError(f"{path} names the card {card!r}; expected one such as 'gfx942/304'")
    for winner in winners:
        sizes_fit = all(type(size) is int and 0 < size < 2**31 for size in winner[:4])
        if not sizes_fit or winner.kernel not in kernels or winner.split_k > -(-winner.k // 128):
            raise ValueError(f"{path} holds {winner}, which a {card} cannot run")
    return card, winners


def write(path: Path, card: str, winners: Sequence[Winner]) -> None:
    entries = [winner._asdict() for winner in sorted(winners)]
    unfinished = path.with_name(f"{path.name}.unfinished")
    unfinished.write_text(
        json.dumps({"card": card, "build": build(), "winners": entries}, indent=1)
    )
    unfinished.replace(path)


def use_named_file() -> None:
    if name := os.environ.get(VARIABLE):
        try:
            use(*read(Path(name).expanduser()))
        except (OSError, ValueError) as error:
            raise ImportError(f"{VARIABLE} cannot be used: {error}") from None
