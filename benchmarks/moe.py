"""Times `quant_moe` on whole mixtures, from bfloat16 input and unsorted ids.

Each call of a graph has fresh routing. The floor is the larger of the chosen experts' bytes at the
memory's bandwidth and the operations at the tensor cores' rate. On a CPU it is the measured time to
read as many bytes.
"""

import argparse
import csv
import functools
import statistics
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import timing
import torch
from cpu import READS
from torch import Tensor

import torch_ck

ROUTINGS = 8
CHECKED_TOKENS = 16


@dataclass(frozen=True)
class Mixture:
    scheme: str
    experts: int
    choices: int
    hidden: int
    inner: int


MIXTURES = {
    "qwen3-30b": Mixture("fp8-block", 128, 8, 2048, 768),
    "deepseek-tp8": Mixture("fp8-block", 256, 8, 7168, 256),
    "gpt-oss-20b": Mixture("mxfp4", 32, 4, 2880, 2880),
    "qwen3-30b-int4": Mixture("int4-group", 128, 8, 2048, 768),
    "mixtral": Mixture("fp8-block", 8, 2, 4096, 14336),
    "glm-4.5-tp4": Mixture("fp8-block", 160, 8, 5120, 384),
    "kimi-k2-tp8": Mixture("int4-group", 384, 8, 7168, 256),
    "qwen3-30b-nvfp4": Mixture("nvfp4", 128, 8, 2048, 768),
}
# The weights' dtype, block and scale dtype.
SCHEMES: dict[str, tuple[Any, tuple[int, int], torch.dtype]] = {
    "fp8-block": (torch.float8_e4m3fn, (128, 128), torch.float32),
    "int4-group": ("int4", (1, 128), torch.bfloat16),
    "mxfp4": ("fp4", (1, 32), torch.uint8),
    "nvfp4": ("fp4", (1, 16), torch.float8_e4m3fn),
}


