"""RoPE frequencies: default, llama3 and YaRN."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from dflash_jax import checks

_TOP_LEVEL = "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float
    max_context: int
    # The config keys that give this again.
    config: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_dim: int) -> Self:
        """Reads a Hugging Face config, whether it has `rope_theta` and `rope_scaling` or `rope_parameters`."""
        limit = checks.integer("max_position_embeddings", config.get("max_position_embeddings"), 1)
        options: dict[str, Any] = {"rope_theta": 10_000, "original_max_position_embeddings": limit}
        options |= {name: config[name] for name in _TOP_LEVEL if config.get(name) is not None}
        # Users turn YaRN on by adding `rope_scaling`, so it adds to `rope_parameters` rather than replacing it.
        for nested in (config.get("rope_parameters") or {}, config.get("rope_scaling") or {}):
            if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
                raise ValueError(f"RoPE settings must be one flat object, not {nested!r}")
            nested = {"rope_type": nested.get("type")} | nested
            options |= {name: value for name, value in nested.items() if value is not None}
        if options.get("partial_rotary_factor", 1) != 1:
            raise ValueError("partial_rotary_factor is not supported")

        def option(name: str, default: float | None = None) -> float:
            return checks.number(name, options.get(name, default), 1e-6)

        theta, original = option("rope_theta"), option("original_max_position_embeddings")
        frequencies, amplitude = theta ** (-np.arange(0, head_dim, 2) / head_dim), 1.0
        # Slow channels are stretched by `factor`, fast ones kept, and those between blended.
        match kind := options.get("rope_type", "default"):
            case "default":
                factor, stretched = 1.0, np.zeros_like(frequencies)
            case "llama3":
                factor, slow, fast = option("factor"), option("low_freq_factor"), option("high_freq_factor")
                stretched = np.interp(original * frequencies / math.tau, [slow, fast], [1, 0])
            case "yarn":
                factor = option("factor", limit / original)
                first, last = (
                    head_dim / 2 * math.log(original / (turns * math.tau), theta)
                    for turns in (option("beta_fast", 32), option("beta_slow", 1))
                )
                if options.get("truncate", True):
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, head_dim - 1)
                stretched = np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)
                amplitude = option("attention_factor", _yarn_amplitude(factor, options))
                limit = max(limit, int(original * factor))
            case _:
                raise ValueError(f"RoPE type {kind!r} is not supported; use default, llama3 or yarn")
        scaling = {name: value for name, value in options.items() if name not in ("rope_theta", "type")}
        keys: dict[str, Any] = {"rope_theta": theta, "rope_scaling": None if kind == "default" else scaling}
        keys["max_position_embeddings"] = config["max_position_embeddings"]
        return cls(tuple((frequencies * (1 - stretched + stretched / factor)).tolist()), amplitude, limit, keys)

    def __call__(
        self, positions: Int32[Array, "*rows"]
    ) -> tuple[Float32[Array, "*rows half_dim"], Float32[Array, "*rows half_dim"]]:
        """The cosines and sines for `positions`."""
        angles = positions[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude


def _yarn_amplitude(factor: float, options: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return (1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"])
    return 1 + growth
