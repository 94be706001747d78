import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.attention import PageTable
from dflash_jax.drafters import History, NGram, bundled, load_drafter
from dflash_jax.drafters.dflash_files import default_taps
from dflash_jax.models import load_target
from tests import tiny
from tests.doubles import COUNTER, Follower, greedy, prefilled

pytestmark = pytest.mark.usefixtures("one_shape")


def draft(target, drafter):
    """The drafter's logits and tree at the golden anchor, after a prefill in three chunks."""
    state = prefilled(target, drafter, tiny.TOKENS[: tiny.ANCHOR_AT + 1], tiny.ANCHOR_AT // 3, chunks=3)
    inputs = drafter, state.caches.drafter, target, state.history().replace(budgets=jnp.array([20]))
    first = int(not drafter.config.shifted)
    return jax.jit(lambda drafter, *rest: (drafter.next_block(*rest)[1][0, first:], drafter.propose(*rest)))(*inputs)


def load(folder, target, change, extra=None):
    return load_drafter(tiny.write(folder, tiny.DRAFTER | change, tiny.weights(tiny.DRAFTER) | (extra or {})), target)


@pytest.mark.parametrize("name", tiny.DRAFTERS)
def test_logits_match_z_lab(tmp_path, golden, target, name, implementation):
    drafter = load_drafter(tiny.write(tmp_path, tiny.DRAFTERS[name]), target, implementation=implementation)
    np.testing.assert_allclose(draft(target, drafter)[0], golden[f"drafter/{name}"], atol=5e-5)


@pytest.mark.parametrize("family", ["dflash", "dflash2"])
def test_tokens_and_accept_lengths_match_z_lab(tmp_path, golden, family):
    model = tiny.write(tmp_path / "model", tiny.QWEN3 | tiny.FOUR_TOKENS)
    drafter = tiny.write(tmp_path / "drafter", tiny.FAMILIES[family] | tiny.FOUR_TOKENS)
    engine = dj.Engine.from_pretrained(model, drafter=drafter, tree=None, dtype="float32")
    outs = engine.generate([tiny.TOKENS[n : n + 9] % 4 for n in tiny.BUDGETS], [greedy(n) for n in tiny.BUDGETS])
    for budget, out in zip(tiny.BUDGETS, outs, strict=True):
        assert out.token_ids == golden[f"tokens/{family}/{budget}"].tolist()
        assert out.accept_lengths == golden[f"accept_lengths/{family}/{budget}"].tolist()


def test_a_shifted_drafter_uses_every_slot(tmp_path, golden, target):
    logits, tree = draft(target, load(tmp_path, target, {"sample_from_anchor": True}))
    np.testing.assert_allclose(logits[1:], golden["drafter/full"], atol=5e-5)
    assert tree.tokens[0, 1:].tolist() == logits.argmax(axis=1).tolist()
    assert tree.tokens.shape == (1, 9)


def test_a_draft_vocabulary_maps_back_by_offsets(tmp_path, golden, target):
    ids = np.arange(1, 48, 3)
    extra = {"lm_head.weight": np.asarray(target.head)[ids], "d2t": ids - np.arange(16), "t2d": np.isin(range(48), ids)}
    _, tree = draft(target, load(tmp_path, target, {"draft_vocab_size": 16}, extra))
    assert tree.tokens[0, 1:].tolist() == ids[golden["drafter/full"][:, ids].argmax(axis=1)].tolist()


def test_a_narrower_drafter_brings_its_own_embedding_and_head(tmp_path, target):
    config, table = tiny.DRAFTER | {"hidden_size": 32, "target_hidden_size": 48}, np.eye(48, 32, dtype="f")
    extra = {"fc.weight": np.eye(32, 96, dtype="f"), "embed_tokens.weight": table, "lm_head.weight": table}
    logits, _ = draft(target, load_drafter(tiny.write(tmp_path, config, tiny.weights(config) | extra), target))
    assert logits[:, :32].all()
    assert not logits[:, 32:].any()


def test_a_mask_embedding_replaces_the_mask_token(tmp_path, golden, target):
    torch = pytest.importorskip("torch")
    torch.save({"embedding": torch.tensor(np.array(target.embedding[3]))}, tmp_path / "mask_embedding.pt")
    drafter = load(tmp_path, target, {"dflash_config": {"mask_token_id": 9, "target_layer_ids": [0, 1]}})
    np.testing.assert_allclose(draft(target, drafter)[0], golden["drafter/full"], atol=5e-5)


def test_a_mask_embedding_is_not_ignored_without_torch(tmp_path, target, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match="install torch"):
        load(tmp_path, target, {})


def test_nested_options_win_and_use_swa_slides_every_layer(tmp_path, target):
    nested = tiny.DRAFTER["dflash_config"] | {"block_size": 4, "use_swa": True, "swa_window_size": 6}
    drafter = load(tmp_path, target, {"dflash_config": nested})
    assert (drafter.config.block_size, drafter.config.causal) == (4, (False, False))
    assert drafter.decoder.config.windows == (6, 6)
    assert load(tmp_path, target, {"dflash_config": nested | {"causal": True}}).config.causal == (True, True)


def test_default_taps():
    assert default_taps(30, 5) == [1, 8, 14, 20, 27]
    assert default_taps(36, 5) == [1, 9, 17, 25, 33]
    assert default_taps(30, 1) == [15]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 50}, "another model.*vocabulary size 50, not 48"),
        ({"hidden_size": 64}, "another model.*hidden size 64"),
        ({"num_target_layers": 36}, "another model.*layer count 36"),
        ({"dflash_config": {"mask_token_id": 48, "target_layer_ids": [0, 1]}}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 0, "target_layer_ids": [1, 0]}}, "must increase"),
        ({"dflash_config": {"mask_token_id": 0, "target_layer_ids": [0, 3]}}, "target_layer_ids"),
        ({"dflash_config": {"projector_type": "domino"}}, "domino"),
        ({"dflash_config": {"shift_label": True}}, "unknown options: shift_label"),
        ({"is_causal": "false"}, "is_causal must be true or false"),
        ({"architectures": ["DSpineDraftModel"]}, "DSpineDraftModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size"),
        (tiny.DFLASH2 | {"sample_from_anchor": True}, "DFlash2 drafter with sample_from_anchor"),
        (tiny.DSPARK | {"markov_head_type": "gated"}, "gated"),
        (tiny.DSPARK | {"projector_type": "domino"}, "domino"),
        (tiny.DSPARK, "no tensor markov_head.markov_w1"),
        ({"dflash_jax": {"format": 2}}, "format 2.*upgrade"),
        ({"speculators_model_type": "dflash"}, "aux_hidden_state_layer_ids"),
        ({"speculators_model_type": "xpress"}, "xpress"),
    ],
)
def test_a_drafter_that_does_not_fit_is_named(tmp_path, target, change, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, target, change)


