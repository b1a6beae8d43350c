"""Transformers' modules of stacked experts, known by their attributes rather than by class."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._nn.activation import recognized
from torch_ck._nn.experts import Expert, QuantExperts
from torch_ck._nn.linear import quantize_layer
from torch_ck._nn.schemes import Activations

# What files call an expert's layers when they store each on its own.
LAYER_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")

# Each projection's `[N, K]` weight and its bias.
PlainExpert = Sequence[tuple[Tensor, Tensor | None]]


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_experts(module: nn.Module) -> bool:
    """Whether it follows Transformers' common interface for experts."""
    flags = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")
    if not all(hasattr(module, flag) for flag in flags):
        return False
    stacks = [getattr(module, name, None) for name in stack_names(module)]
    return all(isinstance(stack, nn.Parameter) and stack.ndim == 3 for stack in stacks)


def is_quantizable(module: nn.Module) -> bool:
    """Experts that hold more than their projections, such as a norm, compute something else."""
    if not is_experts(module) or getattr(module, "has_post_expert_norm", False):
        return False
    known = {name + suffix for name in stack_names(module) for suffix in ("", "_bias")}
    return {name for name, _ in (*module.named_parameters(), *module.named_buffers())} <= known


def other_experts(model: nn.Module) -> list[str]:
    """The modules that stack experts in some way that `QuantExperts` cannot stand in for."""
    return [
        name
        for name, module in model.named_modules()
        if "experts" in name.rpartition(".")[2]
        and any(weight.ndim == 3 for weight in module.parameters(recurse=False))
        and not is_quantizable(module)
    ]


def routers(model: nn.Module) -> list[str]:
    """A small error in these changes which experts run."""
    return [
        f"{name}.{child}".removeprefix(".")
        for name, module in model.named_modules(remove_duplicate=False)
        if "experts" in module._modules
        for child in _ROUTER_NAMES
        if module._modules.get(child) is not None
    ]


def weights_of(module: Any) -> list[Tensor]:
    """Views of the two stacks as `[E, N, K]`."""
    stacks = [getattr(module, name).detach() for name in stack_names(module)]
    return [stack.mT if module.is_transposed else stack for stack in stacks]


def plain_expert(module: Any, index: int) -> PlainExpert:
    biases = [getattr(module, f"{name}_bias", None) for name in stack_names(module)]
    return [
        (weight[index], None if bias is None else bias.detach()[index])
        for weight, bias in zip(weights_of(module), biases, strict=True)
    ]


def split_gate_from_up(module: Any, expert: PlainExpert) -> PlainExpert:
    """Views of gate, up and down, unless there is no gate or its rows alternate with up's."""
    if len(expert) == 3 or not (module.has_gate and module.is_concatenated):
        return expert
    (weight, bias), down = expert
    biases = (None, None) if bias is None else bias.chunk(2)
    return [*zip(weight.chunk(2), biases, strict=True), down]


def quantize_expert(
    module: Any, expert: PlainExpert, scheme: str, activations: Activations | None
) -> Expert:
    """Gate and up get blocks of their own, as checkpoints store them."""
    parts = split_gate_from_up(module, expert)
    return [quantize_layer(weight, bias, scheme, activations) for weight, bias in parts]


def activation_of(module: Any) -> Callable[[Tensor], Tensor]:
    """The module's own function, cut loose from its weights, or its twin in `quant_moe`."""
    if not module.has_gate:
        return recognized(module.act_fn, module, gated=False)
    bare = copy.copy(module)
    bare._parameters = {}
    for name in ("_hf_hook", "_old_forward", "forward"):  # Accelerate's, which hold the module
        vars(bare).pop(name, None)
    # A bound method would pickle by its function's name, which a decorator may have made up.
    gate = bare._apply_gate
    gate = partial(gate.__func__, bare) if hasattr(gate, "__func__") else gate
    return recognized(gate, module, gated=True)


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


def takes_every_token(module: nn.Module) -> bool:
    """Llama 4 gives each expert every token, times a weight that is zero unless it is chosen."""
    return type(module).__name__ == "Llama4TextExperts"


def with_common_interface(module: Any) -> Any:
    """The module, or for Llama 4 a stand-in that describes the same weights."""
    if not takes_every_token(module):
        return module
    twin = copy.copy(module)
    twin.has_gate = twin.is_transposed = twin.is_concatenated = True
    twin.has_bias, twin._apply_gate = False, partial(_gated, module.act_fn)
    return twin


class EveryTokenExperts(nn.Module):
    """Stands in for Llama 4's experts. Rows of zeros give zeros, so they go to no expert."""

    def __init__(self, routed: QuantExperts) -> None:
        super().__init__()
        self.routed = routed

    def forward(self, hidden_states: Tensor) -> Tensor:
        count = self.routed.num_experts
        rows = hidden_states.view(count, -1, hidden_states.shape[-1])
        each = torch.arange(count, device=rows.device)[:, None]
        choices = torch.where((rows != 0).any(-1), each, -1).view(-1, 1)
        return self.routed(rows.flatten(0, 1), choices, torch.ones_like(choices, dtype=rows.dtype))
