"""The host's side of generation: requests, text, batches and compiled programs."""

from dflash_jax.engine.engine import Engine
from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Stats
from dflash_jax.engine.stream import Stream

__all__ = ["Completion", "Engine", "Request", "Stats", "Stream"]
