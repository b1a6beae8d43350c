"""Finds the user's PyTorch, GPUs and ROCm, also from inside pip's isolated build."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def _user_environment() -> dict[str, str]:
    """Undoes pip's isolation, under which no Python script finds the user's packages."""
    environment = dict(os.environ)
    if "pip-build-env-" in environment.get("PYTHONPATH", ""):
        del environment["PYTHONPATH"]
        environment.pop("PYTHONNOUSERSITE", None)
    return environment


def find_program(name: str) -> str | None:
    """Also looks beside Python, since its environment need not be activated."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def output_of(program: str, *arguments: str) -> str:
    """Returns what a command prints, or nothing if it is missing or fails."""
    command = [find_program(program) or program, *arguments]
    try:
        run = subprocess.run(command, capture_output=True, text=True, env=_user_environment())
    except OSError:
        return ""
    return run.stdout.strip() if run.returncode == 0 else ""


@dataclass(frozen=True)
class PyTorch:
    package: Path
    version: str
    hip: str | None

    @property
    def root(self) -> Path | None:
        """The folder with include/ and lib/, if the headers have the stable ABI of 2.10."""
        # conda keeps the headers at the root of the environment.
        for folder in (self.package, *self.package.parents):
            shim = folder / "include/torch/csrc/stable/c/shim.h"
            # Early snapshots, which also call themselves 2.10.0a0, have the file but no strings.
            if shim.exists():
                return folder if "torch_string_c_str" in shim.read_text() else None
        return None


def find_torch() -> PyTorch | None:
    """Reads PyTorch's files, since importing it is slow and may need a driver."""
    probe = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    spec = find_spec("torch")
    origin = spec.origin if spec else output_of(sys.executable, "-c", probe)
    if not origin:
        return None
    package = Path(origin).parent
    text = (package / "version.py").read_text()
    fields = dict(re.findall(r"^(\w+)\b.*= ['\"](.+)['\"]$", text, re.MULTILINE))
    return PyTorch(package, fields["__version__"], fields.get("hip"))


def nvidia_gpus() -> list[str]:
    return output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()


def _kfd_target(node: Path) -> str | None:
    try:
        found = re.search(r"gfx_target_version ([1-9]\d*)", (node / "properties").read_text())
    except OSError:  # a container lists cards whose properties it may not read
        return None
    if not found:
        return None
    number = int(found[1])
    major, minor, stepping = number // 10000, number // 100 % 100, number % 100
    # The runtime lets these rename a card, and then loads code for the new name alone.
    for variable in (f"HSA_OVERRIDE_GFX_VERSION_{node.name}", "HSA_OVERRIDE_GFX_VERSION"):
        if override := os.environ.get(variable):
            if not re.fullmatch(r"\d+\.\d+\.\d+", override):
                sys.exit(f"torch_ck: {variable} is {override!r}; expected a version such as 11.0.0")
            major, minor, stepping = map(int, override.split("."))
            break
    return f"gfx{major}{minor:x}{stepping:x}"


def amd_gpus() -> list[str]:
    """Asks the driver, since the PyTorch of an isolated build may know nothing of ROCm."""
    names = [name for node in sorted(KFD_NODES.glob("*")) if (name := _kfd_target(node))]
    # WSL has no such files.
    return names or re.findall(r"Name: +(gfx\w+)", output_of("rocminfo"))


def rocm_from_pip() -> str | None:
    """Its folder; nothing if it lacks the development files; None if there is no such ROCm."""
    return output_of("rocm-sdk", "path", "--root") if find_program("rocm-sdk") else None
