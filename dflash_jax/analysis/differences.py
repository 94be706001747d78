"""Where an output first leaves plain decoding's, and by what margin."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from dflash_jax.analysis.margins import shortfalls
from dflash_jax.analysis.spelling import spell
from dflash_jax.attention import PAGE_SIZE, PageTable
from dflash_jax.decoding import Caches
from dflash_jax.drafters import Drafter
from dflash_jax.engine import Engine, Request
from dflash_jax.models import Target
from dflash_jax.sampling import Choices, SamplerState, guide
from dflash_jax.sampling.state import padded
from dflash_jax.tree import Tree, pick


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first in an output. After it the two texts have different contexts, so they are compared no further.

    Attributes:
        prompt: Its index.
        position: In the output, from 0.
        expected: Plain decoding's token.
        found: The other.
        spellings: The text of those two.
        margin: How far the target's scores, in logits, are from a tie between the two, or from a filter's cut that
            would decide between them. It comes from one more pass of the target over the text that they share.
    """

    prompt: int
    position: int
    expected: int
    found: int
    spellings: tuple[str, str]
    margin: float

    def __str__(self) -> str:
        expected, found = self.spellings
        return (
            f"prompts[{self.prompt}], output token {self.position}: {found!r} where plain decoding has {expected!r}, "
            f"margin {self.margin:.2g}"
        )


def first_differences(
    engine: Engine, requests: Sequence[Request], plain: Sequence[list[int]], outputs: Sequence[list[int]]
) -> list[Difference]:
    """One for each request whose output is not its plain one."""
    found = []
    for index, (request, expected, output) in enumerate(zip(requests, plain, outputs, strict=True)):
        if expected == output:
            continue
        position = next((at for at, (a, b) in enumerate(zip(expected, output, strict=False)) if a != b), None)
        if position is None:
            raise RuntimeError(f"prompts[{index}] gave the same tokens, but {len(output)} and not {len(expected)}")
        ours, theirs = expected[position], output[position]
        margins = shortfalls(*_scores(engine, request, expected[:position]), request.params, [ours, theirs])
        texts = spell(engine.tokenizer, (ours, theirs), request.prompt)
        found.append(Difference(index, position, ours, theirs, (texts[ours], texts[theirs]), max(margins)))
    return found


def tokens_compared(plain: Sequence[list[int]], differences: Sequence[Difference]) -> list[int]:
    """In each output: those up to and with its first difference."""
    ends = {each.prompt: each.position + 1 for each in differences}
    return [ends.get(index, len(output)) for index, output in enumerate(plain)]


def logits_at(
    target: Target, texts: Sequence[Sequence[int]], positions: Int32[np.ndarray, "batch picks"], width: int = 0
) -> Float32[Array, "batch picks vocab"]:
    """After those positions of whole texts. Calls with one `width`, which no text exceeds, share a program."""
    width = max(width, *map(len, texts))
    return _logits_at(target, padded(texts, width + -width % PAGE_SIZE), np.array(list(map(len, texts))), positions)


@jax.jit
def _logits_at(target: Target, texts: Array, lengths: Array, positions: Array) -> Array:
    batch, pages = len(texts), texts.shape[1] // PAGE_SIZE

    def read_page(carry: tuple[object, PageTable], tokens: Array) -> tuple[tuple[object, PageTable], Array]:
        cache, table = carry
        counts = jnp.minimum(lengths - table.lengths, PAGE_SIZE)
        pending = target.forward(cache, table, tokens, counts)
        return (target.commit(cache, table, pending, counts), table.advance(counts)), pending.hidden

    cache = Caches.empty(target, Drafter(), batch * pages, PAGE_SIZE, slots=batch).target
    start = cache, PageTable.consecutive([pages] * batch)
    _, hidden = lax.scan(read_page, start, texts.reshape(batch, pages, PAGE_SIZE).swapaxes(0, 1))
    return target.logits(pick(jnp.concatenate(hidden, axis=1), positions[..., None]))


def _scores(engine: Engine, request: Request, output: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """For the token after `output`: each one's score before temperature and filters, and its noise."""
    params, texts = request.params, [[*ids, *output] for ids in request.branches]
    logits = logits_at(engine.target, texts, np.array([[len(text) - 1] for text in texts]))
    logits = guide(logits[:1], logits[-1:], params.guidance_scale)

    # The sampler gives out probabilities, from which scores follow if nothing is filtered and little underflows.
    temperature = max(params.temperature, 1.0)
    unfiltered = dataclasses.replace(params, temperature=temperature, top_k=None, top_p=1.0, min_p=0.0)
    options: dict[str, Any] = engine.sampler_options | {"outputs": [output], "max_context": engine.limits.max_context}
    state = SamplerState.create([request.prompt], unfiltered, logits.shape[-1], **options)
    anchor = texts[0][-1:]
    mask = request.grammar.masks(output, anchor, [0])[None] if request.grammar else None
    logprobs, noise = jax.device_get(_logprobs_and_noise(logits, np.array(anchor), state, mask))
    return temperature * logprobs, noise


@jax.jit
def _logprobs_and_noise(logits: Array, anchor: Array, state: SamplerState, mask: Array | None) -> tuple[Array, Array]:
    choices = Choices(logits, Tree.chain(anchor, state.tokens[:, :0]), state, mask)
    return jnp.log(choices.probs)[0, 0], choices.noise(0).gumbels(logits.shape[-1])[0, 0]
