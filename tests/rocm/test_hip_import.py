"""The import and `torch-ck info` beside mock HIP runtimes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ck
from torch_ck._cli import info
from torch_ck._ops import library

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="a real runtime is in the way")

BINDING = """
int hipModuleLaunchKernel(void);
int torch_ck_hip_version(void) { return VERSION; }
void* torch_ck_hip_address(void) { return hipModuleLaunchKernel; }
const char* torch_ck_targets(void) { return "gfx942"; }
"""


def compile_library(path, source, *flags):
    path.parent.mkdir(exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone", *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def runtime(path):
    return compile_library(path, "int hipModuleLaunchKernel(void) { return 0; }")


@pytest.fixture
def python(tmp_path):
    """Runs Python with a PyTorch on HIP 7.1, and a torch_ck built as the arguments say."""
    package = tmp_path / "torch_ck"
    shutil.copytree(Path(torch_ck.__file__).parent, package, ignore=shutil.ignore_patterns("*.so"))
    (package / "libtorch_ck_cpu.so").symlink_to(library._LIBRARIES["cpu"])
    pytorchs = runtime(tmp_path / "pytorch/libamdhip64.so")
    (tmp_path / "sitecustomize.py").write_text(
        f"import ctypes, torch; ctypes.CDLL({str(pytorchs)!r}); torch.version.hip = '7.1.5'"
    )

    def run(*arguments, version, own_runtime=None):
        linked = runtime(tmp_path / "opt/libamdhip64.so.7") if own_runtime else pytorchs
        compile_library(package / "libtorch_ck_hip.so", BINDING, f"-DVERSION={version}", linked)
        if own_runtime == "missing":
            linked.unlink()
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "own_runtime", "fault"),
    [
        (70200003, None, None),
        (60400003, None, "uses HIP 6.4.3 from {}/pytorch/libamdhip64.so"),
        (70100005, "present", "uses HIP 7.1.5 from {}/opt/libamdhip64.so.7"),
        (70100005, "missing", "does not load: {}/opt/libamdhip64.so.7"),
    ],
)
def test_the_import_needs_pytorchs_own_runtime(python, tmp_path, version, own_runtime, fault):
    done = python("-c", "import torch_ck", version=version, own_runtime=own_runtime)
    assert (done.returncode == 0) == (fault is None), done.stderr
    if fault:
        assert f"which uses HIP 7.1.5 from {tmp_path}/pytorch/libamdhip64.so:" in done.stderr
        assert fault.format(tmp_path) in done.stderr


@pytest.mark.slow
def test_info_shows_both_runtimes_and_other_commands_refuse(python, tmp_path):
    mismatch = {"version": 60400003, "own_runtime": "present"}
    report = python("-m", "torch_ck", "info", **mismatch).stdout
    assert "hip     not usable" in report
    assert f"PyTorch  HIP 7.1.5 from {tmp_path}/pytorch/libamdhip64.so\n" in report
    assert f"torch_ck HIP 6.4.3 from {tmp_path}/opt/libamdhip64.so.7\n" in report
    refusal = python("-m", "torch_ck", "demo", **mismatch).stderr
    assert "torch-ck: torch_ck does not match this PyTorch" in refusal


@pytest.mark.parametrize(
    ("backend", "nodes", "hidden", "advice"),
    [
        (None, [], False, None),
        ("cuda", ["kfd"], False, "this PyTorch is not for ROCm"),
        (None, ["nvidiactl"], False, "Install a CUDA build"),
        ("hip", [], False, "--device=/dev/kfd"),
        ("hip", ["kfd"], True, "Check HIP_VISIBLE_DEVICES"),
        ("hip", ["kfd"], False, "Join the group"),
        ("hip", ["dxg"], False, "rocminfo"),
    ],
)
def test_info_explains_an_unseen_gpu(backend, nodes, hidden, advice, tmp_path, monkeypatch):
    for node in nodes:
        (tmp_path / node).touch()
    monkeypatch.setattr(info, "_DEV", tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(os, "environ", {"HIP_VISIBLE_DEVICES": ""} if hidden else {})
    monkeypatch.setattr(library, "GPU_BACKEND", backend)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in ("hip", "cuda"):
        monkeypatch.setattr(torch.version, name, "7.1" if name == backend else None)
    reason = info.why_no_gpu()
    assert reason is None if advice is None else advice in reason
