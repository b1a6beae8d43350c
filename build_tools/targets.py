"""Chooses the GPU targets to build for."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from build_tools import machine


def say(message: str) -> None:
    print(f"torch_ck: {message}", file=sys.stderr, flush=True)


def _cuda_target(name: str) -> str | None:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)
    if not match or int(match[1]) < 8:
        return None
    target = "".join(match.group(1, 2, 3))
    return "90a" if target == "90" else target  # wgmma exists only on sm_90a


def _hip_target(name: str) -> str | None:
    match = re.fullmatch(r"(gfx(90a|942|950|11[05]\d|120[01]|1250))(:.*)?", name)
    return match[1] if match else None


@dataclass
class Targets:
    """One vendor's targets. The install stops if required ones cannot be built."""

    variable: str
    names: list[str]
    required: bool


def _choose(
    variable: str,
    present: Callable[[], list[str]],
    target_of: Callable[[str], str | None],
    supported: str,
) -> Targets:
    named = variable in os.environ
    wanted = re.findall(r"[^;,\s]+", os.environ[variable]) if named else present()
    names = list(dict.fromkeys(filter(None, map(target_of, wanted))))
    if unsupported := ", ".join(dict.fromkeys(name for name in wanted if not target_of(name))):
        if named and not names:
            sys.exit(
                f"torch_ck: {variable} names only {unsupported}; there are kernels for "
                f"{supported}. Unset it to build for the GPUs present."
            )
        say(f"leaving out {unsupported}; there are kernels for {supported}")
    return Targets(variable, names, required=named)


def choose_targets(for_rocm: bool) -> dict[str, Targets]:
    """Those that a vendor's variable names if it is set, else the GPUs present.

    HIP comes first: unless PyTorch is for ROCm, it is the first to be given up.
    """
    supported = "gfx90a, gfx942, gfx950, gfx110x, gfx115x, gfx1200, gfx1201 and gfx1250"
    hip = _choose("PYTORCH_ROCM_ARCH", machine.amd_gpus, _hip_target, supported)
    if not for_rocm:
        supported = "8.0 and later, as in 8.9;9.0"
        cuda = _choose("TORCH_CUDA_ARCH_LIST", machine.nvidia_gpus, _cuda_target, supported)
        return {"HIP": hip, "CUDA": cuda}
    # pip hides warnings, and nobody installs a ROCm PyTorch to use the CPU, or an NVIDIA GPU.
    if not hip.names and not hip.required:
        sys.exit(
            f"torch_ck: PyTorch is for ROCm, but none of {supported} was found. Name your target, "
            "as in PYTORCH_ROCM_ARCH=gfx942, or set that to nothing to build for the CPU alone."
        )
    hip.required = True
    return {"HIP": hip, "CUDA": Targets("TORCH_CUDA_ARCH_LIST", [], required=False)}


def describe(chosen: dict[str, Targets]) -> str:
    gpus = [f"{name} ({', '.join(t.names)})" for name, t in chosen.items() if t.names]
    return " and ".join(["the CPU", *gpus]) if gpus else "the CPU alone"
