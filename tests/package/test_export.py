import io

import pytest
import torch
from emulation import ALL_SCHEMES
from torch import nn

import torch_ck

pytestmark = pytest.mark.slow

ANY_BATCH = ({0: torch.export.Dim("batch")},)


def layer_for(scheme, device, k=320, activations=None):
    torch.manual_seed(0)
    linear = nn.Linear(k, 200).to(device).eval()
    return torch_ck.QuantLinear.from_linear(linear, scheme, activations=activations)


@pytest.mark.parametrize(
    ("scheme", "k", "activations"),
    [
        *((scheme, 320, None) for scheme in ALL_SCHEMES),
        ("fp8-block", 200, "fp4"),
        ("fp8-row", 200, "fp4"),
    ],
)
def test_a_layer_survives_export(device, scheme, k, activations):
    layer, x = layer_for(scheme, device, k, activations), torch.randn(33, k).to(device)
    program = torch.export.export(layer, (x,), dynamic_shapes=ANY_BATCH)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for rows in (1, 5, 33):
        assert torch.equal(loaded(x[:rows]), layer(x[:rows]))


def test_layers_survive_aot_inductor(tmp_path):
    class EveryScheme(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self] + [self[0](x.half()), self[0](x.float())]

    model = EveryScheme(layer_for(scheme, "cpu") for scheme in ALL_SCHEMES)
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_compiled_layer_calls_the_functional_op(device, dtype):
    layer, x = layer_for("fp8-block", device), torch.randn(3, 320).to(device, dtype)
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return graph.forward

    assert torch.equal(torch.compile(layer, fullgraph=True, backend=backend)(x), layer(x))
    assert torch.ops.ck.quant_gemm.default in targets
