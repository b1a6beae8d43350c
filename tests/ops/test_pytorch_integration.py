"""The ops as citizens of PyTorch: autograd, threads, fake tensors, compile and export."""

import contextlib
import functools
import io
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from problems import (
    BLOCK,
    FAMILIES,
    GROUP,
    ROW,
    TENSOR,
    Case,
    grouped,
    grouped_quant_gemm,
    list_arguments,
    quant_gemm,
    quant_gemm_list,
    quant_gemm_out,
)
from reference import assert_same_bits, decode, spread
from torch.utils._pytree import tree_leaves

import torch_ck


def test_results_carry_no_graph(device):
    problem = FAMILIES["w8-fp8"].but(bias="fp32").build(device)
    for tensor in (problem.a, problem.b_scale, problem.bias):
        tensor.requires_grad_()
    out = torch.empty(problem.case.m, problem.case.n, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quant_gemm_out(out, **problem.arguments())
        results = [problem.run(), out, *torch_ck.quantize(problem.a)]
    assert not any(result.requires_grad for result in results)
    problem.verify(results[0])


def test_grouped_and_list_results_carry_no_graph(device):
    dense, experts = FAMILIES["w8-fp8"].build(device), grouped(FAMILIES["w8-fp8"]).build(device)
    for tensor in (dense.a, dense.b_scale, experts.a, experts.b_scale):
        tensor.requires_grad_()
    assert not experts.run().requires_grad
    assert not quant_gemm_list(**list_arguments([dense]))[0].requires_grad


def test_out_bumps_the_version_counter(device):
    problem = Case().build(device)
    out = torch.zeros(problem.case.m, problem.case.n, device=device)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    quant_gemm_out(out, **problem.arguments())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode(device):
    with torch.inference_mode():
        problem = Case().build(device)
        out = torch.empty_like(problem.run())
        quant_gemm_out(out, **problem.arguments())
        problem.verify(out)


def test_threads_each_with_its_own_stream(device):
    problems = [
        Case(m=m, n=384, k=7168, split_k=split_k, seed=m).build(device)
        for m, split_k in ((4, 8), (5, 8), (16, None), (70, 13))
    ]
    problems += [grouped(Case(k=1024, split_k=split_k)).build(device) for split_k in (None, 4)]

    def repeat(problem):
        stream = torch.cuda.Stream() if device == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            outs = [problem.run() for _ in range(50 if stream else 3)]
            assert_same_bits(torch.stack(outs), outs[0].expand(len(outs), -1, -1))
            problem.verify(outs[0])

    with ThreadPoolExecutor(len(problems)) as pool:
        list(pool.map(repeat, problems))


@pytest.mark.parametrize("m", [4, 300])
def test_as_the_first_call_of_a_thread(device, m):
    problem = Case(m=m, n=384, k=512).build(device)
    problem.run()  # so that the new thread finds every cache warm, and calls nothing else first
    with ThreadPoolExecutor(1) as pool:
        problem.verify(pool.submit(problem.run).result())


def opcheck(op, arguments):
    # PyTorch's schema check cannot compare FP8 tensors on the CPU.
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    values = [value[0] if isinstance(value, list) else value for value in arguments.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not any(t.is_floating_point() and t.element_size() == 1 for t in tensors):
        checks.append("test_schema")
    results = torch.library.opcheck(op.default, (), arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case(),
        FAMILIES["int8-row"].but(n=100, layout="preshuffled", bias="bf16"),
        FAMILIES["w4-zeros"].but(layout=(2, 4), split_k=2),
    ],
    ids=["fp8", "int8", "int4"],
)
def test_opcheck_gemm(device, case):
    arguments = case.build(device).arguments()
    opcheck(quant_gemm, arguments)
    opcheck(quant_gemm_out, {"out": torch.zeros(case.m, case.n, device=device)} | arguments)
    opcheck(grouped_quant_gemm, grouped(case).build(device).arguments())
    problems = [each.build(device) for each in (case, case.but(m=2, n=32, k=256))]
    opcheck(quant_gemm_list, list_arguments(problems))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "block", "scale_dtype"),
    [
        ("int8", GROUP, "float32"),
        ("int8", TENSOR, "bfloat16"),
        ("int4", BLOCK, "float16"),
        ("fp4", ROW, "uint8"),
    ],
)
def test_opcheck_quantize(device, dtype, block, scale_dtype):
    x = torch.linspace(-1, 1, 2 * 3 * 200, device=device).view(2, 3, 200)
    arguments = {"x": x, "dtype": dtype, "block_size": block, "scale_dtype": scale_dtype}
    opcheck(torch.ops.ck.quantize, arguments)


