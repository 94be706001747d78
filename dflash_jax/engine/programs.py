"""The engine's compiled programs. Each donates the state, and returns it with one small report for the host."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState
from dflash_jax.drafters import Drafter
from dflash_jax.models import Target
from dflash_jax.sampling import AcceptRule, Status, Verdict
from pallas_kernels.backend import on_gpu

type Program = Callable[[DecodeState], tuple[DecodeState, Array]]

# A dispatch costs the host about a millisecond, in which a GPU reads this many bytes of weights.
_BYTES_PER_DISPATCH = 2**31
_LONGEST_BURST = 3


class Programs:
    def __init__(self, target: Target, drafter: Drafter, nodes: int | None, accept_rule: AcceptRule) -> None:
        self.target, self.drafter = target, drafter
        self._nodes, self._accept_rule = nodes, accept_rule
        self._compiled: dict[tuple[int, int | None], jax.stages.Compiled] = {}
        # Rounds in one dispatch: a small model would otherwise wait for the host.
        weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(target))
        self.burst = min(-(-_BYTES_PER_DISPATCH // weight_bytes), _LONGEST_BURST) if on_gpu() else 1

    def check(self, state: DecodeState) -> None:
        """Raises for a drafter or node count that cannot work, without compiling."""
        jax.eval_shape(functools.partial(decoding.propose, nodes=self._nodes), self.target, self.drafter, state)

    def compile(self, state: DecodeState, chunks: Iterable[int]) -> float:
        """Readies the rounds, and prefill at each chunk size, side by side. Returns the seconds that took."""
        batch, started = len(state.tokens), time.perf_counter()
        if not (missing := [chunk for chunk in (*chunks, None) if (batch, chunk) not in self._compiled]):
            return 0.0
        with ThreadPoolExecutor() as pool:
            compiling = {(batch, chunk): pool.submit(self._lower(state, chunk).compile) for chunk in missing}
            self._compiled |= {key: future.result() for key, future in compiling.items()}
        return time.perf_counter() - started

    def prefill(self, batch: int, chunk: int) -> Program:
        return functools.partial(self._compiled[batch, chunk], self.target, self.drafter)

    def rounds(self, batch: int) -> Program:
        return functools.partial(self._compiled[batch, None], self.target, self.drafter)

    def _lower(self, state: DecodeState, chunk: int | None) -> jax.stages.Lowered:
        def prefill(target: Target, drafter: Drafter, state: DecodeState) -> tuple[DecodeState, Array]:
            state, verdict = decoding.prefill(target, drafter, state, chunk or 0)
            return state, _report(verdict)[None]

        def rounds(target: Target, drafter: Drafter, state: DecodeState) -> tuple[DecodeState, Array]:
            def step(state: DecodeState, _: None) -> tuple[DecodeState, Array]:
                state, verdict = decoding.step(target, drafter, state, self._nodes, self._accept_rule)
                return state, _report(verdict)

            return lax.scan(step, state, length=self.burst)

        return jax.jit(prefill if chunk else rounds, donate_argnums=2).lower(self.target, self.drafter, state)


def _report(verdict: Verdict) -> Array:
    """One array, because each transfer costs the host more than its bytes do."""
    return jnp.column_stack([verdict.counts, verdict.status, verdict.tokens])


def read_report(report: Array) -> Iterator[tuple[int, list[int], Status]]:
    """The row, its new tokens and its status, for each round in which something happened to a row."""
    for rows in np.asarray(report).tolist():
        for row, (count, status, *tokens) in enumerate(rows):
            if count or status != Status.RUNNING:
                yield row, tokens[:count], Status(status)
