"""A real model in float32 looks for a number in filler, with its KV offloaded and without."""

import dflash_jax as dj
from benchmarks import workloads as w

FILLER = "The river runs past the mill, and the miller counts his sacks before the sun goes down. "
# Each prompt's length, all of which end in a partial block, and how deep its needle lies.
CASES = [(2100, 0.1), (3000, 0.9), (4097, 0.5), (6143, 0.3), (8100, 0.5), (8150, 0.95)]
SETTINGS = [{"temperature": 0}, {"temperature": 0.6, "seed": 1}]


def needle_prompt(engine, length, depth):
    start = engine.encode("<|im_start|>user\n")
    needle = engine.encode("The secret number is 7492. ")
    end = engine.encode("\nWhat is the secret number?<|im_end|>\n<|im_start|>assistant\n")
    filler = (engine.encode(FILLER * 2) * length)[: length - len(start + needle + end)]
    at = int(len(filler) * depth)
    return start + filler[:at] + needle + filler[at:] + end


def make_engines(model, drafter):
    options = {"drafter": drafter, "dtype": "float32", "tree": 16, "max_batch": 1, "prefill_chunk": 1024}
    offload = {"offload": True, "kv_tokens": 2048, "offload_block": 1024}
    return [dj.Engine.from_pretrained(model, prefix_cache=False, **options, **more) for more in ({}, offload)]


def compare(engines):
    work = [
        (needle_prompt(engines[0], *case), dj.SamplingParams(max_new_tokens=32, min_new_tokens=32, **setting))
        for case in CASES
        for setting in SETTINGS
    ]
    resident, offloaded = (engine.generate(*zip(*work, strict=True), progress=False) for engine in engines)
    rounds = [length for out in offloaded for length in out.accept_lengths]
    w.report("needle prompts", len(work))
    w.report("with the same tokens", sum(a.token_ids == b.token_ids for a, b in zip(resident, offloaded, strict=True)))
    w.report("that name the number", sum("7492" in out.text for out in offloaded))
    w.report("tokens a round", sum(rounds) / len(rounds))


def measure(model, drafter):
    compare(make_engines(model, drafter))


if __name__ == "__main__":
    w.work(measure)
