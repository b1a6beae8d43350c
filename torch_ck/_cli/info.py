"""List the backends, targets and devices."""

import argparse

import torch

import torch_ck
from torch_ck._ops import library


def add_arguments(_: argparse.ArgumentParser) -> None:
    """It takes none."""


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    target = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    try:
        torch_ck.quantize(torch.ones(1, 16, device=f"cuda:{index}"))
        status = "ready"
    except RuntimeError as error:
        status = str(error)
    return f"{gpu.name}, {target}, {gpu.total_memory / 2**30:.0f} GiB: {status}"


def run(_: argparse.Namespace) -> None:
    print(f"torch_ck {torch_ck.__version__}, PyTorch {torch.__version__}")
    print("Backends")
    for backend in ("cpu", "cuda", "hip"):
        if backend in library.LOADED_BACKENDS:
            status = library.targets_of(backend)
        elif backend in library.built_backends():
            status = "built, but not loaded under this PyTorch"
        else:
            status = "not built"
        print(f"  {backend:<7} {status}")
    print(f"Devices\n  cpu     threads: {torch.get_num_threads()}")
    for index in range(torch.cuda.device_count()):
        print(f"  cuda:{index:<2} {_describe_gpu(index)}")
