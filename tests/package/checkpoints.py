"""Writes checkpoints for the formats whose own tools do not install everywhere.

Nibbles are packed by integer arithmetic, straight from each format's description. Every writer
returns a layer's stored tensors and the weight that they stand for.
"""

import copy
import json
import re
import shutil

import torch
from emulation import FP4_VALUES, EmulatedLinear
from safetensors.torch import load_file, save_file
from torch import nn

AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def words(codes, order=range(8)):
    """Packs the last axis. Nibble i of a word holds element order[i]."""
    eights = codes.long().unflatten(-1, (-1, 8)) & 0xF
    return sum(eights[..., element] << 4 * i for i, element in enumerate(order)).to(torch.int32)


def spread(grid, block, n, k):
    rows, columns = (torch.arange(size) // step for size, step in zip((n, k), block, strict=True))
    return grid.double()[rows][:, columns]


def random_scales(rows, columns, size, dtype=torch.float32):
    return (size * (0.5 + torch.rand(rows, columns))).to(dtype)


def fp8(block=None, name="weight_scale", dtype=torch.float32, shape=None, static=None):
    def write(n, k):
        gn, gk = (size if b == -1 else b for b, size in zip(block or (-1, -1), (n, k), strict=True))
        weight = (50 * torch.randn(n, k)).to(torch.float8_e4m3fn)
        scale = values = random_scales(-(-n // gn), -(-k // gk), 1e-3, torch.float16).to(dtype)
        if dtype == torch.uint8:
            scale = torch.randint(116, 119, scale.shape, dtype=dtype)
            values = 2.0 ** (scale.double() - 127)
        tensors = {"weight": weight, name: scale if shape is None else scale.reshape(shape)}
        tensors |= {static: torch.tensor(2.0**-5)} if static else {}
        return tensors, weight.double() * spread(values, (gn, gk), n, k)

    return write


def mxfp4(n, k):
    codes, scale = torch.randint(16, (n, k)), torch.randint(119, 123, (n, k // 32))
    values = FP4_VALUES[codes % 8] * (1 - codes // 8 * 2)
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
    weight = values * spread(2.0 ** (scale - 127.0), (1, 32), n, k)
    return {"weight": packed, "weight_scale": scale.byte()}, weight


def nvfp4(elements="weight", outer="weight_scale_2"):
    def write(n, k):
        tensors, weight = mxfp4(n, k)
        values = weight / spread(2.0 ** (tensors["weight_scale"] - 127.0), (1, 32), n, k)
        scale = random_scales(n, k // 16, 200, torch.float8_e4m3fn)
        factor = 1e-4 * (0.5 + torch.rand(()))
        stored = 1 / factor.reshape(1) if "global" in outer else factor
        tensors = {elements: tensors["weight"], "weight_scale": scale, outer: stored}
        return tensors, values * spread(scale, (1, 16), n, k) * factor

    return write


def with_tensors(write, **more):
    def write_more(n, k):
        tensors, weight = write(n, k)
        return tensors | more, weight

    return write_more


def gptq_int8(symmetric):
    def write(n, k):
        codes, scale = torch.randint(256, (n, k)), random_scales(n, k // 64, 5e-4, torch.float16)
        zero = torch.full(scale.shape, 128) if symmetric else torch.randint(100, 156, scale.shape)
        qweight, qzeros = (x.byte().contiguous().view(torch.int32) for x in (codes, zero.T - 1))
        weight = (codes - spread(zero, (1, 64), n, k)) * spread(scale, (1, 64), n, k)
        return {"qweight": qweight.T, "qzeros": qzeros, "scales": scale.T}, weight

    return write


def int4_layer(n, k, group, symmetric, lowest_zero=0, shuffled=False):
    group = k if group == -1 else group
    groups = (torch.randperm(k) if shuffled else torch.arange(k)) // group
    codes, scale = torch.randint(16, (n, k)), random_scales(n, -(-k // group), 0.008, torch.float16)
    zero = torch.full(scale.shape, 8) if symmetric else torch.randint(lowest_zero, 16, scale.shape)
    return codes, scale, zero, groups, (codes - zero[:, groups]) * scale.double()[:, groups]


def gptq(group, symmetric, zero_offset, shuffled=False):
    def write(n, k):
        codes, scale, zero, groups, weight = int4_layer(
            n, k, group, symmetric, zero_offset, shuffled
        )
        tensors = {"qweight": words(codes).T, "qzeros": words(zero.T - zero_offset)}
        return tensors | {"scales": scale.T, "g_idx": groups.int()}, weight

    return write


def awq(n, k):
    codes, scale, zero, _, weight = int4_layer(n, k, 64, symmetric=False)
    tensors = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zero.T, AWQ_ORDER)}
    return tensors | {"scales": scale.T}, weight


def quark_int4(signed, order):
    def write(n, k):
        codes, scale, zero, _, weight = int4_layer(n, k, 32, symmetric=signed)
        codes, zero = (words(x.T - (8 if signed else 0), order) for x in (codes, zero))
        return {"weight": codes, "weight_zero_point": zero, "weight_scale": scale.T}, weight

    return write


def quark_signed_awq(n, k):
    tensors, weight = quark_int4(True, AWQ_ORDER)(n, k)
    return dict(zip(("qweight", "qzeros", "scales"), tensors.values(), strict=True)), weight


def quark_int4_channels(two_stages):
    def write(n, k):
        codes, scale, _, _, weight = int4_layer(n, k, -1, symmetric=True)
        tensors = {"weight": words(codes - 8, AWQ_ORDER), "weight_scale": scale[:, 0]}
        if two_stages:
            tensors |= {"weight_scale": torch.tensor(0.25), "weight_scale_2": 4 * scale[:, 0]}
        return tensors, weight

    return write


def int4_in_bytes(n, k):
    codes, scale, _, _, weight = int4_layer(n, k, 32, symmetric=True)
    return {"weight": (codes - 8).char(), "weight_scale": scale}, weight


def compressed_activation_order(n, k):
    codes, scale, _, groups, weight = int4_layer(n, k, 32, symmetric=True, shuffled=True)
    tensors = {"weight_packed": words(codes), "weight_shape": torch.tensor([n, k])}
    return tensors | {"weight_scale": scale, "weight_g_idx": groups.int()}, weight


def quark(weight, inputs=None, pack_method="reorder"):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "export": {"weight_format": "real_quantized", "pack_method": pack_method},
        "exclude": ["lm_head"],
    }


def compressed(weights, inputs=None, targets=("Linear",), **more):
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}} | more


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "producer": {"name": "modelopt"}}


def entry(dtype, qscheme, **more):
    return {"dtype": dtype, "qscheme": qscheme, "is_dynamic": False} | more


BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
MX = entry("fp4", "per_group", group_size=32, scale_format="e8m0")
INT4_GROUPS = {"num_bits": 4, "type": "int", "group_size": 32, "actorder": "group"}
FP4_GROUPS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "iters": 200, "autoround_version": "0.5"}
INT4_CHANNELS = entry("int4", "per_channel", ch_axis=0)
FOLDED = {"config_groups": {"R1": {"apply": [{"location": "weight_input"}]}}}

# A name for the test: the settings, the writer, and how inputs are quantized.
FORMATS = {
    "block": (BLOCK_FP8, fp8((128, 128), "weight_scale_inv"), ("fp8", (1, 128))),
    "block-half-scales": (
        BLOCK_FP8,
        fp8((128, 128), "weight_scale_inv", torch.float16),
        ("fp8", (1, 128)),
    ),
    "block-ue8m0": (
        BLOCK_FP8 | {"scale_fmt": "ue8m0", "weight_block_size": [32, 32]},
        fp8((32, 32), "scale", torch.uint8),
        ("fp8", (1, 32), torch.uint8),
    ),
    "fp8-static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        fp8(shape=(), static="input_scale"),
        ("fp8",),
    ),
    "gptq": (GPTQ, gptq(64, True, 1), ()),
    "gptq-mislabelled": (GPTQ | {"group_size": -1}, gptq(-1, True, 0), ()),
    "gptq-v2": (GPTQ | {"sym": False, "format": "gptq_v2"}, gptq(64, False, 0), ()),
    "gptq-order": (
        GPTQ | {"sym": False, "desc_act": True, "group_size": 128},
        gptq(128, False, 1, shuffled=True),
        (),
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq, ()),
    "compressed-order": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": {"targets": ["re:.*_proj$"], "weights": INT4_GROUPS}},
        },
        compressed_activation_order,
        (),
    ),
    "quark-tensor": (
        quark(entry("fp8_e4m3", "per_tensor"), entry("fp8_e4m3", "per_tensor")),
        fp8(shape=(), static="input_scale"),
        ("fp8",),
    ),
    "quark-channel": (
        quark(entry("fp8_e4m3", "per_channel"), entry("fp8_e4m3", "per_channel", is_dynamic=True)),
        fp8((1, -1), shape=(-1,)),
        ("fp8", (1, -1)),
    ),
    "quark-block": (
        quark(entry("fp8_e4m3", "per_block", block_size=[128, 128])),
        fp8((128, 128)),
        (),
    ),
    "quark-mxfp4": (quark(MX, MX | {"is_dynamic": True}), mxfp4, ("fp4", (1, 32), torch.uint8)),
    "quark-int4": (
        quark(entry("int4", "per_group", group_size=32)),
        quark_int4(True, AWQ_ORDER),
        (),
    ),
    "quark-uint4": (
        quark(entry("uint4", "per_group", group_size=32), pack_method="order"),
        quark_int4(False, range(8)),
        (),
    ),
    "quark-int4-channel": (quark(INT4_CHANNELS), quark_int4_channels(False), ()),
    "quark-w4a8": (
        quark(
            [entry("fp8_e4m3", "per_tensor"), INT4_CHANNELS],
            entry("fp8_e4m3", "per_channel", is_dynamic=True),
        ),
        quark_int4_channels(True),
        ("fp8", (1, -1)),
    ),
    "quark-awq": (
        {"quant_method": "awq", "group_size": 32, "zero_point": False, "pack_method": "reorder"},
        quark_signed_awq,
        (),
    ),
    "compressed-nvfp4": (
        compressed(FP4_GROUPS, FP4_GROUPS | {"dynamic": "local"}),
        with_tensors(
            nvfp4("weight_packed", "weight_global_scale"), input_global_scale=torch.ones(1)
        ),
        (),
    ),
    "compressed-w4a8-rotated": (
        compressed({"num_bits": 4, "group_size": 32}, FP8_TOKENS, transform_config=FOLDED),
        int4_in_bytes,
        ("fp8", (1, -1)),
    ),
    "modelopt-fp8": (modelopt("FP8"), fp8(shape=(), static="input_scale"), ("fp8",)),
    "modelopt-nvfp4": (modelopt("NVFP4"), with_tensors(nvfp4(), input_scale=torch.ones(())), ()),
    "mxfp8": (
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        fp8((1, 32), "weight_scale_inv", torch.uint8),
        ("fp8", (1, 32), torch.uint8),
    ),
    "fbgemm": (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        fp8((1, -1)),
        ("fp8", (1, -1)),
    ),
    "gptq-int8": (GPTQ | {"bits": 8}, gptq_int8(symmetric=True), ()),
    "auto-round": (
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False},
        gptq(64, False, 0),
        (),
    ),
    "auto-round-awq": (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, awq, ()),
}


