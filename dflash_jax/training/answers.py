"""Has the target answer prompts, and write prompts of its own where none is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dflash_jax import checks
from dflash_jax.capture import Record
from dflash_jax.engine import Completion, Engine
from dflash_jax.engine.text import Text, Tokenizer
from dflash_jax.sampling import SamplingParams
from dflash_jax.training.recipe import Recipe
from dflash_jax.training.team import Team

_MOST_PROMPT_TOKENS = 128


class Question(NamedTuple):
    prompt: Sequence[int] | None  # None has the target write one.
    seed: int
    temperature: float


@dataclasses.dataclass(frozen=True)
class Answerer:
    engine: Engine
    recipe: Recipe
    raw: bool
    template_options: Mapping[str, Any]
    team: Team

    def encode(self, prompts: Mapping[str, Any]) -> list[list[int]]:
        """Checks each. They are keyed by the words that start an error message."""
        prepared = []
        for place, prompt in prompts.items():
            with checks.about(place):
                prepared.append(self._prepare(prompt))
        encoded = []
        for place, ids in zip(prompts, self._ids(prepared), strict=True):
            with checks.about(place):
                encoded.append(checks.prompt(ids, 0, len(self.engine.target.embedding)).tolist())
                if self._room(ids) < 2:
                    raise ValueError(f"its {len(ids)} tokens leave no room for an answer; shorten it, or raise tokens")
        return encoded

    def answer(self, questions: Sequence[Question]) -> list[Record | None]:
        """A record without states for each, or None where the target's own prompt came to nothing."""
        return [text and self._record(*text) for text in self.team.share_out(self._texts, questions)]

    def _texts(self, questions: Sequence[Question]) -> list[tuple[Sequence[int], list[int]] | None]:
        """Each one's prompt and output."""
        written = iter(self._write_prompts([each.seed for each in questions if each.prompt is None]))
        prompts = [next(written) if each.prompt is None else each.prompt for each in questions]
        params = [
            SamplingParams(max_new_tokens=self._room(prompt), temperature=temperature, seed=seed)
            for prompt, (_, seed, temperature) in zip(prompts, questions, strict=True)
            if prompt
        ]
        outs = iter(self._generate([prompt for prompt in prompts if prompt], params))
        return [(prompt, next(outs).token_ids) if prompt else None for prompt in prompts]

    def _record(self, prompt: Sequence[int], output: Sequence[int]) -> Record:
        tokens = np.array([*prompt, *output], np.int32)
        bits = np.zeros((len(tokens) - 1, 0, self.engine.target.embedding.shape[1]), np.uint8)
        return Record(tokens, len(prompt), bits, np.zeros(bits.shape[:2], np.float32))

    def open_turns(self) -> list[tuple[str, list[int]]]:
        """Each opener, and the ids of a conversation that stops just after it."""
        if self.raw or not (self.engine.tokenizer and self.engine.tokenizer.wrapped.chat_template):
            raise ValueError("only a model with a chat template writes its own prompts; give prompts or captures")
        start, _ = self._tokenizer.around_message(self.engine.target.max_context, self.template_options)
        openers = self.recipe.openers or ("",)
        return list(zip(openers, self._ids([Text(start + opener, True) for opener in openers]), strict=True))

    def _write_prompts(self, seeds: list[int]) -> list[list[int] | None]:
        if not seeds:
            return []
        turns = self.open_turns()
        openers, starts = zip(*(turns[seed % len(turns)] for seed in seeds), strict=True)
        budget = max(min(_MOST_PROMPT_TOKENS, (self.engine.limits.max_context - max(map(len, starts))) // 4), 1)
        outs = self._generate(starts, [SamplingParams(max_new_tokens=budget, seed=seed + 1) for seed in seeds])
        # One that was cut short is kept: the target answers it as it would any unfinished message.
        texts = [f"{opener}{out.text}".strip() for opener, out in zip(openers, outs, strict=True)]
        encoded = self._ids([self._prepare(text) if text else None for text in texts])
        return [ids if ids and self._room(ids) >= 2 else None for ids in encoded]

    def _generate(self, prompts: Sequence[Sequence[int]], params: list[SamplingParams]) -> list[Completion]:
        outs = self.engine.generate(prompts, params, progress=False)
        if error := next((out.error for out in outs if out.error), None):
            raise RuntimeError(f"the target failed to answer a prompt: {error}")
        return outs

    def _room(self, prompt: Sequence[int]) -> int:
        return min(self.recipe.max_new_tokens, self.engine.limits.max_context - len(prompt))

    def _prepare(self, prompt: Any) -> Any:
        """A `Text`, or else the ids as they came."""
        limit = self.engine.target.max_context
        if isinstance(prompt, str):
            if self.raw:
                return self._tokenizer.checked(prompt, limit)
            prompt = [{"role": "user", "content": prompt}]
        if not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
            return prompt
        if self.raw:
            raise ValueError("messages need the chat template, so they cannot go with raw")
        return self._tokenizer.render(prompt, limit, self.template_options)

    def _ids(self, prepared: list[Any]) -> list[Any]:
        return self.engine.tokenizer.encode(prepared) if self.engine.tokenizer else prepared

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise ValueError("this model has no tokenizer.json, so it works with token ids only")
        return self.engine.tokenizer
