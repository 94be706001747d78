"""The pure parts of training: batches, blocks, losses and the step."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax import decoding, training
from dflash_jax.capture import Record
from dflash_jax.drafters import load_drafter, save_drafter
from dflash_jax.drafters.export import drafter_tensors
from dflash_jax.training import Objective, Recipe, Texts, TrainState, losses
from dflash_jax.training.blocks import context_of, run_blocks
from tests import tiny

pytestmark = pytest.mark.usefixtures("one_shape")


def text(tokens, prompt_length=2):
    bits = np.zeros((len(tokens) - 1, 0, 48), np.uint8)
    return Record(np.asarray(tokens, np.int32), prompt_length, bits, np.zeros(bits.shape[:2], np.float32))


TEXTS = [text(tiny.TOKENS[40:52], 4), text(tiny.TOKENS[:30])]


def drafter_of(folder, target, config):
    """Each layer is compiled apart, so it has one unless they differ."""
    layers = {"num_hidden_layers": len(config.get("layer_types", [None]))}
    return load_drafter(tiny.write(folder, config | layers), target, implementation="xla")


@pytest.fixture(scope="module")
def small(tmp_path_factory, target):
    return drafter_of(tmp_path_factory.mktemp("small"), target, tiny.DRAFTER)


slopes = jax.jit(jax.value_and_grad(training.loss), static_argnums=3)


def lesson_of(target, drafter, anchors=40, **options):
    batch, _ = next(Texts.of(TEXTS, 44).shuffled(anchors))
    return training.prepare(target, batch, drafter.taps, **options)


def logits_of(target, lesson):
    """In NumPy, because a GPU's default product rounds float32."""
    return np.inner(lesson.final, target.head)


@jax.jit
def block_logits(drafter, target, lesson):
    hidden = run_blocks(drafter, target, lesson.batch, context_of(drafter, lesson))
    return hidden, drafter.capped(drafter.decoder.logits(hidden, drafter.own_head(target)))


def test_each_pass_packs_every_text_once_with_anchors_in_its_output():
    records = [text([index] * length, 3) for index, length in enumerate([9, 20, 5, 31, 4, 90, 12])]
    texts, seen = Texts.of(records, 32), []
    assert texts.indices.tolist() == [0, 1, 2, 3, 5, 6]  # Text 4 has one token of output.
    for batch, read in itertools.islice(texts.shuffled(8, seed=1), 14):
        batch = jax.device_get(batch)
        seen += batch.tokens[np.flatnonzero(batch.positions == 1)].tolist()
        assert read == len(seen)
        anchors = batch.anchors[batch.remaining > 0]
        assert (np.diff(anchors) > 0).all() and (batch.positions[anchors] >= 3).all()
        lengths = [min(len(records[index].bits), 32) for index in batch.tokens[anchors]]
        assert (batch.positions[anchors] + batch.remaining[: len(anchors)]).tolist() == lengths
    assert sorted(seen[:6]) == sorted(seen[6:12]) == texts.indices.tolist() and seen[:6] != seen[6:12]


def test_the_order_resumes_from_its_count():
    texts = Texts.of([text(tiny.TOKENS[start : start + 6 + start]) for start in range(9)], 32)
    whole = list(itertools.islice(texts.shuffled(5, seed=3), 9))
    resumed = list(itertools.islice(texts.shuffled(5, seed=3, read=whole[3][1]), 5))
    jax.tree.map(np.testing.assert_array_equal, whole[4:], resumed)


@pytest.fixture(scope="module")
def served(target):
    """A drafter's logits after two prompts. The target's prefill is compiled once, and keeps what they observe."""
    prompts, params = [tiny.TOKENS[:4], tiny.TOKENS[:12]], dj.SamplingParams(max_new_tokens=20, temperature=0)
    state = decoding.DecodeState.create(target, dj.Drafter(), prompts, params).replace(taps=(0, 1))
    state, verdict = jax.jit(decoding.prefill, static_argnums=3)(target, dj.Drafter(), state, 16)
    history = state.history(None).replace(tokens=jnp.broadcast_to(tiny.TOKENS[:30], (2, 30)))

    @jax.jit
    def logits(drafter, target, cache):
        return drafter.next_block(drafter.observe(cache, verdict.committed), target, history)[1]

    return lambda each: logits(each, target, decoding.DecodeState.create(target, each, prompts, params).caches.drafter)


