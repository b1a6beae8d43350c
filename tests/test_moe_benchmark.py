"""The mixtures' benchmark runs from end to end, and its check can fail. No time is judged."""

import importlib
from pathlib import Path

import pytest

import torch_ck

SMALL = ["--mixtures", "small", "--tokens", "3", "--device", "cpu"]


@pytest.fixture(params=["fp8-block", "nvfp4"])
def benchmark_script(monkeypatch, request):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    script = importlib.import_module("moe")
    monkeypatch.setitem(script.MIXTURES, "small", script.Mixture(request.param, 4, 2, 256, 128))
    return script


def test_it_is_timed_against_a_peers_file(benchmark_script, capsys, tmp_path):
    peers = tmp_path / "peers.csv"
    peers.write_text("\ufeffsmall,3,50\r\n\r\n", "utf-8")
    benchmark_script.main([*SMALL, "--skewed", "--peers", str(peers)])
    assert "3 tokens: mean" in capsys.readouterr().out


def test_one_wrong_element_fails_the_run(benchmark_script, monkeypatch):
    def faulty(*arguments, right=torch_ck.quant_moe, **keywords):
        result = right(*arguments, **keywords)
        result[-1, -1] += 0.25
        return result

    monkeypatch.setattr(torch_ck, "quant_moe", faulty)
    with pytest.raises(SystemExit, match="a wrong result"):
        benchmark_script.main(SMALL)
