"""What a request asks of the sampler."""

import dataclasses
import json
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from dflash_jax import checks

_INT32_MAX = 2**31 - 1
_INTEGERS = {
    "max_new_tokens": (0, _INT32_MAX),
    "min_new_tokens": (0, _INT32_MAX),
    "top_k": (-1, _INT32_MAX),
    "min_keep": (1, _INT32_MAX),
    "penalty_window": (0, _INT32_MAX),
    "seed": (0, 2**64 - 1),
}
_NUMBERS = {
    "temperature": (0, 1_000_000),
    "top_p": (1e-30, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1_000_000),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "window_penalty": (1e-6, 1_000_000),
    "guidance_scale": (0, 20),
}
_FLAGS = "penalize_prompt", "ignore_eos", "logprobs"
_OPTIONAL = "top_k", "penalty_window", "seed"

# Options of generation_config.json that change the text and that the sampler lacks, each with its neutral value.
_OTHER_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OTHER_CONSTRAINTS = {
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "sequence_bias": [],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One request's settings. The defaults sample from the model's own distribution.

    Attributes:
        max_new_tokens: The most tokens to generate, a stop token included.
        min_new_tokens: Tokens that come before any stop token or stop string can end the completion.
        temperature: 0 is greedy, and so is anything below 1e-6.
        top_k: Keeps the k best tokens, and all that tie with the last. 1 is greedy; None, 0 and -1 are off.
        top_p: Keeps a token while the probability strictly above its own, among top-k's survivors, is below this.
        min_p: Keeps the tokens that are at least this many times as likely as the best.
        min_keep: The fewest tokens that top-p leaves.
        seed: Below 2**64. None draws a fresh one, which the completion reports.
        repetition_penalty: Divides a positive logit, and multiplies a negative one, if its token has appeared.
        penalize_prompt: Whether the repetition penalty counts the prompt.
        frequency_penalty: Subtracted for each time that the token is in the output.
        presence_penalty: Subtracted once if the token is in the output.
        window_penalty: Like the repetition penalty, but raised to the token's count in the window.
        penalty_window: How many of the latest output tokens `window_penalty` counts. None is all.
        logit_bias: Added to the scores of token ids. -inf bans one.
        allowed_ranges: Half-open (start, stop) ranges of the only ids to generate, stop tokens included.
        guidance_scale: Logits are `negative + scale * (positive - negative)`. Unless 1, it needs a negative prompt.
        json_schema: A schema, as a dict or JSON text, that the output must follow.
        regex: A pattern that the whole output must match.
        stop: Strings that end the completion. The text ends before the first.
        stop_token_ids: Tokens that end the completion, beside the model's own.
        ignore_eos: Carry on past the model's own stop tokens.
        logprobs: Report each token's log-probability, after guidance and masks and before penalties and temperature.
    """

    max_new_tokens: int = 256
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    min_keep: int = 1
    seed: int | None = None
    repetition_penalty: float = 1.0
    penalize_prompt: bool = True
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    window_penalty: float = 1.0
    penalty_window: int | None = None
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    allowed_ranges: Sequence[tuple[int, int]] | None = None
    guidance_scale: float = 1.0
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False

    def __post_init__(self) -> None:
        vars(self).update({name: _plain(value) for name, value in vars(self).items()})
        given = {name: value for name, value in vars(self).items() if value is not None or name not in _OPTIONAL}
        checked: dict[str, Any] = {
            **{name: checks.integer(name, given[name], *span) for name, span in _INTEGERS.items() if name in given},
            **{name: checks.number(name, given[name], *span) for name, span in _NUMBERS.items()},
            **{name: checks.flag(name, given[name]) for name in _FLAGS},
            "logit_bias": None if self.logit_bias is None else _bias(self.logit_bias),
            "allowed_ranges": None if self.allowed_ranges is None else _ranges(self.allowed_ranges),
            "json_schema": None if self.json_schema is None else _schema(self.json_schema),
            "stop": (self.stop,) if isinstance(self.stop, str) else _items("stop", self.stop),
            "stop_token_ids": tuple(
                checks.integer("a stop token id", token, 0) for token in _items("stop_token_ids", self.stop_token_ids)
            ),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(f"min_new_tokens={self.min_new_tokens} exceeds max_new_tokens={self.max_new_tokens}")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop must hold texts that are not empty, not {self.stop!r}")
        if not isinstance(self.regex, str | None):
            raise ValueError(f"regex must be a text, not {self.regex!r}")
        if self.regex is not None and self.json_schema is not None:
            raise ValueError("give json_schema or regex, not both")

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any], **overrides: Any) -> Self:
        """The settings that a model's `generation_config.json` recommends, but for `overrides`."""
        sampled = config.get("do_sample", False)
        others = _OTHER_CONSTRAINTS | _OTHER_FILTERS if sampled else _OTHER_CONSTRAINTS
        if unsupported := [name for name, off in others.items() if config.get(name) not in (None, off)]:
            raise ValueError(
                f"the model's generation_config.json sets {', '.join(unsupported)}, which the sampler does not "
                "support; pass your own SamplingParams (on the command line, --no-model-defaults)"
            )
        names = ["max_new_tokens", "min_new_tokens", "repetition_penalty", "guidance_scale"]
        names += ["temperature", "top_k", "top_p", "min_p"] if sampled else []
        given = {name: config[name] for name in names if config.get(name) is not None}
        given = {"temperature": int(bool(sampled)), "stop": config.get("stop_strings") or ()} | given | overrides
        return cls(**given)

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_k == 1

    @property
    def has_grammar(self) -> bool:
        return self.regex is not None or self.json_schema is not None

    def stops(self, eos_token_ids: Sequence[int]) -> list[int]:
        """Every token that ends the completion, given the model's own."""
        return [*self.stop_token_ids, *(() if self.ignore_eos else eos_token_ids)]

    def check(self, vocab_size: int, real_tokens: int | None = None) -> None:
        """Raises for an id that the model lacks. Ids from `real_tokens` up only pad its head."""
        checks.integer("a stop token id", max(self.stop_token_ids, default=0), 0, vocab_size - 1)
        checks.integer("a logit_bias id", max(self.logit_bias or [0]), 0, vocab_size - 1)
        for start, stop in self.allowed_ranges or ():
            checks.integer("the end of one of allowed_ranges", stop, 1, vocab_size)
            if start >= (real_tokens or vocab_size):
                raise ValueError(
                    f"allowed_ranges holds ({start}, {stop}), past the tokenizer's {real_tokens} tokens; to generate "
                    "such ids, load the model with tokenizer=None"
                )

    def seeded(self) -> Self:
        """These settings, with a fresh seed if they had none."""
        if self.seed is not None:
            return self
        # `replace` would check every field again, for each of thousands of prompts.
        seeded = object.__new__(type(self))
        # 53 bits, so that the seed survives JSON readers that hold numbers as doubles.
        vars(seeded).update(vars(self), seed=secrets.randbits(53))
        return seeded


def _plain(value: Any) -> Any:
    """A NumPy or JAX array as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _items(name: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, str) or not isinstance(values, Iterable | None):
        raise ValueError(f"{name} must be a list, not {values!r}")
    return () if values is None else tuple(map(_plain, values))


def _bias(bias: Any) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise ValueError(f"logit_bias must map token ids to numbers, not {bias!r}")
    # JSON can spell a key only as text.
    ids = (int(token) if isinstance(token, str) and token.isdecimal() else token for token in bias)
    return {
        checks.integer("a logit_bias id", token, 0): checks.number("a logit_bias value", value, -math.inf, 1e30)
        for token, value in zip(ids, bias.values(), strict=True)
    }


def _ranges(ranges: Any) -> tuple[tuple[int, int], ...]:
    def pair(span: Any) -> tuple[int, int]:
        match (span.start, span.stop) if isinstance(span, range) and span.step == 1 else span:
            case tuple([start, stop]) | list([start, stop]):
                start = checks.integer("the start of one of allowed_ranges", start, 0)
                return start, checks.integer("the end of one of allowed_ranges", stop, start + 1)
        raise ValueError(f"allowed_ranges must hold (start, stop) pairs, not {span!r}")

    if not (pairs := tuple(map(pair, _items("allowed_ranges", ranges)))):
        raise ValueError("allowed_ranges is empty, which allows no token; None allows all")
    return pairs


def _schema(schema: Any) -> str:
    """As text, which no later change to the caller's dict can reach."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(parsed, Mapping):
            return json.dumps(dict(parsed), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error
    raise ValueError(f"json_schema must be a JSON object, not {str(schema)[:60]!r}")
