"""Checkpoints written by each format's own library, for a dense model and for a mixture."""

import copy
from types import SimpleNamespace

import pytest
import torch
from tiny_models import (
    TOKENS,
    check_against,
    looped,
    save_with_tokenizer,
    tiny_llama,
    tiny_mixture,
    transformers,
)

# isort: split
from checkpoints import edit_config, edit_tensors, int4_layer
from emulation import EmulatedLinear, distance
from torch import nn

import torch_ck

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(params=["dense", "mixture"])
def model(request):
    if request.param == "mixture":
        return tiny_mixture(inner=128)
    return tiny_llama(hidden_size=256, intermediate_size=384, num_hidden_layers=1)


def load(folder, device):
    return torch_ck.from_pretrained(folder, device, progress=False)


def projections(model):
    modules = model.named_modules()
    return [(n, m) for n, m in modules if n.endswith("_proj") and isinstance(m, nn.Linear)]


@pytest.mark.parametrize(
    ("preset", "inputs"),
    [
        ("FP8_BLOCK", ("fp8", (1, 128))),
        ("FP8_DYNAMIC", ("fp8", (1, -1))),
        ("FP8", ("fp8",)),
        ("W8A8", ("int8", (1, -1))),
        ("W8A16", ()),
        ("W4A16", ()),
        ("W4A16_ASYM", ()),
        ("MXFP4A16", ()),
        ("MXFP8", ("fp8", (1, 32), torch.uint8)),
        ("NVFP4A16", ()),
        ("NVFP4", ()),
        ("W4A8", ("int8", (1, -1))),
        ("W4AFP8", ("fp8", (1, -1))),
    ],
)
def test_compressed_tensors(device, tmp_path, model, preset, inputs):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, emulated = looped(model), looped(model)
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for index, (name, module) in enumerate(projections(model)):
        args = module.quantization_scheme.weights
        rows, columns = (1, 1, *module.weight_scale.shape)[-2:]
        blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        outer = {}
        if hasattr(module, "weight_global_scale"):
            outer["global_scale"] = generate_gparam(blocks.min(), blocks.max())
            module.weight_global_scale.data.copy_(outer["global_scale"])
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, **outer)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zero.view_as(module.weight_scale))
        weight = library.fake_quantize(module.weight.data, scale, zero, args, **outer)
        emulated.set_submodule(name, twin := EmulatedLinear(weight, module.bias, *inputs))
        if hasattr(module, "input_scale"):
            twin.static_scale = module.input_scale.data.fill_(2.0**-5 + index / 512)
            module.input_zero_point.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check_against(load(tmp_path, device), emulated)


def require_weights_near(model, original, limit):
    """A misread scale, zero point or order is off by far more than rounding is."""
    for name, linear in projections(original):
        holder, _, place = name.partition(".experts.")
        if place:
            index, part = place.split(".")
            gate_up, down = (
                x[int(index)] for x in model.get_submodule(holder).experts.dequantize()
            )
            weight = down if part == "down_proj" else gate_up.chunk(2)[part == "up_proj"]
        else:
            weight = model.get_submodule(name).dequantize()
        assert distance(weight, linear.weight.detach()) < limit, name


def emulate_layers(model, is_quantized, inputs=()):
    emulated = looped(model)
    for name, module in projections(emulated):
        if is_quantized(name):
            emulated.set_submodule(name, EmulatedLinear(module.weight, module.bias, *inputs))
    return emulated


