"""One DeepSeek-V4-Flash layer of each kind in transformers (5.17 or 5.27), with its faster way to run the experts.

The layer runs as transformers runs it, with no CUDA graph, so the time includes launching its kernels.
"""

import copy
import gc
import statistics
import time

import torch
import transformers

from benchmarks import workloads as w

# The others loop over the experts in Python or download kernels.
EXPERTS = "grouped_mm", "batched_mm"
WARM_UPS, CALLS = 2, 7
PERIOD = max(w.V4_LAYERS.values())


def make_model(ratio, device):
    """A model of one routed layer, which prepares that layer's masks and rotations."""
    schedule = {"num_hidden_layers": 1, "compress_ratios": [ratio], "num_hash_layers": 0}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(w.V4_FLASH), **schedule)
    with torch.device(device):
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def feed(model, cache, tokens):
    # Larger than the initial embeddings, which attention would drown, sending every token to the same experts.
    inputs = torch.randn(1, tokens, model.config.hidden_size, device=model.device, dtype=torch.bfloat16)
    model(inputs_embeds=inputs, past_key_values=cache)


def filled_cache(model, ratio, context):
    """A short prefill makes the window and the unfinished chunks. Random entries stand for the rest."""
    cache, fed = transformers.DynamicCache(config=model.config), PERIOD + context % PERIOD
    model.set_experts_implementation("grouped_mm")  # batched_mm would copy the experts for every token.
    feed(model, cache, fed)
    layer = cache.layers[0]
    layer.cumulative_length = context
    if ratio:
        counted = hasattr(layer, "entry_count")  # As in 5.17.
        entries, added = layer.compressed_kv if counted else layer.compressed_states, (context - fed) // ratio
        for name, old in entries.items():
            entries[name] = old.new_empty(1, old.shape[1] + added, old.shape[2]).normal_()
            if counted:
                layer.entry_count[name] += added
    return cache


def layer_seconds(model, cache, experts):
    times, layer = [], model.layers[0]

    def note(*_):
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    model.set_experts_implementation(experts)
    with layer.register_forward_pre_hook(note), layer.register_forward_hook(note):
        for _ in range(WARM_UPS + CALLS):
            feed(model, copy.deepcopy(cache), w.V4_NODES)
    return statistics.median([end - start for start, end in zip(times[::2], times[1::2], strict=True)][WARM_UPS:])


def longest_run(model, ratio):
    """The longest context that fits, and the time there."""
    context = w.V4_CONTEXT
    while context >= PERIOD:
        try:
            cache = filled_cache(model, ratio, context)
            return context, min(layer_seconds(model, cache, experts) for experts in EXPERTS)
        except torch.OutOfMemoryError:
            # The new tokens still end a chunk.
            cache, context = None, (context + w.V4_NODES) // 2 - w.V4_NODES
    raise MemoryError("the layer does not fit at any context")


@torch.no_grad()
def measure(device="cuda"):
    torch.manual_seed(0)
    for kind, ratio in w.V4_LAYERS.items():
        context, seconds = longest_run(make_model(ratio, device), ratio)
        w.report(w.v4_layer_label(kind), seconds * 1e6)
        w.report(w.v4_context_label(kind), context)
        gc.collect()  # Each layer has 13 GB of experts.


if __name__ == "__main__":
    w.work(measure)
