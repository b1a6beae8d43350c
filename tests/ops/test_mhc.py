"""mhc_pre and mhc_post against their equations in float64, element by element."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mhc_problems import (
    check,
    expected_post,
    padded,
    post_arguments,
    pre_arguments,
    verify_post,
    verify_pre,
)
from reference import assert_exact, assert_same_bits

from torch_ck import mhc_post, mhc_pre

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [(BF16, FP32), (BF16, BF16), (FP16, FP32), (FP16, FP16)]
# The most elements of a residual in the peers' lists.
PEER_LIMITS = {"cpu": 2**22, "cuda": 2**31}


def require_memory(device, gib):
    if device == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    else:
        with open("/proc/meminfo") as lines:
            free = next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)
    if free < gib << 30:
        pytest.skip(f"needs {gib} GiB")


@pytest.mark.parametrize(("dtype", "phi_dtype"), DTYPES, ids=str)
@pytest.mark.parametrize("streams", range(2, 9))
def test_every_stream_count_and_dtype(device, streams, dtype, phi_dtype):
    for tokens, width in ((1, 2056), (29, 384), (131, 85)):
        check((tokens, streams, width), device, dtype, phi_dtype)


@settings(max_examples=60)
@given(
    leading=st.lists(st.integers(1, 13), max_size=2),
    streams=st.integers(2, 8),
    width=st.integers(1, 300) | st.integers(1, 280).map(lambda chunks: 8 * chunks),
    dtypes=st.sampled_from(DTYPES),
)
def test_random_shapes(device, leading, streams, width, dtypes):
    check((*leading, streams, width), device, *dtypes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ck_mhc", "aiter_mhc"])
def test_peers_shapes(device, peer_lists, name):
    for tokens, streams, width in peer_lists[name]["cases"]:
        shape = (tokens, streams or 4, width or 64)
        if math.prod(shape) <= PEER_LIMITS[device]:
            require_memory(device, 8 * math.prod(shape) >> 30)
            check(shape, device)


@pytest.mark.parametrize(
    "options",
    [
        {"rms_eps": 0.5},
        {"pre_eps": 0.25},
        {"sinkhorn_eps": 0.1},
        {"sinkhorn_eps": 3.0, "sinkhorn_iters": 200},
        {"rms_eps": 0.0, "pre_eps": 0.0, "sinkhorn_eps": 0.0},
        {"post_mult": 1.0},
        {"post_mult": -0.5},
        {"sinkhorn_iters": 1},
        {"sinkhorn_iters": 2},
        {"sinkhorn_iters": 1000},
    ],
    ids=str,
)
@pytest.mark.parametrize("streams", [3, 6])
def test_options(device, streams, options):
    arguments = pre_arguments((9, streams, 72), device)
    verify_pre(mhc_pre(*arguments, **options), *arguments, **options)


def test_values_worked_out_by_hand(device):
    """The mean square is 4, so each row of phi picks out half of one element."""
    residual = torch.tensor([[2.0, -2.0], [2.0, 2.0]], dtype=BF16, device=device)
    phi = torch.zeros(8, 4, device=device)
    phi[0, 0] = phi[3, 1] = phi[5, 2] = 1
    alpha = torch.tensor([3.0, 7.0, 4.0], device=device).log()
    post, comb, layer_input = mhc_pre(residual, phi, alpha, phi.new_zeros(8), sinkhorn_iters=1)
    assert layer_input.tolist() == [2.5, -0.5]
    assert post.flatten().tolist() == pytest.approx([1, 1 / 4], abs=1e-4)
    assert comb.flatten().tolist() == pytest.approx([2 / 7, 8 / 13, 5 / 7, 5 / 13], abs=1e-4)
    post, comb = phi.new_tensor([[1], [2]]), phi.new_tensor([[1, 10], [0, 3]])
    assert mhc_post(layer_input, residual, post, comb).tolist() == [[4.5, -2.5], [31, -15]]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_post_rounds_once(device, dtype):
    """Small integers make every sum exact in float32."""
    integers = [(x * 20).round() for x in post_arguments((5, 7, 1100), device, dtype)]
    assert_exact(mhc_post(*integers), expected_post(*integers))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_float32_phi_is_not_rounded_to_16_bits(device, dtype):
    """The logits are a small difference of large sums, which only phi's low bits hold."""
    residual, phi, alpha, bias = pre_arguments((20, 4, 512), device, dtype)
    residual[:, 2:] = -residual[:, :2]
    phi += 20 * phi[:, :1024].roll(1, 0).repeat(1, 2)
    verify_pre(mhc_pre(residual, phi, alpha, bias), residual, phi, alpha, bias)


