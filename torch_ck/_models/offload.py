"""Runs a quantized layer where a `device_map` wants it.

Accelerate offloads through `state_dict`, whose weights are not in the layout that the layers hold.
"""

from typing import Any

import torch
from torch import Tensor, nn


class _Placement:
    def __init__(self, device: torch.device, is_offloaded: bool) -> None:
        self.device, self.is_offloaded = device, is_offloaded
        self.at_home: list[tuple[nn.Module, dict[str, Any]]] = []

    def before(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.is_offloaded:
            self.at_home = [(x, vars(x) | {"_buffers": dict(x._buffers)}) for x in layer.modules()]
            layer.to(self.device)
        return tuple(x.to(self.device) if isinstance(x, Tensor) else x for x in inputs)

    def after(self, *_: Any) -> None:
        """The weights never change, so the copies are dropped rather than moved back."""
        for module, attributes in self.at_home:
            vars(module).update(attributes)
        self.at_home = []


def run_on(layer: nn.Module, device: torch.device, is_offloaded: bool) -> None:
    """An offloaded layer stays in host memory, and visits the device for each call."""
    placement = _Placement(device, is_offloaded)
    layer.register_forward_pre_hook(placement.before)
    if is_offloaded:
        layer.register_forward_hook(placement.after, always_call=True)
