"""`dflash-jax generate`."""

import dataclasses
import json
import sys
from pathlib import Path

from dflash_jax.analysis.workload import consecutive_seeds
from dflash_jax.capture import Capture
from dflash_jax.cli.job import JobFlags
from dflash_jax.engine import Completion


@dataclasses.dataclass(frozen=True)
class Generate(JobFlags):
    """Generate text with speculative decoding."""

    max_batch: int | None = None
    """The most prompts that run together."""
    json: bool = False
    """Print one completion a line, as JSON."""
    capture: Path | None = None
    """A folder in which to keep each request's tokens and the target's states, for training."""
    capture_taps: tuple[int, ...] | None = None
    """The layers to keep. Default: the drafter's, or else five spread evenly."""
    capture_final_state: bool = False
    """Keep the last layer's output too, for the KL and total-variation losses."""
    capture_max_tokens: int = Capture.max_tokens
    """The most that are kept of a request."""
    capture_max_gib: float = Capture.max_gib
    """The most that the folder may take."""

    def run(self) -> None:
        if self.sampling.logprobs and not self.json:
            raise ValueError("--logprobs needs --json")
        capture = self._capture()
        engine, prompts, params, negative = self.load(self.max_batch)
        encoded = list(prompts.values())
        if len(encoded) == 1 and not self.json and not capture:
            stream = engine.stream(encoded[0], params, negative_prompt=negative)
            try:
                for piece in stream:
                    print(piece, end="", flush=True)
            finally:
                print()
            completions = [stream.completion] if stream.completion else []
        else:
            each = consecutive_seeds(params, len(encoded))
            completions = []
            try:
                completions = engine.generate(
                    encoded, each, negative_prompts=[negative] * len(encoded), capture=capture
                )
            finally:
                for completion in completions or engine.interrupted:
                    print(json.dumps(dataclasses.asdict(completion)) if self.json else f"{completion.text}\n")
        warning = ", lossy" if self.engine.lossy else ""
        print(_summary(completions, sampled=not params.greedy) + warning, file=sys.stderr)
        failures = [f"{place}{done.error}" for place, done in zip(prompts, completions, strict=True) if done.error]
        if missed := sum(done.capture_error is not None for done in completions):
            failures.append(f"{self.capture} lacks {missed} of the {len(completions)} requests")
        if failures:
            raise RuntimeError("\n".join(failures))

    def _capture(self) -> Capture | None:
        options = self.capture_taps, self.capture_final_state, self.capture_max_tokens, self.capture_max_gib
        if self.capture is None and Capture(".", *options) != Capture("."):
            raise ValueError("the --capture-... flags have no effect without --capture DIR")
        return None if self.capture is None else Capture(self.capture, *options)


def _summary(completions: list[Completion], *, sampled: bool) -> str:
    tokens = sum(len(done.token_ids) for done in completions)
    rounds = [length for done in completions for length in done.accept_lengths]
    parts = [f"{tokens} tokens"]
    if rounds:
        start = min(done.first_token_seconds for done in completions if done.token_ids)
        end = max(done.first_token_seconds + done.decode_seconds for done in completions)
        parts += [f"{sum(rounds) / len(rounds):.2f} tokens a round", f"{sum(rounds) / (end - start):.1f} tokens/s"]
    parts.append(f"{max(done.compile_seconds for done in completions):.1f} s compiling")
    if sampled and len(completions) == 1:
        parts.append(f"seed {completions[0].seed}")
    return ", ".join(parts)
