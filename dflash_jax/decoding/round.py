"""The round: propose a draft, run the target once over it, commit what was accepted."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Int32

from dflash_jax import checks, sampling
from dflash_jax.attention import PageTable
from dflash_jax.decoding.state import DecodeState
from dflash_jax.drafters import Committed, Drafter, History
from dflash_jax.models import Pending, Target, is_stateful
from dflash_jax.sampling import AcceptRule, Verdict, accept_equal
from dflash_jax.tree import Tree, pick
from pallas_kernels.best_first import MAX_NODES


class TappedVerdict(Verdict):
    committed: Committed


def prefill(
    target: Target, drafter: Drafter, state: DecodeState, chunk: int, mask: Int32[Array, "batch words"] | None = None
) -> tuple[DecodeState, Verdict]:
    """Commits up to `chunk` more tokens of each prompt. A row that reaches its prompt's end emits its first token."""
    sampler, unread, chunk = state.sampler, state.unread, checks.integer("chunk", chunk, 1)
    ending, fresh = (unread <= chunk).all(axis=0), sampler.generated == 0
    # The first token needs both branches' last states, so the shorter branch keeps a token back until then.
    counts = jnp.clip(unread - (fresh & ~ending), 0, chunk).ravel()
    texts = sampler.tokens if state.negatives is None else jnp.concatenate([sampler.tokens, state.negatives.tokens])
    tokens = pick(texts, state.table.next_positions(chunk))
    pending = target.forward(state.caches.target, state.table, tokens, counts, taps=(*drafter.taps, *state.taps))

    logits = _logits(target, state, pick(pending.hidden, jnp.maximum(counts - 1, 0)[:, None, None]))
    sampler, verdict = sampling.sample(logits[:, 0], sampler, mask=mask, active=fresh & ending)
    # Unless the write depends on every read of the pool, XLA copies the pool to be safe.
    counts = jnp.minimum(counts, counts + jnp.tile(verdict.counts, state.branches))
    return _commit(target, drafter, state.replace(sampler=sampler), pending, counts, None, verdict)


def offer(target: Target, drafter: Drafter, history: History, cache: Any) -> Tree:
    """The drafter's proposal as it stands, with its shapes checked."""
    if not isinstance(tree := drafter.propose(cache, target, history), Tree):
        raise ValueError(f"{type(drafter).__name__}.propose must return a dflash_jax.Tree, not {tree!r:.60}")
    batch, offered, vocab_size = len(history.tokens), tree.tokens.shape[-1], len(target.embedding)
    if tree.tokens.shape != (batch, offered) or tree.parents.shape not in ((batch, offered), (1, offered)):
        raise ValueError(
            f"the drafter gave tokens {tree.tokens.shape} and parents {tree.parents.shape} for {batch} rows"
        )
    if tree.probs is not None and tree.probs.shape != (shape := (batch, offered, vocab_size)):
        raise ValueError(f"the drafter gave probs of shape {tree.probs.shape}, not {shape}")
    return tree


def propose(target: Target, drafter: Drafter, state: DecodeState, nodes: int | None = None) -> Tree:
    """A tree of `nodes` nodes, or the drafter's own choice: for DFlash, its whole block as a chain.

    For a target that verifies only chains, it is that tree's first branch.
    """
    history = state.history(nodes if nodes is None else checks.integer("tree, a node count,", nodes, 1, MAX_NODES))
    tree = offer(target, Drafter() if nodes == 1 else drafter, history, state.caches.drafter)
    offered = tree.tokens.shape[1]
    nodes = offered if nodes is None else nodes
    if nodes > offered:
        raise ValueError(f"tree={nodes} asks for more nodes than the {offered} that this drafter proposes")

    # Whatever the drafter returned becomes a well-formed tree, so that its bugs cannot reach the text.
    index = jnp.arange(nodes)
    tokens = jnp.clip(tree.tokens[:, :nodes].astype(jnp.int32), 0, len(target.embedding) - 1)
    parents = jnp.clip(tree.parents[:, :nodes].astype(jnp.int32), 0, jnp.maximum(index - 1, 0))
    probs = None if tree.probs is None else tree.probs[:, :nodes]
    tree = Tree(jnp.where(index == 0, history.anchor[:, None], tokens), parents, probs)
    return tree.first_branch() if is_stateful(target) else tree


def verify(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    tree: Tree,
    accept_rule: AcceptRule = accept_equal,
    mask: Int32[Array, "batch nodes words"] | None = None,
) -> tuple[DecodeState, Verdict]:
    """Runs the target over `tree`, and commits the accepted path. Finished rows stay as they are."""
    return settle(target, drafter, state, tree, forward(target, drafter, state, tree), accept_rule, mask)


def forward(target: Target, drafter: Drafter, state: DecodeState, tree: Tree) -> Pending:
    """The first half of `verify`, which needs no mask and changes nothing."""
    counts = state.for_branches(jnp.where(state.budgets > 0, tree.tokens.shape[1], 0))
    tokens, ancestors = _both(state, tree.tokens), _both(state, tree.ancestors())
    taps = (*drafter.taps, *state.taps)
    return target.forward(state.caches.target, state.table, tokens, counts, ancestors=ancestors, taps=taps)


