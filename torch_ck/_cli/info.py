"""List the backends, targets and devices, and say why a GPU is not usable."""

import argparse
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch

import torch_ck
from torch_ck._ops import library

_DEV = Path("/dev")
_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_SETTINGS = ("HSA_OVERRIDE_GFX_VERSION", "TORCH_CK_", *_VISIBILITY)


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It takes none."""


def _target_of(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def why_unusable(index: int) -> str | None:
    backend = library.GPU_BACKEND
    if backend in library.FAULTS:
        return f"the {backend} backend does not match this PyTorch. Run {library.REINSTALL}"
    if backend not in library.LOADED_BACKENDS:
        gpu = torch.cuda.get_device_properties(index)
        setting = f"TORCH_CUDA_ARCH_LIST={gpu.major}.{gpu.minor}"
        if backend == "hip":
            setting = f"PYTORCH_ROCM_ARCH={gpu.gcnArchName.partition(':')[0]}"
        return f"the {backend} backend was not built. With {setting}, run {library.REINSTALL}"
    try:
        # Not filled, since PyTorch may have no kernels of its own for this GPU.
        torch_ck.quantize(torch.empty(1, 16, device=f"cuda:{index}"))
        torch.cuda.synchronize(index)
    except RuntimeError as error:
        return str(error)
    return None


def why_no_gpu() -> str | None:
    """Explains a GPU that PyTorch does not see, where there is a sign that one was expected."""
    kfd = _DEV / "kfd"
    if torch.cuda.device_count() > 0:
        return None
    if not torch.version.hip and kfd.exists():
        return "There is an AMD GPU, but this PyTorch is not for ROCm. Install a ROCm build."
    if not torch.version.cuda and not torch.version.hip and (_DEV / "nvidiactl").exists():
        return "There is an NVIDIA GPU, but this PyTorch is for the CPU. Install a CUDA build."
    if library.GPU_BACKEND and (hiding := [name for name in _VISIBILITY if name in os.environ]):
        return f"PyTorch sees no GPU. Check {' and '.join(hiding)}, which can hide one."
    if not torch.version.hip:
        return None
    if not kfd.exists() and not (_DEV / "dxg").exists():  # the latter is WSL's
        return (
            f"There is no {kfd}. Load the amdgpu driver, or start the container with "
            "--device=/dev/kfd --device=/dev/dri."
        )
    if kfd.exists() and not os.access(kfd, os.R_OK | os.W_OK):
        return f"You may not open {kfd}. Join the group that owns it, usually render."
    return "The ROCm runtime finds no GPU. `rocminfo` may say why."


def _describe_backend(backend: str) -> str:
    if backend in library.LOADED_BACKENDS:
        return library.targets_of(backend)
    if backend in library.FAULTS:
        return f"not usable: {library.FAULTS[backend]}"
    if backend in library.built_backends():
        return "built, but not loaded under this PyTorch"
    return "not built"


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    size = f"{gpu.multi_processor_count} processors, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{gpu.name}, {_target_of(index)}, {size}: {why_unusable(index) or 'ready'}"


def report() -> Iterator[str]:
    yield f"torch_ck {torch_ck.__version__}, PyTorch {torch.__version__}"
    yield f"Python {platform.python_version()}, {platform.platform()}"
    yield "Backends"
    for backend in ("cpu", "cuda", "hip"):
        yield f"  {backend:<7} {_describe_backend(backend)}"
    if library.HIP_RUNTIMES:
        yield "Runtimes"
        yield from (f"  {user:<8} {runtime}" for user, runtime in library.HIP_RUNTIMES.items())
    if settings := sorted(name for name in os.environ if name.startswith(_SETTINGS)):
        yield "Settings"
        yield from (f"  {name}={os.environ[name]}" for name in settings)
    yield f"Devices\n  cpu     threads: {torch.get_num_threads()}"
    for index in range(torch.cuda.device_count()):
        yield f"  cuda:{index:<2} {_describe_gpu(index)}"
    if reason := why_no_gpu():
        yield f"  {reason}"


def run(_: argparse.Namespace) -> None:
    for line in report():
        print(line, flush=True)
