"""Composable Kernel's host shuffles with their inverses, and AITER's shuffled weights.

Weights are `[N, K]` and scales `[rows, groups]`. Sizes count elements as they are stored. A result
in one of `torch_ck.preshuffle`'s layouts has that layout's shape and goes straight into
`quant_gemm`. Any other weight layout gets a shape that `quant_gemm` refuses. The inverses read the
tile sizes from the shape.
"""

from typing import Literal

import torch
from torch import Tensor

from torch_ck._ops import formats, preshuffle
from torch_ck._ops.formats import as_integers
from torch_ck._ops.preshuffle import TILE, dense_copy

__all__ = [
    "bq_permuteN",
    "bq_unpermuteN",
    "from_aiter",
    "from_ck_int4",
    "shuffle_aq",
    "shuffle_b",
    "shuffle_b_permuteN",
    "shuffle_bq",
    "to_ck_int4",
    "unshuffle_aq",
    "unshuffle_b",
    "unshuffle_b_permuteN",
    "unshuffle_bq",
]

Family = Literal["gfx9", "gfx11", "gfx12", "gfx1250"]

# The element, among eight, in each of a word's nibbles from the lowest up.
_CK_NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def _require_rank(name: str, tensor: Tensor, ranks: tuple[int, ...], expected: str) -> None:
    if tensor.ndim not in ranks:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")


def _require_multiple(name: str, size: int, step_name: str, step: int) -> None:
    if step < 1 or size < 0 or size % step:
        raise ValueError(f"{name} is {size}; expected a multiple of {step_name}, which is {step}")


