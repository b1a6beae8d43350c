"""quant_moe against float64: formats, activations, routing, and the faults of other libraries."""

import pytest
import reference
import torch
from mixtures import FP8_INPUTS, MIXTURES, Mixture
from problems import BLOCK, ROW, TENSOR, Problem, dirty_the_allocator, padded_rows, restrided
from reference import assert_same_bits

import torch_ck

# On a GPU these take the decode kernel, one short tile for each expert, and several tiles.
TOKENS = (1, 3, 40, 700)
MAIN = ("fp8-block", "int4", "mxfp4")


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("layout", ["plain", "preshuffled"])
def test_formats(name, layout, device):
    for tokens in TOKENS:
        MIXTURES[name].but(tokens=tokens).with_weights(layout=layout).check(device)


@pytest.mark.parametrize("name", [*MAIN, "int4-fp16-zeros", "nvfp4", "int8-row"])
@pytest.mark.parametrize(("hidden", "inner"), [(320, 704), (2880, 96), (136, 72), (70, 34)])
def test_sizes_need_no_padding(name, hidden, inner, device):
    case = MIXTURES[name].but(hidden=hidden, inner=inner, experts=4).with_weights(bias="bf16")
    for tokens, layout in ((2, "preshuffled"), (90, "preshuffled"), (1, "plain"), (50, "plain")):
        case.but(tokens=tokens).with_weights(layout=layout).check(device)


@pytest.mark.parametrize("name", MAIN)
def test_every_count_of_an_experts_rows(name, device):
    counts = [*range(1, 130, 16), 16, 112, 128, 200, 257]
    problem = MIXTURES[name].but(tokens=sum(counts), experts=len(counts), choices=1).build(device)
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    problem.expert_ids = ids[torch.randperm(len(ids)), None].to(device)
    problem.verify(problem.run())


@pytest.mark.parametrize("name", ["int4", "int4-fp16-zeros"])
def test_short_groups_in_rows_of_one_k_block(name, device):
    case = MIXTURES[name].but(hidden=128, inner=96).with_weights(b_block=(1, 32))
    for tokens in (1, 40):
        case.but(tokens=tokens).check(device)


@pytest.mark.parametrize("name", ["fp8-row", "int8-row"])
def test_8_bit_inputs_by_row_and_by_group(name, device):
    case = MIXTURES[name].but(hidden=272, inner=208, experts=3).with_weights(bias="fp32")
    grouped = case.but(inputs=(case.inputs[0], 128, "fp32")).with_weights(b_block=BLOCK)
    for tokens in (20, 170):
        grouped.but(tokens=tokens).check(device)
        case.but(tokens=tokens, static=3).check(device)
        case.but(tokens=tokens).with_options(weights_on_input=True).check(device)


def test_a_long_k_and_permute_n(device):
    for name in ("fp8-block", "fp8-row", "nvfp4"):
        MIXTURES[name].but(tokens=2, experts=2, hidden=16384 + 512, inner=64).check(device)
    for tokens in (1, 40):
        MIXTURES["int4"].but(tokens=tokens).with_weights(layout=(2, 4)).check(device)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu2"},
        {"limit": 0.5},
        {"limit": 0.75, "alpha": 1.702, "up_offset": 1.0, "interleaved": True},
        {"weights_on_input": True},
    ],
    ids=str,
)
def test_activations(name, options, device):
    case = MIXTURES[name].with_options(**options).with_weights(bias="fp32", outer=TENSOR)
    for tokens in (2, 150):
        case.but(tokens=tokens).check(device)
        if "interleaved" not in options:
            case.but(tokens=tokens, gated=False).check(device)


@pytest.mark.parametrize("name", ["fp8-row", "int8-row"])
@pytest.mark.parametrize("scales", [1, 6])
def test_static_input_scales(name, scales, device):
    for tokens in (2, 60):
        MIXTURES[name].but(tokens=tokens, static=scales).check(device)


@pytest.mark.parametrize(
    "inputs",
    [("e4m3", 128, "e8m0"), ("e4m3", 64, "fp32"), ("e5m2", 512, "bf16"), ("int8", 16, "fp32")],
)
@pytest.mark.parametrize("name", ["fp8-block", "int4", "mxfp4"])
def test_other_input_groups(name, inputs, device):
    for tokens in (2, 60):
        MIXTURES[name].but(tokens=tokens, hidden=1152, inputs=inputs).check(device)


