import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_ck
from torch_ck._cli import main

pytestmark = pytest.mark.slow

PACKAGE = Path(torch_ck.__file__).parent


def error_of(script, folder):
    run = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    return run.stderr


def test_an_unbuilt_checkout_uses_only_a_copy_that_was_installed_from_it(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torch_ck", ignore=shutil.ignore_patterns("*.so"))
    script = f"""
import sys; sys.path.append({str(PACKAGE.parent)!r})
import torch, torch_ck
ones = torch.ones(1, 32, dtype=torch.int8)
sys.exit(f"{{torch_ck.__file__}} gives {{torch_ck.quant_gemm(ones, ones).item()}}")
"""
    assert f"{tmp_path}/torch_ck/__init__.py gives 32.0" in error_of(script, tmp_path)
    with (tmp_path / "torch_ck" / "layouts.py").open("a") as module:
        module.write("# edited\n")
    assert f"checkout in {tmp_path} shadows a different torch_ck" in error_of(script, tmp_path)


def test_an_old_pytorch_is_told_to_upgrade(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.9.1+rocm6.4'")
    script = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); import torch_ck"
    assert "needs PyTorch 2.10 or later and found 2.9.1" in error_of(script, tmp_path)


def test_info_lists_the_device(device, capsys):
    main(["info"])
    text = capsys.readouterr().out
    assert f"torch_ck {torch_ck.__version__}" in text
    assert ("threads" if device == "cpu" else "ready") in text
