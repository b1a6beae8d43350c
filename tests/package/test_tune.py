"""`torch-ck tune`, its file, and how the planner follows it."""

import json
import os
import re
import subprocess
import sys

import pytest
from problems import Case

import torch_ck
from torch_ck._cli import main, tune
from torch_ck._ops import tuning
from torch_ck._ops.tuning import Winner
from torch_ck._tune import search

CARD = "gfx942/304"


@pytest.fixture(autouse=True)
def untuned_afterwards():
    yield
    tuning.use()


def choice(target="gfx942", **changes):
    case = Case(m=12, n=256, k=2048, a="e4m3fnuz", b="e4m3fnuz").but(**changes)
    return torch_ck.explain(**case.build("cpu").arguments(), target=target)


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    tuning.write(path, CARD, [Winner(16, 256, 2048, 13, choice().kernel)])
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    return path


def test_a_winner_serves_the_calls_that_it_was_measured_for_and_no_others(file):
    others = [
        *({"m": m} for m in (8, 17)),
        {"n": 272},
        {"k": 2176},
        {"split_k": 2},
        {"batch_invariant": True},
        {"a": "int8", "b": "int8"},
        {"target": "gfx950"},
    ]
    before = [choice(**changes) for changes in others]
    assert choice().split_k != 13
    tuning.use_named_file()
    assert [choice(m=m).split_k for m in (9, 12, 16)] == [13] * 3
    assert [choice(**changes) for changes in others] == before


def test_on_an_h100_a_winner_takes_the_place_of_the_skinny_kernel(tmp_path, monkeypatch):
    call = {"target": "sm_90", "a": "bf16", "a_block": None, "b": "int4", "b_block": (1, 128)}
    assert choice(**call).kernel.startswith("skinny")
    path = tmp_path / "tuning.json"
    tuning.write(path, "sm_90/132", [Winner(16, 256, 2048, 4, "w4-bf16/decode")])
    monkeypatch.setenv(tuning.VARIABLE, str(path))
    tuning.use_named_file()
    assert choice(**call) == ("tile", "w4-bf16/decode", 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_reads_the_same(file, encoding):
    expected = tuning.read(file)
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert tuning.read(file) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"build": "0123"}, "kernels of build 0123"),
        ({"card": "gfx1030/40"}, "names the card 'gfx1030/40'"),
        ({"winners": [{"m": 1}]}, "is no file of `torch-ck tune`"),
        ({"winners": [Winner(1, 8, 128, 1, "fp7/large")._asdict()]}, "cannot run"),
        ({"winners": [Winner(2**32, 8, 128, 1, "general/medium")._asdict()]}, "cannot run"),
        ({"winners": [Winner(1, 8, 128, 2, "general/medium")._asdict()]}, "cannot run"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(file, change, message):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ImportError, match=f"TORCH_CK_TUNING cannot be used: .*{message}"):
        tuning.use_named_file()


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_import_reads_the_variable(tmp_path):
    done = python("-c", "import torch_ck", TORCH_CK_TUNING=str(tmp_path / "absent.json"))
    assert "ImportError: TORCH_CK_TUNING cannot be used" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "--shapes or --model"), (["--shapes=64x256", "--gpu=99"], "there is no GPU 99")],
)
def test_nothing_to_tune_is_an_error(options, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["tune", str(tmp_path / "tuning.json"), *options])
    assert not list(tmp_path.iterdir())


def test_every_split_that_shortens_a_slice_is_tried():
    assert search.splits(1, 4096, 7168) == [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 19, 28, 56]
    assert search.splits(1024, 4096, 7168) == [1, 2, 3]
    assert search.splits(1, 8, 100) == search.splits(8192, 8192, 7168) == [1]


@pytest.mark.slow
def test_a_models_shapes_come_from_its_configuration(tmp_path):
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tune._model_shapes(str(tmp_path)) == [(192, 64), (64, 64), (256, 64), (64, 256)]


@pytest.mark.slow
def test_tuning_on_a_gpu(cuda, tmp_path):
    path = tmp_path / "tuning.json"
    options = ["--shapes=512x2048", "--m", "3", "200", "--scheme=int8-row"]
    done = python("-m", "torch_ck", "tune", path, *options, TORCH_CK_ENGINE="tile")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("best of") == 2
    assert "bfloat16 failed" not in done.stdout
    card, _ = tuning.read(path)
    assert "failed" not in done.stdout or card.startswith(("sm_80", "gfx90a", "gfx11"))  # no FP8
    assert card in done.stdout
    assert done.stdout.count("_scaled_mm") == 2
    lines = [line.split() for line in (tmp_path / "tuning.json.timings").read_text().splitlines()]
    assert len(lines) == sum(map(int, re.findall(r"best of (\d+)", done.stdout)))
    for m, n, k, kernel, split, microseconds in lines:
        assert (m, n, k) in {("3", "512", "2048"), ("200", "512", "2048")}
        assert kernel in tuning.kernels_of(card)
        assert int(split) in search.splits(int(m), 512, 2048)
        assert float(microseconds) > 0
