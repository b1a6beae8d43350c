"""Layers that vLLM has built and loaded from a checkpoint, against float64."""

import logging
import pickle
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file
from served_checkpoints import E4M3, FORMATS, mxfp4, write_checkpoint
from transformers import GptOssConfig
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_worker import taken_layers

import torch_ck._vllm

DEVICE = current_platform.device_type
PARTS = {
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.o_proj": ("self_attn.o_proj",),
    "mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down_proj": ("mlp.down_proj",),
}
EXPERTS = "model.layers.1.mlp.experts.routed_experts"


@contextmanager
def configured(folder, **options):
    options |= {"skip_tokenizer_init": True, "enforce_eager": True}
    if DEVICE == "cpu":
        options["compilation_config"] = {"custom_ops": ["none"]}
    config = EngineArgs(str(folder), **options).create_engine_config()
    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
        yield config


@contextmanager
def loaded(folder, **options):
    with configured(folder, **options) as config:
        yield get_model(vllm_config=config), config


def tensors_of(model):
    """Of the layers that torch_ck runs."""
    layers = {name: model.get_submodule(name) for name in taken_layers(model)}
    return {
        f"{prefix}.{name}": value
        for prefix, layer in layers.items()
        for name, value in (vars(layer) | layer._parameters).items()
        if isinstance(value, torch.Tensor)
    }


def on_the_grid(rows, k, inputs, dtype):
    """Values that rounding to the weight's 8-bit dtype leaves as they are."""
    x = torch.randint(-7, 8, (rows, k)) / 4
    if inputs and inputs[1] is not None:
        x[:, ::128] = {E4M3: 7, torch.float8_e4m3fnuz: 7.5, torch.int8: 127 / 64}[dtype]
    return x.bfloat16()


def check_linears(model, values, format):
    inputs = FORMATS[format][2]
    for name, parts in PARTS.items():
        layer = model.get_submodule(f"model.layers.0.{name}")
        weight = torch.cat([values[f"model.layers.0.{part}"] for part in parts])
        bias = torch.zeros(1) if layer.bias is None else layer.bias.cpu().double()
        for rows in (1, 33):
            x = on_the_grid(rows, weight.shape[1], inputs, inputs and layer.weight.dtype)
            exact = x.double() @ weight.T + bias
            rss = (x.double().square() @ weight.square().T + bias.square()).sqrt()
            error = (layer(x.to(DEVICE))[0].cpu() - exact).abs()
            assert (error <= (2**-8 + 2**-9) * exact.abs() + 2**-6 * rss).all(), name


def check_experts(model, values, format):
    layer, inputs = model.get_submodule(EXPERTS), FORMATS[format][2]
    x = on_the_grid(9, 256, inputs, inputs and layer.w2_weight.dtype)
    ids, weights = torch.randint(-1, 4, (9, 2)), torch.rand(9, 2)
    exact, squares = torch.zeros(2, 9, 256, dtype=torch.float64)
    for expert in range(4):
        gate, up, down = (
            values[f"model.layers.1.mlp.experts.{expert}.{part}_proj"]
            for part in ("gate", "up", "down")
        )
        inner = torch.nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        exact += share * (inner @ down.T)
        squares += share.square() * (inner.square() @ down.square().T)
    out = layer.forward_modular(x.to(DEVICE), weights.to(DEVICE), ids.int().to(DEVICE))
    # Rounding the inner values to 8 bits costs up to 2^-5 of the root of the squares, at one sigma.
    slack = 2**-2.5 if inputs else 2**-5
    assert ((out.cpu() - exact).abs() <= 2**-7 * exact.abs() + slack * squares.sqrt()).all()


@pytest.mark.parametrize("format", FORMATS)
def test_every_layer_is_taken_and_right(tmp_path, format):
    _, values = write_checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, config):
        assert len(taken_layers(model)) == 7
        check_linears(model, values, format)
        check_experts(model, values, format)
        size = sum(tensor.nbytes for tensor in tensors_of(model).values())
        assert size < (tmp_path / "model.safetensors").stat().st_size
        assert type(pickle.loads(pickle.dumps(config.quant_config))) is type(config.quant_config)


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_experts_as_vllm_loads_them_on_rocm(tmp_path, monkeypatch, format):
    _, values = write_checkpoint(tmp_path, format)
    module = f"vllm.model_executor.layers.quantization.auto_{format}"
    monkeypatch.setattr(f"{module}.check_moe_marlin_supports_layer", lambda *_, **__: False)
    monkeypatch.setattr(
        current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 4)
    )
    with loaded(tmp_path) as (model, _):
        assert type(model.get_submodule(EXPERTS).quant_method).__name__ == "MoeWNA16Method"
        assert EXPERTS in taken_layers(model)
        check_experts(model, values, format)


