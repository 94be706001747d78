"""Between text and token ids."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

type Conversation = Sequence[Mapping[str, Any]]

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
# Fewer texts are decoded before the tokenizer's threads could wake.
_WORTH_THREADS = 8


class Text(NamedTuple):
    """A prompt that is ready to encode."""

    characters: str
    templated: bool  # If so, it has its special tokens already.


class Tokenizer:
    """Wraps a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import PreTrainedTokenizerFast

        self.wrapped = tokenizer
        # transformers adds much time to each text. Only a subclass can add anything else.
        self._backend = tokenizer.backend_tokenizer if type(tokenizer) is PreTrainedTokenizerFast else None
        vocabulary = tokenizer.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self._longest_token: int = max(map(len, vocabulary))
        self._special = {
            token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None if the folder has no tokenizer.json."""
        if not (folder / "tokenizer.json").exists():
            return None
        (log := logging.getLogger("transformers")).addFilter(_is_not_about_torch)
        # Imported late, and not through AutoTokenizer, which takes several seconds more where torch is installed.
        from transformers import PreTrainedTokenizerFast

        log.removeFilter(_is_not_about_torch)
        try:
            return cls(PreTrainedTokenizerFast.from_pretrained(folder))
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ValueError(f"the tokenizer in {folder} could not be read: {error}") from error

    def encode(self, prompts: Sequence[Any]) -> list[Any]:
        """Replaces each `Text` by its ids. Together, because the tokenizer then uses every core."""
        texts, encoded = [each for each in prompts if isinstance(each, Text)], {}
        for templated in {text.templated for text in texts}:
            alike = [text.characters for text in texts if text.templated == templated]
            encoded[templated] = iter(self._encode(alike, add_special_tokens=not templated))
        return [next(encoded[each.templated]) if isinstance(each, Text) else each for each in prompts]

    def checked(self, text: str, max_context: int, *, templated: bool = False) -> Text:
        if not text:
            raise ValueError("the prompt is empty")
        if len(text) > max_context * self._longest_token:
            raise ValueError(
                f"the prompt's {len(text)} characters cannot fit in max_context={max_context} tokens (at most the "
                "model's limit, and the pool's size, which kv_tokens or offload=True raises)"
            )
        text.encode()  # Names a stray surrogate, which the tokenizer would report as a wrong type.
        return Text(text, templated)

    def render(self, conversation: Conversation, max_context: int, options: Mapping[str, Any]) -> Text:
        check_conversation(conversation)
        if not self.wrapped.chat_template:
            raise ValueError("the model has no chat template; use generate (on the command line, --raw)")
        template = self.wrapped.get_chat_template(tools=options.get("tools"))
        try:
            _check_options(template, options)
            options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
            text = self.wrapped.apply_chat_template(list(conversation), tokenize=False, **options)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the model's chat template failed: {error}") from error
        return self.checked(text, max_context, templated=True)

    def around_message(self, max_context: int, options: Mapping[str, Any]) -> tuple[str, str]:
        """What the chat template puts before a user's message, and between it and the reply."""
        text = self.render([{"role": "user", "content": _MARK}], max_context, options)
        before, _, after = text.characters.partition(_MARK)
        return before, after

    def special_stops(self, stops: Sequence[str]) -> list[int]:
        """The ids of the stop strings that are special tokens, which decoded text never shows."""
        for stop, special in itertools.product(stops, self._special):
            if special in stop and stop not in self._special:
                raise ValueError(f"the stop string {stop!r} holds the special token {special}, which must stand alone")
        return [self._special[stop] for stop in stops if stop in self._special]

    def decode_after(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[str]:
        """The text that each pair's second ids add to its first. Decoded alone, a first word can lose its space."""
        texts = self._decode([part for before, ids in pairs for part in (before, before + ids)])
        return [_after(start, whole) for start, whole in itertools.batched(texts, 2)]

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        backend, splitting = self._backend, self.wrapped.split_special_tokens
        # The backend keeps the settings of its file or of its last call, until transformers puts them right.
        if backend is None or backend.truncation or backend.padding or backend.encode_special_tokens != splitting:
            options = {"add_special_tokens": add_special_tokens, "return_attention_mask": False, "verbose": False}
            return self.wrapped(texts, **options)["input_ids"]
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def _decode(self, texts: list[list[int]]) -> list[str]:
        if self._backend is None:
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            # Given a list, transformers would test the type of each id.
            return [self.wrapped.decode(np.array(ids), **options) for ids in texts]
        if len(texts) < _WORTH_THREADS:
            return [self._backend.decode(ids, skip_special_tokens=True) for ids in texts]
        return self._backend.decode_batch(texts, skip_special_tokens=True)


def _after(start: str, whole: str) -> str:
    """From the first character in which they differ."""
    while not whole.startswith(start):
        start = start[:-1]
    return whole[len(start) :]


def check_conversation(conversation: Any) -> None:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise ValueError(f"a conversation must be a non-empty list of messages, not {str(conversation)[:60]!r}")
    for message in conversation:
        if not (isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}):
            raise ValueError(f"a message must have a role and content, not {str(message)[:60]!r}")
    if all(message.get("content") == "" for message in conversation):
        raise ValueError("the prompt is empty")


def _check_options(template: str, options: Mapping[str, Any]) -> None:
    """Jinja would ignore an option that the template never uses."""
    if (wanted := options.keys() - {"continue_final_message"}) and (unknown := wanted - _names_in(template)):
        raise ValueError(f"it has no option {min(unknown)!r}")


@functools.lru_cache(8)
def _names_in(template: str) -> frozenset[str]:
    import jinja2

    return frozenset(text for _, kind, text in jinja2.Environment().lex(template) if kind == "name")


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    """Without PyTorch, transformers says that models won't be available, which is untrue of ours."""
    return not record.getMessage().startswith("PyTorch was not found")
