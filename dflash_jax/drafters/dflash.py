"""DFlash: a few layers that fill in a whole block of masked tokens in one pass, from the target's states.

DFlash2 and DSpark are the same layers with optional parts.
"""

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
from dflash_jax.drafters.layouts import Family
from dflash_jax.drafters.transitions import Transitions
from dflash_jax.drafters.trees import grow_tree
from dflash_jax.models import DeepseekV4, Shortlist, Target, mesh_of
from dflash_jax.models.decoder import Attend, Decoder, Projection, convert_weights
from dflash_jax.sharding import across, kept_whole
from dflash_jax.tree import Tree
from pallas_kernels import Weight, backend, linear, rms_norm, rotate_qkv
from pallas_kernels.sampling import best_token
from pallas_kernels.weights import quantize_all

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
    family: Family = "dflash"
    shifted: bool = False  # Slot j predicts the token after it, rather than its own.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def check(self, target: Target) -> None:
        if isinstance(target, DeepseekV4):
            raise ValueError("a DFlash drafter cannot read DeepSeek-V4's streams; use drafter='mtp' or 'ngram'")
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
    transitions: Transitions | None = None
    confidence: Projection | None = None
    # Each of these replaces the target's.
    embedding: Float[Array, "vocab hidden"] | None = None
    mask_embedding: Float[Array, " hidden"] | None = None
    head: Float[Array, "draft_vocab hidden"] | None = None
    head_token_ids: Int32[Array, " draft_vocab"] | None = None
    eight_bit: Weights | None = None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.config.taps

    @property
    def confidence_sees_previous(self) -> bool:
        return self.confidence is not None and self.confidence.weight.shape[1] > len(self.context_gain)

    def check(self, target: Target) -> None:
        self.config.check(target)
        if self.context_gain.dtype != target.embedding.dtype:
            raise ValueError(f"the drafter is {self.context_gain.dtype} but the target is {target.embedding.dtype}")
        if self.decoder.config.mesh != mesh_of(target):
            raise ValueError("the drafter is not on the target's mesh; load it with load_drafter(folder, target)")

    def prepare(self, target: Target) -> Self:
        """On one GPU, outside the exact mode, adds an 8-bit copy of its weights and the head."""
        faster = backend.on_gpu() and self.context_gain.dtype == jnp.bfloat16 and not self.decoder.config.mesh
        drafter = self.refreshed()
        return drafter.with_eight_bit(target) if faster else drafter

    def refreshed(self) -> Self:
        """With no copy of its weights that an optimiser could have left behind, or trained apart."""
        return self.replace(context_kv=context_projection(self.decoder), eight_bit=None)

    def with_eight_bit(self, target: Target, least_size: int = _EIGHT_BIT_LEAST_SIZE) -> Self:
        """Small batches then draft from an 8-bit copy of each matrix of at least `least_size` weights."""
        weights = Weights(self.decoder, self.fc, self.context_kv, Projection(self.own_head(target)))
        return self.replace(eight_bit=convert_weights(weights, quantize_all, least_size))

    def multiplied_weights(self, target: Target) -> Any:
        # A Markov head reads its table again for each slot.
        markov = [self.transitions.successors] if self.transitions and not self.transitions.top_k else []
        return self.decoder, self.own_head(target), markov * self.config.block_size

    def empty_cache(self, pages: int, page_size: int) -> KVCache:
        return self.decoder.empty_cache(pages, page_size)

    def observe(self, cache: KVCache, committed: Committed) -> KVCache:
        table, implementation = committed.table, self.decoder.config.implementation
        keys, values = self.context(committed.taps, table.next_positions(committed.taps.shape[1]))
        return cache.write(table, keys, values, committed.counts, implementation=implementation)

    def propose(self, cache: KVCache, target: Target, history: History) -> Tree:
        hidden, logits = self.next_block(cache, target, history)
        shortlist, skip = self._shortlist(history), int(not self.config.shifted)
        ids, anchor = shortlist.ids if shortlist else self.head_token_ids, history.anchor
        if history.nodes is None:
            return Tree.chain(anchor, self.chain(hidden, logits, ids, anchor))
        states, assumed = self.states(hidden[:, skip:]), None
        if self.transitions and not self.transitions.top_k:
            # A Markov head can favour any token, so the candidates are those along its own chain.
            drafts, logits = self.transitions.walk(logits[:, skip:], ids, states, anchor)
            assumed, skip = Tree.chain(anchor, drafts).tokens[:, :-1], 0
        rescore = functools.partial(self._rescore, states, anchor, assumed) if self.config.family != "dflash" else None
        implementation = self.decoder.config.implementation
        return grow_tree(logits, ids, history, history.nodes, skip=skip, rescore=rescore, implementation=implementation)

    def next_block(
        self, cache: KVCache, target: Target, history: History
    ) -> tuple[Float[Array, "batch slots hidden"], Float32[Array, "batch slots draft_vocab"]]:
        """Each slot's output and logits. Unless the drafter is shifted, those of slot 0 mean nothing."""
        config, shortlist = self.config, self._shortlist(history)
        # A small tree cannot reach the late slots, so they are not run.
        slots = min(config.block_size, (history.nodes or config.block_size + 1) - config.shifted)
        # As in z-lab's loop, the last block shrinks to the budget, which changes what its slots see.
        counts = jnp.where(history.budgets > 0, jnp.minimum(history.budgets + (not config.shifted), slots), 0)
        options: dict[str, Any] = {"counts": counts, "implementation": self.decoder.config.implementation}

        def attend(layer: int, *qkv: Array) -> Array:
            window, causal = self.decoder.config.windows[layer], config.causal[layer]
            return cache.attend(history.table, layer, *qkv, window=window, causal=causal, **options)[0]

        hidden = self.block(target, history.anchor, history.table.next_positions(slots), attend)
        few = len(history.tokens) * slots <= _EIGHT_BIT_HEAD_ROWS
        head = self.eight_bit.head.weight if self.eight_bit and few else self.own_head(target)
        return hidden, self.capped(self.decoder.logits(hidden, shortlist.head if shortlist else head))

    # Training calls the rest too, so that both run one forward pass.

    def context(
        self, taps: Float[Array, "batch rows taps_times_hidden"], positions: Int32[Array, "batch rows"]
    ) -> tuple[Float[Array, "layers batch rows kv_heads dim"], Float[Array, "layers batch rows kv_heads dim"]]:
        """Every layer's keys and values come from one projection of the taps."""
        decoder, config, (batch, rows, _) = self.decoder, self.decoder.config, taps.shape
        weights = self._layers(batch * rows)
        nothing = jnp.zeros((batch, rows, config.hidden_size), taps.dtype)
        _, features, gain = decoder.add(nothing, kept_whole(taps, config.mesh), weights.fc, self.context_gain)

        def keys_and_values(
            by: Projection, features: Array, gain: Array | None, positions: Array, gains: Array
        ) -> tuple[Array, Array]:
            context = decoder.project(features, by, gain=gain)
            context = context.reshape(batch, rows, len(decoder.layers), -1, 2, config.head_dim)
            cos, sin = config.rope(positions)
            rotate = functools.partial(rotate_qkv, cos=cos, sin=sin, eps=config.eps, implementation="xla")
            return jax.vmap(rotate, in_axes=2)(context, gains=gains)[1:]

        gains = jnp.array([layer.head_gains for layer in decoder.layers])
        both = across(config.mesh, keys_and_values, (0, None, None, None, None), 3)
        return both(weights.context_kv, features, gain, positions, gains)

    def block(
        self, target: Target, anchors: Int32[Array, " batch"], positions: Int32[Array, "batch slots"], attend: Attend
    ) -> Float[Array, "batch slots hidden"]:
        """The last layer's output for each anchor and the masks after it."""
        embed = functools.partial(self.decoder.embed, target.embedding if self.embedding is None else self.embedding)
        mask = embed(jnp.int32(self.config.mask_token_id)) if self.mask_embedding is None else self.mask_embedding
        first = jnp.arange(positions.shape[1])[:, None] == 0
        block = jnp.where(first, embed(anchors)[:, None], mask)
        return self._layers(positions.size).decoder(block * self.config.embedding_scale, positions, attend)[0][-1]

    def states(self, hidden: Float[Array, "*rows hidden"]) -> Float[Array, "*rows hidden"]:
        """What the heads read."""
        return rms_norm(hidden, self.decoder.final_gain, self.decoder.config.eps)

    def own_head(self, target: Target) -> Weight:
        return target.head if self.head is None else self.head

    def capped(self, logits: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        logits, cap = logits * self.config.logit_scale, self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def chain(
        self,
        hidden: Float[Array, "batch slots hidden"],
        logits: Float32[Array, "batch slots width"],
        ids: Int32[Array, " width"] | None,
        anchors: Int32[Array, " batch"],
    ) -> Int32[Array, "batch drafts"]:
        """A block's greedy drafts. `ids` names each column's token."""
        skip = int(not self.config.shifted)
        if self.transitions:
            return self.transitions.walk(logits[:, skip:], ids, self.states(hidden[:, skip:]), anchors)[0]
        drafts = best_token(logits[:, skip:])
        return drafts if ids is None else ids[drafts]

    def confidence_logits(
        self, previous: Int32[Array, "*rows"], states: Float[Array, "*#rows hidden"]
    ) -> Float32[Array, "*rows"]:
        """The log-odds that a slot's draft is accepted if the earlier ones were."""
        assert self.confidence is not None
        inputs = jnp.broadcast_to(states, (*previous.shape, states.shape[-1]))
        if self.transitions and self.confidence_sees_previous:
            inputs = jnp.concatenate([inputs, self.transitions.query(previous, states)], axis=-1)
        weight, bias = self.confidence.weight, self.confidence.bias
        return linear(inputs, weight, bias=bias, out_dtype=jnp.float32, implementation="xla")[..., 0]

    def _rescore(self, states: Array, anchor: Array, assumed: Array | None, candidates: Array, scores: Array) -> Array:
        """Log-probabilities after each candidate of the slot before, and last after a token that is grafted on."""
        previous = jnp.concatenate([anchor[:, None, None].repeat(candidates.shape[2], 2), candidates[:, :-1]], axis=1)
        previous = jnp.concatenate([previous, previous[..., :1] if assumed is None else assumed[..., None]], axis=-1)
        if self.transitions:
            scores = self.transitions.condition(candidates, scores, previous, states)
        else:
            scores = scores[:, :, None].repeat(previous.shape[2], axis=2)
        if self.confidence:
            scores += jax.nn.log_sigmoid(self.confidence_logits(previous, states[:, :, None]))[..., None]
        return scores

    def _shortlist(self, history: History) -> Shortlist | None:
        return history.shortlist if self.head is None else None

    def _layers(self, rows: int) -> Weights | Self:
        return self.eight_bit if self.eight_bit and rows <= _EIGHT_BIT_LAYER_ROWS else self


def context_projection(decoder: Decoder) -> Projection:
    """The key and value rows of every layer's QKV projection, as one matrix on each device."""
    config = decoder.config

    def join(*layers: Array) -> Array:
        rest = layers[0].shape[1:]
        rows = [
            layer.reshape(-1, config.heads // config.kv_heads + 2, config.head_dim, *rest)[:, -2:] for layer in layers
        ]
        return jnp.stack(rows).reshape(-1, *rest)

    return jax.tree.map(across(config.mesh, join, 0, 0), *(layer.qkv for layer in decoder.layers))
