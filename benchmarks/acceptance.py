"""Tokens a round of the bundled drafter's greedy chain beside n-gram's, on prompts of each kind."""

from pathlib import Path

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.throughput import conversations_of

PARAMS = dj.SamplingParams(temperature=0, max_new_tokens=256)
KINDS = sorted(Path(__file__).with_name("prompts").glob("*.txt"))


def served_tau(engine, prompts, **options):
    outs = engine.chat(conversations_of(prompts), PARAMS, progress=False, **options)
    rounds = [length for out in outs for length in out.accept_lengths]
    return sum(rounds) / len(rounds)


def chain_engine(model, drafter):
    return dj.Engine.from_pretrained(model, drafter=drafter, tree=None)


def taus_by_kind(model, drafter):
    with chain_engine(model, drafter) as engine:
        return [served_tau(engine, file) for file in KINDS]


def measure(model):
    for file, ngram, own in zip(KINDS, taus_by_kind(model, "ngram"), taus_by_kind(model, "auto"), strict=True):
        w.report(f"{file.stem}, n-gram (tokens a round)", ngram)
        w.report(f"{file.stem}, bundled (tokens a round)", own)
        w.report(f"{file.stem}, bundled over n-gram", own / ngram)


if __name__ == "__main__":
    w.work(measure)
