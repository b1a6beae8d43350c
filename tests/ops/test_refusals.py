"""A bad call raises RuntimeError, and says which argument, what came and what was expected."""

import pytest
import torch
from problems import ROW, Case, grouped_quant_gemm, quant_gemm, quant_gemm_list, quant_gemm_out
from torch import bfloat16, float32, float64, int8, int32, uint8

import torch_ck

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu


class Zeros:
    """A tensor to be made on the test's device. It takes no memory, whatever its shape."""

    def __init__(self, *shape, dtype=float32):
        self.shape, self.dtype = shape, dtype

    def on(self, device):
        element = torch.zeros(self.dtype.itemsize, dtype=uint8, device=device).view(self.dtype)
        return element.view(()).expand(self.shape)


def made(arguments, device):
    return {k: v.on(device) if isinstance(v, Zeros) else v for k, v in arguments.items()}


def assert_refused(call, words):
    with pytest.raises(RuntimeError) as refusal:
        call()
    message = str(refusal.value)
    assert all(word in message for word in [*words, "expected"]), message


GEMM = {
    "a": Zeros(4, 384, dtype=E4M3),
    "b": Zeros(256, 384, dtype=E4M3),
    "a_scale": Zeros(4, 3),
    "b_scale": Zeros(2, 3),
}
INT4 = {"b": Zeros(256, 192, dtype=uint8), "b_scale": Zeros(256, 3)}
TILES = {"b": Zeros(16, 24, 16, 16, dtype=E4M3)}
UNSCALED = {"a_scale": None, "b_scale": None}

