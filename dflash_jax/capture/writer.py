"""Gathers records into shards, and writes each on a thread of its own."""

import datetime
import secrets
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dflash_jax.capture.records import Header, Record
from dflash_jax.capture.shards import SUFFIX, Shard, shard_paths, write_shard

SHARD_BYTES = 2**27
# More than a shard's header and a record's entries in its index take.
_SHARD_OVERHEAD, _RECORD_OVERHEAD = 2048, 16


class ShardWriter:
    """Raises at once for a folder of other captures. After that, `failures` lists each record that is not kept."""

    def __init__(self, folder: Path, header: Header, max_gib: float = float("inf")) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        paths = shard_paths(folder)
        if paths and (difference := Shard(paths[0]).header.difference(header)):
            raise ValueError(f"{folder} already holds captures {difference}; choose another folder")
        self._folder, self._header, self._max_gib = folder, header, max_gib
        self._used = sum(path.stat().st_size for path in paths)
        self._records: dict[Hashable, Record] = {}
        self._gathered = 0
        self._disk = ThreadPoolExecutor(1, "capture-disk")
        self._writing: Future[None] | None = None
        self.failures: dict[Hashable, str] = {}

    def add(self, key: Hashable, record: Record) -> None:
        size = record.bits.nbytes + record.scales.nbytes + 2 * record.tokens.nbytes + _RECORD_OVERHEAD
        size += 0 if self._records else _SHARD_OVERHEAD + len(self._header.target)
        try:
            record.check(self._header)
            if self._used + size > self._max_gib * 2**30:
                raise ValueError(f"{self._folder} would pass its budget of {self._max_gib:g} GiB")
        except ValueError as error:
            self.failures[key] = str(error)
            return
        self._records[key] = record
        self._used, self._gathered = self._used + size, self._gathered + size
        if self._gathered >= SHARD_BYTES:
            self._flush()

    def close(self) -> None:
        """Waits until every record is on the disk, or among the failures."""
        self._flush()
        self._disk.shutdown()

    def _flush(self) -> None:
        if self._writing:
            self._writing.result()  # A slow disk must slow the caller, rather than fill the memory.
        if self._records:
            self._writing = self._disk.submit(self._write, self._records)
            self._records, self._gathered = {}, 0

    def _write(self, records: dict[Hashable, Record]) -> None:
        name = f"{datetime.datetime.now(datetime.UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(4)}{SUFFIX}"
        try:
            write_shard(self._folder / name, self._header, list(records.values()))
        except Exception as error:  # Nobody waits for this thread's last result.
            self.failures |= dict.fromkeys(records, str(error) or repr(error))
