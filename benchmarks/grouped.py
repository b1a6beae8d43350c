"""Times grouped_quant_gemm beside every peer that imports, and checks each result.

M is the average number of rows of an expert. Routings:
  even     every expert has M rows
  skewed   each row picks the expert of rank r with a chance in proportion to 1 / r

`torch-rows` is torch._scaled_grouped_mm. It has only row scales, so it gets such data under
fp8-block too. `read` is a reduction over as many bytes as the active experts' weights hold.
"""

import argparse
import functools
import itertools
import random
import sys
from collections.abc import Iterator, Sequence

import contenders
import report
import runner
import torch
from contenders import BASELINE, OURS, READ, Builder
from gemm import parse_shapes
from timing import Contender
from torch import Tensor
from workload import RoutedWorkload, Stack

import torch_ck

# DeepGEMM starts each expert at a multiple of this many rows.
DEEPGEMM_ROWS = 128


def route(routing: str, experts: int, average: int) -> list[int]:
    if routing == "even":
        return [average] * experts
    generator = random.Random(0)
    chances = [1 / rank for rank in generator.sample(range(1, experts + 1), experts)]
    chosen = generator.choices(range(experts), chances, k=experts * average)
    return [chosen.count(expert) for expert in range(experts)]


def ours(work: RoutedWorkload, layout: str = "preshuffled") -> Contender:
    def gemm(a: Tensor, b: Tensor, *scales: Tensor, **options: object) -> Tensor:
        return torch_ck.grouped_quant_gemm(a, b, work.offsets, *scales, **options)

    return contenders.ours(work, layout, gemm)


def our_list(work: RoutedWorkload) -> Contender:
    def each_expert(argument: Tensor | int) -> list:
        return [argument if isinstance(argument, int) else argument[e] for e in work.active]

    def each_run(matrix: Tensor) -> list[Tensor]:
        return [matrix if len(matrix) == 1 else matrix[rows] for rows in work.active.values()]

    def gemm(
        a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor, **options: Tensor | int
    ) -> list:
        a_scales = None if a_scale is None else each_run(a_scale)
        lists = {name: each_expert(value) for name, value in options.items()}
        return torch_ck.quant_gemm_list(
            each_run(a), each_expert(b), a_scales, each_expert(b_scale), **lists
        )

    contender = contenders.ours(work, gemm=gemm)
    contender.share_of_bound = lambda outs: work.share_of_bound(torch.cat(outs))
    return contender


def bf16(work: RoutedWorkload) -> Contender:
    return contenders.bf16(work, lambda a, b: torch._grouped_mm(a, b.mT, work.offsets))