@pytest.mark.parametrize(
    ("dtype", "phi_dtype", "scale", "phi_scale"),
    [
        (FP16, FP32, 2.0**-18, 1),
        (FP16, FP16, 1, 2.0**-12),
        (FP16, FP32, 2.0**12, 2.0**-40),
        (FP16, FP32, 1, 2.0**40),
        (BF16, FP32, 2.0**50, 1),
        (BF16, BF16, 2.0**-50, 1),
    ],
    ids=str,
)
def test_subnormal_float16_and_extreme_magnitudes(device, dtype, phi_dtype, scale, phi_scale):
    residual, phi, alpha, bias = pre_arguments((6, 4, 256), device, dtype, phi_dtype)
    arguments = residual * scale, phi * phi_scale, alpha / phi_scale, bias
    verify_pre(mhc_pre(*arguments, rms_eps=0.0), *arguments, rms_eps=0.0, unit=scale)


@pytest.mark.parametrize("spread", [10, 1e4])
def test_saturated_logits(device, spread):
    residual, phi, alpha, bias = pre_arguments((50, 4, 64), device)
    arguments = residual, phi, alpha, bias * spread
    verify_pre(mhc_pre(*arguments), *arguments)


def test_token_of_zeros(device):
    arguments = pre_arguments((3, 4, 128), device)
    arguments[0][1] = 0
    results = mhc_pre(*arguments)
    verify_pre(results, *arguments)
    assert not results[2][1].any()


@pytest.mark.parametrize("shape", [(0, 4, 7168), (3, 0, 2, 16), (5, 4, 0), (0, 8, 0)], ids=str)
def test_no_tokens_or_no_columns(device, shape):
    check(shape, device)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("shape", [(37, 4, 256), (37, 5, 77)], ids=str)
def test_poison_stays_in_its_token(device, shape, dtype, poison):
    arguments = pre_arguments(shape, device, dtype)
    clean = mhc_pre(*arguments)
    hit = torch.zeros(37, dtype=torch.bool, device=device)
    for token, stream, column in ((0, -1, -1), (17, 0, 0), (36, 1, 40)):
        arguments[0][token, stream, column], hit[token] = poison, True
    for result, before in zip(mhc_pre(*arguments), clean, strict=True):
        assert result[hit].isnan().all()
        assert_same_bits(result[~hit], before[~hit])

    layer_output, residual, post, comb = post_arguments(shape, device, dtype)
    layer_output[1, -1] = residual[2, -1, 0] = post[3, 1] = comb[4, 0, 2] = poison
    out = mhc_post(layer_output, residual, post, comb)
    assert torch.equal(out.isfinite(), expected_post(layer_output, residual, post, comb).isfinite())


@pytest.mark.parametrize(("row", "spoiled"), [(1, 2), (5, 0), (23, 1)])
def test_nan_in_phi_spoils_only_its_own_result(device, row, spoiled):
    arguments = pre_arguments((3, 4, 136), device)
    arguments[1][row, 136] = math.nan
    for index, result in enumerate(mhc_pre(*arguments)):
        assert result.isnan().any() == (index == spoiled)


def reversed_axes(x):
    order = range(x.ndim - 1, -1, -1)
    return x.permute(*order).contiguous().permute(*order)


