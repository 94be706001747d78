"""The online compressor against pooling the accepted tokens from scratch, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dflash_jax import compression
from dflash_jax.compression import CompressedState

LAYERS, SLOTS, BATCH = 2, 4, 3


def pooled(rows, bias, dim, chunk):
    """The (max, sum, mean) of entry `chunk`, as far as `rows` reach. None if they give it nothing."""
    ratio, overlap = len(bias), bias.shape[1] > dim
    values, gates = np.split(np.float64(rows), 2, axis=1)
    scores = gates + bias[np.arange(len(rows)) % ratio]
    own = slice(chunk * ratio, (chunk + 1) * ratio), slice(-dim, None)
    before = slice(max(chunk - 1, 0) * ratio, chunk * ratio * overlap), slice(dim)
    values, scores = (np.concatenate([each[before], each[own]]) for each in (values, scores))
    if not len(scores):
        return None
    weights = np.exp(scores - scores.max(axis=0))
    return np.array([scores.max(axis=0), weights.sum(axis=0), (weights * values).sum(axis=0) / weights.sum(axis=0)])


class Run:
    """A state that starts as NaN, and beside it each slot's accepted rows and the entries that they closed."""

    def __init__(self, ratio, dim, overlap, implementation):
        self.rng, self.ratio, self.dim = np.random.default_rng(ratio), ratio, dim
        self.width, self.options = dim * (1 + overlap), {"implementation": implementation}
        self.bias = self.rng.standard_normal((LAYERS, ratio, self.width), np.float32)
        empty = CompressedState.empty(layers=LAYERS, slots=SLOTS, dim=dim, ratio=ratio, overlap=overlap)
        self.state, self.texts, self.entries = jax.tree.map(lambda x: x * np.nan, empty), {}, {}
        for slot in range(SLOTS):
            self.reuse(slot)

    def reuse(self, slot):
        self.texts[slot], self.entries[slot] = np.zeros((LAYERS, 0, 2 * self.width)), np.zeros((LAYERS, 0, self.dim))

    def length(self, slot):
        return self.texts[slot].shape[1]

    def feed(self, slots, new, counts, accepted=None):
        """Without `accepted` it extends. Rows that are not taken are poisoned."""
        taken = counts if accepted is None else accepted
        rows = self.rng.standard_normal((LAYERS, len(slots), new, 2 * self.width), np.float32) * 3
        for row, count in enumerate(taken):
            rows[:, row, count:] = self.rng.choice([np.nan, 1e30, np.inf])
        lengths = np.array([self.length(slot) for slot in slots])
        before = np.asarray(self.state.pools)
        inputs = jax.tree.map(jnp.asarray, (rows, self.bias, lengths, np.array(counts), np.array(slots), accepted))
        self.state, entries = _feed(self.state, *inputs, **self.options)
        entries, after = jax.device_get((entries, self.state.pools))

        for row, (slot, count) in enumerate(zip(slots, taken, strict=True)):
            first = lengths[row] // self.ratio
            assert all(each.first[row] == first for each in entries)
            assert all(each.counts[row] == (lengths[row] + counts[row]) // self.ratio - first for each in entries)
            assert not any(each.values[row, each.counts[row] :].any() for each in entries)
            closed = np.array([each.values[row, : (lengths[row] + count) // self.ratio - first] for each in entries])
            self.texts[slot] = np.concatenate([self.texts[slot], rows[:, row, :count]], axis=1)
            self.entries[slot] = np.concatenate([self.entries[slot], closed], axis=1)
            self.check(slot, after[:, slot], first)
        idle = [slot for slot in range(SLOTS) if slot not in np.array(slots)[np.array(taken) > 0]]
        np.testing.assert_array_equal(after[:, idle], before[:, idle])

    def check(self, slot, state, first):
        for rows, bias, entries, halves in zip(self.texts[slot], self.bias, self.entries[slot], state, strict=True):
            for chunk in range(first, len(entries)):
                np.testing.assert_allclose(entries[chunk], pooled(rows, bias, self.dim, chunk)[2], 1e-4, 1e-5)
            for ahead, half in enumerate(halves.swapaxes(0, 1)[::-1]):
                if (expected := pooled(rows, bias, self.dim, len(entries) + ahead)) is not None:
                    np.testing.assert_allclose(half, expected, 1e-4, 1e-5)


@jax.jit(static_argnames="implementation")
def _feed(state, rows, bias, lengths, counts, slots, accepted, implementation):
    options, results = {"counts": counts, "slots": slots, "implementation": implementation}, []
    for layer in range(LAYERS):
        if accepted is None:
            state, entries = compression.extend(state, rows[layer], bias[layer], lengths, layer=layer, **options)
            results.append(entries)
        else:
            results.append(compression.speculate(state, rows[layer], bias[layer], lengths, layer=layer, **options))
    if accepted is None:
        return state, results
    return compression.commit(state, results, accepted, implementation=implementation), [r.entries for r in results]


# Ratio, head size, overlap and draft length.
KINDS = [(128, 512, False, 8), (4, 32, True, 16), (5, 20, False, 11), (130, 3, True, 2), (1, 16, True, 1)]


@pytest.mark.parametrize("ratio, dim, overlap, nodes", KINDS)
def test_random_runs_equal_pooling_from_scratch(ratio, dim, overlap, nodes, implementation):
    run, longest = Run(ratio, dim, overlap, implementation), 2 * ratio + 3
    rng = run.rng
    for _ in range(40):
        slots, busy = rng.permutation(SLOTS)[:BATCH], rng.random(BATCH) < 0.8
        if rng.random() < 0.2:
            run.reuse(slots[0])
        if rng.random() < 0.4:
            run.feed(slots, longest, rng.integers(longest + 1, size=BATCH) * busy)
        else:
            counts = rng.integers(1, nodes + 1, size=BATCH) * busy
            run.feed(slots, nodes, counts, rng.integers(counts + 1))


@pytest.mark.parametrize("ratio, dim, overlap, nodes", KINDS[:2])
def test_every_accepted_count_at_every_offset_round_a_boundary(ratio, dim, overlap, nodes, implementation):
    run, slots, longest = Run(ratio, dim, overlap, implementation), np.arange(BATCH), 2 * ratio + 3
    starts = range(max(ratio - nodes - 1, 0), ratio + 2)
    cases = np.array([(start, accepted) for start in starts for accepted in range(nodes + 1)])
    for some in np.resize(cases, (-(-len(cases) // BATCH), BATCH, 2)):
        for slot in slots:
            run.reuse(slot)
        run.feed(slots, longest, some[:, 0])
        run.feed(slots, nodes, [nodes] * BATCH, some[:, 1])
        run.feed(slots[::-1], longest, [ratio + 1] * BATCH)


def test_the_state_is_6_kib_at_any_length():
    state = CompressedState.empty(layers=1, slots=1, dim=512, ratio=128)
    for length in (0, 2**20):
        state, _ = compression.extend(state, jnp.ones((1, 3, 1024)), jnp.zeros((128, 512)), [length])
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) == 6 * 1024


STATE, ROWS, BIAS = CompressedState.empty(layers=1, slots=2, dim=4, ratio=3), np.ones((2, 5, 8)), np.zeros((3, 4))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"counts": [6, 1]}, "count of rows must be an integer from 0 to 5"),
        ({"slots": [0, 2]}, "slot of this state"),
        ({"slots": [1, 1]}, "same slot"),
        ({"lengths": [-1, 0]}, "length"),
        ({"lengths": [0.5, 0]}, "must be integers"),
        ({"lengths": [0]}, "lengths must have shape"),
        ({"layer": np.int64(1)}, "layer must be an integer from 0 to 0"),
        ({"rows": ROWS[[0, 1, 1]]}, "3 sequences need as many slots"),
        ({"rows": ROWS[..., :4]}, "rows must have shape"),
        ({"rows": ROWS[0]}, "rows must be"),
        ({"bias": BIAS[:2]}, "3 positions"),
        ({"lengths": np.array([0, 2**31])}, "a length"),
    ],
)
@pytest.mark.parametrize("call", [compression.extend, compression.speculate])
def test_bad_arguments_are_named(call, change, message):
    with pytest.raises(ValueError, match=message):
        call(**{"state": STATE, "rows": ROWS, "bias": BIAS, "lengths": [0, 1]} | change)


@pytest.mark.parametrize("prefixes, accepted", [(True, -1), (True, 5), (False, 3)])
def test_an_accepted_count_out_of_range_raises_and_under_jit_spoils_its_slot(prefixes, accepted, implementation):
    drafts = [compression.speculate(STATE, ROWS, BIAS, [0, 1], counts=[4, 4], prefixes=prefixes)]
    commit = functools.partial(compression.commit, implementation=implementation)
    with pytest.raises(ValueError, match="accepted count"):
        commit(STATE, drafts, [accepted, 4])
    spoilt, sound = jax.jit(commit)(STATE, drafts, jnp.array([accepted, 4])).pools[0]
    assert np.isnan(spoilt).all() and np.isfinite(sound).all()
    with pytest.raises(ValueError, match="each of the state's 1 layers"):
        commit(STATE, drafts * 2, [1, 1])


@pytest.mark.parametrize(
    "second, message", [({}, "with layer=0, not layer=1"), ({"layer": 1, "slots": [1, 0]}, "slots")]
)
def test_a_commit_refuses_speculations_that_do_not_belong_together(second, message):
    state = CompressedState.empty(layers=2, slots=2, dim=4, ratio=3)
    drafts = [compression.speculate(state, ROWS, BIAS, [0, 1], **options) for options in ({}, second)]
    with pytest.raises(ValueError, match=message):
        compression.commit(state, drafts, [1, 1])


def test_gradients_flow_through_the_state(implementation):
    """An entry's weights sum to 1 in each channel, however its tokens came."""

    def total(rows):
        options = {"bias": BIAS, "implementation": implementation}
        state, _ = compression.extend(STATE, rows[:, :2], lengths=[0, 0], **options)
        return compression.speculate(state, rows[:, 2:], lengths=[2, 2], **options).entries.values.sum()

    rows = np.random.default_rng(0).standard_normal(ROWS.shape, np.float32)
    gradient = jax.jit(jax.grad(total))(rows)
    np.testing.assert_allclose(gradient[:, :3, :4], jax.nn.softmax(rows[:, :3, 4:], axis=1), 1e-5)
    assert np.isfinite(gradient).all() and not gradient[:, 3:].any()
