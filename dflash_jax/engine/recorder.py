"""One call's capture: takes each dispatch's committed states from the device, and hands on each request's record."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32, UInt8

from dflash_jax import checks
from dflash_jax.capture import Capture, Header, Record, ShardWriter, quantize
from dflash_jax.drafters import Committed, Drafter
from dflash_jax.drafters.dflash_files import default_taps
from dflash_jax.engine.completion import Completion
from dflash_jax.models import DeepseekV4, Target
from dflash_jax.models.checkpoint import Source

if TYPE_CHECKING:
    from dflash_jax.engine.request import Request

# Each holds its rows on the device until they are fetched.
_MOST_DISPATCHES = 8


class Rows(NamedTuple):
    """What a dispatch committed: in each round, a slot's first `counts` rows, from position `starts`."""

    starts: Int32[Array, "*rounds slots"]
    counts: Int32[Array, "*rounds slots"]
    bits: UInt8[Array, "*rounds slots rows layers hidden"]
    scales: Float32[Array, "*rounds slots rows layers"]

    @classmethod
    def of(cls, committed: Committed, layers: int) -> Self:
        """From one round's."""
        bits, scales = quantize(committed.taps.reshape(*committed.taps.shape[:2], layers, -1))
        return cls(committed.table.lengths, committed.counts, bits, scales)


class _Buffer:
    """A request's rows so far. Untouched memory costs nothing, so it has room for all that can come."""

    def __init__(self, rows: int, header: Header) -> None:
        self.bits = np.empty((rows, len(header.layers), header.hidden_size), np.uint8)
        self.scales, self.filled = np.empty(self.bits.shape[:2], np.float32), 0

    def put(self, start: int, bits: np.ndarray, scales: np.ndarray) -> None:
        """Rows that are computed again, after a preemption, replace the old. None can follow a gap."""
        if start <= self.filled:
            end = min(start + len(bits), len(self.bits))
            self.bits[start:end], self.scales[start:end] = bits[: end - start], scales[: end - start]
            self.filled = max(self.filled, end)


class Recorder:
    """All of its work is on one thread, in the order of the calls. Nothing that goes wrong there reaches the engine."""

    def __init__(self, options: Capture, header: Header) -> None:
        self.header, self._most_rows = header, options.max_tokens - 1
        self._writer = ShardWriter(Path(options.folder).expanduser(), header, options.max_gib)
        self._thread = ThreadPoolExecutor(1, "capture")
        self._fetches: collections.deque[Future[None]] = collections.deque()
        self._open: dict[Request, _Buffer] = {}
        self._finished: set[Request] = set()

    @classmethod
    def of(cls, capture: Source | Capture, target: Target, drafter: Drafter, name: str, fingerprint: str) -> Self:
        """By default it keeps the layers that the drafter taps."""
        if isinstance(target, DeepseekV4):
            raise ValueError("capture is not supported for DeepSeek-V4, whose states are several streams")
        capture, layers = capture if isinstance(capture, Capture) else Capture(capture), target.layer_count
        taps = (drafter.taps or default_taps(layers)) if capture.taps is None else capture.taps
        taps = checks.taps("the capture's taps", taps, layers)
        return cls(capture, Header.of(target, name, fingerprint, taps, capture.final_state))

    def add(self, rows: Rows, layers: tuple[int, ...], requests: Mapping[int, "Request"]) -> None:
        """`requests` are by slot, and `layers` are those in `rows`."""
        self._fetches.append(self._later(lambda: self._fetch(rows, layers, requests), *requests.values()))
        if len(self._fetches) > _MOST_DISPATCHES:
            self._fetches.popleft().result()

    def finish(self, request: "Request") -> None:
        if request not in self._finished:
            self._later(lambda: self._keep(request), request)
            self._finished.add(request)

    def close(self, requests: Sequence["Request"], completions: list[Completion]) -> list[Completion]:
        """Finishes them all, and waits for the disk. Their completions gain the cause for each that was not kept."""
        for request in requests:
            self.finish(request)
        self._thread.shutdown()
        self._writer.close()
        if not (failures := self._writer.failures):
            return completions
        cause = next(iter(failures.values()))
        logging.getLogger("dflash_jax").warning(
            "%d of %d requests were not captured: %s", len(failures), len(requests), cause
        )
        return [
            dataclasses.replace(out, capture_error=failures.get(request))
            for out, request in zip(completions, requests, strict=True)
        ]

    def _later(self, task: Callable[[], None], *requests: "Request") -> Future[None]:
        def run() -> None:
            try:
                task()
            except Exception as error:
                self._writer.failures |= dict.fromkeys(requests, repr(error))

        return self._thread.submit(run)

    def _fetch(self, rows: Rows, layers: tuple[int, ...], requests: Mapping[int, "Request"]) -> None:
        by_round = (each if rows.starts.ndim == 2 else each[None] for each in jax.device_get(rows))
        starts, counts, bits, scales = (each.swapaxes(0, 1) for each in by_round)
        # A slot's rounds follow on from each other, so its committed rows are one run.
        committed = np.arange(bits.shape[2]) < counts[..., None]
        bits, scales = bits[committed], scales[committed]
        if layers != self.header.layers:
            own = [layers.index(layer) for layer in self.header.layers]
            bits, scales = bits[:, own], scales[:, own]
        bounds, firsts = [0, *counts.sum(axis=1).cumsum().tolist()], starts[:, 0].tolist()
        for slot, request in requests.items():
            if request not in self._open:
                room = min(len(request.prompt) + request.params.max_new_tokens - 1, self._most_rows)
                self._open[request] = _Buffer(room, self.header)
            run = slice(bounds[slot], bounds[slot + 1])
            self._open[request].put(firsts[slot], bits[run], scales[run])

    def _keep(self, request: "Request") -> None:
        buffer, failures = self._open.pop(request, None), self._writer.failures
        tokens = np.concatenate([request.prompt, np.array(request.output, np.int32)])[: self._most_rows + 1]
        if request in failures or not (request.output or request.error):
            return
        rows = len(tokens) - 1
        if request.error:
            failures[request] = f"the request failed: {request.error}"
        elif len(request.prompt) > rows:
            failures[request] = (
                f"its prompt's {len(request.prompt)} tokens leave no output within the cap of {rows + 1}"
            )
        elif buffer is None or buffer.filled < rows:
            failures[request] = "some of its states never reached the host"
        else:
            self._writer.add(request, Record(tokens, len(request.prompt), buffer.bits[:rows], buffer.scales[:rows]))
