"""A line of progress for the commands that run on PyTorch alone, without tqdm."""

import sys


def show_progress(text: str) -> None:
    """Replaces the last such line. An empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)
