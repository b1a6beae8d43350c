"""The benchmark scripts run from end to end, and their checks can fail. No time is judged."""

import csv
import importlib
import os
from pathlib import Path

import pytest
import torch

import torch_ck

SMALL = ["--rotate-mb", "0", "--rounds", "1", "--device", "cpu"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_every_scheme_and_mode(script, capsys):
    gemm, schemes = script("gemm"), script("workload").SCHEMES
    words = ["--shapes", "24x128", "--m", "3", "--layouts", "plain", "permute-n"]
    words += ["--schemes", *schemes, "--modes", "gemm", "between", "layer", "host"]
    assert gemm.main([*words, *SMALL]) == 0
    printed = capsys.readouterr()
    assert "failed" not in printed.err
    assert printed.out.count("of the error bound") == 4 * len(schemes)


def test_shapes_from_a_file_give_a_csv_and_a_plot(script, tmp_path):
    pytest.importorskip("matplotlib")
    shapes = tmp_path / "shapes.csv"
    shapes.write_text("N,K,groups\n32,256,1\n48,128,8\n32,256,1\n")
    words = ["--shapes", str(shapes), "--m", "1", "20", "--limits", "1", "100"]
    assert script("gemm").main([*words, "--output", str(tmp_path / "run"), *SMALL]) == 0
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert [(row["M"], row["N"], row["contender"]) for row in rows] == [
        (m, "32", name) for m in ("1", "20") for name in ("ours", "bf16", "floor")
    ]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_tile_engine_script(script, monkeypatch, capsys):
    # It sets variables, which must not reach the libraries of this process.
    monkeypatch.setattr("os.environ", dict(os.environ))
    assert script("tile_engine").main(["--shapes", "32x256", "--m", "4", *SMALL]) == 0
    assert capsys.readouterr().out.count("of the error bound") == 3


def test_one_wrong_element_fails_the_run(script, monkeypatch, capsys):
    def faulty(*arguments):
        out = torch.ops.ck.quant_gemm(*arguments)
        out[-1, -1] += 4
        return out

    monkeypatch.setattr(torch_ck, "quant_gemm", faulty)
    assert script("gemm").main(["--shapes", "32x256", "--m", "4", *SMALL]) == 1
    assert "ours failed at 4x32x256" in capsys.readouterr().err


def test_failing_peer_is_reported_and_skipped(script, monkeypatch, capsys):
    contenders = script("contenders")
    found = {"broken": lambda work: 1 / 0, "sound": contenders.bf16}
    monkeypatch.setattr(contenders, "peers", lambda scheme, device: found)
    assert script("gemm").main(["--shapes", "32x256", "--m", "4", *SMALL]) == 0
    printed = capsys.readouterr()
    assert "broken failed" in printed.err
    assert "worst against sound" in printed.out


def test_ratios_are_against_the_faster_peer_of_each_shape(script, capsys):
    report = script("report")
    times = [{"ours": 1, "x": 2, "y": 9, "bf16": 1}, {"ours": 1, "x": 32, "y": 8, "bf16": 1}]
    rows = [report.Row("s", "gemm", 7, n, 5, t, {}, 0) for n, t in enumerate(times)]
    report.print_summary(rows)
    assert "|7|4.00|8.00|8.49|1.00|2.00at0x5|" in capsys.readouterr().out.replace(" ", "")


GROUPED = ["--shapes", "32x256", "--experts", "5", "--m", "3", *SMALL]


def test_grouped(script, capsys):
    words = [
        "--schemes",
        "fp8-block",
        "fp8-tensor",
        "int4-32-zeros",
        "--list",
        "--layouts",
        "plain",
    ]
    assert script("grouped").main([*words, *GROUPED]) == 0
    printed = capsys.readouterr()
    assert "failed" not in printed.err
    assert printed.out.count("of the error bound") == 3 * 2
    assert all(name in printed.out for name in ("ours-list", "ours-plain", "bf16", "read"))


def test_experts_in_the_wrong_order_fail_the_run(script, monkeypatch, capsys):
    def faulty(a, b, *arguments):
        return torch.ops.ck.grouped_quant_gemm(a, b[[0, 1, 2, 4, 3]], *arguments)

    monkeypatch.setattr(torch_ck, "grouped_quant_gemm", faulty)
    assert script("grouped").main(["--schemes", "int8-row", *GROUPED]) == 1
    assert "times the error bound" in capsys.readouterr().err


def test_quantize(script, capsys):
    assert script("quantize").main(["--shapes", "8x256", *SMALL]) == 0
    assert capsys.readouterr().out.count("8x256") == 2


def test_formats_are_swept_on_the_cpu(script, capsys, monkeypatch):
    sweep = script("cpu_formats")
    monkeypatch.setattr(script("cpu"), "MIB", 1)
    words = ["--shapes", "1024x1024", "--a", "float16", "fp4", "--b", "int4", "--budget", "0"]
    words += ["--modes", "row", "32-zeros"]
    assert sweep.main(words) == 0
    assert "4 cases" in capsys.readouterr().out
    monkeypatch.setattr(sweep, "multiply", lambda work, *_: torch.zeros(1, 1024))
    with pytest.raises(SystemExit, match="wrong result"):
        sweep.main(words)


@pytest.mark.parametrize("lists", [[], ["--lists"]])
def test_formats_are_swept_and_ranked(script, capsys, lists):
    words = ["--shapes", "128x256", "--m", "3", "--a", "float16", "fp4", "--b", "int4", "int8"]
    assert script("formats").main([*words, "--worst", "5", *lists, *SMALL]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert " of 44 " in lines[4]
    ratios = [float(line.split("|")[6]) for line in lines[8:13]]
    assert ratios == sorted(ratios, reverse=True)
