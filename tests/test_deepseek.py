"""DeepSeek-V4 and its MTP head against transformers, and its checkpoints."""

from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.attention import PageTable
from dflash_jax.drafters import Committed, History, load_mtp, mtp
from dflash_jax.models import load_target
from tests import tiny_v4
from tests.doubles import relative_error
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


@pytest.mark.parametrize(
    "implementation, size, drafted",
    [("xla", 300, False), ("xla", 7, True), ("triton", 67, False), ("triton", 7, True)],
)
def test_logits_match_transformers(folder, golden, implementation, size, drafted):
    target = load_target(folder, dtype="float32", implementation=implementation)
    np.testing.assert_allclose(logits_in_pieces(target, size, drafted), golden["logits"], rtol=0, atol=1e-4)


def test_bfloat16_stays_near_float32(folder, golden):
    """Rounding flips a few choices of experts and entries, so the typical row is what counts."""
    logits = logits_in_pieces(load_target(folder, dtype="bfloat16"), 300)
    assert np.median([relative_error(*rows) for rows in zip(logits, golden["logits"], strict=True)]) < 0.1


def test_the_mtp_head_drafts_as_its_formula_does(folder, golden, monkeypatch):
    target = load_target(folder, dtype="float32")
    drafter, text = load_mtp(folder, target), jnp.array(TOKENS[None])

    @jax.jit
    def draft_logits(length):
        table, counts, seen = PageTable.consecutive([3]), jnp.array([length]), []
        taps = target.forward(target.empty_cache(3, 128), table, text, counts, taps=drafter.taps).taps
        cache = drafter.observe(
            poisoned(drafter.empty_cache(3, 128)), Committed(taps, jnp.roll(text, -1), counts, table)
        )
        monkeypatch.setattr(mtp, "best_token", lambda logits: seen.append(logits[0, 0]) or logits.argmax(axis=-1))
        history = History(text, table.advance(counts), counts, seeds=None)
        return drafter.propose(cache, target, history).tokens[0], jnp.array(seen)

    for length, name in [(tiny_v4.MTP_AT, "mtp_logits"), (tiny_v4.MTP_EARLY_AT, "mtp_early_logits")]:
        tokens, logits = draft_logits(length)
        np.testing.assert_allclose(logits, golden[name], rtol=0, atol=1e-4)
        assert tokens.tolist() == [TOKENS[length], *golden[name].argmax(axis=-1)]


def test_the_released_names_and_config_load_the_same_model(folder, tmp_path):
    def released(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        return name.replace("attn.norm", "attn.kv_norm")

    tensors = {released(name): tensor for name, tensor in tiny_v4.weights().items()}
    both = load_target(folder), load_target(tiny_v4.write(tmp_path, tiny_v4.RELEASED_CONFIG, tensors))
    jax.tree.map(np.testing.assert_array_equal, *both)


EXPERT, ROUTES = "model.layers.1.ffn.experts.3.w1.weight", "model.layers.0.ffn.gate.tid2eid"


@pytest.mark.parametrize(
    "config, tensors, message",
    [
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "FP8 and FP4"),
        ({}, {EXPERT: np.zeros((32, 64), ml_dtypes.float8_e4m3fn)}, f"{EXPERT}.*F8_E4M3.*FP8 and FP4"),
        ({}, {EXPERT: np.zeros((32, 32), np.int8)}, f"{EXPERT}.*I8.*FP8 and FP4"),
        ({}, {EXPERT: None}, "no tensor layers.1.ffn.experts.3.w1.weight"),
        ({}, {"model.layers.0.attn.extra": np.zeros(1)}, "unknown tensors"),
        ({}, {"norm.weight": np.zeros(64)}, "under two names"),
        ({}, {ROUTES: np.full((256, 2), 8)}, "an expert in layers.0.ffn.gate.tid2eid"),
        ({}, dict.fromkeys(name for name in tiny_v4.shapes() if "mtp" in name), "has no MTP head"),
        ({"scoring_func": "sigmoid"}, {}, "scoring_func='sigmoid'"),
        ({"layer_types": ["sliding_attention"]}, {}, "layer_types must give"),
        ({"layer_types": None, "compress_ratios": [0, 4, 64, 4]}, {}, "compress_ratios must give"),
    ],
)
def test_a_checkpoint_that_cannot_work_is_refused_by_name(tmp_path, config, tensors, message):
    tensors = {name: tensor for name, tensor in (tiny_v4.weights() | tensors).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        dj.Engine.from_pretrained(tiny_v4.write(tmp_path, tiny_v4.CONFIG | config, tensors), drafter="mtp")