@pytest.mark.parametrize("name", [*MAIN, "w8-fp8", "nvfp4", "int4-fp16-zeros"])
@pytest.mark.parametrize("tokens", [2, 300])
def test_integer_weights_leave_only_rounding(name, tokens, device):
    """The first product is then exact, so the second gets just what the reference gives it."""
    case = MIXTURES[name].but(tokens=tokens, hidden=384, inner=256).with_options(activation="relu2")
    problem = case.build(device)
    for product in problem.products.values():
        integers = Problem(product.case.but(data="integer"), device, (case.experts,))
        vars(product).update(vars(integers))
    # One element of 1/8 in each token keeps the first product's sums short enough for any input.
    columns = torch.arange(tokens, device=device) * 37 % case.hidden
    problem.x = torch.nn.functional.one_hot(columns, case.hidden).to(problem.x.dtype) / 8
    problem.expert_weights = torch.full_like(problem.expert_weights, 0.5)
    if case.inputs:
        problem.case = case.but(inputs=("e4m3", 128, "e8m0"))
    expected, rss = problem.expected()
    out = problem.run(out=torch.empty(problem.x.shape, device=device))
    # An expert's output may be rounded to x's dtype, and FP8 tensor cores truncate as they add.
    bound = (2**-7 if case.inputs else torch.finfo(problem.x.dtype).eps) * rss
    reference.assert_everywhere((out - expected).abs() <= bound, out, expected, "are off")


@pytest.mark.parametrize("name", MIXTURES)
def test_no_path_drops_the_clamp(name, device):
    for tokens in (1, 17, 513):
        case = MIXTURES[name].but(tokens=tokens).with_weights(bias="fp32").with_options(limit=10.0)
        problem = case.build(device)
        problem.products["in"].bias.fill_(20)
        problem.expert_weights /= 16  # keeps the result within float16
        problem.verify(problem.run())


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("tokens", [1, 2, 130])
def test_a_repeated_id_counts_each_time(name, tokens, device):
    problem = MIXTURES[name].but(tokens=tokens, experts=4, choices=4).build(device)
    problem.expert_ids.zero_()
    problem.verify(problem.run())


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("tokens", [3, 130])
def test_a_nan_stays_in_its_token(name, tokens, device):
    case = MIXTURES[name].but(tokens=tokens, experts=4, choices=4, static=int(name == "int8-row"))
    problem = case.build(device)
    problem.expert_ids[-2:] = 2
    clean = problem.run()
    problem.x[-2:, 7] = torch.nan
    out = problem.run()
    assert_same_bits(out[:-2], clean[:-2])
    assert out[-2:].isnan().all()


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("repeats", [1, 30])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_without_an_expert_add_nothing(name, repeats, dtype, device):
    local = torch.tensor([-1, -1, 0, 1], dtype=dtype, device=device)
    case = MIXTURES[name].but(tokens=5 * repeats, experts=10).with_weights(bias="fp32")
    problem = case.with_options(expert_map=local).build(device)
    huge = 2**32 + 2 if dtype == torch.int64 else 2**31 - 1
    ids = [[2, -1], [-1, -1], [0, 1], [3, 4], [huge, -huge]] * repeats
    problem.expert_ids = torch.tensor(ids, dtype=dtype, device=device)
    problem.expert_weights[(problem.expert_ids < 2) | (problem.expert_ids > 3)] = torch.nan
    out = problem.run()
    problem.verify(out)
    assert (out[[1, 2, 4]] == 0).all()
    problem.options.clear()
    problem.expert_ids = problem.expert_ids.where(problem.expert_weights.isfinite(), 10)
    problem.verify(problem.run())
    assert (problem.run(expert_ids=torch.full_like(problem.expert_ids, -1)) == 0).all()


@pytest.mark.parametrize("name", [*MAIN, "fp8-row"])
@pytest.mark.parametrize("tokens", [2, 8, 200])
def test_bits_repeat_whatever_memory_held(name, tokens, device):
    problem = MIXTURES[name].but(tokens=tokens, experts=8, hidden=320, inner=96).build(device)
    first = problem.run()
    for value in (0, torch.nan, 3e38):
        recycled = [torch.full((2**i,), value, device=device) for i in [*range(7, 20)] * 4]
        del recycled
        assert_same_bits(problem.run(), first)