def test_gpt_oss_experts_alternate_gate_and_up_and_clamp_them(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_local_experts": 2}
    sizes |= {"num_experts_per_tok": 2, "num_hidden_layers": 2, "vocab_size": 256}
    config = GptOssConfig(architectures=["GptOssForCausalLM"], dtype="bfloat16", **sizes)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path)
    tensors, weights, biases = {}, [], []
    for name, n, k in (("gate_up_proj", 192, 128), ("down_proj", 128, 96)):
        stored, values = mxfp4(2 * n, k)
        weights.append(16 * values.view(2, n, k))
        biases.append(torch.randn(2, n).bfloat16())
        prefix = f"model.layers.0.mlp.experts.{name}"
        tensors[f"{prefix}_blocks"] = stored["weight_packed"].view(2, n, -1, 16)
        tensors[f"{prefix}_scales"] = stored["weight_scale"].view(2, n, -1) + 4
        tensors[f"{prefix}_bias"] = biases[-1]
    with configured(tmp_path, max_model_len=64) as config, set_default_torch_dtype(torch.bfloat16):
        with torch.device(DEVICE):
            model = initialize_model(config)
        model.load_weights(tensors.items())
        layer = model.model.layers[0].mlp.experts.routed_experts
        layer.quant_method.process_weights_after_loading(layer)
    x = torch.randn(5, 128).bfloat16()
    first = x.double() @ weights[0][1].T + biases[0][1]
    gate, up = first[:, 0::2].clamp(max=7), first[:, 1::2].clamp(-7, 7)
    assert first.max() > 10
    inner = (up + 1) * gate * torch.sigmoid(1.702 * gate)
    ids = torch.tensor([[1, -1]] * 5, device=DEVICE)
    out = layer.forward_modular(x.to(DEVICE), torch.ones(5, 2, device=DEVICE), ids).cpu()
    exact, rss = inner @ weights[1][1].T + biases[1][1], (inner**2 @ weights[1][1].T ** 2).sqrt()
    assert ((out - exact).abs() <= 2**-7 * exact.abs() + 2**-5 * rss).all()


def test_awq_as_vllm_loads_it_on_rocm(tmp_path, monkeypatch):
    from vllm.model_executor.layers.quantization import auto_awq

    _, values = write_checkpoint(tmp_path, "awq")
    monkeypatch.setattr(auto_awq, "AutoAWQMarlinLinearMethod", auto_awq.AutoAWQLinearMethod)
    with loaded(tmp_path) as (model, _):
        check_linears(model, values, "awq")


@pytest.mark.parametrize("format", ["fp8-block", "fp8-static"])
def test_weights_are_converted_for_a_gfx942(tmp_path, monkeypatch, format):
    """Pretends that the device is one."""
    _, values = write_checkpoint(tmp_path, format)
    monkeypatch.setattr(torch_ck._nn.fnuz, "computes_in_fnuz", lambda device: True)
    with loaded(tmp_path) as (model, _):
        assert E4M3 not in {parameter.dtype for parameter in model.parameters()}
        check_linears(model, values, format)
        check_experts(model, values, format)


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("format", ["fp8-block", "fp8-static", "awq", "nvfp4"])
def test_new_weights_are_reloaded_in_place(tmp_path, monkeypatch, format, mode):
    from vllm.model_executor.model_loader import reload

    def addresses():
        return {name: tensor.data_ptr() for name, tensor in tensors_of(model).items()}

    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    write_checkpoint(tmp_path, format)
    _, values = write_checkpoint(tmp_path / "new", format, seed=1)
    with loaded(tmp_path) as (model, config):
        before = addresses()
        for _ in range(2):
            reload.start_reload(model)
            model.load_weights(load_file(tmp_path / "new" / "model.safetensors").items())
            reload.finish_reload(model, config.model_config, torch.device(DEVICE))
        assert addresses() == before
        check_linears(model, values, format)
        check_experts(model, values, format)


@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor", "gptq"])
def test_batch_invariance(tmp_path, monkeypatch, format):
    write_checkpoint(tmp_path, format, intermediate_size=4096)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with loaded(tmp_path) as (model, _):
        layer = model.get_submodule("model.layers.0.mlp.down_proj")
        assert layer.quant_method.keywords["batch_invariant"]
        x = (torch.randn(70, 4096) * torch.linspace(0.1, 9, 70)[:, None]).to(DEVICE, torch.bfloat16)
        assert torch.equal(layer(x[20:21])[0], layer(x)[0][20:21])


@pytest.mark.parametrize("format", ["fp8-block", "int8", "awq"])
def test_a_layer_compiles_into_one_graph(tmp_path, format):
    write_checkpoint(tmp_path, format)
    with loaded(tmp_path) as (model, _):
        layer = model.get_submodule("model.layers.0.self_attn.qkv_proj")
        x = torch.randn(5, 256).to(DEVICE, torch.bfloat16)
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        assert torch.equal(compiled(x)[0], layer(x)[0])


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


def test_a_layer_that_torch_ck_cannot_read_stays_with_vllm(tmp_path, monkeypatch, log):
    """Pretends that vLLM gave GPTQ layers a parameter which the plugin does not know."""
    write_checkpoint(tmp_path, "gptq", architecture="qwen3")
    with configured(tmp_path) as config:
        monkeypatch.setattr(torch_ck._vllm.weights, "_IDLE", {"bias"})
        model = initialize_model(config)
    assert not taken_layers(model)
    assert model.model.layers[1].mlp.down_proj.quant_method.kernel is not None
    assert log.text.count("mlp.down_proj to vLLM's kernels: its parameters are unexpected") == 1


def test_the_plugin_stays_off_where_a_seam_is_missing(monkeypatch, log):
    monkeypatch.delattr("vllm.model_executor.utils.refill_derived")
    for name in ("configs", "seams"):
        monkeypatch.delitem(sys.modules, f"torch_ck._vllm.{name}", raising=False)
        monkeypatch.delattr(torch_ck._vllm, name, raising=False)
    torch_ck._vllm.register()
    assert "torch_ck stays off" in log.text and "refill_derived" in log.text


@pytest.mark.parametrize("setting", ["", "0", "maybe"])
def test_without_the_setting_nothing_is_registered(monkeypatch, log, setting):
    monkeypatch.setenv("VLLM_USE_TORCH_CK", setting)
    monkeypatch.setattr(torch_ck._vllm, "import_module", pytest.fail)
    torch_ck._vllm.register()
    assert ("expected 1 or 0" in log.text) == (setting == "maybe")


def test_the_choice_enters_the_compile_key():
    torch_ck._vllm.register()
    assert envs.compile_factors()["VLLM_USE_TORCH_CK"] == torch_ck.__version__
