"""Workarounds for the faults of particular PyTorch versions."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def export_garbles_dtypes() -> bool:
    """AOTInductor 2.10 hands a custom op another dtype than it was given. 2.16 is known not to."""
    if TORCH_VERSION >= (2, 16):
        return False
    # Under torch.compile, PyTorch 2.10 and 2.11 answer True whatever the flag says.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