def _lane_width(b: Tensor, family: Family, n_warp_tile: int, k_warp_tile: int) -> int:
    """Checks a weight against its wave tile, and returns the elements that a lane loads at once."""
    if family not in ("gfx9", "gfx11", "gfx12", "gfx1250"):
        raise ValueError(f"family is {family!r}; expected 'gfx9', 'gfx11', 'gfx12' or 'gfx1250'")
    _require_rank("b", b, (2,), "a plain [N, K] weight")
    if getattr(b, "is_shuffled", False):
        raise ValueError(formats.AITER_MARK_ERROR)
    if family != "gfx9" and n_warp_tile != 16:
        raise ValueError(f"n_warp_tile is {n_warp_tile}; expected 16 on {family}")
    _require_multiple("N", b.shape[0], "n_warp_tile", n_warp_tile)
    _require_multiple("K", b.shape[1], "k_warp_tile", k_warp_tile)
    widest = 16 // b.element_size()
    if family == "gfx9":
        _require_multiple("the wave tile", n_warp_tile * k_warp_tile, "the wave's size", 64)
        width = min(widest, n_warp_tile * k_warp_tile // 64)
    else:
        _require_multiple("k_warp_tile", k_warp_tile, "the instruction's depth", 16)
        width = k_warp_tile if family == "gfx11" else min(widest, k_warp_tile // 2)
    _require_multiple("K", b.shape[1], "a lane's load", width)
    return width


def _repeats(n: int, n_tile: int, n_warps: int, n_warp_tile: int) -> int:
    _require_multiple("N", n, "n_tile", n_tile)
    _require_multiple("n_tile", n_tile, "n_warps * n_warp_tile", n_warps * n_warp_tile)
    return n_tile // (n_warps * n_warp_tile)


def shuffle_b(b: Tensor, family: Family, *, k_warp_tile: int, n_warp_tile: int = 16) -> Tensor:
    """Shuffles a weight for a wave tile that is `n_warp_tile` wide and `k_warp_tile` deep.

    With R for `n_warp_tile`, KW for `k_warp_tile` and V for a lane's load, the result is
    `[N/R, K/V, R, V]`, and `[N/R, K/KW, 2, R, KW/16, 8]` on gfx12 and gfx1250.
    """
    width = _lane_width(b, family, n_warp_tile, k_warp_tile)
    if family in ("gfx9", "gfx11"):
        return dense_copy(preshuffle.tile_rows(as_integers(b), n_warp_tile, width), b.dtype)
    tiles = preshuffle.tile_rows(as_integers(b), n_warp_tile, k_warp_tile)
    return dense_copy(tiles.unflatten(-1, (k_warp_tile // 16, 2, 8)).movedim(4, 2), b.dtype)


def unshuffle_b(b: Tensor) -> Tensor:
    """Undoes `shuffle_b`."""
    is_half_waves = b.ndim == 6 and b.shape[2] == 2 and b.shape[5] == 8
    _require_rank("b", b, (6,) if is_half_waves else (4,), "a result of shuffle_b")
    tiles = as_integers(b).movedim(2, 4).flatten(3) if is_half_waves else as_integers(b)
    return preshuffle.untile_rows(tiles).contiguous().view(b.dtype)


def shuffle_b_permuteN(
    b: Tensor, family: Family, *, n_tile: int, n_warps: int, k_warp_tile: int, n_warp_tile: int = 16
) -> Tensor:
    """Reorders each run of `n_tile` rows for `n_warps` waves, then shuffles.

    The result is `[N/n_tile, NR, n_warps, K/V, R, V]`, with NR = `n_tile / (n_warps * R)`. On gfx11
    a lane holds a whole K step, as in `shuffle_b`; upstream gives it a wave64 lane's share there.
    """
    width = _lane_width(b, family, n_warp_tile, k_warp_tile)
    repeats = _repeats(b.shape[0], n_tile, n_warps, n_warp_tile)
    tiles = preshuffle.tile_permuted_rows(as_integers(b), repeats, n_warps, n_warp_tile, width)
    return dense_copy(tiles, b.dtype)


def unshuffle_b_permuteN(b: Tensor) -> Tensor:
    """Undoes `shuffle_b_permuteN`."""
    _require_rank("b", b, (6,), "a result of shuffle_b_permuteN")
    return preshuffle.untile_permuted_rows(as_integers(b)).contiguous().view(b.dtype)


def _gather_groups(scale: Tensor, groups_per_tile: int) -> Tensor:
    groups = scale.shape[-1]
    _require_multiple("the number of K groups", groups, "groups_per_tile", groups_per_tile)
    tiles = as_integers(scale).unflatten(-1, (groups // groups_per_tile, groups_per_tile))
    return dense_copy(tiles.movedim(-2, 0), scale.dtype)


def _scatter_groups(scale: Tensor) -> Tensor:
    return as_integers(scale).movedim(0, -2).flatten(-2).contiguous().view(scale.dtype)


def shuffle_aq(scale: Tensor, groups_per_tile: int) -> Tensor:
    """`[M, QK]` to `[QK/c, M, c]`, where c is the number of scale groups in a K tile."""
    _require_rank("scale", scale, (2,), "[M, QK]")
    return _gather_groups(scale, groups_per_tile)


def unshuffle_aq(scale: Tensor) -> Tensor:
    """Undoes `shuffle_aq`."""
    _require_rank("scale", scale, (3,), "a result of shuffle_aq")
    return _scatter_groups(scale)


def shuffle_bq(scale: Tensor, groups_per_tile: int) -> Tensor:
    """`[QN, QK]` to `[QK/c, QN, c]`. After `bq_permuteN`, QN stands for its four leading axes."""
    _require_rank("scale", scale, (2, 5), "[QN, QK] or a result of bq_permuteN")
    return _gather_groups(scale, groups_per_tile)


def unshuffle_bq(scale: Tensor) -> Tensor:
    """Undoes `shuffle_bq`."""
    _require_rank("scale", scale, (3, 6), "a result of shuffle_bq")
    return _scatter_groups(scale)


def bq_permuteN(
    scale: Tensor, *, n_tile: int, n_warps: int, n_warp_tile: int = 16, group_n: int = 1
) -> Tensor:
    """Reorders scales like permuteN's rows: `[N, QK]` to `[N/n_tile, NR, NW, R, QK]`."""
    if group_n != 1:
        raise ValueError(
            f"group_n is {group_n}; expected 1, since permuteN separates the rows of a wider "
            "group. quant_gemm takes such scales unshuffled, whatever the weight's layout"
        )
    _require_rank("scale", scale, (2,), "[N, QK]")
    n = scale.shape[0]
    repeats = _repeats(n, n_tile, n_warps, n_warp_tile)
    runs = as_integers(scale).unflatten(0, (n // n_tile, n_warps, n_warp_tile, repeats))
    return dense_copy(runs.movedim(3, 1), scale.dtype)


def bq_unpermuteN(scale: Tensor) -> Tensor:
    """Undoes `bq_permuteN`."""
    _require_rank("scale", scale, (5,), "a result of bq_permuteN")
    return as_integers(scale).movedim(1, 3).flatten(0, 3).contiguous().view(scale.dtype)


def to_ck_int4(packed: Tensor) -> Tensor:
    """Reorders packed INT4, low nibble first, into the order that CK's kernels read.

    The result is `[..., bytes/4, 4]`, so that `quant_gemm` cannot mistake it for a weight.
    """
    if packed.dtype != torch.uint8 or packed.ndim == 0 or packed.shape[-1] % 4:
        raise ValueError(
            f"packed is {packed.dtype} of shape {list(packed.shape)}; expected uint8, in rows of a "
            "multiple of 4 bytes"
        )
    words = formats.unpack_nibbles(packed).unflatten(-1, (packed.shape[-1] // 4, 8))
    return formats.pack_nibbles(words[..., _CK_NIBBLE_ORDER])


def from_ck_int4(words: Tensor) -> Tensor:
    """Undoes `to_ck_int4`. Bytes from CK need the view `[..., bytes/4, 4]` first."""
    if words.dtype != torch.uint8 or words.ndim < 2 or words.shape[-1] != 4:
        raise ValueError(
            f"words is {words.dtype} of shape {list(words.shape)}; expected uint8 [..., bytes/4, 4]"
        )
    nibble_of = [_CK_NIBBLE_ORDER.index(element) for element in range(8)]
    return formats.pack_nibbles(formats.unpack_nibbles(words)[..., nibble_of]).flatten(-2)


def from_aiter(weight: Tensor) -> Tensor:
    """Views a result of AITER's `shuffle_weight(w, layout=(16, 16))` as a preshuffled weight.

    `[N, K]` becomes `[N/16, K/16, 16, 16]`, with no copy. A leading axis of experts is kept.
    """
    _require_rank("weight", weight, (2, 3), "[N, K] or [E, N, K], as AITER leaves it")
    if weight.element_size() != 1:
        raise ValueError(f"weight has dtype {weight.dtype}; expected an 8-bit or packed 4-bit one")
    n, k = weight.shape[-2:]
    _require_multiple("N", n, "the tile's height", TILE)
    _require_multiple("K", k, "the tile's width", TILE)
    # vLLM pads the rows after shuffling. That costs a copy, since a tile may span two of them.
    tiles = as_integers(weight).reshape(*weight.shape[:-2], n // TILE, k // TILE, TILE, TILE)
    return tiles.view(weight.dtype)
