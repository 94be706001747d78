"""How far bfloat16 drafting, and int8 weights, move a real model's greedy answers from plain decoding's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.attention import PageTable
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.models import quantize_target
from dflash_jax.sampling.state import padded

TREES = None, 16, "auto"
# Texts in one teacher-forced pass. At Qwen3's vocabulary, 256 tokens of each take 1.2 GB of logits.
TEXTS_A_PASS = 8


@jax.jit
def logits_at(target, texts, positions):
    batch, length = texts.shape
    table = PageTable(jnp.zeros((batch, 1), int), jnp.zeros(batch, int))
    hidden = target.forward(target.empty_cache(1, w.PAGE_SIZE), table, texts, jnp.full(batch, length)).hidden
    return target.logits(jnp.take_along_axis(hidden, positions[..., None], axis=1))


@jax.jit
def compare(exact, lossy):
    """At each position: the top-two margin of `exact`, KL(exact || lossy), and whether their best tokens agree."""
    best = exact.argmax(axis=-1)
    second = jnp.where(jnp.arange(exact.shape[-1]) == best[..., None], -jnp.inf, exact).max(axis=-1)
    log_p, log_q = jax.nn.log_softmax(exact), jax.nn.log_softmax(lossy)
    kl = (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1)
    return jnp.stack([exact.max(axis=-1) - second, kl, best == lossy.argmax(axis=-1)])


def teacher_force(target, encoded, answers, tokens):
    """`compare`'s three figures against int8 weights, each [prompts, tokens] and meaningless past an answer's end."""
    quantized, size = quantize_target(target), min(len(encoded), TEXTS_A_PASS)
    width = max(map(len, encoded)) + tokens
    texts = padded([ids + answer for ids, answer in zip(encoded, answers, strict=True)], width + -width % w.PAGE_SIZE)
    positions = np.array([len(ids) - 1 for ids in encoded])[:, None] + np.arange(tokens)
    # The last pass is filled up with repeats, so that every pass has one shape.
    passes = np.resize(np.arange(len(texts)), (-(-len(texts) // size), size))
    figures = [
        np.asarray(compare(*(logits_at(each, texts[rows], positions[rows]) for each in (target, quantized))))
        for rows in passes
    ]
    return np.concatenate(figures, axis=1)[:, : len(texts)]


def answer_all(loaded, drafter, tree, encoded, tokens):
    """The engine borrows the loaded weights, and has one prefill program and a pool that fits one request."""
    context = max(map(len, encoded)) + tokens
    files = {"tokenizer": loaded.tokenizer, "generation_config": loaded.generation_config}
    sizes = {"max_batch": 1, "max_context": context, "kv_tokens": context, "prefill_chunk": 128}
    engine = dj.Engine(loaded.target, drafter, tree=tree, **files, **sizes)
    outs = engine.generate(encoded, dj.SamplingParams(temperature=0, max_new_tokens=tokens))
    if errors := [out.error for out in outs if out.error]:
        raise RuntimeError(errors[0])
    return [out.token_ids for out in outs]


def report_partings(name, answers, plain, margins):
    """An answer is compared up to and with its first difference, after which the two have different contexts."""
    compared, at_partings = 0, []
    for answer, expected, margin in zip(answers, plain, margins, strict=True):
        first = next((at for at, (a, b) in enumerate(zip(answer, expected, strict=False)) if a != b), None)
        compared += len(expected) if first is None else first + 1
        at_partings += [] if first is None else [float(margin[first])]
    w.report(f"{name}, outputs that part, of {len(plain)}", len(at_partings))
    w.report(f"{name}, partings per 1,000 tokens", len(at_partings) / compared * 1e3)
    if at_partings:
        w.report(f"{name}, median margin at a parting (logits)", float(np.median(at_partings)))
        w.report(f"{name}, largest margin at a parting (logits)", max(at_partings))


def measure(model, drafter, prompts, count, tokens):
    questions = list(read_prompts(Path(prompts)).values())[:count]
    loaded = dj.Engine.from_pretrained(model, drafter=drafter, dtype="bfloat16", tree=None)
    encoded = [loaded.encode([{"role": "user", "content": q}] if isinstance(q, str) else q) for q in questions]
    plain = answer_all(loaded, None, None, encoded, tokens)
    margins, kl, agree = teacher_force(loaded.target, encoded, plain, tokens)

    real = np.arange(tokens) < np.array(list(map(len, plain)))[:, None]
    w.report("plain, tokens", int(real.sum()))
    w.report("plain, median margin (logits)", float(np.median(margins[real])))
    w.report("int8, mean KL from bfloat16 (millinats)", float(kl[real].mean()) * 1e3)
    w.report("int8, 99th-percentile KL from bfloat16 (millinats)", float(np.percentile(kl[real], 99)) * 1e3)
    w.report("int8, top-1 agreement (%)", float(agree[real].mean()) * 100)
    for tree in TREES:
        report_partings(f"tree={tree}", answer_all(loaded, loaded.drafter, tree, encoded, tokens), plain, margins)


if __name__ == "__main__":
    w.work(measure)
