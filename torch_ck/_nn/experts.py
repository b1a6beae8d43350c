"""The experts of a mixture, on `quant_moe` or else on `grouped_quant_gemm`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._nn import regroup
from torch_ck._nn.activation import ExpertActivation
from torch_ck._nn.layer import require_width, warn_of_missing_gradient
from torch_ck._nn.layer_parts import halves, merge_linears, obstacle_to_merging
from torch_ck._nn.linear import QuantLinear, linear_like
from torch_ck._nn.stack import Routing, StackedLinear, Stacker, UnlikeExperts, moe_keywords
from torch_ck._nn.weight import dequantized
from torch_ck._ops.moe import MOST_CHOICES, QUANT_MOE

Expert = Sequence[QuantLinear]


@dataclass
class LazyExperts(Sequence[Expert]):
    """Makes each expert when it is asked for, so that only one at a time takes memory."""

    length: int
    make: Callable[[int], Expert]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.make(range(self.length)[index])


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.silu(gate) * up


_SWIGLU = ExpertActivation()


def _check_expert(index: int, layers: Expert) -> None:
    is_sequence = isinstance(layers, Sequence | nn.ModuleList) and len(layers) in (2, 3)
    if not is_sequence or not all(isinstance(layer, QuantLinear) for layer in layers):
        raise ValueError(
            f"expert {index} is not two or three QuantLinear; expected (gate, up, down)"
        )
    *firsts, down = layers
    widths = [layer.out_features for layer in firsts]
    inner, outer = down.in_features, down.out_features
    fits = widths in ([inner], [2 * inner], [inner, inner])
    if not fits or any(layer.in_features != outer for layer in firsts):
        shapes = [[layer.out_features, layer.in_features] for layer in layers]
        raise ValueError(
            f"expert {index} has weights of {shapes}; expected [I, H] once or twice, or [2I, H], "
            "and then [H, I]"
        )


class QuantExperts(nn.Module):
    """The experts of a mixture. Nothing waits for the host.

    Args:
        experts: Each expert's layers: `(gate, up, down)`, `(gate_up, down)` or `(up, down)`. They
            are copied, never requantized. Their scales, biases and input orders may differ.
        activation: Maps the outputs of all layers but the last, side by side, to the input of the
            last. The default is `silu(gate) * up`. That and an `ExpertActivation` run inside
            `quant_moe`; any other function runs between two grouped products, which is slower.
        batch_invariant: Makes a token's bits independent of the other tokens, as it is if any of
            the layers has that setting. It is an attribute too.
    """

    down_proj: StackedLinear

    def __init__(
        self,
        experts: Sequence[Expert],
        activation: Callable[[Tensor], Tensor] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        if not len(experts):
            raise ValueError("expected one expert or more")
        self.num_experts = len(experts)
        self._merged_blocks: set[tuple[int, int]] = set()
        *firsts, down = self._stack(experts, merge=True) or self._stack(experts, merge=False)
        is_gated = firsts[0].out_features != down.in_features
        names = ["gate_proj", "up_proj"][-len(firsts) :] if not is_gated else ["gate_up_proj"]
        if activation is None and names == ["up_proj"]:
            raise ValueError("the experts have no gate; expected an activation")
        self._first_names = names
        for name, stack in zip([*names, "down_proj"], [*firsts, down], strict=True):
            self.add_module(name, stack)
        self.activation = activation or _swiglu
        self.batch_invariant = batch_invariant or any(x.batch_invariant for x in self._stacks())

    def _stacks(self) -> list[StackedLinear]:
        return [getattr(self, name) for name in (*self._first_names, "down_proj")]

    @property
    def batch_invariant(self) -> bool:
        return self.down_proj.batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        for stack in self._stacks():
            stack.batch_invariant = value

    def dequantize(self, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """The first weights as `[E, 2I, H]`, or `[E, I, H]` without a gate, and `[E, H, I]`."""
        *firsts, down = (
            torch.stack([dequantized(w, dtype) for w in regroup.unstacked(x.quantized_weight())])
            for x in self._stacks()
        )
        return torch.cat(firsts, dim=1), down

    def _stack(self, experts: Sequence[Expert], merge: bool) -> list[StackedLinear]:
        """Gives up, with an empty list, at a gate that treats the input otherwise than its up."""
        stackers: list[Stacker] = []
        for index in range(len(experts)):
            layers = experts[index]
            _check_expert(index, layers)
            if merge and len(layers) == 3:
                if obstacle_to_merging(layers[:2]):
                    return []
                self._merged_blocks |= {layer.block_size for layer in layers[:2]}
                layers = [merge_linears(layers[:2]), layers[2]]
            stackers = stackers or [Stacker(len(experts)) for _ in layers]
            if len(layers) != len(stackers):
                raise UnlikeExperts(f"expert {index} has another number of layers than the first")
            for stacker, layer in zip(stackers, layers, strict=True):
                stacker.add(layer)
        return [stacker.finish() for stacker in stackers]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Adds up each token's experts' outputs, weighted, in fp32 and in the order given.

        Args:
            hidden_states: `[T, H]` in float32, bfloat16 or float16, like the result.
            top_k_index: `[T, k]` integers. One outside the range of experts adds nothing.
            top_k_weights: `[T, k]`.
        """
        x = hidden_states
        if x.requires_grad and self.training:
            warn_of_missing_gradient(self)
        _check_choices(x, top_k_index, top_k_weights)
        require_width(x.shape[1], self.down_proj.out_features)
        fits_op = x.dtype != torch.float32 and top_k_index.shape[1] <= MOST_CHOICES
        if fits_op and (keywords := self._moe_keywords()) is not None:
            ids = top_k_index if top_k_index.dtype == torch.int32 else top_k_index.long()
            weights = top_k_weights if top_k_weights.is_floating_point() else top_k_weights.float()
            return self._run_op(x=x, expert_ids=ids, expert_weights=weights, **keywords)
        routing = Routing.of(top_k_index, self.num_experts)
        tokens = routing.order // top_k_index.shape[1]
        parts = [getattr(self, name)(x, routing, tokens) for name in self._first_names]
        inner = self.activation(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
        return self._combine(inner.to(x.dtype), routing, top_k_weights).to(x.dtype)

    def _moe_keywords(self) -> dict[str, Any] | None:
        """The layer as arguments of `quant_moe`, if that op can run it."""
        activation = _SWIGLU if self.activation is _swiglu else self.activation
        if not isinstance(activation, ExpertActivation) or len(self._first_names) > 1:
            return None
        first, down = self._stacks()
        if activation.gated != (first.out_features != down.in_features):
            return None
        keywords = moe_keywords(first, down)
        return keywords and keywords | activation.keywords()

    def _run_op(self, **arguments: Any) -> Tensor:
        return QUANT_MOE(**arguments)

    def _combine(self, inner: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        return weighted_sum(self.down_proj(inner, routing), routing, weights, self.batch_invariant)

    def _unstacked(self, split: bool) -> Iterator[Expert]:
        """Each expert's layers. With `split`, gate and up are apart, in their own blocks."""
        for *firsts, down in zip(*(stack.layers() for stack in self._stacks()), strict=True):
            if split and self._first_names == ["gate_up_proj"]:
                firsts = halves(firsts[0])
                if len(self._merged_blocks) == 1:
                    firsts = [_coarsened(layer, *self._merged_blocks) for layer in firsts]
            yield [*firsts, down]


def _coarsened(layer: QuantLinear, block: tuple[int, int]) -> QuantLinear:
    return linear_like(layer, regroup.coarsened(layer.quantized_weight(), block), layer.bias)


def _check_choices(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if (
        x.ndim != 2
        or index.ndim != 2
        or index.shape[0] != x.shape[0]
        or weights.shape != index.shape
    ):
        raise RuntimeError(
            f"hidden_states, top_k_index and top_k_weights have shapes {list(x.shape)}, "
            f"{list(index.shape)} and {list(weights.shape)}; expected [T, H], [T, k] and [T, k]"
        )
    if index.is_floating_point():
        raise RuntimeError(f"top_k_index has dtype {index.dtype}; expected integers")


def weighted_sum(rows: Tensor, routing: Routing, weights: Tensor, in_order: bool) -> Tensor:
    """Gathers rather than scatters, since atomic additions would land in any order."""
    pairs = torch.arange(rows.shape[0], device=rows.device)
    places = torch.empty_like(pairs).scatter_(0, routing.order, pairs)
    by_token = rows.index_select(0, places).view(*weights.shape, rows.shape[1])
    # The row of a pair without an expert is zeros, but its weight may be NaN.
    weights = weights.detach().float().where(places.view(weights.shape) < routing.offsets[-1], 0)
    terms = by_token * weights.unsqueeze(-1)
    # The order of PyTorch's own sum depends on the number of tokens.
    return sum(terms.unbind(1), terms[:, :0].sum(1)) if in_order else terms.sum(1)