class Layer:
    def __init__(self, mixture: Mixture, device: torch.device) -> None:
        self.mixture, self.device = mixture, device
        self.dtype, self.block, scale_dtype = SCHEMES[mixture.scheme]
        self.quantizes = mixture.scheme == "fp8-block"
        if (
            self.quantizes
            and torch.version.hip
            and "gfx942" in str(torch.cuda.get_device_properties(device))
        ):
            self.dtype = torch.float8_e4m3fnuz
        self.weights, self.scales = [], []
        self.peers: dict[str, Any] = {}
        for n, k in ((2 * mixture.inner, mixture.hidden), (mixture.hidden, mixture.inner)):
            values = torch.randn(mixture.experts, n, k, device=device, dtype=torch.bfloat16)
            weight, scale = torch_ck.quantize(
                values.mul_(k**-0.5), self.dtype, self.block, scale_dtype=scale_dtype
            )
            self.weights.append(torch_ck.preshuffle(weight))
            self.scales.append(scale)
        self.expert_bytes = sum(t[0].nbytes for t in self.weights + self.scales)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return torch_ck.quant_moe(
            x,
            *self.weights,
            ids,
            weights,
            *self.scales,
            w_in_block_size=self.block,
            w_out_block_size=self.block,
            input_dtype=self.dtype if self.quantizes else None,
        )

    def product(self, index: int, expert: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """In float64, with the sum of the terms' squares."""
        weight = torch_ck.unshuffle(self.weights[index][expert])
        w = torch_ck.dequantize(weight, self.scales[index][expert], self.block).double()
        a = (
            torch_ck.dequantize(*torch_ck.quantize(x.float(), self.dtype))
            if self.quantizes
            else x.bfloat16()
        )
        return a.double() @ w.T, a.double().square() @ w.T.square()

    def add_peer(self, backend: str) -> None:
        from vllm_experts import Experts  # vLLM is optional

        scheme, *sizes = astuple(self.mixture)
        plain = [torch_ck.unshuffle(weight) for weight in self.weights]
        try:
            self.peers[backend] = Experts(backend, scheme, sizes, plain, self.scales)
        except (KeyError, ValueError, NotImplementedError) as error:
            print(f"vLLM's {backend} does not take {scheme}: {error}")

    def check(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor, slack: int = 1) -> None:
        """Holds every element of some tokens to the bound of the tests."""
        tokens = torch.linspace(0, len(x) - 1, min(len(x), CHECKED_TOKENS), device=x.device).long()
        out, x, ids, weights = out[tokens], x[tokens], ids[tokens], weights[tokens]
        expected, squares = torch.zeros(2, *x.shape, dtype=torch.float64, device=x.device)
        for expert in ids.unique().tolist():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = self.product(0, expert, x[rows])[0].chunk(2, dim=1)
            sums, terms = self.product(1, expert, torch.nn.functional.silu(gate) * up)
            expected[rows] += weights[rows, slots, None] * sums
            squares[rows] += weights[rows, slots, None].square() * (terms + sums.square())
        bound = 2**-8 * expected.abs() + (2**-3 if self.quantizes else 2**-6) * squares.sqrt()
        if not ((out - expected).abs() <= slack * bound).all():
            raise SystemExit(f"a wrong result for {self.mixture} on {len(tokens)} tokens")


def route(
    mixture: Mixture, tokens: int, skewed: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Skewed routing favours the expert of rank r by 1/r."""
    ranks = 1 + torch.randperm(mixture.experts, device=device)
    shares = (1 / ranks if skewed else torch.ones(mixture.experts, device=device)).expand(
        tokens, -1
    )
    weights = torch.rand(tokens, mixture.choices, device=device).softmax(1)
    return shares.multinomial(mixture.choices).int(), weights


def measure(layer: Layer, tokens: int, skewed: bool, limits: list[float]) -> dict[str, float]:
    """Our microseconds, the floor's, and each peer's."""
    mixture, device = layer.mixture, layer.device
    torch.manual_seed(0)  # the time for few tokens follows the number of experts drawn
    x = torch.randn(tokens, mixture.hidden, device=device, dtype=torch.bfloat16)
    count = ROUTINGS * (4 if tokens < 16 else 1)
    routings = [route(mixture, tokens, skewed, device) for _ in range(count)]
    calls = {name: peer.on(x) for name, peer in layer.peers.items()}
    calls["ours"], contenders = functools.partial(layer, x), {}
    for name, call in calls.items():
        # The peers round at more places.
        layer.check(call(*routings[0]), x, *routings[0], slack=1 if name == "ours" else 4)
        contenders[name] = timing.Contender(lambda i, call=call: call(*routings[i]), count)
    read = statistics.mean(len(ids.unique()) for ids, _ in routings) * layer.expert_bytes
    if device.type == "cpu":
        words = layer.weights[0].view(torch.uint8).flatten().view(torch.int64)
        parts = words.split(min(int(read) // 8, len(words)))[:-1] or [words]
        for name, reduce in READS.items():
            contenders[name] = timing.Contender(lambda i, f=reduce: f(parts[i]), len(parts))
    replays = {name: timing.Replay(each, device, 1e-3) for name, each in contenders.items()}
    times = timing.device_microseconds(replays, device, 7)
    if device.type == "cpu":
        times["floor"] = min(map(times.pop, READS)) * read / parts[0].nbytes
    operations = 6 * tokens * mixture.choices * mixture.hidden * mixture.inner
    rate = limits[1] if layer.quantizes else limits[1] / 2
    return {"floor": max(read / limits[0], operations / rate) / 1e6} | times


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixtures", nargs="+", choices=MIXTURES, default=list(MIXTURES)[:4])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 8192])
    parser.add_argument("--skewed", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--limits", nargs=2, type=float, default=[3.0, 1600], help="TB/s, FP8 TFLOPS"
    )
    parser.add_argument(
        "--peers", type=Path, help="a CSV of mixture, tokens and a peer's microseconds"
    )
    parser.add_argument(
        "--vllm", nargs="+", default=[], metavar="BACKEND", help="values of its --moe-backend"
    )
    arguments = parser.parse_args(words)
    device = timing.use_device(arguments.device)
    rows = (
        csv.reader(arguments.peers.read_text("utf-8-sig").splitlines()) if arguments.peers else []
    )
    peers = {(name, int(tokens)): float(time) for name, tokens, time in filter(None, rows)}
    print(timing.describe(device))
    print(f"{'mixture':16} {'tokens':>6} {'us':>8} {'floor':>8} {'floor/us':>8} {'peer/us':>8}")
    ratios: dict[int, list[float]] = {}
    for name in arguments.mixtures:
        layer = Layer(MIXTURES[name], device)
        for backend in arguments.vllm:
            layer.add_peer(backend)
        for tokens in arguments.tokens:
            times = measure(layer, tokens, arguments.skewed, arguments.limits)
            ours, floor = times.pop("ours"), times.pop("floor")
            if (name, tokens) in peers:
                times["recorded"] = peers[name, tokens]
            line = f"{name:16} {tokens:6} {ours:8.1f} {floor:8.1f} {floor / ours:8.2f}"
            if times:
                ratios.setdefault(tokens, []).append(min(times.values()) / ours)
                line += f" {ratios[tokens][-1]:8.2f}"
                line += "".join(f"  {peer} {time:.1f}" for peer, time in times.items())
            print(line, flush=True)
    for tokens, each in ratios.items():
        print(f"{tokens} tokens: mean {statistics.geometric_mean(each):.2f}, worst {min(each):.2f}")


if __name__ == "__main__":
    main()
