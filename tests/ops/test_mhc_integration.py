"""The mHC ops as citizens of PyTorch: refusals, autograd, compile, export, streams and graphs."""

import io
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mhc_problems import post_arguments, pre_arguments, verify_post, verify_pre
from reference import assert_same_bits
from test_gpu_ordering import captured, hold_the_stream

from torch_ck import mhc_post, mhc_pre

SHAPE = (5, 4, 16)
NAMES = {
    mhc_pre: ("residual", "phi", "alpha", "bias"),
    mhc_post: ("layer_output", "residual", "post", "comb"),
}


def keywords(op, device):
    arguments = pre_arguments(SHAPE, device) if op is mhc_pre else post_arguments(SHAPE, device)
    return dict(zip(NAMES[op], arguments, strict=True))


def resized(*shape):
    return lambda x: x.new_zeros(()).expand(shape)


RESIDUAL_REFUSALS = [
    (torch.Tensor.float, "residual has dtype float32; expected bfloat16 or float16"),
    (resized(), "residual has shape []; expected [..., s, C]"),
    (resized(64), "residual has shape [64]; expected [..., s, C]"),
    (resized(5, 1, 16), "with s from 2 to 8"),
    (resized(5, 9, 16), "with s from 2 to 8"),
    (resized(1, 4, 2**29), "s * C is 2147483648; expected at most 2147483647"),
    (resized(2**16, 2**15, 4, 16), "the number of tokens is 2147483648"),
]
REFUSALS = [
    *((op, "residual", *refusal) for op in NAMES for refusal in RESIDUAL_REFUSALS),
    (mhc_pre, "phi", torch.Tensor.half, "float16; expected float32 or the residual's, bfloat16"),
    (mhc_pre, "phi", torch.t, "[64, 24]; for a residual of shape [5, 4, 16] expected [24, 64]"),
    (mhc_pre, "phi", resized(4, 64), "phi has shape [4, 64]"),
    (mhc_pre, "alpha", torch.Tensor.double, "alpha has dtype float64; expected float32"),
    (mhc_pre, "alpha", resized(), "alpha has shape []"),
    (mhc_pre, "bias", torch.Tensor.bfloat16, "bias has dtype bfloat16; expected float32"),
    (mhc_pre, "bias", resized(1), "bias has shape [1]"),
    (
        mhc_pre,
        "rms_eps",
        -1e-6,
        "rms_eps is -1e-06; expected a finite float32 that is not negative",
    ),
    (mhc_pre, "pre_eps", math.nan, "pre_eps is nan"),
    (mhc_pre, "sinkhorn_eps", 1e39, "sinkhorn_eps is 1e+39"),
    (mhc_pre, "post_mult", -math.inf, "post_mult is -inf; expected a finite float32"),
    (mhc_pre, "sinkhorn_iters", 0, "sinkhorn_iters is 0; expected at least 1"),
    (mhc_pre, "sinkhorn_iters", 2**32 + 1, "sinkhorn_iters is 4294967297; expected at most"),
    (mhc_post, "layer_output", torch.Tensor.half, "float16; expected the residual's, bfloat16"),
    (mhc_post, "layer_output", resized(4, 16), "layer_output has shape [4, 16]"),
    (
        mhc_post,
        "post",
        resized(5, 4),
        "[5, 4]; for a residual of shape [5, 4, 16] expected [5, 4, 1]",
    ),
    (mhc_post, "post", torch.Tensor.bfloat16, "post has dtype bfloat16; expected float32"),
    (mhc_post, "comb", resized(4, 4), "comb has shape [4, 4]"),
    (mhc_post, "comb", torch.Tensor.int, "comb has dtype int32; expected float32"),
]


@pytest.mark.parametrize(("op", "name", "change", "message"), REFUSALS)
def test_refusals(device, op, name, change, message):
    arguments = keywords(op, device)
    arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(RuntimeError, match=re.escape(message)):
        op(**arguments)


@pytest.mark.parametrize("op", NAMES)
def test_mixed_devices_are_refused(device, op):
    for name in NAMES[op]:
        for other in {"cpu", "meta"} - {device}:
            arguments = keywords(op, device)
            arguments[name] = arguments[name].to(other)
            with pytest.raises(RuntimeError, match="expected the device of residual"):
                op(**arguments)


