"""Times the CPU kernels beside PyTorch's own, with weights that come from memory.

    taskset -c 0,1 python benchmarks/cpu.py --threads 2

TORCH_CK_CPU picks the instruction set. docs/performance.md explains the method.
"""

import argparse
import copy
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

import torch_ck
from torch_ck._ops.library import targets_of

SHAPES = ["4096x4096", "14336x4096", "4096x14336"]
SMALL_SHAPES = ["192x576", "576x576", "1536x576", "576x1536"]
MIB = 1 << 20
CHECKED_COLUMNS = 128

# Weights, and the calls to time on copies of them.
Entry = tuple[Sequence[Tensor], Sequence[Callable[..., Tensor]]]
# PyTorch's reductions over int64 words. The fastest gives the time to read them.
READS: dict[str, Callable[[Tensor], Tensor]] = {
    "int64 sum": torch.sum,
    "float32 sum": lambda words: words.view(torch.float32).sum(),
    "int32 max": lambda words: words.view(torch.int32).max(),
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How weights are quantized, and activations if they are."""

    dtype: torch.dtype | str
    block: tuple[int, int]
    scale_dtype: torch.dtype = torch.float32
    activation_block: tuple[int, int] | None = None
    zero_points: bool = False


SCHEMES = {
    "fp8-block": Scheme(torch.float8_e4m3fn, (128, 128), activation_block=(1, 128)),
    "int8-weights": Scheme(torch.int8, (1, -1)),
    "int8-row": Scheme(torch.int8, (1, -1), activation_block=(1, -1)),
    "int4-group": Scheme("int4", (1, 128), torch.bfloat16),
    "int4-zeros": Scheme("int4", (1, 128), torch.bfloat16, zero_points=True),
    "mxfp4": Scheme("fp4", (1, 32), torch.float8_e8m0fnu),
}
PACKED_PEERS = {"int8": "int8pack", "int4": "int4pack"}


@dataclasses.dataclass(frozen=True)
class Contender:
    """`bind(x)` gives the call to time. It takes a copy of `weights`, and nothing else."""

    weights: Sequence[Tensor]
    bind: Callable[[Tensor], Callable[..., Tensor]]


class Arena:
    """Twice the last-level cache, filled with copies of a weight that calls take in turn."""

    def __init__(self) -> None:
        caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        largest = max((int(path.read_text().strip("K\n")) << 10 for path in caches), default=0)
        self.bytes = torch.empty(max(2 * largest, 640 * MIB), dtype=torch.uint8)

    def copies(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        pages = [-(-tensor.nbytes // 4096) * 4096 for tensor in tensors]
        sets = []
        for start in range(0, len(self.bytes) - sum(pages) + 1, sum(pages)):
            offsets = itertools.accumulate(pages, initial=start)
            places = (
                self.bytes[at : at + t.nbytes] for t, at in zip(tensors, offsets, strict=False)
            )
            pairs = zip(tensors, places, strict=True)
            sets.append([place.view(t.dtype).view(t.shape).copy_(t) for t, place in pairs])
        return itertools.cycle(sets or [list(tensors)])


def milliseconds(
    call: Callable[..., object], copies: Iterator[list[Tensor]], budget: float
) -> float:
    """The median over at least three calls, after one that is not counted."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < budget:
        weights = next(copies)
        start = time.perf_counter()
        call(*weights)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def ours(weight: Tensor, scheme: Scheme, layout: str) -> Contender:
    q, scale = torch_ck.quantize(weight, scheme.dtype, scheme.block, scale_dtype=scheme.scale_dtype)
    stored = q if layout == "plain" else torch_ck.preshuffle(q, permute_n=layout == "permute-n")
    weights = [stored, scale]
    if scheme.zero_points:
        weights.append(torch.full(scale.shape, 8, dtype=torch.uint8))
    head = q[:CHECKED_COLUMNS], scale[: -(-CHECKED_COLUMNS // scheme.block[0])]
    b_values = torch_ck.dequantize(*head, block_size=scheme.block).double()

    def bind(x: Tensor) -> Callable[..., Tensor]:
        a, a_scale, a_values = x, None, x.double()
        if scheme.activation_block:
            a, a_scale = torch_ck.quantize(x, scheme.dtype, scheme.activation_block)
            a_values = torch_ck.dequantize(a, a_scale, block_size=scheme.activation_block).double()

        def call(b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None) -> Tensor:
            return torch.ops.ck.quant_gemm.default(a, b, a_scale, b_scale, b_zero=b_zero)

        expected = a_values @ b_values.T
        bound = (2**-8 + 2**-9) * expected.abs() + 2**-6 * (a_values**2 @ b_values.T**2).sqrt()
        if not ((call(*weights)[:, :CHECKED_COLUMNS] - expected).abs() <= bound).all():
            raise SystemExit(f"wrong result for {scheme} at M={len(x)}")
        return call

    return Contender(weights, bind)


def peer(weight: Tensor, name: str) -> Contender:
    """PyTorch's kernels. The packed ones get random codes, which take the same time as any."""
    n, k = weight.shape
    if name == "int8pack":
        codes = torch.randint(-127, 128, (n, k), dtype=torch.int8)
        return Contender(
            [codes, torch.ones(n, dtype=torch.bfloat16)],
            lambda x: lambda w, scales: torch._weight_int8pack_mm(x, w, scales),
        )
    if name == "int4pack":
        codes = torch.randint(0, 16, (n, k), dtype=torch.int32)
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return Contender(
            [packed, torch.ones(k // 128, n, 2, dtype=torch.bfloat16)],
            lambda x: lambda w, scales: torch._weight_int4pack_mm_for_cpu(x, w, 128, scales),
        )
    dtype = getattr(torch, name)

    def bind(x: Tensor) -> Callable[..., Tensor]:
        converted = x.to(dtype)
        return lambda w: linear(converted, w)

    return Contender([weight.to(dtype)], bind)


def bound_to(contender: Contender, inputs: Sequence[Tensor]) -> Entry:
    return contender.weights, [contender.bind(x) for x in inputs]


def reading(size: int) -> Entry:
    return [torch.zeros(size // 8, dtype=torch.int64)], list(READS.values())


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.arena = Arena()

    def times(self, entries: dict[str, Entry]) -> dict[str, list[float]]:
        """Each call's best round. Entries take turns, so that a busy spell spares none of them."""
        best = {name: [math.inf] * len(calls) for name, (_, calls) in entries.items()}
        for _ in range(self.options.rounds):
            for name, (weights, calls) in entries.items():
                copies = self.arena.copies(weights)
                for i, call in enumerate(calls):
                    took = milliseconds(call, copies, self.options.budget)
                    best[name][i] = min(best[name][i], took)
        return best

    def gemm(self, shape: str, rows: Sequence[int]) -> None:
        n, k = map(int, shape.split("x"))
        weight = torch.randn(n, k, dtype=torch.bfloat16)
        inputs = [torch.randn(m, k, dtype=torch.bfloat16) for m in rows]
        peers = {"read": reading(n * k), "bfloat16": bound_to(peer(weight, "bfloat16"), inputs)}
        # These are compared at the first M alone; the packed kernels take seconds at the last.
        for name in ["float32", "int8pack"] + ["int4pack"] * (k % 128 == 0):
            peers[name] = bound_to(peer(weight, name), inputs[:1])
        schemes = {
            name: bound_to(ours(weight, SCHEMES[name], self.options.layout), inputs)
            for name in self.options.schemes
        }
        times = self.times(peers | schemes)
        times["read"] = [min(times["read"])]

        print_header(f"{shape}, ms", *(f"M={m}" for m in rows), "speed against the peers")
        for name in peers:
            print_row(name, *times[name], *[""] * (len(rows) + 1 - len(times[name])))
        for name in schemes:
            pairs = zip(times["bfloat16"], times[name], strict=True)
            notes = [" ".join(f"{theirs / own:.2f}" for theirs, own in pairs) + " x bfloat16"]
            if (rival := PACKED_PEERS.get(name[:4], "float32")) in peers:
                notes.append(f"{times[rival][0] / times[name][0]:.2f} x {rival}")
            if name == "fp8-block":
                notes.append(f"takes {times[name][0] / times['read'][0]:.2f} reads")
            print_row(name, *times[name], "; ".join(notes))

    def shapes(self) -> None:
        for shape in self.options.shapes:
            self.gemm(shape, self.options.m)

    def small(self) -> None:
        for shape in SMALL_SHAPES:
            self.gemm(shape, [1])

    def scaling(self) -> None:
        entries = {}
        for n, k in ((2048, 2048), (20480, 2048), (2048, 20480)):
            weight = torch.randn(n, k, dtype=torch.bfloat16)
            inputs = [torch.randn(m, k, dtype=torch.bfloat16) for m in self.options.m]
            contender = ours(weight, SCHEMES["fp8-block"], self.options.layout)
            entries[f"{n}x{k}"] = bound_to(contender, inputs)
        times = self.times(entries)
        base = times.pop("2048x2048")
        print_header("fp8-block's time over 2048x2048's", *(f"M={m}" for m in self.options.m))
        for name, row in times.items():
            print_row(name, *(t / b for t, b in zip(row, base, strict=True)))

    def memory(self) -> None:
        """The growth of the process's peak resident memory over one call, on Linux."""

        def peak() -> int:
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) << 10

        b = torch.ones(896, 896, 16, 16, dtype=torch.int8)
        a = torch.ones(512, 14336, dtype=torch.bfloat16)
        out = torch.ones(512, 14336, dtype=torch.bfloat16)
        Path("/proc/self/clear_refs").write_text("5")
        before = peak()
        torch.ops.ck.quant_gemm_out(out, a, b)
        print(f"\npeak memory at M=512, 14336x14336: {(peak() - before) / MIB:+.1f} MiB")

    def quantize(self) -> None:
        x = torch.randn(4096, 4096, dtype=torch.bfloat16)
        print_header("quantize 4096x4096 bfloat16", "ms")
        calls: dict[str, Callable[[Tensor], object]] = {
            "x.to(float8_e4m3fn)": lambda x: x.to(torch.float8_e4m3fn)
        }
        for dtype, block in (
            (torch.float8_e4m3fn, (1, 128)),
            (torch.float8_e4m3fn, (128, 128)),
            (torch.float8_e4m3fn, (-1, -1)),
            (torch.int8, (1, -1)),
            ("int4", (1, 128)),
        ):
            calls[f"{dtype} {block}"] = lambda x, d=dtype, b=block: torch_ck.quantize(x, d, b)
        copies = self.arena.copies([x])
        for name, call in calls.items():
            print_row(name, milliseconds(call, copies, self.options.budget))

    def model(self) -> None:
        """The demo's model with random weights, so that nothing is downloaded."""
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=49152,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        models = {"bfloat16": LlamaForCausalLM(config).bfloat16().eval()}
        for scheme in ("fp8-block", "int4-group"):
            models[scheme] = torch_ck.quantize_model(copy.deepcopy(models["bfloat16"]), scheme)
        prompt = torch.randint(config.vocab_size, (1, 32))
        tokens = 24

        def speed(model: LlamaForCausalLM) -> float:
            start = time.perf_counter()
            model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
            return tokens / (time.perf_counter() - start)

        rounds = [[speed(model) for model in models.values()] for _ in range(3)]
        print_header("SmolLM2-135M's shapes", *models)
        print_row("tokens/s", *map(max, zip(*rounds, strict=True)))


def print_row(*cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.3g}" for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def main() -> None:
    parts = ["memory", "shapes", "small", "scaling", "quantize", "model"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=int, default=[1, 16, 512])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    layouts = ["preshuffled", "permute-n", "plain"]
    parser.add_argument("--layout", choices=layouts, default=layouts[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--budget", type=float, default=0.05, help="seconds for a figure's round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"{targets_of('cpu')}, {options.threads} threads, PyTorch {torch.__version__}")
    bench = Bench(options)
    for part in options.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
