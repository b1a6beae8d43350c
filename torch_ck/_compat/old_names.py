"""A pickle names each class and function by its module, so those of version 0.1.0 still import."""

import sys
from importlib import import_module

from torch import nn

_MOVED = {
    "_dequantize": "_ops.dequantize",
    "_experts": "_nn.experts",
    "_linear": "_nn.linear",
    "_loading": "_models.loading",
    "_merge": "_nn.merge",
    "_mhc": "_ops.mhc",
    "_model": "_models.swap",
    "_parallel": "_nn.parallel",
    "_preshuffle": "_ops.preshuffle",
    "_regroup": "_nn.layer_parts",
    "_saving": "_models.saving",
    "_stack": "_nn.stack",
}


def register() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[f"torch_ck.{old}"] = import_module(f"torch_ck.{new}")
        # Under weights_only, torch.load knows the classes that it may build by this name.
        for value in vars(module).values():
            is_layer = isinstance(value, type) and issubclass(value, nn.Module)
            if is_layer and value.__module__ == module.__name__:
                value.__module__ = f"torch_ck.{old}"
