"""What the target makes of the position after each node of a draft."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Float32, Int32

from dflash_jax import checks
from dflash_jax.sampling.penalties import node_edits
from dflash_jax.sampling.state import SamplerState
from dflash_jax.tree import Tree, pick
from pallas_kernels.sampling import Draw, Noise, Scoring, draw_tokens, has_bit, kept_scores
from pallas_kernels.sampling.scores import WORD


class Choices:
    """Each node is scored as if its path were already in the output. Only what is asked for is computed.

    Args:
        logits: The target's, after any guidance.
        tree: The draft. Its anchor is the last token of the state's text.
        state: The slots.
        mask: Packed bits of the tokens allowed after each node, such as a grammar gives. -1 allows a whole word.
    """

    def __init__(
        self,
        logits: Float[Array, "batch nodes vocab"],
        tree: Tree,
        state: SamplerState,
        mask: Int32[Array, "batch nodes words"] | None = None,
    ) -> None:
        settings, (batch, nodes) = state.settings, tree.tokens.shape
        if logits.shape != (shape := (len(state.tokens), nodes, state.penalties.counts.shape[1])) or batch != shape[0]:
            raise ValueError(f"the state needs logits {shape} and a tree to match, not {logits.shape} and {batch} rows")
        if tree.probs is not None and tree.probs.shape != shape:
            raise ValueError(f"tree.probs must be {shape}, with an unused row for the anchor, not {tree.probs.shape}")
        depths = tree.depths()
        early = (state.generated[:, None] + depths < settings.min_new_tokens[:, None])[..., None]
        allowed = settings.allowed[:, None] & jnp.where(early, ~settings.stops[:, None], -1)
        if mask is not None and (mask.shape != allowed.shape or mask.dtype != jnp.int32):
            raise ValueError(f"mask must be int32 of shape {allowed.shape}, not {mask.dtype} of shape {mask.shape}")
        edits = node_edits(tree, settings.penalty_window, state.leaving(nodes)) if nodes > 1 else None
        allowed = allowed if mask is None else allowed & mask
        self._scoring = Scoring(jnp.asarray(logits), allowed, state.penalties, edits)
        self._positions = state.lengths[:, None] + depths
        self._settings, self._implementation = settings, state.implementation

    @functools.cached_property
    def draw(self) -> Draw:
        settings = self._settings
        inputs = self._scoring, settings.filters, settings.seed, self._positions, settings.logprobs
        return draw_tokens(*inputs, implementation=self._implementation)

    @property
    def tokens(self) -> Int32[Array, "batch nodes"]:
        """The token drawn after each node. It depends only on the scores, the seed and the position."""
        return self.draw.tokens

    @functools.cached_property
    def probs(self) -> Float32[Array, "batch nodes vocab"]:
        """The distribution that `tokens` follow, which is 0 for whatever a mask or filter drops."""
        temperature = self._settings.filters.temperature[:, None, None]
        scores = kept_scores(self._scoring, self._settings.filters, implementation=self._implementation)
        sampled = jax.nn.softmax((scores - self.draw.tops[..., None]) / temperature)
        return jnp.where(temperature > 0, sampled, jnp.arange(scores.shape[-1]) == self.tokens[..., None])

    def noise(self, purpose: int) -> Noise:
        """Keys of shape [batch, nodes] for the position after each node. Purposes 1 to 3 are unrelated to the draw."""
        seed = self._settings.seed
        return Noise.at(seed[:, :1], seed[:, 1:], self._positions, checks.integer("purpose", purpose, 0, 3))

    def allows(
        self, nodes: Int32[Array, "#batch picks"], tokens: Int32[Array, "batch picks"]
    ) -> Bool[Array, "batch picks"]:
        """Whether each token is in the vocabulary, and the masks let it follow its node."""
        real = (tokens >= 0) & (tokens < self._scoring.logits.shape[-1])
        return real & has_bit(entries(self._scoring.mask, nodes, tokens // WORD), tokens)

    def logprobs(self, nodes: Int32[Array, "batch picks"], tokens: Int32[Array, "batch picks"]) -> Array:
        """Of each token after its node, or 0 for a slot that does not ask."""
        logprobs = entries(self._scoring.logits, nodes, tokens).astype(jnp.float32) - pick(self.draw.lses, nodes)
        return jnp.where(self._settings.logprobs[:, None], logprobs, 0)


def entries(values: Array, nodes: Int32[Array, "#batch picks"], columns: Int32[Array, "batch picks"]) -> Array:
    """`values[b, nodes[b, i], columns[b, i]]`."""
    return values.at[jnp.arange(len(values))[:, None], nodes, columns].get(mode="clip")
