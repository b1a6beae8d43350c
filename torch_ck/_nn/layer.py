"""What a single quantized weight and a stack of them have in common: buffers, devices, state."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_ck._nn import fnuz
from torch_ck._nn.schemes import Activations
from torch_ck._nn.weight import Block, QuantWeight, canonical_block, gemm_keywords, plain
from torch_ck._ops import formats
from torch_ck._ops.formats import E8M0_DTYPES, FLOAT_DTYPES, SCALE_DTYPES, block_count, name_of
from torch_ck._ops.preshuffle import preshuffle
from torch_ck._ops.registration import QUANTIZE

_SCALES = ("weight_scale", "input_scale")
# The buffers that hold the fields of the QuantWeight.
WEIGHT_BUFFERS = {
    "weight": "elements",
    "weight_scale": "scale",
    "weight_zero": "zero",
    "outer_scale": "outer_scale",
    "input_order": "input_order",
}

# Each sees every layer's state as it is taken, with the layer and its prefix, and may refuse it.
STATE_GUARDS: list[Callable[["QuantLayer", dict[str, Any], str], None]] = []


def _checked_input_blocks(
    weight: QuantWeight, named: Sequence[int] | None, is_static: bool
) -> Block:
    if named is None:
        return (-1, -1) if is_static or weight.block_size == (-1, -1) else (1, weight.block_size[1])
    if tuple(named) == (-1, -1):
        return -1, -1
    if is_static:
        raise ValueError(f"input_block_size is {tuple(named)}; with input_scale expected (-1, -1)")
    is_per_row = len(named) == 2 and named[0] == 1
    gk = canonical_block(named[1], weight.shape[1], formats.SMALLEST_GROUP) if is_per_row else None
    if gk is None:
        raise ValueError(
            f"input_block_size is {tuple(named)}; expected (1, gk) with gk a power of two from 16 "
            "up, (1, -1) or (-1, -1)"
        )
    return 1, gk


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
    if name == "input_scale" or (name == "outer_scale" and given.ndim == 0):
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
    """Keeps a preshuffled `QuantWeight` in buffers, where PyTorch can move and export it."""

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor | None
    outer_scale: Tensor | None
    input_scale: Tensor | None
    input_order: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        weight: QuantWeight,
        bias: Tensor | None,
        *,
        activations: Activations,
        input_block_size: Sequence[int] | None,
        input_scale_dtype: torch.dtype,
        input_scale: Tensor | None,
        batch_invariant: bool,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight_format, self.block_size = weight.format, weight.block_size
        self.activations, self._batch_invariant = activations, bool(batch_invariant)
        is_static = input_scale is not None
        self.input_block_size = _checked_input_blocks(weight, input_block_size, is_static)
        is_e8m0 = input_scale_dtype in E8M0_DTYPES
        self.input_scale_dtype = torch.uint8 if is_e8m0 else input_scale_dtype
        tensors = {name: getattr(weight, field) for name, field in WEIGHT_BUFFERS.items()}
        tensors |= {"input_scale": input_scale, "bias": bias}
        # Absent ones go last, or torch.export miscounts the buffers of a root module.
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1] is None):
            if tensor is not None and name != "weight":
                tensor = tensor.detach().to(weight.elements.device, copy=True).contiguous()
            self.register_buffer(name, tensor)
        self._stored_scale_dtype = weight.scale.dtype
        self._is_converted = False
        self._match_device()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of version 0.1.0 lack these two.
        super().__setstate__({"_batch_invariant": False} | state)
        self._buffers.setdefault("outer_scale", None)
        self._plan_calls()

    @property
    def batch_invariant(self) -> bool:
        return self._batch_invariant

    @batch_invariant.setter
    def batch_invariant(self, value: bool) -> None:
        self._batch_invariant = bool(value)
        self._plan_calls()

    def _plan_calls(self) -> None:
        """Works out all that does not change from call to call."""
        # One scale for the whole input would tie a row's result to the other rows.
        rows, input_group = self.input_block_size
        self._input_blocks = 1 if self.batch_invariant else rows, input_group
        self._gemm_options = gemm_keywords(self._weight_from(self._buffers.get))
        self._gemm_options["batch_invariant"] = self.batch_invariant
        gn, gk = self.block_size
        self._common_group: int | None = None
        if not _op_reads_input_groups(self.in_features, input_group, gk):
            self._common_group = input_group if gk == -1 else min(gk, input_group)
            self._gemm_options["block_size"] = (gn, self._common_group)
        self._input_scale_name = name_of(self.input_scale_dtype)

    def _weight_from(self, buffer: Callable[[str], Any]) -> QuantWeight:
        return QuantWeight(
            shape=(self.out_features, self.in_features),
            format=self.weight_format,
            block_size=self.block_size,
            **{field: buffer(name) for name, field in WEIGHT_BUFFERS.items()},
        )

    def quantized_weight(self) -> QuantWeight:
        """The weight, preshuffled and the same on every device. It may share the layer's memory."""
        return self._weight_from(self._portable)

    def _settings(self) -> dict[str, Any]:
        """The keywords that would construct a layer which treats its input alike."""
        return {
            "activations": self.activations,
            "input_block_size": None if self.activations == "none" else self.input_block_size,
            "input_scale_dtype": self.input_scale_dtype,
            "input_scale": self._portable("input_scale"),
            "batch_invariant": self.batch_invariant,
        }

    def _shares_one_input_scale(self) -> bool:
        """Such a scale makes a row's result depend on the other rows."""
        is_computed = self.activations != "none" and self.input_scale is None
        return is_computed and self._input_blocks[0] == -1

    def _input_scales_for(self, largest: Tensor) -> Tensor:
        """The scales of input groups whose largest magnitudes are `[..., groups]`."""
        if self._shares_one_input_scale():
            # A row of NaN, such as padding, keeps it to itself.
            is_finite = largest.isfinite()
            largest = largest.where(is_finite, 0).amax().where(is_finite, largest)
        # A pair of a group's largest magnitude gets the scale that the whole group would.
        scale: Any = self._quantize_input(torch.stack((largest, largest), -1), (1, -1), None)[1]
        return scale.squeeze(-1)

    def _quantize_input(
        self, x: Tensor, block_size: tuple[int, int], scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self._input_format == "none":
            if x.dtype not in FLOAT_DTYPES:
                raise RuntimeError(f"x has dtype {x.dtype}; expected bfloat16, float16 or float32")
            return (x.bfloat16() if x.dtype == torch.float32 else x), None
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
        given = {"bias": tensors["bias"], "b_zero": b_zero, "outer_scale": tensors["outer_scale"]}
        options = options | {name: tensor for name, tensor in given.items() if tensor is not None}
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
        self._input_format: str = self.activations
        if self.activations == "fp8":
            # A static scale is meant for OCP's range, unless it was doubled with the weight's.
            is_fnuz = is_fnuz and (convert or self.input_scale is None)
            is_fnuz = is_fnuz or self.weight_format == "float8_e4m3fnuz"
            self._input_format = "float8_e4m3fnuz" if is_fnuz else "float8_e4m3fn"
        self._plan_calls()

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

    def _portable(self, name: str) -> Tensor | None:
        """A buffer as it would be on any device but gfx942."""
        tensor = self._buffers[name]
        return self._to_ocp(name, tensor) if self._is_converted and tensor is not None else tensor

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

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[prefix + "weight"] = plain(self.quantized_weight()).elements
        for name in self._buffers:
            if name != "weight" and (tensor := self._portable(name)) is not None:
                destination[prefix + name] = tensor.detach()
        # The bytes of INT4 and FP4 look alike.
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["weight_format"] = self.weight_format
        for guard in STATE_GUARDS:
            guard(self, destination, prefix)

    @property
    def _tied_weights_keys(self) -> dict[str, str]:
        """All that Transformers asks of a layer if it saves a state which was taken earlier."""
        for guard in STATE_GUARDS:
            guard(self, {}, "a layer.")
        return {}

    def _misreading(self, state: dict[str, Any], prefix: str, format: str | None) -> str | None:
        """Why the layer would take a state of the right shapes for other values, if it would."""
        scale = state.get(prefix + "weight_scale")
        if self.weight_format == "int4" and getattr(scale, "dtype", None) in E8M0_DTYPES:
            format = "fp4"
        if {format, self.weight_format} == {"int4", "fp4"} and prefix + "weight" in state:
            return f"{prefix}weight is {format}; expected {self.weight_format}"
        for name in WEIGHT_BUFFERS:
            if prefix + name in state and self._buffers[name] is None:
                return f"{prefix}{name} is part of the weight; expected a layer that has one"
        return None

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
        if problem := self._misreading(state, prefix, local_metadata.get("weight_format")):
            error_msgs.append(problem)
            return
        for name, held in self._buffers.items():
            given = state.get(prefix + name)
            if held is None or not isinstance(given, Tensor):
                continue
            shape, dtype = tuple(held.shape), held.dtype
            if name == "weight":
                shape = (*held.shape[:-4], *self._weight_from(self._buffers.get).stored_shape)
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
