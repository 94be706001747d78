"""One request's text, piece by piece."""

from collections.abc import Iterator

from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner


class Stream(Iterator[str]):
    """Yields text as rounds produce it, never part of a character or of a stop string.

    `completion` is set once it ends. It may be abandoned, or paused while the engine does other work.
    """

    def __init__(self, runner: Runner, request: Request) -> None:
        self._runner, self._request = runner, request
        self._rounds = runner.serve([request])
        self._sent = 0
        self.completion: Completion | None = None

    def __next__(self) -> str:
        request = self._request
        while self.completion is None:
            with self._runner.lock:
                if next(self._rounds, None) is None and request.running:  # An interrupt killed the generator.
                    self._rounds = self._runner.serve([request])
            piece = (request.text() or "")[self._sent :]
            self._sent += len(piece)
            if not request.running:
                self.completion = request.completion()
            if piece:
                return piece
        if self.completion.error:
            raise RuntimeError(self.completion.error)
        raise StopIteration
