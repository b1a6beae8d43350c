"""`QuantExperts` on its own."""

import copy
import io

import pytest
import torch
from emulation import ALL_SCHEMES, EmulatedLinear, LoopedExperts, same_bits, same_state
from torch import nn

import torch_ck
from torch_ck import QuantExperts, QuantLinear
from torch_ck._nn.activation import recognized

E4M3 = torch.float8_e4m3fn
NAMES = ("gate_proj", "up_proj", "down_proj")


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return nn.functional.silu(gate) * up


def mixture(scheme, device, inner=192, activations=None, seed=0):
    """Five experts of unlike sizes of weights, one of them with biases, and their twin."""
    torch.manual_seed(seed)
    shapes, plain = [(160, inner), (160, inner), (inner, 160)], []
    for index in range(5):
        plain.append([nn.Linear(*shape, bias=index == 1) for shape in shapes])
        for position, linear in enumerate(plain[-1]):
            linear.weight.data *= 1 + index / 2 + position
    experts = [
        [QuantLinear.from_linear(x, scheme, activations=activations) for x in layers]
        for layers in plain
    ]
    twins = [[EmulatedLinear.of(x, scheme, activations) for x in layers] for layers in plain]
    return QuantExperts(experts).to(device).eval(), LoopedExperts(twins, NAMES, swiglu)


def routed(tokens, device, dtype=torch.bfloat16, width=160):
    """The fourth expert gets no token."""
    choices = torch.tensor([0, 1, 2, 4])[torch.rand(tokens, 4).argsort()[:, :2]]
    x = torch.randn(tokens, width).to(device, dtype)
    return x, choices.to(device), torch.rand(tokens, 2).to(device)


@pytest.mark.parametrize(
    ("inner", "dtype"), [(128, torch.bfloat16), (192, torch.float32), (72, torch.float16)]
)
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_experts_meet_the_bound(device, scheme, inner, dtype):
    experts, twin = mixture(scheme, device, inner)
    checked = twin.watch(experts)
    for tokens in (1, 37):
        inputs = routed(tokens, device, dtype)
        assert same_bits(experts(*inputs), experts(*inputs))
    assert len(checked) == 4


@pytest.mark.parametrize(("scheme", "activations"), [("mxfp4", "fp4"), ("int4-group", "fp8")])
def test_other_activations(device, scheme, activations):
    experts, twin = mixture(scheme, device, activations=activations)
    checked = twin.watch(experts)
    experts(*routed(9, device))
    assert checked


def test_a_choice_out_of_range_adds_nothing(device):
    experts, twin = mixture("fp8-block", device)
    x, choices, weights = routed(4, device)
    choices[0], choices[1, 0], choices[2, 1] = 5, -1, 2**32
    twin.watch(experts)
    out = experts(x, choices, weights)
    assert not out[0].any() and out[1:].any(1).all()


def test_the_weight_of_a_choice_out_of_range_is_ignored(device):
    experts, _ = mixture("fp8-block", device)
    x, choices, weights = routed(4, device)
    choices[1, 0], choices[2, 1] = -1, 5
    expected = experts(x, choices, weights)
    weights[1, 0], weights[2, 1] = torch.nan, torch.inf
    assert same_bits(experts(x, choices, weights), expected)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor", "int8-row", "nvfp4"])
def test_a_token_that_is_not_finite_reaches_no_other(device, scheme, poison):
    experts = mixture(scheme, device)[0]
    x, choices, weights = routed(6, device)
    x[5] = 0  # a shorter batch might run on another kernel, which rounds differently
    expected = experts(x, choices, weights)[:5]
    x[5, 7] = poison
    out = experts(x, choices, weights)
    torch.testing.assert_close(out[:5], expected, rtol=0.02, atol=0.02)
    assert not out[5].isfinite().any()


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor", "nvfp4"])
def test_batch_invariant_experts_give_a_token_the_same_bits_in_any_batch(device, scheme):
    experts, inputs = mixture(scheme, device)[0], routed(40, device)
    experts.batch_invariant = True
    whole = experts(*inputs)
    for rows in (slice(0, 1), slice(20, 37)):
        assert same_bits(experts(*(tensor[rows] for tensor in inputs)), whole[rows])


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_dequantize_gives_every_experts_weights(device, scheme):
    experts, twin = mixture(scheme, device)
    for first, down, layers in zip(*experts.dequantize(torch.float64), twin, strict=True):
        assert torch.equal(first.cpu(), torch.cat([layers.gate_proj.values, layers.up_proj.values]))
        assert torch.equal(down.cpu(), layers.down_proj.values)


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor", "mxfp4"])
def test_no_tokens(device, scheme):
    assert mixture(scheme, device)[0](*routed(0, device)).shape == (0, 160)


