"""The flags of any command that runs prompts, and the engine, ids and settings that they stand for."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from dflash_jax import checks
from dflash_jax.cli.engine_flags import EngineFlags
from dflash_jax.cli.sampling_flags import SamplingFlags, json_object
from dflash_jax.engine import Engine
from dflash_jax.engine.prompts import read_prompts
from dflash_jax.engine.text import Conversation
from dflash_jax.models.checkpoint import Checkpoint
from dflash_jax.sampling import SamplingParams


class Job(NamedTuple):
    engine: Engine
    prompts: dict[str, list[int]]  # Keyed by the words that start an error message about each.
    params: SamplingParams
    negative: list[int] | None


@dataclasses.dataclass(frozen=True)
class JobFlags:
    prompt: tyro.conf.Positional[str] = ""
    """The prompt, unless --prompts is given."""
    prompts: Path | None = None
    """A file: JSON Lines with "prompt" or "messages" on each line, or plain text with one prompt a line."""
    limit: int | None = None
    """Take only this many prompts, from the start of the file."""
    raw: bool = False
    """Continue the text as it is, without the chat template."""
    template_options: str = "{}"
    """JSON for the chat template, such as '{"enable_thinking": false}'."""
    negative_prompt: str | None = None
    """What --guidance-scale steers every prompt away from."""
    engine: tyro.conf.OmitArgPrefixes[EngineFlags] = dataclasses.field(default_factory=EngineFlags)
    sampling: tyro.conf.OmitArgPrefixes[SamplingFlags] = dataclasses.field(default_factory=SamplingFlags)

    def load(self, max_batch: int | None) -> Job:
        """Checks all that it can before it waits for the weights."""
        prompts, template, options = self._read_prompts(), self._read_template_options(), self.engine.options()
        checkpoint = Checkpoint(self.engine.model)
        params = self.sampling.over(checkpoint.generation_config())
        if (self.negative_prompt is None) != (params.guidance_scale == 1):
            raise ValueError("--negative-prompt and a --guidance-scale other than 1 go together")
        engine = Engine.from_pretrained(checkpoint, max_batch=max_batch, **options)

        def encode(place: str, prompt: str | Conversation) -> list[int]:
            with checks.about(place):
                if not isinstance(prompt, str) and self.raw:
                    raise ValueError("messages need the chat template, so they cannot go with --raw")
                if isinstance(prompt, str) and not self.raw:
                    prompt = [{"role": "user", "content": prompt}]
                ids = engine.encode(prompt, **template)
                checks.prompt(ids, params.max_new_tokens, len(engine.target.embedding))
                engine.limits.check_room(len(ids), params.max_new_tokens)
            return list(ids)

        encoded = {place: encode(place, prompt) for place, prompt in prompts.items()}
        negative = None if self.negative_prompt is None else encode("--negative-prompt: ", self.negative_prompt)
        return Job(engine, encoded, params, negative)

    def _read_prompts(self) -> dict[str, str | Conversation]:
        limit = None if self.limit is None else checks.integer("--limit", self.limit, 1)
        if self.prompts is not None and not self.prompt:
            lines = list(read_prompts(self.prompts).items())[:limit]
            return {f"{self.prompts}, line {line}: ": prompt for line, prompt in lines}
        if self.prompt and self.prompts is None:
            return {"": self.prompt}
        raise ValueError(
            "give either a non-empty prompt or --prompts FILE; a flag that takes a list goes after the prompt"
        )

    def _read_template_options(self) -> dict[str, Any]:
        options = json_object("--template-options", self.template_options)
        if options and self.raw:
            raise ValueError("--template-options has no effect with --raw")
        return options
