"""Finds each expert's layers in a checkpoint, whether it stores them apart or stacked."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.layers import StoredLayer, read_layer
from torch_ck._checkpoint.settings import RecipeFinder
from torch_ck._models.expert_modules import (
    PlainExpert,
    plain_expert,
    split_gate_from_up,
    stack_names,
    weights_of,
)
from torch_ck._nn.experts import Expert
from torch_ck._ops.formats import FLOAT_DTYPES

# What files call an expert's layers when they store each on its own.
LAYER_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("fc1", "fc3", "fc2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
)
EXPERT_LAYER = re.compile(r"(.*experts)\.\d+\.\w+")

# A stack's tensors are named by suffixes. These stand for other names than a layer's have.
_PARTS = {"": "weight", "blocks": "weight"} | {
    suffix: f"weight_{suffix}" for suffix in ("scale_inv", "packed", "zero_point", "shape", "g_idx")
}


class StoredExperts:
    def __init__(
        self,
        checkpoint: Checkpoint,
        keys: dict[str, dict[str, str]],
        name: str,
        module: Any,
        device: torch.device,
    ) -> None:
        """`keys` is by module, and `module` is the model's empty one called `name`."""
        self.checkpoint, self.keys, self.name = checkpoint, keys, name
        self.module, self.device = module, device
        first, down = weights_of(module)
        self.count, self.dtype = len(first), first.dtype
        self.shapes = [first.shape[1:], down.shape[1:]]
        self.used: set[str] = set()
        candidates = [
            x for x in LAYER_NAMES if x != ("up_proj", "down_proj") or not module.has_gate
        ]
        apart = [names for names in candidates if f"{name}.0.{names[0]}" in keys]
        # Transformers' own FP8 quantizer takes the weights apart and leaves the scales stacked.
        is_mixed = bool(apart) and "weight_scale_inv" in self._stack_keys("down_proj")
        self.weight_names = [apart[0][:-1], apart[0][-1:]] if is_mixed else None
        self.is_stacked = not apart or is_mixed
        self.layer_names = stack_names(module) if self.is_stacked else apart[0]
        if len(self.layer_names) == 3:
            self.shapes[:1] = [torch.Size((first.shape[1] // 2, first.shape[2]))] * 2
        self.is_quantized = self._layer(0, 0).is_quantized

    def _stack_keys(self, stack: str) -> dict[str, str]:
        found = dict(self.keys.get(f"{self.name}.{stack}", {}))
        for part, key in self.keys.get(self.name, {}).items():
            if part.startswith(stack):
                suffix = part.removeprefix(stack).removeprefix("_")
                found[_PARTS.get(suffix, suffix)] = key
        return found

    def _layer(self, index: int, position: int) -> StoredLayer:
        layer = self.layer_names[position]
        owner = f"{self.name}.{layer}" if self.is_stacked else f"{self.name}.{index}.{layer}"
        keys = self._stack_keys(layer) if self.is_stacked else self.keys.get(owner)
        if not keys:
            raise self.checkpoint.error(owner, "is missing")
        rows = self._weight_rows(index, self.weight_names[position]) if self.weight_names else []
        keys = keys | {"weight": rows[0]} if rows else keys
        self.used |= {*keys.values(), *rows}
        stored = StoredLayer(self.checkpoint, keys, self.device)
        if self.is_stacked:
            stored.name, stored.expert, stored.weight_rows = owner, (index, self.count), rows
            stored.is_transposed = self._is_transposed(keys.get("weight"), self.shapes[position])
        return stored

    def _weight_rows(self, index: int, names: Sequence[str]) -> list[str]:
        rows, checkpoint = [], self.checkpoint
        for owner in (f"{self.name}.{index}.{name}" for name in names):
            if "weight" not in self.keys.get(owner, {}):
                raise checkpoint.error(f"{owner}.weight", "is missing")
            rows.append(self.keys[owner]["weight"])
        if any(
            table[rows[0]] != table[rows[-1]] for table in (checkpoint.shapes, checkpoint.dtypes)
        ):
            raise checkpoint.error(rows[-1], f"differs from {rows[0]} in shape or dtype")
        return rows

    def _is_transposed(self, key: str | None, shape: torch.Size) -> bool:
        """The shape tells, unless it is square. Then the file follows the model."""
        if key is None or self.checkpoint.dtypes[key] in ("U8", "I32", "F4"):
            return False
        if shape[0] == shape[1]:
            return self.module.is_transposed
        return self.checkpoint.shapes[key][1:] == [shape[1], shape[0]]

    def _bias(self, stored: StoredLayer, n: int) -> torch.Tensor | None:
        return stored.read_bias(n, self.dtype, is_expected=self.module.has_bias)

    def plain(self, index: int) -> PlainExpert:
        expert = []
        for position, (n, k) in enumerate(self.shapes):
            stored = self._layer(index, position)
            weight = stored.read(["weight"], (n, k), (*FLOAT_DTYPES, torch.float64))
            expert.append((weight.to(self.dtype), self._bias(stored, n)))
            stored.require_all_read()
        return expert

    def quantized(self, find: RecipeFinder, index: int) -> Expert:
        expert = []
        for position, (n, k) in enumerate(self.shapes):
            stored = self._layer(index, position)
            recipe = find([f"{self.name}.{index}.{self.layer_names[position]}", stored.name])
            expert.append(read_layer(stored, recipe, n, k, self._bias(stored, n)))
            stored.require_all_read()
        return expert

    def fill_module(self) -> list[str]:
        """Gives experts that stay unquantized their weights and biases. Returns the names."""
        module = self.module
        names = [name + suffix for name in stack_names(module) for suffix in ("", "_bias")]
        for name in names:
            if (empty := getattr(module, name, None)) is not None:
                tensor = torch.empty_like(empty, device=self.device)
                setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False))
        for index in range(self.count):
            places = split_gate_from_up(module, plain_expert(module, index))
            expert = split_gate_from_up(module, self.plain(index))
            for place, tensors in zip(places, expert, strict=True):
                for target, value in zip(place, tensors, strict=True):
                    if target is not None and value is not None:
                        target.copy_(value)
        return names
