"""Who is saving a model. Libraries ask a layer for its state without saying what for."""

import inspect
from collections.abc import Iterator
from typing import Any


def savers() -> Iterator[tuple[str, Any]]:
    """The library and the object of each save that is under way, the innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        library, name = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
        if name == "save_pretrained" or (library, name) == ("sentence_transformers", "save"):
            yield library, frame.f_locals.get("self")
