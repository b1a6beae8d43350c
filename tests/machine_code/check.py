"""Checks the compiled AMD kernels, and prints their resources. Nothing here is a timing.

usage: check.py LIBRARY KERNEL_TABLE_PROGRAM LLVM_TOOLS_FOLDER TARGET...
"""

import csv
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from code_objects import FULL_WAIT, MATRIX, read_kernels

VECTOR_OR_MEMORY = ("v_", "ds_", "global_", "buffer_", "flat_", "scratch_")
LOAD = "global_load"
# Vector, LDS and memory instructions for each matrix instruction, a little above today's counts.
MOST_OTHERS = {
    ("gfx942", "fp8/128x256"): 2.0,
    ("gfx942", "fp8/192x256"): 1.9,
    ("gfx942", "int8-rows/192x256"): 0.45,
    ("gfx942", "nvfp4-bf16/96x256"): 2.1,
    ("gfx942", "w4-bf16/96x256"): 2.85,
    ("gfx950", "fp8/256x256"): 7.2,
    ("gfx950", "int8-rows/256x256"): 0.75,
    ("gfx950", "mxfp8/256x256"): 2.2,
    ("gfx950", "mxfp4/256x256"): 1.4,
    ("gfx950", "nvfp4-bf16/128x256"): 3.1,
    ("gfx950", "w4-bf16/128x256"): 4.5,
}
OTHER_KERNELS = (
    "reduce_kernel",
    "reduce_experts_kernel",
    "reduce_list_kernel",
    "store_entries_kernel",
    "mhc_project_kernel",
    "decode_kernel",
    "combine_kernel",
)
OPCODE_OF_MATH = {
    "fp8": "fp8_fp8|f8f6f4",
    "bf8": "bf8_bf8|f8f6f4",
    "fp4": "f8f6f4",
    "int8": "i8$|iu8$",
    "bf16": "bf16",
    "f16": "[^b]f16$",
}


class Processor(NamedTuple):
    """Four SIMDs and their LDS: a CU on CDNA, a pair of CUs on RDNA."""

    registers: int  # of a SIMD, for each lane
    register_granule: int
    waves: int  # of a SIMD
    lds_kib: int


# The gfx11 figures are the gfx1100's. Smaller parts of that family have fewer registers.
PROCESSORS = {
    "gfx90a": Processor(512, 8, 8, 64),
    "gfx942": Processor(512, 8, 8, 64),
    "gfx950": Processor(512, 8, 8, 160),
    "gfx11": Processor(1536, 24, 16, 128),
    "gfx120": Processor(1536, 24, 16, 128),
    "gfx1250": Processor(1024, 16, 16, 320),
}


