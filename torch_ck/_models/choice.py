"""Which of a model's layers a scheme quantizes, and why it leaves the others."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import cast

from torch import Tensor, nn

from torch_ck._models import expert_modules
from torch_ck._models.weight_readers import read_by_parents
from torch_ck._nn.linear import has_hook_made_tensors
from torch_ck._nn.schemes import Activations, scheme_named
from torch_ck._ops.formats import FLOAT_DTYPES

DEFAULT_SKIP = ("lm_head",)

TIED = "tied to another layer"
READ = "its parent reads its weight"
_HOOKED = "a hook computes its weight or bias"
_OTHER_EXPERTS = "experts of an unknown kind"
_WARNINGS = {
    READ: "layers whose weight their parent reads",
    _HOOKED: "layers whose weight or bias a hook computes",
    _OTHER_EXPERTS: _OTHER_EXPERTS,
}


def patterns_of(skip: str | Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"skip is {patterns!r}; expected a string or several")
    return patterns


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


class Choice:
    """`tied` names the weights that are to be tied, in a model that has not tied them yet."""

    def __init__(self, model: nn.Module, skip: list[str], tied: Collection[str] = ()) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        owners = defaultdict(set)
        for module in modules.values():
            for parameter in module.parameters(recurse=False):
                owners[id(parameter)].add(id(module))
        # Transformers lists here the layers that overflow in 16 bits.
        wide = getattr(model, "_keep_in_fp32_modules", None) or ()
        routers = set(expert_modules.routers(model))
        read, other_experts = read_by_parents(model), set(expert_modules.other_experts(model))

        def reason_to_leave(name: str, module: nn.Module) -> str | None:
            parts = name.split(".")
            is_tied = (
                f"{name}.weight" in tied or len(owners[id(module._parameters.get("weight"))]) > 1
            )
            reasons = {
                "named in skip": matches(name, skip),
                TIED: is_tied and "lm_head" in skip,  # a head may go by any name
                "kept in float32 by the model": matches(name, wide),
                "a router": any(".".join(parts[: end + 1]) in routers for end in range(len(parts))),
                _OTHER_EXPERTS: name in other_experts,
                "a subclass of nn.Linear": isinstance(module, nn.Linear) and not is_linear(module),
                _HOOKED: has_hook_made_tensors(module),
                READ: name in read,
            }
            return next((reason for reason, holds in reasons.items() if holds), None)

        self.names: list[str] = []
        self.left: dict[str, str] = {}  # with the reason
        for name, module in modules.items():
            is_layer = isinstance(module, nn.Linear) or is_linear(module)
            is_experts = name in other_experts or expert_modules.is_quantizable(module)
            if is_layer or is_experts or (name in routers and not module._modules):
                if reason := reason_to_leave(name, module):
                    self.left[name] = reason
                else:
                    self.names.append(name)
        self.idle_patterns = [
            pattern
            for pattern in skip
            if pattern not in DEFAULT_SKIP and not any(matches(name, [pattern]) for name in modules)
        ]

    def warn(self, stacklevel: int) -> None:
        for pattern in self.idle_patterns:
            warnings.warn(
                f"the pattern {pattern!r} of skip matches no layer", stacklevel=stacklevel + 1
            )
        for reason, layers in _WARNINGS.items():
            if names := [name for name in self.left if self.left[name] == reason]:
                message = f"{layers}, such as {names[0]}, stay unquantized"
                warnings.warn(message, stacklevel=stacklevel + 1)
