"""Compares results with float64, element by element."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Cases = Iterator[tuple[str, Callable[[], None]]]


def require_close(out: Tensor, expected: Tensor, bound: Tensor | float) -> None:
    if out.shape != expected.shape:
        raise AssertionError(f"the shape is {list(out.shape)}; expected {list(expected.shape)}")
    out = out.cpu().double()
    wrong = (~((out - expected).abs() <= bound)).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {out.numel()} elements are wrong; at {list(first)} came "
            f"{out[first]:.6g}, expected {expected[first]:.6g}"
        )


def require_product(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    """Holds `out` to the documented error bound. The operands are dequantized, in float64."""
    addend = 0.0 if bias is None else bias.double()
    expected = a @ b.T + addend
    root_of_squares = (a.square() @ b.square().T + addend**2).sqrt()
    roundoff = torch.finfo(out.dtype).eps / 2
    require_close(out, expected, (roundoff + 2**-9) * expected.abs() + 2**-6 * root_of_squares)


def drifting(*shape: int) -> Tensor:
    """Gaussian data whose size drifts along the last two axes, so that a misread scale shows."""
    rows, columns = (2 ** torch.linspace(-1, 1, size) for size in shape[-2:])
    return torch.randn(shape) * rows[:, None] * columns
