"""Seeded random calls, over everything at once."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from problems import BLOCK, GROUP, LAYOUTS, ROW, STORAGES, TENSOR, Case, poisoned, quant_gemm_out
from reference import DTYPES, FLOATS, OPERANDS, PACKED, SCALES, WHOLE

GROUP_SIZES = st.sampled_from([128, 16, 32, 64, 256, WHOLE])
STORAGE = st.sampled_from(list(STORAGES))


def sizes(largest):
    near_a_tile = st.builds(
        lambda tiles, off: 16 * tiles + off, st.integers(1, largest // 16), st.integers(-1, 1)
    )
    return st.integers(1, 20) | near_a_tile


@st.composite
def cases(draw):
    a, b = draw(st.just(("e4m3", "e4m3")) | st.tuples(*[st.sampled_from(OPERANDS)] * 2))
    k = draw(sizes(1100))
    if a in PACKED or b in PACKED:
        k += k % 2
    heights = st.sampled_from([1, 2, 16, 128, WHOLE])
    b_block = draw(
        st.sampled_from([BLOCK, GROUP, ROW, TENSOR, None]) | st.tuples(heights, GROUP_SIZES)
    )
    shared_groups = [(1, b_block[1])] if b_block else []
    a_block = draw(st.sampled_from([*shared_groups, ROW, TENSOR, None]))
    return Case(
        m=draw(sizes(200)),
        n=draw(sizes(300)),
        k=k,
        a=a,
        b=b,
        a_block=a_block,
        b_block=b_block,
        a_scale=draw(st.just("fp32") | st.sampled_from(SCALES)),
        b_scale=draw(st.just("fp32") | st.sampled_from(SCALES)),
        zero_points=b == "int4" and b_block is not None and draw(st.booleans()),
        bias=draw(st.sampled_from([None, *FLOATS])),
        out=draw(st.sampled_from(FLOATS)),
        layout="plain" if b in FLOATS else draw(st.sampled_from([*LAYOUTS, (4, 1), (8, 2)])),
        split_k=draw(st.none() | st.integers(1, -(-k // 128))),
        batch_invariant=draw(st.sampled_from([False, False, True])),
        data=draw(st.sampled_from(["integer", "gaussian"])),
        seed=draw(st.integers(0, 999)),
    )


@pytest.mark.parametrize("round_", range(4))
def test_random_calls(device, round_):
    names = ("a", "b", "a_scale", "b_scale", "b_zero")

    @seed(round_)
    @settings(max_examples=100)
    @given(cases(), st.dictionaries(st.sampled_from(names), STORAGE), st.none() | STORAGE)
    def check(case, storages, out_storage):
        problem = case.build(device)
        for name, storage in storages.items():
            if getattr(problem, name) is not None:
                setattr(problem, name, STORAGES[storage](getattr(problem, name)))
        if out_storage is None:
            problem.check()
        else:
            out = STORAGES[out_storage](poisoned((case.m, case.n), DTYPES[case.out], device))
            quant_gemm_out(out, **problem.arguments())
            problem.verify(out)

    check()
