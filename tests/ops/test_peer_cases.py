"""The shapes and modes that Composable Kernel and AITER test, held to this project's bound."""

import itertools

import pytest
from problems import BLOCK, GROUP, ROW, TENSOR, Case, check_all, check_list, grouped

LISTS = [
    "ck_all_modes_gfx1250",
    "ck_aquant_layouts",
    "ck_bquant_layouts",
    "ck_bquant_preshuffle_2d",
    "ck_bquant_permuteN",
    "ck_bquant_microscale",
    "ck_a4w4",
    "ck_a4w4_padding",
    "ck_bquant_splitk_decode",
    "ck_abquant_splitk_prefill",
    "ck_abquant_splitk_preshuffle",
    "ck_splitk_uneven",
    "ck_grouped_splitk",
    "ck_grouped_basic",
    "ck_grouped_uniform",
    "ck_grouped_one_k_tile",
    "ck_wp_regular",
    "ck_wp_determinism",
    "aiter_blockscale",
    "aiter_blockscale_splitk",
    "aiter_a8w8",
    "aiter_a4w4",
]
NAMES = {"fp8": "e4m3", "bf8": "e5m2", "f32": "fp32", "f16": "fp16"}
DEFAULT_DTYPES = [{"a": "fp8", "b": "fp8", "scale": "f32", "c": "bf16"}]
# The most multiply-adds of one case, where a weight element costs as much as 128 more rows.
WORK_LIMITS = {"cpu": 2**31, "cuda": 2**35}


def variants(entry):
    """One case for each mode, set of dtypes and group size."""
    groups = entry.get("groups_n_k") or [
        (gn, entry.get("group_k", 128)) for gn in entry.get("group_n", [1])
    ]
    layout = "preshuffled" if entry.get("preshuffle_b") else "plain"
    for mode, dtypes, (gn, gk) in itertools.product(
        entry.get("modes", ["abquant"]), entry.get("dtypes", DEFAULT_DTYPES), groups
    ):
        a_block, b_block = {
            "tensor": (TENSOR, TENSOR),
            "rowcol": (ROW, ROW),
            "aquant": (GROUP, None),
            "bquant": (None, (gn, gk)),
            "abquant": ((1, gk), (gn, gk)),
        }[mode]
        a, b, scale, out = (NAMES.get(dtypes[key], dtypes[key]) for key in ("a", "b", "scale", "c"))
        yield Case(
            a=a,
            b=b,
            a_block=a_block,
            b_block=b_block,
            a_scale=scale,
            b_scale=scale,
            out=out,
            layout=(2, 4) if entry.get("permute_n") else layout,
            data="gaussian",
        )


def read_list(entry, device):
    """The variants of a list, and those of its shapes that the device gets through."""
    rows = [dict(zip(entry["columns"], row, strict=True)) for row in entry["cases"]]
    rows = [row for row in rows if (row["M"] + 128) * row["N"] * row["K"] <= WORK_LIMITS[device]]
    if not rows:
        pytest.skip("every case is too large for this device")
    return list(variants(entry)), rows


def with_shape(kind, row):
    return kind.but(m=row["M"], n=row["N"], k=row["K"], split_k=row.get("k_batch"))


@pytest.mark.slow
@pytest.mark.parametrize("name", LISTS)
def test_peer_list(device, peer_lists, name):
    kinds, rows = read_list(peer_lists[name], device)
    # Every shape runs, and every variant, though not every pair of them.
    count = max(len(rows), len(kinds))
    pairs = itertools.islice(zip(itertools.cycle(kinds), itertools.cycle(rows)), count)
    check_all(itertools.starmap(with_shape, pairs), device)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LISTS if "grouped" in name])
def test_peer_groups_in_one_call(device, peer_lists, name):
    kinds, rows = read_list(peer_lists[name], device)
    kinds.append(kinds[0].but(b_block=BLOCK, layout="preshuffled"))
    for kind in kinds:
        check_list([with_shape(kind, row) for row in rows], device)
        grouped(with_shape(kind, rows[0]), [row["M"] for row in rows]).check(device)
