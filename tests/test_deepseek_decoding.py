"""DeepSeek-V4 in the round and the engine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.drafters import NGram, load_mtp
from dflash_jax.models import load_target
from dflash_jax.sampling import Status
from tests import tiny_v4
from tests.doubles import Babbler, greedy
from tests.tiny_v4 import TOKENS

# They end just short of the first two ratio-128 boundaries, at each offset in a ratio-4 chunk.
PROMPTS = [TOKENS[start : start + length].tolist() for start, length in enumerate([121, 3, 250, 108, 126])]
PARAMS = [greedy(40)] * 3 + [dj.SamplingParams(max_new_tokens=40, temperature=0.8, seed=seed) for seed in (1, 2)]
SIZES = {"max_batch": 4, "max_context": 384, "prefill_chunk": 50}


class Rigged(dj.Drafter):
    """Knows every text, by its first two tokens. Its count of right drafts changes with the position."""

    texts: jax.Array
    drafts: int = struct.field(pytree_node=False, default=7)

    def propose(self, cache, target, history):
        lengths, depths = history.table.lengths[:, None], jnp.arange(1, self.drafts + 1)
        own = self.texts[(history.tokens[:, None, :2] == self.texts[:, :2]).all(axis=-1).argmax(axis=1)]
        right = jnp.take_along_axis(own, lengths + depths, axis=1, mode="clip")
        wrong = depths > jnp.array(TOKENS)[lengths % len(TOKENS)] % (self.drafts + 1)
        return dj.Tree.chain(history.anchor, (right + wrong) % len(target.embedding))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_v4.write(tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder, dtype="float32")


@pytest.fixture(scope="module")
def plain(target):
    """Each prompt alone and in one chunk."""
    engine = dj.Engine(target, max_batch=1, max_context=384, prefill_chunk=384)
    return [out.token_ids for out in engine.generate(PROMPTS, PARAMS)]


def rigged(plain):
    return Rigged(jnp.array([np.resize(prompt + out, 384) for prompt, out in zip(PROMPTS, plain, strict=True)]))


@pytest.mark.parametrize(
    "name, tree", [(None, None), ("mtp", None), ("mtp", "auto"), ("ngram", None), ("rigged", None)]
)
def test_any_drafter_gives_the_same_tokens_in_a_batch_with_chunked_prefill(folder, plain, name, tree):
    drafter = rigged(plain) if name == "rigged" else name
    engine = dj.Engine.from_pretrained(folder, drafter=drafter, dtype="float32", tree=tree, **SIZES)
    outs = engine.generate(PROMPTS, PARAMS)
    assert [out.token_ids for out in outs] == plain
    if name == "rigged":
        assert {length for out in outs for length in out.accept_lengths} == set(range(1, 9))


def test_preempted_and_guided_requests_keep_their_own_slots(target, plain):
    engine = dj.Engine(target, rigged(plain), tree=None, **SIZES | {"max_batch": 2, "kv_tokens": 384})
    # A prompt that is its own negative is guided nowhere.
    params = [*PARAMS[:3], dataclasses.replace(PARAMS[3], guidance_scale=2), PARAMS[4]]
    order = [0, 4, 1]
    outs = engine.generate([PROMPTS[i] for i in order], [params[i] for i in order])
    assert [out.token_ids for out in outs] == [plain[i] for i in order] and engine.stats().preemptions
    guided = dataclasses.replace(PARAMS[1], guidance_scale=2)
    outs = engine.generate([PROMPTS[1]] * 3, guided, negative_prompts=[PROMPTS[1]] * 3)
    assert [out.token_ids for out in outs] == [plain[1]] * 3
    assert engine.stats().free_pages == engine.stats().pages


def test_pure_functions_take_one_branch_of_a_tree_and_fail_a_row_that_leaves_it(folder, target, plain):
    drafter = Babbler(6)
    state = decoding.DecodeState.create(target, drafter, PROMPTS[:2], PARAMS[:2])
    assert jax.jit(decoding.run)(target, drafter, state).outputs() == plain[:2]

    state, _ = jax.jit(functools.partial(decoding.prefill, chunk=128))(target, drafter, state)
    tokens = jnp.array([[out[0], out[1] + 1, out[1]] for out in plain[:2]])
    _, verdict = jax.jit(decoding.verify)(target, drafter, state, dj.Tree(tokens, jnp.zeros((1, 3), int)))
    assert verdict.status.tolist() == [Status.NOT_FINITE] * 2
    with pytest.raises(ValueError, match="2 sequences need as many slots"):
        caches = decoding.Caches.empty(target, drafter, 8)
        decoding.DecodeState.create(target, drafter, PROMPTS[:2], PARAMS[:2], caches=caches)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tree": 4}, "only chains"),
        ({"prefix_cache": True}, "prefix_cache"),
        ({"offload": True}, "offload"),
        ({"quantize": "int8"}, "quantized or packed"),
        ({"page_size": 16}, "must be a multiple of 128"),
    ],
)
def test_an_option_that_it_cannot_honour_raises(target, options, message):
    with pytest.raises(ValueError, match=message):
        dj.Engine(target, NGram(), **options)


def test_what_needs_another_kind_of_model_raises(folder, target, chat_model, tmp_path):
    with pytest.raises(ValueError, match="capture is not supported"):
        dj.Engine(target).generate(PROMPTS, capture=tmp_path)
    with pytest.raises(ValueError, match="nodes must be an integer from 1 to 32"):
        load_mtp(folder, target, nodes=33)
    with pytest.raises(ValueError, match="for another model"):
        dj.Engine(load_target(chat_model), load_mtp(folder, target))
