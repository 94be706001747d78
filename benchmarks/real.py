"""A real model and drafter on real prompts, one at a time through `Engine.generate`."""

import math
import time
from pathlib import Path

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.engine.prompts import read_prompts

SCHEMA = {
    "type": "object",
    "properties": {"steps": {"type": "array", "items": {"type": "string"}}, "answer": {"type": "integer"}},
    "required": ["steps", "answer"],
    "additionalProperties": False,
}
SAMPLED = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0}


def time_prompts(name, engine, texts, params):
    encoded = [engine.encode([{"role": "user", "content": text}]) for text in texts]
    engine.warmup(prompt_length=max(map(len, encoded)), params=params)
    engine.generate(encoded[:1], params)
    started = time.perf_counter()
    outs = [engine.generate([ids], params)[0] for ids in encoded]
    whole, decoding = time.perf_counter() - started, sum(out.decode_seconds for out in outs)
    rounds = [length for out in outs for length in out.accept_lengths]
    w.report(f"{name}, round (ms)", decoding / len(rounds) * 1e3)
    w.report(f"{name}, whole calls over rounds (ms)", whole / len(rounds) * 1e3)
    w.report(f"{name}, tokens a round", sum(rounds) / len(rounds))
    w.report(f"{name}, decode (tokens/s)", sum(rounds) / decoding)
    w.report(f"{name}, whole calls (tokens/s)", sum(len(out.token_ids) for out in outs) / whole)


def runs(drafter):
    """For each name: the engine's options, the sampling options, and the share of the prompts to run."""
    dflash = {"drafter": drafter}
    return {
        "plain": ({"drafter": None}, {}, 1),
        "n-gram": ({"drafter": "ngram"}, {}, 1),
        "bundled": ({}, {}, 1),
        "bundled, chain": ({"tree": None}, {}, 1),
        "DFlash": (dflash, {}, 1),
        "DFlash, chain": (dflash | {"tree": None}, {}, 1),
        **{f"DFlash, {nodes} nodes": (dflash | {"tree": nodes}, {}, 1) for nodes in (16, 32, 64)},
        "DFlash, sampled": (dflash, SAMPLED, 0.2),
        "DFlash, sampled, coin rule": (dflash | {"accept_rule": dj.CoinRule()}, SAMPLED, 0.2),
        "DFlash, JSON schema": (dflash, {"json_schema": SCHEMA}, 0.2),
    }


def measure(model, drafter, prompts, count, tokens, only=None):
    texts = list(read_prompts(Path(prompts)).values())[:count]
    for name, (options, sampling, share) in runs(drafter).items():
        if only is None or name in only:
            engine = dj.Engine.from_pretrained(model, max_batch=1, **options)
            params = dj.SamplingParams(**{"temperature": 0, "max_new_tokens": tokens} | sampling)
            time_prompts(name, engine, texts[: math.ceil(len(texts) * share)], params)


if __name__ == "__main__":
    w.work(measure)
