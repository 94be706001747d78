"""Engines with a real model's shape and random weights."""

import itertools

import jax
import jax.numpy as jnp

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.drafters.dflash_files import build_dflash
from dflash_jax.models.llama_files import build_llama


class RandomTensors:
    """Stands in for a checkpoint's tensors."""

    def __init__(self):
        self._seeds = itertools.count()

    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        return _random(jax.random.key(next(self._seeds), impl="rbg"), shape)

    def finish(self, unused):
        pass


@jax.jit(static_argnums=1)
def _random(key, shape):
    return jax.random.normal(key, shape, jnp.bfloat16) * 0.02 + (len(shape) == 1)  # Vectors are norm gains.


def random_models(model):
    config, draft_layers, taps, _ = w.MODELS[model]
    target = build_llama(config, RandomTensors)
    drafter_config = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": draft_layers}
    drafter_config["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": taps}
    return jax.block_until_ready((target, build_dflash(config | drafter_config, target, RandomTensors)))


def forced_engine(target, drafter):
    """Random weights accept nothing, so this engine accepts a fixed number of tokens a round."""
    return dj.Engine(target, drafter, tree=None, accept_rule=lambda tree, chosen: tree.depths() < w.ACCEPTED)
