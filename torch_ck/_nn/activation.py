"""The activations that `quant_moe` applies itself."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class ExpertActivation:
    """An activation for `QuantExperts` that runs inside `quant_moe`, with that op's keywords.

    It is `f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `f` of the first
    product if it is not `gated`.
    """

    activation: str = "silu"
    gated: bool = True
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.activation not in _FUNCTIONS:
            raise ValueError(
                f"activation is {self.activation!r}; expected one of {list(_FUNCTIONS)}"
            )
        if self.alpha != 1 and self.activation != "silu":
            raise ValueError(f"alpha was given with {self.activation!r}; expected 'silu'")

    def keywords(self) -> dict[str, Any]:
        fields = {"activation": self.activation, "limit": self.limit, "alpha": self.alpha}
        return fields | {"interleaved": self.interleaved, "up_offset": self.up_offset}

    def __call__(self, x: Tensor) -> Tensor:
        gate = up = x
        if self.gated:
            gate, up = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, dim=-1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.alpha == 1:
            gate = _FUNCTIONS[self.activation](gate)
        else:
            gate = gate * torch.sigmoid(self.alpha * gate)
        return gate * (up + self.up_offset) if self.gated else gate


def recognized(
    function: Callable[[Tensor], Tensor], owner: Any, gated: bool
) -> Callable[[Tensor], Tensor]:
    """The `ExpertActivation` that gives `function`'s values, or else `function`.

    `owner` is the module whose attributes hold its constants, under whatever names.
    """
    numbers = [
        x for x in vars(owner).values() if isinstance(x, float | int) and x is not True and x > 0
    ]
    magnitudes = torch.logspace(-3, 6, 61, dtype=torch.float64, device="cpu")
    values = torch.cat([magnitudes, -magnitudes])
    probe = torch.cartesian_prod(values, values)
    # Pairs of columns tell alternating rows from halves.
    probe = torch.cat([probe, probe.roll(1000, 0)], dim=1)
    try:
        expected = function(probe)
    except RuntimeError:  # it has parameters of its own
        return function
    limits = [None, *dict.fromkeys(map(float, numbers))]
    kinds = [(name, 1.0) for name in _FUNCTIONS] + [("silu", x) for x in numbers if 1 < x < 2]
    forms = [(False, 0.0), (False, 1.0), (True, 0.0), (True, 1.0)] if gated else [(False, 0.0)]
    for limit, (name, alpha), (interleaved, offset) in itertools.product(limits, kinds, forms):
        candidate = ExpertActivation(name, gated, interleaved, limit, alpha, offset)
        if all(
            _agree(candidate(probe[rows]), expected[rows])
            for rows in (slice(None, None, 97), slice(None))
        ):
            return candidate
    return function


def _agree(values: Tensor, expected: Tensor) -> bool:
    return values.shape == expected.shape and torch.allclose(
        values, expected.double(), rtol=1e-6, atol=1e-7
    )
