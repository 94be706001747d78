"""The counts behind the penalties: at the start, at each node of a draft, and after a commit."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int32

from dflash_jax.sampling import masks
from dflash_jax.sampling.params import SamplingParams
from dflash_jax.sampling.settings import column
from dflash_jax.tree import Tree
from pallas_kernels.sampling import Edits, Penalties


def initial_penalties(
    params: Sequence[SamplingParams], prompts: Sequence[np.ndarray], outputs: Sequence[Sequence[int]], vocab_size: int
) -> Penalties:
    """Empty tables are made on the device, so that a batch pays to upload only those that it fills."""

    def count(ids: Sequence[int]) -> np.ndarray:
        return np.bincount(np.array(ids, int), minlength=vocab_size).astype(np.int32)

    def window(each: SamplingParams, output: Sequence[int]) -> Sequence[int]:
        return output if each.penalty_window is None else output[max(len(output) - each.penalty_window, 0) :]

    bias, counts, window_counts = _empty_tables(len(params), vocab_size)
    biased = np.array([bool(each.logit_bias) for each in params])
    if biased.any():
        bias = np.zeros(bias.shape, np.float32)
        for row, each in zip(bias, params, strict=True):
            row[list(each.logit_bias or ())] = list((each.logit_bias or {}).values())
    strengths = [column(params, f"{name}_penalty", np.float32) for name in Penalties._fields[:4]]
    # Without a penalty, nothing reads the counts.
    if any(map(len, outputs)) and (np.transpose(strengths) != [1, 1, 0, 0]).any():
        counts = np.array([count(output) for output in outputs])
        window_counts = np.array([count(window(*pair)) for pair in zip(params, outputs, strict=True)])
    seen = [ids if each.penalize_prompt else () for each, ids in zip(params, prompts, strict=True)]
    return Penalties._make([*strengths, biased, bias, counts, window_counts, masks.pack_ids(seen, vocab_size)])


def node_edits(tree: Tree, window: Int32[Array, " batch"], leaving: Int32[Array, "batch nodes"]) -> Edits:
    """Each node counts the drafts on its own path, and each of those pushes a token of `leaving` out of the window."""
    index, depths, window = jnp.arange(tree.tokens.shape[1]), tree.depths(), window[:, None, None]
    counted = jnp.where(tree.ancestors() & (index > 0), tree.tokens[:, None], -1)
    entered = jnp.where(depths[..., None] - depths[:, None] < window, counted, -1)
    return Edits(counted, entered, jnp.where(index < jnp.minimum(depths[..., None], window), leaving[:, None], -1))


def count_tokens(penalties: Penalties, new: Int32[Array, "batch rows"], left: Int32[Array, "batch rows"]) -> Penalties:
    """Counts the `new` tokens, and takes those that `left` out of the window. -1 is no token."""

    def add(table: Array, ids: Array, amounts: Array | int) -> Array:
        return table.at[jnp.arange(len(ids))[:, None], ids].add(amounts, mode="drop", wrap_negative_indices=False)

    signs = jnp.repeat(jnp.array([1, -1]), new.shape[1])
    return penalties._replace(
        counts=add(penalties.counts, new, 1),
        window_counts=add(penalties.window_counts, jnp.concatenate([new, left], axis=1), signs),
    )


@jax.jit(static_argnums=(0, 1))
def _empty_tables(*shape: int) -> tuple[Array, ...]:
    return tuple(jnp.zeros(shape, dtype) for dtype in (jnp.float32, jnp.int32, jnp.int32))
