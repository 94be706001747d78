"""What a request asks of the sampler."""

import dataclasses
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from dflash_jax import checks

# Options of generation_config.json that change the text, each with the value that turns it off.
_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_CONSTRAINTS = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "min_length": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "stop_strings": [],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's settings.

    Attributes:
        max_new_tokens: The most tokens to generate, a stop token included.
        temperature: 0 is greedy.
        seed: Below 2**64. None draws a fresh one, which the completion reports.
        stop_token_ids: Tokens that end the completion, beside the model's own.
        ignore_eos: Carry on past the model's own stop tokens.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    seed: int | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.stop_token_ids, Iterable):
            raise ValueError(f"stop_token_ids must be a list of ids, not {self.stop_token_ids!r}")
        checks.flag("ignore_eos", self.ignore_eos)
        checked = {
            "max_new_tokens": checks.integer("max_new_tokens", self.max_new_tokens, 0, 2**31 - 1),
            "temperature": checks.number("temperature", self.temperature, 0, 1_000_000),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, 0, 2**64 - 1),
            "stop_token_ids": tuple(checks.integer("a stop token id", token, 0) for token in self.stop_token_ids),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> Self:
        """The settings that a model's `generation_config.json` recommends."""
        sampled = config.get("do_sample", False)
        options = _CONSTRAINTS | _FILTERS if sampled else _CONSTRAINTS
        if unsupported := [name for name, off in options.items() if config.get(name) not in (None, off)]:
            raise ValueError(
                f"the model's generation_config.json sets {', '.join(unsupported)}, which the sampler does not "
                "support; pass your own SamplingParams (on the command line, --temperature)"
            )
        given = {name: config[name] for name in ("max_new_tokens", "temperature") if config.get(name) is not None}
        return cls(**given if sampled else given | {"temperature": 0})

    def seeded(self) -> Self:
        """These settings, with a fresh seed if they had none."""
        # 53 bits, so that the seed survives JSON readers that hold numbers as doubles.
        return self if self.seed is not None else dataclasses.replace(self, seed=secrets.randbits(53))
