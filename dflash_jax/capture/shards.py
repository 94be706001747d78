"""A shard: whole records, end to end, in one safetensors file."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from dflash_jax import checks, files
from dflash_jax.capture.records import Header, Record

FORMAT, VERSION, SUFFIX = "dflash-jax-capture", "1", ".safetensors"


def write_shard(path: Path, header: Header, records: Sequence[Record]) -> None:
    states = [record.bits for record in records]
    tensors = {
        "tokens": np.concatenate([record.tokens[:-1] for record in records], dtype=np.int32),
        "positions": np.concatenate([record.positions for record in records]),
        # A call of one prompt would wait for the copy.
        "states": np.concatenate(states) if len(states) > 1 else np.ascontiguousarray(states[0]),
        "scales": np.concatenate([record.scales for record in records]),
        "lengths": np.array([len(record.bits) for record in records], np.int32),
        "prompt_lengths": np.array([record.prompt_length for record in records], np.int32),
        "last_tokens": np.array([record.tokens[-1] for record in records], np.int32),
        "checksums": np.array([record.checksum() for record in records], np.uint32),
    }
    text = json.dumps(dataclasses.asdict(header))
    metadata = {"format": FORMAT, "version": VERSION, "header": text, "checksum": str(zlib.crc32(text.encode()))}
    files.write_tensors(path, tensors, metadata)


def shard_paths(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix == SUFFIX and not path.name.startswith("."))


class Shard(Sequence[Record]):
    """It keeps only its header. Each read opens the file, so that no page of it stays mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError(f"{path} is not a capture shard")
        if (version := metadata.get("version")) != VERSION:
            raise ValueError(f"{path} has format {version}, and this release reads {VERSION}; upgrade dflash-jax")
        with self._open() as file:
            if str(zlib.crc32(metadata["header"].encode())) != metadata["checksum"]:
                raise ValueError("its header fails its checksum")
            fields, [self._count] = json.loads(metadata["header"]), file.get_slice("lengths").get_shape()
        self.header = Header(**fields | {"taps": tuple(fields["taps"])})

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        return self._read(range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        [record] = self._read([range(len(self))[index]])
        return record

    def checksum(self) -> int:
        """Of its records' checksums."""
        with self._open() as file:
            return zlib.crc32(file.get_tensor("checksums").data)

    def _read(self, indices: Sequence[int]) -> Iterator[Record]:
        with self._open() as file:
            names = "lengths", "prompt_lengths", "last_tokens", "checksums"
            lengths, prompt_lengths, last_tokens, checksums = map(file.get_tensor, names)
            ends, by_row = lengths.cumsum(), [file.get_slice(name) for name in ("tokens", "positions")]
            # safetensors cannot slice an empty tensor.
            by_row += map(file.get_slice if self.header.layers else file.get_tensor, ("states", "scales"))
            for index in indices:
                rows = slice(int(ends[index] - lengths[index]), int(ends[index]))
                tokens, positions, bits, scales = (each[rows] for each in by_row)
                text = np.append(tokens, last_tokens[index])
                record = Record(text, int(prompt_lengths[index]), bits, scales, self.header.layers)
                with checks.about(f"record {index}: "):
                    if record.checksum() != checksums[index] or not np.array_equal(positions, record.positions):
                        raise ValueError("it fails its checksum")
                    record.check(self.header)
                yield record

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.path, framework="numpy") as file:
                yield file
        except (safetensors.SafetensorError, ValueError, LookupError, OverflowError) as error:
            raise ValueError(f"{self.path} is damaged: {error}") from None
