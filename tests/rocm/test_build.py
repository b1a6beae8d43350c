"""What the build makes of a machine, shown on mock installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))
from build_tools import machine  # noqa: E402
from build_tools.targets import choose_targets  # noqa: E402


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def write_script(path, code):
    write(path, f"#!{sys.executable}\nimport sys\n{code}\n")


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HSA_OVERRIDE", "ROCM_", "HIPCXX", "PYTORCH_ROCM", "TORCH_CUDA_ARCH")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(machine, "KFD_NODES", tmp_path / "nodes")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    for program in ("rocminfo", "nvidia-smi"):
        write(tmp_path / "bin" / program, "#!/bin/sh\nexit 1\n")


def plug_in(*versions):
    for node, version in enumerate([0, *versions]):  # the first is the CPU
        write(machine.KFD_NODES / str(node) / "properties", f"gfx_target_version {version}\n")


def targets(vendor):
    return choose_targets(for_rocm=False)[vendor].names


def test_the_cards_present_are_built_for_less_an_integrated_one(capsys):
    plug_in(100306, 120001, 90010, 90402, 90402)
    (machine.KFD_NODES / "9").mkdir()  # a card that the container may not read
    assert targets("HIP") == ["gfx1201", "gfx90a", "gfx942"]
    assert "leaving out gfx1036" in capsys.readouterr().err


def test_the_build_follows_an_override_of_the_target(monkeypatch):
    plug_in(110003, 110002)
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert targets("HIP") == ["gfx1100"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION_2", "9.0.10")
    assert targets("HIP") == ["gfx1100", "gfx90a"]
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "gfx1100")
    with pytest.raises(SystemExit, match=r"expected a version such as 11\.0\.0"):
        targets("HIP")


@pytest.mark.parametrize(
    ("vendor", "variable", "preset", "kept", "left_out"),
    [
        (
            "HIP",
            "PYTORCH_ROCM_ARCH",
            "gfx908;gfx90a;gfx942:xnack-;gfx1030;gfx942",
            ["gfx90a", "gfx942"],
            "gfx908, gfx1030",
        ),
        ("CUDA", "TORCH_CUDA_ARCH_LIST", "7.5 8.0 9.0 12.0+PTX", ["80", "90a", "120"], "7.5"),
    ],
)
def test_a_containers_preset_targets(vendor, variable, preset, kept, left_out, monkeypatch, capsys):
    monkeypatch.setenv(variable, preset)
    assert targets(vendor) == kept
    assert f"leaving out {left_out};" in capsys.readouterr().err
    monkeypatch.setenv(variable, left_out)
    with pytest.raises(SystemExit, match=f"{variable} names only {left_out};"):
        targets(vendor)
    monkeypatch.setenv(variable, "")
    assert targets(vendor) == []


def test_a_rocm_pytorch_needs_a_target_and_ignores_cudas(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    plug_in(100300)
    with pytest.raises(SystemExit, match="Name your target, as in PYTORCH_ROCM_ARCH=gfx942"):
        choose_targets(for_rocm=True)
    for names in ([], ["gfx942"]):
        monkeypatch.setenv("PYTORCH_ROCM_ARCH", "".join(names))
        chosen = choose_targets(for_rocm=True)
        assert (chosen["HIP"].names, chosen["CUDA"].names) == (names, [])


def test_an_integrated_amd_gpu_is_given_up_before_an_nvidia_card():
    assert list(choose_targets(for_rocm=False)) == ["HIP", "CUDA"]


def test_python_scripts_of_rocm_run_under_pips_isolation(tmp_path, monkeypatch):
    # Like pip's, this hook takes the environment's packages out of sight.
    hook = tmp_path / "pip-build-env-x" / "site" / "sitecustomize.py"
    write(hook, "import sys; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]")
    monkeypatch.setenv("PYTHONPATH", str(hook.parent))
    write_script(tmp_path / "bin/rocm-sdk", "import pluggy; print('/rocm')")
    write_script(tmp_path / "bin/rocminfo", "import pluggy; print('  Name:     gfx1201')")
    assert subprocess.run(["rocm-sdk"], capture_output=True).returncode != 0
    assert machine.rocm_from_pip() == "/rocm"
    assert targets("HIP") == ["gfx1201"]


class Install:
    """A copy of the source beside a mock ROCm PyTorch, with mock toolchains on request."""

    def __init__(self, folder):
        self.folder, self.source = folder, folder / "source"
        for name in ("build_tools", "cmake", "torch_ck"):
            shutil.copytree(ROOT / name, self.source / name, ignore=shutil.ignore_patterns("*.so"))
        for name in ("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml", "setup.py"):
            shutil.copy(ROOT / name, self.source)
        self.pytorch("2.10.0")

    def pytorch(self, version, shim="torch_string_c_str"):
        site = self.folder / "site"
        shutil.rmtree(site, ignore_errors=True)
        write(site / "torch/__init__.py", "")
        write(site / "torch/version.py", f"__version__ = '{version}'\nhip: str = '99.1.2'\n")
        write(site / "torch/include/torch/csrc/stable/c/shim.h", shim)
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        write(site / f"torch-{version}.dist-info/METADATA", metadata)

    def rocm(self, major):
        root = self.folder / f"rocm-{major}"
        write(root / "lib/cmake/hip-lang/hip-lang-config.cmake", "")
        write(root / "include/hip/hip_runtime_api.h", "")
        write(root / "include/hip/hip_version.h", f"#define HIP_VERSION_MAJOR {major}\n")
        return root

    def python(self, *arguments, **variables):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.source,
            env=os.environ | {"PYTHONPATH": str(self.folder / "site")} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, " ".join(done.stdout.split())

    def refusal(self, **variables):
        status, output = self.python(
            "setup.py", "build_ext", PYTORCH_ROCM_ARCH="gfx942", **variables
        )
        assert status != 0
        return output


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


@pytest.mark.slow
def test_pip_never_replaces_the_users_pytorch(install):
    pip = ["-m", "pip", "install", "--dry-run", "--no-index", "--no-build-isolation", "."]
    install.pytorch("2.10.0a0+git1234")
    status, output = install.python(*pip)
    assert (status, output.partition("Would install ")[2].count("torch")) == (0, 1), output
    for version in ("2.9.1+rocm6.4", "2.10.0a0+early"):
        install.pytorch(version, shim="")
        status, output = install.python(*pip)
        assert status != 0
        assert f"found {version}" in output
        assert "Install a newer ROCm build" in output


@pytest.mark.slow
def test_rocm_from_pip_without_its_development_files(install, tmp_path):
    write_script(tmp_path / "bin/rocm-sdk", "sys.exit('no devel package')")
    assert "install rocm[devel]" in install.refusal()


@pytest.mark.slow
def test_another_major_version_is_refused_and_then_forgotten(install, tmp_path):
    write_script(tmp_path / "bin/rocm-sdk", f"print({str(install.rocm(6))!r})")
    output = install.refusal()
    assert f"PyTorch uses HIP 99.1.2, but {tmp_path}/rocm-6 holds HIP 6" in output
    assert "Set PYTORCH_ROCM_ARCH to nothing" in output
    output = install.refusal(ROCM_PATH=str(install.rocm(99)), HIPCXX="true")
    assert "true is no Clang" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compile_error", "message"),
    [
        ("posix_spawn failed", "call clang-tools-19 llvm-19 libclang-rt-19-dev or"),
        ("unsupported HIP gpu architecture: gfx942", "version 19, does not know gfx942"),
    ],
)
def test_a_clang_that_will_not_do_is_explained(install, compile_error, message):
    root = install.rocm(99)
    answers = {
        "--version": "Debian clang version 19.1.7",
        "-print-prog-name=ld.lld": "/bin/ld.lld",
        "-print-prog-name=clang-offload-bundler": "clang-offload-bundler",
        "-print-prog-name=llvm-objcopy": "llvm-objcopy",
        "-print-libgcc-file-name": "/nowhere/libclang_rt.builtins.a",
    }
    code = f"print({answers}.get(sys.argv[1]) or sys.exit({compile_error!r}))"
    write_script(root / "llvm/bin/clang++", code)
    assert message in install.refusal(ROCM_PATH=str(root))
