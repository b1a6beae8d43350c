"""Runs the projections that share an input as one product, inside an unchanged model."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torch_ck._nn.layer_parts import merge_linears, obstacle_to_merging
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.parallel import ColumnParallelLinear

Model = TypeVar("Model", bound=nn.Module)

# In the order in which models call them.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
)


def _version_of(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


class _SharedProduct:
    """Hands out the parts of one product, but only within one call of the projections' parent.

    Between such calls the input or the weight may change in ways that leave no trace.
    """

    is_open = False

    def __init__(self, layers: Sequence[QuantLinear]) -> None:
        self.layer = merge_linears(layers)
        self.widths = [layer.out_features for layer in layers]
        # An input, its version and its unclaimed outputs, in one attribute for the sake of threads.
        self.latest: tuple[Tensor, int | None, dict[int, Tensor]] | None = None

    def open(self, *_: Any) -> None:
        self.is_open, self.latest = True, None

    def close(self, *_: Any) -> None:
        self.is_open, self.latest = False, None

    def part(self, index: int, x: Tensor) -> Tensor:
        latest, version = self.latest if self.is_open else None, _version_of(x)
        if latest is None or latest[0] is not x or latest[1] != version or index not in latest[2]:
            latest = x, version, dict(enumerate(self.layer(x).split(self.widths, dim=-1)))
        part = latest[2].pop(index)
        self.latest = latest if self.is_open and latest[2] else None
        return part


class MergedProjection(nn.Module):
    """Stands in for one projection. The first computes them all, and the others take their part."""

    def __init__(self, product: _SharedProduct, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index
        self.in_features, self.out_features = product.layer.in_features, product.widths[index]
        if index == 0:
            self.merged = product.layer

    def forward(self, x: Tensor) -> Tensor:
        return self.product.part(self.index, x)


def _caller(model: nn.Module, name: str) -> nn.Module:
    """The named module or, if it only holds layers as a ModuleDict does, the nearest above it."""
    while name and type(model.get_submodule(name)).forward is nn.Module.forward:
        name = name.rpartition(".")[0]
    return model.get_submodule(name)


def _local_layer(module: nn.Module | None) -> nn.Module | None:
    parts = module.modules() if isinstance(module, nn.Module) else ()
    if any(part._forward_hooks or part._forward_pre_hooks for part in parts):
        return None  # merging would lose the hooks
    is_shard = isinstance(module, ColumnParallelLinear) and not module.gather_output
    return module.get_submodule("shard") if module is not None and is_shard else module


def merge_projections(model: Model) -> Model:
    """Merges each self-attention's q, k and v projections, and each MLP's gate and up, in place.

    One product then serves each group, which saves launches and quantizes the input once. Groups
    that have forward hooks, or that `merge_linears` would refuse, stay apart. A merged model cannot
    be saved as a checkpoint.

    Returns:
        `model`.
    """
    for parent_name in [name for name, _ in model.named_modules()]:
        if parent_name.endswith(("cross_attn", "encoder_attn")):
            continue  # keys and values have another input there
        try:
            parent = model.get_submodule(parent_name)
        except AttributeError:
            continue  # was inside a projection that has been merged
        for names in _SIBLINGS:
            found = [_local_layer(getattr(parent, name, None)) for name in names]
            layers = [layer for layer in found if isinstance(layer, QuantLinear)]
            if len(layers) == len(names) and not obstacle_to_merging(layers):
                product, caller = _SharedProduct(layers), _caller(model, parent_name)
                caller.register_forward_pre_hook(product.open)
                caller.register_forward_hook(product.close, always_call=True)
                for index, name in enumerate(names):
                    setattr(parent, name, MergedProjection(product, index).train(parent.training))
    return model
