"""A completion's text, decoded as its tokens come."""

from collections.abc import Sequence

import numpy as np

from dflash_jax.engine.text import Tokenizer

# The prompt tokens that can affect how the first output token is spelt.
_CONTEXT = 16


class Transcript:
    """`text` never ends in part of a character, until `final` says that no more will come."""

    def __init__(self, tokenizer: Tokenizer, prompt: np.ndarray, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self._context = tokenizer, stops, prompt[-_CONTEXT:].tolist()
        self.restart()

    def restart(self) -> None:
        # Only the tokens after the last clean character boundary are decoded again.
        self._before, self._settled_tokens, self._settled_text = self._context, 0, ""
        self.text, self.stopped = "", False

    def read(self, output: list[int], count: int, *, final: bool = False) -> None:
        """Catches up with the first `count` tokens of `output`."""
        if unsettled := self._unsettled(output, count):
            [tail] = self._tokenizer.decode_after([(self._before, unsettled)])
            self._take(unsettled, count, tail, final=final)

    @staticmethod
    def finish(ended: Sequence[tuple["Transcript", list[int], int]]) -> None:
        """A final `read` for each. Together, because their tokenizer then uses every core."""
        left = [(each, ids, count) for each, output, count in ended if (ids := each._unsettled(output, count))]
        tails = left[0][0]._tokenizer.decode_after([(each._before, ids) for each, ids, _ in left]) if left else []
        for (each, ids, count), tail in zip(left, tails, strict=True):
            each._take(ids, count, tail, final=True)

    def stops_at(self, output: list[int], count: int) -> bool:
        """Whether the last of those tokens completes a stop string. If so, the text ends before that string."""
        self.read(output, count - 1)
        old = len(self.text)
        self.read(output, count)
        starts = [self.text.find(stop, max(old - len(stop) + 1, 0)) for stop in self._stops]
        if found := [start for start in starts if start >= 0]:
            self.text, self.stopped = self.text[: min(found)], True
        return self.stopped

    def lengths_at(self, output: list[int], counts: Sequence[int]) -> list[int]:
        """The whole characters in the text after each of those rising counts of tokens."""
        replay, lengths = Transcript(self._tokenizer, np.array(self._context), ()), [0]
        for count in counts:
            replay.read(output, count)
            lengths.append(max(len(replay.text), lengths[-1]))  # Bytes that spoil a character can shorten the text.
        return lengths[1:]

    @property
    def certain(self) -> str:
        """The text without an ending that may grow into a stop string."""
        text = self.text
        for start in range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

    def _unsettled(self, output: list[int], count: int) -> list[int]:
        return [] if self.stopped else output[self._settled_tokens : count]

    def _take(self, unsettled: list[int], count: int, tail: str, *, final: bool) -> None:
        whole = tail if final else tail.rstrip("\N{REPLACEMENT CHARACTER}")
        self.text = self._settled_text + whole
        if tail and whole == tail:
            self._before, self._settled_tokens, self._settled_text = unsettled, count, self.text
