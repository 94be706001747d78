"""The engine's compiled programs. Those that change the state donate it, and give the host one small report."""

import functools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int32

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState, TappedVerdict
from dflash_jax.decoding import round as halves
from dflash_jax.drafters import Drafter
from dflash_jax.engine.recorder import Rows
from dflash_jax.models import Pending, Target, mesh_of
from dflash_jax.sampling import AcceptRule, Verdict
from dflash_jax.sharding import along, shardings_of
from dflash_jax.tree import Tree


class Stage(NamedTuple):
    """A grammar needs each draft on the host: "propose" gives one, and each "verify" the next of its size.

    "forward" and "settle" are the halves of a "verify". The host makes the masks during the first.
    """

    name: Literal["prefill", "join", "rounds", "propose", "verify", "forward", "settle"]
    rows: int | None  # A prefill's chunk, the sequences that join, or a tree's nodes. None is the drafter's own choice.
    rounds: int = 1
    context: int | None = None  # A prefill reads only the table's columns for this many tokens.

    @property
    def parts(self) -> list["Stage"]:
        """Every program that it takes."""
        propose, forward = Stage("propose", self.rows), Stage("forward", self.rows)
        return {"verify": [self, propose], "settle": [self, propose, forward]}.get(self.name, [self])


class Shape(NamedTuple):
    """All that a state's programs depend on."""

    size: int
    branches: int
    head_width: int | None
    taps: tuple[int, ...]

    @classmethod
    def of(cls, state: DecodeState) -> Self:
        head_width = len(state.shortlist.ids) if state.shortlist else None
        return cls(len(state.sampler.tokens), state.branches, head_width, state.taps)


# The arguments of `DecodeState.keep`.
type Seating = tuple[Array, Array]
# The state, the report, and any rows to capture.
type Result = tuple[DecodeState, Array, Rows | None]


