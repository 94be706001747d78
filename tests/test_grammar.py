"""Regexes and JSON schemas through the engine."""

import json
import re

import pytest

import dflash_jax as dj
from dflash_jax.drafters import NGram

pytestmark = pytest.mark.usefixtures("one_shape")

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}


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
