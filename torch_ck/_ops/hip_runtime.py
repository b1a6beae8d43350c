"""Which HIP runtime PyTorch and torch_ck each use. Streams and memory mean nothing to another."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Runtime:
    version: str  # of the headers that its user was compiled with
    file: str | None

    @property
    def major(self) -> str:
        return self.version.partition(".")[0]

    def __str__(self) -> str:
        return f"HIP {self.version} from {self.file or 'an unknown file'}"


def _mapped_files() -> dict[range, str]:
    files = {}
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        span, *_, file = line.split(maxsplit=5)
        files[range(*(int(end, 16) for end in span.split("-")))] = file
    return files


def of_pytorch() -> Runtime:
    """Ask before torch_ck's library loads, which may bring a second one."""
    files = (file for file in _mapped_files().values() if "/libamdhip64" in file)
    return Runtime(str(torch.version.hip), next(files, None))


def of_library(path: Path) -> Runtime:
    library = ctypes.CDLL(str(path))
    library.torch_ck_hip_address.restype = ctypes.c_void_p
    address, number = library.torch_ck_hip_address(), library.torch_ck_hip_version()
    file = next(file for span, file in _mapped_files().items() if address in span)
    return Runtime(f"{number // 10**7}.{number // 10**5 % 100}.{number % 10**5}", file)


def agree(ours: Runtime, pytorch: Runtime) -> bool:
    return ours.major == pytorch.major and pytorch.file in (None, ours.file)
