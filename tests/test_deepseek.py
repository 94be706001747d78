"""DeepSeek-V4 and its MTP head against transformers, and its checkpoints."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.attention import PageTable
from dflash_jax.drafters import Committed, History, load_mtp
from dflash_jax.models import load_target
from tests import tiny_v4
from tests.doubles import greedy, relative_error
from tests.tiny_v4 import TOKENS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v4.write(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def golden():
    return dict(np.load(Path(__file__).parent / "golden" / "deepseek_v4.npz"))


def poisoned(cache):
    return jax.tree.map(lambda x: x * np.nan, cache)


@jax.jit(static_argnames="drafted")
def advance(target, cache, table, tokens, counts, accepted, drafted):
    ancestors = jnp.tri(tokens.shape[1], dtype=bool)[None] if drafted else None
    pending = target.forward(cache, table, tokens, counts, ancestors=ancestors)
    return target.commit(cache, table, pending, accepted), table.advance(accepted), target.logits(pending.hidden)[0]


def logits_in_pieces(target, size, drafted=False):
    """A draft has its wrong tokens after a varying count of right ones."""
    cache = poisoned(target.empty_cache(5, 128, 3))
    table, pieces = PageTable(jnp.array([[4, 0, 2]]), jnp.zeros(1, int), jnp.array([2])), []
    while left := len(TOKENS) - (at := int(table.lengths[0])):
        right = min(len(pieces) % (size + 1) if drafted else size, left)
        tokens = np.pad(TOKENS[at : at + right], (0, size - right), constant_values=7)[None]
        counts = jnp.array([size if drafted else right])
        cache, table, logits = advance(target, cache, table, tokens, counts, jnp.array([right]), drafted)
        pieces.append(np.asarray(logits)[:right])
    return np.concatenate(pieces)


@pytest.mark.parametrize("size, drafted", [(300, False), (67, False), (7, True)])
def test_logits_match_transformers(folder, golden, implementation, size, drafted):
    target = load_target(folder, dtype="float32", implementation=implementation)
    np.testing.assert_allclose(logits_in_pieces(target, size, drafted), golden["logits"], rtol=0, atol=1e-4)
