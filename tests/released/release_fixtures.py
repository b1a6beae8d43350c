"""Writes what users of a release may have stored, and the interface that they wrote against.

    PYTHONPATH=<a built checkout of the release> python release_fixtures.py

The files go into a folder named for the release, and are never rewritten.
"""

import inspect
import json
import pickle
from pathlib import Path

import torch
from torch import nn

import torch_ck
from torch_ck import QuantExperts, QuantLinear, layouts
from torch_ck._cli import _parser

SCHEMES = ("fp8-block", "fp8-row", "fp8-tensor", "int8-row", "int4-group", "mxfp4")
OPS = ("quant_gemm", "quant_gemm_out", "grouped_quant_gemm", "quant_gemm_list", "quantize")
OPS += ("mhc_pre", "mhc_post")
N, K = 40, 144  # both end inside a tile or a block


def public_objects():
    objects = {name: getattr(torch_ck, name) for name in torch_ck.__all__ if name != "layouts"}
    return objects | {f"layouts.{name}": getattr(layouts, name) for name in layouts.__all__}


def interface():
    callables = public_objects() | {"QuantLinear.from_linear": QuantLinear.from_linear}
    for name, value in public_objects().items():
        if isinstance(value, type) and issubclass(value, nn.Module):
            callables[f"{name}.forward"] = value.forward
    commands = next(action for action in _parser()._actions if action.choices).choices
    return {
        "signatures": {
            name: [
                f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}"
                for p in inspect.signature(value).parameters.values()
            ]
            for name, value in callables.items()
        },
        "schemas": {name: str(getattr(torch.ops.ck, name).default._schema) for name in OPS},
        "commands": {
            name: [
                f"{(a.option_strings or [a.dest])[-1]} nargs={a.nargs} default={a.default!r}"
                for a in parser._actions
            ]
            for name, parser in commands.items()
        },
    }


def linear_from(weight, bias):
    linear = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    linear.load_state_dict({"weight": weight, "bias": bias})
    return linear.eval()


def new_layer(scheme, k=K, n=N):
    """`gptq` and `static` have the tensors that no scheme makes."""
    if scheme == "gptq":
        q, zero = torch.randint(256, (n, k // 2)).byte(), torch.randint(16, (n, k // 16)).byte()
        scale = (torch.rand(n, k // 16) / 64).half()
        return QuantLinear(q, scale, weight_zero=zero, input_order=torch.randperm(k)).eval()
    if scheme == "static":
        pair = torch_ck.quantize(torch.randn(n, k), block_size=(-1, -1))
        return QuantLinear(*pair, activations="fp8", input_scale=torch.rand(1) / 50 + 0.01).eval()
    return QuantLinear.from_linear(nn.Linear(k, n, dtype=torch.bfloat16), scheme).eval()


def new_experts(scheme):
    shapes = [(32, 16), (32, 16), (16, 32)]
    return QuantExperts([[new_layer(scheme, *s) for s in shapes] for _ in range(3)]).eval()


def new_merged():
    layers = {name: new_layer("int8-row", n=16) for name in ("gate_proj", "up_proj")}
    return torch_ck.merge_projections(nn.ModuleDict(layers))


def record(module, *inputs):
    return {"state": module.state_dict(), "inputs": inputs, "output": module(*inputs)}


def write_layers(folder):
    x = torch.randn(3, K)
    original = {"weight": torch.randn(N, K).bfloat16(), "bias": torch.randn(N).bfloat16()}
    layers = {s: QuantLinear.from_linear(linear_from(**original), s) for s in SCHEMES}
    layers |= {name: new_layer(name) for name in ("gptq", "static")}
    routed = torch.randn(4, 32), torch.randint(3, (4, 2)), torch.rand(4, 2)
    experts = {name: new_experts(name) for name in ("fp8-block", "fp8-tensor", "mxfp4", "gptq")}
    merged = new_merged()
    weight, scale = torch_ck.quantize(torch.randn(128, 32), block_size=(1, -1))
    states = {
        "original": original,
        "layers": {name: record(layer, x) for name, layer in layers.items()},
        "experts": {name: record(module, *routed) for name, module in experts.items()},
        "merged": {"state": merged.state_dict(), "outputs": [m(x) for m in merged.values()]},
        "layouts": {
            "plain": weight,
            "scale": scale,
            "shuffled": [torch_ck.preshuffle(weight, permute_n) for permute_n in (False, True)],
        },
    }
    torch.save(states, folder / "states.pt")
    torch.save({"layers": layers, "experts": experts, "merged": merged}, folder / "modules.pt")
    torch.save(layers["fp8-block"], folder / "layer.pt")
    (folder / "names.pickle").write_bytes(pickle.dumps(public_objects()))

    for kind, module, inputs in [
        ("layers", layers["fp8-block"], (x,)),
        ("experts", experts["mxfp4"], routed),
    ]:
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        torch.export.save(program, folder / f"{kind}.pt2")


def write_checkpoints(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    mixture = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    tokens, logits = torch.randint(32, (1, 6)), {}
    for architecture, scheme in [
        *(("llama", scheme) for scheme in SCHEMES),
        *(("qwen3_moe", scheme) for scheme in ("fp8-block", "int4-group")),
    ]:
        config = AutoConfig.for_model(
            architecture, **sizes | ({} if architecture == "llama" else mixture)
        )
        model = torch_ck.quantize_model(AutoModelForCausalLM.from_config(config).eval(), scheme)
        model.save_pretrained(folder / f"{architecture}-{scheme}")
        logits[f"{architecture}-{scheme}"] = model(tokens).logits
    torch.save({"tokens": tokens, "logits": logits}, folder / "logits.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    release = Path(__file__).parent / torch_ck.__version__
    release.mkdir()
    facts = interface() | {"torch": torch.__version__.split("+")[0]}
    (release / "interface.json").write_text(json.dumps(facts, indent=1) + "\n")
    write_layers(release)
    write_checkpoints(release)
