"""A pickle names each class and function by its module, so those of version 0.1.0 still import."""

import sys
from importlib import import_module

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
    "_regroup": "_nn.regroup",
    "_saving": "_models.saving",
    "_stack": "_nn.stack",
}


def register() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"torch_ck.{old}"] = import_module(f"torch_ck.{new}")