@pytest.mark.parametrize("config", [*tiny.DRAFTERS.values(), tiny.DSPARK], ids=[*tiny.DRAFTERS, "dspark"])
def test_blocks_give_the_serving_logits_and_see_nothing_later(target, served, tmp_path, config):
    drafter = drafter_of(tmp_path, target, config)
    batch = next(Texts.of(TEXTS, 44).in_order(2))
    batch = batch.replace(anchors=jnp.array([11 + 4, 11 + 12]))
    lesson = training.prepare(target, batch, drafter.taps)
    _, logits = block_logits(drafter, target, lesson)
    later = jnp.arange(44) >= 11 + 12
    other_text = jnp.arange(44) < 11
    changed = lesson.replace(
        taps=jnp.where((later | other_text)[:, None], 5.0, lesson.taps),
        batch=lesson.batch.replace(tokens=jnp.where(jnp.roll(later, 1) | other_text, 1, batch.tokens)),
    )
    np.testing.assert_array_equal(block_logits(drafter, target, changed)[1], logits)
    np.testing.assert_allclose(logits, served(drafter), atol=2e-4)


@jax.default_matmul_precision("highest")
def plain_loss(drafter, target, lesson, objective):
    """From the definitions, with every logit held."""
    batch, shift, transitions = lesson.batch, int(not drafter.config.shifted), drafter.transitions
    hidden, logits = (each[:, shift:] for each in block_logits(drafter.refreshed(), target, lesson))
    states, draft = drafter.states(hidden), jnp.arange(8 - shift)
    rows = jnp.minimum(batch.anchors[:, None] + draft, 43)
    previous, labels = batch.tokens[rows], lesson.labels[rows]
    follows = jnp.cumprod(jnp.pad(labels == batch.next_tokens[rows], ((0, 0), (1, 0)), constant_values=True), 1)[:, :-1]
    weights = jnp.exp(-draft / objective.gamma) * (draft < batch.remaining[:, None]) * follows
    gains = transitions.query(previous, states) @ transitions.successors.T if transitions else 0
    log_q = jax.nn.log_softmax(logits + gains * (drafter.config.family == "dspark"))
    log_p, hot = jax.nn.log_softmax(lesson.final[rows] @ target.head.T), jax.nn.one_hot(labels, 48)
    overlap = jnp.minimum(jnp.exp(log_p), jnp.exp(log_q)).sum(-1)
    each = -objective.cross_entropy * (hot * log_q).sum(-1) + objective.total_variation * (1 - overlap)
    each += objective.kl * (jnp.exp(log_p) * (log_p - log_q)).sum(-1)
    if drafter.config.family == "dflash2":
        ranks = (-jax.lax.stop_gradient(logits + 1e4 * hot)).argsort().argsort()
        each -= jnp.where(hot, jax.nn.log_softmax(logits + gains, where=ranks < transitions.top_k), 0).sum(-1)
    if drafter.confidence:
        chance = jax.lax.stop_gradient(overlap if objective.soft else (hot * jnp.exp(log_q)).sum(-1))
        odds = drafter.confidence_logits(previous, states)
        each -= chance * jax.nn.log_sigmoid(odds) + (1 - chance) * jax.nn.log_sigmoid(-odds)
    return (weights * each).sum() / weights.sum()


@pytest.mark.parametrize(
    "config, objective",
    [
        (tiny.DRAFTERS["scaled"], Objective(gamma=4)),
        (tiny.DRAFTER, Objective(0, kl=1)),
        (tiny.DRAFTER, Objective(greedy_labels=True)),
        (tiny.DFLASH2, Objective()),
        (tiny.DSPARK, Objective(0.1, 0.3, 1.8)),
        (tiny.DSPARK, Objective()),
    ],
)
def test_the_chunked_loss_and_its_gradient_follow_the_definition(target, tmp_path, monkeypatch, config, objective):
    monkeypatch.setattr(losses, "logit_rows", lambda vocab_size: 57)
    drafter = drafter_of(tmp_path, target, config)
    lesson = lesson_of(target, drafter, final_state=True, greedy_labels=objective.greedy_labels)
    if objective.greedy_labels:
        np.testing.assert_array_equal(lesson.labels, logits_of(target, lesson).argmax(-1))
        lesson = lesson.replace(labels=jnp.where(jnp.arange(44) % 5, lesson.batch.next_tokens, lesson.labels))
    assert (lesson.batch.remaining == 0).any()
    ours, wanted = (
        jax.jit(jax.value_and_grad(each), static_argnums=3)(drafter, target, lesson, objective)
        for each in (training.loss, plain_loss)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4), ours, wanted)


