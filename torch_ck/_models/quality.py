"""How well a language model predicts a text, and how closely it follows another model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS_AT_ONCE = 128  # bounds the float32 copies of the logits


def windows_of(tokens: list[int], context: int, start: list[int]) -> list[list[int]]:
    """Windows in which each token is predicted once. Each opens with `start`, if any."""
    if start:
        return [start + tokens[at : at + context - 1] for at in range(0, len(tokens), context - 1)]
    return [tokens[at : at + context] for at in range(0, len(tokens) - 1, context - 1)]


@torch.no_grad()
def predictions(model: Any, window: list[int]) -> Tensor:
    """The logits for every token but the first."""
    return model(torch.tensor([window[:-1]], device=model.device), use_cache=False).logits[0]


@dataclass
class Score:
    """Sums over the predicted tokens."""

    tokens: int = 0
    surprise: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, window: list[int], logits: Tensor, original: Tensor) -> None:
        if logits.shape != original.shape:
            raise ValueError(
                f"the model has {logits.shape[1]} tokens in its vocabulary and the original "
                f"{original.shape[1]}; expected the same"
            )
        targets = torch.tensor(window[1:], device=logits.device)[:, None]
        parts = (x.split(_ROWS_AT_ONCE) for x in (targets, logits, original))
        for target, ours, theirs in zip(*parts, strict=True):
            q, p = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            self.tokens += len(target)
            self.surprise -= q.gather(1, target).sum().item()
            self.divergence += (p.exp() * (p - q)).where(p > -math.inf, 0).sum().item()
            self.agreements += int((ours.argmax(-1) == theirs.argmax(-1)).sum())

    @property
    def perplexity(self) -> float:
        return torch.tensor(self.surprise / self.tokens, dtype=torch.float64).exp().item()
