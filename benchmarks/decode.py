"""Tokens per second at batch 1 for a model of Llama-3-8B's shape, quantized and in bfloat16.

Every contender runs the same code on the same random weights: merged projections, each block under
`torch.compile`, and the whole step in one graph. The embedding and the head stay in bfloat16.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

import torch_ck

WIDTH, HIDDEN, VOCABULARY = 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    even, odd = x.float().chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((even * cos - odd * sin, odd * cos + even * sin), dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, context: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.register_buffer("keys", torch.randn(KV_HEADS, context, HEAD_SIZE))
        self.register_buffer("values", torch.randn(KV_HEADS, context, HEAD_SIZE))

    def forward(self, x: Tensor, position: Tensor, angles: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).view(-1, 1, HEAD_SIZE)
        query, key, value = heads.split((HEADS, KV_HEADS, KV_HEADS))
        self.keys[:, position] = rotate(key, angles)
        self.values[:, position] = value
        # For one token, attention is two small reductions, which the compiler fuses.
        query = rotate(query, angles).view(KV_HEADS, -1, 1, HEAD_SIZE)
        scores = (query.float() * self.keys[:, None]).sum(-1) * HEAD_SIZE**-0.5
        is_future = torch.arange(scores.shape[-1], device=x.device) > position
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        attended = (weights[..., None] * self.values[:, None]).sum(-2)
        x = x + self.out(attended.to(x.dtype).view(1, WIDTH))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(context) for _ in range(layers))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        exponents = torch.arange(0, HEAD_SIZE, 2, dtype=torch.float32) / HEAD_SIZE
        self.register_buffer("frequencies", 500000.0**-exponents)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, angles = self.embedding(token), position * self.frequencies
        for block in self.blocks:
            x = block(x, position, angles)
        return self.lm_head(self.norm(x))


def prepare(model: Decoder, start: int, tokens: int) -> tuple[Callable[[], float], Tensor]:
    """Returns a function that times `tokens` greedy steps, and the first step's logits."""
    for block in model.blocks:
        block.compile(fullgraph=True, dynamic=False)  # all blocks share one compilation
    token, position = torch.tensor([1], device="cuda"), torch.tensor([start], device="cuda")
    model(token, position)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, position)
        token.copy_(logits.argmax(-1))
        position.add_(1)
    graph.replay()

    def tokens_per_second() -> float:
        token.fill_(1)
        position.fill_(start)
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(tokens):
            graph.replay()
        torch.cuda.synchronize()
        return tokens / (time.perf_counter() - begin)

    return tokens_per_second, logits.float()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=["fp8-block", "int4-group"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=128, help="tokens already in the cache")
    parser.add_argument("--tokens", type=int, default=128, help="tokens generated in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        original = Decoder(arguments.layers, arguments.prompt + arguments.tokens).eval()
    torch.set_default_dtype(torch.float32)
    models = {"bfloat16": original}
    for scheme in arguments.schemes:
        shared = {id(weight): weight for weight in original.parameters()}  # copied by reference
        models[scheme] = torch_ck.quantize_model(copy.deepcopy(original, shared), scheme)
    runs = {name: prepare(m, arguments.prompt, arguments.tokens) for name, m in models.items()}
    speeds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.rounds):
        for name, (run, _logits) in runs.items():
            speeds[name].append(run())

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.layers} layers")
    print(f"{'scheme':<12}{'tokens/s':>10}{'ratio':>8}{'cosine of logits':>18}")
    for name, (_, logits) in runs.items():
        speed = statistics.median(speeds[name])
        cosine = torch.cosine_similarity(logits, runs["bfloat16"][1]).item()
        ratio = speed / statistics.median(speeds["bfloat16"])
        print(f"{name:<12}{speed:>10.1f}{ratio:>8.2f}{cosine:>18.4f}")
        if not cosine > 0.8:
            raise SystemExit(f"the logits of {name} do not follow those of bfloat16")


if __name__ == "__main__":
    main()
