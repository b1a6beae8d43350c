"""The mHC benchmark runs from end to end, and its check can fail. No time is judged."""

import importlib
from pathlib import Path

import pytest

import torch_ck

SMALL = ["--widths", "32", "--tokens", "3", "--rotate-mb", "0", "--rounds", "1"]
SMALL += ["--backend", "eager", "--device", "cpu"]


@pytest.fixture
def benchmark_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("mhc")


@pytest.mark.slow
@pytest.mark.parametrize("words", [["pre"], ["post", "--parallel"]], ids=str)
def test_each_op_is_timed(benchmark_script, capsys, words):
    assert benchmark_script.main(["--ops", *words, *SMALL]) == 0
    assert f"mhc_{words[0]}" in capsys.readouterr().out


@pytest.mark.slow
def test_one_wrong_element_fails_the_run(benchmark_script, monkeypatch):
    def faulty(*arguments, right=torch_ck.mhc_pre):
        results = right(*arguments)
        results[1][-1, -1, -1] += 0.02
        return results

    monkeypatch.setattr(torch_ck, "mhc_pre", faulty)
    with pytest.raises(RuntimeError, match="torch_ck exceeds the error bound"):
        benchmark_script.main(SMALL)
