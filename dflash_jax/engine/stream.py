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
        self._before, self._sent = request.prompt, 0
        self.completion: Completion | None = None

    def __next__(self) -> str:
        request = self._request
        while self.completion is None:
            with self._runner.lock:
                if next(self._rounds, "ended") == "ended" and request.running:  # An interrupt killed the generator.
                    self._rounds = self._runner.serve([request])
            fresh = request.shown[self._sent :]
            piece = self._tokenizer.decode_after(self._before, fresh)
            if not request.running:
                self.completion = request.completion("".join(self._pieces) + piece)
            elif piece.endswith("\N{REPLACEMENT CHARACTER}"):
                continue
            if piece:
                self._pieces.append(piece)
                self._before, self._sent = fresh, self._sent + len(fresh)
                return piece
        if request.status == Status.ERROR:
            raise FloatingPointError(self.completion.error)
        raise StopIteration
