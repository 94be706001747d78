"""Every sampling option, alone and together, gives a seed the same tokens with any drafter and in any row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.drafters import load_drafter
from pallas_kernels.sampling import Noise
from tests import oracle, tiny
from tests.doubles import Scripted, one_pass_logits

pytestmark = pytest.mark.usefixtures("one_shape")

ALONE = {
    "temperature": {"temperature": 0.4},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.3},
    "min_p": {"min_p": 0.3},
    "min_keep": {"top_p": 0.001, "min_keep": 12},
    "repetition": {"repetition_penalty": 0.3},
    "repetition of the output": {"repetition_penalty": 0.3, "penalize_prompt": False},
    "frequency": {"frequency_penalty": -2},
    "presence": {"presence_penalty": -2},
    "window": {"window_penalty": 0.4, "penalty_window": 3},
    "bias": {"logit_bias": {64: 4, 65: 4, 66: -np.inf}},
    "ranges": {"allowed_ranges": [(60, 70), (250, 258)]},
    "stop tokens": {"stop_token_ids": range(64, 90)},
    "min_new_tokens": {"stop_token_ids": range(64, 200), "min_new_tokens": 11},
    "stop strings": {"stop": list("abcdefghijklmnopqrstuvwxyz")},
}
# These take other programs.
GUIDED = {"guidance": {"guidance_scale": 3}}
PARSED = {
    "regex": {"regex": "([a-f]{2}[0-9]é)+"},
    "schema": {"json_schema": {"type": "array", "items": {"enum": ["x", "yz", 17]}, "minItems": 3}},
}
EVERYTHING = {
    **{"temperature": 0.8, "top_k": 6, "top_p": 0.9, "min_keep": 2, "min_p": 0.02, "guidance_scale": 1.5},
    **{"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.5, "window_penalty": 1.5},
    **{"penalty_window": 4, "logit_bias": {64: 1, 66: -np.inf}, "allowed_ranges": [(0, 80), (257, 258)]},
    **{"stop_token_ids": [68], "min_new_tokens": 14, "stop": ["bd", "fa"]},
}
GUIDED["everything"] = EVERYTHING
PARSED |= {"everything, greedy": EVERYTHING | {"regex": "[a-k]+", "temperature": 0}}
PARSED |= {"everything with a regex": EVERYTHING | {"regex": "[a-k]+"}}
SEED = 11
CASES = {"neutral": {}} | ALONE | GUIDED | PARSED
PARAMS = {name: dj.SamplingParams(seed=SEED, max_new_tokens=32, logprobs=True, **each) for name, each in CASES.items()}
# The first token tells a scripted drafter which text to read.
PROMPTS = {name: [index, *range(64, 66 + index % 7)] for index, name in enumerate(CASES)}
NEGATIVE = [70, 71, 72, 73, 74]


class ByFirstToken(Scripted):
    def propose(self, cache, target, history):
        return Scripted(self.texts[history.tokens[:, 0]], self.parents, self.shifts).propose(cache, target, history)


def generate(engine, names):
    prompts, params = [PROMPTS[name] for name in names], [PARAMS[name] for name in names]
    negatives = [None if each.guidance_scale == 1 else NEGATIVE for each in params]
    return dict(zip(names, engine.generate(prompts, params, negative_prompts=negatives), strict=True))


def texts_of(prompts, outs):
    return jnp.array([(prompt + out.token_ids + [0] * 64)[:64] for prompt, out in zip(prompts, outs, strict=True)])


@pytest.fixture(scope="module")
def engine(chat_model):
    return dj.Engine.from_pretrained(chat_model, drafter=None, dtype="float32")


@pytest.fixture(scope="module")
def plain(engine):
    return {name: generate(engine, [name])[name] for name in CASES}


def test_every_option_changes_the_text(engine, plain):
    neutral = engine.generate(list(PROMPTS.values()), PARAMS["neutral"])
    same = [name for name, out in zip(CASES, neutral, strict=True) if out.token_ids == plain[name].token_ids]
    assert same == ["neutral"], same
    assert {out.finish_reason for out in plain.values()} == {"stop", "length"}


@pytest.mark.parametrize("name", [*ALONE, *GUIDED])
def test_plain_decoding_follows_the_oracle(engine, plain, name):
    prompt, params, output = PROMPTS[name], PARAMS[name], plain[name].token_ids
    logits = np.asarray(one_pass_logits(engine.target, texts_of([prompt, NEGATIVE], [plain[name]] * 2)), float)
    noise = jax.jit(lambda: Noise.at(np.uint32(0), np.uint32(SEED), jnp.arange(64)).gumbels(272))()
    params = dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, 257])
    for done, token in enumerate(output):
        positive, negative = logits[0, len(prompt) - 1 + done], logits[1, len(NEGATIVE) - 1 + done]
        guided = negative + params.guidance_scale * (positive - negative)
        inputs = guided, params, prompt, output[:done], np.arange(272) < 258
        scores = oracle.scores(*inputs)
        noisy = scores + params.temperature * np.asarray(noise)[len(prompt) + done]
        assert token == np.where(oracle.kept(scores, params), noisy, -np.inf).argmax()
        assert plain[name].logprobs[done] == pytest.approx(oracle.logprobs(*inputs)[token], abs=1e-4)


@pytest.mark.parametrize("kind", ["none", "dflash", "right", "wrong", "branching"])
def test_any_drafter_and_row(engine, plain, kind, tmp_path):
    script = texts_of(PROMPTS.values(), plain.values())
    config = tiny.DRAFTER | {"vocab_size": 272, "num_target_layers": 2}
    drafter = {
        "none": None,
        "dflash": load_drafter(tiny.write(tmp_path, config), engine.target),
        "right": ByFirstToken.chain(script, 6),
        "wrong": ByFirstToken.chain(script, 6, shift=1),
        "branching": ByFirstToken(script, jnp.array([0, 0, 0, 1, 2, 2, 4]), jnp.array([0, 1, 0, 0, 0, 2, 0])),
    }[kind]
    options = {"tokenizer": engine.tokenizer, "generation_config": engine.generation_config, "max_batch": 8}
    drafted = dj.Engine(engine.target, drafter, tree=24 if kind == "dflash" else None, **options)
    # In order, the first two batches need no guidance or grammar. Shuffled, they all do.
    for names in (list(CASES), np.random.default_rng(0).permutation(list(CASES)).tolist()):
        for name, out in generate(drafted, names).items():
            expected = plain[name]
            assert (out.token_ids, out.text) == (expected.token_ids, expected.text), name
            assert (out.finish_reason, out.logprobs) == (
                expected.finish_reason,
                pytest.approx(expected.logprobs, abs=1e-4),
            )
            assert sum(out.accept_lengths) == len(out.token_ids) - 1
            if length := {"right": 7, "wrong": 1, "branching": 4}.get(kind):
                assert set(out.accept_lengths[:-1]) <= {length}, name


def test_changing_settings_compiles_nothing(engine, plain, caplog):
    with jax.log_compiles():
        outs = [engine.generate([[1]], dj.SamplingParams(max_new_tokens=20, **each))[0] for each in ALONE.values()]
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert not any(out.compile_seconds for out in outs)
