"""One request's text, piece by piece."""

from collections.abc import Iterator

from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner
from dflash_jax.engine.text import Tokenizer
from dflash_jax.sampling import Status


class Stream(Iterator[str]):
    """Yields text as rounds produce it, never part of a character. `completion` is set once it ends.

    It may be abandoned, or paused while the engine does other work.
    """

    def __init__(self, runner: Runner, request: Request, tokenizer: Tokenizer) -> None:
        self._runner, self._request, self._tokenizer = runner, request, tokenizer
        self._rounds = runner.serve([request])
        self._pieces: list[str] = []
        # Only the tokens after the last clean character boundary are decoded again each round.
        self._before, self._settled_tokens, self._sent_since = request.prompt, 0, 0
        self.completion: Completion | None = None

    def __next__(self) -> str:
        request = self._request
        while self.completion is None:
            with self._runner.lock:
                if next(self._rounds, "ended") == "ended" and request.running:  # An interrupt killed the generator.
                    self._rounds = self._runner.serve([request])
            if piece := self._new_text():
                self._pieces.append(piece)
            if not request.running:
                self.completion = request.completion("".join(self._pieces))
            if piece:
                return piece
        if request.status == Status.ERROR:
            raise FloatingPointError(self.completion.error)
        raise StopIteration

    def _new_text(self) -> str:
        unsettled = self._request.shown[self._settled_tokens :]
        text = self._tokenizer.decode_after(self._before, unsettled)
        whole = text.rstrip("\N{REPLACEMENT CHARACTER}") if self._request.running else text
        piece = whole[self._sent_since :]
        self._sent_since += len(piece)
        if text and whole == text:
            self._before, self._settled_tokens, self._sent_since = unsettled, self._settled_tokens + len(unsettled), 0
        return piece
