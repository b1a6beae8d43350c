"""Chooses the GPU targets and has CMake build one library for each backend."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).parent.resolve()
BUILD = SOURCE / "build" / "cmake"


def say(message: str) -> None:
    print(f"torch_ck: {message}", file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """Returns what a command prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def find_torch() -> Path | None:
    """Returns the folder with the include/ and lib/ of a PyTorch that has the stable ABI."""
    spec = find_spec("torch")
    # pip hides the user's packages through environment variables, which -E ignores.
    probe = "from importlib.util import find_spec; print(find_spec('torch').origin)"
    origin = spec.origin if spec else output_of(sys.executable, "-E", "-c", probe)
    # conda keeps the headers at the root of the environment.
    for folder in Path(origin).parents if origin else ():
        if (folder / "include/torch/csrc/stable/c/shim.h").exists():
            return folder
    return None


def nvidia_gpus() -> list[str]:
    return output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()


def amd_gpus() -> list[str]:
    """Asks the driver, since the PyTorch of an isolated build may know nothing of ROCm."""
    nodes = Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties")
    # A container lists cards whose properties it may not read, so `cat` may fail.
    properties = "\n".join(output_of("cat", str(node)) for node in nodes)
    versions = map(int, re.findall(r"gfx_target_version ([1-9]\d*)", properties))
    names = [f"gfx{v // 10000}{v // 100 % 100:x}{v % 100:x}" for v in versions]
    # WSL has no such files.
    return names or re.findall(r"Name: +(gfx\w+)", output_of("rocminfo"))


def cuda_target(name: str) -> str | None:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)
    if not match or int(match[1]) < 8:
        return None
    target = "".join(match.group(1, 2, 3))
    return "90a" if target == "90" else target  # wgmma exists only on sm_90a


def hip_target(name: str) -> str | None:
    match = re.fullmatch(r"(gfx(90a|942|950|11[05]\d|120[01]|1250))(:.*)?", name)
    return match[1] if match else None


@dataclass
class Targets:
    """One vendor's targets: those that `variable` names if it is set, else the GPUs present."""

    variable: str
    names: list[str]

    @property
    def are_named(self) -> bool:
        return self.variable in os.environ


def choose_targets() -> dict[str, Targets]:
    vendors = {
        "CUDA": ("TORCH_CUDA_ARCH_LIST", nvidia_gpus, cuda_target, "8.0 or later, such as 8.9;9.0"),
        "HIP": (
            "PYTORCH_ROCM_ARCH",
            amd_gpus,
            hip_target,
            "gfx90a, gfx942, gfx950, gfx110x, gfx115x, gfx1200, gfx1201 or gfx1250",
        ),
    }
    chosen = {}
    for language, (variable, present, target_of, expected) in vendors.items():
        targets = chosen[language] = Targets(variable, [])
        names = re.findall(r"[^;,\s]+", os.environ[variable]) if targets.are_named else present()
        for name in names:
            target = target_of(name)
            if target is None and targets.are_named:
                sys.exit(
                    f"torch_ck: {variable} names {name}; expected {expected}. "
                    "Unset it to build for the GPUs present."
                )
            if target is None:
                say(f"leaving out the GPU {name}; expected {expected}")
            elif target not in targets.names:
                targets.names.append(target)
    return chosen


def configure(torch_root: Path, chosen: dict[str, Targets]) -> bool:
    options = {"TORCH_ROOT": str(torch_root)}
    for language, targets in chosen.items():
        options[f"TORCH_CK_{language}_ARCHITECTURES"] = ";".join(targets.names)
    if chosen["CUDA"].names and "CUDACXX" not in os.environ:
        home = os.environ.get("CUDA_HOME")
        nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
        if nvcc := nvcc or shutil.which("/usr/local/cuda/bin/nvcc"):
            options["CMAKE_CUDA_COMPILER"] = nvcc
    # Named each time, because the copy that an earlier isolated build used is gone.
    options["CMAKE_MAKE_PROGRAM"] = tool("ninja")
    command = [tool("cmake"), "-S", str(SOURCE), "-B", str(BUILD), "-G", "Ninja"]
    command += [f"-D{name}={value}" for name, value in options.items()]
    return subprocess.run(command + shlex.split(os.environ.get("CMAKE_ARGS", ""))).returncode == 0


def tool(name: str) -> str:
    path = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return path or sys.exit(f"torch_ck: the build needs {name}; run `pip install {name}`")


def describe(chosen: dict[str, Targets]) -> str:
    gpus = [f"{name} ({', '.join(t.names)})" for name, t in chosen.items() if t.names]
    return " and ".join(["the CPU", *gpus]) if gpus else "the CPU alone"


class BuildLibraries(build_ext):
    def run(self) -> None:
        torch_root = find_torch()
        if torch_root is None:
            sys.exit("torch_ck: the build needs PyTorch 2.10 or later, with its headers")
        chosen = choose_targets()
        say(f"building for {describe(chosen)}")
        while not configure(torch_root, chosen):
            # A GPU that was only found need not have its toolkit installed.
            found = [t for t in chosen.values() if t.names and not t.are_named]
            if not found:
                sys.exit(f"torch_ck: cannot build for {describe(chosen)}; see CMake's error above")
            # pip hides the warning below, and nobody installs a ROCm PyTorch to use the CPU.
            if found[0] is chosen["HIP"] and (torch_root / "lib" / "libtorch_hip.so").exists():
                sys.exit(
                    f"torch_ck: cannot build for {describe(chosen)}; see CMake's error above. "
                    "Set PYTORCH_ROCM_ARCH to nothing to leave the GPU out."
                )
            say(f"WARNING: cannot build for {', '.join(found[0].names)}; see CMake's error above")
            found[0].names.clear()
            (BUILD / "CMakeCache.txt").unlink(missing_ok=True)

        jobs = self.parallel or os.environ.get("MAX_JOBS")
        self.spawn([tool("cmake"), "--build", str(BUILD), *([f"-j{jobs}"] if jobs else [])])
        package = (SOURCE if self.inplace else Path(self.build_lib).resolve()) / "torch_ck"
        for stale in package.glob("libtorch_ck_*.so"):
            stale.unlink()
        self.spawn([tool("cmake"), "--install", str(BUILD), "--prefix", str(package)])
        say(f"built for {describe(chosen)}")


class BinaryDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The libraries use no Python API.
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=BinaryDistribution,
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
    setup_requires=[] if find_torch() else ["torch>=2.10"],
)
