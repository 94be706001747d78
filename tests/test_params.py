import math

import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.sampling import SamplerState


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": "1"},
        {"max_new_tokens": -1},
        {"max_new_tokens": 2.5},
        {"seed": 2**64},
        {"seed": True},
        {"stop_token_ids": 2},
        {"ignore_eos": "no"},
        {"min_new_tokens": 257},
        {"top_k": -2},
        {"top_k": 2.0},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"min_keep": 0},
        {"repetition_penalty": 0},
        {"frequency_penalty": 2.5},
        {"presence_penalty": math.nan},
        {"window_penalty": -1},
        {"penalty_window": -1},
        {"guidance_scale": 21},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": [1]},
        {"allowed_ranges": []},
        {"allowed_ranges": [(5, 5)]},
        {"allowed_ranges": (1, 5)},
        {"stop": [""]},
        {"json_schema": "{"},
        {"json_schema": [1]},
        {"regex": 5},
        {"regex": "a", "json_schema": {}},
        {"logprobs": 5},
    ],
    ids=str,
)
def test_settings_out_of_range_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        dj.SamplingParams(**bad)


def test_generation_config_gives_the_defaults():
    read = dj.SamplingParams.from_generation_config
    assert read({"temperature": 0.6, "top_k": 20}).temperature == 0
    assert read({"do_sample": True, "temperature": 0.6, "top_p": 1.0, "max_new_tokens": 9}) == dj.SamplingParams(
        temperature=0.6, max_new_tokens=9
    )
    qwen3 = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert read({"do_sample": True, **qwen3}, top_k=5) == dj.SamplingParams(**qwen3 | {"top_k": 5})
    with pytest.raises(ValueError, match="typical_p"):
        read({"do_sample": True, "typical_p": 0.5})


@pytest.mark.parametrize(
    "bad", [{"logit_bias": {40: 1}}, {"allowed_ranges": [(0, 41)]}, {"allowed_ranges": [(38, 40)]}]
)
def test_ids_that_the_model_lacks_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SamplerState.create([[0]], dj.SamplingParams(**bad), 40, real_tokens=37)


def test_settings_are_copied_and_take_the_forms_that_json_gives():
    bias, schema = {"7": 1}, {"type": "integer"}
    params = dj.SamplingParams(logit_bias=bias, json_schema=schema, allowed_ranges=[[0, 9], range(20, 30)], stop="end")
    bias.clear(), schema.clear()
    assert params == dj.SamplingParams(
        logit_bias={7: 1.0}, json_schema='{"type": "integer"}', allowed_ranges=((0, 9), (20, 30)), stop=["end"]
    )


def test_arrays_and_nulls_read_as_plain_values():
    given = {"temperature": np.array(0.5), "logprobs": np.True_, "allowed_ranges": [np.array([1, 5])], "stop": None}
    assert dj.SamplingParams(**given) == dj.SamplingParams(temperature=0.5, logprobs=True, allowed_ranges=[(1, 5)])
