"""Streams, graphs, and kernels that start before the one ahead of them has finished."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
from problems import (
    BLOCK,
    FAMILIES,
    GROUP,
    Case,
    grouped,
    grouped_quant_gemm,
    list_arguments,
    ones,
    padded_rows,
    quant_gemm,
    quant_gemm_list,
    quant_gemm_out,
    skewed,
    verify_list,
)
from reference import assert_exact, assert_same_bits, bits, decode, encode, spread

import torch_ck

ROWS = [1, 16, 64, 512]


def captured(function):
    """Like torch.cuda.graph, without its garbage collection."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def hold_the_stream():
    """Keeps the GPU busy for a millisecond, so that the next launches queue up back to back."""
    torch.cuda._sleep(2_000_000)


def capture_first_calls():
    for family in ("fp8-block", "fp8-row", "w4-int4"):
        for m, split_k in ((4, 8), (4, None), (64, None), (300, 20), (1000, None)):
            problem = FAMILIES[family].but(m=m, n=384, k=7168, split_k=split_k).build("cuda")
            graph, out = captured(problem.run)
            graph.replay()
            problem.verify(out)
        for average, split_k in ((4, None), (4, 3), (200, None)):
            problem = grouped(FAMILIES[family].but(split_k=split_k), skewed(8, average)).build(
                "cuda"
            )
            graph, out = captured(problem.run)
            graph.replay()
            problem.verify(out)
    x = torch.randn(64, 512, device="cuda")
    for block in (GROUP, BLOCK, (-1, -1)):
        graph, (q, _) = captured(lambda block=block: torch_ck.quantize(x, block_size=block))
        graph.replay()
        assert_same_bits(q, reference.quantize(x, "e4m3", block)[0])


@pytest.mark.slow
def test_first_call_of_a_process_can_be_captured(cuda):
    program = f"import sys; sys.path[:] = {sys.path!r}; import {Path(__file__).stem} as tests; "
    subprocess.run([sys.executable, "-c", program + "tests.capture_first_calls()"], check=True)


@pytest.mark.parametrize(("m", "split_k"), [(4, 8), (4, 56), (300, 3)])
def test_replay_with_new_activations_and_recapture(cuda, m, split_k):
    problem = Case(m=m, n=384, k=7168, split_k=split_k).build(cuda)
    inputs = [problem.case.but(seed=seed).build(cuda).a for seed in range(3)]
    graph, out = captured(problem.run)
    outs = []
    for replay in range(99):
        problem.a.copy_(inputs[replay % 3])
        graph.replay()
        outs.append(out.clone())
    for i, a in enumerate(inputs):
        problem.a.copy_(a)
        assert_exact(torch.stack(outs[i::3]), problem.expected().expand(33, -1, -1))
    held = torch.cuda.memory_allocated()
    for _ in range(20):
        graph, out = captured(problem.run)
    assert torch.cuda.memory_allocated() <= held


@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize("average", [2, 30, 200])
@pytest.mark.parametrize("family", ["fp8-block", "w4-int4"])
def test_replay_with_new_routing(cuda, family, average, split_k):
    case = FAMILIES[family].but(n=400, bias="fp32", split_k=split_k)
    problem = grouped(case, (average,) * 12).build(cuda)
    graph, out = captured(problem.run)
    all_to_one, one_row_each = (0,) * 11 + (12 * average,), (1,) * 12
    for counts in (skewed(12, average), (0,) * 12, all_to_one, one_row_each, (average,) * 12):
        problem.route(counts)
        graph.replay()
        problem.verify(out)


@pytest.mark.parametrize("count", [3, 100])
def test_replay_of_a_list(cuda, count):
    cases = [Case(m=1 + 5 * i, split_k=1 + i % 3, seed=i) for i in range(count)]
    problems = [case.build(cuda) for case in cases]
    graph, outs = captured(lambda: quant_gemm_list(**list_arguments(problems)))
    # Whatever described the problems on the host has been reused by now.
    quant_gemm_list(**list_arguments(problems[::-1]))
    for problem in problems:
        problem.a_scale *= 2
    graph.replay()
    verify_list(problems, outs)


@pytest.mark.parametrize(
    "case",
    [Case(m=4, split_k=8), Case(m=300, split_k=8), grouped(Case()), grouped(Case(split_k=8))],
    ids=str,
)
def test_runs_on_the_current_stream_without_waiting(cuda, case):
    problem = case.but(n=384, k=7168).build(cuda)
    late = torch.zeros_like(problem.a)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        # Loading a kernel and growing the memory pool may wait; this call does both.
        problem.run(a=late)
        torch.cuda._sleep(200_000_000)
        late.copy_(problem.a)
        out = problem.run(a=late)
        assert not stream.query()
        problem.verify(out)


def test_two_streams_at_once(cuda):
    problems = [Case(m=4, n=384, k=7168, split_k=8, seed=seed).build(cuda) for seed in (0, 1)]
    graphs = [captured(lambda p=p: [p.run() for _ in range(50)]) for p in problems]
    torch.cuda.synchronize()
    for graph, _ in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            hold_the_stream()
            graph.replay()
    torch.cuda.synchronize()
    for problem, (_, outs) in zip(problems, graphs, strict=True):
        assert_exact(torch.stack(outs), problem.expected().expand(50, -1, -1))


def test_runs_on_the_tensors_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for m in ROWS:
        first, second = (Case(m=m).build(f"cuda:{index}") for index in (0, 1))
        first.check()
        second.check()
        assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="cuda:1"):
        first.run(b=second.b)


def results_back_to_back(reset, steps):
    """Runs the steps without a gap, eagerly and in a graph, each time from the same state."""
    graph, replayed = captured(steps)
    for _ in range(2):
        reset()
        hold_the_stream()
        yield steps()
        reset()
        graph.replay()
        yield replayed


