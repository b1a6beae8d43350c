"""Decides what becomes of every stored tensor, and refuses a checkpoint before any weight is read.

Each of the model's tensors is swapped with its layer, supplied by us, or left to Transformers.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._checkpoint import layers, limits
from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.producers import Recipes
from torch_ck._checkpoint.settings import Layer
from torch_ck._checkpoint.stored import PLAIN_DTYPES, UNKNOWN, Stored, stored_tensors
from torch_ck._models import assembly, expert_modules, strays
from torch_ck._models.choice import (
    Choice,
    check_layer,
    is_linear,
    is_transposed_linear,
    matches,
    weight_of,
)
from torch_ck._models.config import TorchCkConfig
from torch_ck._models.routes import Route, Router, Rows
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
        self.model, self.checkpoint, self.config = model, checkpoint, config
        self.modules = dict(model.named_modules(remove_duplicate=False))
        described = {n: expert_modules.with_common_interface(m) for n, m in self.modules.items()}
        self.experts = {n: m for n, m in described.items() if expert_modules.is_experts(m)}
        self.stored = stored_tensors(checkpoint)
        self.router = Router(
            model, transforms, self.stored, next(iter(self.experts.values()), None)
        )
        self.state = self.router.state
        self.swaps: dict[str, Swap] = {}  # by module
        self.supplied: dict[str, Callable[[], Tensor]] = {}  # by tensor
        self._dequantized: list[str] = []
        self._runnable: dict[Stored, bool] = {}

        self._require_small_tables()
        self._find_ties()
        self.choice = Choice(model, config.skip, tied=self._tied) if config.scheme else None
        if self.choice and not self.choice.names:
            raise ValueError(f"{checkpoint.folder} has no plain nn.Linear to quantize outside skip")
        self._find_recipes()
        self._unused = strays.unused(model, self.router.unplaced)
        chosen, read = set(self.choice.names if self.choice else ()), read_by_parents(model)
        for name, module in self.modules.items():
            if is_linear(module):
                self._plan_linear(name, module, name in chosen, name in read)
            elif name in self.experts:
                self._plan_experts(name, self.experts[name], name in chosen)
        self._plan_the_rest()

    def warn(self) -> None:
        if self.choice:
            self.choice.warn(stacklevel=1)
        if keys := self._unused:
            message = f"the model has no place for {len(keys)} stored tensors, such as {min(keys)}"
            warnings.warn(message, stacklevel=1)
        if names := self._dequantized:
            warnings.warn(
                f"{len(names)} layers, such as {names[0]}, cannot run on the quantized ops as they "
                "are stored. They are dequantized, which takes more memory",
                stacklevel=1,
            )

    def _require_small_tables(self) -> None:
        tables = {n: x.nbytes for n, x in self.model.named_buffers() if n not in self.state}
        if sum(tables.values()) > limits.COMPUTED_BYTES:
            largest = max(tables, key=tables.__getitem__)
            raise ValueError(
                f"{self.checkpoint.config_file}: its sizes, such as max_position_embeddings, ask "
                f"for {sum(tables.values()) >> 30} GiB of tables such as {largest}; "
                f"the limit is {limits.COMPUTED_BYTES >> 30} GiB"
            )

    def _find_ties(self) -> None:
        """Files hold a tied tensor under only one of its names."""
        ties = self.model.all_tied_weights_keys
        self._tied = {*ties, *ties.values()}
        groups: dict[int, list[str]] = defaultdict(list)
        self._twins: dict[str, list[str]] = {}
        for name in self.state:
            self._twins[name] = groups[id(self.state.get(ties.get(name), self.state[name]))]
            self._twins[name].append(name)

    def _origin(self, name: str) -> str:
        """The name under which the checkpoint gives this tensor."""
        for candidate in (name, *self._twins[name]):
            if candidate in self.router.routes:
                return candidate
        raise self.checkpoint.error(name, "is missing")

    def _find_recipes(self) -> None:
        recipes = Recipes(self.checkpoint, keep_inputs=self.config.activations == "none")
        for route in filter(None, dict.fromkeys(map(self.router.routes.get, self.state))):
            owner, _, part = route.targets[0].rpartition(".")
            classes = [kind.__name__ for kind in type(self.modules[owner]).__mro__[:-2]]
            # Producers turn routers and experts into linear layers before they quantize them.
            classes += [] if "Embedding" in classes else ["Linear"]
            for stored in (stored for stored in route.stored if stored.is_quantized):
                in_file = stored.name.removesuffix(".weight")
                names = [owner] if part == "weight" else [route.targets[0], owner]
                if owner in self.experts and stored.count is None:
                    names = [".".join([owner, *in_file.split(".")[-2:]])]
                stored.recipe = recipes.of(Layer([*names, in_file], classes))
                bias = self.stored.get(f"{in_file}.bias")
                if bias in self.router.unplaced and stored.count is None:
                    del self.router.unplaced[bias]
                    stored.keys["bias"] = bias.key
        recipes.check()

    def _bind(self, route: Route, *sizes: Any) -> bool:
        """Checks the route's matrices. Returns whether all are quantized as the ops run them."""
        for stored in route.stored:
            if stored not in self._runnable:
                stored.bind(*sizes)
                self._runnable[stored] = stored.is_quantized and layers.check(stored)
        return all(self._runnable[stored] for stored in route.stored)

    def dtype_of(self, name: str) -> torch.dtype:
        dtype = self.state[name].dtype
        wide = list(self.model._keep_in_fp32_modules_strict or ())
        wide += (self.model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        return torch.float32 if dtype.is_floating_point and matches(name, wide) else dtype

    def _reader(self, name: str) -> Callable[[], Tensor]:
        """Checks one of the model's tensors, and returns how to read it unquantized."""
        origin, dtype, empty = self._origin(name), self.dtype_of(name), self.state[name]
        route = self.router.routes[origin]
        is_turned = is_transposed_linear(self.modules[origin.rpartition(".")[0]])

        def convert(read: Callable[[Stored], Tensor]) -> Tensor:
            tensor = self.router.convert(route, read)[origin]
            return tensor.mT if is_turned and route.stored[0].is_quantized else tensor

        def outline(stored: Stored) -> Tensor:
            header = stored.header
            if not stored.is_quantized:
                return torch.empty(header.shape, dtype=header.dtype, device="meta")
            if stored not in self._runnable:
                self._bind(Route([], None, False, [(None, stored)]))
            if layers.read_bias(stored, None) is not None:
                raise stored.error("bias", UNKNOWN)
            return torch.empty(*header.shape[:-2], stored.n, stored.k, device="meta")

        outlines, first = {stored: outline(stored) for stored in route.stored}, route.stored[0]
        try:
            found = convert(outlines.__getitem__)
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise first.error("elements", f"cannot be converted to {origin}: {error}") from error
        if found.shape != empty.shape:
            verb = f"gives {origin} the" if route.converter else "has"
            cause = f"{verb} shape {list(found.shape)}; expected {list(empty.shape)}"
            raise first.error("elements", cause)
        if empty.is_floating_point() and found.dtype not in PLAIN_DTYPES:
            cause = (
                "but no scales"
                if self.checkpoint.settings
                else "and there is no quantization_config"
            )
            raise first.error("elements", f"has dtype {found.dtype}, {cause}")
        return lambda: convert(partial(layers.read_values, dtype=dtype)).to(dtype)

    def _estimate(self, routes: Sequence[Route], weights: Sequence[Tensor]) -> int:
        """Scales and zero points add an eighth at most."""
        if recipe := routes[0].stored[0].recipe:
            bits = recipe.bits
        else:
            bits = 4 if isinstance(scheme_named(str(self.config.scheme)).weight_dtype, str) else 8
        return int(
            sum(weight.numel() for weight in weights) * (bits / 8 + (0.08 if bits == 4 else 0.03))
        )

    def _plan_linear(self, name: str, module: nn.Module, is_chosen: bool, is_read: bool) -> None:
        key = f"{name}.weight"
        origin = self._origin(key)
        route, (n, k) = self.router.routes[origin], weight_of(module).shape
        is_stored_quantized = any(stored.is_quantized for stored in route.stored)
        is_own = is_linear(self.modules[origin.rpartition(".")[0]])
        if not is_chosen and not (is_stored_quantized and is_own):
            return
        read_bias = self._reader(f"{name}.bias") if f"{name}.bias" in self.state else lambda: None
        scheme, activations = str(self.config.scheme), self.config.activations
        if is_chosen:
            check_layer(name, module, scheme, activations)
            read, is_turned = self._reader(key), is_transposed_linear(module)

            def build(device: torch.device) -> QuantLinear:
                weight = read().to(device)
                return quantize_layer(
                    weight.T if is_turned else weight, read_bias(), scheme, activations
                )

        else:
            sizes = (n, k) if route.converter is None else (None, None)
            runs = self._bind(route, *sizes) and not is_read and not route.transposes
            runs = runs and all(stored.k == k for stored in route.stored)
            if not (traced := runs and self.router.trace(origin, (n,))):
                self._dequantized.append(name)
                return
            rows, dtype = traced[0], self.dtype_of(key)

            def build(device: torch.device) -> QuantLinear:
                return assembly.quantized(rows, read_bias(), device, dtype)[0]

        self.swaps[name] = Swap(build, self._estimate([route], [weight_of(module)]))

    def _trace_stack(
        self, key: str, weight: Tensor, is_transposed: bool
    ) -> tuple[list[Rows], bool]:
        route = self.router.routes[self._origin(key)]
        runs = self._bind(route, None, weight.shape[2], is_transposed != route.transposes)
        traced = self.router.trace(self._origin(key), weight.shape[:2])
        if traced is None:
            self._explain_misfit(key, route, weight)
        kinds = {
            (x.recipe.bits, x.recipe.storage, x.recipe.inputs) for x in route.stored if x.recipe
        }
        for index, rows in enumerate(traced or () if runs and len(kinds) == 1 else ()):
            for stored, _ in rows.matrices:
                if stored.header.dtype != route.stored[0].header.dtype:
                    cause = f"cannot be stacked: expert {index} differs from the first in its dtype"
                    raise stored.error("elements", cause)
        return traced or [], runs and len(kinds) == 1

    def _explain_misfit(self, key: str, route: Route, weight: Tensor) -> None:
        first = route.stored[0]
        odd = next((x for x in route.stored if (x.n, x.count) != (first.n, first.count)), first)
        total = sum(stored.n * (stored.count or 1) for stored in route.stored)
        raise odd.error(
            "elements",
            f"has shape {list(odd.header.shape)}, and with its like gives {total} rows for {key}; "
            f"expected {len(weight)} experts of {weight.shape[1]}",
        )

    def _plan_experts(self, name: str, module: Any, is_chosen: bool) -> None:
        keys = [f"{name}.{stack}" for stack in expert_modules.stack_names(module)]
        routes = [self.router.routes[self._origin(key)] for key in keys]
        is_stored_quantized = any(x.is_quantized for route in routes for x in route.stored)
        if not is_chosen and not is_stored_quantized and all(route.is_native for route in routes):
            return
        weights, dtype = expert_modules.weights_of(module), self.dtype_of(keys[0])
        stacks, runs = zip(
            *(self._trace_stack(*x, module.is_transposed) for x in zip(keys, weights, strict=True)),
            strict=True,
        )
        if not is_chosen and not (all(runs) and expert_modules.is_quantizable(module)):
            self._dequantized += [name] if is_stored_quantized else []
            for key, stack in zip(keys, stacks, strict=True):
                assembly.require_no_bias(stack)
                self.supplied[key] = partial(
                    assembly.plain_stack, stack, dtype, module.is_transposed
                )
            return
        scheme, activations = str(self.config.scheme), self.config.activations
        if is_chosen:
            check_layer(name, module, scheme, activations)
        bias_keys = [f"{key}_bias" for key in keys]
        bias_readers = [self._reader(key) if key in self.state else None for key in bias_keys]

        def build(device: torch.device) -> LazyExperts:
            biases = [read() if read else [None] * len(weights[0]) for read in bias_readers]

            def make(index: int) -> Expert:
                first, down = ((x[index], b[index]) for x, b in zip(stacks, biases, strict=True))
                if is_chosen:
                    plain = [(assembly.plain(x, dtype).to(device), b) for x, b in (first, down)]
                    return expert_modules.quantize_expert(module, plain, scheme, activations)
                apart = module.has_gate and module.is_concatenated
                firsts = assembly.quantized(*first, device, dtype, halves_apart=apart)
                return [*firsts, *assembly.quantized(*down, device, dtype)]

            return LazyExperts(len(weights[0]), make)

        self.swaps[name] = Swap(build, self._estimate(routes, weights))

    def _is_swapped(self, key: str) -> bool:
        return key.rpartition(".")[0] in self.swaps

    def _plan_the_rest(self) -> None:
        optional = self.model._keys_to_ignore_on_load_missing or ()
        self.native: set[Route] = set()
        for name in self.state:
            if self._is_swapped(name) or name in self.supplied:
                continue
            is_stored = any(twin in self.router.routes for twin in self._twins[name])
            if not is_stored and any(re.search(pattern, name) for pattern in optional):
                continue
            origin = self._origin(name)
            if origin != name and not self._is_swapped(origin):
                continue  # Transformers ties it
            route = self.router.routes[origin]
            if (
                route.converter is None
                and route.stored[0].is_quantized
                and self.state[name].ndim == 2
            ):
                self._bind(route, *self.state[name].shape)
            read = self._reader(name)
            is_ours = any(self._is_swapped(x) or x in self.supplied for x in route.targets)
            if is_ours or not route.is_native or any(x.is_quantized for x in route.stored):
                self.supplied[name] = read
            else:
                self.native.add(route)

    def diverted_keys(self) -> dict[str, list[str]]:
        """The keys that Transformers must not read, each with the tensors to supply in its turn."""
        native = {stored.key for route in self.native for stored in route.stored}
        diverted: dict[str, list[str]] = {k: [] for k in self.checkpoint.headers if k not in native}
        for name in self.supplied:
            diverted[self.router.routes[self._origin(name)].stored[0].key].append(name)
        return diverted