@pytest.mark.parametrize("name", [*MAIN, "int8-row"])
def test_batch_invariance(name, device):
    problem = MIXTURES[name].but(tokens=300).with_options(batch_invariant=True).build(device)
    whole = problem.run()
    for rows in (slice(7, 8), slice(100, 117), slice(200, 264)):
        part = {key: getattr(problem, key)[rows] for key in ("x", "expert_ids", "expert_weights")}
        assert_same_bits(problem.run(**part), whole[rows])


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("tokens", [2, 70])
def test_strides_dtypes_and_out(name, tokens, device):
    problem = MIXTURES[name].but(tokens=tokens).build(device)
    problem.expert_weights = problem.expert_weights.bfloat16().half().float()
    expected = problem.run()
    for x in (padded_rows(problem.x, 272, 16), padded_rows(problem.x, 259, 1)):
        assert_same_bits(problem.run(x=x), expected)
    assert_same_bits(problem.run(expert_ids=problem.expert_ids.T.contiguous().T), expected)
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        weights = problem.expert_weights.to(dtype).repeat_interleave(2, 1)[:, ::2]
        assert_same_bits(problem.run(expert_weights=weights), expected)
    out = padded_rows(torch.zeros_like(expected), 259, 1)
    assert problem.run(out=out) is out
    assert_same_bits(out.contiguous(), expected)
    assert out.as_strided((3,), (1,), 257).isnan().all()
    problem.verify(problem.run(out=torch.empty_like(expected, dtype=torch.float32)))
    with pytest.raises(RuntimeError, match="each row in one piece"):
        problem.run(out=restrided(expected, (1, tokens)))


def test_empty_calls(device):
    assert Mixture(tokens=0).build(device).run().shape == (0, 256)
    assert (Mixture(choices=0).build(device).run() == 0).all()


def test_many_experts_and_choices(device):
    case = Mixture(experts=1100, choices=70, hidden=32, inner=32, inputs=FP8_INPUTS)
    for tokens in (1, 40):
        case.but(tokens=tokens).check(device)


def test_a_graph_replays_with_new_routing(cuda):
    for name in (*MAIN, "int8-row", "w4a8"):
        for tokens in (2, 200):
            problem = MIXTURES[name].but(tokens=tokens).build(cuda)
            arguments = problem.arguments()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = torch_ck.quant_moe(**arguments)
            MIXTURES[name].but(tokens=4096).build(cuda).run()
            for _ in range(3):
                dirty_the_allocator(cuda)
                problem.expert_ids.random_(-1, 7)
                graph.replay()
                assert_same_bits(out, torch_ck.quant_moe(**arguments))
            problem.verify(out)


def launches(problem):
    arguments = problem.arguments()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch_ck.quant_moe(**arguments)
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if "torch_ck" in event.name]


@pytest.mark.parametrize("name", MIXTURES)
def test_six_launches_at_most_and_three_to_decode(name, cuda):
    # With so long a K and so few tiles, a GEMM would be split.
    case = MIXTURES[name].but(experts=4, hidden=2048, inner=2048)
    assert 0 < len(launches(case.but(tokens=1).build(cuda))) <= (6 if name == "mxfp4-a4" else 3)
    for other in (
        case.but(tokens=5),
        case.but(tokens=5).with_weights(layout=(2, 4)),
        case.but(tokens=4096).with_options(batch_invariant=True),
    ):
        assert 0 < len(launches(other.build(cuda))) <= 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["int4", "w8-fp8"])
def test_outputs_of_twice_the_scratch_take_six_launches(name, cuda):
    case = MIXTURES[name].but(tokens=8192, experts=8, choices=8, hidden=7168)
    assert len(launches(case.build(cuda))) == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, "int4-32-zeros", "w4a8", "int8-row"])
@pytest.mark.parametrize(("hidden", "inner"), [(4096, 128), (288, 2048)])
def test_offsets_past_32_bits_and_the_limit_on_scratch(name, hidden, inner, cuda):
    case = MIXTURES[name].but(tokens=52430, choices=10, experts=12, hidden=hidden, inner=inner)
    problem = case.with_weights(bias="bf16").build(cuda)
    arguments = problem.arguments()
    torch.cuda.reset_peak_memory_stats()
    out = torch_ck.quant_moe(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 512e6
    rows = torch.linspace(0, case.tokens - 1, 16, device=cuda).long()
    for key in ("x", "expert_ids", "expert_weights"):
        setattr(problem, key, getattr(problem, key)[rows])
    # Fewer tokens take another kernel, so these inputs cannot be shown. One may be off by a step.
    problem.verify_within(2**-3 if case.inputs else 2**-6, out[rows])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 200])
