"""Where the CPU's loop nest changes course. tests/ops checks what all devices share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from problems import (
    FAMILIES,
    GROUP,
    LAYOUTS,
    ROW,
    Case,
    check_all,
    every,
    grouped,
    poisoned,
    quant_gemm,
    skewed,
)
from reference import DTYPES, bits

import torch_ck

CPU = "cpu"


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_height_of_register_tile(family):
    check_all(
        every(
            FAMILIES[family], m=[*range(1, 13), 16, 17, 32, 33, 49], n=[80], layout=["preshuffled"]
        ),
        CPU,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_several_passes_spans_and_steps(family, set_threads):
    set_threads(1)
    for m, n, k in [(1, 8400, 64), (2, 24, 17506), (7, 72, 4386), (295, 1100, 34), (300, 20, 1186)]:
        check_all(every(FAMILIES[family].but(m=m, n=n, k=k, bias="fp32"), layout=LAYOUTS), CPU)


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_do_not_depend_on_the_thread_count(family, set_threads):
    base = FAMILIES[family].but(n=272, k=1184, data="gaussian", layout="preshuffled")
    experts = grouped(base.but(n=144, k=416), skewed(12, 9), 5)
    for case in (*every(base, m=[1, 4, 45], split_k=[None, 3]), experts):
        problem = case.build(CPU)
        set_threads(1)
        alone = problem.run()
        problem.verify(alone)
        for threads in (2, 7):
            set_threads(threads)
            assert torch.equal(problem.run(), alone), (case, threads)


@pytest.mark.parametrize("block", [(1, 32), (128, 128), (-1, -1), (-1, 16)])
def test_quantize_does_not_depend_on_the_thread_count(block, set_threads):
    x = torch.randn(130, 1100, generator=torch.Generator().manual_seed(0))
    set_threads(1)
    q, scale = torch_ck.quantize(x, torch.int8, block)
    set_threads(7)
    other_q, other_scale = torch_ck.quantize(x, torch.int8, block)
    assert torch.equal(other_q, q)
    assert torch.equal(other_scale, scale)


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("name", ["e4m3", "int8", "int4", "fp4"])
@pytest.mark.parametrize("power", [-133, -120, -101, -100])
def test_tiny_bfloat16_activations_are_not_flushed(m, name, power):
    problem = Case(m=m, a="bf16", b=name, a_block=None, b_block=ROW).build(CPU)
    problem.a = (problem.a.double() * 2.0**power).bfloat16()
    problem.b_scale *= 2.0**100
    problem.check()


@pytest.mark.parametrize("m", [1, 20])
def test_a_tiny_activation_leaves_other_rows_bits_alone(m):
    case = Case(m=m + 1, a="bf16", a_block=None, data="gaussian", batch_invariant=True)
    problem = case.build(CPU)
    before = problem.run()
    problem.a[m, 3] = 2.0**-130
    assert torch.equal(problem.run()[:m], before[:m])


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("zero", [0, 15, 16, 255])
def test_a_zero_point_may_be_any_byte(m, zero):
    case = Case(m=m, a="bf16", b="int4", a_block=None, b_block=GROUP, zero_points=True)
    problem = case.build(CPU)
    problem.b_zero[-1, -1] = zero
    problem.check()


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3", "int8", "fp4"])
def test_a_ragged_k_reads_nothing_that_an_earlier_call_left(m, name):
    whole = Case(m=m, n=64, k=128, a=name, b=name, a_block=None, b_block=None).build(CPU)
    whole.a, whole.b = (poisoned(t.shape, t.dtype, CPU) for t in (whole.a, whole.b))
    earlier = whole.arguments()
    for k in range(2, 66, 6):
        problem = whole.case.but(k=k).build(CPU)
        quant_gemm(**earlier)  # its scratch is as large, so the allocator tends to reuse it
        problem.check()


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("name", ["e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_one_row_decodes_every_code_in_every_place(name, flush, set_threads):
    # Sixteen columns share a code. Each holds it once, among zeros.
    set_threads(1)  # flushing is a thread's own setting
    column = torch.arange(256 * 16)
    codes = torch.zeros(len(column), 48, dtype=torch.uint8)
    a = torch.arange(1.0, 49.0).bfloat16()[None]
    for shift in range(16):
        codes.zero_()[column, (column + shift) % 48] = (column // 16).to(torch.uint8)
        b = codes.view(DTYPES[name])
        expected = a.double() @ b.double().T
        torch.set_flush_denormal(flush)
        try:
            out = quant_gemm(a, torch_ck.preshuffle(b), out_dtype=torch.float32)
        finally:
            torch.set_flush_denormal(False)
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["e4m3", "e4m3fnuz"])
def test_a_nan_weight_leaves_other_columns_bits_alone(name, layout):
    problem = Case(m=1, n=128, k=4200, a=name, b=name, data="gaussian", layout=layout).build(CPU)
    expected = problem.run()
    for column, k in [(0, 0), (9, 2047), (23, 2048), (127, 4199)]:
        bits(problem.b)[column, k] = bits(poisoned((), problem.b.dtype, CPU))
        expected[0, column] = torch.nan
        torch.testing.assert_close(problem.run(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("split_k", [None, 1])
def test_a_long_sum_does_not_drift(split_k):
    k = 1 << 25
    a = torch.full((1, k), 127, dtype=torch.int8)
    scale = torch.tensor(0.3)
    out = quant_gemm(a, a, None, scale, out_dtype=torch.float32, split_k=split_k)
    assert out.item() == pytest.approx(127 * 127 * k * scale.item(), rel=2**-12)


def run_with(instruction_set):
    script = (
        "import torch, torch_ck; from torch_ck._ops.library import targets_of;"
        "print(targets_of('cpu'), flush=True); torch_ck.quantize(torch.ones(4))"
    )
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"TORCH_CK_CPU": instruction_set},
        cwd=Path(torch_ck.__file__).parents[1],
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_environment_forces_an_instruction_set():
    result = run_with("portable")
    assert (result.returncode, result.stdout) == (0, "portable\n")


def test_an_unknown_instruction_set_is_an_error():
    result = run_with("sse")
    message = "TORCH_CK_CPU is 'sse'; expected portable, avx2, avx512 or amx"
    assert result.stdout.startswith("none: ")
    assert message in result.stdout
    assert f"RuntimeError: torch_ck: {message}" in result.stderr
