"""Negative prompts, and the narrowed head."""

import jax
import pytest

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.models import shortlist
from tests import tiny
from tests.doubles import greedy

PROMPT = tiny.TOKENS[:9].tolist()


@pytest.fixture(scope="module")
def engine(target, dflash):
    return dj.Engine(target, dflash, tree=8, max_batch=1, prefill_chunk=8)


@pytest.mark.parametrize("name", tiny.GENERATIONS)
def test_greedy_output_matches_transformers(engine, golden, name):
    options = dict(tiny.GENERATIONS[name])
    negatives = [options.pop("negative_prompt_ids", None)]
    [out] = engine.generate([PROMPT], greedy(30, **options), negative_prompts=negatives)
    assert out.token_ids == golden[f"generate/{name}"].tolist()


def test_both_branches_commit_the_same_tokens(target, dflash):
    params = [greedy(20, guidance_scale=2), greedy(7), greedy(5, guidance_scale=0)]
    state = decoding.DecodeState.create(target, dflash, [PROMPT] * 3, params, negative_prompts=[[1] * 30, None, [2]])
    state = jax.jit(decoding.run, static_argnames="chunk")(target, dflash, state, chunk=4)
    assert state.table.lengths.tolist() == [9 + 19, 9 + 6, 9 + 4, 30 + 19, 0, 1 + 4]
    alone = dj.Engine(target).generate([PROMPT, [2]], [greedy(7), greedy(5)])
    assert state.outputs()[1:] == [out.token_ids for out in alone]


@pytest.mark.parametrize(
    ("negatives", "message"),
    [
        (None, "needs a negative prompt"),
        ([[]], "negative prompt: the prompt is empty"),
        ([[1] * 125], "negative prompt's 125 tokens.*max_context"),
        ([[1] * 40], "kv_tokens"),
        ([[1], [2]], "an entry for each"),
    ],
)
def test_bad_negative_prompts_are_named(target, negatives, message):
    engine = dj.Engine(target, page_size=8, kv_tokens=128)
    with pytest.raises(ValueError, match=message):
        engine.generate([[1] * 80], greedy(9, guidance_scale=2), negative_prompts=negatives)


def test_a_negative_prompt_is_not_silently_ignored(target):
    with pytest.raises(ValueError, match="without a guidance_scale"):
        dj.Engine(target).generate([[1]], greedy(9), negative_prompts=[[2]])


def test_a_narrowed_head_gives_the_same_text(tmp_path, monkeypatch):
    model = tiny.write(tmp_path / "model", tiny.QWEN3 | {"vocab_size": 1000})
    drafter = tiny.write(tmp_path / "drafter", tiny.DRAFTER | {"vocab_size": 1000})
    engine = dj.Engine.from_pretrained(model, drafter=drafter, dtype="float32", tree=8)
    common = {"seed": 0, "max_new_tokens": 30, "logprobs": True, "repetition_penalty": 1.2}
    params = [
        dj.SamplingParams(allowed_ranges=[(7, 8), (900, 1000)], guidance_scale=2, **common),
        dj.SamplingParams(allowed_ranges=[(500, 502)], **common),
    ]
    whole = engine.generate([PROMPT] * 2, params, negative_prompts=[[1], None])
    monkeypatch.setattr(shortlist, "_LEAST_SAVING", 0)
    state = decoding.DecodeState.create(engine.target, engine.drafter, [PROMPT], params[1])
    assert len(state.shortlist.head) == 128
    narrow = engine.generate([PROMPT] * 2, params, negative_prompts=[[1], None])
    for before, after in zip(whole, narrow, strict=True):
        assert (after.token_ids, after.logprobs) == (before.token_ids, pytest.approx(before.logprobs, abs=1e-4))
