"""Transformers' mixtures of experts: quantizing, loading and saving them."""

import copy
import re

import pytest
import torch
from tiny_models import (
    TOKENS,
    check_against,
    distance_of_mixtures,
    looped,
    tiny_mixture,
    transformers,
)

# isort: split
from checkpoints import FORMATS, edit_config, edit_tensors, mxfp4, write_checkpoint
from emulation import (
    ALL_SCHEMES,
    SCHEMES,
    EmulatedLinear,
    distance,
    emulate_model,
    same_bits,
    same_state,
)

import torch_ck
from torch_ck import QuantExperts
from torch_ck._cli import main

pytestmark = pytest.mark.slow

EXPERTS = "model.layers.0.mlp.experts"


def load(folder, device="cpu", **options):
    return torch_ck.from_pretrained(folder, device, progress=False, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(device, tmp_path, format):
    emulated = write_checkpoint(tmp_path, looped(tiny_mixture()), format)
    check_against(load(tmp_path, device), emulated)


@pytest.mark.parametrize(
    ("architecture", "format"),
    [("deepseek_v3", "block"), ("mixtral", "awq"), ("gpt_oss", "quark-mxfp4")],
)
def test_other_architectures(device, tmp_path, architecture, format):
    emulated = write_checkpoint(tmp_path, looped(tiny_mixture(architecture)), format)
    model = load(tmp_path, device)
    check_against(model, emulated)
    assert model.generate(TOKENS[:1].to(device), min_new_tokens=2, max_new_tokens=2).shape == (
        1,
        14,
    )


@pytest.mark.parametrize(
    ("format", "suffixes", "is_transposed"),
    [
        ("block", {"weight": "", "weight_scale_inv": "_scale_inv"}, False),
        ("block", {"weight": "", "weight_scale_inv": "_scale_inv"}, True),
        ("quark-tensor", {x: f".{x}" for x in ("weight", "weight_scale", "input_scale")}, False),
    ],
)
def test_stacked_tensors(device, tmp_path, format, suffixes, is_transposed):
    model, (settings, write, inputs) = tiny_mixture(), FORMATS[format]
    model.save_pretrained(tmp_path, save_original_format=False)
    emulated, stored = looped(model), {}
    for name, shape in (("gate_up_proj", (384, 256)), ("down_proj", (256, 192))):
        layers = [write(*shape) for _ in range(4)]
        for index, (tensors, weight) in enumerate(layers):
            twin, expert = EmulatedLinear(weight, None, *inputs), emulated.get_submodule(EXPERTS)
            if "input_scale" in tensors:
                twin.static_scale = tensors["input_scale"].mul_(1 + index)
            for part in ("gate_proj", "up_proj") if name == "gate_up_proj" else ():
                del expert[index][part]
            expert[index].pop("down_proj") if name == "gate_up_proj" else None
            expert[index][name] = twin
        stored[f"{EXPERTS}.{name}"] = None
        for part, suffix in suffixes.items():
            stack = torch.stack([tensors[part] for tensors, _ in layers])
            stored[f"{EXPERTS}.{name}{suffix}"] = stack.mT if is_transposed else stack
    edit_tensors(tmp_path, stored)
    edit_config(tmp_path, quantization_config=settings)
    check_against(load(tmp_path, device), emulated)


def test_fp4_experts_in_an_fp8_checkpoint(tmp_path):
    emulated, stored = write_checkpoint(tmp_path, looped(tiny_mixture()), "block"), {}
    for name, twin in emulated.get_submodule(EXPERTS).named_modules(prefix=EXPERTS):
        if isinstance(twin, EmulatedLinear):
            tensors, twin.values = mxfp4(*twin.values.shape)
            stored[f"{name}.weight"] = tensors["weight"].view(torch.int8)
            stored[f"{name}.weight_scale_inv"] = tensors["weight_scale"]
    edit_tensors(tmp_path, stored)
    edit_config(tmp_path, expert_dtype="fp4")
    check_against(load(tmp_path), emulated)


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("qwen3_moe", "fp8-block"),
        ("qwen2_moe", "fp8-tensor"),  # a linear layer gates the shared expert
        ("mixtral", "int4-group"),
        ("deepseek_v3", "fp8-row"),
        ("granitemoe", "int8-row"),  # stacks in the file
        ("gpt_oss", "mxfp4"),  # transposed, with biases and alternating rows
        ("nemotron_h", "int8-row"),  # no gate
    ],
)
def test_quantizing_in_memory_and_while_loading(device, tmp_path, architecture, scheme):
    model = tiny_mixture(architecture)
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    emulated = emulate_model(looped(model), scheme)
    torch_ck.quantize_model(model.to(device), scheme)
    loaded = load(tmp_path, device, scheme=scheme)
    assert same_state(loaded.state_dict(), model.state_dict())
    check_against(loaded, emulated)


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "deepseek_v4"])
def test_skipped_experts_load_as_they_are(tmp_path, architecture):
    model, skip = tiny_mixture(architecture), ["lm_head", "experts"]
    model.save_pretrained(tmp_path)
    expected = torch_ck.quantize_model(model, skip=skip).state_dict()
    assert expected[f"{EXPERTS}.down_proj"].dtype == torch.float32
    assert same_state(load(tmp_path, scheme="fp8-block", skip=skip).state_dict(), expected)