def slow_writer(target):
    """A long GEMM that fills the target. Read as FP8 too, the values are small and finite."""
    words = bits(target).view(torch.bfloat16) if target.element_size() == 1 else target
    out = words.view(-1, words.shape[-1] if words.dim() <= 2 else 512)
    m, n = out.shape
    a = encode(torch.eye(m, 8192, device=out.device), "e4m3")
    b = Case(m=1, n=n, k=8192).build(out.device).b
    return lambda: quant_gemm_out(out, a, b)


@pytest.mark.parametrize("a_offset", [0, 2])  # sm_90 first copies an A that is not aligned
@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias"])
@pytest.mark.parametrize("family", ["fp8-block", "fp8-row", "w4-int4", "w4a8"])
def test_input_written_by_the_kernel_before(cuda, family, name, m, a_offset):
    layout = "plain" if m == 16 else "preshuffled"
    case = FAMILIES[family].but(m=m, n=1024, k=1024, bias="fp32", layout=layout)
    call = case.build(cuda).arguments()
    call["a"] = padded_rows(call["a"], case.k, a_offset)
    if call[name] is None:
        call[name] = torch.ones(m, 1, device=cuda)
    target = bits(call[name])
    ours = slow_writer(call[name])
    ours()
    torch.cuda.synchronize()
    written, expected = target.clone(), quant_gemm(**call)
    assert expected.isfinite().all()
    tiny = ones(16, 128, cuda)

    def pytorchs():
        torch.add(written, 0, out=target)

    def ours_two_back():
        ours()
        quant_gemm(tiny, tiny)

    for writer in (ours, pytorchs, ours_two_back):

        def steps(writer=writer):
            writer()
            return quant_gemm(**call)

        for out in results_back_to_back(target.zero_, steps):
            assert_same_bits(out, expected)


@pytest.mark.parametrize("average", [2, 200])
@pytest.mark.parametrize("name", ["offsets", "a", "b", "a_scale", "b_scale"])
@pytest.mark.parametrize("family", ["fp8-block", "w4a8"])
def test_grouped_input_written_by_the_kernel_before(cuda, family, name, average):
    case = FAMILIES[family].but(n=1024, k=1024, layout="preshuffled")
    call = grouped(case, (average,) * 8).build(cuda).arguments()
    target = bits(call[name])
    if name == "offsets":
        # Under the smallest subnormal scale, the bits of a float32 result count the ones summed.
        b = (torch.arange(8192, device=cuda) < target[:, None]).to(torch.int8)
        a, tiny = torch.ones_like(b[:1]), torch.full((1,), 2.0**-149, device=cuda)
        out = target.view(torch.float32)[None]
        writer = functools.partial(quant_gemm_out, out, a, b, None, tiny)
    else:
        writer = slow_writer(call[name])
    writer()
    torch.cuda.synchronize()
    expected = grouped_quant_gemm(**call)
    assert expected.isfinite().all() and expected.any()

    def steps():
        writer()
        return grouped_quant_gemm(**call)

    for out in results_back_to_back(target.zero_, steps):
        assert_same_bits(out, expected)


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("weights_last", [False, True])
def test_operands_quantized_by_the_kernel_before(cuda, m, weights_last):
    source = Case(m=m, n=2048, k=4096, a="bf16", b="bf16", data="gaussian").build(cuda)
    jobs = [(source.a, GROUP), (source.b, BLOCK)]
    values, pairs = [], []
    for x, block in jobs:
        q, scale = reference.quantize(x, "e4m3", block)
        values.append(decode(q, "e4m3") * spread(scale, x.shape, block))

    def steps():
        order = jobs if weights_last else jobs[::-1]
        made = [torch_ck.quantize(x, block_size=block) for x, block in order]
        pairs.extend(made)
        (a, a_scale), (b, b_scale) = made if weights_last else made[::-1]
        return quant_gemm(a, b, a_scale, b_scale)

    def reset():
        # Memory that comes back from the allocator must not hold the right values already.
        for q, scale in pairs:
            bits(q).zero_()
            scale.zero_()

    for out in results_back_to_back(reset, steps):
        reference.assert_within_bound(out, *values)


@pytest.mark.parametrize("m", ROWS)
def test_quantize_of_the_result_before(cuda, m):
    x = torch.empty(m, 1024, dtype=torch.bfloat16, device=cuda)
    writer = slow_writer(x)

    def steps():
        writer()
        return torch_ck.quantize(x)

    for q, _ in results_back_to_back(x.zero_, steps):
        assert_same_bits(q, reference.quantize(x, "e4m3", GROUP)[0])


@pytest.mark.parametrize("m", ROWS)
@pytest.mark.parametrize("shared", ["a", "b", "out"])
def test_output_memory_still_in_use_by_the_kernel_before(cuda, m, shared):
    long = Case(m=m, n=512, k=32768, split_k=1).build(cuda)
    long_out = torch.empty(m, 512, device=cuda)
    expected, original = long.expected(), (long.a.clone(), long.b.clone())
    # The short call overwrites what the long one touches last.
    memory = {"a": long.a, "b": long.b, "out": long_out}[shared]
    out = memory.view(torch.float32)[:m, -512:]
    short = Case(m=m, n=512, k=128, seed=1).build(cuda)

    def reset():
        long.a.copy_(original[0])
        long.b.copy_(original[1])

    def steps():
        quant_gemm_out(long_out, **long.arguments())
        quant_gemm_out(out, **short.arguments())

    for _ in results_back_to_back(reset, steps):
        short.verify(out)
        if shared != "out":
            assert_exact(long_out, expected)
