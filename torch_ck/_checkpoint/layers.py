"""Decodes a stored matrix. Its codes are moved, never requantized."""

from dataclasses import replace

import torch
from torch import Tensor

from torch_ck._checkpoint.settings import Recipe
from torch_ck._checkpoint.stored import UNKNOWN, Stored
from torch_ck._nn import regroup
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.weight import QuantWeight, canonical_block, dequantized
from torch_ck._ops import formats
from torch_ck._ops.formats import SMALLEST_GROUP, pack_nibbles, unpack_nibbles

# The nibble that holds each of a word's eight elements.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ELEMENTS_AT_ONCE = 2**20  # bounds the float32 temporaries


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


class _Reader:
    """Reads one matrix. Integers come out unsigned, as their value plus `middle`."""

    def __init__(self, stored: Stored, index: int | None, device: torch.device | str) -> None:
        assert stored.recipe
        self.stored, self.index, self.device = stored, index, device
        self.recipe: Recipe = stored.recipe
        self.middle = 1 << self.recipe.bits - 1
        self.is_transposed = stored.storage in ("gptq", "awq")

    def read(self, role: str) -> Tensor:
        return self.stored.read(role, self.index).to(self.device)

    def has(self, role: str) -> bool:
        return role in self.stored.keys

    def require_zero(self, role: str) -> None:
        if self.has(role) and self.read(role).float().any():
            raise self.stored.error(role, "is not zero; expected none in a symmetric format")

    def positive(self, role: str, advice: str = "") -> Tensor:
        value = self.read(role).float()
        if not 0 < value.item() < float("inf"):
            raise self.stored.error(role, f"is {value.item():g}; expected a positive scale{advice}")
        return value

    def codes(self, words: Tensor, count: int) -> Tensor:
        """`[rows, words]` int32 to `[rows, count]` uint8."""
        codes = _bytes_of(words) if self.recipe.bits == 8 else unpack_nibbles(_bytes_of(words))
        if self.recipe.is_interleaved:
            codes = codes.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
        return codes[:, :count]

    def zero(self) -> tuple[Tensor | None, bool]:
        """The zero points unless all are the middle, and whether codes are two's complement."""
        recipe, role = self.recipe, "zero"
        if recipe.outer == "first stage":
            self.require_zero(role)
            role = "second zero"
        is_signed = recipe.is_twos_complement is not False
        if not self.has(role) or not (recipe.has_zeros or self.is_transposed):
            self.require_zero(role)
            return None, is_signed
        stored = self.read(role)
        if self.stored.storage == "bytes":
            zero = (stored.int() + self.middle).byte()
        elif self.is_transposed:
            zero = self.codes(stored, self.stored.n).T
        else:
            zero = self.codes(stored.T, formats.block_count(self.stored.n, recipe.block_size[0])).T
        if self.stored.storage == "awq" and not recipe.has_zeros:
            # Symmetric codes whose zero is 0 can only be signed, whatever the settings say.
            is_signed = recipe.is_twos_complement or not zero.any()
        if is_signed:
            zero = zero ^ self.middle
        # Some symmetric files are labelled as GPTQ's first version and hold the second's zeros.
        if recipe.has_zeros or (zero != self.middle).any():
            zero = (zero + recipe.zero_offset) & 2 * self.middle - 1
        return (zero if (zero != self.middle).any() else None), is_signed

    def order(self) -> Tensor | None:
        """Activation order scatters the groups along K. The layer gathers its input to match."""
        if not self.has("order"):
            return None
        groups, k = self.read("order").long(), self.stored.k
        size = k if self.recipe.block_size[1] == -1 else self.recipe.block_size[1]
        in_order = torch.arange(k, device=self.device) // size
        if torch.equal(groups, in_order):
            return None
        order = groups.argsort(stable=True)
        if not torch.equal(groups[order], in_order):
            raise self.stored.error("order", f"does not put {size} inputs in each group")
        return order

    def outer_scale(self) -> Tensor | None:
        if self.recipe.outer == "divisor":
            return 1 / self.positive("divisor")
        role = "scale" if self.recipe.outer == "first stage" else "multiplier"
        return self.read(role).float() if self.recipe.outer else None

    def input_scale(self) -> Tensor | None:
        if not self.recipe.inputs.is_static:
            return None
        self.require_zero("input_zero")
        return self.positive("input_scale", ". activations='none' needs no calibration")

    def elements(self, is_signed: bool, order: Tensor | None) -> Tensor:
        """`[N, K]` in an 8-bit dtype, or `[N, K/2]` packed."""
        stored, bits, storage = self.read("elements"), self.recipe.bits, self.stored.storage
        k = self.stored.k
        if storage == "fp4" or (storage == "bytes" and bits == 8):
            elements = stored.view(torch.uint8)
        elif storage == "bytes":
            if ((stored < -8) | (stored > 7)).any():
                raise self.stored.error("elements", "holds values outside 4 bits")
            elements = pack_nibbles((stored + 8).byte())
        elif storage == "awq":
            elements = pack_nibbles(self.codes(stored, self.stored.n).T)
        elif self.recipe.is_interleaved:
            elements = pack_nibbles(self.codes(stored, k))
        else:
            elements = _bytes_of(stored.T if storage == "gptq" else stored)[:, : k * bits // 8]
        if order is not None and bits == 4:
            elements = pack_nibbles(unpack_nibbles(elements)[:, order])
        elif order is not None:
            elements = elements[:, order]
        if bits == 4:
            return elements ^ 0x88 if is_signed else elements
        return (
            elements.view(stored.dtype)
            if storage == "bytes"
            else (elements ^ 0x80).view(torch.int8)
        )

    def weight(self) -> QuantWeight:
        """It may be one that no kernel runs: see `check`."""
        (zero, is_signed), order, recipe = self.zero(), self.order(), self.recipe
        elements = self.elements(is_signed, order)
        scale = self.read("multiplier" if recipe.outer == "first stage" else "scale")
        scale = scale.T if self.is_transposed else scale
        format = "fp4" if recipe.storage == "fp4" else "int4"
        if scale.dtype in formats.E8M0_DTYPES:
            scale = scale.view(torch.uint8)
            if recipe.bits == 4 and format == "int4":
                scale = formats.decode_scale(scale)  # or the weight would be read as FP4
        weight = QuantWeight(
            elements,
            scale,
            (self.stored.n, self.stored.k),
            format if recipe.bits == 4 else formats.name_of(elements.dtype),
            recipe.block_size,
            zero,
            self.outer_scale(),
            order,
        )
        original = recipe.original_block_size
        return regroup.coarsened(weight, original) if original else weight


def check(stored: Stored) -> bool:
    """Checks the small tensors' values. Returns whether the ops can run the weight as it is."""
    assert stored.recipe
    recipe, n, k = stored.recipe, stored.n, stored.k
    if recipe.bits == 4 and k % 2:
        raise stored.error("elements", f"has {k} inputs; expected an even number for 4 bits")
    runs = canonical_block(recipe.block_size[0], n, 1) is not None
    for size in (recipe.block_size[1], recipe.inputs.block_size[1]):
        runs &= canonical_block(size, k, SMALLEST_GROUP) is not None
    for index in range(stored.count) if stored.count is not None else [None]:
        reader = _Reader(stored, index, "cpu")
        if reader.has("shape") and reader.read("shape").tolist() != [n, k]:
            raise stored.error("shape", f"disagrees with the model; expected {[n, k]}")
        reader.order()
        reader.outer_scale()
        reader.input_scale()
        if recipe.bits == 8 or not (recipe.has_zeros or reader.is_transposed):
            runs &= reader.zero()[0] is None
    return runs


def read_bias(stored: Stored, index: int | None) -> Tensor | None:
    """One that the model has no place for. GPTQ tools add one of zeros."""
    bias = stored.read("bias", index) if "bias" in stored.keys else None
    return bias if bias is not None and bias.any() else None


def require_no_bias(stored: Stored) -> None:
    """Only a quantized layer can take a bias that the model's own lacks."""
    if read_bias(stored, None) is not None:
        raise stored.error("bias", UNKNOWN)


def read_layer(
    stored: Stored, index: int | None, device: torch.device, dtype: torch.dtype
) -> QuantLinear:
    reader = _Reader(stored, index, device)
    inputs, bias = reader.recipe.inputs, read_bias(stored, index)
    return QuantLinear.from_weight(
        reader.weight(),
        None if bias is None else bias.to(dtype),
        activations=inputs.format,
        input_block_size=None if inputs.format == "none" or inputs.is_static else inputs.block_size,
        input_scale_dtype=inputs.scale_dtype,
        input_scale=reader.input_scale(),
    )


def read_matrix(stored: Stored, index: int | None, dtype: torch.dtype) -> Tensor:
    """The `[N, K]` values on the CPU. Unquantized ones may be backed by the file."""
    if not stored.is_quantized:
        return stored.read("elements", index).to(dtype)
    weight = _Reader(stored, index, "cpu").weight()
    out = torch.empty(weight.shape, dtype=dtype, device="cpu")
    step = 128 * formats.ceil_div(_ELEMENTS_AT_ONCE, 128 * stored.k)
    for start in range(0, stored.n, step):
        rows = regroup.row_range(weight, start, min(step, stored.n - start))
        if rows.zero is None or rows.format == "int4":
            values = dequantized(rows, torch.float32)
        else:  # the ops know zero points only for INT4
            zero = regroup.refine(rows.zero ^ 0x80, rows.shape, rows.block_size, (1, 1))
            values = dequantized(replace(rows, zero=None), torch.float32)
            values -= dequantized(replace(rows, zero=None, elements=zero.char()), torch.float32)
        out[start : start + step] = values
    return out


def outline(stored: Stored) -> Tensor:
    """What `read_values` gives, without the values."""
    header = stored.header
    if not stored.is_quantized:
        return torch.empty(header.shape, dtype=header.dtype, device="meta")
    require_no_bias(stored)
    return torch.empty(*header.shape[:-2], stored.n, stored.k, device="meta")


def read_values(stored: Stored, dtype: torch.dtype) -> Tensor:
    """The whole tensor on the CPU. A quantized one comes in `dtype`."""
    if not stored.is_quantized:
        return stored.checkpoint.read(stored.key)
    if stored.count is None:
        return read_matrix(stored, None, dtype)
    return torch.stack([read_matrix(stored, index, dtype) for index in range(stored.count)])
