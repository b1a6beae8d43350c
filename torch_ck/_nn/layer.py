"""What a single quantized weight and a stack of them have in common: buffers, devices, state."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._nn import fnuz
from torch_ck._nn.schemes import Activations
from torch_ck._ops import formats
from torch_ck._ops.formats import E8M0_DTYPES, FLOAT_DTYPES, SCALE_DTYPES, block_count, name_of
from torch_ck._ops.preshuffle import preshuffle, unshuffle
from torch_ck._ops.registration import QUANTIZE

_SCALES = ("weight_scale", "input_scale")
# The op reads these from the shape of the scale, whatever N and K.
_EVIDENT_BLOCKS = ((128, 128), (1, 128), (1, -1), (-1, -1))


def _op_reads_input_groups(k: int, input_group: int, weight_group: int) -> bool:
    """The op learns of a short last group in `a` only from `b`'s groups, unless they are 128."""
    return input_group in (-1, 128, weight_group) or input_group >= k or k % input_group == 0


def _in_groups_of(size: int, grid: Tensor, own_size: int, k: int) -> Tensor:
    """Repeats the values of groups of `own_size`. That copies only if a row has several."""
    if own_size == size:
        return grid
    count = block_count(k, size)
    if grid.shape[-1] == 1:
        return grid.expand(*grid.shape[:-1], count)
    return grid.unsqueeze(-1).expand(*grid.shape, own_size // size).flatten(-2)[..., :count]


def _as_stored(name: str, given: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings what the constructor would accept to the state's shape and `dtype`, where exact."""
    if name == "input_scale":
        given = given.flatten()
    elif name in ("weight_scale", "weight_zero") and given.ndim < 2:
        given = given.reshape(-1, 1)
    if name in _SCALES and dtype == torch.float32 and given.dtype in SCALE_DTYPES:
        return formats.decode_scale(given)
    if name in _SCALES and dtype == torch.uint8 and given.dtype in E8M0_DTYPES:
        return given.view(dtype)
    if name == "input_order" and given.dtype == torch.int32:
        return given.long()
    # A bias is cast like any layer's, but `assign=True` must not adopt one that the op refuses.
    return given.to(dtype) if name == "bias" and given.dtype not in FLOAT_DTYPES else given


class QuantLayer(nn.Module):
    """Adopts tensors that have been checked, with the weight preshuffled."""

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    input_scale: Tensor | None
    input_order: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        tensors: dict[str, Tensor | None],
        shape: tuple[int, int],
        *,
        weight_format: str,
        block_size: tuple[int, int],
        activations: Activations,
        input_block_size: tuple[int, int],
        input_scale_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.weight_format, self.block_size = weight_format, block_size
        self.activations, self.input_block_size = activations, input_block_size
        self.input_scale_dtype = input_scale_dtype
        # Absent ones go last, or torch.export miscounts the buffers of a root module.
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1] is None):
            self.register_buffer(name, tensor)

        # Keyword arguments cost microseconds in each call, so only the necessary ones are passed.
        self._gemm_options: dict[str, Any] = {}
        (gn, gk), input_group = self.block_size, self.input_block_size[1]
        self._common_group: int | None = None
        if not _op_reads_input_groups(self.in_features, input_group, gk):
            self._common_group = input_group if gk == -1 else min(gk, input_group)
            self._gemm_options["block_size"] = (gn, self._common_group)
        elif self.block_size not in _EVIDENT_BLOCKS:
            self._gemm_options["block_size"] = self.block_size
        if self.out_features % 16:
            self._gemm_options["n"] = self.out_features
        if weight_format == "fp4" and self.weight_scale.dtype != torch.uint8:
            self._gemm_options["b_format"] = "fp4"
        self._input_scale_name = name_of(self.input_scale_dtype)
        self._input_format: str = activations
        self._stored_scale_dtype = self.weight_scale.dtype
        self._is_converted = False
        self._match_device()

    def _quantize_input(
        self, x: Tensor, block_size: tuple[int, int], scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self._input_format == "none":
            if x.dtype not in FLOAT_DTYPES:
                raise RuntimeError(f"x has dtype {x.dtype}; expected bfloat16, float16 or float32")
            return (x.bfloat16() if x.dtype == torch.float32 else x), None
        if scale is None and self._input_scale_name == "float32":
            return QUANTIZE(x, self._input_format, block_size)
        return QUANTIZE(
            x, self._input_format, block_size, scale_dtype=self._input_scale_name, scale=scale
        )

    def _scales_and_options(
        self, a: Tensor, a_scale: Tensor | None
    ) -> tuple[Tensor | None, Tensor, dict[str, Any]]:
        """The op's `a_scale`, `b_scale` and keywords for this quantized input."""
        # The op knows a preshuffled weight's K only to within its padding.
        k = a.shape[-1] * 2 if self._input_format == "fp4" else a.shape[-1]
        require_width(k, self.in_features)
        tensors, options = self._buffers, self._gemm_options
        b_scale: Any = tensors["weight_scale"]
        b_zero = tensors["weight_zero"]
        if (size := self._common_group) and a_scale is not None:
            gk, k = self.block_size[1], self.in_features
            a_scale = _in_groups_of(size, a_scale, self.input_block_size[1], k)
            b_scale = _in_groups_of(size, b_scale, gk, k)
            b_zero = None if b_zero is None else _in_groups_of(size, b_zero, gk, k)
        if tensors["bias"] is not None or b_zero is not None:
            options = {"bias": tensors["bias"], "b_zero": b_zero, **options}
        return a_scale, b_scale, options

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, weight={self.weight_format}, "
            f"block_size={self.block_size}, activations={self.activations}"
        )

    def _match_device(self) -> None:
        """Switches to the kind of FP8 that the weight's device computes in."""
        is_fnuz = fnuz.computes_in_fnuz(self.weight.device)
        convert = is_fnuz and self.weight_format == "float8_e4m3fn"
        if convert != self._is_converted:
            for name in ("weight", *_SCALES):
                if (tensor := self._buffers[name]) is not None:
                    change = self._from_ocp if convert else self._to_ocp
                    self._buffers[name] = change(name, tensor)
            self._is_converted = convert
        if self.activations == "fp8":
            # A static scale is meant for OCP's range, unless it was doubled with the weight's.
            is_fnuz = is_fnuz and (convert or self.input_scale is None)
            is_fnuz = is_fnuz or self.weight_format == "float8_e4m3fnuz"
            self._input_format = "float8_e4m3fnuz" if is_fnuz else "float8_e4m3fn"

    def _doubles(self, name: str) -> bool:
        return name == "weight_scale" or (name == "input_scale" and self.activations == "fp8")

    def _from_ocp(self, name: str, tensor: Tensor) -> Tensor:
        if name == "weight":
            return fnuz.weight_from_ocp(tensor)
        return fnuz.scale_from_ocp(tensor) if self._doubles(name) else tensor

    def _to_ocp(self, name: str, tensor: Tensor) -> Tensor:
        if name == "weight":
            return fnuz.weight_to_ocp(tensor)
        dtype = self._stored_scale_dtype if name == "weight_scale" else torch.float32
        return fnuz.scale_to_ocp(tensor, dtype) if self._doubles(name) else tensor

    def _portable_tensors(self) -> dict[str, Any]:
        """The buffers as they would be on any device but gfx942."""
        return {
            name: self._to_ocp(name, tensor)
            if self._is_converted and tensor is not None
            else tensor
            for name, tensor in self._buffers.items()
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantLayer":
        def move_without_casting(tensor: Tensor) -> Tensor:
            if tensor is self.bias:
                cast = fn(tensor)
                return cast if cast.dtype in FLOAT_DTYPES else tensor.to(cast.device)
            # Flat integers escape both `.to(dtype)` and `.to(memory_format=...)`.
            bits = formats.as_integers(tensor).flatten()
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # `.type()` casts even those
                moved = bits.to(moved.device)
            return tensor if moved is bits else moved.view(tensor.dtype).view(tensor.shape)

        super()._apply(move_without_casting, recurse)
        self._match_device()
        return self

    def _plain_shape(self) -> tuple[int, int]:
        is_packed = self.weight_format in ("int4", "fp4")
        return self.out_features, self.in_features // 2 if is_packed else self.in_features

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._portable_tensors().items():
            if tensor is not None:
                is_weight = name == "weight"
                destination[prefix + name] = (
                    unshuffle(tensor, *self._plain_shape()) if is_weight else tensor.detach()
                )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state = dict(state_dict)
        for name, held in self._buffers.items():
            given = state.get(prefix + name)
            if held is None or not isinstance(given, Tensor):
                continue
            shape, dtype = tuple(held.shape), held.dtype
            if name == "weight":
                shape = (*held.shape[:-4], *self._plain_shape())
                if self.weight_format == "fp4" and given.dtype == torch.float4_e2m1fn_x2:
                    given = given.view(torch.uint8)
                dtype = torch.float8_e4m3fn if self._is_converted else dtype
            elif name == "weight_scale":
                dtype = self._stored_scale_dtype
            given = _as_stored(name, given, dtype)
            # copy_() would cast, which rounds scales and turns a 16-bit weight into nonsense.
            if given.shape != shape or (given.dtype != dtype and name != "bias"):
                error_msgs.append(
                    f"{prefix}{name} is {given.dtype} of shape {list(given.shape)}; expected "
                    f"{dtype} of shape {list(shape)}"
                )
                return
            if name == "weight":
                given = preshuffle(given, pad=True)
            state[prefix + name] = self._from_ocp(name, given) if self._is_converted else given
        super()._load_from_state_dict(
            state, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._match_device()


def require_width(width: int, expected: int) -> None:
    if width != expected:
        raise RuntimeError(f"the input has {width} features; expected {expected}")


def warn_of_missing_gradient(layer: nn.Module) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warnings.warn(
            f"{type(layer).__name__} is for inference: no gradient passes through it. Call eval() "
            "or use torch.no_grad()",
            stacklevel=3,
        )
