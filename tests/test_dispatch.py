"""What crosses between the host and the device in a dispatch."""

import jax
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.drafters import NGram
from dflash_jax.engine.programs import Programs
from dflash_jax.engine.uploads import bundle, unbundler
from dflash_jax.sampling import SamplerState

pytestmark = pytest.mark.usefixtures("one_shape")


def test_a_bundled_state_arrives_bit_for_bit():
    params = [
        dj.SamplingParams(temperature=0.7, top_p=1e-30, frequency_penalty=-2, logprobs=True, seed=2**64 - 1),
        dj.SamplingParams(max_new_tokens=0, top_k=2**31 - 1, logit_bias={3: -np.inf}, seed=0),
    ]
    state = SamplerState.on_host([np.arange(3), np.arange(5)], params, 40, [[], []], 300)
    rest, vectors = bundle(state)
    assert all(leaf.ndim == 2 for leaf in jax.tree.leaves(rest))
    arrived = jax.jit(unbundler(state))(rest, vectors)
    jax.tree.map(lambda got, sent: np.testing.assert_array_equal(got, sent, strict=True), arrived, state)


def test_an_array_that_a_drafter_never_reads_is_never_sent(chat_model):
    class Hoarder(NGram):
        unread: jax.Array = None

    drafter = Hoarder(unread=jax.numpy.zeros(3))
    engine = dj.Engine.from_pretrained(chat_model, drafter=drafter, dtype="float32", max_batch=4, kv_tokens=1024)
    drafter.unread.delete()
    [out] = engine.generate(["ab"], dj.SamplingParams(seed=0, max_new_tokens=9, ignore_eos=True))
    assert len(out.token_ids) == 9


def test_every_output_of_a_grammars_round_takes_the_buffer_of_an_input(chat_model, monkeypatch):
    engine = dj.Engine.from_pretrained(chat_model, drafter=NGram(), dtype="float32", max_batch=4, kv_tokens=1024)
    fresh, run = [], Programs.run

    def watched(programs, stage, *inputs):
        given = jax.tree.leaves(inputs)
        result = run(programs, stage, *inputs)
        if stage.masked:
            donated = sum(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in given)
            fresh.append(len(jax.tree.leaves(result)) - donated)
        return result

    monkeypatch.setattr(Programs, "run", watched)
    [out] = engine.generate(["ab"], dj.SamplingParams(seed=0, max_new_tokens=20, regex="a{9}"))
    assert out.text == "a" * 9
    assert set(fresh) == {0}
