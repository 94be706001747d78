"""Who holds each page of a pool, and which pages still hold a prefix that a later request may want."""

import collections
import hashlib

import numpy as np


class Pages:
    """A page is free or held, never both. A free page keeps its key, and so can be found, until it is taken again."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size
        self.holders = [0] * count
        # In the order in which they are taken: those with no key, then the longest unused.
        self._free = collections.OrderedDict.fromkeys(range(count))
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def take(self) -> int:
        page = next(iter(self._free))
        self.forget(page)
        return self.hold(page)

    def hold(self, page: int) -> int:
        self._free.pop(page, None)
        self.holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._keys)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_key and page not in self._keys:
            self._by_key[key], self._keys[page] = page, key

    def forget_all(self) -> None:
        self._by_key, self._keys = {}, {}

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]


class Lease:
    """One sequence's pages, of which the first `length` tokens are written, or will be by work already dispatched.

    A full page's key covers the text up to the token after it, because a drafter sees each state with its next token.
    """

    def __init__(self, pages: Pages, kind: bytes | None) -> None:
        """It shares pages only with leases of its `kind`, and with none if that is None."""
        self._pages, self._kind = pages, kind
        self.ids: list[int] = []
        self.length = self._offered = 0
        self._keys: list[bytes] = []

    def lacking(self, tokens: int) -> int:
        """The pages that it must yet take to hold that many."""
        return max(-(-tokens // self._pages.size) - len(self.ids), 0)

    def cover(self, tokens: int) -> None:
        self.ids += [self._pages.take() for _ in range(self.lacking(tokens))]

    def lacks_keys(self, tokens: int) -> bool:
        """Whether a text that long has pages whose keys it has yet to work out."""
        return self._kind is not None and tokens > (len(self._keys) + 1) * self._pages.size

    def read(self, text: np.ndarray) -> None:
        """Works out the keys for `text`, which continues any that it was given before."""
        size = self._pages.size
        if self._kind is None:
            return
        for start in range(len(self._keys) * size, len(text) - size, size):
            before = self._keys[-1] if self._keys else self._kind
            self._keys.append(hashlib.sha256(before + text[start : start + size + 1].tobytes()).digest())

    @property
    def next_key(self) -> bytes | None:
        """Of the page that it would fill next."""
        index = self.length // self._pages.size
        return self._keys[index] if index < len(self._keys) else None

    def found(self) -> list[int]:
        """The pages in the pool that hold what it would write next."""
        pages = []
        for key in self._keys[self.length // self._pages.size :]:
            if (page := self._pages.find(key)) is None:
                break
            pages.append(page)
        return pages

    def adopt(self) -> int:
        """Takes those in place of its own. Returns the tokens that this saves."""
        if not (found := [self._pages.hold(page) for page in self.found()]):
            return 0
        first, before = self.length // self._pages.size, self.length
        for page in self.ids[first : first + len(found)]:
            self._pages.release(page)
        self.ids[first : first + len(found)] = found
        self.length = (first + len(found)) * self._pages.size
        self._offered = first + len(found)
        return self.length - before

    def advance(self, length: int) -> None:
        """Offers the pages that are now full, each once the token after it is known."""
        ready = min(length // self._pages.size, len(self._keys))
        for index in range(self._offered, ready):
            self._pages.publish(self.ids[index], self._keys[index])
        self.length, self._offered = length, ready

    def release(self, *, spoilt: bool = False) -> None:
        for page in reversed(self.ids):  # A prefix's end is the first of it to go.
            if spoilt:
                self._pages.forget(page)
            self._pages.release(page)
        self.ids, self.length, self._offered = [], 0, 0
