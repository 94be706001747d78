"""Requests that join, leave, share prefixes and give up their pages, under the CPU's schedule and the GPU's."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dflash_jax as dj
from dflash_jax.drafters import load_drafter
from dflash_jax.engine import limits, scheduler
from dflash_jax.engine.pages import Lease, Pages
from dflash_jax.models import load_target
from tests import tiny
from tests.doubles import COUNTER, Follower, greedy, one_pass_logits


def counting(prompt, count):
    return [(prompt[-1] + 1 + n) % 50 for n in range(count)]


def finish(engine):
    while engine.busy:
        engine.step()


def assert_books_balance(engine):
    for each in engine._runner.schedulers:
        held = collections.Counter(p for job in each.admitted.values() for lease in job.leases for p in lease.ids)
        assert each.pages.holders == [held[page] for page in range(each.pages.count)]
        assert sorted([*held, *each.pages._free]) == list(range(each.pages.count))
        assert not any(lease.ids for job in each.waiting.values() for lease in job.leases)


def assert_idle(engine):
    stats = engine.stats()
    assert (stats.waiting, stats.running, stats.free_pages) == (0, 0, stats.pages)


def mixed_requests(rng, count):
    stems = [rng.integers(48, size=size).tolist() for size in (0, 5, 9, 17, 30)]
    for n in range(count):
        prompt = stems[rng.integers(5)] + rng.integers(48, size=rng.integers(1, 8)).tolist()
        penalties = [{}, {"repetition_penalty": 1.3, "top_k": 9}, {"frequency_penalty": 0.5, "window_penalty": 1.2}]
        params = dj.SamplingParams(
            seed=n,
            temperature=[0, 1, 0.7][n % 3],
            max_new_tokens=int(rng.integers(24)),
            stop_token_ids=range(n % 4),
            guidance_scale=1.5 if n % 11 == 0 else 1,
            **penalties[rng.integers(3)],
        )
        yield prompt, params, stems[rng.integers(1, 4)] if n % 11 == 0 else None


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With fewer than two layers, a page would not depend on the text before it."""
    return load_target(tiny.write(tmp_path_factory.mktemp("target"), tiny.LLAMA), dtype="float32")


@pytest.fixture(scope="module")
def dflash(tmp_path_factory, target):
    sizes = {"num_hidden_layers": 1, "num_target_layers": 2}
    return load_drafter(tiny.write(tmp_path_factory.mktemp("drafter"), tiny.DRAFTER | sizes), target)


@pytest.mark.parametrize("schedule", [True], indirect=True)
def test_thousands_of_mixed_requests_on_a_tiny_pool(schedule, target, dflash, caplog):
    rng = np.random.default_rng(0)
    work = list(mixed_requests(rng, 2000))
    sizes = {"page_size": 4, "kv_tokens": 72, "max_batch": 4, "prefill_chunk": 16, "max_context": 64}
    engine = dj.Engine(target, dflash, tree=4, offload=True, host_tokens=104, offload_block=8, **sizes)
    for like in (greedy(64), greedy(64, guidance_scale=2)):
        engine.warmup(batch=4, params=like)

    requests, offloaded = [], set()
    with jax.log_compiles():
        while len(requests) < len(work) or engine.busy:
            for prompt, params, negative in work[len(requests) :][: rng.poisson(0.4) * (engine.stats().waiting < 9)]:
                requests.append(engine.submit(prompt, params, negative_prompt=negative))
            if requests and rng.random() < 0.05:
                engine.cancel(requests[-1 - rng.integers(min(len(requests), 14))])
            engine.step()
            offloaded |= engine._runner.schedulers[1].admitted.keys()
            assert_books_balance(engine)
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert_idle(engine)

    outs = [request.completion() for request in requests]
    reasons = collections.Counter(out.finish_reason for out in outs)
    events = *reasons.values(), engine.stats().preemptions, sum(out.cached_tokens > 0 for out in outs), len(offloaded)
    print("stress:", reasons, "preemptions, prefix hits, offloaded:", events[3:])
    assert (len(reasons), min(events) >= 10) == (3, True)
    solo = dj.Engine(target, max_batch=1, max_context=64, prefill_chunk=40, prefix_cache=False)
    for (prompt, params, negative), out in zip(work, outs, strict=True):
        [alone] = solo.generate([prompt], params, negative_prompts=[negative])
        assert out.token_ids == alone.token_ids[: len(out.token_ids) if out.finish_reason == "cancelled" else None]
        assert sum(out.accept_lengths) == max(len(out.token_ids) - 1, 0)


