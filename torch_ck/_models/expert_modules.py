"""Transformers' modules of stacked experts, known by their attributes rather than by class."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from torch_ck._nn.experts import Expert
from torch_ck._nn.linear import quantize_layer
from torch_ck._nn.schemes import Activations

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
    """The module's own function, cut loose from its weights."""
    if not module.has_gate:
        return module.act_fn
    bare = copy.copy(module)
    bare._parameters = {}
    return bare._apply_gate
