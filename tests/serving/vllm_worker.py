"""Imported by each of vLLM's workers. PyPI's wheel has no CPU kernels, so PyTorch stands in."""

import torch
from vllm import _cpu_ops
from vllm.platforms import current_platform


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [blocks, heads, block size, dim]."""
    size, live = key_cache.shape[2], slots >= 0
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // size, :, slots[live] % size] = new[: len(slots)][live]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache)
        )
        q = query[rows].transpose(0, 1)
        mask = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
        attended = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), mask, scale=scale, enable_gqa=True
        )
        output[rows] = attended.transpose(0, 1)


if current_platform.is_cpu():
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend


def taken_layers(model):
    return [
        name
        for name, module in model.named_modules()
        if type(vars(module).get("quant_method")).__module__.startswith("torch_ck")
    ]


class Extension:
    def taken_layers(self):
        return taken_layers(self.model_runner.get_model())
