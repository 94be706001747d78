"""`SamplingParams` as flags, each of which overrides one of the model's own settings."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dflash_jax.sampling import SamplingParams


@dataclasses.dataclass(frozen=True)
class SamplingFlags:
    """A setting that is not given is the model's own, from its generation_config.json, or else off."""

    no_model_defaults: bool = False
    """Ignore the model's own settings."""
    max_new_tokens: int | None = None
    """The most tokens to generate (default: 256)."""
    min_new_tokens: int | None = None
    """Tokens that come before any stop."""
    temperature: float | None = None
    """0 is greedy. For a greedy model, --top-k, --top-p or --min-p makes the default 1."""
    top_k: int | None = None
    """Keep the k best tokens. 0 is off."""
    top_p: float | None = None
    """Keep the best tokens that hold this much probability."""
    min_p: float | None = None
    """Keep tokens at least this many times as likely as the best."""
    min_keep: int | None = None
    """The fewest tokens that --top-p leaves."""
    seed: int | None = None
    """Repeats a sampled text. Prompt i of a file takes this seed plus i."""
    repetition_penalty: float | None = None
    """Above 1, discourages tokens that have appeared."""
    no_penalize_prompt: bool = False
    """Let the repetition penalty count the output alone."""
    frequency_penalty: float | None = None
    """Subtracted for each time that a token is in the output."""
    presence_penalty: float | None = None
    """Subtracted once if a token is in the output."""
    window_penalty: float | None = None
    """A repetition penalty raised to the token's count in the window."""
    penalty_window: int | None = None
    """How many of the latest output tokens --window-penalty counts."""
    logit_bias: str | None = None
    """JSON from token ids to what their scores gain, such as '{"13": -5, "198": -Infinity}'."""
    allowed_ranges: tuple[tuple[int, int], ...] | None = None
    """Pairs START STOP: the half-open ranges of the only ids to generate."""
    guidance_scale: float | None = None
    """How far to steer away from --negative-prompt. 1 is off."""
    json_schema: str | None = None
    """A schema for the output: JSON, or a file of it."""
    regex: str | None = None
    """A pattern that the whole output must match."""
    stop: tuple[str, ...] | None = None
    """Strings that end a completion."""
    stop_token_ids: tuple[int, ...] | None = None
    """Tokens that end a completion, beside the model's own."""
    ignore_eos: bool = False
    """Carry on past the model's own stop tokens."""
    logprobs: bool = False
    """With --json, report each token's log-probability."""

    def over(self, generation_config: Mapping[str, Any]) -> SamplingParams:
        given = {name: value for name, value in vars(self).items() if value is not None}
        config = {"do_sample": True} if given.pop("no_model_defaults") else dict(generation_config)
        if given.keys() & {"top_k", "top_p", "min_p"} or self.temperature:
            config["do_sample"] = True
        given["penalize_prompt"] = not given.pop("no_penalize_prompt")
        if self.logit_bias is not None:
            given["logit_bias"] = json_object("--logit-bias", self.logit_bias)
        if self.json_schema and not self.json_schema.lstrip().startswith("{"):
            given["json_schema"] = json_object(self.json_schema, Path(self.json_schema).expanduser().read_bytes())
        return SamplingParams.from_generation_config(config, **given)


def json_object(name: str, source: str | bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} must be a JSON object: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} must be a JSON object, not {str(parsed)[:60]}")
    return parsed
