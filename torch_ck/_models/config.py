"""What a user hands to Transformers."""

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_ck._models.choice import DEFAULT_SKIP, patterns_of
from torch_ck._nn.schemes import Activations, check_activations, scheme_named


@register_quantization_config("torch_ck")
class TorchCkConfig(QuantizationConfigMixin):
    """Quantizes a model as Transformers loads it: pass it as `quantization_config`.

    The arguments are those of `quantize_model`.
    """

    def __init__(
        self,
        scheme: str | None = "fp8-block",
        skip: str | Iterable[str] = DEFAULT_SKIP,
        *,
        activations: Activations | None = None,
    ) -> None:
        if scheme is not None:
            scheme_named(scheme)
        check_activations(activations)
        self.quant_method = "torch_ck"  # type: ignore[assignment]
        self.scheme, self.skip, self.activations = scheme, patterns_of(skip), activations

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        arguments = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(arguments, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchCkConfig) and self.to_dict() == other.to_dict()
