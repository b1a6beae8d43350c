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


@pytest.mark.parametrize("m", [1, 3])
def test_an_infinite_weight_takes_the_signs_of_its_activation_and_scales(m):
    problem = Case(m=m, n=32, k=384, a="e4m3", b="e5m2", layout="preshuffled").build(CPU)
    problem.a = torch.tensor([1.0, -2.0, 0.0]).repeat(m, 128).to(problem.a.dtype)
    problem.a_scale[-1, 1] *= -1
    problem.b_scale[0, 2] *= -1
    places = torch.arange(20) * 19
    bits(problem.b)[torch.arange(20), places] = 0x7C
    scales = (problem.a_scale * problem.b_scale)[:, places // 128]
    expected = problem.a.float()[:, places] * scales * torch.inf
    torch.testing.assert_close(problem.run()[:, :20].float(), expected, equal_nan=True)


def every_bit(dtype, low, high, m, k):
    """Values whose last bit is set. Each 32 span the powers of two from `low` to `high`."""
    generator = torch.Generator().manual_seed(0)
    powers = torch.linspace(low, high, 32).round()
    powers = powers[torch.rand(m, k // 32, 32, generator=generator).argsort()].flatten(1)
    signs = torch.randint(2, (m, k), generator=generator) * 2 - 1
    return (signs * (2 - torch.finfo(dtype).eps) * 2 ** powers.double()).to(dtype)


@pytest.mark.parametrize("group", [16, 32, 128])
@pytest.mark.parametrize("name", ["int4", "int4 with zeros", "fp4", "e4m3"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [(torch.bfloat16, -100, 24), (torch.bfloat16, -100, 100), (torch.float16, -14, 15)],
)
def test_a_few_rows_keep_every_bit_beside_large_neighbours(dtype, low, high, name, group):
    # Each column has one weight other than zero, so its sum is exact.
    k = 384
    values, zeros = torch.cat([torch.eye(k) * step for step in range(16)]), None
    if name == "e4m3":
        b = values.to(DTYPES[name])
    else:
        zero = {"int4": 8, "int4 with zeros": 3, "fp4": 0}[name]
        codes = (values.to(torch.uint8) + zero) % 16
        b = codes[:, 0::2] | codes[:, 1::2] << 4
        values = codes.double() - zero
        if name == "fp4":
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values = torch.cat([sizes, -sizes])[codes.long()]
        elif zero != 8:
            zeros = torch.full((len(b), k // group), zero, dtype=torch.uint8)
    scale = torch.ones(len(b), k // group)
    keywords = {"b_format": name[:4]} if name != "e4m3" else {}
    for m in (1, 2, 4):
        a = every_bit(dtype, low, high, m, k)
        out = quant_gemm(
            a,
            torch_ck.preshuffle(b),
            None,
            scale,
            b_zero=zeros,
            out_dtype=torch.float32,
            **keywords,
        )
        assert torch.equal(out.double(), a.double() @ values.double().T)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("name", "code", "zero", "weight"),
    [
        ("fp4", 7, None, 6),
        ("fp4", 15, None, -6),
        ("int4", 15, 0, 15),
        ("int4", 0, 15, -15),
        ("int4", 0, 255, -255),
    ],
)
def test_the_largest_nibbles_and_digits_do_not_overflow(name, code, zero, weight, sign):
    # Every float16 mantissa, at the top of each digit. The first element fixes their unit.
    b = torch.full((16, 16), code * 17, dtype=torch.uint8)
    zeros = None if zero is None else torch.full((16, 1), zero, dtype=torch.uint8)
    mantissas = torch.arange(1024.0, 2048.0) / 1024
    for value in torch.cat([mantissas[3::4], mantissas[::8] / 2**7, mantissas[::8] / 2**14]):
        a = torch.full((1, 32), sign * value, dtype=torch.float16)
        a[0, 0] = sign * 1.999
        out = quant_gemm(
            a, b, None, torch.ones(16, 1), b_zero=zeros, b_format=name, out_dtype=torch.float32
        )
        assert out[0, 0].item() == pytest.approx(a.double().sum().item() * weight, rel=2**-20)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("a", ["bf16", "fp16", "e5m2"])
def test_nibbles_meet_an_activation_that_is_not_finite(a, value):
    x = torch.ones(2, 600)
    x[1, 599] = value
    b = torch.tensor([0x78, 0x88, 0x98], dtype=torch.uint8)[:, None].repeat(1, 300)
    out = quant_gemm(x.to(DTYPES[a]), b, b_format="int4", out_dtype=torch.float32)
    expected = torch.tensor([[300.0], [value]]) * torch.tensor([-1.0, 0.0, 1.0])
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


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
