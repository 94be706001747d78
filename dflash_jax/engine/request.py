"""A request's record on the host, which is the truth about it, and its result."""

import dataclasses
import time
from typing import Literal

from dflash_jax.decoding.state import pages_needed
from dflash_jax.engine.grammar import Grammar
from dflash_jax.engine.transcript import Transcript
from dflash_jax.sampling import SamplingParams, Status

type FinishReason = Literal["stop", "length", "cancelled", "error"]

_REASONS: dict[Status, FinishReason | None] = {Status.RUNNING: None, Status.STOP: "stop", Status.LENGTH: "length"}


@dataclasses.dataclass(frozen=True)
class Completion:
    """What one prompt produced.

    Attributes:
        token_ids: The output, up to and with its stop token, or the token that completes its stop string.
        text: The output without its stop token, stop string or special tokens. None if the model has no tokenizer.
        finish_reason: Why it ended.
        error: The cause, if `finish_reason` is "error".
        seed: Passing it again repeats the output.
        logprobs: One for each token, if they were asked for.
        accept_lengths: Tokens emitted by each round. Prefill gives the first token, so they sum to one less
            than the output's length.
        compile_seconds: Time spent waiting for programs to compile or load.
        first_token_seconds: From the call to the first token, compilation aside.
        decode_seconds: From the first token to the last, compilation aside.
    """

    token_ids: list[int]
    text: str | None
    finish_reason: FinishReason
    error: str | None
    seed: int | None
    logprobs: list[float] | None
    accept_lengths: list[int]
    compile_seconds: float
    first_token_seconds: float
    decode_seconds: float


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    negative: list[int] | None = None
    grammar: Grammar | None = None
    transcript: Transcript | None = None
    started: float = 0.0
    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    accept_lengths: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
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
    def length(self) -> int:
        """Of the longer branch."""
        return max(len(self.prompt), len(self.negative or ())) + len(self.output)

    def pages(self, page_size: int) -> int:
        branches = self.prompt, self.negative or ()
        return sum(pages_needed(len(ids), self.params.max_new_tokens, page_size) for ids in branches)

    def record(self, tokens: list[int], logprobs: list[float], status: Status) -> None:
        """Takes a round's result, up to the token that completes a stop string."""
        before, output = len(self.output), self.output + tokens
        if self.params.stop and self.transcript:
            counts = range(max(before, self.params.min_new_tokens) + 1, len(output) + (status != Status.STOP))
            if last := next((count for count in counts if self.transcript.stops_at(output, count)), None):
                output, status = output[:last], Status.STOP

        elapsed = time.perf_counter() - self.started - self.compile_seconds
        if tokens and before:
            self.accept_lengths.append(len(output) - before)
            self.decode_seconds = elapsed - self.first_token_seconds
        elif tokens:
            self.first_token_seconds = elapsed
        self.logprobs[before:] = logprobs[: len(output) - before]
        self.output, self.finish_reason = output, _REASONS.get(status, "error")
        if self.finish_reason == "error":
            self.error = self._cause(status)

    def text(self) -> str | None:
        """As much as no later token can change."""
        if self.transcript is None:
            return None
        self.transcript.read(self.output, len(self.output) - (self.finish_reason == "stop"), final=not self.running)
        return self.transcript.certain if self.running else self.transcript.text

    def completion(self) -> Completion:
        """A request that is still running counts as cancelled."""
        self.finish_reason = self.finish_reason or "cancelled"
        return Completion(
            token_ids=self.output,
            text=self.text(),
            finish_reason=self.finish_reason,
            error=self.error,
            seed=self.params.seed,
            logprobs=self.logprobs if self.params.logprobs else None,
            accept_lengths=self.accept_lengths,
            compile_seconds=self.compile_seconds,
            first_token_seconds=self.first_token_seconds,
            decode_seconds=self.decode_seconds,
        )

    def _cause(self, status: Status) -> str:
        params, place = self.params, f"output token {len(self.output)}"
        if status == Status.NOT_FINITE:
            return f"the target's logits for {place} are NaN or infinite"
        if self.grammar and self.grammar.error:
            return f"the grammar's parser failed at {place}: {self.grammar.error}"
        limits = {
            "the grammar": params.has_grammar,
            "allowed_ranges": params.allowed_ranges,
            "min_new_tokens": len(self.output) < params.min_new_tokens,
            "logit_bias": params.logit_bias,
        }
        causes = " and ".join(name for name, used in limits.items() if used) or "the target's logits"
        return f"no token is legal as {place}, given {causes}"