GEMM_REFUSALS = {
    "a float32": ({"a": Zeros(4, 384)}, ["a has", "float32"]),
    "a int32": ({"a": Zeros(4, 384, dtype=int32)}, ["a has", "int32"]),
    "a e8m0": ({"a": Zeros(4, 384, dtype=E8M0)}, ["a has", "e8m0"]),
    "a scalar": ({"a": Zeros(dtype=E4M3)}, ["a has", "[]"]),
    "b float64": ({"b": Zeros(256, 384, dtype=float64)}, ["b has", "float64"]),
    "b transposed": ({"b": Zeros(384, 256, dtype=E4M3)}, ["b has", "[384, 256]"]),
    "b vector": ({"b": Zeros(384, dtype=E4M3)}, ["b has", "[384]"]),
    "b rank 3": ({"b": Zeros(2, 128, 384, dtype=E4M3)}, ["b has", "[2, 128, 384]"]),
    "b unpacked": ({"b": Zeros(256, 384, dtype=uint8)}, ["b has", "192"]),
    "odd k": (INT4 | {"a": Zeros(4, 385, dtype=E4M3)}, ["385", "even"]),
    "other tiles": ({"b": Zeros(16, 48, 16, 8, dtype=E4M3)}, ["b has", "torch_ck.layouts"]),
    "tiles of other k": ({"b": Zeros(16, 23, 16, 16, dtype=E4M3)}, ["b has", "24"]),
    "16-bit tiles": ({"b": Zeros(16, 24, 16, 16, dtype=bfloat16)}, ["b ", "bfloat16"]),
    "three repeats": ({"b": Zeros(2, 3, 2, 24, 16, 16, dtype=E4M3)}, ["b has"]),
    "run of 512": ({"b": Zeros(1, 8, 4, 24, 16, 16, dtype=E4M3)}, ["b has"]),
    "n of plain": ({"n": 250}, ["n is", "250", "256"]),
    "n too large": (TILES | {"n": 257}, ["n is", "257", "256"]),
    "n too small": (TILES | {"n": 240}, ["n is", "240", "241"]),
    "n negative": (TILES | {"n": -1}, ["n is", "-1"]),
    "m too large": (UNSCALED | {"a": Zeros(2**16, 2**15, 384, dtype=E4M3)}, ["M", "2147483648"]),
    "n beyond int": (UNSCALED | {"b": Zeros(2**31, 384, dtype=E4M3)}, ["N", "2147483648"]),
    "k too large": (
        UNSCALED | {"a": Zeros(1, 2**31, dtype=E4M3), "b": Zeros(1, 2**31, dtype=E4M3)},
        ["K", "2147483648"],
    ),
    "a_scale float64": ({"a_scale": Zeros(4, 3, dtype=float64)}, ["a_scale", "float64"]),
    "b_scale int8": ({"b_scale": Zeros(2, 3, dtype=int8)}, ["b_scale", "int8"]),
    "a_scale transposed": ({"a_scale": Zeros(3, 4)}, ["a_scale", "[3, 4]", "[4, 3]", "block_size"]),
    "a_scale groups": ({"a_scale": Zeros(4, 5)}, ["a_scale", "[4, 5]", "block_size"]),
    "a_scale groups of 8": ({"a_scale": Zeros(4, 48)}, ["a_scale", "[4, 48]"]),
    "a_scale groups of 96": ({"a_scale": Zeros(4, 4)}, ["a_scale", "[4, 4]"]),
    "a_scale unnamed 256": ({"a_scale": Zeros(4, 2)}, ["a_scale", "block_size"]),
    "a_scale empty": ({"a_scale": Zeros(0)}, ["a_scale", "[0]"]),
    "b_scale transposed": ({"b_scale": Zeros(3, 2)}, ["b_scale", "[3, 2]", "[2, 3]", "block_size"]),
    "b_scale unnamed 64": ({"b_scale": Zeros(4, 6)}, ["b_scale", "[4, 6]", "block_size"]),
    "b_scale as a row": ({"b_scale": Zeros(1, 256)}, ["b_scale", "[1, 256]"]),
    "b_scale short": ({"b_scale": Zeros(255)}, ["b_scale", "[255]", "256"]),
    "b_scale rank 4": ({"b_scale": Zeros(1, 1, 2, 3)}, ["b_scale", "[1, 1, 2, 3]"]),
    "block_size mismatch": ({"block_size": (64, 128)}, ["b_scale", "[2, 3]", "[4, 3]"]),
    "block_size short": ({"block_size": (128,)}, ["block_size", "[128]"]),
    "block_size long": ({"block_size": (1, 128, 128)}, ["block_size", "[1, 128, 128]"]),
    "gn zero": ({"block_size": (0, 128)}, ["block_size", "[0, 128]"]),
    "gn 192": ({"block_size": (192, 128)}, ["block_size", "192"]),
    "gk 8": ({"block_size": (128, 8)}, ["block_size", "16"]),
    "gk -2": ({"block_size": (128, -2)}, ["block_size", "-2"]),
    "bias short": ({"bias": Zeros(255)}, ["bias", "[255]", "[256]"]),
    "bias matrix": ({"bias": Zeros(1, 256)}, ["bias", "[1, 256]", "[256]"]),
    "bias fp8": ({"bias": Zeros(256, dtype=E4M3)}, ["bias", "float8_e4m3fn"]),
    "zeros with fp8": ({"b_zero": Zeros(2, 3, dtype=uint8)}, ["b_zero", "INT4"]),
    "zeros with fp4": (
        INT4 | {"b_zero": Zeros(256, 3, dtype=uint8), "b_format": "fp4"},
        ["b_zero", "INT4"],
    ),
    "zeros int8": (INT4 | {"b_zero": Zeros(256, 3, dtype=int8)}, ["b_zero", "int8", "uint8"]),
    "zeros shape": (INT4 | {"b_zero": Zeros(256, 1, dtype=uint8)}, ["b_zero", "[256, 3]"]),
    "zeros alone": (INT4 | {"b_scale": None, "b_zero": Zeros(256, 3, dtype=uint8)}, ["b_zero"]),
    "split_k zero": ({"split_k": 0}, ["split_k", "1 to 3"]),
    "split_k negative": ({"split_k": -1}, ["split_k", "-1", "1 to 3"]),
    "split_k empty slice": ({"split_k": 4}, ["split_k", "4", "1 to 3"]),
    "split_k wraps": ({"split_k": 2**32 + 1}, ["split_k", "1 to 3"]),
    "b_format unknown": (INT4 | {"b_format": "nf4"}, ["b_format", "nf4", "int4", "fp4"]),
    "a_format on fp8": ({"a_format": "int4"}, ["a_format", "float8_e4m3fn", "uint8"]),
    "int4 on fp4 dtype": (
        INT4 | {"b": Zeros(256, 192, dtype=torch.float4_e2m1fn_x2), "b_format": "int4"},
        ["b_format", "float4_e2m1fn_x2"],
    ),
}


def test_the_calls_that_are_spoiled_below_are_good(device):
    for changes in ({}, INT4, TILES, UNSCALED):
        assert quant_gemm(**made(GEMM | changes, device)).shape == (4, 256)


@pytest.mark.parametrize(("changes", "words"), GEMM_REFUSALS.values(), ids=GEMM_REFUSALS)
def test_gemm_refusal(device, changes, words):
    call = made(GEMM | changes, device)
    out = torch.ones(4, 256, device=device)
    assert_refused(lambda: quant_gemm(**call), words)
    assert_refused(lambda: quant_gemm_out(out, **call), words)
    assert (out == 1).all()