def settle(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    tree: Tree,
    pending: Pending,
    accept_rule: AcceptRule,
    mask: Int32[Array, "batch nodes words"] | None,
) -> tuple[DecodeState, Verdict]:
    """The second half of `verify`."""
    logits = _logits(target, state, pending.hidden)
    sampler, verdict = sampling.verify(logits, tree, state.sampler, accept_rule, mask=mask, active=state.budgets > 0)
    counts, path = state.for_branches(verdict.counts), _both(state, verdict.path)
    return _commit(target, drafter, state.replace(sampler=sampler), pending, counts, path, verdict)


def step(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    nodes: int | None = None,
    accept_rule: AcceptRule = accept_equal,
) -> tuple[DecodeState, Verdict]:
    """One round."""
    return verify(target, drafter, state, propose(target, drafter, state, nodes), accept_rule)


def steps(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    count: int,
    nodes: int | None = None,
    accept_rule: AcceptRule = accept_equal,
) -> tuple[DecodeState, Verdict]:
    """`count` rounds, and their verdicts stacked. If they are plain, the drafter observes them all at the end."""
    return summarised_steps(target, drafter, state, count, nodes, accept_rule, lambda verdict: verdict)


def summarised_steps[Summary](
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    count: int,
    nodes: int | None,
    accept_rule: AcceptRule,
    summarise: Callable[[Verdict], Summary],
) -> tuple[DecodeState, Summary]:
    """`steps`, but it stacks a summary of each verdict."""

    def one(drafter: Drafter, state: DecodeState) -> tuple[DecodeState, Summary]:
        state, verdict = step(target, drafter, state, nodes, accept_rule)
        return state, summarise(verdict)

    if checks.integer("count", count, 1) == 1 or nodes != 1:
        return lax.scan(lambda state, _: one(drafter, state), state, length=count)

    def with_cache(state: DecodeState, cache: Any) -> DecodeState:
        return state.replace(caches=state.caches.replace(drafter=cache))

    def plain(state: DecodeState, _: None) -> tuple[DecodeState, tuple[Summary, Array]]:
        state, summary = one(_Recorder(drafter.taps), state)
        return with_cache(state, None), (summary, state.caches.drafter)

    after, (summaries, taps) = lax.scan(plain, with_cache(state, None), length=count)
    table = state.positive_table
    committed = _committed(after, table, taps[:, :, 0].swapaxes(0, 1), after.positive_table.lengths - table.lengths)
    return with_cache(after, drafter.observe(state.caches.drafter, committed)), summaries


def run(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    nodes: int | None = None,
    accept_rule: AcceptRule = accept_equal,
    chunk: int = 128,
) -> DecodeState:
    """Whatever prefill is left, then rounds until every row has finished."""
    state = lax.while_loop(lambda s: s.unread.any(), lambda s: prefill(target, drafter, s, chunk)[0], state)
    return lax.while_loop(lambda s: s.budgets.any(), lambda s: step(target, drafter, s, nodes, accept_rule)[0], state)


class _Recorder(Drafter):
    """Its cache is the taps that it last observed."""

    layers: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.layers

    def observe(self, cache: None, committed: Committed) -> Array:
        return committed.taps


def _both(state: DecodeState, rows: Array) -> Array:
    return jnp.concatenate([rows] * state.branches)


def _logits(target: Target, state: DecodeState, hidden: Array) -> Array:
    """One set for each row, from its sequences' last states."""
    logits = target.logits(hidden) if state.shortlist is None else target.logits(hidden, state.shortlist.head)
    if state.negatives is not None:
        positive, negative = jnp.split(logits, 2)
        logits = sampling.guide(positive, negative, state.sampler.settings.guidance_scale)
    return logits if state.shortlist is None else state.shortlist.spread(logits)


def _committed(state: DecodeState, table: PageTable, taps: Array, counts: Array) -> Committed:
    """The rows that follow `table`, whose next tokens `state` has emitted."""
    return Committed(taps, pick(state.sampler.tokens, table.next_positions(taps.shape[1]) + 1), counts, table)


def _commit(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    pending: Pending,
    counts: Array,
    path: Array | None,
    verdict: Verdict,
) -> tuple[DecodeState, Verdict]:
    """Appends `counts` pending rows to both caches. The drafter and the taps see only the positive branch."""
    batch = len(state.sampler.tokens)

    def committed(taps: Array) -> Committed:
        taps = taps if path is None else pick(taps, path[..., None])
        return _committed(state, state.positive_table, taps[:batch], counts[:batch])

    observed = pending.taps
    if state.taps:
        observed, tapped = jnp.split(observed, [len(drafter.taps) * pending.hidden.shape[-1]], axis=-1)
        verdict = TappedVerdict(**vars(verdict), committed=committed(tapped))
    caches = state.caches.replace(
        target=target.commit(state.caches.target, state.table, pending, counts, path),
        drafter=drafter.observe(state.caches.drafter, committed(observed)),
    )
    return state.replace(table=state.table.advance(counts), caches=caches), verdict
