"""Runs this file on two gloo ranks, which check themselves against single-process results."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import TOKENS, looped, save_with_tokenizer, tiny_llama, tiny_mixture

# isort: split
from checkpoints import write_checkpoint
from emulation import ALL_SCHEMES, distance
from guide import examples
from torch import distributed, nn

import torch_ck
from torch_ck import ColumnParallelLinear, QuantLinear, RowParallelLinear

FORMATS = ("block", "fp8-static", "gptq-order", "awq")
# Halves of 384 are 192 wide and start inside a block. Both ranks need the one key-value head.
MIXTURES = {
    "aligned": ("block", "qwen3_moe", {"inner": 256}),
    "unaligned": ("block", "qwen3_moe", {"inner": 384, "num_key_value_heads": 1}),
    "unequal": ("block", "qwen3_moe", {"inner": 208}),  # 96 and 112
    "latent": ("quark-channel", "deepseek_v3", {}),
    "static": ("fp8-static", "qwen3_moe", {}),
    "weight-only": ("awq", "gpt_oss", {"inner": 384}),
    "ordered": ("gptq-order", "mixtral", {"inner": 256}),
    "alternating": ("gptq-order", "gpt_oss", {"inner": 256}),
    "alternating-mx": ("quark-mxfp4", "gpt_oss", {"inner": 160}),
}
# The others have an activation order, or ranks that share an input's scale.
ON_QUANT_MOE = ("aligned", "static", "weight-only")


@pytest.mark.slow
def test_two_ranks_give_the_single_process_result(tmp_path):
    save_with_tokenizer(tiny_llama(), tmp_path / "plain")
    for format in FORMATS:
        write_checkpoint(tmp_path / format, tiny_llama(), format)
    for name, (format, architecture, sizes) in MIXTURES.items():
        write_checkpoint(tmp_path / name, looped(tiny_mixture(architecture, **sizes)), format)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", __file__, str(tmp_path)]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "-1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(Path(torch_ck.__file__).parents[1]),
    }
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-6000:]
    assert run.stdout.count("checked") == 2


def check_layers(rank):
    # Halves of 256 are aligned with the blocks. Halves of 192 and 144 start inside one.
    for size in (512, 384, 288):
        torch.manual_seed(0)
        linear = nn.Linear(size, size).eval()
        linear.weight.data *= torch.linspace(0.2, 3, size) * torch.linspace(3, 0.2, size)[:, None]
        x = torch.randn(2, 3, size) * torch.linspace(0.2, 3, size)
        layers = [QuantLinear.from_linear(linear, scheme) for scheme in ALL_SCHEMES]
        layers += [linear, QuantLinear.from_linear(linear, "mxfp4", activations="fp4")]
        for layer in layers:
            for parallel, given, expected in [
                (ColumnParallelLinear(layer), x, layer(x).chunk(2, -1)[rank]),
                (ColumnParallelLinear(layer, gather_output=True), x, layer(x)),
                (RowParallelLinear(layer), x.chunk(2, -1)[rank], layer(x)),
                (RowParallelLinear(layer, split_input=True), x, layer(x)),
            ]:
                torch.testing.assert_close(parallel(given), expected, rtol=1e-4, atol=1e-4)
                assert parallel(given[:0]).shape == expected[:0].shape
                assert parallel.shard.weight.untyped_storage().nbytes() < 0.56 * layer.weight.nbytes

    with pytest.raises(RuntimeError, match="64 features; expected 32"):
        RowParallelLinear(nn.Linear(32, 8), split_input=True)(torch.ones(64))
    with pytest.raises(ValueError, match="33 outputs"):
        ColumnParallelLinear(nn.Linear(32, 33))
    with pytest.raises(ValueError, match="multiple of 16"):
        RowParallelLinear(QuantLinear.from_linear(nn.Linear(272, 16)))


def require_same_logits(model, whole, name):
    expected = whole(TOKENS).logits
    for _ in ("apart", "merged"):
        # The median, since a sum's last place may flip a rounding of some token's activations.
        errors = map(distance, model(TOKENS).logits.flatten(0, 1), expected.flatten(0, 1))
        errors = torch.tensor(list(errors))
        assert errors.median() < 2e-3, (name, errors)
        assert errors.max() < 0.1, (name, errors)
        torch_ck.merge_projections(model)


def check_models(folder):
    for name, scheme in [*((format, None) for format in FORMATS), ("plain", "int8-row")]:
        options = {"scheme": scheme, "skip": ["lm_head", "layers.0.mlp"], "progress": False}
        whole = torch_ck.from_pretrained(folder / name, **options)
        model = torch_ck.from_pretrained(folder / name, tensor_parallel=True, **options)
        sizes = [sum(t.nbytes for t in m.state_dict().values()) for m in (model, whole)]
        assert sizes[0] < 0.7 * sizes[1]
        require_same_logits(model, whole, name)


def check_in_16_bits(shard, experts, x, *routing, on_the_op):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = shard(x.bfloat16(), *routing)
    assert any(event.name == "ck::quant_moe_out" for event in profile.events()) == on_the_op
    if on_the_op:
        expected = experts(x.bfloat16(), *routing)
        torch.testing.assert_close(out, expected, rtol=2**-7, atol=expected.std().item() / 64)


def check_mixtures(folder):
    for name in MIXTURES:
        whole = torch_ck.from_pretrained(folder / name, progress=False)
        model = torch_ck.from_pretrained(folder / name, tensor_parallel=True, progress=False)
        shard, experts = (m.model.layers[0].mlp.experts for m in (model, whole))
        for stack, whole_stack in zip(shard.children(), experts.children(), strict=False):
            assert stack.weight.untyped_storage().nbytes() < 0.61 * whole_stack.weight.nbytes
        torch.manual_seed(0)
        inputs = torch.randn(9, 256), torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)
        torch.testing.assert_close(shard(*inputs), experts(*inputs), rtol=1e-4, atol=1e-4)
        check_in_16_bits(shard, experts, *inputs, on_the_op=name in ON_QUANT_MOE)
        assert shard(*(tensor[:0] for tensor in inputs)).shape == (0, 256)
        require_same_logits(model, whole, name)
        tokens = [m.generate(TOKENS[:1], max_new_tokens=2) for m in (model, whole)]
        assert torch.equal(*tokens)
        with pytest.raises(ValueError, match=r"sharded|activation order"):
            model.save_pretrained(folder / "refused")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    start, _, end = examples(folder / "plain", distributed=True).rpartition("dist.destroy")
    exec(start, names := {})
    with torch.no_grad():
        check_layers(distributed.get_rank())
        check_models(folder)
        check_mixtures(folder)
    exec("dist.destroy" + end, names)
    print("checked")
