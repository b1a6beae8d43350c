"""Each library's call. Its preferred layouts and padding are prepared outside the timing."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F
from timing import Contender, copy_count
from torch import Tensor
from workload import BLOCK, SCHEMES, Workload

import torch_ck

Builder = Callable[[Workload], Contender]

OURS = "ours"
INVARIANT = f"{OURS}-invariant"
BASELINE = "bf16"
READ = "read"
BLAS = "hipblaslt" if torch.version.hip else "cublas"


def ours(work: Workload, layout: str = "preshuffled", gemm: Callable | None = None) -> Contender:
    weight, a, a_scale = work.weight, work.a, work.a_scale
    gemm = gemm or torch_ck.quant_gemm
    options = {}
    if layout == "plain":
        b = weight.plain()
    else:
        permute_n, pad = layout == "permute-n", weight.n % 16 != 0
        b = weight.copies(layout, lambda: torch_ck.preshuffle(weight.q, permute_n, pad=pad))
        options = {"n": weight.n} if pad else {}
    if weight.scheme.weight_block[0] > 1 and weight.scheme.weight_block != BLOCK:
        options["block_size"] = weight.scheme.weight_block
    scales, zeros = weight.scales(), weight.zeros()
    keywords = [options | {"b_zero": zero} for zero in zeros] if zeros else [options] * len(b)
    return Contender(lambda i: gemm(a, b[i], a_scale, scales[i], **keywords[i]), len(b))


def our_layer(work: Workload) -> Contender:
    weight, scheme, x = work.weight, work.weight.scheme, work.x
    if "layer" not in weight.prepared:
        layer = torch_ck.QuantLinear(
            weight.q,
            weight.scale,
            block_size=scheme.weight_block,
            weight_zero=weight.zero,
            activations=scheme.activations,
            input_block_size=scheme.activation_block,
        ).eval()
        weight.prepared["layer"] = [copy.deepcopy(layer) for _ in range(weight.copy_count)]
    layers = weight.prepared["layer"]
    return Contender(lambda i: layers[i](x), len(layers))


def bf16(work: Workload, linear: Callable = F.linear) -> Contender:
    weight, a = work.weight, work.values.bfloat16()
    count = copy_count(2 * weight.values.numel(), weight.rotated_bytes)
    b = weight.copies("bf16", weight.values.bfloat16, count)
    return Contender(lambda i: linear(a, b[i]), count)


def padded_rows(matrix: Tensor, multiple: int) -> Tensor:
    padding = (0, 0, 0, -len(matrix) % multiple)
    return F.pad(matrix.view(torch.uint8), padding).view(matrix.dtype)


def column_major(matrix: Tensor) -> Tensor:
    return matrix.new_empty_strided(matrix.shape, (1, len(matrix))).copy_(matrix)


def blas_block(work: Workload) -> Contender:
    # cuBLAS wants M, and the number of blocks along K, in fours.
    weight = work.weight
    a, a_scale = padded_rows(work.a, 4), column_major(padded_rows(work.a_scale, 4))
    b = [plain.T for plain in weight.plain()]
    padding = (0, -weight.scale.shape[1] % 4)
    scales = weight.copies("blas scale", lambda: F.pad(weight.scale, padding).T)
    groups, blocks = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128
    return Contender(lambda i: F.scaled_mm(a, b[i], a_scale, groups, scales[i], blocks), len(b))


def blas_rows_or_tensor(work: Workload) -> Contender:
    weight, a, a_scale = work.weight, work.a, work.a_scale
    b = [plain.T for plain in weight.plain()]
    scales = [scale.view(1, -1) for scale in weight.scales()]
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": False}
    return Contender(lambda i: torch._scaled_mm(a, b[i], a_scale, scales[i], **options), len(b))


def int4pack(work: Workload) -> Contender:
    weight, a, group = work.weight, work.a.bfloat16(), work.weight.scheme.weight_block[1]
    # PyTorch puts the even element in the high nibble, and adds its zero after scaling.
    b = weight.copies(
        "int4pack", lambda: torch._convert_weight_to_int4pack(weight.q << 4 | weight.q >> 4, 8)
    )
    shift = 0 if weight.zero is None else 8.0 - weight.zero.T
    pairs = torch.stack([weight.scale.T, weight.scale.T * shift], dim=-1)
    scales = weight.copies("int4pack scale", pairs.bfloat16().contiguous)
    return Contender(lambda i: torch._weight_int4pack_mm(a, b[i], group, scales[i]), len(b))


def deepgemm(work: Workload, dependent_launch: bool) -> Contender:
    library, weight = optional_import("deep_gemm"), work.weight
    # Column-major with 16-byte columns, which spares it a transposing kernel.
    a = work.a, column_major(padded_rows(work.a_scale, 4))[: work.m]
    b = list(zip(weight.plain(), weight.scales(), strict=True))
    out = torch.empty(work.m, weight.n, dtype=torch.bfloat16, device=weight.device)
    out.fill_(torch.nan)

    def call(i: int) -> Tensor:
        library.set_pdl(dependent_launch)
        library.fp8_gemm_nt(a, b[i], out)
        return out

    return Contender(call, len(b))


def aiter(work: Workload, shuffled: bool) -> Contender:
    library, weight, a, a_scale = optional_import("aiter"), work.weight, work.a, work.a_scale
    name = "gemm_a8w8_blockscale" if weight.scheme_name == "fp8-block" else "gemm_a8w8"
    b, scales = weight.plain(), weight.scales()
    if shuffled:
        # AITER's layout has torch_ck's bytes under the plain shape.
        b = weight.copies("aiter", lambda: torch_ck.preshuffle(weight.q).view(weight.q.shape))
        a_scale = a_scale.T.contiguous().view(a_scale.shape)
    gemm = getattr(library, f"{name}_bpreshuffle" if shuffled else name)
    return Contender(lambda i: gemm(a, b[i], a_scale, scales[i], dtype=torch.bfloat16), len(b))


def aiter_int8_assembly(work: Workload) -> Contender:
    # gemm_a8w8_bpreshuffle takes FP8 alone. This kernel has its own shuffle, and needs a bias.
    library, weight, a, a_scale = optional_import("aiter"), work.weight, work.a, work.a_scale
    shuffle = importlib.import_module("aiter.ops.shuffle").shuffle_weight
    b, scales = weight.copies("aiter", lambda: shuffle(weight.q, layout=(32, 16))), weight.scales()
    bias = torch.zeros(weight.n, device=weight.device)
    return Contender(lambda i: library.gemm_a8w8_ASM(a, b[i], a_scale, scales[i], bias), len(b))


@functools.cache
def leave_out(name: str, reason: str) -> None:
    print(f"{name} is left out: {reason}", file=sys.stderr)


@functools.cache
def optional_import(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except Exception as error:  # a peer's import runs its own code, which may raise anything
        leave_out(name, f"it does not import: {error}")
        return None


def peers(scheme: str, device: torch.device) -> dict[str, Builder]:
    """The libraries that run this scheme's formats."""
    found: dict[str, Builder] = {}
    if device.type != "cuda":
        return found
    if scheme == "fp8-block" and torch.version.hip:
        leave_out(BLAS, "on ROCm, PyTorch's scaled_mm takes no 128 x 128 block scales")
    elif scheme == "fp8-block":
        found[BLAS] = blas_block
        if optional_import("deep_gemm"):
            found["deepgemm"] = functools.partial(deepgemm, dependent_launch=False)
            found["deepgemm-pdl"] = functools.partial(deepgemm, dependent_launch=True)
    if scheme in ("fp8-row", "fp8-tensor"):
        found[BLAS] = blas_rows_or_tensor
    kind = SCHEMES[scheme]
    if (kind.weights, kind.activations) == ("int4", "none") and kind.weight_block[1] != -1:
        found["int4pack"] = int4pack
    has_aiter_kernel = scheme in ("fp8-block", "fp8-row", "int8-row")
    if has_aiter_kernel and torch.version.hip and optional_import("aiter"):
        found["aiter"] = functools.partial(aiter, shuffled=False)
        shuffled = functools.partial(aiter, shuffled=True)
        found["aiter-shuffled"] = aiter_int8_assembly if scheme == "int8-row" else shuffled
    return found
