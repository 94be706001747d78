"""A target and drafters whose every answer is known."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.attention import KVCache, PageTable
from dflash_jax.models import Pending


def greedy(max_new_tokens, **options):
    return dj.SamplingParams(temperature=0, max_new_tokens=max_new_tokens, **options)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


@jax.jit
def one_pass_logits(target, tokens):
    batch, rows = tokens.shape
    table, counts = PageTable(jnp.zeros((batch, 1), int), jnp.zeros(batch, int)), jnp.full(batch, rows)
    return target.logits(target.forward(target.empty_cache(1, 16), table, tokens, counts).hidden)


class Table(struct.PyTreeNode):
    """A target whose logits depend on the last token alone. Its cache holds the committed token ids."""

    embedding: jax.Array
    layer_count = 1
    max_context = 4096

    @classmethod
    def following(cls, successors):
        return cls(jax.nn.one_hot(jnp.array(successors), len(successors)) * 30)

    def empty_cache(self, pages, page_size):
        return KVCache.empty(layers=1, pages=pages, kv_heads=1, head_dim=1, dtype=jnp.int32, page_size=page_size)

    def forward(self, cache, table, tokens, counts, ancestors=None, taps=()):
        return Pending(self.embedding[tokens], tokens[..., None], tokens)

    def logits(self, hidden):
        return hidden

    def commit(self, cache, table, pending, counts, path=None):
        rows = pending.rows if path is None else jnp.take_along_axis(pending.rows, path, axis=1)
        return cache.write(table, rows[None, ..., None, None], rows[None, ..., None, None], counts)


COUNTER = Table.following([*range(1, 50), 0])


class Follower(dj.Drafter):
    """Follows a `Table`'s most likely tokens."""

    drafts: int = struct.field(pytree_node=False)

    def propose(self, cache, target, history):
        tokens = [history.anchor]
        for _ in range(self.drafts):
            tokens.append(target.embedding[tokens[-1]].argmax(axis=-1))
        return dj.Tree.chain(history.anchor, jnp.stack(tokens[1:], axis=1))


class Scripted(dj.Drafter):
    """Reads ahead in each row's known text. A node with a shift is wrong by that much."""

    texts: jax.Array
    parents: jax.Array
    shifts: jax.Array

    @classmethod
    def chain(cls, texts, drafts, shift=0):
        return cls(texts, jnp.maximum(jnp.arange(drafts + 1) - 1, 0), jnp.full(drafts + 1, shift))

    def propose(self, cache, target, history):
        shape = dj.Tree(jnp.zeros((len(history.tokens), len(self.parents)), int), self.parents[None])
        texts = self.texts[: len(history.tokens)]
        right = jnp.take_along_axis(texts, history.table.lengths[:, None] + shape.depths(), axis=1, mode="clip")
        return shape.replace(tokens=(right + self.shifts) % len(target.embedding))


class Babbler(dj.Drafter):
    """Proposes nonsense: ids outside the vocabulary, a wrong anchor, and parents that form no tree."""

    nodes: int = struct.field(pytree_node=False)

    def propose(self, cache, target, history):
        key = jax.random.key(history.table.lengths.sum())
        tokens, parents = jax.random.randint(key, (2, len(history.tokens), self.nodes), -5, len(target.embedding) + 5)
        return dj.Tree(tokens, parents // 4)


class Listener(dj.Drafter):
    """Its cache is what it last observed."""

    layers: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def taps(self):
        return self.layers

    def observe(self, cache, committed):
        return committed


def prefilled(target, drafter, prompt, chunk, chunks=1):
    """The state after that many chunks. The drafter observes them apart, so all drafters share the target's program."""
    listener, pages, page_size = Listener(drafter.taps), 16, 4
    caches, cache = decoding.Caches.empty(target, listener, pages, page_size), drafter.empty_cache(pages, page_size)
    state = decoding.DecodeState.create(target, listener, [prompt], greedy(40), max_context=64, caches=caches)
    for _ in range(chunks):
        state, _ = jax.jit(decoding.prefill, static_argnums=3)(target, listener, state, chunk)
        cache = jax.jit(type(drafter).observe)(drafter, cache, state.caches.drafter)
        state = state.replace(caches=state.caches.replace(drafter=None))
    return state.replace(caches=state.caches.replace(drafter=cache))
