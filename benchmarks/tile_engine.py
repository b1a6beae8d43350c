"""Times the tile engine, which AMD cards run, beside kernels with the same matrix instructions.

The peers are an autotuned textbook Triton kernel for INT8 and block-scale FP8, and vLLM's Marlin
for INT4. On an H100 neither we nor Triton use wgmma here.
"""

import os

os.environ |= {"TORCH_CK_ENGINE": "tile", "DISABLE_MMA_V3": "1"}

import argparse
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence

import contenders
import report
import runner
import torch
from contenders import OURS, Builder, optional_import
from gemm import parse_shapes
from timing import Contender
from workload import Weight, Workload

# vLLM's number for four unsigned bits with a bias of 8.
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50


def triton(work: Workload) -> Contender:
    gemm, b, scales = optional_import("textbook").gemm, work.weight.plain(), work.weight.scales()
    return Contender(lambda i: gemm(work.a, b[i], work.a_scale, scales[i]), len(b))


def marlin(work: Workload) -> Contender:
    weight, ops = work.weight, torch.ops._C
    n, k = weight.n, weight.k
    words = weight.q.view(torch.int32).T.contiguous()
    b = weight.copies("marlin", lambda: ops.gptq_marlin_repack(words, k, n, 4))
    # Marlin wants each 64 columns' scales as a transposed 8 x 8.
    scales = weight.copies("marlin scale", weight.scale.T.reshape(-1, 8, 8).mT.reshape(-1, n).clone)
    processors = torch.cuda.get_device_properties(weight.device).multi_processor_count
    locks = torch.zeros(processors, dtype=torch.int32, device=weight.device)
    rest = None, None, locks, UINT4B8, work.m, n, k, False, True, False
    return Contender(lambda i: ops.marlin_gemm(work.a, None, b[i], None, scales[i], *rest), len(b))


def peers(scheme: str, device: torch.device) -> dict[str, Builder]:
    if device.type != "cuda":
        return {}
    if scheme in ("fp8-block", "int8-row") and optional_import("textbook"):
        return {"triton": triton}
    if scheme in ("int4-group", "int4-group-fp16") and optional_import("vllm._custom_ops"):
        return {"marlin": marlin}
    return {}


def table(
    options: argparse.Namespace, device: torch.device, failed: list[str]
) -> Iterator[report.Row]:
    for scheme, (n, k) in itertools.product(options.schemes, options.shapes):
        weight = Weight(scheme, n, k, device, options.rotate_mb * 10**6)
        line_up: dict[str, Builder] = {OURS: contenders.ours}
        for layout in options.layouts:
            line_up[f"{OURS}-{layout}"] = functools.partial(contenders.ours, layout=layout)
        line_up |= runner.wanted(peers(scheme, device), options)
        for m in options.m:
            yield runner.measure(Workload(weight, m), "gemm", line_up, options, failed)


def main(words: Sequence[str] | None = None) -> int:
    parser = runner.make_parser(__doc__)
    parser.set_defaults(schemes=["int8-row", "fp8-block", "int4-group"])
    shapes = [[(4096, 7168)], [(7168, 2048)]]
    parser.add_argument("--shapes", nargs="+", type=parse_shapes, default=shapes, help="as gemm.py")
    parser.add_argument("--m", nargs="+", type=int, default=[512, 4096])
    options = parser.parse_args(words)
    options.shapes = list(itertools.chain(*options.shapes))
    return runner.run(table, options)


if __name__ == "__main__":
    sys.exit(main())
