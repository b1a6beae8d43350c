"""Checkpoints of random codes and scales in each format, with the values that they stand for."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

E4M3 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
GROUP = 64


def packed(codes, dtype, order=None):
    """Along the last axis, from the lowest nibble up."""
    order = order or range(2 * dtype.itemsize)
    words = codes.unflatten(-1, (-1, len(order)))
    return sum(words[..., element] << 4 * place for place, element in enumerate(order)).to(dtype)


def spread(grid, n, k):
    rows = grid.double().repeat_interleave(n // grid.shape[0], 0)
    return rows.repeat_interleave(k // grid.shape[1], 1)


def scales(rows, columns, size):
    return (0.5 + torch.rand(rows, columns)) * size * (0.5 + torch.rand(1))


def eight_bits(dtype, block, name="weight_scale", static=False):
    def make(n, k):
        q = (torch.randn(n, k) * 32).clamp(-127, 127).to(dtype)
        scale = scales(
            *(1 if b == -1 else s // b for s, b in zip((n, k), block, strict=True)), 1e-3
        )
        tensors = {"weight": q, name: scale.reshape(()) if block == (-1, -1) else scale}
        tensors |= {"input_scale": torch.tensor(2.0**-4)} if static else {}
        return tensors, q.double() * spread(scale, n, k)

    return make


def int4(style, has_zeros):
    def make(n, k):
        codes, scale = torch.randint(1, 16, (n, k)), scales(n, k // GROUP, 0.008).bfloat16()
        zero = torch.randint(6, 11, scale.shape) if has_zeros else torch.full(scale.shape, 8)
        if style == "gptq":
            tensors = {"qweight": packed(codes, torch.int32).T, "scales": scale.T}
            tensors |= {"qzeros": packed(zero.T - 1, torch.int32)}
        elif style == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            tensors = {"qweight": packed(codes.T, torch.int32, order), "scales": scale.T}
            tensors |= {"qzeros": packed(zero.T, torch.int32, order)}
        else:
            tensors = {"weight_packed": packed(codes, torch.int32), "weight_scale": scale}
            tensors |= {"weight_shape": torch.tensor([n, k])}
            tensors |= {"weight_zero_point": packed(zero.T, torch.int32).T} if has_zeros else {}
        return tensors, (codes - spread(zero, n, k)) * spread(scale, n, k)

    return make


def mxfp4(n, k):
    codes, exponents = torch.randint(16, (n, k)), torch.randint(119, 122, (n, k // 32))
    tensors = {"weight_packed": packed(codes, torch.uint8), "weight_scale": exponents.byte()}
    return tensors, FP4[codes] * spread(2.0 ** (exponents - 127), n, k)


def nvfp4(is_compressed):
    def make(n, k):
        codes, scale = torch.randint(16, (n, k)), scales(n, k // 16, 100).to(E4M3)
        outer, q = scales(1, 1, 1e-4).reshape(()), packed(codes, torch.uint8)
        tensors = {"weight": q, "weight_scale_2": outer, "input_scale": torch.tensor(0.01)}
        if is_compressed:
            tensors = {"weight_packed": q, "weight_global_scale": 1 / outer.reshape(1)}
        return tensors | {"weight_scale": scale}, FP4[codes] * spread(scale, n, k) * outer

    return make


def compressed(format, bits, kind, weights, inputs=None):
    common = {"num_bits": bits, "type": kind, "symmetric": True}
    group = {"targets": ["Linear"], "weights": common | weights}
    group["input_activations"] = inputs and common | inputs
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


CHANNEL, TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
GROUPS = {"strategy": "group", "group_size": GROUP}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FP8 |= {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*.gate"]}

# The quantization_config, what makes a layer's tensors, and how its inputs are rounded.
FORMATS = {
    "fp8-block": (
        FP8 | {"weight_block_size": [128, 128]},
        eight_bits(E4M3, (128, 128), "weight_scale_inv"),
        (E4M3, 128),
    ),
    "fp8-tensor": (FP8, eight_bits(E4M3, (-1, -1)), (E4M3, -1)),
    "fp8-static": (
        FP8 | {"activation_scheme": "static"},
        eight_bits(E4M3, (-1, -1), static=True),
        (E4M3, None),
    ),
    "fp8-row": (
        compressed("float-quantized", 8, "float", CHANNEL, TOKEN),
        eight_bits(E4M3, (1, -1)),
        (E4M3, -1),
    ),
    "int8": (
        compressed("int-quantized", 8, "int", CHANNEL, TOKEN),
        eight_bits(torch.int8, (1, -1)),
        (torch.int8, -1),
    ),
    "gptq": (GPTQ, int4("gptq", False), None),
    "awq": (AWQ, int4("awq", True), None),
    "w4a16": (compressed("pack-quantized", 4, "int", GROUPS), int4("rows", False), None),
    "w4a16-zeros": (
        compressed("pack-quantized", 4, "int", GROUPS | {"symmetric": False}),
        int4("rows", True),
        None,
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", 4, "float", GROUPS | {"group_size": 32}),
        mxfp4,
        None,
    ),
    "nvfp4": (
        compressed(
            "nvfp4-pack-quantized", 4, "float", {"strategy": "tensor_group", "group_size": 16}
        ),
        nvfp4(True),
        None,
    ),
    "modelopt-nvfp4": (MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}, nvfp4(False), None),
    "modelopt-fp8": (
        MODELOPT | {"quant_algo": "FP8"},
        eight_bits(E4M3, (-1, -1), static=True),
        (E4M3, None),
    ),
}

SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
SIZES |= {"max_position_embeddings": 256, "initializer_range": 0.05, "attention_bias": True}
# The first layer stays dense.
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MIXTURE |= {"mlp_only_layers": [0]}


def write_checkpoint(folder, format, seed=0, architecture="qwen3_moe", **changes):
    """Returns Transformers' model on the dequantized weights, and those in float64 by name."""
    torch.manual_seed(seed)
    settings, make, _ = FORMATS[format]
    sizes = SIZES | (MIXTURE if architecture == "qwen3_moe" else {}) | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes)).eval()
    tensors, values = {}, {}
    for name, parameter in model.state_dict().items():
        layer, _, part = name.rpartition(".")
        if part == "gate_up_proj":
            halves = zip(("gate_proj", "up_proj"), parameter.chunk(2, 1), strict=True)
            places = {f"{layer}.{e}.{p}": w for p, half in halves for e, w in enumerate(half)}
        elif part == "down_proj":
            places = {f"{layer}.{e}.{part}": w for e, w in enumerate(parameter)}
        elif part == "weight" and "_proj" in layer:
            places = {layer: parameter}
        else:
            if part == "bias" and not layer.endswith("o_proj"):  # vLLM has none there
                parameter.normal_(std=0.1)
            tensors[name], places = parameter.copy_(parameter.bfloat16()).bfloat16(), {}
        for place, weight in places.items():
            stored, values[place] = make(*weight.shape)
            weight.copy_(values[place])
            tensors |= {f"{place}.{key}": tensor.contiguous() for key, tensor in stored.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    config |= {"dtype": "bfloat16", "quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return model, values
