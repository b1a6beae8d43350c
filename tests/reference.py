"""What the ops must compute, in plain PyTorch and float64. Nothing here uses torch_ck."""

import functools

import torch
import torch.nn.functional as F

FP8 = ("e4m3", "e4m3fnuz", "e5m2", "e5m2fnuz")
PACKED = ("int4", "fp4")
QUANTIZED = (*FP8, "int8", *PACKED)
OPERANDS = (*QUANTIZED, "bf16", "fp16")
FLOATS = ("fp32", "bf16", "fp16")
SCALES = (*FLOATS, *FP8, "e8m0")
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp4": torch.uint8,
    "e8m0": torch.uint8,
}
WHOLE = -1
FP4_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def bits(tensor):
    """The same memory as integers, which every PyTorch kernel can copy and compare."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


@functools.cache
def code_values(name, device="cpu"):
    """The value of every code of a 4- or 8-bit format."""
    if name == "int4":
        values = torch.arange(-8, 8)
    elif name == "fp4":
        values = torch.tensor(FP4_MAGNITUDES + [-value for value in FP4_MAGNITUDES])
    else:
        dtype = torch.float8_e8m0fnu if name == "e8m0" else DTYPES[name]
        values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    return values.double().to(device)


def stored(codes, name):
    """The tensor that holds these codes, two to a byte if they have 4 bits."""
    codes = codes.to(torch.uint8)
    if name in PACKED:
        return codes[..., 0::2] | codes[..., 1::2] << 4
    return codes.view(DTYPES[name])


def decode(tensor, name):
    if name in FLOATS:
        return tensor.double()
    codes = bits(tensor)
    if name in PACKED:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)
    return code_values(name, tensor.device)[codes.int()]


def encode(values, name):
    """Rounds finite float32 values to nearest even, saturating. E8M0 rounds upwards."""
    if name in FLOATS:
        return values.to(DTYPES[name])
    if name in FP8:
        largest = torch.finfo(DTYPES[name]).max
        return values.clamp(-largest, largest).to(DTYPES[name])
    if name == "int8":
        return values.round().clamp(-128, 127).to(torch.int8)
    if name == "int4":
        return stored(values.round().clamp(-8, 7) + 8, name)
    if name == "e8m0":
        powers = code_values(name, values.device)[:255]
        return stored(torch.bucketize(values.double().contiguous(), powers), name)
    grid = code_values(name, values.device)[:8].float()
    midpoints, magnitude = (grid[1:] + grid[:-1]) / 2, values.abs().contiguous()
    below, above = (torch.bucketize(magnitude, midpoints, right=right) for right in (False, True))
    return stored(torch.where(below % 2 == 0, below, above) + 8 * values.signbit(), name)


def grid_shape(shape, block):
    """The number of blocks along each axis."""
    return tuple(1 if b == WHOLE else -(-size // b) for size, b in zip(shape, block, strict=True))


def spread(grid, shape, block):
    """Repeats each block's value over the block, which spans the last axes."""
    for axis, b in enumerate(block, -len(block)):
        if b != WHOLE:
            grid = grid.index_select(axis, torch.arange(shape[axis], device=grid.device) // b)
    return grid


def quantize(x, name, block, scale_name="fp32"):
    """The codes and scales of a finite matrix without all-zero blocks."""
    rows, k = x.shape
    gn, gk = (size if b == WHOLE else b for size, b in zip(x.shape, block, strict=True))
    blocks = F.pad(x.float().abs(), (0, -k % gk, 0, -rows % gn)).unflatten(1, (-1, gk))
    largest = blocks.unflatten(0, (-1, gn)).amax((1, 3))
    limit = code_values(name).nan_to_num(0, 0, 0).max().float()
    # A tensor divisor, since a GPU multiplies by the reciprocal of a scalar one.
    scale = encode(largest / torch.full_like(largest, limit), scale_name)
    divisor = spread(decode(scale, scale_name).float(), x.shape, block)
    return encode(x.float() / divisor, name), scale


def preshuffle(b, repeats=None, waves=None):
    """T(16,16), after permuteN if its two sizes are given. Rows of padding are mostly NaN."""
    run = 16 * repeats * waves if repeats else 16
    rows = F.pad(bits(b), (0, -b.shape[-1] % 16))
    rows = F.pad(rows, (0, 0, 0, -b.shape[-2] % run), value=0xFF)
    runs, chunks = (*b.shape[:-2], rows.shape[-2] // run), rows.shape[-1] // 16
    if repeats:
        tiles = torch.einsum("...wlrcb->...rwclb", rows.view(*runs, waves, 16, repeats, chunks, 16))
    else:
        tiles = torch.einsum("...lcb->...clb", rows.view(*runs, 16, chunks, 16))
    return tiles.contiguous().view(b.dtype)


def product(a, b, bias=None):
    return a @ b.T if bias is None else a @ b.T + bias


def assert_everywhere(good, out, expected, what):
    if good.all():
        return
    wrong = (~good).nonzero()
    first = tuple(wrong[0].tolist())
    raise AssertionError(
        f"{len(wrong)} of {good.numel()} elements {what}, between {wrong.amin(0).tolist()} and "
        f"{wrong.amax(0).tolist()}; at {first} came {out[first].item()}, "
        f"expected {expected[first].item()}"
    )


def assert_exact(out, expected):
    """`out` is `expected` rounded once. NaN equals NaN."""
    assert out.shape == expected.shape
    expected = expected.to(out.dtype)
    assert_everywhere((out == expected) | (out.isnan() & expected.isnan()), out, expected, "differ")


def assert_exact_or_not_finite(out, expected):
    """The same, but NaN and the infinities count as one value."""
    assert_exact(
        out.where(out.isfinite(), torch.nan), expected.where(expected.isfinite(), torch.nan)
    )


def sums_exactly(device):
    """False on gfx11, whose 16-bit matrix instructions are inexact; see docs/rocm.md."""
    if device.type != "cuda" or not torch.version.hip:
        return True
    return not torch.cuda.get_device_properties(device).gcnArchName.startswith("gfx11")


def assert_nearly_exact(out, a, b, bias=None):
    """Allows 2^-20 of the sum of the terms' magnitudes, and the output's rounding."""
    expected = product(a, b, bias)
    assert out.shape == expected.shape
    magnitudes = product(a.abs(), b.abs(), None if bias is None else bias.abs())
    bound = torch.finfo(out.dtype).eps / 2 * expected.abs() + 2**-20 * magnitudes
    close = expected.isfinite() & ((out - expected).abs() <= bound)
    same = (out == expected.to(out.dtype)) | (out.isnan() & expected.isnan())
    assert_everywhere(close | same, out, expected, "differ")


def assert_same_bits(out, expected):
    assert (out.shape, out.dtype) == (expected.shape, expected.dtype)
    out, expected = bits(out), bits(expected).to(out.device)
    assert_everywhere(out == expected, out, expected, "have other bits")


def assert_within_bound(out, a, b, bias=None, *, any_data=False):
    """Holds every element to the documented error bound; the operands are dequantized float64."""
    expected = product(a, b, bias)
    assert out.shape == expected.shape
    limits = torch.finfo(out.dtype)
    roundoff = limits.eps / 2
    if any_data:
        magnitudes = product(a.abs(), b.abs(), None if bias is None else bias.abs())
        bound = roundoff * expected.abs() + 2**-5 * magnitudes
    else:
        squares = product(a.square(), b.square(), None if bias is None else bias.square())
        bound = (roundoff + 2**-9) * expected.abs() + 2**-6 * squares.sqrt()
    # Below the normal range, rounding moves a value by up to half a subnormal step.
    bound = bound + limits.tiny * roundoff
    assert_everywhere((out - expected).abs() <= bound, out, expected, "exceed the bound")
