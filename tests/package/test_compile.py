import functools

import pytest
import torch
from guide import examples
from tiny_models import TOKENS, save_with_tokenizer, tiny_llama, tiny_mixture

import torch_ck

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_a_merged_decoder_is_one_graph_for_every_length(device):
    model = torch_ck.quantize_model(tiny_llama(num_hidden_layers=1).to(device), "int4-group")
    torch_ck.merge_projections(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for length in (3, 12, 7):
        tokens = TOKENS[:, :length].contiguous().to(device)
        torch._dynamo.mark_dynamic(tokens, 1)
        logits = compiled(tokens, use_cache=False).logits
        torch.testing.assert_close(logits, model(tokens).logits, rtol=0.02, atol=0.02)
    (graph,) = graphs
    assert sum(node.target is torch.ops.ck.quant_gemm.default for node in graph.graph.nodes) == 4


def test_the_guide(tmp_path, monkeypatch):
    save_with_tokenizer(tiny_llama(num_hidden_layers=1), tmp_path / "model")
    tiny_mixture("granitemoe").save_pretrained(tmp_path / "mixture")
    monkeypatch.chdir(tmp_path)
    # Inductor would spend a minute compiling the rest of the model.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    exec(examples(tmp_path / "model", distributed=False), names := {})
    with torch.no_grad():
        expected = names["model"](**names["inputs"]).logits
    torch.testing.assert_close(names["logits"], expected, rtol=0.05, atol=0.05)
