"""For each of a model's tensors, what the checkpoint gives for it: checked first, read later."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ck._checkpoint import layers
from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.producers import Recipes
from torch_ck._checkpoint.settings import Layer
from torch_ck._checkpoint.stored import PLAIN_DTYPES, Stored, stored_tensors
from torch_ck._models import expert_modules
from torch_ck._models.choice import is_transposed_linear, matches
from torch_ck._models.routes import Route, Router, Rows


class Sources:
    def __init__(
        self, model: Any, checkpoint: Checkpoint, transforms: Sequence[Any], keep_inputs: bool
    ) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.modules = dict(model.named_modules(remove_duplicate=False))
        described = {n: expert_modules.with_common_interface(m) for n, m in self.modules.items()}
        self.experts = {n: m for n, m in described.items() if expert_modules.is_experts(m)}
        stored = stored_tensors(checkpoint)
        self.router = Router(model, transforms, stored, next(iter(self.experts.values()), None))
        self.state = self.router.state
        self._runs: dict[Stored, bool] = {}

        # Files hold a tied tensor under only one of its names.
        groups: dict[int, list[str]] = defaultdict(list)
        self._twins: dict[str, list[str]] = {}
        for name in self.state:
            source = self.state.get(model.all_tied_weights_keys.get(name), self.state[name])
            self._twins[name] = groups[id(source)]
            self._twins[name].append(name)

        recipes = Recipes(checkpoint, keep_inputs)
        for route in filter(None, dict.fromkeys(map(self.router.routes.get, self.state))):
            for weight in (weight for weight in route.stored if weight.is_quantized):
                weight.recipe = recipes.of(self._layer_of(weight, route.targets[0]))
                bias = stored.get(weight.name.removesuffix("weight") + "bias")
                if bias in self.router.unplaced and weight.count is None:
                    del self.router.unplaced[bias]
                    weight.keys["bias"] = bias.key
        recipes.check()

    def _layer_of(self, stored: Stored, target: str) -> Layer:
        owner, _, part = target.rpartition(".")
        in_file = stored.name.removesuffix(".weight")
        names = [owner] if part == "weight" else [target, owner]
        if owner in self.experts and stored.count is None:
            names = [".".join([owner, *in_file.split(".")[-2:]])]
        classes = [kind.__name__ for kind in type(self.modules[owner]).__mro__]
        # Producers turn routers and experts into linear layers before they quantize them.
        return Layer([*names, in_file], classes if "Embedding" in classes else [*classes, "Linear"])

    def has(self, name: str) -> bool:
        return any(twin in self.router.routes for twin in self._twins[name])

    def origin(self, name: str) -> str:
        """The name under which the checkpoint gives this tensor."""
        for candidate in (name, *self._twins[name]):
            if candidate in self.router.routes:
                return candidate
        raise self.checkpoint.error(name, "is missing")

    def route(self, name: str) -> Route:
        return self.router.routes[self.origin(name)]

    def dtype_of(self, name: str) -> torch.dtype:
        dtype = self.state[name].dtype
        wide = list(self.model._keep_in_fp32_modules_strict or ())
        wide += (self.model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
        return torch.float32 if dtype.is_floating_point and matches(name, wide) else dtype

    def _bind(self, matrices: Sequence[Stored], *sizes: Any) -> bool:
        """Checks them. Returns whether all are quantized in a way that the ops run."""
        for stored in matrices:
            if stored not in self._runs:
                stored.bind(*sizes)
                self._runs[stored] = stored.is_quantized and layers.check(stored)
        return all(self._runs[stored] for stored in matrices)

    def reader(self, name: str) -> Callable[[], Tensor]:
        """Checks a tensor, and returns how to read it unquantized."""
        origin, route, empty = self.origin(name), self.route(name), self.state[name]
        first, dtype = route.stored[0], self.dtype_of(name)
        is_turned = is_transposed_linear(self.modules[origin.rpartition(".")[0]])
        sizes = empty.shape if route.converter is None and empty.ndim == 2 else ()
        self._bind([stored for stored in route.stored if stored.is_quantized], *sizes)

        def convert(read: Callable[[Stored], Tensor]) -> Tensor:
            tensor = self.router.convert(route, read)[origin]
            return tensor.mT if is_turned and first.is_quantized else tensor

        outlines = {stored: layers.outline(stored) for stored in route.stored}
        try:
            found = convert(outlines.__getitem__)
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise first.error("elements", f"cannot be converted to {origin}: {error}") from error
        if found.shape != empty.shape:
            verb = f"gives {origin} the" if route.converter else "has"
            cause = f"{verb} shape {list(found.shape)}; expected {list(empty.shape)}"
            raise first.error("elements", cause)
        if empty.is_floating_point() and found.dtype not in PLAIN_DTYPES:
            lacking = "scales" if self.checkpoint.settings else "quantization_config"
            raise first.error("elements", f"has dtype {found.dtype}, but no {lacking}")
        return lambda: convert(partial(layers.read_values, dtype=dtype)).to(dtype)

    def quantized_rows(self, name: str, n: int, k: int) -> Rows | None:
        """Of a linear layer's weight, unless the ops cannot run it as it is stored."""
        route = self.route(name)
        runs = self._bind(route.stored, *((n, k) if route.converter is None else ()))
        if not runs or route.transposes or any(stored.k != k for stored in route.stored):
            return None
        return next(iter(self.router.trace(self.origin(name), (n,)) or ()), None)

    def expert_rows(
        self, name: str, shape: torch.Size, is_transposed: bool
    ) -> tuple[list[Rows], bool]:
        """Of a stack of `[E, N, K]`, and whether the ops can run it as it is stored."""
        route, (count, n, k) = self.route(name), shape
        # One conversion may fill stacks of several widths.
        sizes = None, k if len(route.targets) == 1 else None, is_transposed != route.transposes
        runs = self._bind(route.stored, *sizes)
        stack = self.router.trace(self.origin(name), (count, n))
        used = [stored for rows in stack or () for stored, _ in rows.matrices]
        if not stack or any(stored.k != k for stored in used):
            first = route.stored[0]
            odd = next((x for x in route.stored if x.header.shape != first.header.shape), first)
            cause = f"has shape {list(odd.header.shape)}, and with its like does not give {name}"
            raise odd.error("elements", f"{cause}; expected {count} experts of {[n, k]}")
        kinds = {(x.recipe.bits, x.recipe.storage, x.recipe.inputs) for x in used if x.recipe}
        runs = runs and len(kinds) == 1
        for index, rows in enumerate(stack if runs else ()):
            for stored, _ in rows.matrices:
                if stored.header.dtype != used[0].header.dtype:
                    cause = f"cannot be stacked: expert {index} differs from the first in its dtype"
                    raise stored.error("elements", cause)
        return stack, runs
