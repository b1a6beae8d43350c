"""Groups a checkpoint's keys into weights, and checks each against its recipe by the headers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ck._checkpoint.files import Checkpoint, Header
from torch_ck._checkpoint.settings import Recipe
from torch_ck._ops.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    SCALE_DTYPES,
    block_count,
    ceil_div,
)

PLAIN_DTYPES = (*FLOAT_DTYPES, torch.float64)
UNKNOWN = "is not part of any supported format for this layer"

# What files call the tensors that go with a weight's elements. The first name is the usual one.
_NAMES = {
    "scale": ("weight_scale", "weight_scale_inv", "scales", "scale"),
    "zero": ("weight_zero_point", "qzeros"),
    "second zero": ("weight_zero_point_2",),
    "order": ("weight_g_idx", "g_idx"),
    "shape": ("weight_shape",),
    "multiplier": ("weight_scale_2",),
    "divisor": ("weight_global_scale",),
    "input_scale": ("input_scale", "activation_scale", "input_global_scale"),
    "input_zero": ("input_zero_point",),
}
_GPTQ_NAMES = {"scale": "scales", "zero": "qzeros", "order": "g_idx"}
_ELEMENTS = ("weight", "weight_packed", "qweight")
_WORDS = (torch.int32,)


class Part(NamedTuple):
    """Axes of size 1 may be absent from the file. Without a shape, any will do."""

    shape: tuple[int, ...] | None
    dtypes: Sequence[torch.dtype] = ()
    is_required: bool = True


def _layout(recipe: Recipe, storage: str, n: int, k: int) -> dict[str, Part]:
    rows, groups = block_count(n, recipe.block_size[0]), block_count(k, recipe.block_size[1])
    per_word = 32 // recipe.bits
    is_transposed = storage in ("gptq", "awq")
    elements = {
        "bytes": Part((n, k), (*FP8_DTYPES, torch.int8) if recipe.bits == 8 else (torch.int8,)),
        "fp4": Part((n, k // 2), (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)),
        "words": Part((n, ceil_div(k, per_word)), _WORDS),
        "gptq": Part((ceil_div(k, per_word), n), _WORDS),
        "awq": Part((k, ceil_div(n, per_word)), _WORDS),
    }
    zero = Part(None, is_required=False)
    if is_transposed:
        zero = Part((groups, ceil_div(n, per_word)), _WORDS, recipe.has_zeros)
    elif recipe.has_zeros and storage == "words":
        zero = Part((ceil_div(rows, per_word), groups), _WORDS)
    elif recipe.has_zeros:
        zero = Part((rows, groups), (torch.int8, torch.int32), is_required=recipe.bits == 4)
    is_static = recipe.inputs.is_static
    # Under an outer scale, bytes would be e4m3 that lost its dtype rather than E8M0.
    scale_dtypes = (*FLOAT_DTYPES, *FP8_DTYPES) if recipe.outer else SCALE_DTYPES
    parts = {
        "elements": elements[storage],
        "scale": Part((groups, rows) if is_transposed else (rows, groups), scale_dtypes),
        "zero": zero,
        "order": Part((k,), (torch.int32, torch.int64), recipe.has_order),
        "shape": Part((2,), is_required=False),
        "input_scale": Part((1,), FLOAT_DTYPES) if is_static else Part(None, is_required=False),
        "input_zero": Part(None, is_required=False),
        "bias": Part((n,), FLOAT_DTYPES, is_required=False),
    }
    if recipe.outer:
        parts["divisor" if recipe.outer == "divisor" else "multiplier"] = Part((1,), FLOAT_DTYPES)
    if recipe.outer == "first stage":  # Quark numbers the scales by stage
        parts["scale"], parts["multiplier"] = parts["multiplier"], parts["scale"]
        parts["second zero"] = parts.pop("zero")
        parts["zero"] = Part(None, is_required=False)
    return parts


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


class Stored:
    """One tensor of the model as the files hold it: itself, or its elements with their scales.

    `bind` reads it as an `[N, K]` matrix, or as a stack of them.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, keys: dict[str, str]) -> None:
        self.checkpoint = checkpoint
        self.name = name  # its key in an unquantized checkpoint
        self.keys = keys  # by role
        self.key = keys["elements"]
        self.is_quantized = False
        self.recipe: Recipe | None = None
        self.rows_of_experts: list[list[str]] = []  # if the elements alone are not stacked
        self.is_transposed = False
        self.layout: dict[str, Part] = {}
        self.n = self.k = 0

    @property
    def header(self) -> Header:
        header = self.checkpoint.headers[self.key]
        if self.rows_of_experts:
            n, k = len(self.rows_of_experts[0]) * header.shape[0], header.shape[1]
            return header._replace(shape=(len(self.rows_of_experts), n, k))
        if self.key.endswith("_blocks") and len(header.shape) == 4:
            return header._replace(shape=(*header.shape[:2], header.shape[2] * header.shape[3]))
        return header

    @property
    def count(self) -> int | None:
        """Of a stack's matrices."""
        return self.header.shape[0] if len(self.header.shape) == 3 else None

    @property
    def storage(self) -> str:
        if self.recipe is None:
            return "bytes"
        # compressed-tensors packs integers or not, whatever their width.
        if self.recipe.storage == "words" and self.header.dtype.itemsize == 1:
            return "bytes"
        return self.recipe.storage

    def all_keys(self) -> list[str]:
        return [*self.keys.values(), *(key for keys in self.rows_of_experts for key in keys)]

    def error(self, role: str, cause: str) -> ValueError:
        key = self.keys.get(role)
        if key is None:
            is_gptq = self.key.endswith(".qweight")
            name = _GPTQ_NAMES.get(role, _NAMES[role][0]) if is_gptq else _NAMES[role][0]
            is_layer = self.name.endswith(".weight")
            key = self.name.removesuffix("weight") + name if is_layer else f"{self.name}_{name}"
        return self.checkpoint.error(key, cause, beside=self.key)

    def _sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """The N and K of elements of this shape, if they end on a whole word."""
        packing = 32 // self.recipe.bits if self.recipe else 1
        rows, columns = shape
        return {
            "bytes": (rows, columns),
            "fp4": (rows, 2 * columns),
            "words": (rows, packing * columns),
            "gptq": (columns, packing * rows),
            "awq": (packing * columns, rows),
        }[self.storage]

    def bind(self, n: int | None = None, k: int | None = None, if_square: bool = False) -> None:
        """Absent sizes follow from the elements. With `if_square`, a square stack is [E, K, N]."""
        shape = self.header.shape
        if len(shape) not in (2, 3):
            raise self.error("elements", f"has shape {list(shape)}; expected a matrix or a stack")
        straight, turned = self._sizes(shape[-2:]), self._sizes(shape[:-3:-1])
        if len(shape) == 3 and turned[1] == k and not self.key.endswith("_blocks"):
            self.is_transposed = straight[1] != k or (if_square and self.storage == "bytes")
        found = turned if self.is_transposed else straight
        self.n, self.k = n or found[0], k or found[1]
        if self.recipe is None:
            self.layout = {"elements": Part((self.n, self.k), PLAIN_DTYPES)}
        else:
            self.layout = _layout(self.recipe, self.storage, self.n, self.k)
        for role, part in self.layout.items():
            self._check(role, part)
        for role in self.keys.keys() - self.layout.keys():
            raise self.error(role, UNKNOWN)

    def _check(self, role: str, part: Part) -> None:
        if role not in self.keys:
            if part.is_required:
                raise self.error(role, "is missing")
            return
        header = self.header if role == "elements" else self.checkpoint.headers[self.keys[role]]
        shape = list(header.shape)
        if self._is_stacked(header):
            if shape[0] != self.count:
                cause = f"has shape {shape}; expected {self.count} experts on its first axis"
                raise self.error(role, cause)
            shape = shape[:0:-1] if self.is_transposed else shape[1:]
        if part.shape is not None and _squeezed(shape) != _squeezed(part.shape):
            raise self.error(role, f"has shape {shape}; expected {list(part.shape)}")
        if part.dtypes and header.dtype not in part.dtypes:
            expected = " or ".join(map(str, part.dtypes))
            raise self.error(role, f"has dtype {header.dtype}; expected {expected}")

    def _is_stacked(self, header: Header) -> bool:
        return self.count is not None and header.shape not in ((), (1,))

    def read(self, role: str, index: int | None = None) -> Tensor:
        """A part of the matrix, or of a stack's matrix `index`. It may be backed by the file."""
        if role == "elements" and self.rows_of_experts:
            return torch.cat([self.checkpoint.read(x) for x in self.rows_of_experts[index or 0]])
        key = self.keys[role]
        is_stacked = self._is_stacked(self.checkpoint.headers[key])
        tensor = self.checkpoint.read(key, index if is_stacked else None)
        if self.is_transposed and tensor.ndim == 2:
            tensor = tensor.T
        shape = self.layout[role].shape
        return tensor if shape is None else tensor.reshape(shape)


