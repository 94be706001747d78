"""Regexes and JSON schemas through the engine."""

import json
import re
import weakref

import pytest

import dflash_jax as dj
from dflash_jax.drafters import NGram
from dflash_jax.engine import scheduler
from dflash_jax.engine.costs import Costs
from dflash_jax.engine.grammar import Grammar
from dflash_jax.engine.plan import Plan
from dflash_jax.engine.programs import Programs
from tests.doubles import Babbler
from tests.test_auto_tree import MODELS

pytestmark = pytest.mark.usefixtures("one_shape")

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
TIGHT = {"max_batch": 3, "kv_tokens": 80, "page_size": 16}


@pytest.fixture(scope="module")
def engine(chat_model):
    return dj.Engine.from_pretrained(chat_model, drafter=NGram(), dtype="float32", max_batch=4, kv_tokens=1024)


def run(engine, *options):
    params = [dj.SamplingParams(**{"seed": seed, "max_new_tokens": 120} | each) for seed, each in enumerate(options)]
    return engine.generate(["ab"] * len(params), params)


def test_outputs_follow_their_own_grammars(engine):
    pattern = "(ab){3,20}[é😀]"
    *parsed, matched, free = run(engine, *[{"json_schema": SCHEMA}] * 6, {"regex": pattern}, {})
    for out in parsed:
        value = json.loads(out.text)
        assert (out.finish_reason, list(value), type(value["ok"])) == ("stop", ["ok", "n"], bool)
        assert 10 <= value["n"] <= 99
    assert re.fullmatch(pattern, matched.text)
    assert max(matched.accept_lengths) > 1
    assert free.token_ids == engine.generate(["ab"], dj.SamplingParams(seed=7, max_new_tokens=120))[0].token_ids


def test_a_request_with_no_legal_token_fails_alone_and_names_the_cause(engine):
    options = [{"min_new_tokens": 5}, {"allowed_ranges": [(0, 9)]}, {}, {"ignore_eos": True, "max_new_tokens": 3}]
    early, apart, fine, endless = run(engine, *({"regex": "a"} | each for each in options))
    assert (early.text, early.finish_reason, apart.token_ids) == ("a", "error", [])
    assert "the grammar and min_new_tokens" in early.error
    assert "the grammar and allowed_ranges" in apart.error
    assert (fine.text, fine.finish_reason, endless.token_ids[1:]) == ("a", "stop", [257, 257])


def test_a_grammar_is_about_text_whatever_it_spells(engine):
    texts = ["a<|end|>b", "<|turn|>", 'x/y\n"z"']
    outs = run(engine, *({"regex": re.escape(text)} for text in texts), {"json_schema": {"const": texts[1]}})
    assert [out.text for out in outs] == [*texts, '"<|turn|>"']
    [digits] = run(engine, {"regex": r"^\d{9}[\d.]{9}$"})
    assert re.fullmatch("[0-9.]{18}", digits.text)


@pytest.mark.parametrize("halved", [False, True])
def test_requests_that_join_leave_and_are_preempted_give_their_lone_tokens(chat_model, schedule, halved, monkeypatch):
    monkeypatch.setattr(Costs, "worth_halving", lambda *_: halved)
    engine = dj.Engine.from_pretrained(chat_model, drafter=NGram(), tree=4, dtype="float32", **TIGHT)
    patterns = ["[ab]{49}", None, "[a-c]{3}", "(abc?){15}", "(a|é){24}"] * 2
    params = [dj.SamplingParams(seed=seed, max_new_tokens=50, regex=each) for seed, each in enumerate(patterns)]
    doomed, requests = engine.submit("ba", params[0]), []
    for each in params:
        for _ in range(3):
            engine.step()
        if len(requests) == 1:
            engine.cancel(doomed)
        requests.append(engine.submit("ab", each))
    while engine.busy:
        engine.step()
    assert engine.stats().preemptions and doomed.finish_reason == "cancelled"
    for request, each in zip(requests, params, strict=True):
        [alone] = engine.generate(["ab"], each)
        assert request.output == alone.token_ids
        assert not each.regex or re.fullmatch(each.regex, alone.text)


def test_a_large_target_runs_once_a_round_and_before_its_masks_are_made(chat_model, schedule, monkeypatch):
    monkeypatch.setattr(Costs, "worth_halving", lambda *_: True)
    engine = dj.Engine.from_pretrained(chat_model, drafter=NGram(), tree=4, dtype="float32", **TIGHT)
    events, run_program, make_masks = [], Programs.run, Grammar.masks
    monkeypatch.setattr(Programs, "run", lambda *call: events.append(call[1].name) or run_program(*call))
    monkeypatch.setattr(Grammar, "masks", lambda *call: events.append("masks") or make_masks(*call))
    [out] = run(engine, {"regex": "a{30}", "max_new_tokens": 40})
    rounds = events[events.index("propose") + 1 :]
    assert rounds[: -1 if scheduler.on_gpu() else None] == ["forward", "masks", "settle"] * len(out.accept_lengths)


def test_a_change_of_tree_wastes_no_pass_and_none_outlives_its_use(chat_model, monkeypatch):
    monkeypatch.setattr(scheduler, "on_gpu", lambda: True)
    monkeypatch.setattr(Costs, "of", lambda *_: MODELS["4B"])
    monkeypatch.setattr(Plan, "_node_counts", lambda *_: [1, 16])
    engine = dj.Engine.from_pretrained(chat_model, drafter=Babbler(16), dtype="float32", max_batch=1, kv_tokens=128)
    names, passes, run_program = [], [], Programs.run

    def watched(programs, stage, *inputs):
        names.append(stage.name)
        result = run_program(programs, stage, *inputs)
        if stage.name == "forward":
            assert not any(earlier() is not None for earlier in passes)
            passes.append(weakref.ref(result.hidden))
        return result

    monkeypatch.setattr(Programs, "run", watched)
    run(engine, {"regex": "[a-z]{70}", "max_new_tokens": 70})
    assert names.count("propose") > 2 and len(passes) <= names.count("settle") + 2
    assert passes[-1]() is None


def test_a_paused_stream_keeps_its_place_in_the_grammar(engine):
    stream = engine.stream("ab", dj.SamplingParams(seed=0, max_new_tokens=120, json_schema=SCHEMA))
    start = next(stream) + next(stream)
    [out] = run(engine, {"json_schema": SCHEMA})
    assert start + "".join(stream) == out.text


@pytest.mark.parametrize(
    "bad", [{"regex": "(a"}, {"regex": r"(a)\1"}, {"json_schema": {"type": "nope"}}, {"json_schema": {"$ref": "#/x"}}]
)
def test_a_bad_grammar_is_named_before_anything_runs(engine, bad):
    told = []
    with pytest.raises(ValueError, match=rf"prompts\[1\]: {next(iter(bad))} cannot be used"):
        params = [dj.SamplingParams(max_new_tokens=5, **each) for each in ({}, bad)]
        engine.generate(["a", "b"], params, on_token=lambda *call: told.append(call))
    assert not told