def as_list(call, length):
    shared = ("block_size", "a_format", "b_format")
    return {k: v if v is None or k in shared else [v] * length for k, v in call.items()}


@pytest.mark.parametrize(("changes", "words"), GEMM_REFUSALS.values(), ids=GEMM_REFUSALS)
def test_list_refuses_what_the_dense_op_does(device, changes, words):
    call = as_list(made(GEMM | changes, device), 2)
    assert_refused(lambda: quant_gemm_list(**call), [*words, "problem 0"])


@pytest.mark.parametrize("name", ["b", "a_scale", "b_scale", "bias", "b_zero", "n", "split_k"])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_lists_of_other_lengths(device, name, length):
    extras = {"bias": Zeros(256), "b_zero": Zeros(256, 3, dtype=uint8), "n": 256, "split_k": 2}
    single = made(GEMM | INT4 | extras, device)
    call = as_list(single, 2) | {name: [single[name]] * length}
    assert_refused(lambda: quant_gemm_list(**call), [f"{name} has {length} entries", "2"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"a": Zeros(4, 384, dtype=int8)}, ["a has", "int8", "a[0]"]),
        ({"b_scale": Zeros(256, 3, dtype=uint8)}, ["b has", "format", "b[0]"]),
        ({"b_scale": Zeros(3, 2)}, ["b_scale", "[3, 2]"]),
    ],
)
def test_list_names_the_problem(device, changes, words):
    first, second = made(GEMM | INT4, device), made(GEMM | INT4 | changes, device)
    call = {name: [first[name], second[name]] for name in first}
    assert_refused(lambda: quant_gemm_list(**call), [*words, "problem 1"])


GROUPED = GEMM | {
    "b": Zeros(5, 256, 384, dtype=E4M3),
    "b_scale": Zeros(5, 2, 3),
    "offsets": Zeros(5, dtype=int32),
}
GROUPED_INT4 = {"b": Zeros(5, 256, 192, dtype=uint8), "b_scale": Zeros(5, 256, 3)}

GROUPED_REFUSALS = {
    "a rank 3": ({"a": Zeros(2, 2, 384, dtype=E4M3)}, ["a has", "[2, 2, 384]", "[T, K]"]),
    "a float32": ({"a": Zeros(4, 384)}, ["a has", "float32"]),
    "b of one expert": ({"b": GEMM["b"]}, ["b has", "[256, 384]", "[E, N, K]"]),
    "tiles of one expert": (TILES, ["b has", "[16, 24, 16, 16]", "[E, N, K]"]),
    "b transposed": ({"b": Zeros(5, 384, 256, dtype=E4M3)}, ["b has", "[384, 256]", "axis E"]),
    "other tiles": ({"b": Zeros(5, 16, 48, 16, 8, dtype=E4M3)}, ["b has", "torch_ck.layouts"]),
    "too many experts": (
        UNSCALED | {"b": Zeros(2**31, 256, 384, dtype=E4M3)},
        ["E is", "2147483648"],
    ),
    "offsets int64": ({"offsets": Zeros(5, dtype=torch.int64)}, ["offsets", "int64", "int32"]),
    "offsets from zero": ({"offsets": Zeros(6, dtype=int32)}, ["offsets", "[6]", "[5]"]),
    "offsets scalar": ({"offsets": Zeros(dtype=int32)}, ["offsets", "[]", "[5]"]),
    "a_scale vector": ({"a_scale": Zeros(4)}, ["a_scale", "[4]", "[4, "]),
    "a_scale for experts": ({"a_scale": Zeros(5, 1)}, ["a_scale", "[5, 1]", "[4, 1]"]),
    "a_scale shuffled": ({"a_scale": Zeros(3, 4, 1)}, ["a_scale", "[3, 4, 1]", "shuffled"]),
    "b_scale single": ({"b_scale": Zeros(1)}, ["b_scale", "[1]", "[5]"]),
    "b_scale rank 2": ({"b_scale": Zeros(5, 256)}, ["b_scale", "[5, 256]", "[5, blocks"]),
    "b_scale shuffled": ({"b_scale": Zeros(5, 3, 2, 1)}, ["b_scale", "shuffled"]),
    "b_scale of 4 experts": ({"b_scale": Zeros(4, 2, 3)}, ["b_scale", "[4, 2, 3]", "[5, "]),
    "b_scale transposed": ({"b_scale": Zeros(5, 3, 2)}, ["b_scale", "[2, 3]", "block_size"]),
    "bias shared": ({"bias": Zeros(256)}, ["bias", "[256]", "[5, N]"]),
    "bias of 4 experts": ({"bias": Zeros(4, 256)}, ["bias", "[4, 256]", "[5, N]"]),
    "bias short": ({"bias": Zeros(5, 255)}, ["bias", "[255]", "[256]"]),
    "zeros with fp8": ({"b_zero": Zeros(5, 2, 3, dtype=uint8)}, ["b_zero", "INT4"]),
    "zeros of 4 experts": (
        GROUPED_INT4 | {"b_zero": Zeros(4, 256, 3, dtype=uint8)},
        ["b_zero", "[4, 256, 3]"],
    ),
    "zeros shape": (GROUPED_INT4 | {"b_zero": Zeros(5, dtype=uint8)}, ["b_zero", "[256, 3]"]),
    "n of plain": ({"n": 250}, ["n is", "250", "256"]),
    "split_k zero": ({"split_k": 0}, ["split_k", "1 to 3"]),
    "split_k negative": ({"split_k": -1}, ["split_k", "1 to 3"]),
    "split_k empty slice": ({"split_k": 4}, ["split_k", "1 to 3"]),
    "out_dtype": ({"out_dtype": float64}, ["out_dtype", "float64"]),
}


