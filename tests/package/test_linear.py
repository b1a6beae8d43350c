import copy
import io
import warnings

import pytest
import torch
from emulation import ALL_SCHEMES, EmulatedLinear, fake_quantize, same_bits, same_state
from torch import nn

import torch_ck
from torch_ck import QuantLinear

E4M3 = torch.float8_e4m3fn


def random_linear(device="cpu", k=320, n=200, dtype=torch.float32, seed=0):
    """Ragged in N and K, with magnitudes that differ from block to block."""
    torch.manual_seed(seed)
    linear = nn.Linear(k, n)
    linear.weight.data *= torch.linspace(0.2, 3, n)[:, None] * torch.linspace(3, 0.2, k)
    return linear.to(device, dtype).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_matches_emulation(device, scheme, dtype):
    linear = random_linear(device, dtype=dtype)
    layer = QuantLinear.from_linear(linear, scheme)
    for shape in [(320,), (1, 320), (2, 19, 320)]:
        x = torch.randn(shape).to(device, dtype)
        EmulatedLinear.of(linear, scheme).check(x, layer(x))
    assert layer(x[:, :0]).shape == (2, 0, 200)


@pytest.mark.parametrize("activations", ["fp8", "int8", "fp4", "none"])
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
@pytest.mark.parametrize("k", [80, 200, 320])
def test_activations_can_be_overridden(device, k, scheme, activations):
    linear, x = random_linear(device, k), torch.randn(5, k).to(device)
    layer = QuantLinear.from_linear(linear, scheme, activations=activations)
    EmulatedLinear.of(linear, scheme, activations).check(x, layer(x))


@pytest.mark.parametrize("group", [16, 64, 128, 256, 200])
@pytest.mark.parametrize("block", [(-1, -1), (1, -1), (1, 32), (128, 128), (8, 256)])
def test_any_input_groups_go_with_any_weight_blocks(device, block, group):
    weight, x = random_linear(k=200).weight, torch.randn(2, 3, 200) * torch.linspace(0.1, 9, 200)
    q, scale = torch_ck.quantize(weight.to(device), "int4", block)
    options = {"activations": "int8", "input_block_size": (1, group)}
    zero = torch.full_like(scale, 8, dtype=torch.uint8)
    layer = QuantLinear(q, scale, block_size=block, weight_zero=zero, **options)
    twin = EmulatedLinear(fake_quantize(weight, "int4", block), None, "int8", (1, group))
    twin.check(x, layer(x.to(device)))
    assert layer(x[:, :0].to(device)).shape == (2, 0, 200)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_a_static_input_scale_may_be_e8m0(device, dtype):
    scale = torch.tensor([120], dtype=torch.uint8).view(dtype)
    weight = torch.ones(1, 128, dtype=torch.int8)
    layer = QuantLinear(weight, torch.ones(1), activations="int8", input_scale=scale).to(device)
    assert layer(torch.full((128,), 3 * 2**-7, device=device)).item() == 3


def test_an_input_order_needs_the_layers_width():
    weight = torch.eye(16, dtype=torch.int8)
    layer = QuantLinear(weight, torch.ones(1), input_order=torch.arange(16).flip(0))
    assert layer(torch.arange(16.0)).tolist() == list(range(15, -1, -1))
    for width in (8, 32):
        with pytest.raises(RuntimeError, match=f"{width} features; expected 16"):
            layer(torch.ones(2, width))


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_state_dict_is_plain_and_loads_in_place(device, scheme):
    linear = random_linear(device, k=328)
    source = QuantLinear.from_linear(linear, scheme)
    state = source.state_dict()
    assert state["weight"].shape == (200, 164 if "4" in scheme else 328)
    q = state["weight"].view(torch.float4_e2m1fn_x2) if scheme == "nvfp4" else state["weight"]
    others = {"zero": state.get("weight_zero"), "outer_scale": state.get("outer_scale")}
    values = torch_ck.dequantize(
        q, state["weight_scale"], source.block_size, out_dtype=torch.float64, **others
    )
    assert torch.equal(values, source.dequantize(torch.float64))
    assert torch.equal(values.cpu(), EmulatedLinear.of(linear, scheme).values)

    layer = QuantLinear.from_linear(random_linear(device, k=328, seed=1), scheme)
    addresses = [tensor.data_ptr() for tensor in layer.buffers()]
    for _ in range(2):
        layer.load_state_dict({name: tensor.cpu() for name, tensor in state.items()})
    x = torch.randn(3, 328).to(device)
    assert torch.equal(layer(x), source(x))
    assert [tensor.data_ptr() for tensor in layer.buffers()] == addresses
    assert [name for name, _ in layer.named_buffers()] == list(state)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8-row"])
