"""Seeded quant_moe problems, and their float64 reference."""

import copy
import dataclasses
import itertools

import reference
import torch
import torch.nn.functional as F
from problems import BLOCK, GROUP, ROW, Case, Problem
from reference import DTYPES, WHOLE, decode, encode

import torch_ck

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}

MANTISSA_BITS = {"e4m3": 3, "e4m3fnuz": 3, "e5m2": 2, "fp4": 1}


@dataclasses.dataclass(frozen=True)
class Mixture:
    tokens: int = 5
    experts: int = 6
    choices: int = 2
    hidden: int = 256
    inner: int = 128
    weights: Case = Case(layout="preshuffled")  # noqa: RUF009 (only what it says of b counts)
    x: str = "bf16"
    inputs: tuple[str, int, str] | None = None  # the format, group and scale format
    static: int = 0  # the number of static input scales
    gated: bool = True
    options: tuple[tuple[str, object], ...] = ()
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_weights(self, **changes):
        return self.but(weights=self.weights.but(**changes))

    def with_options(self, **options):
        return self.but(options=(*self.options, *options.items()))

    def build(self, device):
        return MixtureProblem(self, device)

    def check(self, device):
        problem = self.build(device)
        problem.verify(problem.run())


FP8_INPUTS = ("e4m3", 128, "fp32")
INT4 = Mixture().with_weights(b="int4", b_block=GROUP, b_scale="bf16")
MXFP4 = Mixture().with_weights(b="fp4", b_block=(1, 32), b_scale="e8m0")
MIXTURES = {
    "fp8-block": Mixture(inputs=FP8_INPUTS),
    "fp8-row": Mixture(inputs=("e4m3", WHOLE, "fp32")).with_weights(b_block=ROW),
    "fnuz-block": Mixture(inputs=("e4m3fnuz", 128, "fp32")).with_weights(b="e4m3fnuz"),
    "int8-row": Mixture(inputs=("int8", WHOLE, "fp32")).with_weights(b="int8", b_block=ROW),
    "w8-fp8": Mixture().with_weights(b_block=BLOCK),
    "w8-int8": Mixture(x="fp16").with_weights(b="int8", b_block=ROW),
    "int4": INT4,
    "int4-fp16-zeros": INT4.but(x="fp16").with_weights(b_scale="fp16", zero_points=True),
    "int4-32-zeros": INT4.with_weights(b_block=(1, 32), zero_points=True),
    "w4a8": INT4.but(inputs=FP8_INPUTS).with_weights(outer=ROW),
    "mxfp4": MXFP4,
    "nvfp4": MXFP4.with_weights(b_block=(1, 16), b_scale="e4m3", outer=ROW),
    "mxfp4-a4": MXFP4.but(inputs=("fp4", 32, "e8m0")),
    "mxfp8": MXFP4.but(inputs=("e4m3", 32, "e8m0")).with_weights(b="e4m3"),
}