def test_the_grouped_calls_that_are_spoiled_below_are_good(device):
    for changes in ({}, GROUPED_INT4, UNSCALED):
        assert grouped_quant_gemm(**made(GROUPED | changes, device)).shape == (4, 256)


@pytest.mark.parametrize(("changes", "words"), GROUPED_REFUSALS.values(), ids=GROUPED_REFUSALS)
def test_grouped_refusal(device, changes, words):
    assert_refused(lambda: grouped_quant_gemm(**made(GROUPED | changes, device)), words)


def test_offsets_past_no_rows_at_all():
    call = made(GROUPED | UNSCALED | {"a": Zeros(0, 384, dtype=E4M3)}, "cpu")
    call["offsets"] = call["offsets"] + 1
    assert_refused(lambda: grouped_quant_gemm(**call), ["offsets[0] is 1", "0 to 0"])


@pytest.mark.parametrize("name", ["b", "offsets", "a_scale", "b_scale"])
def test_grouped_and_list_on_mixed_devices(device, name):
    other = "cpu" if device == "cuda" else "meta"
    call = made(GROUPED, device) | made({name: GROUPED[name]}, other)
    assert_refused(lambda: grouped_quant_gemm(**call), [f"{name} is on {other}", device])
    here, there = made(GEMM, device), made(GEMM, other)
    call = {key: [here[key], there[key] if name in (key, "offsets") else here[key]] for key in here}
    assert_refused(lambda: quant_gemm_list(**call), [f"is on {other}", device])


def test_empty_calls_are_validated_too(device):
    empty = {"a": Zeros(0, 384, dtype=E4M3), "a_scale": Zeros(0, 3), "b_scale": Zeros(3, 2)}
    assert_refused(lambda: quant_gemm(**made(GEMM | empty, device)), ["b_scale"])


@pytest.mark.parametrize("dtype", [float64, int32, E4M3], ids=str)
def test_output_dtype(device, dtype):
    call, name = made(GEMM, device), str(dtype).removeprefix("torch.")
    assert_refused(lambda: quant_gemm(**call, out_dtype=dtype), ["out_dtype", name])
    out = torch.empty(4, 256, dtype=dtype, device=device)
    assert_refused(lambda: quant_gemm_out(out, **call), ["out has", name])


@pytest.mark.parametrize("shape", [(4, 255), (256, 4), (1024,), (1, 4, 256)], ids=str)
def test_out_shape(device, shape):
    out = torch.empty(shape, device=device)
    words = ["out has", str(list(shape)), "[4, 256]"]
    assert_refused(lambda: quant_gemm_out(out, **made(GEMM, device)), words)


@pytest.mark.parametrize("strides", [(0, 1), (256, 0), (255, 1), (1, 2)], ids=str)
def test_out_that_overlaps_itself(device, strides):
    out = torch.empty(2048, device=device).as_strided((4, 256), strides)
    assert_refused(lambda: quant_gemm_out(out, **made(GEMM, device)), ["out overlaps itself"])


@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias", "b_zero"])
def test_out_that_overlaps_an_input(device, name):
    extras = {"bias": Zeros(256), "b_zero": Zeros(256, 3, dtype=uint8)}
    call = made(GEMM | INT4 | extras, device)
    buffer = torch.zeros(2**16, device=device)
    out = buffer[:1024].view(4, 256)
    shape, dtype = call[name].shape, call[name].dtype
    call[name] = buffer[1023:].view(dtype)[: shape.numel()].view(shape)
    assert_refused(lambda: quant_gemm_out(out, **call), [f"out overlaps {name}"])
    call[name] = buffer[1024:].view(dtype)[: shape.numel()].view(shape)
    quant_gemm_out(out, **call)


