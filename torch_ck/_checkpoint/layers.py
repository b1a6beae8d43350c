"""Builds a `QuantLinear` from a layer's stored tensors. Codes are moved, never requantized."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.settings import Recipe
from torch_ck._nn.linear import QuantLinear
from torch_ck._nn.regroup import refine
from torch_ck._ops.formats import (
    E8M0_DTYPES,
    FLOAT_DTYPES,
    FP8_DTYPES,
    INT4_DEFAULT_ZERO,
    SCALE_DTYPES,
    block_count,
    ceil_div,
    pack_nibbles,
    unpack_nibbles,
)

# The nibble that holds each of a word's eight elements.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class StoredLayer:
    """The tensors under one layer's name. Each is read once, and none may be left over."""

    def __init__(self, checkpoint: Checkpoint, keys: dict[str, str], device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.keys = keys  # from a name such as "weight" to the key in the file
        self.device = device
        self.unread = set(keys)
        self.name = next(iter(keys.values())).rpartition(".")[0]
        self.expert: tuple[int, int] | None = None  # if the tensors are stacks: which, of how many
        self.is_transposed = False
        self.weight_rows: list[str] = []  # keys of the weight's parts, if it alone is no stack

    @property
    def is_quantized(self) -> bool:
        if "weight" in self.keys:
            return self.checkpoint.dtypes[self.keys["weight"]] not in ("F32", "BF16", "F16", "F64")
        return "weight_packed" in self.keys or "qweight" in self.keys

    def error(self, part: str, cause: str) -> ValueError:
        if part in self.keys:
            return self.checkpoint.error(self.keys[part], cause)
        file = self.checkpoint.files[next(iter(self.keys.values()))]
        return ValueError(f"{file}: {self.name}.{part} {cause}")

    def find(self, *parts: str) -> str | None:
        return next((part for part in parts if part in self.keys), None)

    def _tensor(self, part: str) -> Tensor:
        if part == "weight" and self.weight_rows:
            return torch.cat([self.checkpoint.read(key) for key in self.weight_rows])
        key = self.keys[part]
        shape = self.checkpoint.shapes[key]
        if self.expert is None or shape in ([], [1]):
            return self.checkpoint.read(key)
        index, count = self.expert
        if shape[0] != count:
            raise self.error(part, f"has shape {shape}; expected {count} experts on its first axis")
        tensor = self.checkpoint.read(key, index)
        if key.endswith("blocks") and tensor.ndim == 3:
            return tensor.flatten(1)
        return tensor.T if self.is_transposed and tensor.ndim == 2 else tensor

    def read(
        self, parts: Sequence[str], shape: Sequence[int], dtypes: Sequence[torch.dtype] = ()
    ) -> Tensor:
        """Reads the first of `parts` that exists. Axes of size 1 may be absent."""
        part = self.find(*parts)
        if part is None:
            raise self.error(parts[0], "is missing")
        self.unread.discard(part)
        tensor = self._tensor(part)
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise self.error(part, f"has shape {list(tensor.shape)}; expected {list(shape)}")
        if dtypes and tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise self.error(part, f"has dtype {tensor.dtype}; expected {expected}")
        return tensor.reshape(shape).to(self.device)

    def read_words(self, parts: Sequence[str], rows: int, nibbles: int) -> Tensor:
        return self.read(parts, (rows, ceil_div(nibbles, 8)), [torch.int32])

    def read_scale(self, shape: Sequence[int]) -> Tensor:
        parts = ("weight_scale", "weight_scale_inv", "scales", "scale")
        return self.read(parts, shape, SCALE_DTYPES)

    def read_bias(self, n: int, dtype: torch.dtype, is_expected: bool) -> Tensor | None:
        if not is_expected and not self.find("bias"):
            return None
        bias = self.read(["bias"], [n], FLOAT_DTYPES).to(dtype)
        return bias if is_expected or bias.any() else None  # GPTQ tools add one of zeros

    def require_zero(self, part: str) -> None:
        if part in self.keys:
            self.unread.discard(part)
            if self._tensor(part).float().any():
                raise self.error(part, "is not zero; expected a symmetric 8-bit or FP4 format")

    def require_all_read(self) -> None:
        # Outputs and the key-value cache stay 16-bit, so their scales have no use.
        harmless = ("output_", "k_scale", "v_scale", "kv_scale")
        for part in sorted(self.unread):
            if not part.startswith(harmless):
                raise self.error(part, "is not part of any supported format for this layer")


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _codes(words: Tensor, count: int, is_interleaved: bool = False) -> Tensor:
    """`[rows, count/8]` int32 to `[rows, count]` uint8."""
    codes = unpack_nibbles(_bytes_of(words))
    if is_interleaved:
        codes = codes.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
    return codes[:, :count]


class _Reader:
    """One method for each kind of storage. Each sets the arguments of `QuantLinear`."""

    def __init__(self, stored: StoredLayer, recipe: Recipe, n: int, k: int) -> None:
        self.stored, self.recipe, self.n, self.k = stored, recipe, n, k
        self.grid = block_count(n, recipe.block_size[0]), block_count(k, recipe.block_size[1])
        self.zero: Tensor | None = None
        self.order: Tensor | None = None

    def bytes(self) -> tuple[Tensor, Tensor]:
        self.stored.require_zero("weight_zero_point")
        if self.stored.find("weight_packed"):  # four INT8 to a word, each plus 128
            words = self.stored.read(
                ["weight_packed"], (self.n, ceil_div(self.k, 4)), [torch.int32]
            )
            weight = (_bytes_of(words)[:, : self.k] ^ 0x80).view(torch.int8)
        else:
            weight = self.stored.read(["weight"], (self.n, self.k), (*FP8_DTYPES, torch.int8))
        return weight, self.stored.read_scale(self.grid)

    def fp4(self) -> tuple[Tensor, Tensor]:
        self.stored.require_zero("weight_zero_point")
        dtypes = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
        weight = self.stored.read(["weight_packed", "weight"], (self.n, self.k // 2), dtypes)
        return weight.view(torch.float4_e2m1fn_x2), self.stored.read_scale(self.grid)

    def compressed(self) -> tuple[Tensor, Tensor]:
        weight = _bytes_of(self.stored.read_words(["weight_packed"], self.n, self.k))
        if self.recipe.has_zeros:
            shape = (ceil_div(self.grid[0], 8), self.grid[1])
            words = self.stored.read(["weight_zero_point"], shape, [torch.int32])
            self.zero = _codes(words.T, self.grid[0]).T
        else:
            self.stored.require_zero("weight_zero_point")
        weight = self._sorted_by_group(weight[:, : self.k // 2], "weight_g_idx")
        return weight, self.stored.read_scale(self.grid)

    def gptq(self) -> tuple[Tensor, Tensor]:
        words = self.stored.read(["qweight"], (ceil_div(self.k, 8), self.n), [torch.int32])
        if self.recipe.has_zeros or self.stored.find("qzeros"):
            zero = _codes(self.stored.read_words(["qzeros"], self.grid[1], self.n), self.n).T
            # Some symmetric files are labelled with the first version and hold the second's zeros.
            if self.recipe.has_zeros or (zero != INT4_DEFAULT_ZERO).any():
                self.zero = (zero + self.recipe.zero_offset) & 0xF
        weight = self._sorted_by_group(_bytes_of(words.T)[:, : self.k // 2], "g_idx")
        return weight, self.stored.read_scale(self.grid[::-1]).T

    def awq(self) -> tuple[Tensor, Tensor]:
        def codes(parts: Sequence[str], rows: int) -> Tensor:
            words = self.stored.read_words(parts, rows, self.n)
            nibbles = _codes(words, self.n, self.recipe.is_interleaved).T
            return nibbles ^ 8 if self.recipe.is_twos_complement else nibbles

        zero_parts = ("qzeros", "weight_zero_point")
        if self.recipe.has_zeros or self.stored.find(*zero_parts):
            self.zero = codes(zero_parts, self.grid[1])
        weight = pack_nibbles(codes(["qweight", "weight"], self.k))
        return weight, self.stored.read_scale(self.grid[::-1]).T

    def _sorted_by_group(self, weight: Tensor, part: str) -> Tensor:
        """Activation order scatters the groups along K. The layer gathers its input to match."""
        if not self.stored.find(part):
            return weight
        groups = self.stored.read([part], [self.k], [torch.int32, torch.int64]).long()
        size = self.k if self.recipe.block_size[1] == -1 else self.recipe.block_size[1]
        in_order = torch.arange(self.k, device=groups.device) // size
        if torch.equal(groups, in_order):
            return weight
        self.order = groups.argsort(stable=True)
        if not torch.equal(groups[self.order], in_order):
            raise self.stored.error(part, f"does not put {size} inputs in each group")
        return pack_nibbles(unpack_nibbles(weight)[:, self.order])


def read_layer(
    stored: StoredLayer, recipe: Recipe, n: int, k: int, bias: Tensor | None
) -> QuantLinear:
    reader = _Reader(stored, recipe, n, k)
    weight, scale = getattr(reader, recipe.storage)()
    if weight.dtype == torch.uint8 and scale.dtype in E8M0_DTYPES:
        scale = scale.view(torch.float8_e8m0fnu).float()  # or the weight would be read as FP4
    if stored.find("weight_shape") and stored.read(["weight_shape"], [2]).tolist() != [n, k]:
        raise stored.error("weight_shape", f"disagrees with the model; expected {[n, k]}")
    block_size = recipe.block_size
    if original := recipe.original_block_size:
        coarse = scale[:: original[0] // block_size[0], :: original[1] // block_size[1]]
        if torch.equal(refine(coarse, (n, k), original, block_size), scale):
            scale, block_size = coarse, original
    is_symmetric = reader.zero is None or bool((reader.zero == INT4_DEFAULT_ZERO).all())

    inputs, input_scale = recipe.inputs, None
    if inputs.is_static:
        input_scale = stored.read(["input_scale", "activation_scale"], [1], FLOAT_DTYPES)
        stored.require_zero("input_zero_point")
    stored.unread -= {"input_scale", "activation_scale", "input_zero_point"}
    is_dynamic = inputs.format != "none" and not inputs.is_static
    try:
        return QuantLinear(
            weight,
            scale,
            bias,
            block_size=block_size,
            weight_zero=None if is_symmetric else reader.zero,
            activations=inputs.format,
            input_block_size=inputs.block_size if is_dynamic else None,
            input_scale_dtype=inputs.scale_dtype,
            input_scale=input_scale,
            input_order=reader.order,
        )
    except ValueError as error:
        raise stored.error("weight", f"cannot be used: {error}") from error