class MixtureProblem:
    def __init__(self, case, device):
        self.case = case
        self.options = dict(case.options)
        generator = torch.Generator(device).manual_seed(case.seed)
        random = {"generator": generator, "device": device}
        shapes = {
            "in": (case.inner * (2 if case.gated else 1), case.hidden),
            "out": (case.hidden, case.inner),
        }
        base = case.weights.but(m=0, a="bf16", a_block=None, data="gaussian")
        self.products = {
            side: Problem(base.but(n=n, k=k, seed=case.seed + k + n), device, (case.experts,))
            for side, (n, k) in shapes.items()
        }
        if case.weights.bias:
            self.products["in"].bias /= case.hidden**0.5
        # The weights have a deviation near 1, and so will the gates.
        x = torch.randn(case.tokens, case.hidden, **random) / case.hidden**0.5
        self.x = x.to(DTYPES[case.x])
        scores = torch.rand(case.tokens, max(case.experts, case.choices), **random)
        self.expert_weights, self.expert_ids = scores.topk(case.choices)
        self.static = {
            side: (torch.rand(case.static, **random) + 1) * size / 100
            for side, size in (("in", 4 / case.hidden**0.5), ("out", 16))
            if case.static
        }

    def arguments(self, **changes):
        case = self.case
        call = {name: getattr(self, name) for name in ("x", "expert_ids", "expert_weights")}
        for side, product in self.products.items():
            gemm = product.arguments()
            call |= {f"w_{side}": gemm["b"], f"bias_{side}": gemm["bias"]}
            call |= {f"w_{side}_{name}": gemm[f"b_{name}"] for name in ("scale", "zero")}
            call |= {f"w_{side}_{name}": gemm.get(name) for name in ("outer_scale", "block_size")}
            call |= {
                f"w_{side}_input_scale": self.static.get(side),
                "w_format": gemm.get("b_format"),
            }
            if side == "in" and "n" in gemm:
                call["intermediate_size"] = case.inner
        if case.inputs:
            name, group, scale_name = case.inputs
            call["input_dtype"] = name if name == "fp4" else DTYPES[name]
            call |= {"input_group": group, "input_scale_dtype": DTYPES[scale_name]}
        return call | self.options | changes

    def run(self, **changes):
        return torch_ck.quant_moe(**self.arguments(**changes))

    def as_input(self, values, side, expert):
        """What a product gets for these values, in float64."""
        if not self.case.inputs:
            return values.to(self.x.dtype).double()
        name, group, scale_name = self.case.inputs
        if self.static:
            scale = self.static[side][expert % self.case.static, None]
            return decode(reference.encode(values.float() / scale, name), name) * scale.double()
        codes, scale = reference.quantize(values, name, (1, group), scale_name)
        scale = reference.spread(decode(scale, scale_name), values.shape, (1, group))
        return decode(codes, name) * scale

    def activate(self, sums):
        limit = self.options.get("limit", torch.inf)
        if self.options.get("interleaved"):
            gate, up = sums[:, 0::2], sums[:, 1::2]
        else:
            gate, up = sums.chunk(2, 1) if self.case.gated else (sums, None)
        gate = gate.clamp(max=limit)
        if "alpha" in self.options:
            values = gate * torch.sigmoid(self.options["alpha"] * gate)
        else:
            values = ACTIVATIONS[self.options.get("activation", "silu")](gate)
        if up is None:
            return values
        return values * (up.clamp(-limit, limit) + self.options.get("up_offset", 0))

    def experts(self):
        """Each chosen expert, its pairs' tokens and slots, and their first product's operands."""
        _, w_in, bias = self.products["in"].dequantized()
        ids = self.expert_ids.long()
        if (local := self.options.get("expert_map")) is not None:
            ids = local[ids.clamp(0, len(local) - 1)].where((ids >= 0) & (ids < len(local)), -1)
        for expert in range(self.case.experts):
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            if not len(tokens):
                continue
            x = self.x[tokens].float()
            if self.options.get("weights_on_input"):
                x = x * self.expert_weights[tokens, slots, None].float()
            operands = self.as_input(x, "in", expert), w_in[expert]
            yield expert, (tokens, slots), operands if bias is None else (*operands, bias[expert])

    def expected(self, inner=None):
        """The result, and the root of the sum of each element's squared terms. `inner` replaces
        the second product's inputs.
        """
        _, w_out, bias = self.products["out"].dequantized()
        result, squares = torch.zeros(2, *self.x.shape, dtype=torch.float64, device=self.x.device)
        for expert, pairs, operands in self.experts():
            if inner is None:
                rows = self.as_input(self.activate(reference.product(*operands)), "out", expert)
            else:
                rows = inner[pairs]
            weight = self.expert_weights[pairs].float()[:, None]
            if self.options.get("weights_on_input"):
                weight = torch.ones_like(weight)
            outputs = reference.product(rows, w_out[expert], None if bias is None else bias[expert])
            terms = reference.product(rows.square(), w_out[expert].square()) + outputs.square()
            result.index_add_(0, pairs[0], weight * outputs)
            squares.index_add_(0, pairs[0], weight.square() * terms)
        return result, squares.sqrt()

    def verify(self, out):
        """An activation near a tie may be quantized either way, which moves its terms by up to a
        quarter. So each product is judged on the inputs that it really got, as the op promises.
        """
        inner = self.inner() if self.case.inputs else None
        if inner is not None:
            self.verify_inner(inner)
        self.verify_within(2**-6, out, inner)

    def verify_within(self, share, out, inner=None):
        expected, rss = self.expected(inner)
        assert out.shape == expected.shape
        bound = torch.finfo(out.dtype).eps / 2 * expected.abs() + share * rss
        reference.assert_everywhere((out - expected).abs() <= bound, out, expected, "are off")
        # Few inputs round the other way, so a wider share excuses no error throughout.
        assert (out - expected).norm() <= 2**-6 * rss.norm()

    def inner(self):
        """What the op gives its second product, [T, k, I]. An identity as w_out shows that."""
        case, device = self.case, self.x.device
        probe = copy.copy(self)
        second = copy.copy(self.products["out"])
        probe.products = self.products | {"out": second}
        second.case, second.bias = second.case.but(outer=None), None
        second.b_scale = encode(
            torch.ones(second.b_scale.shape, device=device), case.weights.b_scale
        )
        if second.b_zero is not None:
            second.b_zero = torch.full_like(second.b_zero, 8)
        # Weights select a slot where they can, since the bits may depend on the routing.
        selections = [
            {"expert_ids": self.expert_ids.where(is_slot, -1)}
            if self.options.get("weights_on_input")
            else {"expert_weights": is_slot.float().expand(self.expert_ids.shape)}
            for is_slot in torch.eye(case.choices, dtype=torch.bool, device=device)
        ]
        parts = []
        for first in range(0, case.inner, case.hidden):
            rows = torch.arange(first, first + case.hidden, device=device)
            identity = rows[:, None] == torch.arange(case.inner, device=device)
            second.b = encode(identity.float(), case.weights.b).repeat(case.experts, 1, 1)
            arguments = probe.arguments()
            parts.append(torch.empty(case.choices, *self.x.shape, device=device))
            for selection, out in zip(selections, parts[-1], strict=True):
                torch_ck.quant_moe(**arguments | selection, out=out)
        return torch.cat(parts, 2)[..., : case.inner].transpose(0, 1).double()

    def verify_inner(self, inner):
        experts, pairs, operands = zip(*self.experts(), strict=True)
        found = torch.cat([inner[each] for each in pairs])
        values, error = self.activations(operands)
        experts = torch.cat([torch.full_like(p[0], e) for e, p in zip(experts, pairs, strict=True)])
        # Showing them was a product too, which may round them to bfloat16.
        bound = error + self.half_step(values.abs() + error, experts) + 2**-7 * found.abs()
        reference.assert_everywhere((found - values).abs() <= bound, found, values, "are off")
        again = self.as_input(found, "out", experts)
        is_code = (again - found).abs() <= 2**-5 * found.abs()
        reference.assert_everywhere(is_code, found, again, "are not quantized")

    def activations(self, operands):
        """Of all experts' pairs, with how far the GEMM's error bound lets each move."""
        sums = torch.cat([reference.product(*each) for each in operands])
        squares = torch.cat([reference.product(*map(torch.square, each)) for each in operands])
        error = 2**-9 * sums.abs() + 2**-6 * squares.sqrt()
        rows = torch.arange(sums.shape[1], device=sums.device)
        is_gate = rows % 2 == 0 if self.options.get("interleaved") else rows < self.case.inner
        values = self.activate(sums)
        corners = [
            self.activate(sums + error * torch.where(is_gate, gate, up))
            for gate, up in itertools.product((-1, 1), repeat=2)
        ]
        return values, (torch.stack(corners) - values).abs().amax(0)

    def half_step(self, magnitudes, experts):
        """The most that quantizing moves values up to these."""
        name, group, scale_name = self.case.inputs
        if self.static:
            scale = self.static["out"][experts % self.case.static, None]
        else:
            _, scale = reference.quantize(magnitudes, name, (1, group), scale_name)
            scale = reference.spread(decode(scale, scale_name), magnitudes.shape, (1, group))
        grid = reference.code_values(name).nan_to_num(0, 0, 0)
        relative = magnitudes * 2 ** -(MANTISSA_BITS.get(name, torch.inf) + 1)
        saturation = (magnitudes - grid.max() * scale).relu()
        return relative.maximum(scale * grid[grid > 0].min() / 2) + saturation
