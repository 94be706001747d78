"""The sampler's rules in float64, a token at a time and by sorting. It shares no code with the sampler."""

import collections

import numpy as np


def masked(logits, params, output, allowed):
    x = np.where(allowed, np.asarray(logits, np.float64), -np.inf)
    if params.allowed_ranges:
        x[~np.isin(np.arange(len(x)), [i for span in params.allowed_ranges for i in range(*span)])] = -np.inf
    if len(output) < params.min_new_tokens:
        x[list(params.stop_token_ids)] = -np.inf
    return x


def logprobs(logits, params, prompt, output, allowed=True):
    x = masked(logits, params, output, allowed)
    return x - np.logaddexp.reduce(x)


def scores(logits, params, prompt, output, allowed=True):
    x = masked(logits, params, output, allowed)

    def shrink(token, factor):
        x[token] = x[token] / factor if x[token] > 0 else x[token] * factor

    window = len(output) if params.penalty_window is None else min(params.penalty_window, len(output))
    for token, count in collections.Counter(output[len(output) - window :]).items():
        shrink(token, params.window_penalty**count)
    for token in {*output, *(prompt if params.penalize_prompt else ())}:
        shrink(token, params.repetition_penalty)
    for token, count in collections.Counter(output).items():
        x[token] -= params.frequency_penalty * count + params.presence_penalty
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    return x


def kept(x, params, slack=0.0):
    """Which scores the filters keep. A positive `slack` moves top-p's and min-p's cuts down by that much."""
    if params.greedy:
        return np.arange(len(x)) == x.argmax()
    ranked = np.sort(x)[::-1]
    if params.top_k and params.top_k > 0:
        ranked = ranked[ranked >= ranked[: params.top_k][-1]]
    masses = np.exp((ranked - ranked[0]) / params.temperature)
    above = np.searchsorted(-ranked, -x, side="left")
    keep = (x >= ranked[-1]) & (x > -np.inf)
    if params.top_p < 1:
        keep &= (np.append(0, masses.cumsum())[above] / masses.sum() < params.top_p + slack) | (above < params.min_keep)
    return keep & ((np.exp((x - ranked[0]) / params.temperature) >= params.min_p * (1 - slack)) | (above == 0))


def probs(x, params):
    masses = np.where(kept(x, params), np.exp((x - x.max()) / (params.temperature or 1)), 0)
    return masses / masses.sum()
