"""PEFT's LoRA layer, less whatever would read or change the base layer's weight."""

import warnings
from typing import Any

from peft.tuners.lora import Linear

_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class QuantLoraLinear(Linear):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(*arguments, **options)

    def update_layer(self, *arguments: Any, **options: Any) -> None:
        settings = vars(options["config"]) if "config" in options else options
        if settings.get("use_dora"):
            raise ValueError("use_dora needs the plain weight; expected LoRA on a quantized layer")
        if (start := settings.get("init_lora_weights", True)) not in _INITIALIZATIONS:
            raise ValueError(
                f"init_lora_weights is {start!r}, which changes the base weight. Convert the "
                "adapter to plain LoRA to run it on a quantized layer"
            )
        super().update_layer(*arguments, **options)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: Any = None) -> None:
        """PEFT's own would also cast the adapter to the weight's FP8."""
        base: Any = self.get_base_layer()
        for table in (self.lora_A, self.lora_B):
            if adapter_name in table and not next(table[adapter_name].parameters()).is_meta:
                table[adapter_name].to(device or base.weight.device)

    def merge(self, *_: Any, **__: Any) -> None:
        raise ValueError("an adapter cannot be merged into a quantized layer; merge, then quantize")
