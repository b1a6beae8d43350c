"""The schemes in plain PyTorch and float64. Nothing here calls torch_ck."""

import copy

import torch
from torch import nn

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LARGEST = {"fp8": 448.0, "fnuz": 240.0, "int8": 127.0, "int4": 7.0, "fp4": 6.0}

# The weight's format and block, then the input's.
SCHEMES = {
    "fp8-block": ("fp8", (128, 128), "fp8", (1, 128)),
    "fp8-row": ("fp8", (1, -1), "fp8", (1, -1)),
    "fp8-tensor": ("fp8", (-1, -1), "fp8", (-1, -1)),
    "int8-row": ("int8", (1, -1), "int8", (1, -1)),
    "int4-group": ("int4", (1, 128), "none", (1, 128)),
    "mxfp4": ("fp4", (1, 32), "none", (1, 32)),
}
ALL_SCHEMES = SCHEMES | {
    "mxfp8": ("fp8", (1, 32), "fp8", (1, 32)),
    "int4-32-zeros": ("int4", (1, 32), "none", (1, 32)),
    "nvfp4": ("fp4", (1, 16), "none", (1, 16)),
}


def round_to(values, format):
    values = values.clamp(-LARGEST[format], LARGEST[format])
    if format in ("fp8", "fnuz"):
        return values.to(torch.float8_e4m3fn if format == "fp8" else torch.float8_e4m3fnuz).float()
    if format == "fp4":
        # argmin takes the first of two equal distances, so the even codes come first.
        candidates = FP4_VALUES[[0, 2, 4, 6, 1, 3, 5, 7]]
        return values.sign() * candidates[(values.abs()[..., None] - candidates).abs().argmin(-1)]
    return values.round()


def fake_quantize(x, format, block, scale_dtype=torch.float32):
    """The float64 values, on the CPU, that `x` stands for once quantized."""
    rows = x.detach().cpu().float().reshape(-1, x.shape[-1])
    gn, gk = (size if step == -1 else step for step, size in zip(block, rows.shape, strict=True))
    padded = nn.functional.pad(rows, (0, -rows.shape[1] % gk, 0, -rows.shape[0] % gn))
    blocks = padded.unflatten(1, (-1, gk)).unflatten(0, (-1, gn))
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scale = torch.where(largest == 0, 1.0, largest / torch.full_like(largest, LARGEST[format]))
    is_e8m0 = scale_dtype == torch.uint8
    scale = (scale.double().log2().ceil().exp2() if is_e8m0 else scale.to(scale_dtype)).float()
    values = (round_to(blocks / scale, format).double() * scale).view_as(padded)
    return values[: rows.shape[0], : rows.shape[1]].reshape(x.shape)


def fake_quantize_with_zeros(x):
    """INT4 in groups of 32 whose codes span the group's values and zero."""
    parts = []
    for group in x.detach().cpu().float().split(32, dim=1):
        low = group.amin(1, keepdim=True).clamp(max=0)
        high = group.amax(1, keepdim=True).clamp(min=0)
        scale = ((high.double() - low) / 15).float().to(x.dtype).float()
        zero = (-low / scale).round().clamp(0, 15)
        codes = ((group / scale).round() + zero).clamp(0, 15)
        parts.append((codes - zero).double() * scale)
    return torch.cat(parts, dim=1)


def fake_quantize_nvfp4(x):
    x = x.detach().cpu().float()
    outer = 1 / (torch.tensor(6 * 448.0) / x.abs().max())
    return fake_quantize(x / outer, "fp4", (1, 16), torch.float8_e4m3fn) * outer


def computes_in_fnuz(device):
    is_amd = torch.device(device).type == "cuda" and torch.version.hip
    return bool(is_amd) and "gfx942" in torch.cuda.get_device_properties(device).gcnArchName