def test_a_request_joins_and_leaves_while_another_runs(schedule):
    engine = dj.Engine(COUNTER, Follower(2), tree=None)
    long = engine.submit([0], greedy(900))
    for _ in range(3):
        engine.step()
    short = engine.submit([7], greedy(4))
    while short not in engine.step() or short.running:
        pass
    assert (short.completion().token_ids, long.running) == ([8, 9, 10, 11], True)
    with pytest.raises(ValueError, match="still running"):
        long.completion()
    finish(engine)
    assert long.output == counting([0], 900)


def test_a_long_prompt_stalls_neither_a_running_request_nor_a_later_short_one(schedule):
    engine = dj.Engine(COUNTER, prefill_chunk=16)
    running = engine.submit([0], greedy(900))
    while not running.output:
        engine.step()
    long, short, lengths = engine.submit([1] * 480, greedy(2)), engine.submit([2], greedy(2)), []
    while not long.output:
        engine.step()
        lengths.append(len(running.output))
    assert len(set(lengths)) >= 29
    assert short.finish_reason == "length"


def test_pages_are_taken_on_demand_and_a_preempted_request_resumes(schedule):
    engine = dj.Engine(COUNTER, Follower(2), tree=None, page_size=4, kv_tokens=400)
    requests = [engine.submit([n], greedy(300)) for n in range(4)]
    engine.step()
    assert engine.stats().running == 4
    finish(engine)
    assert [request.output for request in requests] == [counting([n], 300) for n in range(4)]
    assert engine.stats().preemptions > 0
    assert_idle(engine)


@pytest.mark.parametrize("schedule", [True], indirect=True)
def test_a_batch_shrinks_for_its_last_requests(schedule, monkeypatch):
    for name in ("_REBUILD_SECONDS", "_REBUILD_ROW_SECONDS"):
        monkeypatch.setattr(scheduler, name, 0)
    engine = dj.Engine(COUNTER, max_batch=8)
    engine.warmup(batch=8, prompt_length=1)
    params = [greedy(5)] * 7 + [greedy(200, frequency_penalty=0.01)]
    assert engine.generate([[n] for n in range(8)], params)[7].token_ids == counting([7], 200)
    assert engine._runner.schedulers[0].batch.layout.size == 1


def test_a_prefix_hit_leaves_the_drafts_unchanged(target, dflash):
    drafts = []

    def spy(tree, choices):
        jax.debug.callback(lambda tokens: drafts.append(tokens.tolist()), tree.tokens)
        return dj.sampling.accept_equal(tree, choices)

    engine, prompt = dj.Engine(target, dflash, tree=6, accept_rule=spy, page_size=4), list(range(1, 31))

    def run(prompt):
        [out] = engine.generate([prompt], greedy(12))
        jax.effects_barrier()
        seen, drafts[:] = drafts[: len(out.accept_lengths)], []
        return out, seen

    (cold, cold_drafts), (warm, warm_drafts) = run(prompt), run(prompt)
    assert (cold.cached_tokens, warm.cached_tokens, warm_drafts) == (0, 28, cold_drafts)
    next_turn = [*prompt, *cold.token_ids, 5, 6]
    reused, reused_drafts = run(next_turn)
    engine.clear_prefix_cache()
    fresh, fresh_drafts = run(next_turn)
    assert (reused.cached_tokens, fresh.cached_tokens, reused_drafts) == (40, 0, fresh_drafts)


def test_prompts_that_arrive_together_share_one_prefill(target):
    prompts = [[*range(40), n] for n in range(4)]
    outs = dj.Engine(target, page_size=4).generate(prompts, greedy(1))
    assert sorted(out.cached_tokens for out in outs) == [0, 36, 36, 36]
    assert [out.token_ids[0] for out in outs] == one_pass_logits(target, jnp.array(prompts))[:, -1].argmax(-1).tolist()