def test_the_final_state_gives_the_targets_own_logprobs(target, dflash):
    params = dj.SamplingParams(max_new_tokens=9, seed=1, logprobs=True)
    [out] = dj.Engine(target).generate([[1, 2, 3]], params)
    batch = next(Texts.of([text([1, 2, 3, *out.token_ids])], 16).in_order(1))
    lesson = training.prepare(target, batch, dflash.taps, final_state=True)
    log_probs = jax.nn.log_softmax(logits_of(target, lesson))[np.arange(16), lesson.labels]
    np.testing.assert_allclose(log_probs[2:11], out.logprobs, atol=1e-4)


def test_a_smaller_draft_vocabulary_ignores_the_labels_that_it_lacks(target, small):
    ids, batch = jnp.arange(1, 48, 2), next(Texts.of(TEXTS, 44).shuffled(1))[0]
    whole = training.starting_drafter(target, Recipe(), small)
    narrow = whole.replace(head=target.head[ids], head_token_ids=ids)
    lesson = lesson_of(target, small)
    lesson = lesson.replace(batch=lesson.batch.replace(anchors=batch.anchors, remaining=jnp.array([1])))
    loss = jax.jit(training.loss, static_argnums=3)
    log_q = jax.nn.log_softmax(block_logits(narrow, target, lesson)[1][0, 1])
    for label, wanted in {7: -log_q[3], 8: 0}.items():
        found = loss(narrow, target, lesson.replace(labels=jnp.full(44, label)), Objective())
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("family", ["dflash", "dflash2", "dspark"])
def test_a_drafter_to_fine_tune_starts_with_its_own_logits(target, dflash, family):
    start = training.starting_drafter(target, Recipe(family=family), dflash)
    lesson = lesson_of(target, dflash)
    lesson = lesson.replace(taps=lesson.taps * jnp.logspace(-1, 3, 96))
    state = TrainState.create(start, lesson, fine_tuning=True)
    assert state.tap_scales.max() > 100 * state.tap_scales.min()
    jax.tree.map(np.testing.assert_array_equal, state.drafter(), start)
    np.testing.assert_allclose(
        block_logits(start, target, lesson)[1], block_logits(dflash, target, lesson)[1], atol=1e-4
    )


@pytest.mark.parametrize(
    "family, optimizer, layers", [("dflash", "adamw", 1), ("dflash2", "muon", 1), ("dspark", "muon", 2)]
)
def test_steps_lower_the_loss_and_move_every_tensor(target, family, optimizer, layers):
    recipe = Recipe(family=family, layers=layers, block_size=4)
    start = training.starting_drafter(target, recipe)
    lesson, objective = lesson_of(target, start, final_state=True), recipe.objective(start)
    state = TrainState.create(start, lesson, fine_tuning=False, optimizer=optimizer, weight_decay=0)
    before, history = drafter_tensors(state.drafter()), []
    step = jax.jit(training.train_step, static_argnums=4, donate_argnums=0)
    for _ in range(30):
        state, (loss, _) = step(state, target, lesson, 5e-3, objective)
        history.append(float(loss))
    assert history[-1] < 0.75 * history[0]
    after = drafter_tensors(state.drafter())
    assert [name for name in before if np.array_equal(before[name], after[name])] == []


def test_the_kernels_give_the_references_gradient(target, dflash):
    def gradient(implementation):
        config = dataclasses.replace(target.decoder.config, implementation=implementation)
        own = target.replace(decoder=target.decoder.replace(config=config))
        drafter = training.starting_drafter(own, Recipe(family="dflash2"), dflash)
        return jax.tree.leaves(slopes(drafter, own, lesson_of(target, drafter), Objective()))

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), gradient("triton"), gradient("xla"))


def test_a_very_negative_gate_has_a_gradient(target, small):
    drafter = training.starting_drafter(target, Recipe(), small)
    layers = tuple(layer.replace(mlp_gain=layer.mlp_gain * 300) for layer in drafter.decoder.layers)
    drafter = drafter.replace(decoder=drafter.decoder.replace(layers=layers))
    _, gradient = slopes(drafter, target, lesson_of(target, drafter), Objective())
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradient))


def test_a_drafter_changed_by_your_own_optimiser_is_saved_and_served_as_it_scores(target, small, tmp_path):
    lesson = lesson_of(target, small)
    _, gradient = slopes(small, target, lesson, Objective())
    changed = jax.tree.map(lambda weight, slope: weight - slope, small, gradient)
    save_drafter(changed, tmp_path, dtype=jnp.float32, target_name=tmp_path)
    loaded = load_drafter(tmp_path, target, implementation="xla")
    np.testing.assert_allclose(*(slopes(each, target, lesson, Objective())[0] for each in (changed, loaded)), rtol=1e-5)
    np.testing.assert_array_equal(changed.prepare(target).context_kv.weight, loaded.context_kv.weight)
