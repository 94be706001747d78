"""One call of `generate` or `chat`: steps the engine until its requests end, with the caller's hooks and a bar."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from dflash_jax import checks
from dflash_jax.engine.request import Completion, Request
from dflash_jax.engine.runner import Runner
from dflash_jax.progress import progress_bar

type OnToken = Callable[[int, int], object] | None
type Cancelled = Callable[[], object] | None

_QUIET_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Call:
    on_token: OnToken
    cancelled: Cancelled
    progress: bool | None

    def __post_init__(self) -> None:
        for name, hook in {"on_token": self.on_token, "cancelled": self.cancelled}.items():
            if not (hook is None or callable(hook)):
                raise ValueError(f"{name} must be a function, not {hook!r}")
        if self.progress is not None:
            checks.flag("progress", self.progress)

    def run(self, runner: Runner, requests: Sequence[Request]) -> list[Completion]:
        indices, told = {request: index for index, request in enumerate(requests)}, dict.fromkeys(requests, 0)
        news: dict[Request, None] = {}
        done: dict[Request, Completion] = {}
        runner.submit(requests, news)
        with self._bar(len(requests)) as bar:
            while len(done) < len(requests):
                if self.cancelled and self.cancelled():
                    runner.cancel(requests)
                changed = runner.step(news)
                Request.decode_ended(changed)
                for request in changed:
                    ended = not request.running  # Before its tokens are read, for another thread may be stepping.
                    if self.on_token:
                        for token in request.output[told[request] :]:
                            self.on_token(indices[request], token)
                            told[request] += 1
                    if ended:
                        done[request] = request.completion()  # Now, while the device is busy.
                        if request.recorder:
                            request.recorder.finish(request)
                bar.update(len(done) - bar.n)
        return [done[request] for request in requests]

    def _bar(self, total: int) -> Any:
        if self.progress is None and total > 1:
            return progress_bar(None, total=total, unit="prompt", delay=_QUIET_SECONDS, leave=False)
        return progress_bar(bool(self.progress), total=total, unit="prompt")
