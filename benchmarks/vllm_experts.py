"""vLLM's own layer of experts around given weights, on a backend that `--moe-backend` names."""

import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import serving
import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

# A scheme's settings in a checkpoint, and the names of its elements and scales in vLLM.
FORMATS: dict[str, tuple[dict[str, Any], str, str]] = {
    "fp8-block": (serving.FP8, "weight", "weight_scale_inv"),
    "int4-group": (serving.W4A16, "weight_packed", "weight_scale"),
    "mxfp4": ({"quant_method": "gpt_oss_mxfp4"}, "weight", "weight_scale"),
}


@functools.cache
def _config(backend: str, device: torch.device) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(serving.MIXTURE))
        options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 8192}
        arguments = EngineArgs(folder, moe_backend=backend, max_num_batched_tokens=8192, **options)
        config = arguments.create_engine_config()
        if not torch.distributed.is_initialized():
            with set_current_vllm_config(config):
                init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
                ensure_model_parallel_initialized(1, 1)
            init_workspace_manager(device)
    return config


def _fill(parameter: Tensor, values: Tensor, parts: int) -> None:
    """Some backends pad the gate's rows, the up rows and K."""
    target, source = (x.view(torch.uint8).unflatten(1, (parts, -1)) for x in (parameter, values))
    target.zero_()[..., : source.shape[2], : source.shape[3]] = source


class Experts:
    """`weights` are plain, and `sizes` are E, k, H and I."""

    def __init__(
        self,
        backend: str,
        scheme: str,
        sizes: Sequence[int],
        weights: Sequence[Tensor],
        scales: Sequence[Tensor],
    ) -> None:
        device, (settings, *names) = weights[0].device, FORMATS[scheme]
        self.config = _config(backend, device)
        self.config.compilation_config.static_forward_context.clear()
        with set_current_vllm_config(self.config), set_default_torch_dtype(torch.bfloat16), device:
            quantization = get_quantization_config(settings["quant_method"]).from_config(settings)
            runner = FusedMoEFactory(*sizes, quant_config=quantization, prefix="layers.0.experts")
            self.layer = runner.routed_experts
            for name, (first, second) in zip(names, (weights, scales), strict=True):
                _fill(getattr(self.layer, f"w13_{name}").data, first, 2)
                _fill(getattr(self.layer, f"w2_{name}").data, second, 1)
            self.layer.quant_method.process_weights_after_loading(self.layer)

    def on(self, x: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """The layer as a function of ids and their weights. Padding is left out of its time."""
        padded = torch.nn.functional.pad(x, (0, self.layer.hidden_size - x.shape[1]))

        def call(ids: Tensor, weights: Tensor) -> Tensor:
            with set_current_vllm_config(self.config), set_forward_context(None, self.config):
                return self.layer.forward_modular(padded, weights, ids)[:, : x.shape[1]]

        return call