def test_defaults_of_the_op_and_of_the_function_agree(device):
    residual, *others = pre_arguments(SHAPE, device)
    arguments = residual / 1000, *others
    for own, op in zip(mhc_pre(*arguments), torch.ops.ck.mhc_pre(*arguments), strict=True):
        assert_same_bits(own, op)


def test_results_carry_no_graph(device):
    arguments = [x.requires_grad_() for x in pre_arguments(SHAPE, device)]
    post, comb, layer_input = mhc_pre(*arguments)
    out = mhc_post(layer_input, arguments[0], post, comb)
    assert not any(x.requires_grad for x in (post, comb, layer_input, out))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3, 4, 24), (3, 7), (0, 4, 8)], ids=str)
def test_opcheck(device, shape):
    pre, post = pre_arguments(shape, device), post_arguments(shape, device)
    torch.library.opcheck(torch.ops.ck.mhc_pre.default, pre, {"sinkhorn_iters": 3})
    torch.library.opcheck(torch.ops.ck.mhc_post.default, post)


class Block(torch.nn.Module):
    def __init__(self, device, width=64):
        super().__init__()
        weights = pre_arguments((0, 4, width), device)[1:]
        self.phi, self.alpha, self.bias = map(torch.nn.Parameter, weights)

    def forward(self, residual):
        post, comb, layer_input = mhc_pre(residual, self.phi, self.alpha, self.bias, post_mult=1.0)
        return mhc_post(-layer_input, residual, post, comb)


def residual_of(tokens, device, width=64, seed=0):
    return pre_arguments((tokens, 4, width), device, seed=seed)[0]


@pytest.mark.slow
def test_one_compiled_graph_serves_every_number_of_tokens(device):
    block = Block(device)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True)
    first = residual_of(7, device)
    torch._dynamo.mark_dynamic(first, 0)
    assert_same_bits(compiled(first), block(first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (2, 3, 5, 257):
            residual = residual_of(tokens, device)
            assert_same_bits(compiled(residual), block(residual))


@pytest.mark.slow
def test_export_with_dynamic_tokens(device):
    block, file = Block(device), io.BytesIO()
    shapes = ({0: torch.export.Dim("tokens")},)
    exported = torch.export.export(block, (residual_of(7, device),), dynamic_shapes=shapes)
    torch.export.save(exported, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for tokens in (1, 257):
        residual = residual_of(tokens, device)
        assert_same_bits(loaded(residual), block(residual))


def test_threads_each_with_its_own_stream(device):
    block = Block(device, 1024)
    residuals = [residual_of(tokens, device, 1024, tokens) for tokens in (1, 2, 5, 40)]
    expected = [block(residual).cpu() for residual in residuals]

    def run(residual):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [out.cpu() for out in [block(residual) for _ in range(10)]]

    with ThreadPoolExecutor(len(residuals)) as pool:
        for outs, alone in zip(pool.map(run, residuals), expected, strict=True):
            for out in outs:
                assert_same_bits(out, alone)


@pytest.mark.parametrize("tokens", [1, 64, 1500])
def test_chain_that_runs_back_to_back(cuda, tokens):
    """Each kernel reads what the last one wrote, and writes memory that it has just read."""
    block = Block(cuda, 4096)

    def chain(residual, pause=lambda: None):
        for _ in range(6):
            post, comb, layer_input = mhc_pre(residual, *block.parameters(), post_mult=0.25)
            pause()
            residual = mhc_post(layer_input, residual, post, comb)
            pause()
        return residual

    start = residual_of(tokens, cuda, 4096)
    graph, replayed = captured(lambda: chain(start))
    for seed in range(5):
        start.copy_(residual_of(tokens, cuda, 4096, seed))
        expected = chain(start, torch.cuda.synchronize)
        hold_the_stream()
        assert_same_bits(chain(start), expected)
        graph.replay()
        assert_same_bits(replayed, expected)


def capture_first_calls():
    pre, post = pre_arguments((3, 4, 1280), "cuda"), post_arguments((3, 4, 1280), "cuda")
    graph, (results, out) = captured(lambda: (mhc_pre(*pre), mhc_post(*post)))
    graph.replay()
    verify_pre(results, *pre)
    verify_post(out, *post)


@pytest.mark.slow
def test_first_call_of_a_process_can_be_captured(cuda):
    program = f"import sys; sys.path[:] = {sys.path!r}; import {Path(__file__).stem} as tests; "
    subprocess.run([sys.executable, "-c", program + "tests.capture_first_calls()"], check=True)