@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias", "out"])
def test_mixed_devices(cuda, name):
    call = made(GEMM | {"bias": Zeros(256)}, cuda) | {"out": torch.empty(4, 256, device=cuda)}
    call[name] = call[name].cpu()
    assert_refused(lambda: quant_gemm_out(**call), [name, "cpu", "cuda"])


def test_weight_with_aiters_mark(device):
    call = made(GEMM, device)
    call["b"].is_shuffled = True
    with pytest.raises((RuntimeError, ValueError), match="from_aiter"):
        torch_ck.quant_gemm(**call)
    with pytest.raises(RuntimeError, match="from_aiter"):
        torch_ck.quant_gemm_list(**as_list(call, 1))
    call = made(GROUPED, device)
    call["b"].is_shuffled = True
    with pytest.raises(RuntimeError, match="from_aiter"):
        torch_ck.grouped_quant_gemm(**call)


QUANTIZE_REFUSALS = {
    "x float64": ({"x": Zeros(4, 256, dtype=float64)}, ["x has", "float64"]),
    "x fp8": ({"x": Zeros(4, 256, dtype=E4M3)}, ["x has", "float8_e4m3fn"]),
    "x scalar": ({"x": Zeros()}, ["x has", "[]"]),
    "dtype 16-bit": ({"dtype": "bfloat16"}, ["dtype", "bfloat16"]),
    "dtype unknown": ({"dtype": "nf4"}, ["dtype", "nf4"]),
    "int4 with e8m0": ({"dtype": "int4", "scale_dtype": "float8_e8m0fnu"}, ["int4", "E8M0"]),
    "int4 given e8m0": ({"dtype": "int4", "scale": Zeros(4, 2, dtype=uint8)}, ["int4", "E8M0"]),
    "odd k": ({"x": Zeros(4, 255), "dtype": "fp4"}, ["255", "even"]),
    "scale_dtype int8": ({"scale_dtype": "int8"}, ["scale_dtype", "int8"]),
    "scale_dtype unknown": ({"scale_dtype": "real"}, ["scale_dtype", "real"]),
    "gk 100": ({"block_size": (1, 100)}, ["block_size", "100"]),
    "gn 3": ({"block_size": (3, 128)}, ["block_size", "3"]),
    "block_size short": ({"block_size": (128,)}, ["block_size", "[128]"]),
    "scale shape": ({"scale": Zeros(2, 4)}, ["scale has", "[2, 4]", "[4, 2]"]),
    "scale float64": ({"scale": Zeros(4, 2, dtype=float64)}, ["scale has", "float64"]),
}


@pytest.mark.parametrize(("changes", "words"), QUANTIZE_REFUSALS.values(), ids=QUANTIZE_REFUSALS)
def test_quantize_refusal(device, changes, words):
    call = made({"x": Zeros(4, 256)} | changes, device)
    assert_refused(lambda: torch.ops.ck.quantize(**call), words)


def test_row_scales_of_scaled_mm_are_not_read_as_blocks(device):
    problem = Case(n=4, k=512, a_block=ROW, b_block=ROW).build(device)
    with pytest.raises(RuntimeError, match=r"shape \[1, 4\], which could be.*expected \[4, 1\]"):
        problem.run(b_scale=problem.b_scale.T)
    Case(n=4, k=512, a_block=ROW).build(device).check(block_size=(128, 128))
    Case(n=4, k=512).check(device)


@pytest.mark.parametrize(
    ("experts", "case"),
    [
        (4, Case(k=512, a_block=ROW, b_block=ROW)),
        (8, Case(k=512, a="bf16", a_block=None, b_block=ROW)),
        (4, Case(k=4096, a="bf16", b="int4", a_block=None, b_block=(1, 128))),
    ],
)
def test_a_stack_of_scales_is_not_read_as_shuffled_ones(experts, case, device):
    problem = case.build(device)
    with pytest.raises(RuntimeError, match="like the scales of a stack of experts"):
        problem.run(b_scale=torch.stack([problem.b_scale] * experts))


@pytest.mark.parametrize("name", ["a", "b", "a_scale", "b_scale", "bias"])
@pytest.mark.parametrize("kept_bytes", [0, 4])
def test_a_shrunken_storage_is_refused(name, kept_bytes, device):
    problem = Case(bias="fp32").build(device)
    getattr(problem, name).untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match=f"{name} has a storage of {kept_bytes} bytes"):
        problem.run()