def activations(m):
    """A layer's input, and its values once quantized."""
    x = torch.randn(m, 256, generator=torch.Generator().manual_seed(m)).bfloat16()
    q, scale = reference.quantize(x, "e4m3", GROUP)
    return x, decode(q, "e4m3") * spread(scale, x.shape, GROUP)


class Layer(torch.nn.Module):
    def __init__(self, device, use_out):
        super().__init__()
        problem = Case(n=200, k=256, layout="preshuffled", data="gaussian").build(device)
        self.register_buffer("weight", problem.arguments()["b"])
        self.register_buffer("scale", problem.b_scale)
        self.values = problem.dequantized()[1].cpu()
        self.use_out = use_out

    def forward(self, x):
        q, scale = torch_ck.quantize(x)
        out = x.new_empty(x.shape[0], 200) if self.use_out else None
        return torch_ck.quant_gemm(q, self.weight, scale, self.scale, n=200, out=out)

    def check(self, function, m):
        x, a = activations(m)
        reference.assert_within_bound(function(x.to(self.scale.device)).cpu(), a, self.values)


class Experts(torch.nn.Module):
    """Two experts, through both ops. The first expert of the grouped op has the first row."""

    def __init__(self, device):
        super().__init__()
        case = Case(n=200, k=256, layout="preshuffled", data="gaussian")
        problem = grouped(case, (1, 1)).build(device)
        self.register_buffer("weight", problem.arguments()["b"])
        self.register_buffer("scale", problem.b_scale)
        self.values = problem.dequantized()[1].cpu()

    def forward(self, x):
        q, scale = torch_ck.quantize(x)
        offsets = (torch.arange(2, device=x.device) * x.shape[0] + 1).clamp(max=x.shape[0]).int()
        routed = torch_ck.grouped_quant_gemm(q, self.weight, offsets, scale, self.scale, n=200)
        weights, scales = self.weight.unbind(), self.scale.unbind()
        return routed, torch_ck.quant_gemm_list([q, q], weights, [scale] * 2, scales, n=[200] * 2)

    def check(self, function, m):
        x, a = activations(m)
        routed, listed = function(x.to(self.scale.device))
        for rows, out, b in zip((slice(1), slice(1, m)), listed, self.values, strict=True):
            reference.assert_within_bound(routed[rows].cpu(), a[rows], b)
            reference.assert_within_bound(out.cpu(), a, b)


MODULES = {
    "dense": functools.partial(Layer, use_out=False),
    "out": functools.partial(Layer, use_out=True),
    "experts": Experts,
}


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_compile_makes_one_graph_for_every_m(device, module):
    torch.compiler.reset()
    layer = MODULES[module](device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    layer.check(compiled, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (3, 5, 257):
            layer.check(compiled, m)


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES)
def test_export_with_dynamic_m(device, module):
    layer = MODULES[module](device)
    example = torch.zeros(4, 256, dtype=torch.bfloat16, device=device)
    program = torch.export.export(layer, (example,), dynamic_shapes=[{0: torch.export.Dim("m")}])
    saved = io.BytesIO()
    torch.export.save(program, saved)
    saved.seek(0)
    loaded = torch.export.load(saved).module()
    for m in (1, 3, 257):
        layer.check(loaded, m)
    assert all(out.shape == (0, 200) for out in tree_leaves(loaded(example[:0])))