def test_experts_of_an_unknown_kind_draw_a_warning():
    model = tiny_mixture()
    model.get_submodule(EXPERTS).norm = torch.nn.RMSNorm(256)
    with pytest.warns(UserWarning, match=f"such as {EXPERTS}, stay unquantized"):
        torch_ck.quantize_model(model)
    assert not isinstance(model.get_submodule(EXPERTS), QuantExperts)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight_scale_inv": None}, "2.up_proj.weight_scale is missing"),
        ({"weight_scale_inv": None, "weight": None}, "2.up_proj is missing"),
        ({"weight_scale_inv": torch.ones(1, 2)}, "2.up_proj.weight_scale_inv has shape [1, 2]"),
        ({"weight": torch.ones(192, 256)}, "2.up_proj.weight has dtype torch.float32"),
        ({"weight": torch.ones(192, 256).to(torch.float8_e5m2)}, "expert 2 differs"),
    ],
)
def test_bad_experts_are_named(tmp_path, changes, cause):
    write_checkpoint(tmp_path, looped(tiny_mixture()), "block")
    edit_tensors(tmp_path, {f"{EXPERTS}.2.up_proj.{part}": t for part, t in changes.items()})
    with pytest.raises(ValueError, match=f"{tmp_path}.*{EXPERTS}.*{re.escape(cause)}"):
        load(tmp_path)


def test_a_stack_of_too_few_experts_is_named(tmp_path):
    tiny_mixture("gpt_oss").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_bias": torch.ones(3, 256)})
    with pytest.raises(
        ValueError, match=r"down_proj_bias has shape \[3, 256\]; expected \[4, 256\]"
    ):
        load(tmp_path, scheme="mxfp4")


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        *(("qwen3_moe", scheme) for scheme in SCHEMES),
        ("mixtral", "fp8-block"),
        ("gpt_oss", "mxfp4"),
    ],
)
@torch.no_grad()
def test_transformers_reads_what_is_saved(tmp_path, architecture, scheme):
    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    model = tiny_mixture(architecture)
    emulated = emulate_model(looped(model), scheme)
    skip = ["lm_head", "self_attn"] if architecture == "gpt_oss" else ["lm_head"]
    model.save_pretrained(tmp_path / "in")
    main(
        [
            "quantize",
            *(str(tmp_path / x) for x in ("in", "out")),
            "--scheme",
            scheme,
            "--skip",
            *skip,
        ]
    )
    ours = load(tmp_path / "out")
    torch_ck.quantize_model(model, scheme, skip)
    assert distance(ours(TOKENS).logits, model(TOKENS).logits) < 0.01

    config_type = "FineGrainedFP8Config" if "block" in scheme else "CompressedTensorsConfig"
    config_type = "Mxfp4Config" if architecture == "gpt_oss" else config_type
    options = {"quantization_config": getattr(transformers, config_type)(dequantize=True)}
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, **options
    )
    assert not any(report.values())
    read = looped(theirs)
    for name, twin in emulated.get_submodule(EXPERTS).named_modules(prefix=EXPERTS):
        if isinstance(twin, EmulatedLinear):
            weight = read.get_submodule(name).weight.double()
            torch.testing.assert_close(weight, twin.values, rtol=2**-8, atol=0)
    assert distance(theirs.float()(TOKENS).logits, ours(TOKENS).logits) < 0.12
    if config_type == "CompressedTensorsConfig":  # which by default stays compressed until it runs
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "out", dtype=torch.bfloat16
        )
        assert distance(theirs(TOKENS).logits, ours(TOKENS).logits) < 0.12


