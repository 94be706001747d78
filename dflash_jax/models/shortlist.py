"""The part of the head that a batch can use, when that is a small part."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int32

from dflash_jax.models.decoder import table_mesh
from dflash_jax.models.target import Target, mesh_of
from dflash_jax.sampling.masks import in_ranges
from dflash_jax.sharding import along, placed
from pallas_kernels.weights import Weight, take_rows

# Each width is a program to compile, so widths are sixteenths of the vocabulary, and must skip this many weights.
_STEPS = 16
_LEAST_SAVING = 2**20


class Shortlist(struct.PyTreeNode):
    """A copy of the head's rows for `ids`, which are padded with repeats."""

    head: Weight
    ids: Int32[Array, " width"]
    places: Int32[Array, " vocab"]  # Each token's row, or any row for a token that is not listed.

    @classmethod
    def of(cls, target: Target, ranges: Sequence[Sequence[tuple[int, int]] | None]) -> Self | None:
        """For the union of the requests' allowed ranges. None if that is over half of the vocabulary."""
        if not ranges or not all(ranges):
            return None
        vocab_size, hidden_size = target.embedding.shape
        listed = in_ranges((span for each in ranges for span in each or ()), vocab_size)
        ids, step = np.flatnonzero(listed).astype(np.int32), -(-vocab_size // (_STEPS * 128)) * 128
        width = -(-len(ids) // step) * step
        if 2 * width > vocab_size or (vocab_size - width) * hidden_size < _LEAST_SAVING:
            return None
        ids, places = jax.device_put((np.resize(ids, width), (listed.cumsum() - listed).astype(np.int32)))
        head, mesh = take_rows(target.head, ids), mesh_of(target)
        return placed(cls(jax.device_put(head, along(table_mesh(mesh, width), 0)), ids, places), mesh)

    def spread(self, logits: Float[Array, "*rows width"]) -> Float[Array, "*rows vocab"]:
        """Logits by token id. Those of unlisted tokens mean nothing, and the sampler masks them."""
        return jnp.take(logits, self.places, axis=-1, mode="clip")
