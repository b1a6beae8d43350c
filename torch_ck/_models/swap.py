"""Swaps a model's linear layers and experts for quantized ones."""

import ctypes
import warnings
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar, cast

from torch import Tensor, nn

from torch_ck._models import expert_modules
from torch_ck._models.expert_modules import is_quantizable
from torch_ck._models.saving import save_in_standard_format
from torch_ck._nn.experts import Expert, LazyExperts, QuantExperts
from torch_ck._nn.layer import QuantLayer
from torch_ck._nn.linear import has_hook_made_tensors, quantize_layer
from torch_ck._nn.schemes import Activations, check_activations, scheme_named
from torch_ck._ops.formats import FLOAT_DTYPES

Model = TypeVar("Model", bound=nn.Module)
Item = TypeVar("Item")

DEFAULT_SKIP = ("lm_head",)

_FORWARD_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def with_progress(items: Sequence[Item], label: str, show: bool) -> Iterable[Item]:
    if not show:
        return items
    from tqdm.auto import tqdm  # an optional dependency

    return tqdm(items, desc=label)


def release_freed_memory() -> None:
    """glibc seldom reuses the holes that aligned temporaries leave, and keeps one per layer."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a shell pattern matches whole parts of a dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    # A subclass may compute something else, or have a parent that reads its weight.
    return type(module) is nn.Linear or is_transposed_linear(module)


def weight_of(module: nn.Module) -> Tensor:
    weight = cast(Tensor, module.weight)
    return weight.T if is_transposed_linear(module) else weight


def layers_to_quantize(model: nn.Module, skip: str | Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    # Transformers lists here the layers that overflow in 16 bits.
    patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    routers = tuple(f"{name}." for name in expert_modules.routers(model))
    return [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if (is_linear(module) or is_quantizable(module))
        and not matches(name, patterns)
        and not f"{name}.".startswith(routers)
    ]


def check_layer(name: str, module: nn.Module, scheme: str, activations: Activations | None) -> None:
    needs_even_k = isinstance(scheme_named(scheme).weight_dtype, str) or activations == "fp4"
    for weight in [weight_of(module)] if is_linear(module) else expert_modules.weights_of(module):
        if weight.dtype not in FLOAT_DTYPES:
            problem = f"has dtype {weight.dtype}; expected float32, bfloat16 or float16"
        elif needs_even_k and weight.shape[-1] % 2:
            problem = f"has {weight.shape[-1]} inputs; expected an even number for 4 bits"
        else:
            continue
        raise ValueError(f"{name} {problem}. Name it in skip to leave it as it is")


def warn_of_other_experts(model: nn.Module, skip: str | Iterable[str], stacklevel: int) -> None:
    patterns = [skip] if isinstance(skip, str) else skip
    if names := [n for n in expert_modules.other_experts(model) if not matches(n, patterns)]:
        message = f"experts of an unknown kind, such as {names[0]}, stay unquantized"
        warnings.warn(message, stacklevel=stacklevel + 1)


def _quantized(module: nn.Module, scheme: str, activations: Activations | None) -> nn.Module:
    if is_linear(module):
        return quantize_layer(weight_of(module), getattr(module, "bias", None), scheme, activations)

    def expert(index: int) -> Expert:
        plain = expert_modules.plain_expert(module, index)
        return expert_modules.quantize_expert(module, plain, scheme, activations)

    count = len(expert_modules.weights_of(module)[0])
    return QuantExperts(LazyExperts(count, expert), expert_modules.activation_of(module))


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
            layer's dotted name, such as `"lm_head"`, `"layers.0"` or `"*_proj"`.
        activations: Overrides the scheme's format for inputs.
        progress: Shows a progress bar, which needs tqdm.

    Returns:
        `model`.
    """
    scheme_named(scheme)
    check_activations(activations)
    if is_linear(model):
        raise ValueError("a layer cannot replace itself; use QuantLinear.from_linear")
    if is_quantizable(model):
        raise ValueError("experts cannot replace themselves; expected a module that holds them")
    skip = [skip] if isinstance(skip, str) else list(skip)
    names = layers_to_quantize(model, skip)
    if hooked := [name for name in names if has_hook_made_tensors(model.get_submodule(name))]:
        names = [name for name in names if name not in hooked]
        warnings.warn(
            f"layers whose weight or bias a hook computes, such as {hooked[0]}, stay unquantized",
            stacklevel=2,
        )
    # Checked first, so that a refusal leaves the model whole.
    for name in names:
        check_layer(name, model.get_submodule(name), scheme, activations)
    if not names and not any(isinstance(module, QuantLayer) for module in model.modules()):
        warnings.warn("the model has no plain nn.Linear to quantize outside skip", stacklevel=2)
    if patched := [name for name in names if "forward" in vars(model.get_submodule(name))]:
        warnings.warn(f"a patched forward, such as that of {patched[0]}, is lost", stacklevel=2)
    warn_of_other_experts(model, skip, stacklevel=2)

    # A layer that is used in several places stays shared.
    places: dict[int, list[str]] = {}
    for name in names:
        places.setdefault(id(model.get_submodule(name)), []).append(name)
    for shared in with_progress(list(places.values()), "Quantizing", progress):
        module = model.get_submodule(shared[0])
        layer = _quantized(module, scheme, activations)
        # The tables themselves move over, so that the hooks' handles still remove them.
        for table in _FORWARD_HOOK_TABLES:
            setattr(layer, table, getattr(module, table))
        for name in shared:
            model.set_submodule(name, layer.train(module.training))
        release_freed_memory()
    _leave_fused_paths(model)
    save_in_standard_format(model)
    return model
