"""Seeded GEMM problems: a `Case` describes one, and builds a `Problem` that can check a result."""

import dataclasses
import itertools

import reference
import torch
from reference import DTYPES, PACKED, WHOLE, bits, decode, encode

import torch_ck  # noqa: F401  (registers the ops)

TENSOR = (WHOLE, WHOLE)
ROW = (1, WHOLE)
GROUP = (1, 128)
BLOCK = (128, 128)
# A permuteN layout is (repeats, waves).
LAYOUTS = ("plain", "preshuffled", (2, 4))

# The standard deviation of random data that fills a format without often saturating it.
DEVIATIONS = {"int8": 32.0, "int4": 3.0, "fp4": 2.0, "bf16": 1.0, "fp16": 1.0}
FP8_DEVIATION = 32.0

quant_gemm = torch.ops.ck.quant_gemm
quant_gemm_out = torch.ops.ck.quant_gemm_out
grouped_quant_gemm = torch.ops.ck.grouped_quant_gemm
quant_gemm_list = torch.ops.ck.quant_gemm_list


@dataclasses.dataclass(frozen=True)
class Case:
    m: int = 5
    n: int = 144
    k: int = 384
    a: str = "e4m3"
    b: str = "e4m3"
    a_block: tuple[int, int] | None = GROUP
    b_block: tuple[int, int] | None = BLOCK
    a_scale: str = "fp32"
    b_scale: str = "fp32"
    zero_points: bool = False
    bias: str | None = None
    outer: tuple[int, int] | None = None  # TENSOR or ROW
    out: str = "fp32"
    layout: str | tuple[int, int] = "plain"
    split_k: int | None = None
    batch_invariant: bool = False
    data: str = "integer"  # which is exact; or gaussian, positive or outliers
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __str__(self):
        changes = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)[3:]
            if getattr(self, field.name) != field.default
        }
        words = [f"{self.m}x{self.n}x{self.k}", *(f"{k}={v}" for k, v in changes.items())]
        return "-".join(words).replace(" ", "")

    def shape_tells(self, block):
        """Whether a scale's shape is enough for the op to find this blocking."""
        if block == BLOCK and self.a_block and self.n == -(-self.k // 128) > 1:
            return self.a_block[1] != WHOLE and self.a_block[1] < self.k
        return block in (None, TENSOR, ROW, GROUP, BLOCK) or (
            block[0] == 1 and self.k % block[1] == 0
        )

    def build(self, device):
        return Problem(self, device)

    def check(self, device):
        self.build(device).check()


def check_all(cases, device):
    """Checks many small cases in one test, and names each that fails."""
    cases, failures = list(cases), []
    assert cases
    for case in cases:
        try:
            case.check(device)
        except AssertionError as error:
            failures.append(f"{case}: {error}")
    assert not failures, f"{len(failures)} of {len(cases)} failed:\n" + "\n".join(failures[:8])


def every(base, **choices):
    """The case with every combination of the choices."""
    for values in itertools.product(*choices.values()):
        yield base.but(**dict(zip(choices, values, strict=True)))


class Problem:
    """Plain tensors, which a test may edit in place or replace with other views of them."""

    def __init__(self, case, device, stack=()):
        self.case = case
        self.device = device
        self.generator = torch.Generator(device).manual_seed(case.seed)
        # Integer products stay within 32.
        a_limit = 2 if case.zero_points else 4
        self.a, self.a_scale = self.operand(case.m, case.a, case.a_block, case.a_scale, a_limit)
        self.b, self.b_scale = self.operand(case.n, case.b, case.b_block, case.b_scale, 8, stack)
        self.b_zero = self.bias = self.outer_scale = None
        if case.zero_points:
            self.b_zero = self.integers(0, 15, self.b_scale.shape).to(torch.uint8)
        if case.bias:
            self.bias = encode(self.values((*stack, case.n), case.k**0.5, 64), case.bias)
        if case.outer:
            shape = (*stack, case.n) if case.outer == ROW else stack
            exact = case.data == "integer"
            self.outer_scale = (
                2 ** self.integers(0, 2, shape) / 2 if exact else self.uniform(shape) + 0.1
            )

    def integers(self, low, high, shape):
        return torch.randint(low, high + 1, shape, generator=self.generator, device=self.device)

    def uniform(self, shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def values(self, shape, deviation, integer_limit):
        if self.case.data == "integer":
            return self.integers(-integer_limit, integer_limit, shape).float()
        values = torch.randn(shape, generator=self.generator, device=self.device) * deviation
        if self.case.data == "outliers":
            return torch.where(self.uniform(shape) < 0.01, values * 4, values / 8)
        return values.abs() if self.case.data == "positive" else values

    def operand(self, rows, name, block, scale_name, integer_limit, stack=()):
        shape = (*stack, rows, self.case.k)
        deviation = DEVIATIONS.get(name, FP8_DEVIATION) if block else 2.0
        data = encode(self.values(shape, deviation, integer_limit), name)
        if block is None:
            return data, None
        grid = (*stack, *reference.grid_shape(shape[-2:], block))
        if self.case.data == "integer":
            scale = (2 ** self.integers(0, 2, grid)) / 2
        else:
            scale = (self.uniform(grid) + 0.5) / deviation
        return data, encode(scale, scale_name)

    def dequantized(self):
        """a, b and the bias in float64."""
        case = self.case
        a, b = decode(self.a, case.a), decode(self.b, case.b)
        if self.b_zero is not None:
            b = b + 8 - reference.spread(self.b_zero.double(), b.shape, case.b_block)
        if case.a_block:
            a = a * reference.spread(decode(self.a_scale, case.a_scale), a.shape, case.a_block)
        if case.b_block:
            b = b * reference.spread(decode(self.b_scale, case.b_scale), b.shape, case.b_block)
        if case.outer:
            b = b * self.outer_scale.double().reshape(*b.shape[:-2], -1, 1)
        return a, b, None if self.bias is None else self.bias.double()

    def expected(self):
        return reference.product(*self.dequantized())

    def arguments(self, **changes):
        """What quant_gemm and quant_gemm_out share. Optional ones are given only where needed."""
        case = self.case
        call = {
            name: getattr(self, name) for name in ("a", "b", "a_scale", "b_scale", "bias", "b_zero")
        }
        call |= {"split_k": case.split_k, "batch_invariant": case.batch_invariant}
        if case.outer:
            call["outer_scale"] = self.outer_scale
        if case.layout != "plain":
            sizes = () if case.layout == "preshuffled" else case.layout
            call["b"] = reference.preshuffle(self.b, *sizes)
            if call["b"].shape[self.b.dim() - 2 : -3].numel() * 16 != case.n:
                call["n"] = case.n
        if not (case.shape_tells(case.a_block) and case.shape_tells(case.b_block)):
            call["block_size"] = case.b_block or case.a_block
        for side, name, microscaled in (
            ("a", case.a, case.a_block is not None and case.a_scale == "e8m0"),
            ("b", case.b, case.b_block is not None and case.b_scale == "e8m0"),
        ):
            if name in PACKED and (name == "fp4") != microscaled:
                call[f"{side}_format"] = name
        return call | changes

    def run(self, **changes):
        return quant_gemm(**self.arguments(**changes), out_dtype=DTYPES[self.case.out])

    def verify(self, out):
        assert out.dtype == DTYPES[self.case.out]
        assert out.device == self.a.device
        if self.case.data != "integer":
            reference.assert_within_bound(out, *self.dequantized())
        elif reference.sums_exactly(out.device):
            reference.assert_exact(out, self.expected())
        else:
            reference.assert_nearly_exact(out, *self.dequantized())

    def check(self, **changes):
        self.verify(self.run(**changes))


@dataclasses.dataclass(frozen=True)
class GroupedCase(Case):
    """`counts` are the rows of each expert, and `m` more rows follow that belong to none."""

    m: int = 0
    counts: tuple[int, ...] = (3, 0, 70, 1, 17)

    def build(self, device):
        return GroupedProblem(self, device)


def grouped(case, counts=GroupedCase.counts, spare_rows=0):
    """The case with a weight of its own for each of these runs of rows."""
    return GroupedCase(**vars(case) | {"counts": tuple(counts), "m": spare_rows})


def skewed(experts, average):
    """Counts that fall off as in Zipf's law, in a fixed random order. A fifth or more are 0."""
    generator = torch.Generator().manual_seed(experts + average)
    shares = 1 / (1.0 + torch.randperm(experts, generator=generator))
    shares[shares < 1.25 / experts] = 0
    chosen = shares.multinomial(experts * average, replacement=True, generator=generator)
    return tuple(chosen.bincount(minlength=experts).tolist())


class GroupedProblem(Problem):
    def __init__(self, case, device):
        super().__init__(case.but(m=sum(case.counts) + case.m), device, (len(case.counts),))
        self.offsets = torch.empty(len(case.counts), dtype=torch.int32, device=device)
        self.route(case.counts)

    def route(self, counts):
        """Deals the same rows out anew, in place."""
        self.ends = list(itertools.accumulate(counts))
        self.offsets.copy_(torch.tensor(self.ends))

    def arguments(self, **changes):
        return super().arguments(offsets=self.offsets) | changes

    def run(self, **changes):
        return grouped_quant_gemm(**self.arguments(**changes), out_dtype=DTYPES[self.case.out])

    def experts(self):
        """The rows and the float64 operands of each expert that has rows."""
        a, b, bias = self.dequantized()
        for expert, (begin, end) in enumerate(itertools.pairwise([0, *self.ends])):
            if end > begin:
                rows = slice(begin, end)
                yield rows, (a[rows], b[expert], None if bias is None else bias[expert])

    def expected(self):
        out = torch.zeros(self.case.m, self.case.n, dtype=torch.float64, device=self.device)
        for rows, operands in self.experts():
            out[rows] = reference.product(*operands)
        return out

    def verify(self, out):
        exact = self.case.data == "integer"
        if exact and reference.sums_exactly(out.device):
            super().verify(out)
            return
        assert (out.shape, out.dtype) == ((self.case.m, self.case.n), DTYPES[self.case.out])
        assert_close = reference.assert_nearly_exact if exact else reference.assert_within_bound
        for rows, operands in self.experts():
            assert_close(out[rows], *operands)
        assert (out[max(self.ends, default=0) :] == 0).all()


def list_arguments(problems):
    """One call of quant_gemm_list for problems that differ only in what its lists hold."""
    calls = [problem.arguments(n=problem.case.n) for problem in problems]
    lists = ("a", "b", "a_scale", "b_scale", "bias", "b_zero", "outer_scale", "n", "split_k")
    call = {name: value for each in calls for name, value in each.items()}
    call |= {name: [each[name] for each in calls] for name in lists if call.get(name) is not None}
    return call | {"out_dtype": DTYPES[problems[0].case.out]}


def verify_list(problems, outs):
    for index, (problem, out) in enumerate(zip(problems, outs, strict=True)):
        try:
            problem.verify(out)
        except AssertionError as error:
            raise AssertionError(f"problem {index}, {problem.case}: {error}") from None


def check_list(cases, device):
    problems = [case.but(seed=seed).build(device) for seed, case in enumerate(cases)]
    verify_list(problems, quant_gemm_list(**list_arguments(problems)))


def dirty_the_allocator(device):
    """Leaves NaN in the memory that the next results and workspaces will get."""
    recycled = [poisoned((2**i,), torch.float32, device) for i in range(7, 20) for _ in range(4)]
    del recycled


def poisoned(shape, dtype, device):
    """A tensor of NaN, or of large values where the dtype has none."""
    raw = torch.empty(shape, dtype=dtype, device=device)
    fnuz = dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.int8)
    bits(raw).fill_(0x80 if fnuz else 0xFF if raw.element_size() == 1 else -1)
    return raw


def restrided(tensor, strides, offset=0):
    """The same values with other strides, in a buffer that is otherwise poisoned."""
    span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    buffer = poisoned((offset + span + 256,), tensor.dtype, tensor.device)
    view = buffer.as_strided(tensor.shape, strides, offset)
    bits(view).copy_(bits(tensor))
    return view


def padded_rows(tensor, pitch, offset=0):
    return restrided(tensor, (pitch, 1), offset)


# Ways in which a matrix may lie in memory.
STORAGES = {
    "dense": lambda t: t,
    "aligned_padding": lambda t: padded_rows(t, (t.shape[1] + 31) // 16 * 16, 16),
    "odd_padding": lambda t: padded_rows(t, t.shape[1] + 3),
    "odd_offset": lambda t: padded_rows(t, max(t.shape[1], 1), 1),
    "column_major": lambda t: restrided(t, (1, max(t.shape[0], 1))),
    "padded_columns": lambda t: restrided(t, (1, t.shape[0] + 5), 3),
    "every_other": lambda t: restrided(t, (2 * t.shape[1] + 1, 2)),
}


def ones(rows, k, device):
    return torch.full((rows, k), 0x38, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)


# One case for each family of kernels that models use.
FAMILIES = {
    "fp8-block": Case(),
    "fp8-row": Case(a_block=ROW, b_block=ROW),
    "fp8-tensor": Case(a_block=TENSOR, b_block=TENSOR),
    "fnuz-block": Case(a="e4m3fnuz", b="e4m3fnuz"),
    "int8-row": Case(a="int8", b="int8", a_block=ROW, b_block=ROW),
    "w8-fp8": Case(a="bf16", a_block=None),
    "w8-int8": Case(a="fp16", b="int8", a_block=None, b_block=ROW),
    "w4-int4": Case(a="bf16", b="int4", a_block=None, b_block=GROUP, b_scale="bf16"),
    "w4-zeros": Case(a="fp16", b="int4", a_block=None, b_block=(1, 32), zero_points=True),
    "w4-mxfp4": Case(a="bf16", b="fp4", a_block=None, b_block=(1, 32), b_scale="e8m0"),
    "w4a8": Case(b="int4", a_block=ROW, b_block=GROUP),
    "mxfp4": Case(
        a="fp4", b="fp4", a_block=(1, 32), b_block=(1, 32), a_scale="e8m0", b_scale="e8m0"
    ),
}