class Programs:
    """For one pair of pools. `on_compile` is told the seconds of each wait for the compiler."""

    def __init__(
        self, target: Target, drafter: Drafter, accept_rule: AcceptRule, on_compile: Callable[[float], None]
    ) -> None:
        self.target, self.drafter, self._accept_rule, self._on_compile = target, drafter, accept_rule, on_compile
        self._compiled: dict[tuple[Stage, Shape], jax.stages.Compiled] = {}

    def has(self, stage: Stage, shape: Shape) -> bool:
        return (stage, shape) in self._compiled

    def compile(self, wanted: Iterable[tuple[Stage, DecodeState]]) -> None:
        """Readies the stages, side by side."""
        started = time.perf_counter()
        compiling: dict[tuple[Stage, Shape], Future[jax.stages.Compiled]] = {}
        with ThreadPoolExecutor() as pool:
            for stage, state in wanted:
                for each in stage.parts:
                    if (key := (each, Shape.of(state))) not in self._compiled and key not in compiling:
                        compiling[key] = pool.submit(self._lower(state, each).compile)
            self._compiled |= {key: future.result() for key, future in compiling.items()}
        if compiling:
            self._on_compile(time.perf_counter() - started)

    def run(self, stage: Stage, state: DecodeState, *inputs: Any) -> Any:
        """A join returns a state without pools or a head, which it leaves alone."""
        program = self._compiled[stage, Shape.of(state)]
        if stage.name == "join":
            return program(bare(state), *inputs)
        return program(self.target, self.drafter, state, *inputs)

    def _lower(self, state: DecodeState, stage: Stage) -> jax.stages.Lowered:
        propose = functools.partial(decoding.propose, nodes=stage.rows)

        def prefill(target: Target, drafter: Drafter, state: DecodeState, mask: Array) -> Result:
            pages, columns = state.table.pages, stage.context and stage.context // state.caches.page_size
            state = state.replace(table=state.table.replace(pages=pages[:, :columns]))
            state, verdict = decoding.prefill(target, drafter, state, stage.rows or 0, mask)
            return _reported(state.replace(table=state.table.replace(pages=pages)), verdict)

        def forward(target: Target, drafter: Drafter, state: DecodeState, seating: Seating, tree: Tree) -> Pending:
            return halves.forward(target, drafter, state.keep(*seating), tree)

        def verify(
            target: Target,
            drafter: Drafter,
            state: DecodeState,
            seating: Seating,
            tree: Tree,
            pending: Pending | None,
            mask: Array,
        ) -> tuple[DecodeState, Array, Rows | None, Tree]:
            state = state.keep(*seating)
            pending = pending or halves.forward(target, drafter, state, tree)
            state, verdict = halves.settle(target, drafter, state, tree, pending, self._accept_rule, mask)
            return *_reported(state, verdict), propose(target, drafter, state)

        def rounds(target: Target, drafter: Drafter, state: DecodeState, seating: Seating) -> Result:
            state = state.keep(*seating)
            return _reported(*decoding.steps(target, drafter, state, stage.rounds, stage.rows, self._accept_rule))

        # Left to choose, the compiler would give a mesh's programs shardings that do not fit one another.
        mesh = mesh_of(self.target)
        whole, given = along(mesh, None), (self.target, self.drafter, state)
        reporting = shardings_of(state, mesh), whole, whole

        def lower(function: Callable[..., Any], inputs: Any, outputs: Any, donated: Any = 2) -> jax.stages.Lowered:
            options = {"in_shardings": shardings_of(inputs, mesh), "out_shardings": outputs} if mesh else {}
            return jax.jit(function, donate_argnums=donated, **options).lower(*inputs)

        batch, words = state.sampler.settings.allowed.shape

        def joining(rows: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(rows) // batch * (stage.rows or 0), *rows.shape[1:]), rows.dtype)

        seating = jax.ShapeDtypeStruct((batch,), bool), jax.ShapeDtypeStruct(state.table.pages.shape, jnp.int32)
        match stage.name:
            case "prefill":
                return lower(prefill, (*given, jax.ShapeDtypeStruct((batch, words), jnp.int32)), reporting)
            case "join":
                slots, new = jax.tree.map(joining, (state.sampler.lengths, bare(state)))
                return lower(DecodeState.assign, (bare(state), slots, new), whole, donated=0)
            case "forward":
                return lower(forward, (*given, seating, jax.eval_shape(propose, *given)), whole, donated=())
            case "verify" | "settle":
                tree = jax.eval_shape(propose, *given)
                pending = jax.eval_shape(forward, *given, seating, tree) if stage.name == "settle" else None
                masks = jax.ShapeDtypeStruct((*tree.tokens.shape, words), jnp.int32)
                return lower(verify, (*given, seating, tree, pending, masks), (*reporting, whole))
            case "rounds":
                return lower(rounds, (*given, seating), reporting)
        return lower(propose, given, whole, donated=())


def bare(state: DecodeState) -> DecodeState:
    """Just the rows, without what states share."""
    return state.replace(caches=None, shortlist=None, taps=())


def _reported(state: DecodeState, verdict: Verdict) -> Result:
    """One array, because each transfer costs the host more than its bytes do."""
    logprobs = lax.bitcast_convert_type(verdict.logprobs, jnp.int32)
    report = jnp.concatenate([verdict.counts[..., None], verdict.status[..., None], verdict.tokens, logprobs], -1)
    return state, report, Rows.of(verdict.committed, len(state.taps)) if isinstance(verdict, TappedVerdict) else None


class Report:
    """What each slot emitted in a dispatch. Reading it waits for the device."""

    def __init__(self, report: Array) -> None:
        by_slot = np.asarray(report).reshape(-1, *report.shape[-2:]).swapaxes(0, 1)
        tokens, logprobs = np.split(by_slot[..., 2:], 2, axis=-1)
        self.counts: Int32[np.ndarray, "slots rounds"] = by_slot[..., 0]
        emitted = np.arange(tokens.shape[-1]) < self.counts[..., None]
        self._tokens, self._logprobs = tokens[emitted].tolist(), logprobs[emitted].view(np.float32).tolist()
        self._starts, self._counts = [0, *self.counts.sum(axis=1).cumsum().tolist()], self.counts.tolist()
        self._endings = by_slot[..., 1].max(axis=1).tolist()  # A slot ends once, and is otherwise RUNNING.

    def __getitem__(self, slot: int) -> tuple[list[int], list[float], list[int], int]:
        """Its tokens, their logprobs, each round's count and its `Status`."""
        start, end = self._starts[slot], self._starts[slot + 1]
        return self._tokens[start:end], self._logprobs[start:end], self._counts[slot], self._endings[slot]