def test_a_page_is_shared_only_with_the_same_kind_of_text_up_to_its_next_token():
    pages = Pages(8, 2)

    def hits(text, kind=b"a"):
        lease = Lease(pages, kind)
        lease.read(np.array(text))
        found = lease.adopt()
        lease.cover(len(text))
        lease.advance(len(text))
        lease.release()
        return found

    assert [hits([1, 2, 3, 4, 5]), hits([1, 2, 3, 4, 5]), hits([1, 2, 3, 4, 6]), hits([1, 2, 3, 4])] == [0, 4, 2, 2]
    assert hits([1, 2, 3], kind=b"b") == 0
    hits(range(10, 24))  # It leaves one page: the one that was last used.
    assert [hits([1, 2, 3], kind=b"b"), hits([1, 2, 3])] == [2, 0]


def test_a_failed_request_leaves_no_prefix(target):
    engine = dj.Engine(target.replace(embedding=target.embedding.at[47].set(jnp.nan)), page_size=4)
    assert engine.generate([[*range(20), 47]], greedy(3))[0].finish_reason == "error"
    [after] = engine.generate([list(range(20))], greedy(1))
    assert (after.finish_reason, after.cached_tokens) == ("length", 0)


def test_a_nan_in_a_shared_page_fails_only_its_own_text(schedule, target):
    engine = dj.Engine(target.replace(embedding=target.embedding.at[47].set(jnp.nan)), page_size=4)
    outs = engine.generate([[*range(20), 47], [*range(20), 1, 2, 3]], greedy(1))
    assert [out.finish_reason for out in outs] == ["error", "length"]
    assert_idle(engine)


def test_a_reply_is_reused_wherever_its_prompt_ended():
    engine = dj.Engine(COUNTER, page_size=4)
    for prompt in ([length] * length for length in (7, 8, 9)):
        [reply] = engine.generate([prompt], greedy(30))
        assert engine.generate([[*prompt, *reply.token_ids, 1, 2]], greedy(1))[0].cached_tokens == 36


def test_no_prompt_waits_for_ever(schedule):
    engine, order = dj.Engine(COUNTER, max_batch=32, prefill_chunk=16, prefix_cache=False), []
    engine.generate([[1] * 160] + [[2] * 30] * 200, greedy(1), on_token=lambda index, _: order.append(index))
    assert order.index(0) < 50

    running = [engine.submit([0], greedy(900)) for _ in range(31)]
    while not all(request.output for request in running):
        engine.step()
    admitted, _ = (engine.submit([1], greedy(1)) for _ in range(2))
    for _ in range(7):
        engine.step()
    assert admitted.output == [2]


def test_a_callback_that_raises_keeps_the_finished_results(schedule):
    engine = dj.Engine(COUNTER, max_batch=2)
    other = engine.submit([9], greedy(200))

    def fail(index, token):
        if index == 2:
            raise KeyError

    with pytest.raises(KeyError) as caught:
        engine.generate([[0], [1], [2], [3]], [greedy(3), greedy(3), greedy(99), greedy(99)], on_token=fail)
    assert "engine.interrupted" in caught.value.__notes__[0]
    assert [out.finish_reason for out in engine.interrupted] == ["length", "length", "cancelled", "cancelled"]
    assert engine.interrupted[1].token_ids == [2, 3, 4]
    finish(engine)
    assert other.output == counting([9], 200)
    assert_idle(engine)


@contextlib.contextmanager
def at_line(count, action):
    """Runs `action` inside the engine's code, as a signal handler would."""
    lines = itertools.count()

    def trace(frame, event, argument):
        # Python itself cannot be interrupted between a `with` block's end and the release of its lock.
        if "/dflash_jax/engine/" not in frame.f_code.co_filename or frame.f_code.co_name == "change":
            return None
        if event == "line" and next(lines) == count:
            action()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


WORK = [([1] * 10, 18), ([1] * 9 + [2], 15), ([3], 40)]


@pytest.fixture
def cramped(schedule):
    engine = dj.Engine(COUNTER, Follower(2), page_size=4, kv_tokens=32, max_batch=2, prefill_chunk=8, offload=True)
    engine.warmup(batch=2)
    return engine


