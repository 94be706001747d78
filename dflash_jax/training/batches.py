"""Packs texts end to end into batches of one shape, in an order that a seed and a count fix."""

import collections
import dataclasses
import itertools
import logging
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jaxtyping import Float32, Int32, UInt8

from dflash_jax.capture import Record
from dflash_jax.sharding import flattened
from dflash_jax.training import devices

_READERS = 4


class Batch(struct.PyTreeNode):
    tokens: Int32[Array, " rows"]
    next_tokens: Int32[Array, " rows"]
    positions: Int32[Array, " rows"]  # Each text starts at 0.
    anchors: Int32[Array, " blocks"]  # Rows, in order.
    remaining: Int32[Array, " blocks"]  # The tokens of its text that follow each anchor. 0 marks padding.
    # The records' states. With no layers, the target computes them.
    bits: UInt8[Array, "rows layers hidden"]
    scales: Float32[Array, "rows layers"]
    # Each of its devices has a part of every array's first axis, and does that part of the work on the batch.
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)
    layers: tuple[int, ...] = struct.field(pytree_node=False, default=())  # Those of `bits`, where that is known.

    @classmethod
    def shapes(cls, rows: int, blocks: int, layers: tuple[int, ...], hidden: int, mesh: Mesh | None = None) -> Self:
        layout: list[Any] = [((size,), "int32") for size in (rows, rows, rows, blocks, blocks)]
        layout += [((rows, len(layers), hidden), "uint8"), ((rows, len(layers)), "float32")]
        return cls(*list[Any](itertools.starmap(jax.ShapeDtypeStruct, layout))).replace(mesh=mesh, layers=layers)

    def divided(self, mesh: Mesh | None) -> Self:
        """Among all of the mesh's devices. Each of its processes must give the same whole batch."""
        mesh = flattened(mesh)
        devices.check_divisible(mesh, rows=len(self.tokens), anchors=len(self.anchors))
        return devices.put(self.replace(mesh=mesh), mesh, 0)


def first_anchor(record: Record) -> int:
    """The first token of output that has some context."""
    return max(record.prompt_length, 1)


@dataclasses.dataclass(frozen=True)
class Texts:
    """Some of `records`, each cut to a batch's `rows`."""

    records: Sequence[Record]
    rows: int
    indices: Int32[np.ndarray, " texts"]
    lengths: Int32[np.ndarray, " texts"]
    prompts: Int32[np.ndarray, " texts"]  # A hash of each.

    @classmethod
    def of(cls, records: Sequence[Record], rows: int, known_prompts: Sequence[np.ndarray] = ()) -> Self:
        """Those that have an anchor. It reads them all once.

        Where a record has no prompt length, its prompt is one of `known_prompts` that starts it, or else all of it.
        """

        def describe(record: Record) -> tuple[int, int, int]:
            tokens = record.tokens.astype(np.int32)
            fitting = (len(known) for known in known_prompts if np.array_equal(tokens[: len(known)], known))
            prompt = tokens[: record.prompt_length or next(fitting, None)]
            return first_anchor(record), min(len(record.bits), rows), zlib.crc32(prompt.data) >> 1

        firsts, lengths, prompts = np.array([*map(describe, records)], np.int32).T
        if not (usable := firsts < lengths).any():
            raise ValueError(f"none of the {len(records)} texts has two tokens of output in its first tokens={rows}")
        if too_long := np.count_nonzero(firsts >= rows):
            logging.getLogger("dflash_jax").warning(
                "%d of %d texts are left out, for their prompts fill tokens=%d", too_long, len(records), rows
            )
        return cls(records, rows, np.arange(len(records), dtype=np.int32), lengths, prompts).only(usable)

    def __len__(self) -> int:
        return len(self.indices)

    def only(self, kept: np.ndarray) -> Self:
        return type(self)(self.records, self.rows, self.indices[kept], self.lengths[kept], self.prompts[kept])

    def shuffled(
        self, anchors: int, seed: int = 0, read: int = 0, *, mesh: Mesh | None = None
    ) -> Generator[tuple[Batch, int]]:
        """Endless batches with random anchors, each with the count of texts `read`, from which the order resumes.

        They are the same with any `mesh`, among whose devices each is divided.
        """
        epoch, skipped = divmod(read, len(self))
        orders = (np.random.default_rng([seed, 0, each]).permutation(len(self)) for each in itertools.count(epoch))
        order = itertools.islice(map(int, itertools.chain.from_iterable(orders)), skipped, None)
        ready: collections.deque[tuple[Future[Batch], int]] = collections.deque()
        with ThreadPoolExecutor(_READERS, "batches") as readers:
            for group in self._groups(order, anchors):
                read += len(group)
                random = np.random.default_rng([seed, 1, read])
                ready.append((readers.submit(self._pack, group, anchors, random, mesh), read))
                if len(ready) > _READERS:
                    batch, count = ready.popleft()
                    yield batch.result(), count

    def in_order(self, anchors: int, *, mesh: Mesh | None = None) -> Iterator[Batch]:
        """Each text once, with its first anchor alone."""
        return (self._pack(group, anchors, None, mesh) for group in self._groups(range(len(self)), anchors))

    def _groups(self, order: Iterable[int], most: int) -> Iterator[list[int]]:
        group: list[int] = []
        room = self.rows
        for text in order:
            if self.lengths[text] > room or len(group) == most:
                yield group
                group, room = [], self.rows
            group.append(text)
            room -= self.lengths[text]
        yield group

    def _pack(self, group: list[int], count: int, random: np.random.Generator | None, mesh: Mesh | None) -> Batch:
        records, lengths = [self.records[index] for index in self.indices[group]], self.lengths[group]
        tokens, next_tokens, positions, remaining = np.zeros((4, self.rows), np.int32)
        bits = np.zeros((self.rows, *records[0].bits.shape[1:]), np.uint8)
        scales, eligible = np.zeros(bits.shape[:2], np.float32), np.zeros(self.rows, bool)
        for record, length, end in zip(records, lengths.tolist(), lengths.cumsum().tolist(), strict=True):
            at, first = slice(end - length, end), end - length + first_anchor(record)
            tokens[at], next_tokens[at] = record.tokens[:length], record.tokens[1 : length + 1]
            positions[at], remaining[at] = np.arange(length), np.arange(length, 0, -1)
            bits[at], scales[at] = record.bits[:length], record.scales[:length]
            eligible[first : end if random else first + 1] = True
        anchors = np.flatnonzero(eligible).astype(np.int32)
        anchors = np.sort(random.permutation(anchors)[:count]) if random else anchors
        padding = 0, count - len(anchors)
        blocks = np.pad(anchors, padding, "edge"), np.pad(remaining[anchors], padding)
        batch = Batch(*list[Any]((tokens, next_tokens, positions, *blocks, bits, scales)))
        return batch.replace(layers=records[0].layers).divided(mesh)
