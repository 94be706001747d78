"""Saves a real model's logits along its own answers, for both sides of the sampling benchmark."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.attention import PageTable
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.sampling.state import padded

ANSWERS = 16


@jax.jit
def all_logits(target, tokens):
    batch, length = tokens.shape
    table = PageTable(jnp.zeros((batch, 1), int), jnp.zeros(batch, int))
    return target.logits(
        target.forward(target.empty_cache(1, w.PAGE_SIZE), table, tokens, jnp.full(batch, length)).hidden
    )


def save(model, prompts, path):
    engine, count = dj.Engine.from_pretrained(model, drafter=None), max(w.SAMPLING_ROWS) // ANSWERS
    questions = list(read_prompts(Path(prompts)).values())[:ANSWERS]
    encoded = [engine.encode([{"role": "user", "content": text}]) for text in questions]
    outs = engine.generate(encoded, dj.SamplingParams(seed=0, max_new_tokens=count, min_new_tokens=count))
    texts = [ids + out.token_ids for ids, out in zip(encoded, outs, strict=True)]
    logits = np.asarray(all_logits(engine.target, padded(texts, max(map(len, texts)))))
    np.save(path, np.concatenate([rows[len(ids) - 1 :][:count] for rows, ids in zip(logits, encoded, strict=True)]))


if __name__ == "__main__":
    w.work(save)
