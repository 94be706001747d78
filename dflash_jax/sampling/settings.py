"""A batch's sampling parameters as arrays, so that changing them compiles nothing."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float32, Int32, UInt32

from dflash_jax.sampling import masks
from dflash_jax.sampling.params import SamplingParams
from pallas_kernels.sampling import Filters


class Settings(struct.PyTreeNode):
    max_new_tokens: Int32[Array, " batch"]
    min_new_tokens: Int32[Array, " batch"]
    penalty_window: Int32[Array, " batch"]
    guidance_scale: Float32[Array, " batch"]
    logprobs: Bool[Array, " batch"]
    seed: UInt32[Array, "batch 2"]  # The high word, then the low one.
    filters: Filters
    allowed: Int32[Array, "batch words"]
    stops: Int32[Array, "batch words"]

    @classmethod
    def on_host(
        cls, params: Sequence[SamplingParams], vocab_size: int, eos_token_ids: Sequence[int], real_tokens: int
    ) -> Self:
        @functools.cache
        def allowed(ranges: Sequence[tuple[int, int]] | None) -> np.ndarray:
            real = [(start, min(stop, real_tokens)) for start, stop in ranges or [(0, vocab_size)]]
            return masks.pack_bits(masks.in_ranges(real, vocab_size))

        windows = [each.max_new_tokens if each.penalty_window is None else each.penalty_window for each in params]
        fields: dict[str, Any] = {
            "max_new_tokens": column(params, "max_new_tokens", np.int32),
            "min_new_tokens": column(params, "min_new_tokens", np.int32),
            "penalty_window": np.array(windows, np.int32),
            "guidance_scale": column(params, "guidance_scale", np.float32),
            "logprobs": column(params, "logprobs", bool),
            "seed": np.array([divmod(each.seeded().seed or 0, 2**32) for each in params], np.uint32),
            "allowed": np.array([allowed(each.allowed_ranges) for each in params]),
            "stops": masks.pack_ids([each.stops(eos_token_ids) for each in params], vocab_size),
        }
        filters: dict[str, Any] = {
            "temperature": np.array([0 if each.greedy else each.temperature for each in params], np.float32),
            "top_k": np.array([max(each.top_k or 0, 0) for each in params], np.int32),
            "top_p": column(params, "top_p", np.float32),
            "min_keep": column(params, "min_keep", np.int32),
            "min_p": column(params, "min_p", np.float32),
        }
        return cls(filters=Filters(**filters), **fields)


def column(params: Sequence[SamplingParams], name: str, dtype: type) -> Any:
    return np.array([getattr(each, name) for each in params], dtype)
