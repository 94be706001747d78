"""A real model and drafter on real prompts, one at a time through `Engine.generate`."""

import functools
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


def measure(model, drafter, prompts, count, tokens):
    texts = list(read_prompts(Path(prompts)).values())[:count]
    load = functools.partial(dj.Engine.from_pretrained, model, tree=None, max_batch=1)
    params = functools.partial(dj.SamplingParams, temperature=0, max_new_tokens=tokens)
    for name, choice in {"plain": None, "n-gram": "ngram", "DFlash": drafter}.items():
        time_prompts(name, engine := load(drafter=choice), texts, params())
    few = texts[: max(count // 5, 1)]
    time_prompts("DFlash, sampled", engine, few, params(**SAMPLED))
    time_prompts("DFlash, JSON schema", engine, few, params(json_schema=SCHEMA))
    time_prompts("DFlash, sampled, coin rule", load(drafter=drafter, accept_rule=dj.CoinRule()), few, params(**SAMPLED))


if __name__ == "__main__":
    w.work(measure)
