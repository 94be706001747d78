"""One request's text, piece by piece."""

import weakref
from collections.abc import Iterator

from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner


class Stream(Iterator[str]):
    """Yields text as rounds produce it, never part of a character or of a stop string.

    `completion` is set once it ends. It may be paused while the engine does other work, and dropping it cancels it.
    """

    def __init__(self, runner: Runner, request: Request) -> None:
        self._runner, self._request = runner, request
        self._started, self._sent = False, 0
        self.completion: Completion | None = None
        weakref.finalize(self, runner.abandoned.append, request)

    def __next__(self) -> str:
        runner, request = self._runner, self._request
        while self.completion is None:
            with runner.lock:
                if not self._started and request not in runner.requests:
                    runner.submit([request], request.news)
                self._started = True
                if piece := (request.text() or "")[self._sent :]:
                    self._sent += len(piece)
                if not request.running:
                    self.completion = request.completion()
                if piece:
                    return piece
                if request.running:
                    runner.step(request.news)
        if self.completion.error:
            raise RuntimeError(self.completion.error)
        raise StopIteration

    def close(self) -> None:
        """Ends it with what it has."""
        self._runner.cancel([self._request])
        self.completion = self._request.completion()
