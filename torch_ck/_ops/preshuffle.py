"""The weight layouts that every backend reads in place. A tensor's shape says its layout."""

import torch
from torch import Tensor

from torch_ck._ops.formats import AITER_MARK_ERROR, as_integers

TILE = 16  # a tile is this many rows of this many bytes

# permuteN's (repeats, waves), longest run first. The GPU stores two repeats as one vector.
_RUNS = ((2, 4), (2, 2), (2, 1), (1, 1))


def tile_rows(rows: Tensor, height: int, width: int) -> Tensor:
    """`[..., N, K]` to `[..., N/height, K/width, height, width]`, as a view."""
    n, k = rows.shape[-2:]
    tiles = rows.reshape(*rows.shape[:-2], n // height, height, k // width, width)
    return tiles.transpose(-3, -2)


def untile_rows(tiles: Tensor) -> Tensor:
    return tiles.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def tile_permuted_rows(rows: Tensor, repeats: int, waves: int, height: int, width: int) -> Tensor:
    """`[..., N, K]` to `[..., N/NT, repeats, waves, K/width, height, width]`, as a view."""
    n, k = rows.shape[-2:]
    runs = rows.unflatten(-2, (n // (waves * height * repeats), waves, height, repeats))
    return runs.movedim(-2, -4).unflatten(-1, (k // width, width)).transpose(-3, -2)


def untile_permuted_rows(tiles: Tensor) -> Tensor:
    return tiles.transpose(-3, -2).movedim(-5, -3).flatten(-2).flatten(-5, -2)


def dense_copy(view: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy of a rearranged `as_integers` view, back in its own dtype."""
    return view.clone(memory_format=torch.contiguous_format).view(dtype)


def _is_preshuffled(b: Tensor) -> bool:
    return 4 <= b.ndim <= 7 and b.shape[-2:] == (TILE, TILE) and b.element_size() == 1


def _unknown_layout(b: Tensor, expected: str) -> ValueError:
    return ValueError(
        f"b has shape {list(b.shape)} and dtype {b.dtype}; expected {expected}. Convert Composable "
        "Kernel's other layouts with torch_ck.layouts.unshuffle_b or unshuffle_b_permuteN"
    )


def preshuffle(b: Tensor, permute_n: bool = False, *, pad: bool = False) -> Tensor:
    """Rearranges a weight into tiles of 16 rows by 16 bytes. Call it once, at load time.

    Args:
        b: `[N, K]` or `[E, N, K]` in an 8-bit or packed 4-bit format, with K counted in bytes.
            A weight that is already in the layout asked for is returned as it is.
        permute_n: Also reorders the rows, so that a GPU lane computes adjacent outputs.
        pad: Allows an N that is no multiple of 16. Pass the true N to `quant_gemm` as `n`.

    Returns:
        `[N/16, K/16, 16, 16]`, or with `permute_n` `[N/NT, NR, NW, K/16, 16, 16]`, in `b`'s
        dtype and with E in front if `b` has it. Padding is zero bytes.
    """
    if _is_preshuffled(b):
        if (b.ndim >= 6) == permute_n:
            return b
        b = unshuffle(b)
    if getattr(b, "is_shuffled", False):
        raise ValueError(AITER_MARK_ERROR)
    if b.ndim not in (2, 3) or b.element_size() != 1:
        raise _unknown_layout(b, "[N, K] or [E, N, K] in an 8-bit or packed 4-bit format")
    n, k = b.shape[-2:]
    if n % TILE and not pad:
        raise ValueError(
            f"b has N = {n}; expected a multiple of {TILE}. Pass pad=True, and n={n} to quant_gemm"
        )
    rows = as_integers(b)
    if n % TILE or k % TILE:
        rows = torch.nn.functional.pad(rows, (0, -k % TILE, 0, -n % TILE))
    if not permute_n:
        return dense_copy(tile_rows(rows, TILE, TILE), b.dtype)
    repeats, waves = next((r, w) for r, w in _RUNS if rows.shape[-2] % (r * w * TILE) == 0)
    return dense_copy(tile_permuted_rows(rows, repeats, waves, TILE, TILE), b.dtype)


def unshuffle(b: Tensor, n: int | None = None, k: int | None = None) -> Tensor:
    """Undoes `preshuffle`.

    Args:
        b: A preshuffled weight. A plain one keeps its layout.
        n: The true number of rows. By default the padding stays.
        k: The true length of a row, in bytes. By default the padding stays.
    """
    if _is_preshuffled(b):
        rows = (untile_permuted_rows if b.ndim >= 6 else untile_rows)(as_integers(b))
    elif getattr(b, "is_shuffled", False):
        raise ValueError(AITER_MARK_ERROR)
    elif b.ndim in (2, 3):
        rows = as_integers(b)
    else:
        raise _unknown_layout(b, "a result of preshuffle")
    for name, size, stored in (("n", n, rows.shape[-2]), ("k", k, rows.shape[-1])):
        if size is not None and not 0 <= size <= stored:
            raise ValueError(
                f"{name} is {size}; for b of shape {list(b.shape)} expected 0 to {stored}"
                + (", counted in bytes" if name == "k" else "")
            )
    return rows[..., :n, :k].contiguous().view(b.dtype)
