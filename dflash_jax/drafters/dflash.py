"""DFlash: a few layers that fill in a whole block of masked tokens in one pass, from the target's states."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Float32, Int32

from dflash_jax.attention import KVCache
from dflash_jax.drafters.base import Committed, Drafter, History
from dflash_jax.drafters.trees import grow_tree
from dflash_jax.models import Shortlist, Target
from dflash_jax.models.decoder import Decoder, Projection, convert_weights
from dflash_jax.tree import Tree
from pallas_kernels import Weight, backend, rotate_qkv
from pallas_kernels.sampling import best_token
from pallas_kernels.weights import quantize

# 8-bit weights are faster only while a product waits for them: when they are many and its rows are few.
_EIGHT_BIT_LEAST_SIZE = 2**22
_EIGHT_BIT_LAYER_ROWS, _EIGHT_BIT_HEAD_ROWS = 64, 128


@dataclasses.dataclass(frozen=True)
class DFlashConfig:
    block_size: int
    mask_token_id: int
    taps: tuple[int, ...]
    causal: tuple[bool, ...]  # Whether each layer's block rows look only backwards.
    target_layers: int
    target_hidden_size: int
    vocab_size: int
    shifted: bool = False  # Slot j predicts the token after it, rather than its own.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def check(self, target: Target) -> None:
        vocab_size, hidden_size = target.embedding.shape
        sizes = {
            "hidden size": (self.target_hidden_size, hidden_size),
            "vocabulary size": (self.vocab_size, vocab_size),
            "layer count": (self.target_layers, target.layer_count),
        }
        if wrong := [f"{name} {ours}, not {theirs}" for name, (ours, theirs) in sizes.items() if ours != theirs]:
            raise ValueError(f"the drafter is for another model, one with {'; '.join(wrong)}")


class Weights(struct.PyTreeNode):
    """What a round reads."""

    decoder: Decoder
    fc: Projection
    context_kv: Projection
    head: Projection


class DFlash(Drafter):
    decoder: Decoder
    fc: Projection
    context_gain: Float[Array, " hidden"]
    context_kv: Projection  # `context_projection(decoder)`, kept so that a round need not rebuild it.
    config: DFlashConfig = struct.field(pytree_node=False)
    # Each of these replaces the target's.
    embedding: Float[Array, "vocab hidden"] | None = None
    mask_embedding: Float[Array, " hidden"] | None = None
    head: Float[Array, "draft_vocab hidden"] | None = None
    head_token_ids: Int32[Array, " draft_vocab"] | None = None
    eight_bit: Weights | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.config.taps

    def check(self, target: Target) -> None:
        self.config.check(target)
        if self.context_gain.dtype != target.embedding.dtype:
            raise ValueError(f"the drafter is {self.context_gain.dtype} but the target is {target.embedding.dtype}")

    def prepare(self, target: Target) -> Self:
        """On a GPU, outside the exact mode, adds an 8-bit copy of its weights and the head."""
        return self.with_eight_bit(target) if backend.on_gpu() and self.context_gain.dtype == jnp.bfloat16 else self

    def with_eight_bit(self, target: Target, least_size: int = _EIGHT_BIT_LEAST_SIZE) -> Self:
        """Small batches then draft from an 8-bit copy of each matrix of at least `least_size` weights."""
        weights = Weights(self.decoder, self.fc, self.context_kv, Projection(self._head(target)))
        return self.replace(eight_bit=convert_weights(weights, quantize, least_size))

    def multiplied_weights(self, target: Target) -> Any:
        return self.decoder, self._head(target)

    def empty_cache(self, pages: int, page_size: int) -> KVCache:
        return self.decoder.empty_cache(pages, page_size)

    def observe(self, cache: KVCache, committed: Committed) -> KVCache:
        """Every layer's context keys and values come from one projection of the taps."""
        decoder, config, (batch, rows, _) = self.decoder, self.decoder.config, committed.taps.shape
        weights = self._layers(batch * rows)
        nothing = jnp.zeros((batch, rows, config.hidden_size), committed.taps.dtype)
        _, features, gain = decoder.add(nothing, committed.taps, weights.fc, self.context_gain)
        context = decoder.project(features, weights.context_kv, gain=gain)
        context = context.reshape(batch, rows, len(decoder.layers), config.kv_heads, 2, config.head_dim)
        cos, sin = config.rope(committed.table.next_positions(rows))
        rotate = functools.partial(rotate_qkv, cos=cos, sin=sin, eps=config.eps, implementation="xla")
        gains = jnp.array([layer.head_gains for layer in decoder.layers])
        _, keys, values = jax.vmap(rotate, in_axes=2)(context, gains=gains)
        return cache.write(committed.table, keys, values, committed.counts, implementation=config.implementation)

    def block_logits(
        self, cache: KVCache, target: Target, history: History
    ) -> Float32[Array, "batch slots draft_vocab"]:
        """Scores at each slot of the block. Unless the drafter is shifted, those of slot 0 mean nothing."""
        config = self.config
        # A small tree cannot reach the late slots, so they are not run.
        slot = jnp.arange(min(config.block_size, (history.nodes or config.block_size + 1) - config.shifted))
        rows = len(history.tokens) * len(slot)
        decoder = self._layers(rows).decoder
        head = self.eight_bit.head.weight if self.eight_bit and rows <= _EIGHT_BIT_HEAD_ROWS else self._head(target)
        # As in z-lab's loop, the last block shrinks to the budget, which changes what its slots see.
        counts = jnp.where(history.budgets > 0, jnp.minimum(history.budgets + (not config.shifted), len(slot)), 0)
        options: dict[str, Any] = {"counts": counts, "implementation": decoder.config.implementation}

        def attend(layer: int, *qkv: Array) -> Array:
            window, causal = decoder.config.windows[layer], config.causal[layer]
            return cache.attend(history.table, layer, *qkv, window=window, causal=causal, **options)[0]

        embedding = target.embedding if self.embedding is None else self.embedding
        mask = embedding[config.mask_token_id] if self.mask_embedding is None else self.mask_embedding
        block = jnp.where(slot[:, None] == 0, embedding.at[history.anchor].get(mode="clip")[:, None], mask)
        outputs, _ = decoder(block * config.embedding_scale, history.table.next_positions(len(slot)), attend)
        shortlist = self._shortlist(history)
        logits = decoder.logits(outputs[-1], shortlist.head if shortlist else head) * config.logit_scale
        return config.logit_cap * jnp.tanh(logits / config.logit_cap) if config.logit_cap else logits

    def propose(self, cache: KVCache, target: Target, history: History) -> Tree:
        logits, shortlist = self.block_logits(cache, target, history), self._shortlist(history)
        ids, skip = shortlist.ids if shortlist else self.head_token_ids, int(not self.config.shifted)
        if history.nodes is not None:
            implementation = self.decoder.config.implementation
            return grow_tree(logits, ids, history, history.nodes, skip=skip, implementation=implementation)
        drafts = best_token(logits[:, skip:])
        return Tree.chain(history.anchor, drafts if ids is None else ids[drafts])

    def _head(self, target: Target) -> Weight:
        return target.head if self.head is None else self.head

    def _shortlist(self, history: History) -> Shortlist | None:
        return history.shortlist if self.head is None else None

    def _layers(self, rows: int) -> Weights | Self:
        return self.eight_bit if self.eight_bit and rows <= _EIGHT_BIT_LAYER_ROWS else self


def context_projection(decoder: Decoder) -> Projection:
    """The key and value rows of every layer's QKV projection, as one matrix."""
    config = decoder.config

    def join(*layers: Array) -> Array:
        rest = layers[0].shape[1:]
        rows = [layer.reshape(config.kv_heads, -1, config.head_dim, *rest)[:, -2:] for layer in layers]
        return jnp.stack(rows).reshape(-1, *rest)

    return jax.tree.map(join, *(layer.qkv for layer in decoder.layers))
