"""The engine's compiled programs. Those that change the state donate it, and give the host one small report."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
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
from pallas_kernels.backend import on_gpu

# A dispatch costs the host about a millisecond, in which a GPU reads this many bytes of weights.
_BYTES_PER_DISPATCH = 2**31
_LONGEST_BURST = 3


class Stage(NamedTuple):
    """A grammar needs each draft on the host: "propose" gives the first, and each "verify" the next."""

    name: Literal["prefill", "rounds", "propose", "verify"]
    chunk: int = 0


class Programs:
    def __init__(self, target: Target, drafter: Drafter, nodes: int | None, accept_rule: AcceptRule) -> None:
        self.target, self.drafter = target, drafter
        self._nodes, self._accept_rule = nodes, accept_rule
        self._propose = functools.partial(decoding.propose, nodes=nodes)
        self._compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}
        # Rounds in one dispatch: a small model would otherwise wait for the host.
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(target))
        self.burst = min(-(-_BYTES_PER_DISPATCH // weight_bytes), _LONGEST_BURST) if on_gpu() else 1

    def draft_shape(self, state: DecodeState) -> Tree:
        """Raises for a drafter or node count that cannot work, without compiling."""
        return jax.eval_shape(self._propose, self.target, self.drafter, state)

    def compile(self, state: DecodeState, chunks: Iterable[int], grammar: bool) -> float:
        """Readies the rounds, and prefill at each chunk size, side by side. Returns the seconds that took."""
        started = time.perf_counter()
        stages = [Stage("prefill", chunk) for chunk in chunks]
        stages += [Stage("propose"), Stage("verify")] if grammar else [Stage("rounds")]
        if not (missing := [stage for stage in stages if _key(state, stage) not in self._compiled]):
            return 0.0
        with ThreadPoolExecutor() as pool:
            compiling = {_key(state, stage): pool.submit(self._lower(state, stage).compile) for stage in missing}
            self._compiled |= {key: future.result() for key, future in compiling.items()}
        return time.perf_counter() - started

    def run(self, stage: Stage, state: DecodeState, *inputs: Any) -> Any:
        return self._compiled[_key(state, stage)](self.target, self.drafter, state, *inputs)

    def _lower(self, state: DecodeState, stage: Stage) -> jax.stages.Lowered:
        def prefill(target: Target, drafter: Drafter, state: DecodeState, mask: Array) -> tuple[DecodeState, Array]:
            return _reported(*decoding.prefill(target, drafter, state, stage.chunk, mask))

        def verify(
            target: Target, drafter: Drafter, state: DecodeState, tree: Tree, mask: Array
        ) -> tuple[DecodeState, Array, Tree]:
            state, report = _reported(*decoding.verify(target, drafter, state, tree, self._accept_rule, mask))
            return state, report, self._propose(target, drafter, state)

        def rounds(target: Target, drafter: Drafter, state: DecodeState) -> tuple[DecodeState, Array]:
            def step(state: DecodeState, _: None) -> tuple[DecodeState, Array]:
                return _reported(*decoding.step(target, drafter, state, self._nodes, self._accept_rule))

            return lax.scan(step, state, length=self.burst)

        def lower(function: Callable[..., Any], *inputs: Any) -> jax.stages.Lowered:
            donated = () if stage.name == "propose" else 2
            return jax.jit(function, donate_argnums=donated).lower(self.target, self.drafter, state, *inputs)

        batch, words = state.sampler.settings.allowed.shape
        match stage.name:
            case "prefill":
                return lower(prefill, jax.ShapeDtypeStruct((batch, words), jnp.int32))
            case "verify":
                tree = self.draft_shape(state)
                return lower(verify, tree, jax.ShapeDtypeStruct((*tree.tokens.shape, words), jnp.int32))
        return lower(rounds if stage.name == "rounds" else self._propose)


def _key(state: DecodeState, stage: Stage) -> tuple[Any, ...]:
    return stage, len(state.sampler.tokens), state.branches, state.shortlist and len(state.shortlist.ids)


def _reported(state: DecodeState, verdict: Verdict) -> tuple[DecodeState, Array]:
    """One array, because each transfer costs the host more than its bytes do."""
    logprobs = lax.bitcast_convert_type(verdict.logprobs, jnp.int32)
    return state, jnp.column_stack([verdict.counts, verdict.status, verdict.tokens, logprobs])


def read_report(report: Array) -> Iterator[tuple[int, list[int], list[float], Status]]:
    """The row, its new tokens, their logprobs and its status, for each round in which something happened to a row."""
    rounds = np.asarray(report).reshape(-1, *report.shape[-2:])
    end = 1 + rounds.shape[-1] // 2
    for rows, logprobs in zip(rounds[..., :end].tolist(), rounds[..., end:].view(np.float32).tolist(), strict=True):
        for row, (count, status, *tokens) in enumerate(rows):
            if count or status != Status.RUNNING:
                yield row, tokens[:count], logprobs[row][:count], Status(status)
