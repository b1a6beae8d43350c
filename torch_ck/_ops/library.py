"""Loads the compiled libraries that match the installed PyTorch."""

import ctypes
import filecmp
import sys
import warnings
from pathlib import Path

import torch

from torch_ck._compat.pytorch import TORCH_VERSION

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
        f"torch_ck needs PyTorch 2.10 or later and found {torch.__version__}. "
        "Run `pip install --upgrade 'torch>=2.10'`."
    )

_BUILT = _built_package()
_LIBRARIES = {backend: _path_of(backend, _BUILT) for backend in ("cpu", "cuda", "hip")}


def _load() -> list[str]:
    torch.ops.load_library(_LIBRARIES["cpu"])  # holds the schemas, so it comes first
    gpu = "hip" if torch.version.hip else "cuda" if torch.version.cuda else None
    if gpu is None or not _LIBRARIES[gpu].exists():
        return ["cpu"]
    try:
        torch.ops.load_library(_LIBRARIES[gpu])
    except OSError as error:
        reason = error.__cause__ or error
        warnings.warn(f"torch_ck runs on the CPU only: {reason}", stacklevel=2)
        return ["cpu"]
    return ["cpu", gpu]


LOADED_BACKENDS = _load()


def default_device() -> torch.device:
    has_gpu = len(LOADED_BACKENDS) > 1 and torch.cuda.is_available()
    return torch.device("cuda" if has_gpu else "cpu")


def built_backends() -> list[str]:
    return [backend for backend, path in _LIBRARIES.items() if path.exists()]


def targets_of(backend: str) -> str:
    """The GPU targets of a loaded library, or the instruction set in use on the CPU."""
    function = ctypes.CDLL(str(_LIBRARIES[backend])).torch_ck_targets
    function.restype = ctypes.c_char_p
    return function().decode()
