"""Tokens a round of a drafter's greedy chain beside n-gram's, on prompts of each kind."""

from pathlib import Path

import dflash_jax as dj
from benchmarks import workloads as w
from benchmarks.throughput import conversations_of

PARAMS = dj.SamplingParams(temperature=0, max_new_tokens=256)
KINDS = sorted(Path(__file__).with_name("prompts").glob("*.txt"))


def served_taus(model, drafter, files):
    with dj.Engine.from_pretrained(model, drafter=drafter, tree=None) as engine:
        for file in files:
            outs = engine.chat(conversations_of(file), PARAMS, progress=False)
            rounds = [length for out in outs for length in out.accept_lengths]
            yield sum(rounds) / len(rounds)


def measure(model, drafter):
    taus = [list(served_taus(model, each, KINDS)) for each in ("ngram", drafter)]
    for file, ngram, own in zip(KINDS, *taus, strict=True):
        w.report(f"{file.stem}, n-gram (tokens a round)", ngram)
        w.report(f"{file.stem}, drafter (tokens a round)", own)
        w.report(f"{file.stem}, drafter over n-gram", own / ngram)


if __name__ == "__main__":
    w.work(measure)