class EmulatedLinear(nn.Module):
    """A float64 layer on a dequantized weight, which rounds its input as a quantized one does."""

    def __init__(self, weight, bias, format="none", block=None, scale_dtype=torch.float32):
        super().__init__()
        self.values = weight.detach().cpu().double()
        self.offsets = torch.zeros(len(weight)) if bias is None else bias.detach().cpu().double()
        self.format, self.block, self.scale_dtype = format, block, scale_dtype
        self.static_scale = None

    @classmethod
    def of(cls, linear, scheme, activations=None):
        format, block, input_format, input_block = ALL_SCHEMES[scheme]
        is_microscaled = scheme.startswith("mx")
        if scheme == "nvfp4":
            weight = fake_quantize_nvfp4(linear.weight)
        elif scheme == "int4-32-zeros":
            weight = fake_quantize_with_zeros(linear.weight)
        else:
            dtype = linear.weight.dtype if format == "int4" else torch.float32
            weight = fake_quantize(
                linear.weight, format, block, torch.uint8 if is_microscaled else dtype
            )
        if is_microscaled or activations == "fp4":
            return cls(weight, linear.bias, activations or input_format, (1, 32), torch.uint8)
        return cls(weight, linear.bias, activations or input_format, input_block)

    def rounded(self, x):
        if self.format == "none":
            return (x.bfloat16() if x.dtype == torch.float32 else x).detach().cpu().double()
        if self.static_scale is not None:
            scale = self.static_scale.float()
            return round_to(x.cpu().float() / scale, self.format).double() * scale
        format = "fnuz" if self.format == "fp8" and computes_in_fnuz(x.device) else self.format
        return fake_quantize(x, format, self.block, self.scale_dtype)

    def forward(self, x):
        return (self.rounded(x) @ self.values.T + self.offsets).to(x)

    def exact_and_bound(self, x):
        """The float64 result, and the error bound of `quant_gemm` for each of its elements."""
        a = self.rounded(x)
        exact = a @ self.values.T + self.offsets
        rss = (a.square() @ self.values.square().T + self.offsets.square()).sqrt()
        return exact, (torch.finfo(x.dtype).eps / 2 + 2**-9) * exact.abs() + 2**-6 * rss

    def check(self, x, out):
        assert out.dtype == x.dtype
        require_within(out, *self.exact_and_bound(x))


def require_within(out, exact, bound):
    assert out.shape == exact.shape
    excess = (out.cpu().double() - exact).abs() - bound
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} elements are out of bounds"


class LoopedExperts(nn.ModuleList):
    """Experts as checkpoints and quantizers know them, with linear layers of their own."""

    def __init__(self, experts, names, activation):
        super().__init__(nn.ModuleDict(zip(names, layers, strict=True)) for layers in experts)
        self.activation = lambda x: activation(x)  # never a submodule, which would be an expert

    def forward(self, x, choices, weights):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self):
            *firsts, down = expert.values()
            out = down(self.activation(torch.cat([layer(x) for layer in firsts], -1)))
            total += (out * (weights * (choices == index)).sum(1, keepdim=True)).to(x)
        return total

    def watch(self, experts, checked=None):
        """Holds both products of a QuantExperts to the bound, each on the input that it gets."""
        checked, seen, activation = [] if checked is None else checked, [], experts.activation

        def record(gate_up):
            seen[:] = gate_up, activation(gate_up)
            return seen[1]

        def check(_, inputs, out):
            self._check(*inputs, *seen, out)
            checked.append(experts)

        del experts.activation  # it may be a module
        experts.activation = record
        experts.register_forward_hook(check)
        return checked

    def _check(self, x, choices, weights, gate_up, inner, out):
        assert out.dtype == x.dtype
        torch.testing.assert_close(inner, self.activation(gate_up))
        total, slack = torch.zeros(2, *x.shape, dtype=torch.float64)
        end = 0
        for index, expert in enumerate(self):
            tokens, places = (choices.cpu() == index).nonzero().T
            rows, end = slice(end, end + len(tokens)), end + len(tokens)
            *firsts, down = expert.values()
            pairs = zip(*(layer.exact_and_bound(x) for layer in firsts), strict=True)
            require_within(gate_up[rows], *(torch.cat(parts, 1)[tokens] for parts in pairs))
            exact, bound = down.exact_and_bound(inner)
            weight = weights.cpu()[tokens, places, None].double()
            total[tokens] += weight * exact[rows]
            slack[tokens] += weight.abs() * bound[rows]
        require_within(out, total, slack + torch.finfo(out.dtype).eps / 2 * total.abs())


def emulate_model(model, scheme):
    emulated = copy.deepcopy(model)
    for name, module in model.named_modules():
        if type(module) is nn.Linear and name != "lm_head" and not name.endswith("gate"):
            emulated.set_submodule(name, EmulatedLinear.of(module, scheme))
    return emulated


def check_layers_as_they_run(model, emulated):
    """Checks each layer on the input that it really gets. Returns a list that grows by one each.

    Whole models drift apart, since a last-place difference can flip a later rounding to 8 bits.
    """
    checked = []
    for name, twin in emulated.named_modules():
        if isinstance(twin, LoopedExperts):
            twin.watch(model.get_submodule(name), checked)
        elif isinstance(twin, EmulatedLinear) and ".experts." not in name:

            def check(_, inputs, out, name=name, twin=twin):
                twin.check(inputs[0], out)
                checked.append(name)

            model.get_submodule(name).register_forward_hook(check)
    return checked


def distance(values, reference):
    reference = reference.cpu().double()
    return ((values.cpu().double() - reference).norm() / reference.norm()).item()


def same_bits(left, right):
    if (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return torch.equal(*(t.cpu().contiguous().flatten().view(torch.uint8) for t in (left, right)))


def same_state(left, right):
    return left.keys() == right.keys() and all(same_bits(left[key], right[key]) for key in left)
