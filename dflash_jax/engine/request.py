"""A request's record on the host, which is the truth about it, and its result."""

import dataclasses
import time
from typing import Literal

from dflash_jax.sampling import SamplingParams, Status

type FinishReason = Literal["stop", "length", "error"]

_REASONS: dict[Status, FinishReason] = {Status.STOP: "stop", Status.LENGTH: "length", Status.ERROR: "error"}


@dataclasses.dataclass(frozen=True)
class Completion:
    """What one prompt produced.

    Attributes:
        token_ids: The output, its stop token included.
        text: The output without its stop token or special tokens. None if the model has no tokenizer.
        finish_reason: Why it ended.
        error: The cause, if `finish_reason` is "error".
        seed: Passing it again repeats the output.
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
    accept_lengths: list[int]
    compile_seconds: float
    first_token_seconds: float
    decode_seconds: float


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    started: float
    output: list[int] = dataclasses.field(default_factory=list)
    accept_lengths: list[int] = dataclasses.field(default_factory=list)
    status: Status = Status.RUNNING
    compile_seconds: float = 0.0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0

    def __post_init__(self) -> None:
        if self.budget == 0:
            self.status = Status.LENGTH

    @property
    def running(self) -> bool:
        return self.status == Status.RUNNING

    @property
    def budget(self) -> int:
        return self.params.max_new_tokens - len(self.output)

    @property
    def shown(self) -> list[int]:
        """The ids that make the text."""
        return self.output[:-1] if self.status == Status.STOP else self.output

    def record(self, tokens: list[int], status: Status) -> None:
        elapsed = time.perf_counter() - self.started - self.compile_seconds
        if tokens and self.output:
            self.accept_lengths.append(len(tokens))
            self.decode_seconds = elapsed - self.first_token_seconds
        elif tokens:
            self.first_token_seconds = elapsed
        self.output += tokens
        self.status = status

    def completion(self, text: str | None) -> Completion:
        failure = f"the target's logits for output token {len(self.output)} are NaN or infinite"
        return Completion(
            token_ids=self.output,
            text=text,
            finish_reason=_REASONS[self.status],
            error=failure if self.status == Status.ERROR else None,
            seed=self.params.seed,
            accept_lengths=self.accept_lengths,
            compile_seconds=self.compile_seconds,
            first_token_seconds=self.first_token_seconds,
            decode_seconds=self.decode_seconds,
        )
