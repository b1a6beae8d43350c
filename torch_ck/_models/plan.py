"""Decides what becomes of every stored tensor, and refuses a checkpoint before any weight is read.

Each of the model's tensors is swapped with its layer, supplied by us, or left to Transformers.
"""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._checkpoint import layers, limits
from torch_ck._checkpoint.files import Checkpoint
from torch_ck._models import assembly, expert_modules, strays
from torch_ck._models.choice import Choice, check_layer, is_linear, is_transposed_linear, weight_of
from torch_ck._models.config import TorchCkConfig
from torch_ck._models.routes import Route
from torch_ck._models.sources import Sources
from torch_ck._models.weight_readers import read_by_parents
from torch_ck._nn.experts import Expert, LazyExperts
from torch_ck._nn.linear import QuantLinear, quantize_layer
from torch_ck._nn.schemes import scheme_named


@dataclass
class Swap:
    """A layer that is built quantized, on the device that `build` is given."""

    build: Callable[[torch.device], QuantLinear | Sequence[Expert]]
    nbytes: int  # an estimate


class Plan:
    def __init__(
        self, model: Any, checkpoint: Checkpoint, transforms: Sequence[Any], config: TorchCkConfig
    ) -> None:
        self.scheme, self.activations = str(config.scheme), config.activations
        self.sources = sources = Sources(model, checkpoint, transforms, self.activations == "none")
        self.swaps: dict[str, Swap] = {}  # by module
        self.supplied: dict[str, Callable[[], Tensor]] = {}  # by tensor
        self._native: set[Route] = set()

        tables = {name: x.nbytes for name, x in model.named_buffers() if name not in sources.state}
        limits.check_tables(tables, checkpoint.config_file)
        self._unused = strays.unused(model, sources.router.unplaced)
        ties = model.all_tied_weights_keys
        self.choice = Choice(model, config.skip, {*ties, *ties.values()}) if config.scheme else None
        if self.choice and not self.choice.names:
            raise ValueError(f"{checkpoint.folder} has no plain nn.Linear to quantize outside skip")
        chosen, read = set(self.choice.names if self.choice else ()), read_by_parents(model)
        for name, module in sources.modules.items():
            if name in chosen:
                check_layer(name, module, self.scheme, self.activations)
            if name in sources.experts:
                self._plan_experts(name, sources.experts[name], name in chosen)
            elif name in chosen:
                self._plan_quantizing(name, module)
            elif is_linear(module):
                self._plan_stored(name, module, name in read)
        self._plan_the_rest(optional=model._keys_to_ignore_on_load_missing or ())

        # Embeddings and routers are never run quantized, so nothing is lost there.
        routers = tuple(f"{name}." for name in expert_modules.routers(model))
        self._dequantized = [
            name
            for name in self.supplied
            if sources.route(name).is_quantized
            and not name.startswith(routers)
            and not isinstance(sources.modules[name.rpartition(".")[0]], nn.Embedding)
        ]

    def warn(self) -> None:
        if self.choice:
            self.choice.warn(stacklevel=1)
        if keys := self._unused:
            message = f"the model has no place for {len(keys)} stored tensors, such as {min(keys)}"
            warnings.warn(message, stacklevel=1)
        if names := self._dequantized:
            warnings.warn(
                f"{len(names)} weights, such as {names[0]}, cannot run on the quantized ops as "
                "they are stored. They are dequantized, which takes more memory",
                stacklevel=1,
            )

    def _nbytes(self, key: str) -> int:
        """Of a weight or a stack, once it is quantized."""
        route, empty = self.sources.route(key), self.sources.state[key]
        if route.is_quantized:
            keys = [key for stored in route.stored for key in stored.all_keys()]
            return sum(self.sources.checkpoint.headers[x].nbytes for x in keys) // len(
                route.targets
            )
        scheme = scheme_named(self.scheme)
        group = math.prod(size if size > 0 else empty.shape[-1] for size in scheme.block_size)
        per_group = (scheme.scale_dtype or empty.dtype).itemsize + scheme.has_zeros
        per_element = 0.5 if isinstance(scheme.weight_dtype, str) else 1
        return int(empty.numel() * (per_element + per_group / group))

    def _bias_reader(self, key: str) -> Callable[[], Tensor | None]:
        return self.sources.reader(key) if key in self.sources.state else lambda: None

    def _plan_quantizing(self, name: str, module: nn.Module) -> None:
        read, read_bias = self.sources.reader(f"{name}.weight"), self._bias_reader(f"{name}.bias")

        def build(device: torch.device) -> QuantLinear:
            weight = read().to(device)
            weight = weight.T if is_transposed_linear(module) else weight
            return quantize_layer(weight, read_bias(), self.scheme, self.activations)

        self.swaps[name] = Swap(build, self._nbytes(f"{name}.weight"))

    def _plan_stored(self, name: str, module: nn.Module, is_read: bool) -> None:
        sources, key = self.sources, f"{name}.weight"
        if not sources.has(key) or not sources.route(key).is_quantized:
            return
        if not is_linear(sources.modules[sources.origin(key).rpartition(".")[0]]):
            return  # a head that is tied to a quantized embedding stays tied
        rows = sources.quantized_rows(key, *weight_of(module).shape)
        if rows is None or is_read:
            return
        read_bias, dtype = self._bias_reader(f"{name}.bias"), sources.dtype_of(key)
        self.swaps[name] = Swap(
            lambda device: assembly.quantized(rows, read_bias(), device, dtype)[0],
            self._nbytes(key),
        )

    def _plan_experts(self, name: str, module: Any, is_chosen: bool) -> None:
        keys = [f"{name}.{stack}" for stack in expert_modules.stack_names(module)]
        routes = [self.sources.route(key) for key in keys]
        if not is_chosen and all(route.is_native and not route.is_quantized for route in routes):
            return
        dtype = self.sources.dtype_of(keys[0])
        (first, runs_first), (down, runs_down) = (
            self.sources.expert_rows(key, weight.shape, module.is_transposed)
            for key, weight in zip(keys, expert_modules.weights_of(module), strict=True)
        )
        if not is_chosen and not (
            runs_first and runs_down and expert_modules.is_quantizable(module)
        ):
            for stored in (stored for route in routes for stored in route.stored):
                layers.require_no_bias(stored)
            for key, stack in zip(keys, (first, down), strict=True):
                self.supplied[key] = partial(
                    assembly.plain_stack, stack, dtype, module.is_transposed
                )
            return
        bias_readers = [self._bias_reader(f"{key}_bias") for key in keys]

        def make(device: torch.device, biases: list[Tensor | None], index: int) -> Expert:
            rows = first[index], down[index]
            parts = [
                (x, None if b is None else b[index]) for x, b in zip(rows, biases, strict=True)
            ]
            if is_chosen:
                plain = [(assembly.plain(x, dtype).to(device), bias) for x, bias in parts]
                return expert_modules.quantize_expert(module, plain, self.scheme, self.activations)
            has_halves = module.has_gate and module.is_concatenated
            firsts = assembly.quantized(*parts[0], device, dtype, halves_apart=has_halves)
            return [*firsts, *assembly.quantized(*parts[1], device, dtype)]

        def build(device: torch.device) -> LazyExperts:
            return LazyExperts(len(first), partial(make, device, [read() for read in bias_readers]))

        self.swaps[name] = Swap(build, sum(map(self._nbytes, keys)))

    def _is_swapped(self, key: str) -> bool:
        return key.rpartition(".")[0] in self.swaps

    def _plan_the_rest(self, optional: Sequence[str]) -> None:
        sources = self.sources
        for name in sources.state:
            if self._is_swapped(name) or name in self.supplied:
                continue
            if not sources.has(name) and any(re.search(pattern, name) for pattern in optional):
                continue
            origin, route = sources.origin(name), sources.route(name)
            if origin != name and not self._is_swapped(origin):
                continue  # Transformers ties it
            read = sources.reader(name)
            is_ours = any(self._is_swapped(x) or x in self.supplied for x in route.targets)
            if is_ours or route.is_quantized or not route.is_native:
                self.supplied[name] = read
            else:
                self._native.add(route)

    def diverted_keys(self) -> dict[str, list[str]]:
        """The keys that Transformers must not read, each with the tensors to supply in its turn."""
        native = {stored.key for route in self._native for stored in route.stored}
        keys = self.sources.checkpoint.headers
        diverted: dict[str, list[str]] = {key: [] for key in keys if key not in native}
        for name in self.supplied:
            diverted[self.sources.route(name).stored[0].key].append(name)
        return diverted