def read(work: RoutedWorkload) -> Contender:
    active = [b[: len(work.active)].view(-1).view(torch.uint8) for b in work.weight.plain()]
    words = [b[: len(b) // 4 * 4].view(torch.float32) for b in active]
    return Contender(lambda i: words[i].sum(), len(words), lambda _: 0)


def torch_rows(work: RoutedWorkload) -> Contender:
    weight = work.weight
    if weight.scheme_name != "fp8-row":
        if "by rows" not in weight.prepared:
            sizes = len(work.counts), weight.n, weight.k
            weight.prepared["by rows"] = [
                Stack("fp8-row", *sizes, weight.device, weight.rotated_bytes)
            ]
        return torch_rows(RoutedWorkload(weight.prepared["by rows"][0], work.counts))
    b, scales = [b.mT for b in weight.plain()], [scale[..., 0] for scale in weight.scales()]
    a_scale, options = work.a_scale[:, 0], {"out_dtype": torch.bfloat16, "use_fast_accum": False}

    def call(i: int) -> Tensor:
        return torch._scaled_grouped_mm(work.a, b[i], a_scale, scales[i], work.offsets, **options)

    return Contender(call, len(b), work.share_of_bound)


def deepgemm(work: RoutedWorkload, masked: bool, dependent_launch: bool) -> Contender:
    library, weight, experts = (
        contenders.optional_import("deep_gemm"),
        work.weight,
        len(work.counts),
    )
    counts = torch.tensor(work.counts, device=weight.device)
    room = (counts + DEEPGEMM_ROWS - 1) // DEEPGEMM_ROWS * DEEPGEMM_ROWS
    if masked:
        room = room.max().expand(experts)
    owners = torch.repeat_interleave(counts)
    places = torch.arange(work.m, device=weight.device)
    places += (room.cumsum(0) - room - work.offsets + counts)[owners]
    rows = int(room.sum())

    def padded(matrix: Tensor, filling: float) -> Tensor:
        result = matrix.new_full((rows, *matrix.shape[1:]), filling)
        result[places] = matrix
        return result.unflatten(0, (experts, -1)) if masked else result

    # Column-major scales spare it a transposing kernel.
    a_scale = padded(work.a_scale, 0).mT.contiguous().mT
    a = padded(work.a.view(torch.uint8), 0).view(work.a.dtype), a_scale
    b = list(zip(weight.plain(), weight.scales(), strict=True))
    out = a_scale.new_full((*a_scale.shape[:-1], weight.n), torch.nan, dtype=torch.bfloat16)
    if masked:
        gemm, routing = library.m_grouped_fp8_gemm_nt_masked, (counts.int(), work.m // experts)
    else:
        gemm, routing = library.m_grouped_fp8_gemm_nt_contiguous, (padded(owners.int(), -1),)

    def call(i: int) -> Tensor:
        library.set_pdl(dependent_launch)
        gemm(a, b[i], out, *routing)
        return out

    return Contender(call, len(b), lambda out: work.share_of_bound(out.view(rows, -1)[places]))


def line_up(weight: Stack, options: argparse.Namespace) -> dict[str, Builder]:
    mine: dict[str, Builder] = {OURS: ours}
    mine |= {f"{OURS}-{name}": functools.partial(ours, layout=name) for name in options.layouts}
    if options.list:
        mine[f"{OURS}-list"] = our_list
    others: dict[str, Builder] = {}
    if weight.device.type == "cuda" and weight.scheme_name in ("fp8-block", "fp8-row"):
        others["torch-rows"] = torch_rows
    if "deepgemm" in contenders.peers(weight.scheme_name, weight.device):
        for masked, early in itertools.product((False, True), repeat=2):
            name = "deepgemm" + "-masked" * masked + "-pdl" * early
            others[name] = functools.partial(deepgemm, masked=masked, dependent_launch=early)
    return mine | runner.wanted(others | {BASELINE: bf16, READ: read}, options)


def table(
    options: argparse.Namespace, device: torch.device, failed: list[str]
) -> Iterator[report.Row]:
    for scheme, (n, k) in itertools.product(options.schemes, options.shapes):
        weight = Stack(scheme, options.experts, n, k, device, options.rotate_mb * 10**6)
        for routing, average in itertools.product(options.routings, options.m):
            work = RoutedWorkload(weight, route(routing, options.experts, average))
            row = runner.measure(work, "gemm", line_up(weight, options), options, failed)
            row.m, row.mode = average, f"{options.experts} experts, {routing}"
            yield row


def main(words: Sequence[str] | None = None) -> int:
    parser = runner.make_parser(__doc__)
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        type=parse_shapes,
        default=[[(4096, 7168), (7168, 2048)]],
        help="NxK of an expert",
    )
    add("--experts", type=int, default=32)
    add("--m", nargs="+", type=int, default=[4, 32, 256])
    add("--routings", nargs="+", choices=["even", "skewed"], default=["even", "skewed"])
    add("--list", action="store_true", help="time quant_gemm_list on the active experts too")
    options = parser.parse_args(words)
    if min(*options.m, options.experts, options.rounds) < 1:
        parser.error("--m, --experts and --rounds must be 1 or more")
    options.shapes = list(dict.fromkeys(itertools.chain(*options.shapes)))
    return runner.run(table, options)


if __name__ == "__main__":
    sys.exit(main())
