"""A real model on a whole file of prompts through `Engine.chat`, and the host's time as the queue grows."""

import time
from pathlib import Path

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.engine.prompts import read_prompts

PARAMS = dj.SamplingParams(temperature=0.7, max_new_tokens=256)
QUEUES = 1000, 10_000


def time_file(name, engine, conversations):
    engine.clear_prefix_cache()
    started = time.perf_counter()
    outs = engine.chat(conversations, PARAMS, progress=False)
    seconds, tokens = time.perf_counter() - started, sum(len(out.token_ids) for out in outs)
    assert all(out.text is not None and out.finish_reason in ("stop", "length") for out in outs)
    assert not any(out.compile_seconds for out in outs)
    rounds = [length for out in outs for length in out.accept_lengths]
    w.report(f"{name}, {len(outs)} prompts, output (tokens/s)", tokens / seconds)
    w.report(f"{name}, whole call (s)", seconds)
    w.report(f"{name}, tokens a round", sum(rounds) / len(rounds))


def host_seconds(engine, conversations, count):
    """For each request: this thread's processor time, which leaves out its waits for the device."""
    engine.clear_prefix_cache()
    started = time.thread_time()
    engine.chat([conversations[index % len(conversations)] for index in range(count)], PARAMS, progress=False)
    return (time.thread_time() - started) / count


def conversations_of(prompts):
    return [[{"role": "user", "content": text}] for text in read_prompts(Path(prompts)).values()]


def warm_engine(model, drafter, conversations, **options):
    engine = dj.Engine.from_pretrained(model, drafter=drafter, **options)
    engine.warmup(engine.limits.max_batch, max(len(engine.encode(each)) for each in conversations))
    return engine


def measure(model, prompts):
    conversations = conversations_of(prompts)
    for name, choice in {"bundled": "auto", "n-gram": "ngram"}.items():
        with warm_engine(model, choice, conversations) as engine:
            time_file(name, engine, conversations)
            for count in QUEUES if choice == "auto" else ():
                w.report(f"host time a request, {count} queued (us)", host_seconds(engine, conversations, count) * 1e6)


if __name__ == "__main__":
    w.work(measure)