def test_unknown_tensors_are_refused(tmp_path, target):
    with pytest.raises(ValueError, match="prefix_gru"):
        load(tmp_path, target, {}, {"prefix_gru.weight": np.zeros(1, "f")})


def test_a_cache_may_be_what_prepare_keeps():
    class Keeper(Follower):
        prior: jax.Array | None = None

        def prepare(self, target):
            return self.replace(prior=target.embedding)

        def empty_cache(self, pages, page_size):
            return self.prior, self.prior, jnp.zeros(self.prior.shape)

    assert dj.Engine(COUNTER, Keeper(2)).generate([[0]], greedy(5))[0].token_ids == [1, 2, 3, 4, 5]
    assert not COUNTER.embedding.is_deleted()


def test_slips_in_your_own_drafter_or_rule_are_named():
    class Bare(dj.Drafter):
        def propose(self, cache, target, history):
            return history.anchor

    with pytest.raises(ValueError, match=r"Bare\.propose must return a dflash_jax\.Tree"):
        dj.Engine(COUNTER, Bare())
    with pytest.raises(TypeError, match=r"Tapping\.taps would be traced"):

        class Tapping(dj.Drafter):
            taps: tuple = (0,)

    engine = dj.Engine(COUNTER, Follower(2), accept_rule=lambda tree, choices: choices.noise(4))
    with pytest.raises(ValueError, match="purpose must be an integer from 0 to 3"):
        engine.generate([[0]], greedy(5))
    with pytest.raises(AttributeError, match="accept_rule"):
        engine.accept_rule = dj.CoinRule()


def test_the_engine_checks_a_drafter_object(tmp_path, dflash):
    with pytest.raises(ValueError, match="another model"):
        dj.Engine(load_target(tiny.write(tmp_path, tiny.LLAMA)), dflash)


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 8, 1, 2], [3, 4, 5]),  # The longest match beats the latest.
        ([1, 2, 3, 4, 1, 5, 6, 7, 9, 1], [5, 6, 7]),  # Among equals, the latest.
        ([9, 0, 4, 0], [4, 0, 4]),  # A pattern repeats past the anchor.
        ([7, 7], [7, 7, 7]),
    ],
)
def test_ngram(text, drafts):
    tokens = jnp.array([text + [text[-1]] * (12 - len(text))])  # What lies past the anchor must not match.
    table = PageTable(jnp.zeros((1, 1), int), jnp.array([len(text) - 1]))
    tree = jax.jit(NGram.propose)(NGram(nodes=4), None, None, History(tokens, table, jnp.array([9]), seeds=None))
    assert tree.tokens.tolist() == [[text[-1], *drafts]]


def test_auto_takes_the_bundled_drafter_only_for_its_own_model(tmp_path, monkeypatch):
    folder = tiny.write(tmp_path, tiny.LLAMA | {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30})
    lookalike = dj.Engine.from_pretrained(folder)
    assert isinstance(lookalike.drafter, NGram)
    monkeypatch.setattr(bundled, "FINGERPRINT", lookalike.fingerprint)
    drafter = dj.Engine.from_pretrained(folder).drafter
    assert (drafter.config.family, len(drafter.decoder.layers)) == ("dflash2", 3)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(drafter))
    assert sum(path.stat().st_size for path in bundled.FOLDER.iterdir()) <= 25_000_000