@pytest.mark.parametrize(
    ("scheme", "skip"), [("int4-group", "experts"), ("int4-group", "1.mlp"), ("fp8-block", "1.mlp")]
)
@torch.no_grad()
def test_transformers_reads_experts_that_were_skipped(tmp_path, scheme, skip):
    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    model = tiny_mixture("mixtral", inner=128, num_hidden_layers=2)
    torch_ck.quantize_model(model, scheme, ["lm_head", skip]).save_pretrained(tmp_path)
    assert same_state(load(tmp_path).state_dict(), model.state_dict())
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    theirs, report = type(model).from_pretrained(
        tmp_path, output_loading_info=True, **(options if "fp8" in scheme else {})
    )
    assert not any(report.values())
    skipped = [m.model.layers[1].mlp.experts.state_dict() for m in (theirs, model)]
    assert same_state(*skipped)


def test_stacks_are_saved_as_transformers_holds_them(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model = torch_ck.quantize_model(tiny_mixture("granitemoe", inner=128))
    with pytest.warns(UserWarning, match="only on a GPU"):
        model.save_pretrained(tmp_path)
    assert same_state(load(tmp_path).state_dict(), model.state_dict())

    # It then loads as it would on a GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    theirs = type(model).from_pretrained(tmp_path).state_dict()
    for key, tensor in model.state_dict().items():
        if ".experts." in key:
            their_key = key.replace(".weight_scale", "_scale_inv").removesuffix(".weight")
            assert same_bits(theirs[their_key], tensor)


def test_what_transformers_would_misread_is_not_saved(tmp_path):
    for architecture, scheme, message in [
        ("gpt_oss", "mxfp4", "with self_attn and lm_head in skip"),
        ("granitemoe", "int8-row", "is stored stacked"),
    ]:
        with pytest.raises(ValueError, match=message):
            torch_ck.quantize_model(tiny_mixture(architecture), scheme).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", sorted(ALL_SCHEMES.keys() - SCHEMES.keys()))
def test_experts_that_only_others_read_are_saved_with_a_warning(tmp_path, scheme):
    model = torch_ck.quantize_model(tiny_mixture(), scheme)
    with pytest.warns(UserWarning, match="Transformers' own reader"):
        model.save_pretrained(tmp_path)
    assert same_state(load(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "nemotron_h"])
@torch.no_grad()
def test_a_mixture_can_be_pickled(tmp_path, architecture):
    model = torch_ck.quantize_model(tiny_mixture(architecture))
    torch.save(model, tmp_path / "model.pt")
    again = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(*(x(TOKENS, use_cache=False).logits for x in (again, model)))


@pytest.mark.parametrize("architecture", ["deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_a_merged_mixture_is_one_graph_for_every_length(device, architecture):
    model = torch_ck.quantize_model(tiny_mixture(architecture).to(device), "fp8-block")
    merged, graphs = torch_ck.merge_projections(copy.deepcopy(model)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    compiled = torch.compile(merged, fullgraph=True, backend=backend)
    for length in (3, 12):
        tokens = TOKENS[:, :length].contiguous().to(device)
        torch._dynamo.mark_dynamic(tokens, 1)
        logits = compiled(tokens, use_cache=False).logits
        assert distance_of_mixtures(logits, model(tokens).logits) < 0.05
    (graph,) = graphs
    targets = [node.target for node in graph.graph.nodes]
    assert targets.count(torch.ops.ck.grouped_quant_gemm.default) == 2
    assert targets.count(torch.ops.ck.quant_gemm.default) == (2 if "gpt" in architecture else 6)
