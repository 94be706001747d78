import jax
import jax.numpy as jnp

from pallas_kernels.sampling.cut import LOWEST


def cuts_by_sorting(scores, filters):
    """The same cuts as `reference_cuts`, from a program that compiles in a fraction of the time."""
    each, rank = jax.tree.map(lambda x: x[:, None, None], filters), jnp.arange(scores.shape[-1])

    def searched():
        ranked = jax.lax.top_k(scores, len(rank))[0]
        top, kth = ranked[..., :1], jnp.take_along_axis(ranked, each.top_k - 1, axis=-1, mode="clip")
        kept = ranked >= jnp.where(each.uses_top_k, kth, LOWEST)
        masses = jnp.where(kept, jnp.exp((ranked - top) / each.temperature), 0)
        sums = masses.cumsum(axis=-1)
        kept &= ~each.uses_top_p | (rank < each.min_keep) | (sums - masses < each.top_p * sums[..., -1:])
        return jnp.maximum(jnp.where(kept, ranked, top).min(axis=-1), floors)

    floors = each.min_p_cut(scores.max(axis=-1, keepdims=True))[..., 0]
    return jax.lax.cond(filters.searches.any(), searched, lambda: floors)
