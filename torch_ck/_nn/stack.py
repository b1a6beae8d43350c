"""One projection of every expert, as the operand of `grouped_quant_gemm`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ck._compat.pytorch import export_garbles_dtypes
from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.regroup import align_grids, layer_from
from torch_ck._ops.formats import as_integers
from torch_ck._ops.preshuffle import unshuffle
from torch_ck._ops.registration import GROUPED_QUANT_GEMM


class Routing(NamedTuple):
    """Pairs of a token and one of its experts, sorted by expert. Pairs without one come last."""

    order: Tensor  # each pair's place in the flattened choices
    experts: Tensor  # each pair's expert, or the number of experts
    offsets: Tensor  # where each expert's pairs end

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Routing":
        # Narrow keys sort faster. The remainder sends -1 behind the experts, too.
        keys = choices.flatten().long().clamp(-1, count).int().remainder(count + 1)
        experts, order = keys.sort(stable=True)
        # Unlike bincount, a search needs nothing on the host.
        each = torch.arange(count, dtype=torch.int32, device=choices.device)
        return cls(order, experts, torch.searchsorted(experts, each, right=True, out_int32=True))

    def per_pair(self, per_expert: Tensor) -> Tensor:
        return per_expert.index_select(0, self.experts.clamp(max=len(per_expert) - 1))


class StackedLinear(QuantLayer):
    """Has the tensors of a `QuantLinear` with a leading axis of experts."""

    def forward(self, x: Tensor, routing: Routing, tokens: Tensor | None = None) -> Tensor:
        """`x` has a row for each pair, or `tokens` names each pair's row."""
        is_same_for_all = self.input_scale is None and self.input_order is None
        if tokens is None or self.activations == "none" or not is_same_for_all or x.shape[1] % 8:
            rows = x if tokens is None else x.index_select(0, tokens)
            return self._multiply(*self._quantize_pairs(rows, routing), routing, x.dtype)
        # Each token is quantized once, and copied as words since not every compiler can move FP8.
        a, a_scale = self._quantize_input(x, self.input_block_size, None)
        a = a.view(torch.int32).index_select(0, tokens).view(a.dtype)
        if a_scale is not None and self.input_block_size[0] == 1:
            a_scale = a_scale.index_select(0, tokens)
        return self._multiply(a, a_scale, routing, x.dtype)

    def _quantize_pairs(
        self, x: Tensor, routing: Routing, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.input_order is not None:
            x = x.gather(1, routing.per_pair(self.input_order))
        if self.input_scale is not None:
            return self._quantize_input(x, (1, -1), routing.per_pair(self.input_scale)[:, None])
        return self._quantize_input(x, self.input_block_size, scale)

    def _multiply(
        self, a: Tensor, a_scale: Tensor | None, routing: Routing, out_dtype: torch.dtype
    ) -> Tensor:
        a_scale, b_scale, options = self._scales_and_options(a, a_scale)
        operands = a, self._buffers["weight"], routing.offsets, a_scale, b_scale
        default = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
        if out_dtype == default or export_garbles_dtypes():
            return GROUPED_QUANT_GEMM(*operands, **options).to(out_dtype)
        return GROUPED_QUANT_GEMM(*operands, out_dtype=out_dtype, **options)

    def unstacked(self) -> list[dict[str, Any]]:
        """Views of each expert's tensors, for `layer`."""
        tensors = self._portable_tensors()
        return [
            {name: None if tensor is None else tensor[index] for name, tensor in tensors.items()}
            for index in range(len(self.weight))
        ]

    def layer(self, tensors: dict[str, Any]) -> QuantLinear:
        weight = unshuffle(tensors["weight"], *self._plain_shape())
        return layer_from(self, tensors | {"weight": weight})

    def extra_repr(self) -> str:
        return f"experts={len(self.weight)}, {super().extra_repr()}"


class UnlikeExperts(ValueError):
    pass


def _kind_of(layer: QuantLinear) -> dict[str, Any]:
    """What one call of the op cannot vary from expert to expert."""
    names = ["out_features", "in_features", "weight_format", "activations"]
    names += [] if layer.activations == "none" else ["input_block_size", "input_scale_dtype"]
    return {name: getattr(layer, name) for name in names} | {
        "having an input_scale": layer.input_scale is not None,
        "device": layer.weight.device,
    }


class Stacker:
    """Takes the layers one at a time, so that the weights never exist twice."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.parts: list[dict[str, Any]] = []

    def add(self, layer: QuantLinear) -> None:
        tensors = layer._portable_tensors()
        weight = tensors.pop("weight")
        if not self.parts:
            self.first, self.weight = layer, weight.new_empty((self.count, *weight.shape))
        for name, expected in _kind_of(self.first).items():
            if (found := _kind_of(layer)[name]) != expected:
                raise UnlikeExperts(
                    f"expert {len(self.parts)} differs from the first in {name}: {found}; "
                    f"expected {expected}"
                )
        as_integers(self.weight)[len(self.parts)] = as_integers(weight)
        self.parts.append(tensors | {"block_size": layer.block_size})

    def finish(self) -> StackedLinear:
        first, parts = self.first, self.parts
        shape = first.out_features, first.in_features
        heights = {part["block_size"][0] for part in parts}
        align_grids(parts, [shape] * len(parts), heights.pop() if len(heights) == 1 else 1)
        if any(part["input_order"] is not None for part in parts):
            in_order = torch.arange(first.in_features, device=self.weight.device)
            for part in parts:
                part["input_order"] = (
                    in_order if part["input_order"] is None else part["input_order"]
                )
        tensors: dict[str, Tensor | None] = {"weight": self.weight}
        for name, tensor in parts[0].items():
            if name != "block_size":
                join = torch.cat if name == "input_scale" else torch.stack
                tensors[name] = None if tensor is None else join([part[name] for part in parts])
        return StackedLinear(
            tensors,
            shape,
            weight_format=first.weight_format,
            block_size=parts[0]["block_size"],
            activations=first.activations,
            input_block_size=first.input_block_size,
            input_scale_dtype=first.input_scale_dtype,
        )
