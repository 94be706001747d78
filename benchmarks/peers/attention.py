"""FlashInfer's paged attention: the faster of its fa2 and fa3 kernels."""

import functools

import flashinfer
import torch

from benchmarks import workloads as w
from benchmarks.peers.timing import replay_seconds


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def ints(values):
    return torch.as_tensor(values).to("cuda", torch.int32)


class Paged:
    """A planned attention call over shuffled pages, and a pool for each layer."""

    def __init__(self, layers, batch, queries, keys, heads, kv_heads, dim, backend="fa2", causal=True):
        width, starts = -(-keys // w.PAGE_SIZE), torch.arange(batch + 1)
        self.pools = normal(layers, batch * width, 2, kv_heads, w.PAGE_SIZE, dim).unbind()
        self.pages, self.page_starts = ints(torch.randperm(batch * width)), ints(starts * width)
        self.last_lengths = ints([(keys - 1) % w.PAGE_SIZE + 1] * batch)
        workspace = torch.zeros(2**28, device="cuda", dtype=torch.uint8)
        self.wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
        table = self.page_starts, self.pages, self.last_lengths
        self.wrapper.plan(
            ints(starts * queries), *table, heads, kv_heads, dim, w.PAGE_SIZE, causal=causal, q_data_type=torch.bfloat16
        )


def repeat(paged, calls, queries):
    for call in range(calls):
        queries, _ = paged.wrapper.run(queries, paged.pools[call % len(paged.pools)], return_lse=True)


def measure():
    for shape in w.ATTENTION:
        layers, calls = w.rotation(*shape)
        queries, times = normal(shape[0] * shape[1], w.HEADS, w.HEAD_DIM), []
        for backend in ("fa2", "fa3"):
            paged = Paged(layers, *shape, w.HEADS, w.KV_HEADS, w.HEAD_DIM, backend)
            times.append(replay_seconds(functools.partial(repeat, paged, calls, queries)))
        w.report(w.attention_label(*shape), min(times) / calls * 1e6)


if __name__ == "__main__":
    w.work(measure)
