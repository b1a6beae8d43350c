"""One description of a stored layer, whoever produced it, and the means to read it from JSON."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from torch_ck._nn.schemes import Activations
from torch_ck._ops.formats import SMALLEST_GROUP

Settings = dict[str, Any]
Block = tuple[int, int]


@dataclass(frozen=True)
class Inputs:
    format: Activations = "none"
    block_size: Block = (1, -1)
    is_static: bool = False
    scale_dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Recipe:
    # How the elements lie:
    #   bytes   [N, K], one in each byte        words   int32 [N, K * bits / 32]
    #   fp4     [N, K/2]                        gptq    int32 [K * bits / 32, N]
    #                                           awq     int32 [K, N/8]
    storage: Literal["bytes", "fp4", "words", "gptq", "awq"]
    block_size: Block
    inputs: Inputs = Inputs()
    bits: int = 8
    original_block_size: Block | None = None  # if the stored blocks only repeat larger ones
    has_zeros: bool = False
    zero_offset: int = 0  # GPTQ's first version stores each zero point less one
    has_order: bool = False  # the groups are scattered along K
    is_interleaved: bool = False  # AWQ's order of the nibbles in a word
    is_twos_complement: bool | None = False  # None leaves it to the stored zero points
    # The tensor that holds a second level of scales.
    outer: Literal["multiplier", "divisor", "first stage"] | None = None


class Layer(NamedTuple):
    """What settings can know a layer by."""

    names: Sequence[str]  # in the model, and in the file
    classes: Sequence[str] = ("Linear",)


RecipeFinder = Callable[[Layer], Recipe]

# Settings of any producer that change no result. They list the layers that were left alone, which
# the tensors show too, concern the key-value cache, which stays 16-bit, or keep records.
_HARMLESS = re.compile(
    r"quant_method|expert_dtype|dequantize|ignore|ignored_layers|exclude|exclude_modules|"
    r"modules_to_(not_)?convert|(static_)?kv_.*|.*version|producer|provider|meta(data)?|backend|"
    r"_?(name|comments?|notes?|description|author|license|source|url|date|created.*|timestamp)|"
    r".*name_or_path|calib.*|.*dataset.*|n_?samples|num_samples|seed|seq_?len|batch_size|device"
)
# Tools also record how they searched for the codes, and which kernels to run them on.
_TUNING = frozenset(
    """
    damp_percent damp_auto_increment true_sequential static_groups act_group_aware mse v2 v2_alpha
    hyb_act gptaq gptaq_alpha lm_head tokenizer pad_token_id model_seqlen model_file_base_name
    block_name_to_quantize to_quant_block_names quant_block_list modules_in_block_to_quantize
    module_name_preceding_first_block cache_block_outputs max_input_length use_cuda_fp16
    use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse method
    parallel_packing pack_impl offload_to_disk offload_to_disk_path
    amp iters lr minmax_lr enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input gradient_accumulate_steps train_bs low_gpu_mem_usage scale_dtype enable_alg_ext
    static_attention_dtype static_attention_granularity in_blocks model_free disable_opt_rtn
    attention_input_activations
    """.split()  # noqa: SIM905
)


def require(name: str, value: Any, *expected: Any) -> None:
    if value not in expected:
        raise ValueError(f"{name} is {value!r:.200}; expected {' or '.join(map(repr, expected))}")


def require_known(settings: Settings, known: str) -> None:
    """A setting of unknown meaning may change the result, unless it is off or empty."""
    for name, value in settings.items():
        if value and not (name in _TUNING or name in known.split() or _HARMLESS.fullmatch(name)):
            raise ValueError(
                f"the setting {name!r} is {value!r:.200}, and its meaning is unknown. If it "
                "changes no result, remove it from the file"
            )


def get(settings: Settings, name: str, kind: Any, default: Any = ...) -> Any:
    """A setting of the given type. Null counts as absent."""
    value = settings.get(name)
    if value is None and default is ...:
        raise ValueError(f"the setting {name!r} is missing")
    if value is None:
        return default
    if kind is bool and value in (0, 1):
        return bool(value)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        expected = getattr(kind, "__name__", kind)
        raise ValueError(f"{name} is {value!r:.200}; expected the type {expected}")
    return value


def get_all(settings: Settings, name: str, container: type, kind: type) -> Any:
    """A list or a dict whose values all have the given type."""
    found = get(settings, name, container, container())
    for value in found.values() if isinstance(found, dict) else found:
        get({f"an entry of {name}": value}, f"an entry of {name}", kind)
    return found


def get_block(settings: Settings, name: str, default: Any = ...) -> Block:
    sizes = get(settings, name, list | str, default)
    if isinstance(sizes, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", sizes):
        sizes = [int(size) for size in sizes.split("x")]
    if len(sizes) != 2 or not all(type(x) is int and (x > 0 or x == -1) for x in sizes):
        raise ValueError(f"{name} is {sizes!r:.200}; expected two sizes from 1 up")
    return sizes[0], sizes[1]


def get_groups(settings: Settings, name: str = "group_size", default: Any = ...) -> Block:
    size = get(settings, name, int, default)
    if size < 1 and size != -1:
        raise ValueError(f"{name} is {size}; expected a size from 1 up, or -1")
    return 1, size


def quantized_inputs(
    format: Any, block: Block, is_dynamic: Any, is_symmetric: Any = True, e8m0: bool = False
) -> Inputs:
    if format not in ("fp8", "int8", "fp4") or not is_symmetric:
        kind = format if is_symmetric else f"asymmetric {format}"
    elif not is_dynamic and block != (-1, -1):
        kind = "under several static scales"
    elif block[0] != 1 and block != (-1, -1):
        kind = "scaled in blocks of several tokens"
    elif 0 < block[1] < SMALLEST_GROUP:
        kind = f"scaled in groups of {block[1]}"
    else:
        scale_dtype = torch.uint8 if e8m0 or format == "fp4" else torch.float32
        return Inputs(format, block, not is_dynamic, scale_dtype)
    raise ValueError(
        f"the activations are {kind}; expected symmetric FP8, INT8 or FP4. Pass "
        "activations='none' to keep them 16-bit"
    )


MXFP8_INPUTS = Inputs("fp8", (1, 32), scale_dtype=torch.uint8)
# No GPU that the ops cover multiplies FP4 in groups of 16, so 16-bit inputs are faster and truer.
NVFP4_INPUTS = Inputs()