def test_block_fp8_of_transformers(device, tmp_path, monkeypatch, model):
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # It asks for a GPU, which only its products need.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    config_type = transformers.FineGrainedFP8Config
    model.save_pretrained(tmp_path / "plain")
    theirs = type(model).from_pretrained(tmp_path / "plain", quantization_config=config_type())
    theirs.save_pretrained(tmp_path / "fp8")
    held = theirs.state_dict()
    for name, parameter in model.named_parameters():
        if (scale := held.get(f"{name}_scale_inv")) is not None:
            spread = scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
            parameter.data = held[name].float() * spread
    emulated = emulate_layers(model, bool, ("fp8", (1, 128)))
    check_against(load(tmp_path / "fp8", device), emulated)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_gpt_oss_as_transformers_reads_it(device, tmp_path):
    """Its writer is a GPU kernel from the hub. Any bytes are valid, so its reader is the judge."""
    model, stored = tiny_mixture("gpt_oss", inner=96), {}
    model.save_pretrained(tmp_path)
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            grid = (4, stack.shape[2], stack.shape[1] // 32)
            stored[name] = None
            stored[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            stored[f"{name}_scales"] = torch.randint(119, 123, grid, dtype=torch.uint8)
    edit_tensors(tmp_path, stored)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).float()
    emulated = emulate_layers(theirs, lambda name: "experts" in name)
    check_against(load(tmp_path, device), emulated)


def write_packed(folder, model, pack, settings, **options):
    """`pack` turns a layer on a grid of INT4 into the library's own. Returns the model's twin."""
    model, emulated = looped(model), looped(model)
    for name, linear in projections(model):
        _, scale, zero, groups, weight = int4_layer(*linear.weight.shape, 64, **options)
        linear.weight.data = weight.float()
        packed = pack(linear, scale.float(), zero.float(), groups.int())
        model.set_submodule(name, packed)
        emulated.set_submodule(name, EmulatedLinear(weight, packed.bias))
    model.save_pretrained(folder)
    edit_config(folder, quantization_config=settings | {"bits": 4, "group_size": 64})
    return emulated


def test_autoawq(device, tmp_path, model):
    library = pytest.importorskip("awq.modules.linear.gemm")

    def pack(linear, scale, zero, _):
        grids = {"scales": scale.T.contiguous(), "zeros": zero.T.contiguous()}
        return library.WQLinear_GEMM.from_linear(linear, 4, 64, **grids)

    emulated = write_packed(tmp_path, model, pack, {"quant_method": "awq"}, symmetric=False)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize(
    ("version", "sym", "desc_act"),
    [("gptq", True, False), ("gptq", False, True), ("gptq_v2", False, False)],
)
def test_gptqmodel(device, tmp_path, model, version, sym, desc_act):
    library = pytest.importorskip("gptqmodel.nn_modules.qlinear.torch")
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(linear, scale, zero, groups):
        sizes = linear.in_features, linear.out_features, linear.bias is not None
        packed = library.TorchLinear(4, 64, sym, desc_act, *sizes)
        packed.pack_original(linear, scale, zero, groups)
        if version == "gptq":
            config = SimpleNamespace(bits=4, pack_dtype=torch.int32)
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed

    settings = {"quant_method": "gptq", "checkpoint_format": version, "sym": sym}
    options = {"symmetric": sym, "shuffled": desc_act, "lowest_zero": int(version == "gptq")}
    emulated = write_packed(tmp_path, model, pack, settings | {"desc_act": desc_act}, **options)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize(
    ("scheme", "inputs"),
    [
        ("fp8", ("fp8",)),
        ("ptpc_fp8", ("fp8", (1, -1))),
        ("int8", ("int8",)),
        ("mxfp4", ("fp4", (1, 32), torch.uint8)),
        ("int4_wo_64", ()),
        ("uint4_wo_32", ()),
        ("int4_wo_per_channel", ()),
        ("uint4_wo_per_channel", ()),
        ("int4_fp8", ("fp8", (-1, -1))),
        ("nvfp4", ()),
    ],
)
def test_quark(device, tmp_path, model, scheme, inputs):
    library = pytest.importorskip("quark.torch")
    from quark.torch.utils.llm import preprocess_for_quantization

    emulated, model = looped(model), copy.deepcopy(model)
    preprocess_for_quantization(model)
    config = library.LLMTemplate.get(model.config.model_type).get_config(scheme)
    quantizer = library.ModelQuantizer(config)
    calibration = torch.utils.data.DataLoader(torch.randint(256, (2, 32)))
    model = quantizer.quantize_model(model, calibration)
    for name, module in projections(model):
        weight = module.get_quant_weight(module.weight)
        emulated.set_submodule(name, twin := EmulatedLinear(weight, module.bias, *inputs))
        if len(inputs) == 1:
            twin.static_scale = module.input_quantizer.scale.clone()
    library.export_safetensors(quantizer.freeze(model), tmp_path)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize(
    "recipe",
    [
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        "NVFP4_DEFAULT_CFG",
        "MXFP8_DEFAULT_CFG",
    ],
)
def test_modelopt(device, tmp_path, model, recipe):
    """The judge is the model from before quantizing."""
    library = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    original = looped(model)
    model.config.architectures = [type(model).__name__]
    library.quantize(model, getattr(library, recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path)
    require_weights_near(load(tmp_path, device), original, 0.11 if "FP4" in recipe else 0.03)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("auto_round", {"sym": True}),
        ("auto_round", {"sym": False}),
        ("auto_round:gptqmodel", {"sym": False}),
        ("auto_round", {"scheme": "W8A16"}),
        ("auto_gptq", {"layer_config": {"self_attn": {"bits": 8, "group_size": 64}}}),
        ("auto_awq", {"sym": False}),
    ],
)
def test_auto_round(device, tmp_path, format, options):
    """Only a dense model, since the tool changes Transformers' classes of experts for good."""
    library = pytest.importorskip("auto_round")
    model = tiny_llama(hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    save_with_tokenizer(model, tmp_path / "plain")
    tool = library.AutoRound(
        str(tmp_path / "plain"), iters=0, disable_opt_rtn=True, group_size=32, **options
    )
    tool.quantize_and_save(str(tmp_path / "out"), format=format)
    (config,) = (tmp_path / "out").rglob("config.json")
    require_weights_near(load(config.parent, device), model, 0.11)
