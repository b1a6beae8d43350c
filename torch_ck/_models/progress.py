"""Works through a model's layers, with a progress bar and without piling up freed memory."""

import ctypes
from collections.abc import Collection, Iterable

_TRIMS = 64
_FEWEST_BYTES = 4 << 20


def with_progress(names: Collection[str], label: str, show: bool) -> Iterable[str]:
    if not show:
        return names
    from tqdm.auto import tqdm  # an optional dependency

    return tqdm(names, desc=label)


class Trimmer:
    """glibc seldom reuses the holes that aligned temporaries leave, and keeps one for each layer.

    Giving them back walks the whole heap, so that happens a bounded number of times.
    """

    def __init__(self, total_bytes: int) -> None:
        self.trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self.step, self.since_trim = max(total_bytes // _TRIMS, _FEWEST_BYTES), 0

    def count(self, nbytes: int) -> None:
        """Notes that this many bytes of the total have been worked through."""
        self.since_trim += nbytes
        if self.trim and self.since_trim >= self.step:
            self.trim(0)
            self.since_trim = 0
