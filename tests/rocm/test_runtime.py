"""Runs the unchanged HIP library under the real HIP runtime, on a GPU or on AMD's emulator.

It needs a CPU-only PyTorch, beside which stand_in.py plays the ROCm backend.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from torch_ck._ops import library

HERE = Path(__file__).parent
EMULATOR = os.environ.get("TORCH_CK_ROCJITSU")
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
CONFIGS = {"gfx942": "gfx942_cdna3_kmd", "gfx950": "gfx950_cdna4_kmd", "gfx1201": "gfx1201_r9700"}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(library.GPU_BACKEND is not None, reason="needs a CPU-only PyTorch"),
    pytest.mark.skipif("hip" not in library.built_backends(), reason="needs the HIP library"),
]


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    path = tmp_path_factory.mktemp("stand_in") / "backend.so"
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", "-o", path]
    command += [f"-I{folder}" for folder in (*cpp_extension.include_paths(), rocm / "include")]
    for folder in (*cpp_extension.library_paths(), rocm / "lib"):
        command += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run(
        [*command, HERE / "backend.cpp", "-ltorch_cpu", "-lc10", "-lamdhip64"], check=True
    )
    return path


@pytest.fixture(scope="module")
def report(backend):
    """What `torch-ck info` says, which needs no GPU."""
    command = [sys.executable, HERE / "stand_in.py", backend, "torch_ck", "info"]
    text = subprocess.check_output(command, env=ENVIRONMENT, text=True)
    assert "hip     gfx" in text, text
    return text


def two_small_gpus(target):
    """The emulator's own description, but with two CUs on each die to do the work."""
    file = Path(EMULATOR, "share/rocjitsu/configs", f"{CONFIGS[target]}.json")
    config = json.loads(file.read_text())
    config["vm"]["gpu"]["num_gpus"] = 2
    topology = config["topology"]
    die = next(part for part in topology["root"]["children"] if part["type"] == "xcd")
    engine = next(part for part in die["children"] if part["type"] == "shader_engine")
    engine["name"], engine["children"][0]["name"] = "se[0:1]", "cu[0:2]"
    for link in topology["links"]:
        for span in link["for_ranges"]:
            span["end"] = {"j": 1, "k": 2}.get(span["var_name"], span["end"])
    return config


@pytest.fixture(params=CONFIGS if EMULATOR else ["present"])
def run(request, backend, report, tmp_path):
    """Runs a module on a GPU, and returns its exit status and its output."""
    if not EMULATOR and not Path("/dev/kfd").exists():
        pytest.skip("needs an AMD GPU, or TORCH_CK_ROCJITSU naming the emulator's install folder")
    prefix, environment = [], dict(ENVIRONMENT)
    if EMULATOR:
        if request.param not in report:
            pytest.skip(f"the HIP library was not built for {request.param}")
        config = tmp_path / "gpus.json"
        config.write_text(json.dumps(two_small_gpus(request.param)))
        prefix = [Path(EMULATOR, "bin/rocjitsu"), "--config", config, "--"]
        environment |= {"ROCJITSU_RUNTIME_DIR": str(tmp_path), "EXPECTED_TARGET": request.param}

    def run(*module, **variables):
        done = subprocess.run(
            [*prefix, sys.executable, HERE / "stand_in.py", backend, *module],
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        return done.returncode, done.stdout

    return run


def test_the_library_loads_and_binds_to_the_runtime_in_use(report):
    pytorchs, ours = re.findall(r"HIP \d.* from .*libamdhip64.*", report)
    assert pytorchs == ours


def test_the_ops(run):
    status, output = run("pytest", "--quiet", HERE / "on_device.py")
    assert status == 0
    assert "skipped" not in output or not EMULATOR


def test_the_check_command(run):
    # An emulator would take hours over the largest products.
    small = [
        "quantize",
        "x672",
        "5x208",
        "into out",
        "(1, 0, 3",
        "list",
        "moe",
        "mhc",
        "Linear",
        "graphs",
    ]
    status, output = run("torch_ck", "check", "--device=cuda:0", "--only", *small)
    assert status == 0
    assert "streams and graphs  2 of 2 passed" in output


@pytest.mark.skipif(not EMULATOR, reason="needs two GPUs whose order is known")
@pytest.mark.parametrize("run", ["gfx1201"], indirect=True)
def test_a_gpu_without_code_does_not_hinder_the_next(run):
    # The driver's node 1 is the first GPU. The runtime lets it pass for another of its generation.
    status, output = run("torch_ck", "check", "--only=mhc 9x", HSA_OVERRIDE_GFX_VERSION_1="12.0.0")
    _, _, first, second = output.split("Checking ")
    assert "GPU 0 is a gfx1200; reinstall it from source with PYTORCH_ROCM_ARCH=gfx1200" in first
    assert "2 of 2 passed" in second
    assert status == 1


def test_the_tune_command(run, tmp_path):
    path = tmp_path / "tuning.json"
    status, output = run("torch_ck", "tune", path, "--shapes=64x256", "--m=3", "--rotate-mb=0")
    assert status == 0
    assert int(re.search(r"best of (\d+)", output)[1]) >= 4

    saved = json.loads(path.read_text())
    saved["card"] += "0"
    path.write_text(json.dumps(saved))
    only = ["--device=cuda", "--only=int8 rows, 1x"]
    status, output = run("torch_ck", "check", *only, TORCH_CK_TUNING=str(path))
    assert status == 1
    assert f"TORCH_CK_TUNING is for a {saved['card']}" in output