def test_loads_what_the_constructor_takes(scheme, assign):
    source = QuantLinear.from_linear(random_linear(), scheme)
    state = source.state_dict()
    state["bias"] = state["bias"].double()
    if scheme == "mxfp4":
        state["weight"] = state["weight"].view(torch.float4_e2m1fn_x2)
        state["weight_scale"] = state["weight_scale"].view(torch.float8_e8m0fnu)
    else:
        state["weight_scale"] = state["weight_scale"].flatten()
    layer = QuantLinear.from_linear(random_linear(seed=1), scheme)
    layer.load_state_dict(state, assign=assign)
    assert same_state(layer.state_dict(), source.state_dict())


def test_loads_into_a_layer_built_on_meta(device):
    source = QuantLinear.from_linear(random_linear(device))
    layer = QuantLinear.from_linear(random_linear("meta"))
    layer.load_state_dict(source.state_dict(), assign=True)
    x = torch.randn(3, 320).to(device)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("weight", torch.ones(200, 320, dtype=torch.bfloat16)),
        ("weight", torch.ones(199, 320).to(E4M3)),
        ("weight", torch.ones(13, 20, 16, 16).to(E4M3)),
        ("weight_scale", torch.ones(200, 1)),
        ("weight_scale", torch.ones(2, 3, dtype=torch.float64)),
        ("weight_scale", torch.ones(2, 3, dtype=torch.int32)),
    ],
)
def test_refused_state_changes_nothing(name, wrong):
    layer = QuantLinear.from_linear(random_linear())
    before = copy.deepcopy(layer.state_dict())
    other = QuantLinear.from_linear(random_linear(seed=1)).state_dict()
    with pytest.raises(RuntimeError, match=f"{name} is .*; expected"):
        layer.load_state_dict({**other, name: wrong})
    assert same_state(layer.state_dict(), before)


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_casts_leave_quantized_data_alone(device, scheme):
    layer = QuantLinear.from_linear(random_linear(), scheme)
    before = copy.deepcopy(layer.state_dict())
    layer.to(device, torch.bfloat16).half().type(torch.float32).double().to(E4M3)
    layer.to(memory_format=torch.channels_last).to(device)
    assert layer.weight.is_contiguous()
    for name in ("weight", "weight_scale"):
        assert same_bits(layer.state_dict()[name], before[name])
    twin = EmulatedLinear.of(random_linear(), scheme)
    twin.offsets = before["bias"].bfloat16().half().double()
    x = torch.randn(3, 320).to(device)
    twin.check(x, layer(x))


def test_survives_copying_and_pickling(device):
    layer = QuantLinear.from_linear(random_linear(device), "mxfp4")
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    x = torch.randn(3, 320).to(device)
    for other in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), layer(x))


