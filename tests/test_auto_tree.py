"""`tree="auto"` reads no clock, so its choices can be tested against the cost model alone."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.drafters import load_mtp
from dflash_jax.engine import costs
from dflash_jax.engine.pacer import Pacer
from dflash_jax.engine.plan import Plan
from dflash_jax.models import load_target
from tests import tiny_v4
from tests.doubles import Scripted, Table, greedy

MODELS = {
    "4B": costs.Costs(costs.GPU, "bfloat16", costs.Model(4e9, 8e9, 36, 147456), costs.Model(1e9, 2e9, 5, 20480), 400),
    "135M": costs.Costs(
        costs.GPU, "bfloat16", costs.Model(1.3e8, 2.7e8, 30, 23040), costs.Model(4e7, 8e7, 3, 2304), 290
    ),
    "CPU": costs.Costs(
        costs.CPU, "float32", costs.Model(1.3e8, 5.4e8, 30, 46080), costs.Model(4e7, 1.6e8, 3, 4608), 290
    ),
}


def node_counts(model, batch, most):
    return [stage.rows for stage in Plan(model, "auto", most).stages(batch, grammar=False)]


def simulate(model, batch, acceptance, rounds=256):
    """Each round's nodes, and the speed over plain decoding. A draft stands with probability `acceptance(round)`."""
    stages = Plan(model, "auto", 128).stages(batch, grammar=False)
    pacer, slots = Pacer(model, batch, batch, stages), list(range(batch))
    pacer.start(slots, batch)
    random, in_flight, chosen, tokens = (
        np.random.default_rng(0),
        collections.deque([pacer.choose(slots, 300 * batch)]),
        [],
        0,
    )
    while len(chosen) < rounds:
        in_flight.append(pacer.choose(slots, 300 * batch))
        stage = in_flight.popleft()
        for _ in range(stage.rounds):
            emitted = np.minimum(random.geometric(1 - acceptance(len(chosen)), batch), min(stage.rows, 16))
            pacer.record(stage, emitted)
            chosen, tokens = [*chosen, stage.rows], tokens + emitted.mean()
    seconds = sum(model.round_seconds(batch, nodes, 300 * batch) for nodes in chosen)
    return chosen, tokens * model.round_seconds(batch, 1, 300 * batch) / seconds


@pytest.mark.parametrize("batch", [1, 3, 8, 32, 128])
@pytest.mark.parametrize("name", MODELS)
def test_no_acceptance_rate_loses_much_to_plain_decoding(name, batch):
    for rate in (0, 0.05, 0.2, 0.4, 0.6):
        assert simulate(MODELS[name], batch, lambda _, rate=rate: rate)[1] > 0.96, rate


@pytest.mark.parametrize(("name", "batch"), [("4B", 1), ("4B", 32), ("4B", 128), ("135M", 1), ("CPU", 1)])
def test_drafting_resumes_when_the_text_turns_predictable(name, batch):
    chosen, _ = simulate(MODELS[name], batch, lambda done: 0.9 * (done >= 300), rounds=700)
    assert chosen[100:300].count(1) >= 176
    assert chosen[600:].count(1) <= 5


@pytest.mark.parametrize("bad_rounds", [2, 8, 16, 40])
@pytest.mark.parametrize("name", MODELS)
def test_a_bad_start_is_soon_forgiven(name, bad_rounds):
    chosen, _ = simulate(MODELS[name], 1, lambda done: 0.9 * (done >= bad_rounds))
    assert chosen[bad_rounds:].count(1) <= 80


def test_a_drafter_as_costly_as_its_target_is_still_tried():
    small = MODELS["135M"].target._replace(layers=8)
    model = costs.Costs(costs.GPU, "bfloat16", small, small._replace(layers=4), 290)
    assert model.round_seconds(1, node_counts(model, 1, 128)[1], 300) > 1.9 * model.round_seconds(1, 1, 300)
    chosen, _ = simulate(model, 1, lambda done: 0.95 * (done > 50), 600)
    assert 1 not in chosen[500:]


def test_larger_batches_take_smaller_trees():
    largest = [node_counts(MODELS["4B"], batch, 128)[-1] for batch in (1, 8, 32, 128)]
    assert largest == sorted(set(largest), reverse=True)
    assert node_counts(MODELS["4B"], 1, 5) == [1, 5]
    assert node_counts(MODELS["4B"], 1, 1) == [1]


