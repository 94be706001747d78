"""DFlash2's and DSpark's heads, and every family's files."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import log_expit, log_softmax

import dflash_jax as dj
from dflash_jax import decoding, training
from dflash_jax.drafters import load_drafter, save_drafter, trees
from dflash_jax.drafters.transitions import top_columns
from pallas_kernels.best_first import Weights
from tests import tiny
from tests.doubles import greedy, prefilled

pytestmark = pytest.mark.usefixtures("one_shape")

IDS = np.arange(1, 48, 3)
DSPARK = tiny.weights(tiny.DSPARK)
W1, W2 = (DSPARK[f"markov_head.markov_w{side}.weight"] for side in (1, 2))
SMALL_HEAD = {"lm_head.weight": np.eye(16, 48, dtype="f"), "d2t": IDS - np.arange(16), "t2d": np.isin(range(48), IDS)}
SMALL_DSPARK = DSPARK | SMALL_HEAD | {"markov_head.markov_w2.weight": W2[IDS]}
YARN = {"rope_scaling": {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}}
CASES = {name: (config, None) for name, config in tiny.DRAFTERS.items()} | {
    "dspark": (tiny.DSPARK, None),
    "small head": (tiny.DSPARK | {"draft_vocab_size": 16}, SMALL_DSPARK),
    "yarn": (tiny.DRAFTER | YARN, None),
}


def block_of(target, drafter, state):
    hidden, logits = jax.jit(type(drafter).next_block)(drafter, state.caches.drafter, target, state.history())
    return np.asarray(drafter.states(hidden)[0], np.float64), np.asarray(logits[0], np.float64)


def assert_same(one, other):
    assert jax.tree.structure(one) == jax.tree.structure(other)
    jax.tree.map(np.testing.assert_array_equal, one, other)


@pytest.mark.parametrize("case", ["dspark", "small head"])
def test_the_markov_head_follows_its_own_drafts(tmp_path, target, case):
    drafter = load_drafter(tiny.write(tmp_path, *CASES[case]), target)
    state, ids = prefilled(target, drafter, tiny.TOKENS[:20], 32), IDS if case == "small head" else np.arange(48)
    _, logits = block_of(target, drafter, state)
    expected = state.history().anchor.tolist()
    for row in logits:
        expected.append(ids[np.argmax(row + W2[ids] @ W1[expected[-1]])])
    assert jax.jit(decoding.propose)(target, drafter, state).tokens[0].tolist() == expected
    assert len(expected) == 9
    assert expected[1:] != ids[logits.argmax(axis=1)].tolist()


@pytest.mark.parametrize("family", ["dflash2", "dspark"])
def test_a_tree_holds_the_likeliest_paths_given_each_parent(tmp_path, family, implementation, monkeypatch):
    monkeypatch.setattr(trees, "WEIGHTS", Weights())
    few = {"vocab_size": 12}  # All are candidates, so none is grafted on.
    target = dj.Engine.from_pretrained(tiny.write(tmp_path / "model", tiny.QWEN3 | few), dtype="float32").target
    weights = tiny.weights(config := tiny.FAMILIES[family] | few)
    drafter = load_drafter(tiny.write(tmp_path, config), target, implementation=implementation)
    state = prefilled(target, drafter, tiny.TOKENS[:20] % 12, 32)
    states, logits = (each[family == "dflash2" :] for each in block_of(target, drafter, state))

    def log_probs(slot, previous):
        if family == "dflash2":
            parts = "predecessor_codebook", "successor_codebook", "hidden_projection.weight"
            before, after, gate = (weights[f"candidate_selector.{part}"] for part in parts)
            return log_softmax(logits[slot] + after @ (before[previous] * (gate @ states[slot])))
        before, after = (weights[f"markov_head.markov_w{side}.weight"] for side in (1, 2))
        odds = weights["confidence_head.proj.weight"] @ np.r_[states[slot], before[previous]]
        confidence = log_expit(odds + weights["confidence_head.proj.bias"])
        return log_softmax(logits[slot] + after @ before[previous]) + confidence

    frontier, expected = {tuple(state.history().anchor.tolist()): 0.0}, []
    while len(expected) < 32:
        expected.append(path := max(frontier, key=frontier.get))
        scores = frontier.pop(path) + log_probs(len(path) - 1, path[-1])
        frontier |= {(*path, token): float(score) for token, score in enumerate(scores)}
    tree = jax.jit(lambda *inputs: decoding.propose(*inputs, 32))(target, drafter, state)
    tokens, ancestors = jax.device_get((tree.tokens, jax.jit(dj.Tree.ancestors)(tree)))
    assert {tuple(tokens[0, row].tolist()) for row in ancestors[0]} == set(expected)
    assert max(map(len, expected)) > 2


@pytest.fixture(scope="module")
def plain(target):
    return dj.Engine(target, tree=1)


@pytest.mark.parametrize(
    "family, tree", [("dflash2", None), ("dflash2", 16), ("dspark", None), ("dspark", 2), ("dspark", 16)]
)
def test_the_text_is_the_targets(tmp_path, target, plain, family, tree):
    drafter = load_drafter(tiny.write(tmp_path, tiny.FAMILIES[family]), target)
    prompts, params = [tiny.TOKENS[:9], tiny.TOKENS[20:23]], dj.SamplingParams(seed=1, max_new_tokens=30)
    drafted, expected = (each.generate(prompts, params) for each in (dj.Engine(target, drafter, tree=tree), plain))
    assert [out.token_ids for out in drafted] == [out.token_ids for out in expected]


def test_top_columns_are_exact():
    logits = np.random.default_rng(0).standard_normal((2, 3, 5000), np.float32)
    logits[0, 0, 4990:] += 9
    found = jax.jit(top_columns, static_argnums=1)(logits, 16)
    jax.tree.map(np.testing.assert_array_equal, [*found], [*jax.lax.top_k(logits, 16)])


@pytest.mark.parametrize("layout", ["z-lab", "speculators"])
@pytest.mark.parametrize("case", CASES)
def test_a_saved_drafter_is_the_one_that_was_loaded(tmp_path, target, case, layout):
    source, out = tiny.write(tmp_path / "source", *CASES[case]), tmp_path / "out"
    drafter, options = load_drafter(source, target), {"layout": layout, "dtype": "float32", "target_name": "a/b"}
    if layout == "speculators" and case in ("causal-biased", "scaled"):
        with pytest.raises(ValueError, match=r"cannot express.*(is_causal|output_multiplier)"):
            save_drafter(drafter, out, **options)
        assert not out.exists()
        return
    save_drafter(drafter, out, **options)
    assert_same(load_file(out / "model.safetensors"), load_file(source / "model.safetensors"))
    assert_same(load_drafter(out, target), drafter)
    with pytest.raises(FileExistsError, match=r"config\.json"):
        save_drafter(drafter, out, **options)


@pytest.mark.parametrize("case", CASES)
def test_fine_tuning_starts_from_the_drafter_that_was_loaded(tmp_path, target, case):
    drafter = load_drafter(tiny.write(tmp_path, *CASES[case]), target)
    assert_same(training.starting_drafter(target, training.Recipe(), drafter), drafter)


def test_speculators_number_their_taps_from_the_embedding(tmp_path, target, dflash):
    save_drafter(dflash, tmp_path, layout="speculators", target_name="a/b")
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["aux_hidden_state_layer_ids"], config["draft_vocab_size"]) == ([1, 2], 48)
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 7
    assert load_file(tmp_path / "model.safetensors")["fc.weight"].dtype == jnp.bfloat16


def test_three_dialects_of_dspark_load_alike(tmp_path, target):
    body = {name: value for name, value in tiny.DRAFTER.items() if name not in ("dflash_config", "architectures")}
    deepseek = body | tiny.DSPARK["dflash_config"] | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512}
    nested = tiny.DSPARK["dflash_config"] | {"enable_confidence_head": None, "confidence_head_alpha": 1.0}
    specforge = tiny.DSPARK | {"dflash_config": nested | {"projector_type": "dspark"}}
    speculators = {"speculators_model_type": "dspark", "transformer_layer_config": body, "markov_rank": 6}
    speculators |= {"aux_hidden_state_layer_ids": [1, 2], "mask_token_id": 3, "draft_vocab_size": 48}
    frozen = {name: np.zeros((48, 48), "f") for name in ("embed_tokens.weight", "lm_head.weight")}
    first, *others = (
        load_drafter(tiny.write(tmp_path, config, DSPARK | frozen), target)
        for config in (tiny.DSPARK, deepseek, specforge, speculators)
    )
    for other in others:
        assert_same(first, other)
    plain = deepseek | {"markov_rank": 0, "enable_confidence_head": False}
    assert load_drafter(tiny.write(tmp_path, plain, tiny.weights(tiny.DRAFTER)), target).config.shifted


def test_tap_minus_one_is_the_embedding(target):
    state = decoding.DecodeState.create(target, dj.Drafter(), [[5, 6]], greedy(1))
    forward = jax.jit(type(target).forward, static_argnames="taps")
    pending = forward(target, state.caches.target, state.table, jnp.array([[5, 6]]), jnp.array([2]), taps=(-1, 2))
    np.testing.assert_array_equal(pending.taps[0], np.hstack([target.embedding[5:7], pending.hidden[0]]))