def waves_per_simd(metadata, processor):
    granules = math.ceil(max(metadata["vgpr_count"], 1) / processor.register_granule)
    room = min(processor.waves, processor.registers // (granules * processor.register_granule))
    block_waves = metadata["max_flat_workgroup_size"] // metadata["wavefront_size"]
    by_lds = processor.lds_kib * 1024 // max(metadata["group_segment_fixed_size"], 1)
    return min(4 * room // block_waves, by_lds) * block_waves / 4


def others_per_matrix(loop):
    matrix = sum(op.startswith(MATRIX) for op in loop)
    others = sum(op.startswith(VECTOR_OR_MEMORY) for op in loop) - matrix
    return others / matrix if matrix else math.inf


def register_faults(kernel):
    metadata = kernel.metadata
    if kernel.target == "gfx1250" and metadata["vgpr_count"] > 256:
        yield "more than 256 registers, whose banks Clang 22 miscompiles"
    for key in ("private_segment_fixed_size", "vgpr_spill_count", "sgpr_spill_count"):
        if metadata[key] != 0:
            yield f"{key} is {metadata[key]}"


def math_faults(loop, math_name):
    if not any(op.startswith(MATRIX) and re.search(OPCODE_OF_MATH[math_name], op) for op in loop):
        yield f"the main loop has no {math_name} matrix instruction"


def gemm_faults(kernel, loop, row):
    yield from math_faults(loop, row["math"])
    # These would wait on the LDS counter too, and so stall at every barrier.
    if any(op.startswith("flat_") for block in kernel.blocks for op in block.opcodes):
        yield "a pointer of the schedule is not known to be global"
    if int(row["stages"]) > 0:
        yield from pipeline_faults(kernel, loop, row)
    most = MOST_OTHERS.get((kernel.target, row["name"]), math.inf)
    if (ratio := others_per_matrix(loop)) > most:
        yield f"{ratio:.2f} other instructions for each matrix one; at most {most} are allowed"


def pipeline_faults(kernel, loop, row):
    if FULL_WAIT in loop:
        yield "the main loop waits for all of its loads"
    if sum("branch" in op for op in loop) != 1:
        yield "the main loop has a branch inside"
    if any(re.match(r"v_pk_\w+_f32", op) for op in loop):
        yield "the main loop has packed fp32 arithmetic, which stalls the matrix cores"

    # A small tile has fewer matrix instructions than loads.
    most = 1 if int(row["m"]) >= 128 else 4
    marks = ("L" if op.startswith(LOAD) else " " if op.startswith(MATRIX) else "" for op in loop)
    order = "".join(marks)
    if (burst := max(map(len, order.split()), default=0)) > most:
        yield f"{burst} loads follow each other without a matrix instruction; at most {most} may"

    # Scales take eight bytes at most, so whatever is wider is an operand.
    wide = sum(op in (f"{LOAD}_dwordx4", f"{LOAD}_b128") for op in loop)
    wide_bytes = wide * 16 * kernel.metadata["max_flat_workgroup_size"]
    if wide_bytes < int(row["stages"]) * int(row["stage_bytes"]):
        yield "the main loop does not load all weights and activations 16 bytes a lane"


def gemm_kernel(kernels, row):
    symbol = rf"gemm_kernelI\w*?RecipeE{row['recipe']}E\w*?TileE{row['tile']}E"
    return next((kernel for kernel in kernels if re.search(symbol, kernel.symbol)), None)


def check_target(target, kernels, table):
    """Prints the target's table and returns its faults."""
    family = next(family for family in PROCESSORS if target.startswith(family))
    print(f"\n{target:<26}VGPRs  SGPRs    LDS  waves/SIMD  matrix  others/matrix")
    faults, names = [], {}
    for row in (row for row in table if row["family"] == family):
        kernel = gemm_kernel(kernels, row)
        if kernel is None:
            faults.append(f"{row['name']}: not compiled")
            continue
        names[kernel.symbol] = row["name"]
        metadata, loop = kernel.metadata, kernel.main_loop()
        print(
            f"  {row['name']:<24}{metadata['vgpr_count']:5}{metadata['sgpr_count']:7}"
            f"{metadata['group_segment_fixed_size']:7}"
            f"{waves_per_simd(metadata, PROCESSORS[family]):12g}"
            f"{sum(op.startswith(MATRIX) for op in loop):8}{others_per_matrix(loop):15.2f}"
        )
        faults += (f"{row['name']}: {fault}" for fault in gemm_faults(kernel, loop, row))
    for name in OTHER_KERNELS:
        if not any(name in kernel.symbol for kernel in kernels):
            faults.append(f"{name}: not compiled")
    for kernel in kernels:
        name = names.get(kernel.symbol, kernel.symbol)
        faults += (f"{name}: {fault}" for fault in register_faults(kernel))
        if "mhc_project_kernel" in name:
            faults += (f"{name}: {fault}" for fault in math_faults(kernel.main_loop(), "bf16"))
    return [f"{target} {fault}" for fault in faults]


def main(library, kernel_table, llvm_tools, expected):
    table = list(csv.DictReader(subprocess.check_output(kernel_table, text=True).splitlines()))
    targets = read_kernels(library, llvm_tools)
    # A target may carry features, as in gfx942:xnack-.
    missing = {name.split(":")[0] for name in expected} - {name.split(":")[0] for name in targets}
    faults = [f"{target} has no kernels in {library}" for target in sorted(missing)]
    for target, kernels in targets.items():
        faults += check_target(target, kernels, table)
    for fault in faults:
        print("FAILED", fault)
    return 1 if faults else 0


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    sys.exit(main(*map(Path, sys.argv[1:4]), sys.argv[4:]))