def write_checkpoint(folder, model, format):
    """Saves `model` with random quantized layers. Returns its twin on the dequantized weights."""
    settings, write, inputs = FORMATS[format]
    model.save_pretrained(folder)
    emulated, stored = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and name.endswith(("_proj", "_mqa", "w1", "w2", "w3")):
            tensors, weight = write(*module.weight.shape)
            stored |= {f"{name}.weight": None} | {f"{name}.{k}": t for k, t in tensors.items()}
            emulated.set_submodule(name, twin := EmulatedLinear(weight, module.bias, *inputs))
            twin.static_scale = tensors.get("input_scale")
    if model.config.model_type == "mixtral":
        stored = {key.replace(".mlp.", ".block_sparse_moe."): t for key, t in stored.items()}
    edit_tensors(folder, stored)
    edit_config(folder, quantization_config=settings)
    return emulated


def quantize_files(folder, model, formats):
    """Quantizes tensors under the names and shapes that the architecture's files give them.

    `formats` maps a pattern of keys to a writer. Returns Transformers' model on the same values.
    """
    model.save_pretrained(folder / "plain")
    plain, stored = load_file(folder / "plain" / "model.safetensors"), {}
    for pattern, write in formats.items():
        keys = [key for key in plain if re.search(pattern, key) and key not in stored]
        assert keys, pattern
        for key in keys:
            stack = [write(*plain[key].shape[-2:]) for _ in range(plain[key].shape[:-2].numel())]
            is_stack, stored[key] = plain[key].ndim == 3, None
            plain[key] = torch.stack([weight for _, weight in stack]).view_as(plain[key]).float()
            for part, tensor in stack[0][0].items():
                name = key.removesuffix("weight") + part
                name = name if key.endswith(".weight") else key + part.removeprefix("weight")
                stored[name] = torch.stack([x[part] for x, _ in stack]) if is_stack else tensor
    shutil.copytree(folder / "plain", folder, dirs_exist_ok=True)
    edit_tensors(folder, stored)
    edit_tensors(folder / "plain", plain)
    reference, report = type(model).from_pretrained(folder / "plain", output_loading_info=True)
    assert not report["missing_keys"]
    return reference


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    tensors = {key: t.contiguous().clone() for key, t in tensors.items() if t is not None}
    save_file(tensors, path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
