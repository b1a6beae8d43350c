"""Where each stored tensor goes in a model, by Transformers' own renamings and conversions."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from torch_ck._checkpoint.stored import Stored
from torch_ck._models.expert_modules import LAYER_NAMES, stack_names


@dataclass(eq=False)
class Route:
    """Stored tensors that together give one or more of the model's."""

    targets: list[str]
    converter: Any  # None if the one source is only renamed
    is_native: bool  # whether Transformers would find it by itself
    sources: list[tuple[Any, Stored]] = field(default_factory=list)  # with the converter's pattern

    @property
    def stored(self) -> list[Stored]:
        return [stored for _, stored in self.sources]

    @property
    def is_quantized(self) -> bool:
        return any(stored.is_quantized for _, stored in self.sources)

    @property
    def transposes(self) -> bool:
        """Whether it does so even to a square."""
        steps = self.converter.operations if self.converter else ()
        return sum(isinstance(x, Transpose) and not x.check_dims for x in steps) % 2 == 1


class Rows(NamedTuple):
    """A matrix of the model, as the rows of stored matrices one after the other."""

    matrices: list[tuple[Stored, int | None]]  # with the index in a stack
    picked: Tensor | None  # unless it takes them all, in order


def _expert_converters(module: Any) -> Iterator[Any]:
    """Quantizers store each expert's layers apart, even where the original files stack them."""
    first, down = stack_names(module)
    for *firsts, last in LAYER_NAMES:
        if (firsts == ["up_proj"]) == module.has_gate:
            continue
        for names, stack in ((firsts, first), ([last], down)):
            steps = [MergeModulelist(0), Concatenate(1)][: len(names)]
            steps += (
                [Interleave(1, inverse=True)] if names[1:] and not module.is_concatenated else []
            )
            for part, target in (("weight", stack), ("bias", f"{stack}_bias")):
                sources = [f"experts.*.{name}.{part}$" for name in names]
                yield WeightConverter(sources, f"experts.{target}", steps)


class Router:
    def __init__(
        self, model: Any, transforms: Sequence[Any], stored: dict[str, Stored], experts: Any
    ) -> None:
        """`experts` is one of the model's modules of experts, or None."""
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        # Conversions ask the model for shapes, also after its layers have been swapped.
        self.skeleton = SimpleNamespace(config=model.config, get_parameter=self.state.__getitem__)
        self.prefix = model.base_model_prefix
        transforms = copy.deepcopy(transforms)  # they keep state
        self.renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        self.converters = [x for x in transforms if isinstance(x, WeightConverter)]
        self.spares = list(_expert_converters(experts)) if experts else []
        self.routes: dict[str, Route] = {}  # by target
        self.unplaced: dict[Stored, str] = {}  # with the name that it would have in the model
        for name in sorted(stored, key=dot_natural_key):
            self._place(stored[name])
        for route in dict.fromkeys(self.routes.values()):
            _require_every_index(route)

    def _candidates(self, name: str, renamed: str) -> Iterator[tuple[str, list[Any], bool]]:
        yield renamed, self.converters, True
        if name in self.state:  # a pattern for older names caught a current one
            yield name, [], True
        if ".experts." in renamed:
            stack = re.sub(r"\.bias$", "_bias", renamed.removesuffix(".weight"))
            yield stack, self.converters, False
            yield from ((renamed, [converter], False) for converter in self.spares)

    def _place(self, stored: Stored) -> None:
        renamed = rename_source_key(stored.name, self.renamings, [])[0]
        for name, converters, is_native in self._candidates(stored.name, renamed):
            target, pattern = rename_source_key(name, [], converters, self.prefix, self.state)
            if target not in self.state:
                continue
            converter = next((x for x in converters if pattern in x.source_patterns), None)
            if (route := self.routes.get(target)) is None:
                names = converter.target_patterns if converter else [target]
                route = Route([target.replace(names[0], x) for x in names], converter, is_native)
            elif converter is None or converter is not route.converter:
                raise stored.error("elements", f"and {route.stored[0].key} both give {target}")
            for other in route.targets:
                if self.routes.setdefault(other, route) is not route:
                    taken = self.routes[other].stored[0].key
                    raise stored.error("elements", f"and {taken} both give {other}")
            route.sources.append((pattern, stored))
            return
        self.unplaced[stored] = renamed

    def convert(
        self, route: Route, read: Callable[[Stored], Tensor], rows_only: bool = False
    ) -> dict[str, Tensor]:
        """The route's targets, from the tensors that `read` gives for its sources."""
        if route.converter is None:
            return {route.targets[0]: read(route.stored[0])}
        converter, first = copy.deepcopy(route.converter), route.targets[0]
        if rows_only:
            converter.operations = [x for x in converter.operations if not isinstance(x, Transpose)]
            if not converter.operations:
                return {first: read(route.stored[0])}
        for pattern, stored in route.sources:
            converter.add_tensor(first, stored.name, pattern, read(stored))
        made = converter.convert(first, model=self.skeleton, config=self.skeleton.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def trace(self, target: str, shape: tuple[int, ...]) -> list[Rows] | None:
        """Sends the numbers of the stored rows through the conversion, to see where each lands.

        `shape` is `[N]` or `[E, N]`. The result is None if the conversion does more than move rows.
        """
        route = self.routes[target]
        matrices = [
            (stored, index)
            for stored in route.stored
            for index in ([None] if stored.count is None else range(stored.count))
        ]
        starts = [0, *accumulate(stored.n for stored, _ in matrices)]
        every = torch.arange(starts[-1], device="cpu")
        shares = every.split([stored.n * (stored.count or 1) for stored in route.stored])
        numbers = {
            stored: share.view(*stored.header.shape[:-2], stored.n, 1)
            for stored, share in zip(route.stored, shares, strict=True)
        }
        try:
            landed = self.convert(route, numbers.__getitem__, rows_only=True)[target]
        except (IndexError, KeyError, RuntimeError, ValueError):
            return None
        if landed.shape != (*shape, 1) or landed.dtype != every.dtype:
            return None
        ends, traced, last = torch.tensor(starts[1:], device="cpu"), [], None
        for rows in landed.reshape(-1, shape[-1]):
            found = list(
                dict.fromkeys(torch.bucketize(rows, ends, right=True).unique_consecutive().tolist())
            )
            held = torch.cat([every[starts[index] : starts[index + 1]] for index in found])
            picked = None
            if not torch.equal(held, rows):
                order = held.argsort()
                picked = order[torch.searchsorted(held[order], rows.contiguous())]
                picked = last = last if last is not None and torch.equal(last, picked) else picked
            traced.append(Rows([matrices[index] for index in found], picked))
        return traced


def _require_every_index(route: Route) -> None:
    """A conversion stacks whatever it finds, so a gap would shift the later experts."""
    patterns = route.converter.source_patterns if route.converter else ()
    lists = [[x for p, x in route.sources if p == each] for each in patterns if "*" in each]
    length = max(map(len, lists), default=0)
    for stored in filter(None, lists):
        before, _, after = re.fullmatch(r"(.*[._])(\d+)(\..*)|.*", stored[0].name).groups("")  # type: ignore[union-attr]
        names = {each.name for each in stored}
        for name in (f"{before}{index}{after}" for index in range(length if before else 0)):
            if name not in names:
                missing = name.removesuffix(".weight")
                raise stored[0].checkpoint.error(missing, "is missing", beside=stored[0].key)
