"""What a prompt produced, and how a notebook shows it."""

import dataclasses
import functools
import html
import itertools
from typing import Any, Literal

from dflash_jax.engine.transcript import Transcript

type FinishReason = Literal["stop", "length", "cancelled", "error"]

# Translucent, so that the theme's own text colour reads on them, light or dark.
_TINTS = "#0072b255", "#e69f0055", "#009e7355", "#cc79a755"


@dataclasses.dataclass(frozen=True)
class Completion:
    """What one prompt produced. A notebook shows its text coloured by round.

    Attributes:
        token_ids: The output, up to and with its stop token, or the token that completes its stop string.
        text: The output without its stop token, stop string or special tokens. None if the model has no tokenizer.
        finish_reason: Why it ended.
        error: The cause, if `finish_reason` is "error".
        seed: Passing it again repeats the output.
        logprobs: One for each token, if they were asked for.
        accept_lengths: Tokens emitted by each round. Prefill gives the first token, so they sum to one less
            than the output's length.
        cached_tokens: Prompt tokens whose KV was found in the prefix cache.
        compile_seconds: Time spent waiting for programs to compile or load.
        first_token_seconds: From the call to the first token, compilation aside.
        decode_seconds: From the first token to the last, compilation aside.
        capture_error: Why it was not captured, if it should have been.
    """

    token_ids: list[int]
    text: str | None
    finish_reason: FinishReason
    error: str | None
    seed: int | None
    logprobs: list[float] | None
    accept_lengths: list[int]
    cached_tokens: int
    compile_seconds: float
    first_token_seconds: float
    decode_seconds: float
    capture_error: str | None = None
    # Not a field, so that `==`, `repr` and `asdict` leave it out.
    _transcript: dataclasses.InitVar[Transcript | None] = None

    def __post_init__(self, transcript: Transcript | None) -> None:
        object.__setattr__(self, "_transcript", transcript)

    @functools.cached_property
    def pieces(self) -> list[str] | None:
        """The text that prefill and then each round added. A character belongs to the round that completes it.

        They join to `text`. None without a tokenizer, or for a completion that was built from its fields.
        """
        transcript = vars(self).get("_transcript")
        if transcript is None or self.text is None:
            return None
        starts = transcript.lengths_at(self.token_ids, self._starts)
        return [self.text[start:end] for start, end in itertools.pairwise([*starts, len(self.text)])]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle takes the pieces in place of the tokenizer."""
        return vars(self) | {"pieces": self.pieces, "_transcript": None}

    def _repr_html_(self) -> str:
        groups = [self.token_ids[start:end] for start, end in itertools.pairwise([*self._starts, len(self.token_ids)])]
        pieces = self.pieces if self.text is not None else ["".join(f" {id_} " for id_ in ids) for ids in groups]
        spans = [_span(self.text or "")] if pieces is None else map(_round, itertools.count(), pieces, groups)

        rounds, about = self.accept_lengths, [_tokens(len(self.token_ids))]
        about += [f"{sum(rounds) / len(rounds):.2f} a round"] if rounds else []
        about.append(f"{self.finish_reason}: {self.error}" if self.error else self.finish_reason)
        about += [f"not captured: {self.capture_error}"] if self.capture_error else []
        caption = _span(", ".join(about), "opacity:.7")
        # MathJax leaves the dollar signs in a <pre> alone.
        return f'<pre style="white-space:pre-wrap;line-height:1.5">{"".join(spans)}\n\n{caption}</pre>'

    @property
    def _starts(self) -> list[int]:
        """Of prefill's token, and of each round's tokens."""
        return [0, *itertools.accumulate(self.accept_lengths, initial=1)][:-1] if self.token_ids else []


def _round(number: int, piece: str, ids: list[int]) -> str:
    name = f"round {number}" if number else "prefill"
    return _span(piece, f"background:{_TINTS[number % len(_TINTS)]}", f"{name}: {_tokens(len(ids))}")


def _span(text: str, style: str = "", title: str = "") -> str:
    escaped = html.escape(text).replace("\r", "&#13;")  # A parser would make a bare one a newline.
    return f'<span style="{style}" title="{title}">{escaped}</span>'


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count != 1)}"
