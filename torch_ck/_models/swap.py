"""Swaps a model's linear layers and experts for quantized ones."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from torch_ck._models import expert_modules, neighbours
from torch_ck._models.choice import (
    DEFAULT_SKIP,
    READ,
    TIED,
    Choice,
    check_layer,
    is_linear,
    patterns_of,
    weight_of,
)
from torch_ck._models.progress import Trimmer, with_progress
from torch_ck._nn.experts import Expert, LazyExperts, QuantExperts
from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.linear import quantize_layer
from torch_ck._nn.schemes import Activations, check_activations, scheme_named

Model = TypeVar("Model", bound=nn.Module)

_FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _quantized(module: nn.Module, scheme: str, activations: Activations | None) -> nn.Module:
    if is_linear(module):
        return quantize_layer(weight_of(module), getattr(module, "bias", None), scheme, activations)

    def expert(index: int) -> Expert:
        plain = expert_modules.plain_expert(module, index)
        return expert_modules.quantize_expert(module, plain, scheme, activations)

    count = len(expert_modules.weights_of(module)[0])
    return QuantExperts(LazyExperts(count, expert), expert_modules.activation_of(module))


def _swap(
    model: nn.Module, names: list[str], scheme: str, activations: Activations | None, progress: bool
) -> None:
    # A layer that is used in several places stays shared.
    places: dict[int, list[str]] = {}
    for name in names:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    shared = {names[0]: names for names in places.values()}
    sizes = {name: sum(x.nbytes for x in model.get_submodule(name).parameters()) for name in shared}
    neighbours.untie(model, names)
    trimmer = Trimmer(sum(sizes.values()))
    for first in with_progress(shared, "Quantizing", progress):
        module = model.get_submodule(first)
        layer = _quantized(module, scheme, activations)
        # The tables themselves move over, so that the hooks' handles still remove them.
        for table in _FORWARD_HOOK_TABLES:
            setattr(layer, table, getattr(module, table))
        for name in shared[first]:
            model.set_submodule(name, layer.train(module.training))
        trimmer.count(sizes[first])
    neighbours.introduce(model)


def _match_state(
    names: list[str],
    scheme: str,
    activations: Activations | None,
    model: nn.Module,
    state: dict[str, Any],
    prefix: str,
    *_: Any,
) -> None:
    """A hook before loading. Version 0.1.0 quantized these layers too, so its states hold them."""
    held = [name for name in names if f"{prefix}{name}.weight_scale" in state]
    if held := [name for name in held if is_linear(model.get_submodule(name))]:
        _swap(model, held, scheme, activations, progress=False)


def accept_older_states(
    model: nn.Module, choice: Choice, scheme: str, activations: Activations | None
) -> None:
    if names := [name for name, reason in choice.left.items() if reason in (TIED, READ)]:
        model.register_load_state_dict_pre_hook(partial(_match_state, names, scheme, activations))


def _leave_fused_paths(model: nn.Module) -> None:
    """PyTorch's encoder has a fused path that would read the weights as plain floats."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def quantize_model(
    model: Model,
    scheme: str = "fp8-block",
    skip: str | Iterable[str] = DEFAULT_SKIP,
    *,
    activations: Activations | None = None,
    progress: bool = False,
) -> Model:
    """Replaces a model's linear layers with `QuantLinear`, in place and one at a time.

    The experts of a Transformers model become `QuantExperts`. Their routers stay as they are.

    Args:
        model: Any module that has linear layers among its descendants.
        scheme: As for `QuantLinear.from_linear`.
        skip: Layers to leave as they are. Each entry is a shell pattern for whole parts of a
            layer's dotted name, such as `"layers.0"` or `"*_proj"`. `"lm_head"` also stands for
            every layer whose weight is tied to another's.
        activations: Overrides the scheme's format for inputs.
        progress: Shows a progress bar, which needs tqdm.

    Returns:
        `model`.
    """
    scheme_named(scheme)
    check_activations(activations)
    if is_linear(model):
        raise ValueError("a layer cannot replace itself; use QuantLinear.from_linear")
    if expert_modules.is_quantizable(model):
        raise ValueError("experts cannot replace themselves; expected a module that holds them")
    choice = Choice(model, patterns_of(skip))
    names = choice.names
    # Checked first, so that a refusal leaves the model whole.
    for name in names:
        check_layer(name, model.get_submodule(name), scheme, activations)
    choice.warn(stacklevel=2)
    if not names and not any(isinstance(module, QuantLayer) for module in model.modules()):
        warnings.warn("the model has no plain nn.Linear to quantize outside skip", stacklevel=2)
    if patched := [name for name in names if "forward" in vars(model.get_submodule(name))]:
        warnings.warn(f"a patched forward, such as that of {patched[0]}, is lost", stacklevel=2)

    _swap(model, names, scheme, activations, progress)
    accept_older_states(model, choice, scheme, activations)
    _leave_fused_paths(model)
    return model
