"""DeepSeek-V4 as a target."""

from dflash_jax.models.deepseek.model import DeepseekV4

__all__ = ["DeepseekV4"]
