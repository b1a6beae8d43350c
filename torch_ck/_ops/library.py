"""Loads the compiled libraries that match the installed PyTorch."""

import ctypes
import filecmp
import sys
import warnings
from itertools import pairwise
from pathlib import Path

import torch

from torch_ck._compat.pytorch import TORCH_VERSION
from torch_ck._ops import hip_runtime

REINSTALL = "`pip install -v --force-reinstall --no-deps --no-cache-dir .` in the source tree"

_PACKAGE = Path(__file__).parents[1]


def _path_of(backend: str, package: Path) -> Path:
    return package / f"libtorch_ck_{backend}.so"


def _built_package() -> Path:
    """This package or, for an unbuilt checkout, the copy that was installed from it."""
    if _path_of("cpu", _PACKAGE).exists():
        return _PACKAGE
    build = "Build it there with `pip install -e .` or `python setup.py build_ext --inplace`"
    for entry in sys.path:
        installed = Path(entry) / "torch_ck"
        if not _path_of("cpu", installed).exists():
            continue
        modules = [path.relative_to(_PACKAGE) for path in _PACKAGE.rglob("*.py")]
        same, _, _ = filecmp.cmpfiles(_PACKAGE, installed, modules, shallow=False)
        if len(same) == len(modules):
            return installed
        raise ImportError(
            f"The unbuilt checkout in {_PACKAGE.parent} shadows a different torch_ck installed in "
            f"{installed}. {build}, or start Python from another folder."
        )
    raise ImportError(f"torch_ck in {_PACKAGE.parent} has no compiled library. {build}.")


if TORCH_VERSION < (2, 10):
    raise ImportError(
        f"torch_ck needs PyTorch 2.10 or later and found {torch.__version__}. Upgrade it; for an "
        "AMD GPU take a ROCm build, since pip's default one is for CUDA."
    )

_BUILT = _built_package()
_LIBRARIES = {backend: _path_of(backend, _BUILT) for backend in ("cpu", "cuda", "hip")}

# The backend that this PyTorch's GPUs need.
GPU_BACKEND = "hip" if torch.version.hip else "cuda" if torch.version.cuda else None
LOADED_BACKENDS: list[str] = []
# Why a backend that was built cannot be used.
FAULTS: dict[str, str] = {}
HIP_RUNTIMES = {"PyTorch": hip_runtime.of_pytorch()} if GPU_BACKEND == "hip" else {}


def _load(backend: str) -> None:
    try:
        torch.ops.load_library(_LIBRARIES[backend])
    except OSError as error:
        FAULTS[backend] = f"its library does not load: {error.__cause__ or error}"
        return
    if backend == "hip":
        ours = HIP_RUNTIMES["torch_ck"] = hip_runtime.of_library(_LIBRARIES["hip"])
        if not hip_runtime.agree(ours, HIP_RUNTIMES["PyTorch"]):
            FAULTS["hip"] = f"its library uses {ours}"
            return
    LOADED_BACKENDS.append(backend)


def require_usable_hip() -> None:
    if "hip" in FAULTS:
        raise ImportError(
            f"torch_ck does not match this PyTorch, which uses {HIP_RUNTIMES['PyTorch']}: "
            f"{FAULTS['hip']}. With ROCM_PATH naming PyTorch's ROCm, run {REINSTALL}."
        )


def started_as_command() -> bool:
    return Path(sys.argv[0]).name == "torch-ck" or ("-m", "torch_ck") in pairwise(sys.orig_argv)


_load("cpu")  # holds the schemas, so it comes first
if "cpu" in FAULTS:
    raise ImportError(
        f"torch_ck does not run under PyTorch {torch.__version__}: {FAULTS['cpu']}. "
        f"It needs the stable ABI of the 2.10 release. To rebuild it, run {REINSTALL}."
    )
if GPU_BACKEND and _LIBRARIES[GPU_BACKEND].exists():
    _load(GPU_BACKEND)
if "cuda" in FAULTS:
    warnings.warn(f"torch_ck runs on the CPU only: {FAULTS['cuda']}", stacklevel=1)
# `torch-ck info` and `check` must get as far as explaining the fault.
if not started_as_command():
    require_usable_hip()


def default_device() -> torch.device:
    has_gpu = len(LOADED_BACKENDS) > 1 and torch.cuda.is_available()
    return torch.device("cuda" if has_gpu else "cpu")


def built_backends() -> list[str]:
    return [backend for backend, path in _LIBRARIES.items() if path.exists()]


def handle_of(backend: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_LIBRARIES[backend]))


def targets_of(backend: str) -> str:
    """The GPU targets of a loaded library, or the instruction set in use on the CPU."""
    function = handle_of(backend).torch_ck_targets
    function.restype = ctypes.c_char_p
    return function().decode()
