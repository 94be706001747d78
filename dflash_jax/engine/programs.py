"""The engine's compiled programs. Those that change the state donate it, and give the host one small report."""

import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target
from dflash_jax.sampling import AcceptRule, Status, Verdict
from dflash_jax.tree import Tree


class Stage(NamedTuple):
    """A grammar needs each draft on the host: "propose" gives one, and each "verify" the next of its size."""

    name: Literal["prefill", "rounds", "propose", "verify"]
    rows: int | None  # For each sequence: a prefill's chunk, or a tree's nodes. None is the drafter's own choice.
    rounds: int = 1


class Programs:
    def __init__(self, target: Target, drafter: Drafter, accept_rule: AcceptRule) -> None:
        self.target, self.drafter, self._accept_rule = target, drafter, accept_rule
        self._compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}

    def compile(self, state: DecodeState, stages: list[Stage]) -> float:
        """Readies the stages, side by side. Returns the seconds that took."""
        started = time.perf_counter()
        stages = stages + [Stage("propose", stage.rows) for stage in stages if stage.name == "verify"]
        if not (missing := [stage for stage in stages if _key(state, stage) not in self._compiled]):
            return 0.0
        with ThreadPoolExecutor() as pool:
            compiling = {_key(state, stage): pool.submit(self._lower(state, stage).compile) for stage in missing}
            self._compiled |= {key: future.result() for key, future in compiling.items()}
        return time.perf_counter() - started

    def run(self, stage: Stage, state: DecodeState, *inputs: Any) -> Any:
        return self._compiled[_key(state, stage)](self.target, self.drafter, state, *inputs)

    def _lower(self, state: DecodeState, stage: Stage) -> jax.stages.Lowered:
        propose = functools.partial(decoding.propose, nodes=stage.rows)

        def prefill(target: Target, drafter: Drafter, state: DecodeState, mask: Array) -> tuple[DecodeState, Array]:
            return _reported(*decoding.prefill(target, drafter, state, stage.rows or 0, mask))

        def verify(
            target: Target, drafter: Drafter, state: DecodeState, tree: Tree, mask: Array
        ) -> tuple[DecodeState, Array, Tree]:
            state, report = _reported(*decoding.verify(target, drafter, state, tree, self._accept_rule, mask))
            return state, report, propose(target, drafter, state)

        def rounds(target: Target, drafter: Drafter, state: DecodeState) -> tuple[DecodeState, Array]:
            state, verdicts = decoding.steps(target, drafter, state, stage.rounds, stage.rows, self._accept_rule)
            return _reported(state, verdicts)

        def lower(function: Callable[..., Any], *inputs: Any) -> jax.stages.Lowered:
            donated = () if stage.name == "propose" else 2
            return jax.jit(function, donate_argnums=donated).lower(self.target, self.drafter, state, *inputs)

        batch, words = state.sampler.settings.allowed.shape
        match stage.name:
            case "prefill":
                return lower(prefill, jax.ShapeDtypeStruct((batch, words), jnp.int32))
            case "verify":
                tree = jax.eval_shape(propose, self.target, self.drafter, state)
                return lower(verify, tree, jax.ShapeDtypeStruct((*tree.tokens.shape, words), jnp.int32))
        return lower(rounds if stage.name == "rounds" else propose)


def _key(state: DecodeState, stage: Stage) -> tuple[Any, ...]:
    return stage, len(state.sampler.tokens), state.branches, state.shortlist and len(state.shortlist.ids)


def _reported(state: DecodeState, verdict: Verdict) -> tuple[DecodeState, Array]:
    """One array, because each transfer costs the host more than its bytes do."""
    logprobs = lax.bitcast_convert_type(verdict.logprobs, jnp.int32)
    return state, jnp.concatenate([verdict.counts[..., None], verdict.status[..., None], verdict.tokens, logprobs], -1)


class Emitted(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    status: Status


def read_report(report: Array) -> Iterator[list[Emitted]]:
    """For each round, what each row emitted."""
    rounds = np.asarray(report).reshape(-1, *report.shape[-2:])
    end = 1 + rounds.shape[-1] // 2
    for rows, logprobs in zip(rounds[..., :end].tolist(), rounds[..., end:].view(np.float32).tolist(), strict=True):
        yield [
            Emitted(tokens[:count], each[:count], Status(status))
            for (count, status, *tokens), each in zip(rows, logprobs, strict=True)
        ]
