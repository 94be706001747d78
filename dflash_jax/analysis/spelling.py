"""Single tokens as text, for people to read."""

from collections.abc import Iterable

import numpy as np

from dflash_jax.engine.text import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"


def spell(tokenizer: Tokenizer | None, ids: Iterable[int], prompt: np.ndarray) -> dict[int, str]:
    """Each id's text. A special token, or part of a character, is spelt as in the vocabulary."""
    ids = sorted(map(int, ids))
    if tokenizer is None:
        return {token: str(token) for token in ids}
    # After something, so that a word keeps its space.
    texts = tokenizer.decode_after([(prompt[-4:].tolist(), [token]) for token in ids])
    return {
        token: text if text and _BROKEN not in text else tokenizer.wrapped.convert_ids_to_tokens(token) or str(token)
        for token, text in zip(ids, texts, strict=True)
    }
