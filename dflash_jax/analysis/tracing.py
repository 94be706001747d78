"""What was drafted, chosen and accepted in each round, as arrays."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int32

from dflash_jax.analysis.spelling import spell
from dflash_jax.analysis.watching import checked_requests, fixed_nodes, watch
from dflash_jax.engine import Engine
from dflash_jax.engine.intake import Negatives, Params, Prompt
from dflash_jax.engine.text import Conversation
from dflash_jax.sampling import Choices, Verdict
from dflash_jax.tree import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """One prompt's rounds. Node 0 of each is its anchor, the last token that was emitted before it.

    Attributes:
        tokens: The draft's.
        parents: Each node's. The anchor is its own.
        choices: The token that the target draws after each node.
        path: Its first `counts` entries are the accepted nodes, from the anchor. The rest are 0.
        counts: Tokens emitted: the path's drafts, and one more.
        token_ids: The output, which starts with prefill's token.
        spellings: The text of each id in these arrays, or its digits if the model has no tokenizer.
    """

    tokens: Int32[np.ndarray, "rounds nodes"]
    parents: Int32[np.ndarray, "rounds nodes"]
    choices: Int32[np.ndarray, "rounds nodes"]
    path: Int32[np.ndarray, "rounds nodes"]
    counts: Int32[np.ndarray, " rounds"]
    token_ids: list[int]
    spellings: dict[int, str] = dataclasses.field(repr=False)

    @property
    def accepted(self) -> Bool[np.ndarray, "rounds nodes"]:
        """Whether each node is on its round's path."""
        return (self.path[:, None] == np.arange(self.path.shape[1])[:, None]).any(axis=-1)


def trace(
    engine: Engine,
    prompts: Sequence[Prompt | Conversation],
    params: Params = None,
    *,
    nodes: int | None = None,
    negative_prompts: Negatives = None,
    **options: Any,
) -> list[Trace]:
    """Generates with the engine's drafter and accept rule, and returns each prompt's rounds.

    Args:
        engine: Lends its models. The KV is on the device, outside its pool.
        prompts: Raw texts, id lists or conversations.
        params: One for all, or one each, without a grammar. None takes the model's own.
        nodes: In each tree. The default is the engine's `tree`, and for "auto" the drafter's own choice.
        negative_prompts: For guidance: one for each prompt.
        **options: For the chat template.
    """
    requests = checked_requests(engine, prompts, params, negative_prompts, options)
    nodes, traces = fixed_nodes(engine) if nodes is None else nodes, []
    for request, (tokens, parents, choices, path) in zip(requests, watch(engine, requests, nodes, _keep), strict=True):
        counts = np.array(request.accept_lengths, np.int32)
        path = path * (np.arange(path.shape[1]) < counts[:, None])
        spellings = spell(engine.tokenizer, {*tokens.flat, *choices.flat, *request.output}, request.prompt)
        traces.append(Trace(tokens, parents, choices, path, counts, request.output, spellings))
    return traces


def _keep(tree: Tree, choices: Choices, verdict: Verdict) -> tuple[Array, ...]:
    return tree.tokens, jnp.broadcast_to(tree.parents, tree.tokens.shape), choices.tokens, verdict.path
