"""DeepSeek-V4 in the round and the engine."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.drafters import NGram, load_mtp, save_drafter
from dflash_jax.engine import costs
from dflash_jax.engine.plan import Plan
from dflash_jax.models import load_target
from dflash_jax.sampling import Status
from tests import tiny_v4
from tests.doubles import Babbler, greedy
from tests.tiny_v4 import TOKENS

# They end just short of the first two ratio-128 boundaries, at each offset in a ratio-4 chunk.
PROMPTS = [TOKENS[start : start + length].tolist() for start, length in enumerate([121, 3, 250, 108, 126])]
PARAMS = [greedy(40)] * 3 + [dj.SamplingParams(max_new_tokens=40, temperature=0.8, seed=seed) for seed in (1, 2)]
# The pool is a page short of what four of the longer texts need.
SIZES = {"max_batch": 4, "max_context": 384, "prefill_chunk": 50, "kv_tokens": 7 * 128}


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
    """One layer of each kind."""
    config = {name: tiny_v4.CONFIG[name][:3] for name in ("layer_types", "mlp_layer_types")} | {"num_hidden_layers": 3}
    tensors = {name: tensor for name, tensor in tiny_v4.weights().items() if ".layers.3." not in name}
    return tiny_v4.write(tmp_path_factory.mktemp("v4"), tiny_v4.CONFIG | config, tensors)


@pytest.fixture(scope="module")
def target(folder):
    return load_target(folder, dtype="float32")


@pytest.fixture(scope="module")
def prefilled(target):
    """Each prompt alone and in one chunk."""
    options = {"max_context": 384, "caches": decoding.Caches.empty(target, dj.Drafter(), 3)}
    states = (
        decoding.DecodeState.create(target, dj.Drafter(), [prompt], params, **options)
        for prompt, params in zip(PROMPTS, PARAMS, strict=True)
    )
    return [jax.jit(decoding.prefill, static_argnums=3)(target, dj.Drafter(), state, 250)[0] for state in states]


@pytest.fixture(scope="module")
def plain(target, prefilled):
    def finish(state):
        for _ in range(39):
            state, _ = jax.jit(decoding.step)(target, dj.Drafter(), state)
        return state.outputs()[0]

    return [finish(state) for state in prefilled]


@pytest.fixture(scope="module")
def rigged(target, plain):
    texts = np.array([np.resize(prompt + out, 384) for prompt, out in zip(PROMPTS, plain, strict=True)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "GPU", costs.CPU)  # In a GPU's long bursts, requests end before they can crowd the pool.
        return dj.Engine(target, Rigged(jnp.array(texts)), tree=None, **SIZES)


@pytest.mark.parametrize("drafter, tree", [(None, None), ("mtp", None), ("mtp", "auto"), ("ngram", None)])
def test_any_drafter_gives_the_same_tokens_in_a_batch_with_chunked_prefill(folder, plain, drafter, tree, monkeypatch):
    monkeypatch.setattr(Plan, "_node_counts", lambda plan, sequences, most: [1, most])
    engine = dj.Engine.from_pretrained(folder, drafter=drafter, dtype="float32", tree=tree, **SIZES)
    assert [out.token_ids for out in engine.generate(PROMPTS, PARAMS)] == plain


def test_every_count_of_accepted_drafts_gives_the_same_tokens(rigged, plain):
    outs = rigged.generate(PROMPTS, PARAMS)
    assert [out.token_ids for out in outs] == plain
    assert {length for out in outs for length in out.accept_lengths} == set(range(1, 9))


def test_preempted_and_guided_requests_keep_their_own_slots(rigged, plain):
    order, before = [0, 4, 0, 4, 1], rigged.stats().preemptions
    outs = rigged.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
    assert [out.token_ids for out in outs] == [plain[i] for i in order] and rigged.stats().preemptions > before
    # A prompt that is its own negative is guided nowhere.
    guided = dataclasses.replace(PARAMS[1], guidance_scale=2)
    outs = rigged.generate([PROMPTS[1]] * 3, guided, negative_prompts=[PROMPTS[1]] * 3)
    assert [out.token_ids for out in outs] == [plain[1]] * 3
    assert rigged.stats().free_pages == rigged.stats().pages


def test_pure_functions_take_one_branch_of_a_tree_and_fail_a_row_that_leaves_it(target, prefilled, plain):
    drafter = Babbler(4)
    for state, out in zip(prefilled, plain, strict=True):
        tree = dj.Tree(jnp.array([[out[0], out[1] + 1, out[1], 0]]), jnp.zeros((1, 4), int))
        _, verdict = jax.jit(decoding.verify)(target, drafter, state, tree)
        assert verdict.status.tolist() == [Status.NOT_FINITE]
        for _ in range(39):
            state, _ = jax.jit(decoding.verify)(
                target, drafter, state, jax.jit(decoding.propose)(target, drafter, state)
            )
        assert state.outputs() == [out]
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
        ({"pack": True}, "quantized or packed"),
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
    with pytest.raises(ValueError, match="dtype"):
        dj.Engine(target.replace(embedding=target.embedding.astype("bfloat16")), load_mtp(folder, target))
    with pytest.raises(ValueError, match="can be saved, not MTP"):
        save_drafter(load_mtp(folder, target), tmp_path)
