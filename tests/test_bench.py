import dataclasses
import gc
import weakref

import jax.numpy as jnp
import pytest

import dflash_jax as dj
from dflash_jax.analysis import BenchReport, Measurement, bench
from dflash_jax.analysis.bench_report import Call
from dflash_jax.analysis.workload import Batch, Workload
from dflash_jax.engine.plan import Plan
from tests.doubles import COUNTER, Follower, Table, greedy

OPTIONS = {"tree": None, "max_batch": 2, "kv_tokens": 512}


def completion(accept_lengths, first=1.0, decode=1.0, compiling=0.0, token=0):
    tokens = [token] * (1 + sum(accept_lengths))
    return dj.Completion(tokens, None, "length", None, 0, None, accept_lengths, 0, compiling, first, decode)


@pytest.fixture(autouse=True)
def one_tree_size(monkeypatch):
    monkeypatch.setattr(Plan, "_node_counts", lambda plan, sequences, most: [most])


@pytest.fixture(scope="module")
def engine():
    return dj.Engine(COUNTER, Follower(3), **OPTIONS)


@pytest.fixture
def calls(monkeypatch):
    """Each call that ran: the engine, held weakly, and its completions."""
    seen, generate = [], dj.Engine.generate

    def spy(engine, *arguments, **options):
        outs = generate(engine, *arguments, **options)
        if "progress" in options:  # Not the call that only checks the prompts.
            seen.append((weakref.ref(engine), outs))
        return outs

    monkeypatch.setattr(dj.Engine, "generate", spy)
    return seen


def test_a_drafter_that_is_always_right(engine):
    report = bench(engine, [[0], [7, 8]], greedy(11))
    plain, ngram, follower = report.decoders
    assert (plain.name, ngram.name, follower.name) == ("plain", "n-gram", "Follower")
    assert (plain.tau, plain.acceptance, plain.rounds) == (1, [], 20)
    # Each output's rounds give 4, 4 and 2 tokens.
    assert (follower.tau, follower.acceptance) == (10 / 3, [1, 2 / 3, 2 / 3])
    assert {(each.tokens, each.same_as_plain) for each in report.decoders} == {(22, 2)}
    assert (report.seed, report.lossy) == (None, [])


def test_every_decoder_takes_the_same_seeds_and_the_first_is_reported(calls):
    engine = dj.Engine(Table(jnp.zeros((50, 50))), Follower(3), **OPTIONS)
    report = bench(engine, [[0]] * 3, dj.SamplingParams(max_new_tokens=12))
    assert [each.same_as_plain for each in report.decoders] == [3, 3, 3]
    assert [outs[0].seed - report.seed for _, outs in calls[-3:]] == [0, 1, 2]


def test_outputs_that_differ_are_counted():
    def accept_all(tree, choices):
        return jnp.ones(tree.tokens.shape, bool), choices.tokens

    engine = dj.Engine(Table(jnp.zeros((50, 50))), Follower(3), accept_rule=accept_all, **OPTIONS)
    report = bench(engine, [[0]], dj.SamplingParams(max_new_tokens=12, seed=0))
    assert [each.same_as_plain for each in report.decoders] == [1, 1, 0]


def test_no_call_compiles_even_for_a_short_last_batch_or_a_long_prompt(calls):
    engine = dj.Engine(COUNTER, prefill_chunk=512, kv_tokens=512)
    report = bench(engine, [[0], [1], [2] * 130, [3], [4]], greedy(5), batch=2)
    assert [each.name for each in report.decoders] == ["plain", "n-gram"]
    assert not any(out.compile_seconds for _, outs in calls for out in outs)
    assert [len(outs) for _, outs in calls[-3:]] == [2, 2, 1]


def test_the_other_decoders_borrow_the_weights_and_free_their_small_pools(engine, monkeypatch):
    made, create = [], dj.Engine.__init__

    def spy(new, *arguments, **options):
        assert not any(runner() for runner in made)
        create(new, *arguments, **options)
        assert (new.target is engine.target, new.limits.pages) == (True, 2)
        made.append(weakref.ref(new._runner))

    monkeypatch.setattr(dj.Engine, "__init__", spy)
    gc.disable()  # A reference cycle would keep a pool until some later collection.
    try:
        bench(engine, [[0], [1]], greedy(5), batch=2)
        assert [runner() for runner in made] == [None, None]
    finally:
        gc.enable()


def test_guidance_has_room_for_both_branches(calls):
    engine = dj.Engine(COUNTER, max_context=256, kv_tokens=768)
    bench(engine, [[0], [1]], greedy(5, guidance_scale=2), batch=2, negative_prompt=[3] * 140)
    # A batch that did not fit would be split, and need other programs.
    assert not any(out.compile_seconds for _, outs in calls for out in outs)


