"""Has CMake build one library for each backend."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).parent.resolve()
BUILD = SOURCE / "build" / "cmake"
TOOLCHAIN_VARIABLES = ("CUDA_HOME", "CUDACXX", "CXX", "HIPCXX", "ROCM_HOME", "ROCM_PATH")

sys.path.insert(0, str(SOURCE))
from build_tools import machine  # noqa: E402
from build_tools.targets import Targets, choose_targets, describe, say  # noqa: E402

TORCH = machine.find_torch()
if TORCH and not TORCH.root:
    source = "ROCm build, since pip's default one is for CUDA" if TORCH.hip else "release"
    sys.exit(
        "torch_ck: the build needs PyTorch 2.10 or later, with the headers of its stable ABI, and "
        f"found {TORCH.version} in {TORCH.package}. It was left as it is. Install a newer {source}."
    )


def tool(name: str) -> str:
    path = machine.find_program(name)
    return path or sys.exit(f"torch_ck: the build needs {name}; run `pip install {name}`")


def configure(torch: machine.PyTorch, chosen: dict[str, Targets]) -> bool:
    options = {"TORCH_ROOT": str(torch.root)}
    if chosen["CUDA"].names and "CUDACXX" not in os.environ:
        home = os.environ.get("CUDA_HOME")
        nvcc = shutil.which(f"{home}/bin/nvcc" if home else "nvcc")
        if nvcc := nvcc or shutil.which("/usr/local/cuda/bin/nvcc"):
            options["CMAKE_CUDA_COMPILER"] = nvcc
    if chosen["HIP"].names:
        options["TORCH_HIP_VERSION"] = torch.hip or ""
        if (root := machine.rocm_from_pip()) is not None:
            options["TORCH_CK_PIP_ROCM"] = root or "incomplete"

    # CMake would keep the toolchain of an earlier build, or of one that failed.
    toolchain = repr([options, *map(os.environ.get, TOOLCHAIN_VARIABLES)])
    record = BUILD / "toolchain.txt"
    fresh = not record.exists() or record.read_text() != toolchain
    record.unlink(missing_ok=True)

    for language, targets in chosen.items():
        options[f"TORCH_CK_{language}_ARCHITECTURES"] = ";".join(targets.names)
    # Named each time, because the copy that an earlier isolated build used is gone.
    options["CMAKE_MAKE_PROGRAM"] = tool("ninja")
    command = [tool("cmake"), "-S", str(SOURCE), "-B", str(BUILD), "-G", "Ninja"]
    command += ["--fresh"] * fresh + [f"-D{name}={value}" for name, value in options.items()]
    if subprocess.run(command + shlex.split(os.environ.get("CMAKE_ARGS", ""))).returncode != 0:
        return False
    record.write_text(toolchain)
    return True


class BuildLibraries(build_ext):
    def run(self) -> None:
        torch = TORCH or sys.exit("torch_ck: the build needs PyTorch 2.10 or later")
        chosen = choose_targets(for_rocm=bool(torch.hip))
        say(f"building for {describe(chosen)}")
        while not configure(torch, chosen):
            gpus = [targets for targets in chosen.values() if targets.names]
            # A GPU that was only found need not have its toolkit installed.
            optional = next((targets for targets in gpus if not targets.required), None)
            if not optional:
                ways_out = (f" Set {t.variable} to nothing to leave those GPUs out." for t in gpus)
                sys.exit(
                    f"torch_ck: cannot build for {describe(chosen)}; see CMake's error above."
                    + "".join(ways_out)
                )
            say(f"WARNING: cannot build for {', '.join(optional.names)}; see CMake's error above")
            optional.names.clear()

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
    setup_requires=[] if TORCH else ["torch>=2.10"],
)