@pytest.mark.parametrize("is_shared", [True, False], ids=["merged", "apart"])
def test_static_scales_and_orders_are_each_experts_own(device, is_shared):
    torch.manual_seed(0)
    experts, twins = [], []
    for index in range(5):
        experts.append([]), twins.append([])
        for position in range(3):
            if position != 1 or not (is_shared or index < 3):
                order = torch.randperm(64) if index else torch.arange(64)
                static = (1 + torch.rand(1)) / 100
            weight, scale = torch.randn(64, 64).to(E4M3), torch.rand(1) / 4
            options = {"input_scale": static, "input_order": order if index else None}
            experts[-1].append(QuantLinear(weight, scale, activations="fp8", **options))
            values = (weight.double() * scale)[:, order.argsort()]
            twins[-1].append(EmulatedLinear(values, None, "fp8"))
            twins[-1][-1].static_scale = static
    experts = QuantExperts(experts).to(device)
    assert hasattr(experts, "gate_up_proj") == is_shared
    checked = LoopedExperts(twins, NAMES, swiglu).watch(experts)
    experts(*routed(11, device, width=64))
    assert checked


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4"])
def test_the_state_is_plain_and_loads_in_place(device, scheme):
    (experts, twin), (other, _) = mixture(scheme, device), mixture(scheme, device, seed=1)
    state = copy.deepcopy(experts).half().state_dict()
    for index, layers in enumerate(twin):
        tensors = (state[f"gate_up_proj.{name}"][index] for name in ("weight", "weight_scale"))
        values = torch_ck.dequantize(*tensors, out_dtype=torch.float64).cpu()
        assert torch.equal(values, torch.cat([layers.gate_proj.values, layers.up_proj.values]))

    address, inputs = other.down_proj.weight.data_ptr(), routed(3, device)
    other.load_state_dict(experts.state_dict())
    assert other.down_proj.weight.data_ptr() == address
    assert same_bits(other(*inputs), experts(*inputs))
    with pytest.raises(RuntimeError, match=r"down_proj\.weight is .* expected .*\[5, 160"):
        other.load_state_dict(state | {"down_proj.weight": state["down_proj.weight"][0]})


def test_a_gfx942_keeps_every_value(monkeypatch):
    """Pretends that the CPU is one."""
    experts, twin = mixture("fp8-block", "cpu", activations="none")
    monkeypatch.setattr(torch_ck._nn.fnuz, "computes_in_fnuz", lambda device: True)
    built_there = mixture("fp8-block", "cpu", activations="none")[0]
    assert same_state(built_there.state_dict(), experts.to("cpu").state_dict())
    for converted in (experts, built_there):
        assert converted.down_proj.weight.dtype == torch.float8_e4m3fnuz
        checked = twin.watch(converted)
        converted(*routed(5, "cpu"))
        assert checked


