"""New prompts in a running `DecodeState`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.decoding import Caches, DecodeState
from dflash_jax.models import Shortlist
from tests.doubles import COUNTER, greedy

PLAIN = dj.Drafter()
prefill, step = jax.jit(decoding.prefill, static_argnums=3), jax.jit(decoding.step)


def create(target, prompts, params, **options):
    caches = Caches.empty(target, PLAIN, 8, 4)
    return DecodeState.create(target, PLAIN, prompts, params, max_context=24, caches=caches, **options)


def advance(target, state, rounds):
    state, _ = prefill(target, PLAIN, state, 4)
    for _ in range(rounds):
        state, _ = step(target, PLAIN, state)
    return state


@pytest.mark.parametrize("slot", [0, 1])
def test_a_newcomer_and_its_neighbour_give_their_own_texts(target, slot):
    state = advance(target, create(target, [[1, 2, 3]] * 2, greedy(9)), 3)
    outputs = advance(target, state.admit(target, PLAIN, [slot], [[7, 8]], greedy(12)), 12).outputs()
    expected = advance(target, create(target, [[7, 8], [1, 2, 3]], [greedy(12), greedy(9)]), 12).outputs()
    assert [outputs[slot], outputs[1 - slot]] == expected and list(map(len, expected)) == [12, 9]


def test_a_head_that_is_too_narrow_for_a_newcomer_goes():
    state = create(COUNTER, [[1]], greedy(3)).replace(shortlist=Shortlist(None, jnp.arange(4), jnp.zeros(50, int)))
    assert state.admit(COUNTER, PLAIN, [0], [[9]], greedy(3)).shortlist is None


@pytest.mark.parametrize(
    ("slots", "params", "options", "message"),
    [
        ([1], greedy(20), {}, "need 6 pages, and 4 are free"),
        ([2], greedy(2), {}, "a slot must be"),
        ([0, 1], greedy(2), {}, "a slot of its own"),
        ([1], greedy(2, guidance_scale=2), {"negative_prompts": np.array([[3, 4]])}, "guidance"),
        ([1], greedy(2), {"negative_prompts": []}, "count of negative_prompts"),
    ],
)
def test_what_cannot_join_is_named(slots, params, options, message):
    with pytest.raises(ValueError, match=message):
        create(COUNTER, [[1], [2]], greedy(15)).admit(COUNTER, PLAIN, slots, [[7]], params, **options)
