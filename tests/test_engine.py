import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
import transformers

import dflash_jax as dj
from dflash_jax import decoding
from dflash_jax.engine import intake, limits
from tests.doubles import COUNTER, Follower, Table, greedy

SEEDED = dj.SamplingParams(seed=1, max_new_tokens=60, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(chat_model):
    """With the default batch's pool, so that other tests' engines have the same programs."""
    return dj.Engine.from_pretrained(chat_model, dtype="float32", max_batch=2, kv_tokens=1024)


def test_text_and_ids_are_the_same_prompt(engine):
    by_text, by_ids = engine.generate(["héllo", np.array(engine.encode("héllo"))], SEEDED)
    assert by_text.token_ids == by_ids.token_ids
    assert by_text.text == by_ids.text != ""
    assert sum(by_text.accept_lengths) == 59
    assert by_text.first_token_seconds > 0 < by_text.decode_seconds


def test_ids_beyond_the_tokenizer_never_appear(engine):
    outs = engine.generate(["a"] * 8, [dj.SamplingParams(temperature=50, seed=n, max_new_tokens=120) for n in range(8)])
    assert 250 < max(token for out in outs for token in out.token_ids) < 258


def test_chat_applies_the_template_and_its_options(engine):
    messages = [{"role": "user", "content": "{{ hi }}"}]
    for options, suffix in [({}, ""), ({"enable_thinking": False}, "!")]:
        [raw] = engine.generate([f"<|turn|>user:{{{{ hi }}}}<|end|><|turn|>assistant:{suffix}"], SEEDED)
        assert engine.chat([messages], SEEDED, **options)[0].token_ids == raw.token_ids
        assert "".join(engine.stream(messages, SEEDED, **options)) == raw.text


def test_no_params_means_the_models_own(engine):
    with pytest.raises(ValueError, match="max_new_tokens=256"):
        engine.generate(["a"])
    counter = dj.Engine(COUNTER, generation_config={"max_new_tokens": 4})
    assert counter.generate([[0]])[0].token_ids == [1, 2, 3, 4]


def test_unseeded_requests_differ_and_report_seeds_that_repeat_them():
    engine = dj.Engine(Table(jnp.zeros((50, 50))), Follower(4), tree=None)
    outs = engine.generate([[0]] * 8, dj.SamplingParams(max_new_tokens=12))
    assert len({tuple(out.token_ids) for out in outs}) == 8
    assert (
        engine.generate([[0]], dj.SamplingParams(max_new_tokens=12, seed=outs[3].seed))[0].token_ids
        == outs[3].token_ids
    )


def test_a_stream_never_splits_a_character_and_hides_the_stop_token(engine):
    ids = [*engine.encode(">é→😀x"), 9]
    successors = dict(itertools.pairwise(ids))
    speller = dj.Engine(Table.following([successors.get(n, 0) for n in range(258)]), tokenizer=engine.tokenizer)
    stream = speller.stream(">", greedy(20, stop_token_ids=[9]))
    pieces = list(stream)
    assert "".join(pieces) == stream.completion.text == "é→😀x"
    assert len(pieces) > 1
    assert stream.completion.token_ids == ids[1:]


def test_the_first_word_keeps_its_space():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, unk_token="▁a"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    engine = dj.Engine(Table.following([1, 0]), tokenizer=tokenizer)
    assert engine.generate(["a"], greedy(3))[0].text == "".join(engine.stream("a", greedy(3))) == " b a b"


@pytest.mark.parametrize("subclassed", [False, True])
def test_a_long_call_reads_and_writes_texts_as_transformers_does(chat_model, monkeypatch, subclassed):
    monkeypatch.setattr(intake, "_ENCODED_TOGETHER", 5)
    kind = transformers.PreTrainedTokenizerFast
    tokenizer = (type("Own", (kind,), {}) if subclassed else kind).from_pretrained(chat_model)
    echo = dj.Engine(Table.following(range(258)), tokenizer=tokenizer)
    prompts = [f"é<|turn|>{letter}" for letter in "abcdefghijkl"]
    for leftovers in ({}, {"truncation": True, "max_length": 2}, {"split_special_tokens": True}):
        expected = tokenizer(prompts[0])["input_ids"]
        tokenizer("a", **leftovers)
        assert echo.encode(prompts[0]) == expected
    assert [out.text for out in echo.generate(prompts, greedy(2))] == [2 * prompt[-1] for prompt in prompts]
    with pytest.raises(ValueError, match=r"^prompts\[12\]: the prompt is empty"):
        echo.generate([*prompts, ""], greedy(2))


def test_streams_survive_other_work_between_their_pieces(engine):
    streams, texts = [engine.stream(prompt, SEEDED) for prompt in "ab"], ["", ""]
    for _ in range(4):
        texts = [text + next(stream, "") for text, stream in zip(texts, streams, strict=True)]
        outs = engine.generate(["a", "b"], SEEDED)
    assert [text + "".join(stream) for text, stream in zip(texts, streams, strict=True)] == [out.text for out in outs]
    assert sum(streams[0].completion.accept_lengths) == 59


def test_the_engine_works_after_an_interrupt_that_loses_the_pools(engine, monkeypatch):
    [before], run = engine.generate(["a"], SEEDED), engine._runner.schedulers[0].batch.programs.run

    def interrupted(stage, *inputs):
        result = run(stage, *inputs)
        if stage.name == "rounds":
            raise KeyboardInterrupt
        return result

    stream = engine.stream("a", SEEDED)
    with monkeypatch.context() as patch:
        patch.setattr(engine._runner.schedulers[0].batch.programs, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            list(stream)
    list(stream)
    assert stream.completion.token_ids == engine.generate(["a"], SEEDED)[0].token_ids == before.token_ids


@pytest.mark.parametrize(
    "function", [decoding.step, functools.partial(decoding.prefill, chunk=16)], ids=["step", "prefill"]
)
def test_donated_pools_are_updated_in_place(target, dflash, function):
    caches = jax.eval_shape(lambda: decoding.Caches.empty(target, dflash, 4096))
    state = decoding.DecodeState.create(target, dflash, [[1]], greedy(9), caches=caches)
    memory = jax.jit(function, donate_argnums=2).lower(target, dflash, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < caches.drafter.keys.size * 4 / 2


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([""], SEEDED, "empty"),
        (["a", []], SEEDED, r"prompts\[1\]: the prompt is empty"),
        ([[1, 272]], SEEDED, "vocabulary.*272"),
        ([[-1]], SEEDED, "vocabulary.*-1"),
        ([[1.5]], SEEDED, "integer ids"),
        ([1, 2], SEEDED, "list of integer ids"),
        (["a" * 69], SEEDED, "69 tokens and max_new_tokens=60 exceed max_context=128"),
        (["a" * 10**7], SEEDED, "characters cannot fit"),
        (["\udc80"], SEEDED, "surrogate"),
        ("one text", SEEDED, "list of prompts"),
        (["a"], [SEEDED] * 2, "one for each"),
        (["a"], greedy(1, stop_token_ids=[272]), "stop token id"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_are_named_and_leave_the_engine_usable(engine, prompts, params, message):
    with pytest.raises(ValueError, match=message):
        engine.generate(prompts, params)
    assert len(engine.generate(["a"], SEEDED)[0].token_ids) == 60


@pytest.mark.parametrize(
    ("conversation", "options", "message"),
    [
        ("hi", {}, "list of messages"),
        ([{"content": "hi"}], {}, "role and content"),
        ([{"role": "user", "content": ""}], {}, "empty"),
        ([{"role": "nobody", "content": "hi"}], {}, "no such role"),
        ([{"role": "user", "content": "hi"}], {"assistant": False}, "no option 'assistant'"),
    ],
)
def test_bad_conversations_are_named(engine, conversation, options, message):
    with pytest.raises(ValueError, match=message):
        engine.chat([conversation], SEEDED, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree": 17}, "more nodes than the 16"),
        ({"tree": "big"}, "tree"),
        ({"max_batch": 0}, "max_batch"),
        ({"max_context": 129}, "model's limit of 128"),
        ({"max_context": 64, "kv_tokens": 16, "page_size": 16}, "kv_tokens"),
        ({"dtype": "int8"}, "dtype"),
        ({"drafter": "mtp"}, "mtp"),
        ({"drafter": object()}, "subclass"),
        ({"drafter": dj.Drafter}, r"give an instance, Drafter\("),
        ({"accept_rule": dj.CoinRule}, "accept_rule is the class CoinRule"),
    ],
)
def test_bad_engine_options_are_named(chat_model, options, message):
    with pytest.raises(ValueError, match=message):
        dj.Engine.from_pretrained(chat_model, **options)


def test_a_model_without_a_tokenizer_takes_only_ids():
    engine = dj.Engine(COUNTER)
    assert engine.generate([[0]], greedy(1))[0].text is None
    assert engine.generate([]) == []
    with pytest.raises(ValueError, match="no tokenizer"):
        engine.generate(["a"])


def test_a_batch_is_no_wider_than_the_pool_admits():
    engine = dj.Engine(Table.following([1, 0]), kv_tokens=16, page_size=8)
    engine.warmup(batch=1)
    assert [out.compile_seconds for out in engine.generate([[0] * 9] * 5, greedy(2))] == [0] * 5


def test_the_default_pool_ignores_small_changes_in_free_memory(target, monkeypatch):
    def pages(free):
        monkeypatch.setattr(limits, "_free_bytes", lambda target: free)
        return limits.Limits.choose(target, dj.Drafter(), max_batch=4096).pages

    page_bytes = sum(pool.nbytes for pool in jax.tree.leaves(target.empty_cache(1, 128)))
    chosen = {most: pages(page_bytes * most * 5 // 2) for most in range(1024, 2048, 16)}
    assert all(most * 7 / 8 < count <= most for most, count in chosen.items())
    assert len(set(chosen.values())) <= 8


def test_a_state_refuses_pools_or_a_context_that_cannot_hold_it(target, dflash):
    create = functools.partial(decoding.DecodeState.create, target, dflash, [[1] * 9], greedy(9))
    with pytest.raises(ValueError, match="need 5 pages; caches has 4"):
        create(caches=decoding.Caches.empty(target, dflash, 4, 4))
    with pytest.raises(ValueError, match=r"max_context .* to 128"):
        create(max_context=129)


def test_x64_is_refused_by_name_and_the_advice_works(engine, chat_model):
    with jax.enable_x64(True):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            dj.Engine.from_pretrained(chat_model)
        with jax.enable_x64(False):
            assert len(engine.generate(["a"], SEEDED)[0].token_ids) == 60


def test_another_drafter_shares_the_weights_and_keeps_the_options(engine, chat_model):
    with engine.with_drafter(None, tree=None) as plain:
        assert plain.target is engine.target
        assert (type(plain.drafter), plain.tree, plain.limits.max_batch) == (dj.Drafter, None, 2)
        [out] = plain.generate(["abab"], SEEDED)
    assert out.text == engine.generate(["abab"], SEEDED)[0].text
    quantized = dj.Engine.from_pretrained(chat_model, dtype="float32", quantize="int8")
    assert quantized.with_drafter("ngram").fingerprint == engine.fingerprint
