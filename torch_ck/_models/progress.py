"""Works through a model's layers, with a progress bar and without piling up freed memory."""

import ctypes
from collections.abc import Iterable, Iterator

_TRIMS = 64
_FEWEST_BYTES = 4 << 20


def layer_by_layer(sizes: dict[str, int], label: str, show: bool) -> Iterator[str]:
    """`sizes` has each layer's bytes.

    glibc seldom reuses the holes that aligned temporaries leave, and keeps one for each layer.
    Giving them back walks the whole heap, so that happens a bounded number of times.
    """
    names: Iterable[str] = sizes
    if show:
        from tqdm.auto import tqdm  # an optional dependency

        names = tqdm(names, desc=label)
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    step, since_trim = max(sum(sizes.values()) // _TRIMS, _FEWEST_BYTES), 0
    for name in names:
        yield name
        since_trim += sizes[name]
        if trim and since_trim >= step:
            trim(0)
            since_trim = 0
