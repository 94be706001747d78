"""A batch's sampling parameters as arrays, so that changing them compiles nothing."""

from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float32, Int32, UInt32

from dflash_jax import checks
from dflash_jax.sampling.params import SamplingParams


class Settings(struct.PyTreeNode):
    max_new_tokens: Int32[Array, " batch"]
    temperature: Float32[Array, " batch"]
    seed: UInt32[Array, "batch 2"]  # The high word, then the low one.
    is_stop: Bool[Array, "batch vocab"]
    real_tokens: Int32[Array, ""]  # Ids from here up only pad the head, and are never drawn.

    @classmethod
    def create(
        cls,
        params: Sequence[SamplingParams],
        vocab_size: int,
        *,
        eos_token_ids: Sequence[int] = (),
        real_tokens: int | None = None,
    ) -> Self:
        is_stop = np.zeros((len(params), vocab_size), bool)
        for row, each in zip(is_stop, params, strict=True):
            for token in (*each.stop_token_ids, *(() if each.ignore_eos else eos_token_ids)):
                row[checks.integer("a stop token id", token, 0, vocab_size - 1)] = True
        arrays = (
            np.array([each.max_new_tokens for each in params], np.int32),
            np.array([each.temperature for each in params], np.float32),
            np.array([divmod(each.seeded().seed or 0, 2**32) for each in params], np.uint32),
            is_stop,
            np.int32(real_tokens or vocab_size),
        )
        return cls(*jax.device_put(arrays))
