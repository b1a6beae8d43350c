"""Runs the projections that share an input as one product, inside an unchanged model."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor, nn

from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.parallel import ColumnParallelLinear
from torch_ck._nn.regroup import merge_linears, obstacle_to_merging

Model = TypeVar("Model", bound=nn.Module)

# In the order in which models call them.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
)


class _SharedProduct:
    def __init__(self, layers: Sequence[QuantLinear]) -> None:
        self.layer = merge_linears(layers)
        self.widths = [layer.out_features for layer in layers]
        # An input with its outputs, in one attribute so that threads cannot mix them up.
        self.latest: tuple[Tensor, Sequence[Tensor]] | None = None


class MergedProjection(nn.Module):
    """Stands in for one projection. The first computes them all, and the others take their part."""

    def __init__(self, product: _SharedProduct, index: int) -> None:
        super().__init__()
        self.product, self.index = product, index
        self.in_features, self.out_features = product.layer.in_features, product.widths[index]
        if index == 0:
            self.merged = product.layer

    def forward(self, x: Tensor) -> Tensor:
        product, latest = self.product, self.product.latest
        if self.index == 0 or latest is None or latest[0] is not x:
            latest = (x, product.layer(x).split(product.widths, dim=-1))
        product.latest = latest if self.index + 1 < len(product.widths) else None
        return latest[1][self.index]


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
                product = _SharedProduct(layers)
                for index, name in enumerate(names):
                    setattr(parent, name, MergedProjection(product, index).train(parent.training))
    return model
