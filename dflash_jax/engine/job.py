"""A request's place in one pool: its pages, its slot, and how far prefill has read."""

import numpy as np

from dflash_jax.engine.pages import Lease, Pages
from dflash_jax.engine.request import Request


class Job:
    """It waits, then reads its text in prefill, then decodes. Under guidance its two branches do so together."""

    def __init__(self, request: Request, pages: Pages, *, shares: bool) -> None:
        self.request, self._pages = request, pages
        # The drafter writes nothing for a negative branch, so the two kinds cannot share pages.
        self.leases = [Lease(pages, bytes([kind]) if shares else None) for kind in range(len(request.branches))]
        self._prompt_lengths = [len(ids) for ids in request.branches]
        self._longest_prompt = max(self._prompt_lengths)
        self.borrowed = False  # Whether it has used pages that it did not write.
        self.passed_over = 0  # The prefill passes that have gone to others since its last.
        self._resumed = bool(request.output)
        self.slot = 0  # Its row in the batch, which changes when that is rebuilt.
        self.home = 0  # Where a stateful model keeps its state, for as long as it is admitted.
        self.decoding = False
        self.to_read = 0  # When it was admitted, which decides the chunk that it takes when alone.
        self.room = 0  # The output that its pages can hold.
        self.assured = 0  # The output that it will have reached, or ended before, once all dispatched work is done.

    @property
    def length(self) -> int:
        """Of its longer branch."""
        return self._longest_prompt + len(self.request.output)

    @property
    def unread(self) -> list[int]:
        """As `DecodeState.unread`."""
        output = max(len(self.request.output) - 1, 0)
        return [length + output - lease.length for length, lease in zip(self._prompt_lengths, self.leases, strict=True)]

    @property
    def growing(self) -> bool:
        return self.room < self.request.params.max_new_tokens

    def lacking(self, output: int) -> int:
        """The pages that it must yet take to hold that much output."""
        return sum(each.lacking(n + output) for n, each in zip(self._prompt_lengths, self.leases, strict=True))

    def outgrows_pool(self, output: int) -> bool:
        return self.lacking(output) + sum(len(lease.ids) for lease in self.leases) > self._pages.count

    def cover(self, output: int) -> None:
        for length, lease in zip(self._prompt_lengths, self.leases, strict=True):
            lease.cover(length + output)
        rooms = zip(self._prompt_lengths, self.leases, strict=True)
        self.room = min(len(lease.ids) * self._pages.size - length for length, lease in rooms)

    def price(self) -> int:
        """The free pages that its text would take, given those that others hold and it can share."""
        self._read_text()
        shared = sum(self._pages.holders[page] > 0 for lease in self.leases for page in lease.found())
        return self.lacking(len(self.request.output)) - shared

    def admit(self, slot: int, home: int) -> None:
        self.slot, self.home = slot, home
        self.adopt()
        self.cover(len(self.request.output))
        # No longer than its prompt, so that resuming needs no larger chunk compiled.
        self.to_read = min(max(self.unread), self._longest_prompt)

    def adopt(self) -> None:
        """Skips whatever the pool already holds."""
        saved = [lease.adopt() for lease in self.leases]
        self.borrowed |= any(saved)
        if not self._resumed:
            self.request.cached_tokens = min(self.request.cached_tokens + saved[0], self._prompt_lengths[0] - 1)

    def ends_prefill(self, chunk: int) -> bool:
        return max(self.unread) <= chunk

    def prefilled(self, chunk: int) -> None:
        """Follows what `decoding.prefill` does on the device."""
        self.decoding, output = self.ends_prefill(chunk), len(self.request.output)
        kept_back = not output and not self.decoding
        for lease, unread in zip(self.leases, self.unread, strict=True):
            lease.advance(lease.length + min(max(unread - kept_back, 0), chunk))
        self.assured, self.passed_over = max(output, 1), 0

    def catch_up(self) -> None:
        """Counts the rounds that the host has read."""
        if self.decoding and self.request.output:
            self._read_text()
            for lease, unread in zip(self.leases, self.unread, strict=True):
                lease.advance(lease.length + unread)

    def release(self, *, spoilt: bool) -> None:
        self.catch_up()
        for lease in self.leases:
            lease.release(spoilt=spoilt)
        self.decoding, self._resumed = False, True

    def _read_text(self) -> None:
        output = self.request.output
        for ids, lease in zip(self.request.branches, self.leases, strict=True):
            if lease.lacks_keys(len(ids) + len(output)):
                lease.read(np.concatenate([ids, np.array(output, np.int32)]))
