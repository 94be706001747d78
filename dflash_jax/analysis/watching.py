"""Runs requests through the pure functions of `decoding`, and keeps what an observer makes of each round."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState
from dflash_jax.drafters import Drafter
from dflash_jax.engine import Engine, Request
from dflash_jax.engine.intake import Negatives, Params
from dflash_jax.models import Target
from dflash_jax.sampling import AcceptRule, Choices, SamplingParams, Verdict
from dflash_jax.tree import Tree

# Runs under `jit`, and returns a pytree of arrays whose first axis is the batch.
type Observer = Callable[[Tree, Choices, Verdict], Any]

# The number of rounds is not known beforehand, so they are scanned a few at a time.
_ROUNDS_A_SCAN = 4
# Their KV is beside the engine's pool, not in it.
_MOST_TOGETHER = 8


class _Programs:
    """One engine's. Shared ones would outlive it, and keep whatever a rule or drafter read when it was first traced."""

    def __init__(self, accept_rule: AcceptRule) -> None:
        self.prefill = jax.jit(functools.partial(decoding.prefill), static_argnums=3, donate_argnums=2)
        self.scan = jax.jit(functools.partial(_scan, accept_rule), static_argnums=(3, 4), donate_argnums=2)


_programs = weakref.WeakKeyDictionary[Engine, _Programs]()


def checked_requests(
    engine: Engine, prompts: Sequence[Any], params: Params, negatives: Negatives, options: Mapping[str, Any]
) -> list[Request]:
    """As `engine` would make them, but not submitted."""
    return engine._requests(prompts, params, negatives, functools.partial(engine._intake.prepare, **options))


def fixed_nodes(engine: Engine) -> int | None:
    """Its node count, or else the drafter's own choice, since "auto" may not draft at all."""
    return None if engine.tree == "auto" else engine.tree


def has_drafts(engine: Engine) -> bool:
    """Whether a tree of `fixed_nodes` holds more than its anchor."""
    models = engine.target, engine.drafter.prepare(engine.target)
    sizes: dict[str, Any] = {"max_context": engine.limits.max_context, "page_size": engine.limits.page_size}
    state = DecodeState.create(*models, [[0]], SamplingParams(max_new_tokens=1), **sizes)
    tree = jax.eval_shape(functools.partial(decoding.propose, nodes=fixed_nodes(engine)), *models, state)
    return tree.tokens.shape[1] > 1


def watch(engine: Engine, requests: Sequence[Request], nodes: int | None, observer: Observer) -> Iterator[Any]:
    """Runs each request to its end, and yields the observer's arrays for it, with its rounds as their first axis."""
    if any(request.grammar for request in requests):
        raise ValueError("json_schema and regex cannot be traced: the host makes their masks, between rounds")
    target, drafter = engine.target, engine.drafter.prepare(engine.target)
    programs = _programs.setdefault(engine, _Programs(engine.accept_rule))
    for group in itertools.batched(requests, min(engine.limits.max_batch, _MOST_TOGETHER)):
        state, scans = _start(engine, programs, drafter, group), list[Any]()
        while not scans or any(request.running for request in group):
            state, (verdicts, seen) = programs.scan(target, drafter, state, nodes, observer)
            scans.append(jax.device_get(seen))
            for index in range(_ROUNDS_A_SCAN):
                _record(group, _at(jax.device_get(verdicts), index))
        rounds = jax.tree.map(lambda *parts: np.concatenate(parts), *scans)
        for row, request in enumerate(group):
            if request.error:
                raise RuntimeError(f"prompts[{requests.index(request)}] failed: {request.error}")
            yield _at(rounds, np.s_[: len(request.accept_lengths), row])


def _start(engine: Engine, programs: _Programs, drafter: Drafter, requests: Sequence[Request]) -> DecodeState:
    """The state after prefill."""
    target, page_size = engine.target, engine.limits.page_size
    longest = max(len(ids) + request.budget for request in requests for ids in request.branches)
    inputs: dict[str, Any] = {
        "prompts": [request.prompt for request in requests],
        "params": [request.params for request in requests],
        "negative_prompts": [request.negative for request in requests],
        # Whole pages, so that other prompts can reuse the programs.
        "max_context": min(longest + -longest % page_size, target.max_context),
        "page_size": page_size,
    }
    state = DecodeState.create(target, drafter, **inputs, **engine.sampler_options)
    chunk = engine.limits.chunk_bucket(len(requests) * state.branches, longest)
    while state.unread.any():
        state, verdict = programs.prefill(target, drafter, state, chunk)
        _record(requests, jax.device_get(verdict))
    return state


def _scan(
    accept_rule: AcceptRule, target: Target, drafter: Drafter, state: DecodeState, nodes: int | None, observer: Observer
) -> tuple[DecodeState, tuple[Verdict, Any]]:
    def one_round(state: DecodeState, _: None) -> tuple[DecodeState, tuple[Verdict, Any]]:
        given: list[Choices] = []

        # Only the rule is shown the target's choices.
        def watched_rule(tree: Tree, choices: Choices) -> Any:
            given.append(choices)
            return accept_rule(tree, choices)

        tree = decoding.propose(target, drafter, state, nodes)
        state, verdict = decoding.verify(target, drafter, state, tree, watched_rule)
        return state, (verdict, observer(tree, given[0], verdict))

    return lax.scan(one_round, state, length=_ROUNDS_A_SCAN)


def _record(requests: Sequence[Request], verdict: Verdict) -> None:
    """A request finds its own stop strings."""
    for row, request in enumerate(requests):
        if request.running:
            count = int(verdict.counts[row])
            tokens, logprobs = verdict.tokens[row, :count].tolist(), verdict.logprobs[row, :count].tolist()
            request.record(tokens, logprobs, [count], int(verdict.status[row]))


def _at(arrays: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], arrays)
