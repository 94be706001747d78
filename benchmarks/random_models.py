"""Engines with a real model's shape and random weights."""

import itertools
import os
from pathlib import Path

import jax
import jax.numpy as jnp

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.drafters import load_drafter
from dflash_jax.models import load_target
from dflash_jax.models.checkpoint import Checkpoint


class RandomCheckpoint(Checkpoint):
    """Stands in for a checkpoint and its tensors."""

    def __init__(self, config):
        self.config, self.folder, self._seeds = config, Path(os.devnull), itertools.count()

    def tensors(self, dtype):
        return self

    def __contains__(self, name):
        return False

    def rename(self, spell):
        pass

    def stored_types(self):
        return {}

    def take(self, name, *shape, dtype=jnp.bfloat16):
        return _random(jax.random.key(next(self._seeds), impl="rbg"), shape).astype(dtype)

    def finish(self, unused=()):
        pass


@jax.jit(static_argnums=1)
def _random(key, shape):
    return jax.random.normal(key, shape, jnp.bfloat16) * 0.02 + (len(shape) == 1)  # Vectors are norm gains.


def random_models(model):
    config, draft_layers, taps = w.MODELS[model]
    target = load_target(RandomCheckpoint(config))
    drafter_config = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": draft_layers}
    drafter_config["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": taps}
    return jax.block_until_ready((target, load_drafter(RandomCheckpoint(config | drafter_config), target)))


def forced_engine(target, drafter, **options):
    """Random weights accept nothing, so this engine accepts a fixed number of tokens a round."""

    def accept(tree, choices):
        return tree.depths() < w.ACCEPTED, choices.tokens

    # Only a confident drafter grows trees that deep.
    confident = drafter.decoder.replace(final_gain=drafter.decoder.final_gain * 1000)
    return dj.Engine(target, drafter.replace(decoder=confident), accept_rule=accept, **options)
