"""The engine's compiled programs. Those that change the state donate it, and give the host one small report."""

import functools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from dflash_jax import decoding
from dflash_jax.decoding import DecodeState, TappedVerdict
from dflash_jax.decoding import round as halves
from dflash_jax.drafters import Drafter
from dflash_jax.engine.recorder import Rows
from dflash_jax.engine.reports import Draft, report_of
from dflash_jax.engine.uploads import bundle, unbundler
from dflash_jax.models import Pending, Target, mesh_of
from dflash_jax.sampling import AcceptRule, Verdict
from dflash_jax.sharding import along, shardings_of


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

    @property
    def masked(self) -> bool:
        return self.name in ("verify", "settle")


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
    """For one pair of pools. `on_compile` is told the seconds of each wait for the compiler.

    XLA uses a program's outputs as scratch space, and the host must update each kernel whose buffer has moved since
    the last dispatch. So a grammar's round reuses its inputs' buffers, and a burst fills its report as it goes.
    """

    def __init__(
        self, target: Target, drafter: Drafter, accept_rule: AcceptRule, on_compile: Callable[[float], None]
    ) -> None:
        self.target, self.drafter, self._accept_rule, self._on_compile = target, drafter, accept_rule, on_compile
        self._compiled: dict[tuple[Stage, Shape], jax.stages.Compiled] = {}
        self._weights, self._structure = jax.tree.flatten((target, drafter))  # Once, rather than in each dispatch.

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
        if stage.name == "prefill":
            return program(self._weights, *bundle(state), *inputs)
        return program(self._weights, state, *inputs)

    def _lower(self, state: DecodeState, stage: Stage) -> jax.stages.Lowered:
        rule, unbundle = self._accept_rule, unbundler(state)

        def models(weights: list[Array]) -> tuple[Target, Drafter]:
            return jax.tree.unflatten(self._structure, weights)

        def prefill(weights: Any, state: DecodeState, vectors: Array, mask: Array) -> Result:
            state = unbundle(state, vectors)
            pages, columns = state.table.pages, stage.context and stage.context // state.caches.page_size
            state = state.replace(table=state.table.replace(pages=pages[:, :columns]))
            state, verdict = decoding.prefill(*models(weights), state, stage.rows or 0, mask)
            return state.replace(table=state.table.replace(pages=pages)), *_told(verdict, state.taps)

        def propose(weights: Any, state: DecodeState, report: Array | None = None) -> Draft:
            return Draft.of(decoding.propose(*models(weights), state, stage.rows), report)

        def forward(weights: Any, state: DecodeState, seating: Seating, draft: Draft) -> Pending:
            return halves.forward(*models(weights), state.keep(*seating), draft.tree())

        def verify(
            weights: Any, state: DecodeState, seating: Seating, draft: Draft, pending: Pending | None, mask: Array
        ) -> tuple[DecodeState, Draft, Rows | None]:
            state, tree = _seated(state, seating), draft.tree()
            pending = pending or halves.forward(*models(weights), state, tree)
            state, verdict = halves.settle(*models(weights), state, tree, pending, rule, mask)
            report, rows = _told(verdict, state.taps)
            return state, propose(weights, state, report), rows

        def rounds(weights: Any, state: DecodeState, seating: Seating) -> Result:
            state, tell = _seated(state, seating), functools.partial(_told, taps=state.taps)
            state, told = halves.summarised_steps(*models(weights), state, stage.rounds, stage.rows, rule, tell)
            return state, *told

        # Left to choose, the compiler would give a mesh's programs shardings that do not fit one another.
        mesh = mesh_of(self.target)
        whole, given = along(mesh, None), (self._weights, state)
        reporting = shardings_of(state, mesh), whole, whole

        def lower(function: Callable[..., Any], inputs: Any, outputs: Any, donated: Any = 1) -> jax.stages.Lowered:
            options = {"in_shardings": shardings_of(inputs, mesh), "out_shardings": outputs} if mesh else {}
            return jax.jit(function, donate_argnums=donated, **options).lower(*inputs)

        batch, words = state.sampler.settings.allowed.shape

        def joining(rows: Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(rows) // batch * (stage.rows or 0), *rows.shape[1:]), rows.dtype)

        seating = jax.ShapeDtypeStruct((batch,), bool), jax.ShapeDtypeStruct(state.table.pages.shape, jnp.int32)
        match stage.name:
            case "prefill":
                mask = jax.ShapeDtypeStruct((batch, words), jnp.int32)
                return lower(prefill, (self._weights, *bundle(state), mask), reporting)
            case "join":
                slots, new = jax.tree.map(joining, (state.sampler.lengths, bare(state)))
                return lower(DecodeState.assign, (bare(state), slots, new), whole, donated=0)
            case "forward":
                return lower(forward, (*given, seating, jax.eval_shape(propose, *given)), whole, donated=())
            case "verify" | "settle":
                draft = jax.eval_shape(propose, *given)
                pending = jax.eval_shape(forward, *given, seating, draft) if stage.name == "settle" else None
                masks = jax.ShapeDtypeStruct((*jax.eval_shape(Draft.tree, draft).tokens.shape, words), jnp.int32)
                return lower(verify, (*given, seating, draft, pending, masks), reporting, donated=(1, 3))
            case "rounds":
                return lower(rounds, (*given, seating), reporting)
        return lower(propose, given, whole, donated=())


def bare(state: DecodeState) -> DecodeState:
    """Just the rows, without what states share."""
    return state.replace(caches=None, shortlist=None, taps=())


def _seated(state: DecodeState, seating: Seating) -> DecodeState:
    """JAX would drop the old pages as unused, and the new ones could not take their buffer."""
    kept, pages = seating
    return state.keep(kept, lax.optimization_barrier((pages, state.table.pages))[0])


def _told(verdict: Verdict, taps: tuple[int, ...]) -> tuple[Array, Rows | None]:
    return report_of(verdict), Rows.of(verdict.committed, len(taps)) if isinstance(verdict, TappedVerdict) else None
