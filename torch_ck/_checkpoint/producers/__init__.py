"""Turns each producer's `quantization_config` into recipes. Each file reads one family."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from torch_ck._checkpoint.files import Checkpoint
from torch_ck._checkpoint.producers import compressed_tensors, floats, integers, modelopt, quark
from torch_ck._checkpoint.settings import Inputs, Layer, Recipe, RecipeFinder, Settings, require

# By quant_method. With the flag set, what the settings say of inputs must not be refused.
_PRODUCERS: dict[str, Callable[[Settings, bool], RecipeFinder]] = {
    "fp8": floats.block_fp8,
    "mxfp8": floats.mxfp8,
    "fbgemm_fp8": floats.fbgemm_fp8,
    "mxfp4": floats.mxfp4,
    "compressed-tensors": compressed_tensors.finder,
    "quark": quark.finder,
    "modelopt": modelopt.finder,
    "gptq": integers.gptq,
    "awq": integers.awq,
    "auto-round": integers.auto_round,
}
_ALIASES = {
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mixed"), "modelopt"),
    **dict.fromkeys(("auto_round", "intel/auto-round"), "auto-round"),
}


class Recipes:
    """With `keep_inputs`, activations stay 16-bit whatever the settings say of them."""

    def __init__(self, checkpoint: Checkpoint, keep_inputs: bool) -> None:
        self.checkpoint, self.keep_inputs = checkpoint, keep_inputs

    @cached_property
    def _finder(self) -> RecipeFinder:
        settings = self.checkpoint.settings or {}
        method = settings.get("quant_method")
        if method is None and ("quant_algo" in settings or "quantization" in settings):
            method = "modelopt"
        method = _ALIASES.get(str(method), method)
        require("quant_method", method, *_PRODUCERS)
        return _PRODUCERS[str(method)](settings, self.keep_inputs)

    def of(self, layer: Layer) -> Recipe:
        try:
            recipe = self._finder(layer)
        except ValueError as error:
            file = self.checkpoint.settings_file
            raise ValueError(f"{file}: cannot load {layer.names[-1]}: {error}") from error
        return replace(recipe, inputs=Inputs()) if self.keep_inputs else recipe

    def check(self) -> None:
        """Settings can change the result even where no layer is stored quantized."""
        try:
            _ = self.checkpoint.settings and self._finder
        except ValueError as error:
            raise ValueError(f"{self.checkpoint.settings_file}: {error}") from error