def test_costs_count_the_weights_that_a_pass_reads(target, dflash):
    model = costs.Costs.of(target, dflash)
    layer = 48 * (128 + 64 + 3 * 80) + 2 * 48 + 2 * 16
    weights = 3 * layer + 48 + 48 * 48
    assert model.target == costs.Model(weights, 4 * weights, 3, 3 * 2 * 2 * 16 * 4)
    assert model.drafter.layers == 2
    table = Scripted.chain(jnp.zeros((999, 999)), 3)
    assert costs.Costs.of(target, table).drafter == costs.Model(0, 0, 0, 0), "a table is only looked up"


def test_costs_count_only_the_chosen_experts_and_each_step_of_the_mtp_head(tmp_path):
    target = load_target(tiny_v4.write(tmp_path))
    model = costs.Costs.of(target, load_mtp(tmp_path, target))
    unchosen = 4 * (8 - 2) * 3 * 64 * 32
    assert model.target.weights * (1 - model.target.used(1)) == pytest.approx(unchosen)
    assert model.target.used(1000) == pytest.approx(1)
    alone = costs.Costs.of(target, dj.Drafter())
    one, three = (model.round_seconds(1, nodes, 0) - alone.round_seconds(1, nodes, 0) for nodes in (2, 4))
    assert one > 0 and three == pytest.approx(3 * one)


@pytest.mark.parametrize("batch", [1, 32])
def test_only_a_large_targets_grammar_round_is_halved(batch):
    def names(model):
        return {stage.name for stage in Plan(MODELS[model], "auto", 128).stages(batch, grammar=True)}

    assert [names(model) for model in ("4B", "135M", "CPU")] == [{"settle"}, {"verify"}, {"verify"}]


def watch(engine, monkeypatch):
    """A list that gains the rows of each dispatch."""
    stages, run = [], engine._runner.schedulers[0].batch.programs.run
    monkeypatch.setattr(
        engine._runner.schedulers[0].batch.programs, "run", lambda *args: stages.append(args[0].rows) or run(*args)
    )
    return stages


@pytest.fixture
def late_drafter(monkeypatch):
    """An engine whose drafter is wrong for 150 tokens and right from there on."""
    monkeypatch.setattr(costs, "on_gpu", lambda: False)
    position = jnp.arange(512)
    drafter = Scripted.chain(((position + (position < 150)) % 7)[None], 15)
    return lambda **options: dj.Engine(Table.following([1, 2, 3, 4, 5, 6, 0]), drafter, max_context=512, **options)


def test_an_engine_drops_to_plain_rounds_and_comes_back(late_drafter, monkeypatch):
    engine = late_drafter()
    stages = watch(engine, monkeypatch)
    first, second = (engine.generate([[0]], greedy(500))[0] for _ in range(2))
    assert first.token_ids == [position % 7 for position in range(1, 501)]
    assert stages[40:140].count(1) >= 65
    assert first.accept_lengths[-11:-1] == [16] * 10
    assert (second.accept_lengths, second.compile_seconds) == (first.accept_lengths, 0)


def test_another_accept_rule_always_gets_the_whole_draft(late_drafter):
    engine = late_drafter(accept_rule=lambda tree, choices: (tree.depths() > 99, choices.tokens))
    engine.generate([[0]], greedy(100))
    assert {
        key[0].rows for key in engine._runner.schedulers[0].batch.programs._compiled if key[0].name == "rounds"
    } == {None}


def test_a_grammar_drops_to_plain_rounds_too(chat_model, monkeypatch):
    monkeypatch.setattr(costs, "on_gpu", lambda: False)
    plain = dj.Engine.from_pretrained(chat_model, drafter=None, dtype="float32")
    never_a_letter = Scripted.chain(jnp.zeros((1, 128), int), 7)
    engine = dj.Engine(
        plain.target, never_a_letter, tokenizer=plain.tokenizer, generation_config=plain.generation_config
    )
    stages, params = watch(engine, monkeypatch), dj.SamplingParams(seed=1, max_new_tokens=100, regex="[a-z]{100}")
    assert engine.generate(["a"], params)[0].token_ids == plain.generate(["a"], params)[0].token_ids
    assert stages.count(1) > 70
    assert max(stages[-50:]) > 1
