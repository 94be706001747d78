"""From what a caller passes to checked requests."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from dflash_jax import checks
from dflash_jax.decoding.state import check_negative
from dflash_jax.engine.grammar import Grammars
from dflash_jax.engine.limits import Limits
from dflash_jax.engine.request import Request
from dflash_jax.engine.text import Conversation, Text, Tokenizer
from dflash_jax.engine.transcript import Transcript
from dflash_jax.sampling import SamplingParams
from dflash_jax.sampling.state import one_each

type Prompt = str | Sequence[int]
type Params = SamplingParams | Sequence[SamplingParams] | None
type Negatives = Sequence[Prompt | Conversation | None] | None

# Texts go to the tokenizer this many at a time, in a thread of their own, while the others are prepared and checked.
_ENCODED_TOGETHER = 1024


class Intake:
    def __init__(
        self, tokenizer: Tokenizer | None, generation_config: Mapping[str, Any], limits: Limits, vocab_size: int
    ) -> None:
        self._tokenizer, self._generation_config = tokenizer, generation_config
        self._limits, self._vocab_size = limits, vocab_size
        eos = generation_config.get("eos_token_id")
        eos = [] if eos is None else eos if isinstance(eos, list) else [eos]
        self.eos = [checks.integer("the model's eos_token_id", token, 0, vocab_size - 1) for token in eos]
        self.real_tokens = tokenizer.size if tokenizer else None

    def require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json, so it works with token ids only")
        return self._tokenizer

    def render(self, conversation: Any, /, **options: Any) -> Text:
        return self.require_tokenizer().render(conversation, self._limits.max_context, options)

    def prepare(self, prompt: Any, /, **options: Any) -> Any:
        """A checked `Text`, or else the ids as they came."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self.render(prompt, **options)
        if options:
            raise ValueError(f"template options ({', '.join(options)}) need a conversation, not a raw prompt")
        return self.require_tokenizer().checked(prompt, self._limits.max_context) if isinstance(prompt, str) else prompt

    def encode(self, prepared: list[Any]) -> list[Any]:
        return self._tokenizer.encode(prepared) if self._tokenizer else prepared

    def requests(
        self, prompts: Sequence[Any], params: Params, negatives: Negatives, prepare: Callable[[Any], Any]
    ) -> list[Request]:
        """Checks every request before any runs."""
        started = time.perf_counter()
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Sized):
            raise ValueError(f"expected a list of prompts, not one {type(prompts).__name__}")
        negatives = [None] * len(prompts) if negatives is None else negatives
        if isinstance(negatives, str | Mapping) or not isinstance(negatives, Sized) or len(negatives) != len(prompts):
            raise ValueError(f"negative_prompts must be a list with an entry for each of the {len(prompts)} prompts")
        if params is None:
            params = SamplingParams.from_generation_config(self._generation_config)
        params = one_each(params, len(prompts))
        if all(each.guidance_scale == 1 for each in params) and any(each is not None for each in negatives):
            raise ValueError("a negative prompt has no effect without a guidance_scale other than 1")

        # `checks.about` would do this, but slows a call with thousands of prompts.
        def named(index: int, error: ValueError) -> ValueError:
            return ValueError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error))

        def pair(index: int) -> tuple[Any, Any]:
            try:
                prompt, negative = prepare(prompts[index]), negatives[index]
                if negative is None:
                    return prompt, None
                with checks.about("negative prompt: "):
                    return prompt, prepare(negative)
            except ValueError as error:
                raise named(index, error) from None

        def request(index: int, ids: Any, negative: Any) -> Request:
            try:
                return self.request(ids, params[index].seeded(), negative, started)
            except ValueError as error:
                raise named(index, error) from None

        with ThreadPoolExecutor(1) as pool:
            encoded = self._encode_ahead(itertools.chain.from_iterable(map(pair, range(len(prompts)))), pool)
            return [request(index, *both) for index, both in enumerate(itertools.batched(encoded, 2))]

    def request(self, ids: Any, params: SamplingParams, negative: Any, started: float = 0.0) -> Request:
        limits, vocab_size = self._limits, self._vocab_size
        params.check(vocab_size, self.real_tokens)
        if params.stop and (special := self.require_tokenizer().special_stops(params.stop)):
            params = dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, *special])
        prompt = checks.prompt(ids, params.max_new_tokens, vocab_size).astype(np.int32)
        negative = check_negative(negative, params, vocab_size, None).astype(np.int32)
        limits.check_room(len(prompt), params.max_new_tokens, len(negative))
        return Request(
            prompt,
            params,
            negative if len(negative) else None,
            self._grammars.of(params) if params.has_grammar else None,
            Transcript(self._tokenizer, prompt, params.stop) if self._tokenizer else None,
            started,
        )

    def _encode_ahead(self, prepared: Iterable[Any], pool: ThreadPoolExecutor) -> Iterator[Any]:
        """Takes all of `prepared` before it yields any. A short call starts no thread."""
        full: list[Future[list[Any]]] = []
        rest = []
        for each in prepared:
            rest.append(each)
            if len(rest) == _ENCODED_TOGETHER:
                full.append(pool.submit(self.encode, rest))
                rest = []
        for future in full:
            yield from future.result()
        yield from self.encode(rest)

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.require_tokenizer(), self._vocab_size, self.eos)
