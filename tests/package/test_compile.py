import functools
import io

import pytest
import torch
from tiny_models import TOKENS, save_with_tokenizer, tiny_llama

# isort: split
from emulation import SCHEMES
from guide import examples
from torch import nn

import torch_ck

pytestmark = pytest.mark.slow

ANY_BATCH = ({0: torch.export.Dim("batch")},)


def layer_for(scheme, device):
    torch.manual_seed(0)
    return torch_ck.QuantLinear.from_linear(nn.Linear(320, 200).to(device).eval(), scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_survives_export(device, scheme):
    layer, x = layer_for(scheme, device), torch.randn(33, 320).to(device)
    program = torch.export.export(layer, (x,), dynamic_shapes=ANY_BATCH)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for rows in (1, 5, 33):
        assert torch.equal(loaded(x[:rows]), layer(x[:rows]))


def test_layers_survive_aot_inductor(tmp_path):
    class EveryScheme(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    model = EveryScheme(layer_for(scheme, "cpu") for scheme in SCHEMES)
    x = torch.randn(33, 320, dtype=torch.bfloat16)
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,), dynamic_shapes=ANY_BATCH),
        package_path=str(tmp_path / "model.pt2"),
        # Both save compile time, and there is nothing here to vectorize.
        inductor_configs={"aot_inductor.precompile_headers": False, "cpp.vec_isa_ok": False},
    )
    loaded = torch._inductor.aoti_load_package(package)
    for rows in (2, 33):
        torch.testing.assert_close(loaded(x[:rows]), model(x[:rows]), rtol=0, atol=0)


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
    monkeypatch.chdir(tmp_path)
    # Inductor would spend a minute compiling the rest of the model.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    exec(examples(tmp_path / "model", distributed=False), names := {})
    with torch.no_grad():
        expected = names["model"](**names["inputs"]).logits
    torch.testing.assert_close(names["logits"], expected, rtol=0.05, atol=0.05)
