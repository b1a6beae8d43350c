"""The ops through the real HIP runtime. test_runtime.py runs this file under stand_in.py."""

import os

import mhc_problems
import pytest
import reference
import torch
from huggingface_hub import hf_hub_download
from problems import BLOCK, FAMILIES, GROUP, Case, GroupedCase
from safetensors import safe_open

from torch_ck._ops import library

ck = torch.ops.ck
GPU = torch.device("cuda:0")
TARGET = torch.cuda.get_device_properties(GPU).gcnArchName.partition(":")[0]
NATIVE_FP8 = "e4m3fnuz" if TARGET == "gfx942" else "e4m3"
PROJECTIONS = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


def on(device, arguments):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def verify(problem, out, device=GPU):
    assert out.device == device
    problem.verify(out.cpu())


def sliced_problem(seed=0):
    case = Case(a=NATIVE_FP8, b=NATIVE_FP8, split_k=3, data="gaussian", out="bf16", seed=seed)
    return case.build("cpu")


# First, so that the library meets the device and loads its kernels during the capture.
def test_a_graph_captures_the_first_call_and_replays_with_new_data():
    arguments = on(GPU, sliced_problem().arguments())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ck.quant_gemm(**arguments)
    for seed in (1, 2):
        problem = sliced_problem(seed)
        for name in ("a", "b", "a_scale", "b_scale"):
            arguments[name].copy_(getattr(problem, name))
        graph.replay()
        verify(problem, out)


def test_the_library_is_the_hip_one_on_the_expected_target():
    assert library.LOADED_BACKENDS == ["cpu", "hip"]
    assert library.HIP_RUNTIMES["torch_ck"] == library.HIP_RUNTIMES["PyTorch"]
    assert os.environ.get("EXPECTED_TARGET", TARGET) == TARGET


@pytest.fixture(scope="module")
def checkpoint():
    return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


@pytest.mark.parametrize("projection", PROJECTIONS)
def test_a_layer_of_smollm2(checkpoint, projection):
    with safe_open(checkpoint, "pt") as tensors:
        weight = tensors.get_tensor(f"model.layers.11.{projection}.weight")
    x = torch.randn(35, weight.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()

    def quantized(matrix, block, name):
        codes, scale = reference.quantize(matrix, name, block)
        spread = reference.spread(scale.double(), matrix.shape, block)
        return codes, scale, reference.decode(codes, name) * spread

    # Checkpoints hold OCP's FP8, which gfx942 widens, so that target runs both kinds.
    for name, rows in (("e4m3", 3), (NATIVE_FP8, 35)):
        a, a_scale, a_values = quantized(x[:rows], GROUP, name)
        b, b_scale, b_values = quantized(weight, BLOCK, name)
        for stored in (b, reference.preshuffle(b), reference.preshuffle(b, 2, 2)):
            operands = [tensor.to(GPU) for tensor in (a, stored, a_scale, b_scale)]
            for split_k in (1, 3):
                out = ck.quant_gemm(*operands, split_k=split_k)
                reference.assert_within_bound(out.cpu(), a_values, b_values)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_formats(family):
    problem = FAMILIES[family].but(data="gaussian", out="bf16", bias="bf16").build("cpu")
    verify(problem, ck.quant_gemm(**on(GPU, problem.arguments()), out_dtype=torch.bfloat16))


def test_a_grouped_gemm():
    case = GroupedCase(a=NATIVE_FP8, b=NATIVE_FP8, m=4, data="gaussian", out="bf16", split_k=2)
    problem = case.build("cpu")
    verify(problem, ck.grouped_quant_gemm(**on(GPU, problem.arguments())))


@pytest.mark.parametrize("block", [GROUP, BLOCK, (-1, -1)])
@pytest.mark.parametrize("name", ["e4m3", "e4m3fnuz", "int8"])
def test_quantize(name, block):
    x = torch.randn(130, 288, generator=torch.Generator().manual_seed(0)).bfloat16()
    dtype = str(reference.DTYPES[name]).removeprefix("torch.")
    results = ck.quantize(x.to(GPU), dtype, block)
    for result, expected in zip(results, reference.quantize(x, name, block), strict=True):
        reference.assert_same_bits(result.cpu(), expected)


def test_mhc():
    arguments = mhc_problems.pre_arguments((9, 4, 256), "cpu")
    results = ck.mhc_pre(*(tensor.to(GPU) for tensor in arguments))
    mhc_problems.verify_pre([result.cpu() for result in results], *arguments)
    arguments = mhc_problems.post_arguments((9, 4, 256), "cpu")
    out = ck.mhc_post(*(tensor.to(GPU) for tensor in arguments))
    mhc_problems.verify_post(out.cpu(), *arguments)


def test_a_side_stream_runs_one_op_after_the_other():
    problem = sliced_problem()
    x = torch.randn(5, 384, generator=torch.Generator().manual_seed(0))
    problem.a, problem.a_scale = reference.quantize(x, NATIVE_FP8, GROUP)
    x, b, b_scale = (tensor.to(GPU) for tensor in (x, problem.b, problem.b_scale))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        a, a_scale = ck.quantize(x, str(b.dtype).removeprefix("torch."))
        out = ck.quant_gemm(a, b, a_scale, b_scale, split_k=3)
    side.synchronize()
    verify(problem, out)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_device():
    problem, second = sliced_problem(), torch.device("cuda:1")
    arguments = on(second, problem.arguments())
    verify(problem, ck.quant_gemm(**arguments), second)
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="b is on cuda:1; expected the device of a, cuda:0"):
        ck.quant_gemm(**arguments | {"a": problem.a.to(GPU)})