def test_warns_only_when_a_gradient_is_expected():
    layer = QuantLinear.from_linear(random_linear().train())
    x = torch.randn(3, 320, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient"):
        assert not layer(x).requires_grad
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer(x.detach())
        with torch.no_grad():
            layer(x)
        layer.eval()(x)


@pytest.mark.parametrize("scheme", ["fp8-row", "int4-group"])
def test_refuses_bad_inputs(scheme):
    layer = QuantLinear.from_linear(random_linear(), scheme)
    with pytest.raises(RuntimeError, match="318 features; expected 320"):
        layer(torch.ones(2, 318))
    with pytest.raises(RuntimeError, match="x has dtype"):
        layer(torch.ones(2, 320, dtype=torch.int8))


def test_refuses_bad_arguments():
    weight = torch.ones(192, 256).to(E4M3)
    with pytest.raises(ValueError, match="expected one of fp8-block"):
        QuantLinear.from_linear(random_linear(), "fp6")
    with pytest.raises(ValueError, match="activations is 'fp16'"):
        QuantLinear.from_linear(random_linear(), activations="fp16")
    with pytest.raises(ValueError, match="from_linear quantizes"):
        QuantLinear(weight.float(), torch.ones(1))
    with pytest.raises(ValueError, match="block_size"):
        QuantLinear(weight, torch.ones(3, 4))
    with pytest.raises(ValueError, match=r"expected \[2, 2\]"):
        QuantLinear(weight, torch.ones(3, 2), block_size=(128, 128))
    with pytest.raises(ValueError, match="powers of two"):
        QuantLinear(weight, torch.ones(2, 2), block_size=(96, 128))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"weight": torch.ones(4, 33, dtype=torch.bool)}, "weight is torch.bool"),
        ({"weight_scale": torch.ones(1).double()}, "weight_scale has dtype float64"),
        ({"bias": torch.ones(3)}, "bias has shape"),
        ({"bias": torch.ones(4).double()}, "bias has dtype float64"),
        ({"weight_zero": torch.ones(1).byte()}, "not INT4"),
        ({"activations": None}, "activations is None"),
        ({"activations": "fp4"}, "33 inputs"),
        ({"input_block_size": (128, 128)}, "input_block_size is"),
        ({"input_block_size": (-1, 128)}, "input_block_size is"),
        ({"input_block_size": (1, 24)}, "input_block_size is"),
        ({"input_block_size": (1, 16), "input_scale": torch.ones(1)}, "with input_scale"),
        ({"input_block_size": (1, 16), "activations": "none"}, "needs quantized activations"),
        ({"input_scale": torch.ones(1).double()}, "input_scale has dtype float64"),
        ({"input_scale_dtype": torch.int8}, "scale has dtype int8"),
        ({"outer_scale": torch.ones(3)}, "outer_scale has shape"),
        ({"outer_scale": torch.ones(2, 2)}, "outer_scale has shape"),
        ({"outer_scale": torch.ones(1).byte()}, "outer_scale has dtype uint8"),
        ({"input_order": torch.arange(32)}, "input_order has shape"),
        ({"input_order": torch.arange(33.0)}, "input_order has dtype"),
        ({"input_order": torch.arange(1, 34)}, "input_order is out of range"),
    ],
)
def test_refuses_a_layer_that_could_not_run_as_asked(wrong, message):
    weight = torch.ones(4, 33, dtype=torch.int8)
    arguments = {"weight": weight, "weight_scale": torch.ones(1), "activations": "fp8"}
    with pytest.raises(ValueError, match=message):
        QuantLinear(**arguments | wrong)


@pytest.mark.parametrize("groups", [1, 2])
def test_shuffled_scales_are_refused(groups):
    weight, scale = torch.ones(64, 256).to(E4M3), torch.rand(64, groups)
    permuted = torch_ck.layouts.bq_permuteN(scale, n_tile=64, n_warps=2)
    for shuffled in (permuted, torch_ck.layouts.shuffle_bq(permuted, 1)):
        with pytest.raises(ValueError, match="Undo a shuffle"):
            QuantLinear(weight, shuffled)


def test_a_row_of_scales_that_could_be_a_column_needs_block_size():
    weight, scale = torch.ones(2, 256).to(E4M3), torch.tensor([[1.0, 2.0]])
    by_row = {"activations": "fp8", "input_block_size": (1, -1)}
    with pytest.raises(ValueError, match="could be a scale for each output"):
        QuantLinear(weight, scale, **by_row)
    layer = QuantLinear(weight, scale, block_size=(128, 128), **by_row)
    assert layer(torch.full((256,), 448.0)).tolist() == [384 * 448] * 2


