"""One projection of every expert, as the operand of `grouped_quant_gemm`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ck._compat.pytorch import export_garbles_dtypes
from torch_ck._nn import regroup
from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.layer_parts import filled_biases
from torch_ck._nn.linear import QuantLinear, linear_like
from torch_ck._ops.moe import LARGEST_INPUT_GROUP, MOST_EXPERTS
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
        a, a_scale = self._quantize_pairs(x, routing)
        a = a.view(torch.int32).index_select(0, tokens).view(a.dtype)
        if a_scale is not None:
            a_scale = a_scale.index_select(0, tokens)
        return self._multiply(a, a_scale, routing, x.dtype)

    def _quantize_pairs(
        self, x: Tensor, routing: Routing, scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if self.input_order is not None:
            x = x.gather(1, routing.per_pair(self.input_order))
        if self.input_scale is not None:
            scale = routing.per_pair(self.input_scale)[:, None]
        elif scale is None and self._shares_one_input_scale() and x.numel():
            scale = self._input_scales_for(x.detach().abs().amax(1, keepdim=True))
        return self._quantize_input(x, (1, self.input_block_size[1]), scale)

    def _multiply(
        self, a: Tensor, a_scale: Tensor | None, routing: Routing, out_dtype: torch.dtype
    ) -> Tensor:
        a_scale, b_scale, options = self._scales_and_options(a, a_scale)
        operands = a, self._buffers["weight"], routing.offsets, a_scale, b_scale
        default = torch.float16 if a.dtype == torch.float16 else torch.bfloat16
        if out_dtype == default or export_garbles_dtypes():
            return GROUPED_QUANT_GEMM(*operands, **options).to(out_dtype)
        return GROUPED_QUANT_GEMM(*operands, out_dtype=out_dtype, **options)

    def layers(self) -> Iterator[QuantLinear]:
        """A copy of each expert's layer, made when it is asked for."""
        static = self._portable("input_scale")
        for index, weight in enumerate(regroup.unstacked(self.quantized_weight())):
            bias, scale = (None if x is None else x[index] for x in (self.bias, static))
            yield linear_like(self, weight, bias, input_scale=scale)

    def extra_repr(self) -> str:
        return f"experts={len(self.weight)}, {super().extra_repr()}"


def _treats_input_like(stack: StackedLinear, other: StackedLinear, group: int) -> bool:
    if stack.input_order is not None or stack._input_format != other._input_format:
        return False
    if stack.input_scale is not None:
        return stack.input_scale.dtype == torch.float32
    own_group = stack.input_block_size[1]
    return stack.activations == "none" or (
        not stack._shares_one_input_scale()
        and stack.input_scale_dtype == other.input_scale_dtype
        and group <= LARGEST_INPUT_GROUP
        and (own_group == group or stack.in_features <= group)
    )


def moe_keywords(first: StackedLinear, down: StackedLinear) -> dict[str, Any] | None:
    """The two projections as arguments of `quant_moe`, unless their inputs are beyond it."""
    group = max(first.input_block_size[1], down.input_block_size[1])
    if (
        first.weight_format != down.weight_format
        or first.weight.shape[0] > MOST_EXPERTS
        or not (_treats_input_like(first, down, group) and _treats_input_like(down, first, group))
    ):
        return None
    keywords: dict[str, Any] = {"intermediate_size": down.in_features}
    for side, stack in (("in", first), ("out", down)):
        tensors = stack._buffers
        keywords |= {
            f"w_{side}": tensors["weight"],
            f"w_{side}_scale": tensors["weight_scale"],
            f"w_{side}_zero": tensors["weight_zero"],
            f"w_{side}_outer_scale": tensors["outer_scale"],
            f"w_{side}_input_scale": tensors["input_scale"],
            f"w_{side}_block_size": stack.block_size,
            f"bias_{side}": tensors["bias"],
        }
    if first.weight_format == "fp4":
        keywords["w_format"] = "fp4"
    if first.activations != "none":
        keywords["input_dtype"], keywords["input_group"] = first._input_format, group
        keywords["input_scale_dtype"] = first._input_scale_name
    keywords["batch_invariant"] = down.batch_invariant
    return {name: value for name, value in keywords.items() if value is not None}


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
        self.weights = regroup.WeightStacker(count)
        self.biases: list[Tensor | None] = []
        self.settings: list[dict[str, Any]] = []

    def add(self, layer: QuantLinear) -> None:
        if not self.settings:
            self.kind = _kind_of(layer)
        for name, found in _kind_of(layer).items():
            if found != self.kind[name]:
                raise UnlikeExperts(
                    f"expert {len(self.settings)} differs from the first in {name}: {found}; "
                    f"expected {self.kind[name]}"
                )
        self.weights.add(layer.quantized_weight())
        self.biases.append(layer.bias)
        self.settings.append(layer._settings())

    def finish(self) -> StackedLinear:
        weight, settings = self.weights.finish(), self.settings[0]
        biases = filled_biases(self.biases, [weight.shape[0]] * len(self.biases))
        if settings["input_scale"] is not None:
            settings["input_scale"] = torch.cat([each["input_scale"] for each in self.settings])
        settings["batch_invariant"] = any(each["batch_invariant"] for each in self.settings)
        return StackedLinear(weight, torch.stack(biases) if biases else None, **settings)
