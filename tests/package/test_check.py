"""`torch-ck check` passes where the ops are right, and only there."""

import pytest
import torch

import torch_ck
from torch_ck._cli import info, main


@pytest.mark.slow
def test_everything_passes(device, capsys):
    main(["check", "--device", device])
    report = capsys.readouterr().out
    assert f"torch_ck {torch_ck.__version__}, PyTorch {torch.__version__}" in report
    assert "All passed" in report


@pytest.mark.parametrize(
    ("function", "result", "case"),
    [
        ("quant_gemm", None, "quant_gemm int8 rows, 1x"),
        ("grouped_quant_gemm", None, "grouped_quant_gemm mxfp4, plain"),
        ("quant_gemm_list", 1, "quant_gemm_list bf16 x int4"),
        ("quantize", 0, "quantize float8_e5m2 in blocks of (1, 128)"),
        ("quantize", 1, "quantize int8 in blocks of (128, 128)"),
        ("quant_moe", None, "quant_moe"),
        ("mhc_pre", 1, "mhc 9x2x100 in float16"),
        ("mhc_post", None, "mhc 9x2x100 in float16"),
    ],
)
def test_one_wrong_element_fails(function, result, case, monkeypatch, capsys):
    right = getattr(torch_ck, function)

    def wrong(*arguments, **options):
        results = right(*arguments, **options)
        tensor = results if result is None else results[result]
        tensor.view(torch.uint8).view(-1)[tensor.element_size() - 1] ^= 0x40
        return results

    monkeypatch.setattr(torch_ck, function, wrong)
    with pytest.raises(SystemExit) as ending:
        main(["check", "--device=cpu", "--only", case])
    assert ending.value.code == 1
    report = capsys.readouterr().out
    assert f"FAILED {case}" in report
    assert ": 1 of " in report


@pytest.mark.parametrize(
    ("option", "message"),
    [("--device=cuda:99", "expected cpu"), ("--only=fp7", "no case's name contains 'fp7'")],
)
def test_nothing_to_check_is_an_error(option, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", option])


def test_a_gpu_that_pytorch_cannot_see_is_a_failure(monkeypatch, capsys):
    monkeypatch.setattr(info, "why_no_gpu", lambda: "Install a ROCm build.")
    with pytest.raises(SystemExit):
        main(["check", "--only=mhc 9x"])
    assert "FAILED to find a GPU. Install a ROCm build." in capsys.readouterr().out