def test_the_last_expert_of_a_stack_past_4_gb(tokens, cuda):
    case = MIXTURES["fp8-block"].but(tokens=tokens, experts=1, choices=1, hidden=4096, inner=1024)
    problem = case.build(cuda)
    arguments = problem.arguments(expert_ids=problem.expert_ids + 519)
    for key in ("w_in", "w_out", "w_in_scale", "w_out_scale"):
        last = arguments[key]
        arguments[key] = last.new_empty((520, *last.shape[1:]))
        arguments[key][-1:] = last
    problem.verify_within(2**-3, torch_ck.quant_moe(**arguments))  # one step of e4m3


@pytest.mark.slow
def test_one_graph_serves_every_number_of_tokens(device):
    problem = MIXTURES["fp8-block"].but(tokens=40).build(device)
    compiled = torch.compile(torch_ck.quant_moe, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (40, 3, 17):
            part = {
                k: getattr(problem, k)[:tokens].clone()
                for k in ("x", "expert_ids", "expert_weights")
            }
            for tensor in part.values():
                torch._dynamo.mark_dynamic(tensor, 0)
            assert_same_bits(compiled(**problem.arguments(**part)), problem.run(**part))


REFUSALS = [
    (lambda a: {"x": a["x"].float()}, r"x has dtype float32.*bfloat16 or float16"),
    (lambda a: {"x": a["x"][:, :128]}, r"K = 128.*b is w_in"),
    (
        lambda a: {"expert_ids": a["expert_ids"][:4]},
        r"expert_ids has shape \[4, 2\]; expected \[5, k\]",
    ),
    (lambda a: {"expert_ids": a["expert_ids"].short()}, "expert_ids has dtype int16"),
    (
        lambda a: {"expert_weights": a["expert_weights"][:, :1]},
        r"expert_weights has shape \[5, 1\]",
    ),
    (lambda a: {"expert_weights": a["expert_ids"]}, "expert_weights has dtype int64"),
    (lambda a: {"w_out": a["w_out"][:5]}, "w_in has 6 experts and w_out 5"),
    (lambda a: {"w_in": a["w_in"][:, :12]}, r"expected \[E, 2I, H\] or \[E, I, H\]"),
    (lambda a: {"w_in": a["w_in"][0, 0, 0]}, r"w_in has shape \[16, 16\]"),
    (lambda a: {"w_out_scale": a["w_in_scale"][:, :7]}, r"w_out_scale has shape.*b is w_out"),
    (lambda a: {"activation": "swish"}, "activation is 'swish'"),
    (lambda a: {"activation": "gelu", "alpha": 2.0}, "alpha was given"),
    (lambda a: {"limit": 0.0}, "a limit above 0"),
    (lambda a: {"input_dtype": torch.float16}, "input_dtype is 'float16'"),
    (lambda a: {"input_dtype": torch.int8, "input_group": 48}, "input_group is 48"),
    (lambda a: {"w_in_input_scale": a["w_in_scale"]}, "expected an input_dtype too"),
    (
        lambda a: {"w_in_input_scale": a["w_in_scale"], "input_dtype": torch.int8},
        r"one element or \[6\]",
    ),
    (lambda a: {"expert_map": a["expert_ids"]}, r"expert_map has shape \[5, 2\]"),
    (lambda a: {"out": a["x"]}, "out overlaps x"),
    (lambda a: {"expert_ids": a["expert_ids"].to("meta")}, "expert_ids is on meta"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals(change, message, device):
    arguments = Mixture().with_weights(b_block=ROW).build(device).arguments()
    with pytest.raises(RuntimeError, match=message):
        torch_ck.quant_moe(**arguments | change(arguments))


@pytest.mark.parametrize("tokens", [1, 8, 200])
def test_e8m0_scales_on_both_sides_of_the_quick_conversion(tokens, device):
    problem = MIXTURES["mxfp4"].but(tokens=tokens).build(device)
    scales = problem.products["out"].b_scale
    scales.copy_(torch.randint(128, 134, scales.shape, generator=torch.Generator().manual_seed(0)))
    scales[:, :16], scales[:, 16:32] = 200, 40
    problem.verify(problem.run())
    scales[:, 77, 1] = 255
    is_finite = problem.run().isfinite()
    assert not is_finite[:, 77].any()
    assert is_finite.sum() == is_finite.numel() - tokens


def test_w_format_speaks_only_of_weights_in_bytes(device):
    problem = MIXTURES["int4"].but(tokens=3).build(device)
    problem.products["out"] = MIXTURES["w8-fp8"].but(tokens=3).build(device).products["out"]
    problem.verify(problem.run(w_format="int4"))
