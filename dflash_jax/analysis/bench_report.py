"""What `bench` found: its figures, and the table that shows them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from dflash_jax.engine import Completion


def acceptance(rounds: Sequence[int]) -> list[float]:
    """From each round's tokens: the share of rounds that accepted at least one draft, at least two, and so on."""
    return [sum(length > depth for length in rounds) / len(rounds) for depth in range(1, max(rounds))]


class Call(NamedTuple):
    """One batch through `Engine.generate`, and the wall time that it took."""

    completions: list[Completion]
    seconds: float
    early_tokens: int = 0  # From rounds that ran while some prompt was still in prefill.

    @property
    def compile_seconds(self) -> float:
        """The requests wait together."""
        return max(done.compile_seconds for done in self.completions)

    @property
    def decode_seconds(self) -> float:
        """From when the whole batch is prefilled, however early a short prompt got its first token."""
        start = max(done.first_token_seconds for done in self.completions)
        return max(done.first_token_seconds + done.decode_seconds for done in self.completions) - start


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One decoder's totals over all the prompts.

    Attributes:
        name: "plain", "n-gram", or the drafter's class.
        tokens: Output tokens, with the first of each output, which prefill gives.
        rounds: Counted for each request, so a batch's round counts once for each of its unfinished rows.
        tau: Tokens a round: the accepted drafts, and one of the target's own.
        acceptance: Entry i is the share of rounds that accepted more than i drafts. They sum to `tau - 1`.
        decode_tokens_per_second: The rounds' tokens over the rounds' time, once each batch is wholly prefilled.
        whole_tokens_per_second: All tokens over the time of the whole calls, prefill and host work included.
        compile_seconds: Time to compile or load programs, which neither speed includes.
        same_as_plain: How many outputs equal plain decoding's, token for token.
    """

    name: str
    tokens: int
    rounds: int
    tau: float
    acceptance: list[float]
    decode_tokens_per_second: float
    whole_tokens_per_second: float
    compile_seconds: float
    same_as_plain: int

    @classmethod
    def of(cls, name: str, calls: Sequence[Call], warmup_seconds: float, plain: Sequence[Call]) -> Self:
        completions, expected = ([done for call in each for done in call.completions] for each in (calls, plain))
        rounds = [length for done in completions for length in done.accept_lengths]
        if not rounds:
            raise ValueError(
                "every output ended at its first token, so there is no round to measure; "
                "use other prompts, or min_new_tokens"
            )
        tokens = sum(len(done.token_ids) for done in completions)
        decoded = sum(rounds) - sum(call.early_tokens for call in calls)
        return cls(
            name=name,
            tokens=tokens,
            rounds=len(rounds),
            tau=sum(rounds) / len(rounds),
            acceptance=acceptance(rounds),
            decode_tokens_per_second=decoded / (sum(call.decode_seconds for call in calls) or math.inf),
            whole_tokens_per_second=tokens / sum(call.seconds - call.compile_seconds for call in calls),
            compile_seconds=warmup_seconds + sum(call.compile_seconds for call in calls),
            same_as_plain=sum(a.token_ids == b.token_ids for a, b in zip(completions, expected, strict=True)),
        )


@dataclasses.dataclass(frozen=True)
class BenchReport:
    """Prints as a table.

    Attributes:
        prompts: How many ran.
        batch: The most that ran together.
        device: Its kind, as JAX names it.
        dtype: Of the activations and KV.
        seed: Prompt i took this plus i. None if decoding was greedy.
        lossy: Whatever lets the text differ from the model's own by more than rounding.
        decoders: Plain decoding, n-gram, and then the engine's drafter if it is neither.
        tree: The engine's. Under "auto", its figures include any plain rounds.
    """

    prompts: int
    batch: int
    device: str
    dtype: str
    seed: int | None
    lossy: list[str]
    decoders: list[Measurement]
    tree: int | str | None

    def __str__(self) -> str:
        about = [f"{self.prompts} prompt{'s' * (self.prompts > 1)}", f"batch {self.batch}", self.device, self.dtype]
        about.append(f"tree {self.tree}".lower())
        about.append("greedy" if self.seed is None else f"seed {self.seed}")
        about += [f"lossy ({', '.join(self.lossy)})"] if self.lossy else []
        columns = [self._column(decoder) for decoder in self.decoders]
        width, margin = max(len(cell) for column in columns for cell in column.values()) + 2, max(map(len, columns[0]))
        rows = [label.ljust(margin) + "".join(each[label].rjust(width) for each in columns) for label in columns[0]]
        return "\n".join([", ".join(about), "", *(row.rstrip() for row in rows)])

    def _column(self, decoder: Measurement) -> dict[str, str]:
        plain, deepest = self.decoders[0], max(len(each.acceptance) for each in self.decoders)
        cells = {
            "": decoder.name,
            "tokens a round (tau)": f"{decoder.tau:.2f}",
            "decode tokens/s": f"{decoder.decode_tokens_per_second:.1f}",
            "decode speed-up": f"{decoder.decode_tokens_per_second / plain.decode_tokens_per_second:.2f}x",
            "whole-call tokens/s": f"{decoder.whole_tokens_per_second:.1f}",
            "whole-call speed-up": f"{decoder.whole_tokens_per_second / plain.whole_tokens_per_second:.2f}x",
            "compile seconds": f"{decoder.compile_seconds:.1f}",
            "tokens": str(decoder.tokens),
            "same as plain": f"{decoder.same_as_plain}/{self.prompts}",
        }
        shares = [f"{share:.1%}" for share in decoder.acceptance] + ["-"] * (deepest - len(decoder.acceptance))
        return cells | {f"accepted at position {position}": share for position, share in enumerate(shares, start=1)}