LAYOUTS = {
    "aligned padding": lambda x: padded(x, before=0, after=8),
    "odd padding": lambda x: padded(x, before=0, after=3),
    "odd start": lambda x: padded(x, before=1, after=7),
    "every other element": lambda x: padded(x[..., None], before=0, after=1)[..., 0],
    "reversed axes": reversed_axes,
    "streams outermost": lambda x: (
        x.movedim(-2, 0).contiguous().movedim(0, -2) if x.ndim > 1 else x
    ),
    "leading axes that do not merge": lambda x: torch.cat([x, x], -x.ndim + (x.ndim > 1)).narrow(
        int(x.ndim > 1), 0, x.shape[int(x.ndim > 1)]
    ),
    "broadcast first axis": lambda x: x[:1].expand_as(x),
    "broadcast streams": lambda x: x[..., :1, :].expand_as(x) if x.ndim > 1 else x,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "phi_dtype"), [(264, FP32), (256, BF16), (21, FP32)], ids=str)
def test_strides_of_each_argument(device, layout, width, phi_dtype):
    shape = (3, 5, 4, width)
    calls = [
        (mhc_pre, verify_pre, pre_arguments(shape, device, BF16, phi_dtype)),
        (mhc_post, verify_post, post_arguments(shape, device)),
    ]
    for op, verify, dense in calls:
        for index in range(4):
            arguments = [LAYOUTS[layout](x) if i == index else x for i, x in enumerate(dense)]
            verify(op(*arguments), *arguments)


def test_padded_rows_are_read_in_place(cuda):
    residual, *others = pre_arguments((2048, 4, 1024), cuda)
    residual = padded(residual, before=0, after=8)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    mhc_pre(residual, *others)
    assert torch.cuda.max_memory_allocated() - held < residual.nbytes


@pytest.mark.parametrize("tokens", [1, 64, 700])
def test_same_call_gives_the_same_bits(device, tokens):
    arguments = pre_arguments((tokens, 4, 1280), device)
    first = mhc_pre(*arguments)
    for _ in range(5):
        # The next call's memory, scratch included, has just held NaN.
        [torch.full((1 << size,), math.nan, device=device) for size in range(6, 21)]
        for result, before in zip(mhc_pre(*arguments), first, strict=True):
            assert_same_bits(result, before)


def test_cpu_bits_depend_on_neither_batch_nor_threads():
    residual, *others = pre_arguments((53, 4, 1100), "cpu")
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = mhc_pre(residual, *others)
        torch.set_num_threads(1)
        for token in (0, 25, 52):
            for alone, batch in zip(mhc_pre(residual[token], *others), together, strict=True):
                assert_same_bits(alone, batch[token])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 2, 2_200_000), (4_300_000, 2, 3)], ids=str)
def test_very_wide_and_very_many(cuda, shape):
    """More slices than a block adds in one go, and more blocks than one row of a grid holds."""
    check(shape, cuda)


@pytest.mark.slow
def test_strides_past_2_to_the_32(device):
    """Only the rows themselves are touched, so on a CPU the gaps take no memory."""
    require_memory(device, 9 if device == "cuda" else 5)
    dense, *others = pre_arguments((2, 2, 136), device)
    storage = torch.empty(2**31 + 1024, dtype=BF16, device=device)
    for strides in ((2**31, 136, 1), (136, 2**31, 1)):
        residual = storage.as_strided(dense.shape, strides).copy_(dense)
        post, comb, layer_input = results = mhc_pre(residual, *others)
        verify_pre(results, dense, *others)
        verify_post(mhc_post(layer_input, residual, post, comb), layer_input, dense, post, comb)


@pytest.mark.slow
def test_results_past_2_to_the_31_elements(cuda):
    require_memory(cuda, 24)
    residual, *others = pre_arguments((2**19 + 3, 2, 4096), cuda)
    results = mhc_pre(residual, *others)
    post, comb, layer_input = results
    out = mhc_post(layer_input, residual, post, comb)
    for tokens in (torch.arange(0, len(residual), 997), slice(-9, None)):
        verify_pre([x[tokens] for x in results], residual[tokens], *others)
        verify_post(*(x[tokens] for x in (out, layer_input, residual, post, comb)))