def test_a_state_is_never_read_as_another_format():
    q, scale = torch.randint(256, (16, 32)).byte(), torch.ones(16, 2)
    int4, fp4 = QuantLinear(q, scale), QuantLinear(q.view(torch.float4_e2m1fn_x2), scale)
    mxfp4 = dict(QuantLinear(q, scale.byte()).state_dict())  # as safetensors would return it
    with_zeros = QuantLinear(q, scale, weight_zero=scale.byte()).state_dict()
    for layer, state, message in [
        (int4, mxfp4, "weight is fp4; expected int4"),
        (int4, fp4.state_dict(), "weight is fp4; expected int4"),
        (fp4, int4.state_dict(), "weight is int4; expected fp4"),
        (int4, with_zeros, "weight_zero is part of the weight"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"0\.weight is fp4"):
        nn.Sequential(int4).load_state_dict(nn.Sequential(fp4).state_dict())


def test_dequantize_gives_the_weight_in_the_order_of_the_input(device):
    weight, order = torch.randint(-9, 9, (5, 32), dtype=torch.int8), torch.randperm(32)
    outer = torch.arange(1.0, 6)
    layer = QuantLinear(weight, torch.tensor(0.5), input_order=order, outer_scale=outer).to(device)
    assert torch.equal(layer.dequantize().cpu()[:, order], weight * outer[:, None] / 2)
    assert torch.equal(layer(torch.eye(32, device=device)).T, layer.dequantize())


@pytest.mark.parametrize("scheme", ["int4-32-zeros", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_extreme_weights_keep_their_values(device, scheme, dtype):
    for largest in (0, torch.finfo(dtype).tiny * 2**10, 1, torch.finfo(dtype).max / 2):
        linear = nn.Linear(64, 4, device=device, dtype=dtype)
        rows = torch.tensor([[0.0, 0], [1, 1], [-1, -1], [-1, 1]]).repeat(1, 32)
        linear.weight.data.copy_(rows * largest)
        values = QuantLinear.from_linear(linear, scheme).dequantize(torch.float64)
        torch.testing.assert_close(values, linear.weight.double(), rtol=0.07, atol=0)
    linear.weight.data[1, 5] = torch.nan
    assert QuantLinear.from_linear(linear, scheme).dequantize()[1, 5].isnan()


@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_a_batch_invariant_layer_gives_a_row_the_same_bits_in_any_batch(device, scheme):
    layer = QuantLinear.from_linear(random_linear(device, k=2048), scheme, batch_invariant=True)
    x = (torch.randn(70, 2048) * torch.linspace(0.1, 9, 70)[:, None]).to(device)
    whole = layer(x)
    for rows in (slice(0, 1), slice(20, 37)):
        assert same_bits(layer(x[rows]), whole[rows])
    assert torch_ck.merge_linears([layer, layer]).batch_invariant


@pytest.mark.parametrize("activations", [None, "fp4"])
@pytest.mark.parametrize("scheme", ALL_SCHEMES)
def test_one_op_in_eager_mode_gives_the_bits_of_the_public_ones(
    device, monkeypatch, scheme, activations
):
    layer = QuantLinear.from_linear(random_linear(device), scheme, activations=activations)
    x = torch.randn(320, 7).to(device, torch.float16).T
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        eager = layer(x)
    assert [e.name for e in profile.events() if e.name.startswith("ck::")] == ["ck::_quant_linear"]
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert same_bits(layer(x), eager)
    monkeypatch.undo()
    assert layer.to("meta")(x.to("meta")).shape == eager.shape


def test_a_ragged_block_is_the_last_one(device):
    layer = QuantLinear(torch.ones(192, 128).to(E4M3), torch.tensor([[1.0], [2.0]])).to(device)
    assert layer(torch.ones(128, device=device)).tolist() == [128] * 128 + [256] * 64


class TestFnuz:
    """Pretends that the CPU is a gfx942."""

    @pytest.fixture
    def move(self, monkeypatch):
        def move(layer, fnuz):
            monkeypatch.setattr(torch_ck._nn.fnuz, "computes_in_fnuz", lambda device: fnuz)
            return layer.to("cpu")

        return move

    @pytest.mark.parametrize(
        ("scale", "value"),
        [
            (torch.tensor([0.75]), 0.75),
            (torch.tensor([49152], dtype=torch.float16), 49152),
            (torch.tensor([120], dtype=torch.uint8), 2**-7),
        ],
    )
    def test_every_code_keeps_its_value(self, move, scale, value):
        codes = torch.zeros(256, 16, dtype=torch.uint8)
        codes[:, 0] = torch.arange(256)
        expected = codes[:, 0].view(E4M3).float() * value
        layer = move(QuantLinear(codes.view(E4M3), scale), fnuz=True)
        assert layer.weight.dtype == torch.float8_e4m3fnuz
        torch.testing.assert_close(layer(torch.ones(16)), expected, rtol=0, atol=0, equal_nan=True)

        codes[0x80, 0], codes[0xFF, 0] = 0, 0x7F  # negative zero, and the second NaN
        saved = {"weight": codes.view(E4M3), "weight_scale": scale.view(1, 1)}
        assert same_state(layer.state_dict(), saved)
        assert move(layer, fnuz=False).weight.dtype == E4M3
        assert same_state(layer.state_dict(), saved)

    def test_ocp_state_loads_in_place(self, move):
        linear = random_linear()
        state = QuantLinear.from_linear(linear).state_dict()
        layer = move(QuantLinear.from_linear(random_linear(seed=1)), fnuz=True)
        address = layer.weight.data_ptr()
        layer.load_state_dict(state)
        assert layer.weight.data_ptr() == address
        twin, x = EmulatedLinear.of(linear, "fp8-block"), torch.randn(7, 320)
        twin.format = "fnuz"
        twin.check(x, layer(x))

    def test_a_static_input_scale_keeps_its_range(self, move):
        codes = torch.tensor([[0x80, 0x7E, 0x38] + [0] * 13], dtype=torch.uint8)
        half = torch.tensor(0.5)
        layer = QuantLinear(codes.view(E4M3), torch.ones(1), activations="fp8", input_scale=half)
        assert move(layer, fnuz=True)(torch.full((16,), 224.0)).item() == 449 * 224
        assert layer.state_dict()["input_scale"] == half