def test_texts_ids_and_conversations(chat_model):
    engine = dj.Engine.from_pretrained(chat_model, dtype="float32", tree=None)
    report = bench(engine, ["a", [1, 2], [{"role": "user", "content": "b"}]], greedy(4, ignore_eos=True))
    assert [(each.name, each.tokens) for each in report.decoders] == [("plain", 12), ("n-gram", 12)]
    with pytest.raises(ValueError, match=r"prompts\[0\]: .*no option 'thinking'"):
        bench(engine, [[{"role": "user", "content": "b"}]], greedy(4), thinking=False)


def test_the_short_prefill_is_rehearsed_as_well_as_the_long(engine):
    limits = dataclasses.replace(engine.limits, max_context=4096, prefill_chunk=2048, short_context=2048)
    workload = Workload(greedy(1), [Batch(0, [[0] * length], [greedy(1)], None) for length in (600, 2048, 2049)])
    assert [batch.longest for batch in workload.one_of_each_shape(limits)] == [2048, 2049]


def test_speed_is_total_tokens_over_total_time_without_compiling():
    # The batch's rounds run from 2 s, when its second prompt is prefilled, to 5 s.
    batch = Call([completion([4, 2], 1, 2, compiling=9), completion([1, 1, 2], 2, 3, compiling=9)], seconds=15)
    alone = Call([completion([2], 1, 1)], seconds=4)
    plain = [batch, Call([completion([1, 1], token=1)], seconds=4)]
    assert Measurement.of("mine", [batch, alone], 1, plain) == Measurement(
        name="mine",
        tokens=15,
        rounds=6,
        tau=2,
        acceptance=[4 / 6, 1 / 6, 1 / 6],
        decode_tokens_per_second=12 / 4,
        whole_tokens_per_second=15 / 10,
        compile_seconds=10,
        same_as_plain=2,
    )


def test_the_table():
    plain = Measurement("plain", 100, 98, 1, [], 50, 40, 1.5, 2)
    mine = dataclasses.replace(plain, name="mine", tau=1.75, acceptance=[0.5, 0.25], decode_tokens_per_second=75)
    assert str(BenchReport(2, 1, "cpu", "float32", 7, [], [plain, mine], "auto")).splitlines() == [
        "2 prompts, batch 1, cpu, float32, tree auto, seed 7",
        "",
        "                        plain   mine",
        "tokens a round (tau)     1.00   1.75",
        "decode tokens/s          50.0   75.0",
        "decode speed-up         1.00x  1.50x",
        "whole-call tokens/s      40.0   40.0",
        "whole-call speed-up     1.00x  1.00x",
        "compile seconds           1.5    1.5",
        "tokens                    100    100",
        "same as plain             2/2    2/2",
        "accepted at position 1      -  50.0%",
        "accepted at position 2      -  25.0%",
    ]


@pytest.mark.parametrize(
    ("prompts", "params", "options", "message"),
    [
        ([], greedy(5), {}, "at least one prompt"),
        ("text", greedy(5), {}, "must be a list"),
        ([[0], [50]], greedy(5), {}, r"prompts\[1\]: a token id"),
        ([[0], "text"], greedy(5), {}, r"prompts\[1\]: .*no tokenizer"),
        ([[0]], greedy(1), {}, "at least 2"),
        ([[0]], greedy(600), {}, "max_context=512"),
        ([[0]], [greedy(5)], {}, "one SamplingParams"),
        ([[0]], greedy(5, guidance_scale=2), {}, "needs a negative prompt"),
        ([[0]], greedy(5), {"batch": 0}, "batch must be"),
        ([[0]], greedy(5), {"batch": 3}, "max_batch=2"),
        ([[0], [1]], greedy(300), {"batch": 2}, "kv_tokens=768"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(engine, calls, prompts, params, options, message):
    with pytest.raises(ValueError, match=message):
        bench(engine, prompts, params, **options)
    assert not calls


def test_outputs_without_a_round(engine):
    with pytest.raises(ValueError, match="ended at its first token"):
        bench(engine, [[0]], greedy(5, stop_token_ids=[1]))
    report = bench(engine, [[0], [47]], greedy(5, stop_token_ids=[1]), batch=2)
    assert [(each.tokens, each.rounds) for each in report.decoders] == [(5, 3), (5, 3), (5, 1)]


def test_a_failed_request_is_named():
    engine = dj.Engine(Table(COUNTER.embedding.at[22].set(jnp.nan)), **OPTIONS)
    with pytest.raises(RuntimeError, match=r"prompt number 2 failed in plain decoding: .*NaN"):
        bench(engine, [[0], [20]], greedy(5))
