"""How far bfloat16 drafting, and int8 weights, move a real model's greedy answers from plain decoding's."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import dflash_jax as dj
from benchmarks import workloads as w
from dflash_jax.analysis.differences import first_differences, logits_at, tokens_compared
from dflash_jax.analysis.watching import checked_requests
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.models import quantize_target

TREES = None, 16, "auto"
# Texts in one teacher-forced pass. At Qwen3's vocabulary, 256 tokens of each take 1.2 GB of logits.
TEXTS_A_PASS = 8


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
    texts = [ids + answer for ids, answer in zip(encoded, answers, strict=True)]
    positions = np.array([len(ids) - 1 for ids in encoded])[:, None] + np.arange(tokens)
    # The last pass is filled up with repeats, so that every pass has one shape.
    passes = np.resize(np.arange(len(texts)), (-(-len(texts) // size), size))
    figures = []
    for rows in passes:
        inputs = [texts[row] for row in rows], positions[rows], width
        figures.append(np.asarray(compare(logits_at(target, *inputs), logits_at(quantized, *inputs))))
    return np.concatenate(figures, axis=1)[:, : len(texts)]


def answer_all(loaded, drafter, tree, encoded, params):
    """The engine borrows the loaded weights, and has one prefill program and a pool that fits one request."""
    context = max(map(len, encoded)) + params.max_new_tokens
    sizes = {"max_batch": 1, "max_context": context, "kv_tokens": context, "prefill_chunk": 128}
    outs = loaded.with_drafter(drafter, tree=tree, **sizes).generate(encoded, params)
    if errors := [out.error for out in outs if out.error]:
        raise RuntimeError(errors[0])
    return [out.token_ids for out in outs]


def report_partings(name, differences, plain):
    compared, at_partings = sum(tokens_compared(plain, differences)), [each.margin for each in differences]
    w.report(f"{name}, outputs that part, of {len(plain)}", len(at_partings))
    w.report(f"{name}, partings per 1,000 tokens", len(at_partings) / compared * 1e3)
    if at_partings:
        w.report(f"{name}, median margin at a parting (logits)", float(np.median(at_partings)))
        w.report(f"{name}, largest margin at a parting (logits)", max(at_partings))


def measure(model, drafter, prompts, count, tokens):
    questions = list(read_prompts(Path(prompts)).values())[:count]
    loaded = dj.Engine.from_pretrained(model, drafter=drafter, dtype="bfloat16", tree=None)
    encoded = [loaded.encode([{"role": "user", "content": q}] if isinstance(q, str) else q) for q in questions]
    params = dj.SamplingParams(temperature=0, max_new_tokens=tokens)
    plain = answer_all(loaded, None, None, encoded, params)
    margins, kl, agree = teacher_force(loaded.target, encoded, plain, tokens)

    real = np.arange(tokens) < np.array(list(map(len, plain)))[:, None]
    w.report("plain, tokens", int(real.sum()))
    w.report("plain, median margin (logits)", float(np.median(margins[real])))
    w.report("int8, mean KL from bfloat16 (millinats)", float(kl[real].mean()) * 1e3)
    w.report("int8, 99th-percentile KL from bfloat16 (millinats)", float(np.percentile(kl[real], 99)) * 1e3)
    w.report("int8, top-1 agreement (%)", float(agree[real].mean()) * 100)
    requests = checked_requests(loaded, encoded, params, None, {})
    for tree in TREES:
        answers = answer_all(loaded, loaded.drafter, tree, encoded, params)
        report_partings(f"tree={tree}", first_differences(loaded, requests, plain, answers), plain)


if __name__ == "__main__":
    w.work(measure)
