"""Mixins over vLLM's own methods: those create and load the parameters, and these run them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.logger import init_logger

from torch_ck._nn import fnuz
from torch_ck._nn.weight import QuantWeight, gemm_keywords
from torch_ck._ops.moe import QUANT_MOE
from torch_ck._ops.registration import QUANT_GEMM, QUANTIZE
from torch_ck._vllm import seams
from torch_ck._vllm.formats import Format, Unsupported
from torch_ck._vllm.weights import read

logger = init_logger("vllm.torch_ck")

# Logs the reason, and returns the method that vLLM would have used.
Leave = Callable[[str], Any]


class _Method:
    def adopt(self, layer: Any, format: Format, kind: str, leave: Leave) -> None:
        """Stands in for a constructor: the object has the state of vLLM's method already."""
        self.format, self.kind, self.leave = format, kind, leave
        self.scale_names: dict[str, str] = {}

    def matrices(self, layer: Any) -> dict[str, Sequence[int]]:
        """The prefix of each weight's parameters, and the outputs of its merged parts."""
        raise NotImplementedError

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        before = set(layer._parameters)
        with seams.skip_checkpoint_backend_selection():
            super().create_weights(layer, *arguments, **keywords)  # type: ignore[misc]
        self.created = [
            n for n, p in layer._parameters.items() if n not in before and p is not None
        ]
        try:
            # A rehearsal on shapes alone, while vLLM can still take the layer back.
            for prefix, widths in self.matrices(layer).items():
                tensors = self._loaded(layer, prefix)
                read(self.format, {name: x.to("meta") for name, x in tensors.items()}, widths)
        except (AttributeError, RuntimeError, ValueError) as reason:
            for name in set(layer._parameters) - before:
                delattr(layer, name)
            layer.quant_method = self.leave(str(reason))
            layer.quant_method.create_weights(layer, *arguments, **keywords)
        else:
            seams.rename_backend(self, layer)
            inputs = "16-bit" if self.format.inputs == "none" else self.format.inputs.upper()
            logger.info_once(
                "torch_ck runs %s: %s, %s inputs", self.kind, self.format.label, inputs
            )
        del self.leave

    def _loaded(self, layer: Any, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self.created if name.startswith(prefix)]
        return {name.removeprefix(prefix): getattr(layer, name).data for name in names}

    def _convert(self, layer: Any, prefix: str, widths: Sequence[int]) -> QuantWeight:
        """Puts the weight in the place of the loaded one. A reload finds the same addresses."""
        if seams.is_weights_pre_processed():
            raise ValueError("torch_ck needs a checkpoint's own weights, not pre-processed ones")
        format, tensors = self.format, self._loaded(layer, prefix)
        weight, input_scale = read(format, tensors, widths), None
        if format.is_static:
            input_scale = tensors["input_scale"].reshape(*weight.scale.shape[:-2], -1).amax(-1)
        if weight.format == "float8_e4m3fn" and fnuz.computes_in_fnuz(weight.elements.device):
            weight = fnuz.from_ocp(weight)
            input_scale = None if input_scale is None else fnuz.scale_from_ocp(input_scale)
        seams.replace_parameter(layer, prefix + format.elements, weight.elements)
        derived = {"zero": weight.zero, "outer": weight.outer_scale, "input_scale": input_scale}
        if weight.scale.nbytes == tensors[format.scale].nbytes:
            seams.replace_parameter(layer, prefix + format.scale, weight.scale)
            self.scale_names[prefix] = prefix + format.scale
        else:
            derived["scale"], self.scale_names[prefix] = weight.scale, f"{prefix}ck_scale"
        for name, tensor in derived.items():
            seams.refill_derived(
                layer, f"{prefix}ck_{name}", None if tensor is None else tensor.clone()
            )
        return weight


