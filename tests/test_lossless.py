"""No drafter, tree, batch or chunk size changes the text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.drafters import NGram
from dflash_jax.models import load_target
from pallas_kernels.sampling import Noise
from tests import tiny
from tests.doubles import Babbler, Scripted, greedy, one_pass_logits

PROMPTS = [tiny.TOKENS[:3].tolist(), tiny.TOKENS[3:12].tolist(), tiny.TOKENS[12:29].tolist(), [0]]
SEED = 2**63 + 1
PARAMS = [greedy(33), *(dj.SamplingParams(temperature=t, seed=SEED, max_new_tokens=33) for t in (0.7, 1, 2))]
# The right path is 0, 2, 4, 7: it passes wrong siblings, and right tokens under wrong parents.
PARENTS, SHIFTS = jnp.array([0, 0, 0, 1, 2, 2, 3, 4, 5]), jnp.array([0, 1, 0, 0, 0, 2, 0, 0, 0])


def texts_of(engine, prompts=PROMPTS, params=PARAMS):
    return [out.token_ids for out in engine.generate(prompts, params)]


def script(outputs):
    return jnp.array([(prompt + output + [0] * 64)[:64] for prompt, output in zip(PROMPTS, outputs, strict=True)])


def shortfalls(target, outputs):
    """How far each output token's score is below the best, in one pass over the finished text with no cache."""
    noise = np.asarray(jax.jit(lambda: Noise.at(*np.uint32(divmod(SEED, 2**32)), jnp.arange(1, 65)).gumbels(48))())
    temperatures = np.array([each.temperature for each in PARAMS])[:, None, None]
    scores = np.asarray(one_pass_logits(target, script(outputs))) + temperatures * noise
    rows = [row[len(prompt) - 1 :][:33] for row, prompt in zip(scores, PROMPTS, strict=True)]
    return np.array([row.max(axis=1) - row[range(33), output] for row, output in zip(rows, outputs, strict=True)])


@pytest.fixture(scope="module")
def plain(target):
    return texts_of(dj.Engine(target))


def test_plain_decoding_takes_the_best_score_at_each_position(target, plain):
    assert shortfalls(target, plain).max() < 1e-4


@pytest.mark.parametrize("drafts", [1, 15])
def test_right_and_wrong_drafters(target, plain, drafts):
    for shift, rounds in [(0, [drafts + 1] * (32 // (drafts + 1))), (1, [1] * 32)]:
        outs = dj.Engine(target, Scripted.chain(script(plain), drafts, shift), tree=None).generate(PROMPTS, PARAMS)
        assert [out.token_ids for out in outs] == plain
        assert [out.accept_lengths for out in outs] == [rounds] * 4


def test_a_branching_tree_with_and_without_a_window(tmp_path, implementation):
    folder = tiny.write(tmp_path, tiny.TARGETS["qwen2-sliding"])
    reference, target = (load_target(folder, dtype="float32", implementation=each) for each in ("xla", implementation))
    plain = texts_of(dj.Engine(reference, page_size=4))
    outs = dj.Engine(target, Scripted(script(plain), PARENTS, SHIFTS), tree=None, page_size=4).generate(PROMPTS, PARAMS)
    assert [out.token_ids for out in outs] == plain
    assert [out.accept_lengths for out in outs] == [[4] * 8] * 4


@pytest.mark.parametrize("drafter", [NGram(), Babbler(12)], ids=["ngram", "nonsense"])
def test_other_drafters(target, plain, drafter):
    assert texts_of(dj.Engine(target, drafter, tree=None)) == plain


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"tree": nodes} for nodes in (None, 2, 3, 16, 256)),
        {"tree": 8, "max_batch": 1, "prefill_chunk": 8},
        {"tree": 37, "max_batch": 3, "page_size": 4},
    ],
    ids=str,
)
def test_dflash_in_any_tree_batch_and_chunk(target, dflash, plain, options):
    assert texts_of(dj.Engine(target, dflash, **options), PROMPTS[::-1], PARAMS[::-1]) == plain[::-1]


def test_bfloat16_leaves_the_exact_text_only_at_near_ties(target, dflash):
    models = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (target, dflash))
    gaps = shortfalls(target, texts_of(dj.Engine(*models, tree=16, max_batch=1)))
    assert gaps.max() < 0.15, f"first departure at {np.argwhere(gaps > 0)[0]}, widest margin {gaps.max()}"


def test_run_under_the_callers_jit_with_pools_full_of_nan(target, dflash, plain):
    caches = jax.tree.map(lambda x: x * np.nan, decoding.Caches.empty(target, dflash, 16, 16))
    state = decoding.DecodeState.create(target, dflash, PROMPTS, PARAMS, caches=caches)
    assert jax.jit(decoding.run, static_argnames="chunk")(target, dflash, state, chunk=8).outputs() == plain


def test_rounds_leave_the_caches_as_a_prefill_would(target, dflash, plain):
    """Final text cannot show a wrong drafter cache, so compare the caches, after commits along a branching path."""

    def start(prompts, budget):
        state = decoding.DecodeState.create(target, dflash, prompts, greedy(budget), max_context=64)
        return jax.jit(decoding.prefill, static_argnums=3)(target, dflash, state, 16)[0]

    state, oracle = start(PROMPTS[:1], 33), Scripted(script(plain)[:1], PARENTS, SHIFTS)
    for _ in range(2):
        state, _ = jax.jit(decoding.verify)(target, dflash, state, jax.jit(decoding.propose)(target, oracle, state))
    whole = start([PROMPTS[0] + plain[0][:8]], 1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), state.caches, whole.caches)


def test_plain_rounds_keep_the_drafters_cache_whole(target, dflash):
    """The drafter observes them together, and one row finishes before the other."""
    state = decoding.DecodeState.create(target, dflash, PROMPTS[:2], [greedy(3, seed=0), greedy(9, seed=0)])
    state, _ = jax.jit(decoding.prefill, static_argnums=3)(target, dflash, state, 16)

    @jax.jit
    def one_by_one(target, dflash, state):
        return jax.lax.scan(lambda state, _: decoding.step(target, dflash, state, 1), state, length=5)

    together = jax.jit(decoding.steps, static_argnums=(3, 4))(target, dflash, state, 5, 1)
    assert together[1].counts.sum(axis=0).tolist() == [2, 5]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), together, one_by_one(target, dflash, state))


def test_a_draft_that_overhangs_the_context(target, dflash):
    prompts, sizes = [tiny.TOKENS[:30], tiny.TOKENS[30:60]], {"max_context": 32, "page_size": 16, "kv_tokens": 64}
    outputs = texts_of(dj.Engine(target, dflash, tree=16, **sizes), prompts, greedy(2))
    texts = jnp.array([np.resize([*prompt, *output], 64) for prompt, output in zip(prompts, outputs, strict=True)] * 2)
    assert one_pass_logits(target, texts)[:2, 29:31].argmax(axis=-1).tolist() == outputs


def test_a_drafter_with_a_shorter_context_still_serves(tmp_path, plain):
    model = tiny.write(tmp_path / "model", tiny.QWEN3)
    drafter = tiny.write(tmp_path / "drafter", tiny.DRAFTERS["sliding"] | {"max_position_embeddings": 16})
    assert texts_of(dj.Engine.from_pretrained(model, drafter=drafter, tree=None, dtype="float32")) == plain