def test_refusals():
    def layer(k, n, scheme="fp8-row"):
        return QuantLinear.from_linear(nn.Linear(k, n), scheme)

    good = [layer(32, 32), layer(16, 32)]
    for experts, message in [
        ([], "one expert or more"),
        ([[nn.Linear(32, 32), nn.Linear(16, 32)]], "expert 0 is not two or three QuantLinear"),
        ([good, [layer(32, 48), good[1]]], r"expert 1 has weights of \[\[48, 32\]"),
        ([good, [good[0], layer(16, 32, "int8-row")]], "expert 1 differs .* in weight_format"),
        ([[layer(32, 16), good[1]]], "no gate; expected an activation"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantExperts(experts)
    x, choices, weights = routed(3, "cpu", width=32)
    for inputs, message in [
        ((x[:, :30], choices, weights), "30 features; expected 32"),
        ((x[:2], choices, weights), r"expected \[T, H\]"),
        ((x, weights, weights), "expected integers"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            QuantExperts([nn.ModuleList(good)])(*inputs)


@pytest.mark.slow
def test_experts_survive_export(device):
    experts, inputs = mixture("fp8-block", device)[0], routed(9, device)
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(experts, inputs, dynamic_shapes=[tokens] * 3)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    inputs = routed(4, device)
    assert same_bits(torch.export.load(file).module()(*inputs), experts(*inputs))


@pytest.mark.slow
def test_inductor_compiles_them_once_for_any_number_of_tokens(cuda):
    experts = mixture("fp8-block", cuda)[0]
    compiled = torch.compile(experts, fullgraph=True)
    for tokens, stance in [(9, "default"), (40, "fail_on_recompile")]:
        inputs = routed(tokens, cuda, torch.float32)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), experts(*inputs), rtol=0.02, atol=0.05)


@pytest.mark.parametrize("tokens", [1, 3000])
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4"])
def test_nothing_waits_and_a_graph_follows_new_routing(cuda, scheme, tokens):
    experts, inputs = mixture(scheme, cuda)[0], routed(tokens, cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(*inputs)
    for _ in range(3):
        for held, new in zip(inputs, routed(tokens, cuda), strict=True):
            held.copy_(new)
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = experts(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert same_bits(out, expected)


def ops_run_by(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, {event.name for event in profile.events() if event.name.startswith("ck::")}


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
@pytest.mark.parametrize(("inner", "dtype"), [(128, torch.bfloat16), (72, torch.float16)])
def test_the_op_agrees_with_the_two_grouped_products(device, scheme, inner, dtype):
    experts, _ = mixture(scheme, device, inner)
    for tokens in (1, 37):
        inputs = routed(tokens, device, dtype)
        out, ops = ops_run_by(lambda: experts(*inputs))  # noqa: B023
        assert (ops == {"ck::quant_moe"}) == (scheme != "fp8-tensor")
        by_products = copy.deepcopy(experts)
        by_products.activation = swiglu
        expected, ops = ops_run_by(lambda: by_products(*inputs))  # noqa: B023
        assert "ck::grouped_quant_gemm" in ops
        # That route rounds the first product to 16 bits, which moves some quantized inputs a step.
        share = 2**-5 if experts.down_proj.activations == "none" else 2**-2
        size = expected.float().square().mean(1, keepdim=True).sqrt()
        assert ((out - expected).abs() <= share * size).all()


class Gate(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.width, self.swiglu_limit, self.alpha, self.function = 2880, 7.0, 1.702, function

    def forward(self, x):
        return self.function(self, x[..., ::2], x[..., 1::2], *x.chunk(2, -1))


def gpt_oss(self, gate, up, *_):
    gate, up = gate.clamp(max=self.swiglu_limit), up.clamp(-self.swiglu_limit, self.swiglu_limit)
    return (up + 1) * gate * torch.sigmoid(gate * self.alpha)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gpt_oss, {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}),
        (lambda _, a, b, gate, up: nn.functional.gelu(gate) * up, {"activation": "gelu"}),
        (
            lambda _, a, b, gate, up: nn.functional.silu(gate.clamp(max=7)) * up.clamp(-7, 7),
            {"limit": 7.0},
        ),
        # The clamp comes after SiLU, the limit is no attribute, and the halves are swapped.
        (lambda _, a, b, gate, up: nn.functional.silu(gate).clamp(max=7) * up.clamp(-7, 7), None),
        (lambda _, a, b, gate, up: nn.functional.silu(gate) * up.clamp(-500, 500), None),
        (lambda _, a, b, gate, up: nn.functional.silu(up) * gate, None),
    ],
)
def test_an_activation_is_recognized_only_by_its_values(function, expected):
    gate = Gate(function)
    found = recognized(gate, gate, gated=True)
    assert found == (gate if expected is None else torch_ck.ExpertActivation(**expected))