def _quantized(checkpoint: Checkpoint, key: str) -> Stored | None:
    header = checkpoint.headers[key]
    owner, _, last = key.rpartition(".")
    is_layer = last in _ELEMENTS
    if len(header.shape) < 2 or (header.dtype in PLAIN_DTYPES and last not in _ELEMENTS[1:]):
        return None
    name = f"{owner}.weight" if is_layer else key.removesuffix("_blocks").removesuffix("_packed")
    keys = {"elements": key}
    for role, parts in _NAMES.items():
        if is_layer:
            candidates = [f"{owner}.{part}" for part in parts]
        else:
            candidates = [f"{name}_{x}" for p in parts for x in (p, p.removeprefix("weight_"))]
        if found := [candidate for candidate in candidates if candidate in checkpoint.headers]:
            keys[role] = found[0]
    if not is_layer and "scale" not in keys:
        return None
    stored = Stored(checkpoint, name, keys)
    stored.is_quantized = True
    return stored


def _with_stacked_scales(checkpoint: Checkpoint, found: dict[str, Stored], scale: str) -> None:
    """Transformers' own FP8 quantizer may take the experts apart and leave their scales stacked."""
    name = scale.removesuffix("_scale_inv")
    holder, _, stack = name.rpartition(".")
    parts = [("gate_proj", "up_proj"), ("w1", "w3"), (stack,)]
    for layers in [("down_proj",), ("w2",)] if stack == "down_proj" else parts:
        rows: list[list[str]] = []
        while all(f"{holder}.{len(rows)}.{layer}.weight" in found for layer in layers):
            rows.append([f"{holder}.{len(rows)}.{layer}.weight" for layer in layers])
        if not rows:
            continue
        for key in (key for keys in rows for key in keys):
            is_alike = checkpoint.headers[key][1:] == checkpoint.headers[rows[0][0]][1:]
            if len(found.pop(key).keys) > 1 or not is_alike:
                raise checkpoint.error(key, f"differs from {rows[0][0]} in shape, dtype or scales")
        stored = found[name] = Stored(checkpoint, name, {"elements": rows[0][0], "scale": scale})
        stored.is_quantized, stored.rows_of_experts = True, rows
        return


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Every key belongs to exactly one of these, which go by their unquantized names."""
    found: dict[str, Stored] = {}
    for key in checkpoint.headers if checkpoint.settings else ():
        stored = _quantized(checkpoint, key)
        if stored and found.setdefault(stored.name, stored) is not stored:
            raise checkpoint.error(key, f"and {found[stored.name].key} hold the same weight")
    for key in checkpoint.headers:
        if key.endswith("_proj_scale_inv") and key.removesuffix("_scale_inv") not in found:
            _with_stacked_scales(checkpoint, found, key)
    taken = {key for stored in found.values() for key in stored.all_keys()}
    for key in checkpoint.headers.keys() - taken:
        if key in found:
            raise checkpoint.error(key, f"and {found[key].key} hold the same weight")
        found[key] = Stored(checkpoint, key, {"elements": key})
    return found
