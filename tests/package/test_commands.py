import math
import re

import pytest
import torch
from tiny_models import check_against, save_with_tokenizer, tiny_llama, tiny_mixture, transformers

# isort: split
from emulation import emulate_model

import torch_ck
from torch_ck._cli import main

pytestmark = pytest.mark.slow

WORDS = torch.randint(256, (41,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def source(tmp_path):
    save_with_tokenizer(tiny_llama(), tmp_path / "in")
    (tmp_path / "text").write_text("\n".join(f"w{word}" for word in WORDS))
    return tmp_path / "in"


def test_demo(source, capsys):
    main(["demo", "--model", str(source), "--prompt", "w5 w6", "--tokens", "4"])
    assert "tokens/s" in capsys.readouterr().out


def test_quantize(source, tmp_path):
    main(["quantize", str(source), str(tmp_path / "out"), "--scheme", "int4-group"])
    model = torch_ck.from_pretrained(tmp_path / "out", "cpu")
    check_against(model, emulate_model(tiny_llama(), "int4-group"))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5").input_ids == [5]

    before = {path: path.read_bytes() for path in source.iterdir()}
    with pytest.raises(SystemExit, match="already holds a checkpoint"):
        main(["quantize", str(source), str(source)])
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize(("scheme", "activations"), [("fp8-block", "none"), ("int4-group", "fp8")])
def test_quantize_takes_activations_and_reports(tmp_path, capsys, scheme, activations):
    tiny_mixture(num_hidden_layers=2).save_pretrained(tmp_path / "in")
    options = ["--scheme", scheme, "--activations", activations, "--skip", "lm_head", "o_proj"]
    main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), *options])
    model = torch_ck.from_pretrained(tmp_path / "out", "cpu")
    assert model.model.layers[0].self_attn.q_proj.activations == activations
    quantized, left = capsys.readouterr().out.split("Left as they are: 6 layers")
    assert "Quantized: 8 layers" in quantized
    assert re.search(r"2 x model\.layers\.\*\.mlp\.experts ", quantized)
    assert re.search(r"2 x model\.layers\.\*\.mlp\.gate .* a router", left)
    assert re.search(r"2 x model\.layers\.\*\.self_attn\.o_proj .* named in skip", left)


def evaluate(capsys, model, *options):
    """Each row's numbers by its label."""
    main(["evaluate", str(model), "--text", str(model.parent / "text"), *options])
    rows = re.findall(
        r"(?m)^(\S.*?) +([\d.]+) MB +(\S+) +(\S+) +(\S+?)%?$", capsys.readouterr().out
    )
    return {label: [math.nan if x == "-" else float(x) for x in row] for label, *row in rows}


@torch.no_grad()
def test_evaluate_measures_what_it_says(device, source, capsys):
    schemes = ["--scheme", "mxfp4", "--scheme", "int8-row"]
    rows = evaluate(capsys, source, *schemes, "--context", "21", "--device", device)
    windows = torch.stack([WORDS[:21], WORDS[20:]]).to(device)
    original, model = (
        tiny_llama().to(device),
        torch_ck.quantize_model(tiny_llama().to(device), "mxfp4"),
    )
    before, after = (x(windows, labels=windows) for x in (original, model))
    p, q = (torch.distributions.Categorical(logits=x.logits[:, :-1]) for x in (before, after))
    divergence = torch.distributions.kl_divergence(p, q).mean().item()
    agreement = 100 * (p.logits.argmax(-1) == q.logits.argmax(-1)).float().mean().item()
    size = model.get_memory_footprint() / 1e6
    assert rows["original"][1] == pytest.approx(before.loss.exp().item(), rel=1e-3)
    assert rows["mxfp4"][0] == pytest.approx(size, abs=0.06)
    assert rows["mxfp4"][1:3] == pytest.approx([after.loss.exp().item(), divergence], rel=0.01)
    assert rows["mxfp4"][3] == pytest.approx(agreement, abs=2.6)  # one token of 40
    assert rows["int8-row"][2] < rows["mxfp4"][2] / 10


def test_evaluate_takes_a_quantized_checkpoint(source, tmp_path, capsys):
    main(["quantize", str(source), str(tmp_path / "out"), "--scheme", "mxfp4"])
    expected = evaluate(capsys, source, "--scheme", "mxfp4")["mxfp4"]
    assert evaluate(capsys, tmp_path / "out", "--original", str(source))["as stored"] == expected
    assert evaluate(capsys, tmp_path / "out")["as stored"][:2] == expected[:2]


def test_evaluate_reads_text_as_people_save_it(source, capsys):
    path, expected = source.parent / "text", evaluate(capsys, source)["fp8-block"]
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert evaluate(capsys, source)["fp8-block"] == expected
    for content, cause in [
        (text.encode("utf-16"), "UTF-8"),
        (text.encode("utf-16-le"), "UTF-16"),
        (b"", "0 tokens"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=cause):
            evaluate(capsys, source)