class LinearMethod(_Method):
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        self.widths = output_partition_sizes
        super().create_weights(layer, input_size_per_partition, self.widths, *arguments, **keywords)

    def matrices(self, layer: Any) -> dict[str, Sequence[int]]:
        return {"": self.widths}

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = self._convert(layer, "", self.widths)
        self.keywords, self.input_dtype_name = gemm_keywords(weight), weight.format
        self.keywords["batch_invariant"] = bool(envs.VLLM_BATCH_INVARIANT)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        format, a, a_scale = self.format, x.reshape(-1, x.shape[-1]), None
        if format.inputs != "none":
            # vLLM would fuse its own quantizer into the norm before it, but that measures slower.
            blocks = (1, format.input_group)
            a, a_scale = QUANTIZE(a, self.input_dtype_name, blocks, scale=layer.ck_input_scale)
        out = QUANT_GEMM(
            a,
            getattr(layer, format.elements),
            a_scale,
            getattr(layer, self.scale_names[""]),
            bias=bias,
            b_zero=layer.ck_zero,
            outer_scale=layer.ck_outer,
            out_dtype=x.dtype,
            **self.keywords,
        )
        return out.view(*x.shape[:-1], out.shape[-1])


def _activation_keywords(moe: Any) -> dict[str, Any]:
    name = moe.activation.value.removesuffix("_no_mul")
    if name == "swigluoai":
        return {"interleaved": True, "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
    if name == "swigluoai_uninterleave":
        alpha, offset = moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0
        return {"limit": moe.swiglu_limit, "alpha": alpha, "up_offset": offset}
    if name not in ("silu", "gelu", "gelu_tanh", "relu2"):
        raise Unsupported(f"its activation is {name}")
    return {
        "activation": name,
        "limit": moe.swiglu_limit if moe.activation.value == "silu" else None,
    }


class ExpertsMethod(_Method):
    """With no modular kernel, vLLM routes the tokens and adds up the ranks' results itself."""

    is_monolithic = False
    supports_eplb = False

    def adopt(self, layer: Any, format: Format, kind: str, leave: Leave) -> None:
        super().adopt(layer, format, kind, leave)
        if obstacle := seams.experts_obstacle(layer):
            raise Unsupported(obstacle)
        self.activation_keywords = _activation_keywords(layer.moe_config)
        has_parts = format.block_size is None or format.outer_scale
        if has_parts and "interleaved" in self.activation_keywords:
            raise Unsupported("its gate and up rows alternate, and have scales of their own")

    def matrices(self, layer: Any) -> dict[str, Sequence[int]]:
        parts = 2 if layer.moe_config.is_act_and_mul else 1
        return {"w13_": [layer.intermediate_size_per_partition] * parts, "w2_": [layer.hidden_size]}

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        first, second = (self._convert(layer, *matrix) for matrix in self.matrices(layer).items())
        self.keywords = self.activation_keywords | {
            "w_in_block_size": first.block_size,
            "w_out_block_size": second.block_size,
            "w_format": first.format if first.format in ("int4", "fp4") else None,
            "weights_on_input": layer.apply_router_weight_on_input,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if self.format.inputs != "none":
            self.keywords |= {"input_dtype": first.format, "input_group": self.format.input_group}

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return QUANT_MOE(
            x,
            getattr(layer, "w13_" + self.format.elements),
            getattr(layer, "w2_" + self.format.elements),
            topk_ids,
            topk_weights,
            getattr(layer, self.scale_names["w13_"]),
            getattr(layer, self.scale_names["w2_"]),
            bias_in=getattr(layer, "w13_bias", None),
            bias_out=getattr(layer, "w2_bias", None),
            w_in_zero=layer.w13_ck_zero,
            w_out_zero=layer.w2_ck_zero,
            w_in_outer_scale=layer.w13_ck_outer,
            w_out_outer_scale=layer.w2_ck_outer,
            w_in_input_scale=layer.w13_ck_input_scale,
            w_out_input_scale=layer.w2_ck_input_scale,
            expert_map=layer.expert_map,
            **self.keywords,
        )