def test_an_interrupt_at_any_line_loses_nothing(cramped):
    for at in range(0, 6000, 61):
        requests = [cramped.submit(prompt, greedy(count)) for prompt, count in WORK]
        with pytest.raises(KeyboardInterrupt), at_line(at, interrupt):
            finish(cramped)
        finish(cramped)
        assert [request.output for request in requests] == [counting(*each) for each in WORK], at
        assert [sum(request.accept_lengths) for request in requests] == [17, 14, 39]
        assert_idle(cramped)


def test_a_cancel_at_any_line_spares_the_others(cramped):
    for at in range(0, 3000, 13):
        first, *others = (cramped.submit(prompt, greedy(count)) for prompt, count in WORK)
        with at_line(at, lambda first=first: (cramped.cancel(first), cramped.stats())):
            finish(cramped)
        assert [request.output for request in others] == [counting(*each) for each in WORK[1:]], at
        assert first.finish_reason == "cancelled" or first.output == counting(*WORK[0])
        assert_idle(cramped)


def test_an_interrupt_before_any_request_leaves_no_earlier_results():
    engine = dj.Engine(COUNTER)
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[0]], greedy(1), cancelled=interrupt)
    assert len(engine.interrupted) == 1
    with pytest.raises(KeyboardInterrupt), at_line(30, interrupt):
        engine.generate([[0]] * 9, greedy(1))
    assert engine.interrupted == []


def test_a_dropped_or_closed_stream_gives_its_pages_back(chat_model):
    engine = dj.Engine.from_pretrained(chat_model, drafter=None, dtype="float32")
    dropped, closed = (engine.stream("a", greedy(120, ignore_eos=True, allowed_ranges=[(64, 90)])) for _ in range(2))
    assert (bool(next(dropped)), bool(next(closed)), engine.stats().running) == (True, True, 2)
    del dropped
    closed.close()
    assert (closed.completion.finish_reason, list(closed)) == ("cancelled", [])
    assert_idle(engine)


def test_threads_share_a_batch():
    engine, outs = dj.Engine(COUNTER), {}
    threads = [
        threading.Thread(target=lambda n=n: outs.update({n: engine.generate([[n]], greedy(99))[0].token_ids}))
        for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outs == {n: counting([n], 99) for n in range(4)}


def test_close_frees_the_pools_and_weights(chat_model):
    with dj.Engine.from_pretrained(chat_model, drafter=None) as engine:
        request = engine.submit("a", greedy(99, ignore_eos=True))
        engine.step()
        pool, weights = engine._runner.schedulers[0].batch.pools.target.keys, weakref.ref(engine.target.embedding)
    gc.collect()
    assert (pool.is_deleted(), weights(), request.completion().finish_reason) == (True, None, "cancelled")
    engine.close()
    for use in (engine.step, lambda: engine.generate(["a"])):
        with pytest.raises(RuntimeError, match="closed"):
            use()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_tokens": 64}, "60 tokens and max_new_tokens=9 exceed max_context=64 .*kv_tokens, or offload=True"),
        ({"kv_tokens": 16, "offload": True, "host_tokens": 64}, "max_context=64 .*more host_tokens"),
        ({"max_context": 64}, "raise max_context"),
    ],
)
def test_a_request_that_can_never_fit_is_refused_with_the_setting_to_change(options, message):
    with pytest.raises(ValueError, match=message):
        dj.Engine(COUNTER, page_size=16, **options).submit([1] * 60, greedy(9))


def test_no_setting_is_offered_past_the_models_limit():
    engine = dj.Engine(COUNTER, max_context=64)
    for length, remedy in [(4090, "lower max_new_tokens"), (4096, "shorten the prompt")]:
        with pytest.raises(ValueError, match=f"the model's limit is 4096; {remedy}"):
            engine.submit([1] * length, greedy(9))


def test_a_second_engine_can_turn_offload_off():
    engine = dj.Engine(COUNTER, offload=True, host_tokens=256, offload_block=128)
    assert engine.with_drafter(None, offload=False).limits.offload is None


