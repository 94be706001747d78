"""`dflash-jax bench`."""

import dataclasses
import json

from dflash_jax import checks
from dflash_jax.analysis import bench
from dflash_jax.cli.job import JobFlags


@dataclasses.dataclass(frozen=True)
class Bench(JobFlags):
    """Measure a drafter's acceptance and speed on your prompts, beside plain and n-gram decoding."""

    batch: int = 1
    """How many prompts run together."""
    json: bool = False
    """Print the figures as one JSON object."""

    def run(self) -> None:
        if self.sampling.logprobs:
            raise ValueError("bench prints no completions, so --logprobs has no effect")
        engine, prompts, params, negative = self.load(max_batch=checks.integer("--batch", self.batch, 1))
        report = bench(engine, list(prompts.values()), params, batch=self.batch, negative_prompt=negative)
        print(json.dumps(dataclasses.asdict(report)) if self.json else report)
