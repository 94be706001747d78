"""A request's record on the host, which is the truth about it."""

import dataclasses
import time
from collections.abc import Iterable

import numpy as np

from dflash_jax.engine.completion import Completion, FinishReason
from dflash_jax.engine.grammar import Grammar
from dflash_jax.engine.recorder import Recorder
from dflash_jax.engine.transcript import Transcript
from dflash_jax.sampling import SamplingParams, Status

_REASONS: dict[int, FinishReason | None] = {Status.RUNNING: None, Status.STOP: "stop", Status.LENGTH: "length"}


@dataclasses.dataclass(eq=False, repr=False)
class Request:
    """A prompt on its way. `running` tells whether more will come, and `output` holds its ids so far."""

    prompt: np.ndarray
    params: SamplingParams
    negative: np.ndarray | None = None
    grammar: Grammar | None = None
    transcript: Transcript | None = None
    started: float = 0.0
    recorder: Recorder | None = None
    # It enters itself here whenever it changes, so that a caller with many requests need not look at all.
    news: dict["Request", None] = dataclasses.field(default_factory=dict)
    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    accept_lengths: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    cached_tokens: int = 0
    compile_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0

    def __post_init__(self) -> None:
        if self.budget == 0:
            self.finish_reason = "length"

    @property
    def running(self) -> bool:
        return self.finish_reason is None

    @property
    def budget(self) -> int:
        return self.params.max_new_tokens - len(self.output)

    @property
    def branches(self) -> list[np.ndarray]:
        """The prompt, and under guidance the negative one."""
        return [self.prompt] if self.negative is None else [self.prompt, self.negative]

    def record(self, tokens: list[int], logprobs: list[float], counts: list[int], status: int) -> None:
        """Takes the result of some rounds, `counts` tokens from each, up to the token that completes a stop string."""
        if not tokens and status == Status.RUNNING:
            return
        before = len(self.output)
        if self.params.stop and self.transcript:
            output = self.output + tokens
            ends = range(max(before, self.params.min_new_tokens) + 1, len(output) + (status != Status.STOP))
            if last := next((count for count in ends if self.transcript.stops_at(output, count)), None):
                tokens, status = output[before:last], Status.STOP
                counts = np.diff(np.minimum(np.cumsum([0, *counts]), last - before)).tolist()

        elapsed = time.perf_counter() - self.started - self.compile_seconds
        if tokens and before:
            self.decode_seconds = elapsed - self.first_token_seconds
        elif tokens:
            self.first_token_seconds = elapsed
        if self.params.logprobs:
            self.logprobs[before:] = logprobs[: len(tokens)]
        lengths, rounds = self.accept_lengths, [*filter(None, counts)] if before else []
        reason = _REASONS.get(status, "error")
        error = self._cause(status, before + len(tokens)) if reason == "error" else None
        self.news[self], end = None, len(lengths)
        # In one statement, which an interrupt cannot split.
        self.output[before:], lengths[end:], self.finish_reason, self.error = tokens, rounds, reason, error

    def mark_cancelled(self) -> None:
        if self.running:
            self.news[self], self.finish_reason = None, "cancelled"

    def text(self) -> str | None:
        """As much as no later token can change."""
        if self.transcript is None:
            return None
        self.transcript.read(self.output, self._shown, final=not self.running)
        return self.transcript.certain if self.running else self.transcript.text

    def completion(self) -> Completion:
        if self.finish_reason is None:
            raise ValueError("the request is still running: step the engine until it ends, or cancel it")
        # By position, which is faster, for a call can make thousands.
        return Completion(
            self.output.copy(),
            self.text(),
            self.finish_reason,
            self.error,
            self.params.seed,
            self.logprobs if self.params.logprobs else None,
            self.accept_lengths,
            self.cached_tokens,
            self.compile_seconds,
            self.first_token_seconds,
            self.decode_seconds,
            None,
            self.transcript,
        )

    @staticmethod
    def decode_ended(requests: Iterable["Request"]) -> None:
        """Readies the texts of those that have ended, which is faster together."""
        ended = (each for each in requests if each.finish_reason)
        Transcript.finish([(each.transcript, each.output, each._shown) for each in ended if each.transcript])

    @property
    def _shown(self) -> int:
        """The output's tokens that its text shows."""
        return len(self.output) - (self.finish_reason == "stop")

    def _cause(self, status: int, emitted: int) -> str:
        params, place = self.params, f"output token {emitted}"
        if status == Status.NOT_FINITE:
            return f"the target's logits for {place} are NaN or infinite"
        if self.grammar and self.grammar.error:
            return f"the grammar's parser failed at {place}: {self.grammar.error}"
        limits = {
            "the grammar": params.has_grammar,
            "allowed_ranges": params.allowed_ranges,
            "min_new_tokens": emitted < params.min_new_tokens,
            "logit_bias": params.logit_bias,
        }
        causes = " and ".join(name for name, used in limits.items() if used) or "the target's logits"
        return f"no token is legal as {place}, given {causes}"
