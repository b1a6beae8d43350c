"""Whole engines, each in a process that finds the plugin by its entry point alone."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import torch
from safetensors.torch import save_file
from served_checkpoints import write_checkpoint

import torch_ck

pytestmark = pytest.mark.slow

ON_GPU = torch.cuda.is_available()
TOKENS = torch.randint(256, (48,), generator=torch.Generator().manual_seed(0))
OPTIONS = {"max_model_len": 64, "max_num_seqs": 2, "worker_extension_cls": "vllm_worker.Extension"}
OPTIONS |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.01}
if not ON_GPU:
    OPTIONS |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
ENVIRONMENT = {} if ON_GPU else {"TORCHDYNAMO_DISABLE": "1"}  # vLLM compiles helpers even so


def run_engine(folder, prompt=None, plugin="1", **options):
    options = OPTIONS | {"skip_tokenizer_init": prompt is None} | options
    prompt, out = prompt or {"prompt_token_ids": TOKENS.tolist()}, folder / "answer.json"
    command = [sys.executable, Path(__file__).with_name("run_engine.py"), folder]
    command += [json.dumps(options), json.dumps(prompt), out]
    subprocess.run(
        command,
        env=os.environ | ENVIRONMENT | {"VLLM_USE_TORCH_CK": plugin},
        check=True,
        timeout=900,
    )
    return json.loads(out.read_text())


@torch.no_grad()
def logprobs_of(model, tokens=TOKENS):
    return (
        model(tokens[None]).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    )


def distance(logprobs, expected):
    """The median, since a rounding may send a token to another expert."""
    return (torch.as_tensor(logprobs) - torch.as_tensor(expected)).abs().median().item()


def test_a_real_model_answers(tmp_path):
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = torch_ck.from_pretrained(name, "cpu", scheme="fp8-row")
    tokenizer = AutoTokenizer.from_pretrained(name)
    torch_ck.save_pretrained(model, tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompt = "The capital of Italy is Rome. The capital of France is"
    answer = run_engine(tmp_path, prompt)
    expected = logprobs_of(model, torch.tensor(tokenizer.encode(prompt)))
    assert distance(answer["logprobs"], expected) < 0.2
    assert "Paris" in answer["text"]
    assert len(answer["taken"][0]) == 30 * 4


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize(("format", "by_expert"), [("fp8-block", True), ("awq", False)])
def test_two_ranks_follow_transformers(tmp_path, format, by_expert):
    model, _ = write_checkpoint(tmp_path, format, head_dim=128)
    answer = run_engine(tmp_path, tensor_parallel_size=2, enable_expert_parallel=by_expert)
    assert [len(layers) for layers in answer["taken"]] == [7, 7]
    assert distance(answer["logprobs"], logprobs_of(model)) < 0.08


@pytest.mark.parametrize(
    ("format", "architecture"), [("fp8-block", "qwen3_moe"), ("w4a16", "qwen3")]
)
def test_log_probabilities_follow_vllms_own_kernels(cuda, tmp_path, format, architecture):
    """Both runs share a compile cache."""
    model, _ = write_checkpoint(tmp_path, format, architecture=architecture)
    theirs, ours = (run_engine(tmp_path, plugin=setting) for setting in "01")
    assert ours["taken"][0] and not theirs["taken"][0]
    assert distance(ours["logprobs"], theirs["logprobs"]) < 0.12  # both have their errors
    assert distance(ours["logprobs"], logprobs_of(model)) < 0.08


def add_adapter(folder, model):
    """Writes a LoRA adapter, and merges it into Transformers' model."""
    tensors = {}
    for name, layer in model.named_modules():
        if name.endswith(("v_proj", "down_proj")):
            a, b = torch.randn(8, layer.in_features) / 8, torch.randn(layer.out_features, 8) / 8
            layer.weight.data += b @ a
            tensors |= {
                f"base_model.model.{name}.lora_{k}.weight": x for k, x in (("A", a), ("B", b))
            }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def test_the_server_runs_a_model_and_its_adapter(tmp_path):
    model, _ = write_checkpoint(tmp_path, "gptq", architecture="qwen3")
    expected = {str(tmp_path): logprobs_of(model)}
    add_adapter(tmp_path / "adapter", model)
    expected["adapted"] = logprobs_of(model)
    assert distance(*expected.values()) > 0.3

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", tmp_path]
    command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--enable-lora"]
    command += [f"--lora-modules=adapted={tmp_path / 'adapter'}"]
    for name, value in OPTIONS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    log, deadline = tmp_path / "log", time.monotonic() + 900
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=file, stderr=file) as server,
    ):
        try:
            while "startup complete" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            session = requests.Session()
            session.trust_env = False  # no proxy
            for name, logprobs in expected.items():
                body = {
                    "model": name,
                    "prompt": TOKENS.tolist(),
                    "max_tokens": 2,
                    "prompt_logprobs": 0,
                }
                reply = session.post(
                    f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=300
                )
                assert reply.ok, reply.text
                entries = reply.json()["choices"][0]["prompt_logprobs"][1:]
                assert distance([e.popitem()[1]["logprob"] for e in entries], logprobs) < 0.05
        finally:
            server.terminate()
    assert log.read_text().count("torch_ck runs model.layers.*.mlp.down_proj: INT4") == 1
    assert re.search(r"linear +\| +8 \| torch_ck", log.read_text())