def test_bad_calls_are_named():
    engine = dj.Engine(COUNTER)
    for call, message in [
        (lambda: engine.cancel(dj.Engine(COUNTER).submit([0], greedy(1))), "this engine's submit"),
        (lambda: engine.generate([[0]], greedy(1), progress="yes"), "progress"),
        (lambda: dj.Engine(COUNTER, host_tokens=99), "without offload=True"),
        (lambda: dj.Engine(COUNTER, offload=True, host_tokens=2**50), "lower host_tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_call_for_one_token_compiles_no_rounds(caplog):
    with jax.log_compiles():
        assert dj.Engine(COUNTER).generate([[0]], greedy(1))[0].token_ids == [1]
    assert ("prefill" in caplog.text, "rounds" in caplog.text) == (True, False)


def test_a_short_prompt_is_prefilled_through_a_cut_table(target, dflash, monkeypatch):
    def as_on_a_hopper(*models, choose=limits.Limits.choose, **sizes):
        return dataclasses.replace(choose(*models, **sizes), short_context=20)

    options = {"tree": 6, "page_size": 4, "prefill_chunk": 16, "prefix_cache": False}
    whole = dj.Engine(target, dflash, **options)
    monkeypatch.setattr(limits.Limits, "choose", as_on_a_hopper)
    monkeypatch.setattr(limits, "_LEAST_CHUNK", 15)
    engine = dj.Engine(target, dflash, **options)
    engine.warmup(1, 16)
    assert [engine.limits.prefill_context(1, 16, length) for length in (20, 21)] == [20, None]
    for length in (16, 20, 21, 40):
        prompt = np.arange(length) * 7 % 48
        [expected], [out] = (each.generate([prompt], greedy(12)) for each in (whole, engine))
        assert (out.token_ids, out.accept_lengths) == (expected.token_ids, expected.accept_lengths)
        assert out.compile_seconds == 0


def test_only_a_long_prompt_asks_for_the_mosaic_kernel(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(limits, "runs_mosaic", lambda: True)
    monkeypatch.setattr(sys.modules["pallas_kernels.paged_attention"], "suits_mosaic", lambda *_: asked.append(True))
    target = load_target(tiny.write(tmp_path, tiny.QWEN3 | {"max_position_embeddings": 4096}), dtype="bfloat16")
    engine = dj.Engine(target, max_batch=1, prefill_chunk=512, prefix_cache=False)
    for length in (2048, 2049):
        engine.generate([np.arange(length) % 48], greedy(1))
        assert bool(asked) == (length > 2048)


def test_the_progress_bar_counts_prompts(capsys, monkeypatch):
    engine = dj.Engine(COUNTER)
    engine.generate([[0]] * 3, greedy(2))
    assert capsys.readouterr().err == ""
    engine.generate([[0]] * 3, greedy(2), progress=True)
    assert "3/3" in capsys.readouterr().err
    monkeypatch.setattr("dflash_jax.engine.call._QUIET_SECONDS", 0)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # A notebook without widgets.
    engine.generate([[0]] * 3, greedy(2))
    assert "0/3" in capsys.readouterr().err


def test_offload_gives_the_resident_tokens_and_rounds(target, dflash):
    """The prompt ends anywhere in a block. The shortest starts on the device, and moves when it outgrows the pool."""
    params, options = dj.SamplingParams(seed=1, max_new_tokens=30), {"tree": 6, "page_size": 4, "prefill_chunk": 16}
    roomy = dj.Engine(target, dflash, prefix_cache=False, **options)
    engine = dj.Engine(target, dflash, kv_tokens=28, offload=True, offload_block=16, **options)
    for length in (15, 31, 32, 33, 77):
        prompt = np.arange(length) * 7 % 48
        engine.clear_prefix_cache()
        [resident], [cold], [warm] = (each.generate([prompt], params) for each in (roomy, engine, engine))
        assert cold.token_ids == warm.token_ids == resident.token_ids, length
        assert length == 15 or cold.accept_lengths == resident.accept_lengths, length
        assert (cold.cached_tokens, warm.cached_tokens > 0) == (0, True), length


def test_the_last_request_may_end_just_as_the_batch_shrinks(schedule, monkeypatch):
    for name in ("_REBUILD_SECONDS", "_REBUILD_ROW_SECONDS", "_COMPILE_SECONDS"):
        monkeypatch.setattr(scheduler, name, 0)
    engine = dj.Engine(COUNTER, max_batch=2)
    for length in range(3, 30):
        outs = engine.generate([[0], [7]], [greedy(2), greedy(length)])
        assert [out.token_ids for out in outs] == [counting([0], 2), counting([7], length)]
    assert_idle(engine)
