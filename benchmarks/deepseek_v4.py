"""DeepSeek-V4-Flash's attention, indexer and whole layers, on random weights and caches, without dispatch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads as w
from benchmarks.random_models import RandomCheckpoint
from benchmarks.timing import device_seconds, in_place, noise
from dflash_jax.attention import PageTable
from dflash_jax.models import load_target
from pallas_kernels import PagedEntries, Window, choose_entries, latent_attention

HEADS, DIM, INDEX_DIM, TOP, WINDOW = 64, 512, 128, 512, 128
NODES, CONTEXT, WIDTH = w.V4_NODES, w.V4_CONTEXT, 2**20 // w.PAGE_SIZE
# Enough that what a call reads has left L2 by its next turn.
CALLS = 16
# Batch, rows, context, and whether the rows are a draft.
OTHER_PASSES = [(1, 8, 4000, True), (32, 4, 30_000, True), (1, 2048, 100_000, False)]


def shuffled_table(batch, context):
    """The table is as wide as the model's limit, as an engine's is by default."""
    pages = np.random.default_rng(0).permutation(WIDTH).reshape(batch, -1)
    return PageTable(jnp.array(np.pad(pages, ((0, 0), (0, WIDTH - pages.shape[1])))), jnp.full(batch, context))


def make_entries(ratio, dim, layers):
    table, pages = shuffled_table(1, CONTEXT), noise(0, layers, WIDTH, w.PAGE_SIZE // ratio, dim)
    new, visible = noise(1, 1, -(-NODES // ratio), dim), (table.next_positions(NODES) + 1) // ratio
    return PagedEntries(pages, jnp.array([0]), table.pages, table.lengths // ratio, new, visible)


def attention_case(ratio):
    def program(queries, keys, window, entries, choices):
        """Each call's queries are the last one's output, which keeps them in order."""
        for call, chosen in enumerate(choices):
            entries = entries._replace(layer=np.array([call % len(entries.pages)]))
            queries, _ = latent_attention(queries, keys, np.array([NODES]), np.zeros(HEADS), window, entries, chosen)
        return queries

    random = np.random.default_rng(0)
    draws = np.sort([random.choice(CONTEXT // 4, TOP, replace=False) for _ in range(CALLS * NODES)])
    choices = list(jnp.array(draws).reshape(CALLS, 1, NODES, TOP)) if ratio == 4 else [None] * CALLS
    window = Window(noise(2, 1, 1, WINDOW, DIM), jnp.array([0]), jnp.array([0]), jnp.array([CONTEXT]))
    entries = make_entries(ratio, DIM, 1 if ratio == 4 else CALLS)
    return jax.jit(program), noise(3, 1, NODES, HEADS, DIM), noise(4, 1, NODES, DIM), window, entries, choices


def indexer_case():
    def program(queries, weights, entries):
        """Each call's layer depends on the last one's result, which keeps them in order."""
        chosen = np.zeros((1, 1, 1), int)
        for call in range(CALLS):
            layer = (chosen[0, 0, :1] >> 30) + call % len(entries.pages)
            chosen = choose_entries(queries, weights, entries._replace(layer=layer), TOP)
        return chosen

    queries, weights = noise(2, 1, NODES, HEADS, INDEX_DIM), noise(3, 1, NODES, HEADS, dtype="float32")
    return jax.jit(program), queries, weights, make_entries(4, INDEX_DIM, 4)


def one_layer(ratio):
    schedule = {"num_hidden_layers": 1, "compress_ratios": [ratio], "num_hash_layers": 0, "vocab_size": 4096}
    target = load_target(RandomCheckpoint(w.V4_FLASH | schedule))
    # So that tokens differ enough to choose their own experts.
    return target.replace(embedding=target.embedding * 50)


def forward_and_commit(cache, target, table, tokens, drafted):
    (batch, rows), counts = tokens.shape, jnp.full(len(tokens), tokens.shape[1])
    ancestors = jnp.broadcast_to(jnp.tri(rows, dtype=bool), (batch, rows, rows)) if drafted else None
    pending = target.forward(cache, table, tokens, counts, ancestors=ancestors)
    # As in a round, the count depends on the result, so that the write follows every read.
    accepted = counts * jnp.isfinite(pending.hidden[:, -1, 0])
    return target.commit(cache, table, pending, accepted), pending.hidden


def layer_program(target, batch=1, rows=NODES, context=CONTEXT, drafted=True):
    empty = target.empty_cache(WIDTH, w.PAGE_SIZE, batch)
    cache = jax.tree.map(lambda each: noise(0, *each.shape).astype(each.dtype), empty)
    for name, each in cache.compressed.items():  # A pool's sum must be positive.
        cache.compressed[name] = each.replace(state=jax.tree.map(jnp.abs, each.state))
    tokens = jnp.array(np.random.default_rng(0).integers(len(target.embedding), size=(batch, rows)))
    function = functools.partial(forward_and_commit, drafted=drafted)
    program = in_place(function, cache, target, shuffled_table(batch, context), tokens)
    assert jnp.isfinite(program()[1][0]).all()
    return program


def measure():
    cases = {"ratio-128 attention": attention_case(128), "ratio-4 attention": attention_case(4)}
    for name, case in (cases | {"indexer": indexer_case()}).items():
        w.report(f"V4-Flash {name}, {NODES} nodes, context {CONTEXT} (us)", device_seconds(*case) / CALLS * 1e6)
    for kind, ratio in w.V4_LAYERS.items():
        target = one_layer(ratio)
        w.report(w.v4_layer_label(kind), device_seconds(layer_program(target)) * 1e6)
        w.report(w.v4_context_label(kind), CONTEXT)
        for batch, rows, context, drafted in OTHER_PASSES:
            seconds = device_seconds(layer_program(target, batch, rows, context, drafted))
            w.report(f"V4-Flash layer, {kind}, {batch} x {rows} rows, context {context} (us)", seconds * 1e6)
        del target


if __name__ == "__main__":
    w.work(measure)
