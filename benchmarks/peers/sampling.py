"""Penalties and bias through torch.compile, then the fastest of FlashInfer's samplers for the filters."""

import functools

import torch
from flashinfer import sampling

from benchmarks import workloads as w
from benchmarks.peers.timing import replay_seconds

torch._dynamo.config.recompile_limit = 64


@torch.compile(dynamic=False)
def penalise(logits, counts, bias):
    logits, counts, repetition = logits.float(), counts[:, None], w.PENALTIES["repetition_penalty"]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    seen = repeated - w.PENALTIES["frequency_penalty"] * counts - w.PENALTIES["presence_penalty"]
    return (torch.where(counts > 0, seen, logits) + bias[:, None]).flatten(0, 1)


def samplers(top_p, top_k=None):
    """Each takes scores. A "joint" top-p sees the mass before top-k, which is not our rule but may be faster."""
    softmaxes = sampling.softmax, functools.partial(torch.softmax, dim=-1)
    if top_k is None:
        draws = [functools.partial(sampling.top_p_sampling_from_probs, top_p=top_p)]
    else:
        options = [{"top_k": top_k, "top_p": top_p, "filter_apply_order": order} for order in ("top_k_first", "joint")]
        yield functools.partial(sampling.top_k_top_p_sampling_from_logits, **options[0])
        draws = [functools.partial(sampling.top_k_top_p_sampling_from_probs, **each) for each in options]
    for softmax in softmaxes:
        for draw in draws:
            yield lambda scores, softmax=softmax, draw=draw, **key: draw(softmax(scores), **key)


def make_inputs(logits, outputs, biases):
    counts = torch.stack([torch.bincount(torch.tensor(ids), minlength=logits.shape[-1]) for ids in outputs])
    bias = torch.zeros(counts.shape, dtype=torch.bfloat16)
    for row, each in zip(bias, biases, strict=True):
        row[list(each)] = torch.tensor(list(each.values()), dtype=row.dtype)
    return torch.from_numpy(logits).cuda().bfloat16(), counts.cuda().int(), bias.cuda()


def seconds(sampler, inputs, calls):
    return replay_seconds(lambda: [sampler(penalise(*inputs), seed=call, offset=0) for call in range(calls)]) / calls


def measure(real_logits):
    inputs = functools.lru_cache(1)(lambda *case: make_inputs(*w.sampling_inputs(*case, real_logits)))
    for rows in w.SAMPLING_ROWS:
        calls = max(256 // max(rows, 16), 1)  # Short calls need company to hide the graph's launch.
        for kind, filters in w.sampling_cases(real_logits):
            best = min(seconds(each, inputs(kind, rows), calls) for each in samplers(**filters))
            w.report(w.sampling_label(kind, filters, rows), best * 1e6)


if __name__ == "__main__":
    w.work(measure)
