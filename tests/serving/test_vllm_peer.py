"""The mixtures' benchmark gives vLLM's layer the weights that it gives `quant_moe`."""

import importlib
from pathlib import Path

import pytest
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins


@pytest.mark.parametrize("scheme", ["fp8-block", "int4-group", "mxfp4"])
def test_the_peers_layer_is_right(monkeypatch, capsys, scheme):
    load_general_plugins()  # so that the layer also runs without a GPU
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    script = importlib.import_module("moe")
    monkeypatch.setitem(script.MIXTURES, "small", script.Mixture(scheme, 4, 2, 256, 128))
    device = current_platform.device_type
    script.main(["--mixtures", "small", "--tokens", "3", "--device", device, "--vllm", "auto"])
    assert "3 tokens: mean" in capsys.readouterr().out
