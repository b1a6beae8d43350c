"""Reads the AMD kernels out of a library: their resources and their instructions."""

import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

MATRIX = ("v_mfma", "v_wmma")
# Takes the place of an opcode that waits for every load from global memory.
FULL_WAIT = "s_wait_for_all_loads"
ALL_LOADS = r"vmcnt\(0\)|s_wait_loadcnt 0x0\b|s_wait_loadcnt_dscnt 0x\w\w?\b"


@dataclass
class Block:
    """Straight-line code, with the indices of the blocks that may follow it."""

    opcodes: list[str]
    successors: list[int]


@dataclass
class Kernel:
    target: str
    symbol: str
    metadata: dict[str, int]
    blocks: list[Block]

    def main_loop(self):
        """The opcodes of the innermost loop with the most matrix instructions, branches and all."""
        live = {0} | reachable(0, [set(block.successors) for block in self.blocks])
        loop, inside = set(), live
        while loops := self._matrix_loops(inside):
            loop = max(loops, key=self._matrix_count)
            # Without the blocks at which it is entered, only its inner loops are left.
            inside = loop - {i for other in live - loop for i in self.blocks[other].successors}
        return [op for i in sorted(loop) for op in self.blocks[i].opcodes]

    def _matrix_count(self, indices):
        return sum(op.startswith(MATRIX) for i in indices for op in self.blocks[i].opcodes)

    def _matrix_loops(self, inside):
        forward = {i: inside.intersection(self.blocks[i].successors) for i in inside}
        backward = defaultdict(set)
        for i, successors in forward.items():
            for successor in successors:
                backward[successor].add(i)
        starts = (i for i in sorted(inside) if self._matrix_count([i]))
        loops = (reachable(i, forward) & reachable(i, backward) for i in starts)
        return [loop for loop in loops if loop]


def reachable(start, edges):
    seen, pending = set(), [start]
    while pending:
        new = edges[pending.pop()] - seen
        seen |= new
        pending += new
    return seen


def code_objects(library):
    """Yields (target, ELF image) from each of Clang's offload bundles."""
    for bundle in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__(?=[^\0]\0{7})", library):
        (entries,) = struct.unpack_from("<Q", library, bundle.end())
        cursor = bundle.end() + 8
        for _ in range(entries):
            offset, size, name_size = struct.unpack_from("<3Q", library, cursor)
            name = library[cursor + 24 : cursor + 24 + name_size].decode()
            cursor += 24 + name_size
            if target := re.search(r"gfx\w+", name):
                yield target[0], library[bundle.start() + offset :][:size]


def split_blocks(listing):
    blocks, labels, jumps = [Block([], [])], {}, {}

    def start_block(falls_through):
        if falls_through:
            blocks[-1].successors.append(len(blocks))
        blocks.append(Block([], []))

    for line in listing.splitlines():
        if label := re.search(r"<(L\d+)>:", line):
            start_block(falls_through=True)
            labels[label[1]] = len(blocks) - 1
        elif line.startswith("\t"):
            opcode, *operands = line.split()
            blocks[-1].opcodes.append(FULL_WAIT if re.search(ALL_LOADS, line) else opcode)
            if opcode.startswith(("s_branch", "s_cbranch")):
                jumps[len(blocks) - 1] = operands[0]
            if opcode.startswith(("s_branch", "s_cbranch", "s_endpgm")):
                start_block(falls_through=opcode.startswith("s_cbranch"))
    for index, label in jumps.items():
        blocks[index].successors.append(labels[label])
    return blocks


def read_kernels(library, llvm_tools):
    """Returns the kernels of each target."""
    kernels = defaultdict(list)
    for target, image in code_objects(library.read_bytes()):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernels.hsaco")
            path.write_bytes(image)
            notes, listing = (
                subprocess.check_output([llvm_tools / tool, *options, path], text=True)
                for tool, *options in (
                    ("llvm-readelf", "--notes"),
                    ("llvm-objdump", "--disassemble", "--symbolize-operands"),
                )
            )
        pieces = re.split(r"^[0-9a-f]+ <(_Z\w+)>:$", listing, flags=re.MULTILINE)
        listings = dict(zip(pieces[1::2], pieces[2::2], strict=True))
        for entry in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]:
            symbol = re.search(r"\.symbol: +(\w+)\.kd", entry)[1]
            metadata = {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\n", entry)}
            kernels[target].append(Kernel(target, symbol, metadata, split_blocks(listings[symbol])))
    return kernels
