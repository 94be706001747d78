"""The round: propose a draft, run the target once over it, commit what was accepted."""

import jax.numpy as jnp
from jax import Array, lax

from dflash_jax import checks
from dflash_jax.decoding.state import DecodeState
from dflash_jax.drafters import Committed, Drafter, History
from dflash_jax.models import Pending, Target
from dflash_jax.sampling import AcceptRule, Status, Verdict, accept_equal, judge
from dflash_jax.tree import Tree, pick


def prefill(target: Target, drafter: Drafter, state: DecodeState, chunk: int) -> tuple[DecodeState, Verdict]:
    """Commits up to `chunk` more tokens of each prompt. A row that reaches its prompt's end emits its first token."""
    counts = jnp.minimum(state.unread, chunk)
    tokens = pick(state.tokens, state.table.next_positions(chunk))
    pending = target.forward(state.caches.target, state.table, tokens, counts, taps=drafter.taps)

    last = jnp.maximum(counts - 1, 0)[:, None]
    budgets = jnp.where((counts > 0) & (counts == state.unread), state.settings.max_new_tokens, 0)
    anchor = Tree(pick(tokens, last), jnp.zeros_like(last))
    logits = target.logits(pick(pending.hidden, last[..., None]))
    verdict = judge(logits, anchor, state.prompt_lengths - 1, budgets, state.settings)
    # This also puts the write after every read of the pool. Otherwise XLA copies the pool to be safe.
    counts = jnp.where(verdict.status == Status.ERROR, 0, counts)
    return _commit(target, drafter, state, pending, verdict, counts, path=None), verdict


def propose(target: Target, drafter: Drafter, state: DecodeState, nodes: int | None = None) -> Tree:
    """The drafter's tree, or its first `nodes` nodes."""
    history = History(state.tokens, state.table, state.budgets)
    tree = drafter.propose(state.caches.drafter, target, history)
    batch, offered = len(state.tokens), tree.tokens.shape[-1]
    if tree.tokens.shape != (batch, offered) or tree.parents.shape not in ((batch, offered), (1, offered)):
        raise ValueError(
            f"the drafter gave tokens {tree.tokens.shape} and parents {tree.parents.shape} for {batch} rows"
        )
    nodes = offered if nodes is None else checks.integer("tree, a node count for this drafter,", nodes, 1, offered)

    # Whatever the drafter returned becomes a well-formed tree, so that its bugs cannot reach the text.
    index = jnp.arange(nodes)
    tokens = jnp.clip(tree.tokens[:, :nodes].astype(jnp.int32), 0, len(target.embedding) - 1)
    parents = jnp.clip(tree.parents[:, :nodes].astype(jnp.int32), 0, jnp.maximum(index - 1, 0))
    return Tree(jnp.where(index == 0, history.anchor[:, None], tokens), parents)


def verify(
    target: Target, drafter: Drafter, state: DecodeState, tree: Tree, accept_rule: AcceptRule = accept_equal
) -> tuple[DecodeState, Verdict]:
    """Runs the target over `tree`, and commits the accepted path. Finished rows stay as they are."""
    counts = jnp.where(state.budgets > 0, tree.tokens.shape[1], 0)
    pending = target.forward(
        state.caches.target, state.table, tree.tokens, counts, ancestors=tree.ancestors(), taps=drafter.taps
    )
    logits = target.logits(pending.hidden)
    verdict = judge(logits, tree, state.table.lengths, state.budgets, state.settings, accept_rule)
    return _commit(target, drafter, state, pending, verdict, verdict.counts, verdict.path), verdict


def step(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    nodes: int | None = None,
    accept_rule: AcceptRule = accept_equal,
) -> tuple[DecodeState, Verdict]:
    """One round."""
    return verify(target, drafter, state, propose(target, drafter, state, nodes), accept_rule)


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


def _commit(
    target: Target,
    drafter: Drafter,
    state: DecodeState,
    pending: Pending,
    verdict: Verdict,
    counts: Array,
    path: Array | None,
) -> DecodeState:
    """Appends the verdict's tokens to the text, and `counts` pending rows to both caches."""
    batch, max_context = state.tokens.shape
    index = jnp.arange(verdict.tokens.shape[1])
    start = (state.prompt_lengths + state.generated)[:, None]
    slots = jnp.where(index < verdict.counts[:, None], start + index, max_context)
    tokens = state.tokens.at[jnp.arange(batch)[:, None], slots].set(verdict.tokens, mode="drop")

    taps = pending.taps if path is None else pick(pending.taps, path[..., None])
    next_tokens = pick(tokens, state.table.next_positions(taps.shape[1]) + 1)
    caches = state.caches.replace(
        target=target.commit(state.caches.target, state.table, pending, counts, path),
        drafter=drafter.observe(state.caches.drafter, Committed(taps, next_tokens, counts, state.table)),
    )
    return state.replace(
        tokens=tokens,
        generated=state.generated + verdict.counts,
        status=jnp.where(state.running, verdict.status, state.status),
        table=state.table.advance(counts),
        caches=caches,
    )
