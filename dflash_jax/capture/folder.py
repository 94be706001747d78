"""A folder of shards: its records one at a time, or a summary and a check of them all."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dflash_jax import files
from dflash_jax.capture.records import Header, Record
from dflash_jax.capture.shards import Shard, shard_paths
from dflash_jax.models.checkpoint import Source


class Captures(Sequence[Record]):
    """Each record is read, and checked, when it is asked for. `names` chooses some of the shards."""

    def __init__(self, folder: Source, names: Sequence[str] | None = None) -> None:
        folder = Path(folder).expanduser().absolute()
        self.shards = [Shard(path) for path in ([folder / name for name in names] if names else _paths(folder))]
        self.header = self.shards[0].header
        for shard in self.shards:
            _check_alike(shard, self.header)
        self._starts = [0, *itertools.accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(self.shards)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index := range(len(self))[index], range):
            return [self[each] for each in index]
        shard = bisect.bisect_right(self._starts, index) - 1
        return self.shards[shard][index - self._starts[shard]]


@dataclasses.dataclass
class Summary:
    """The counts are of the sound shards. `faults` has a sentence for each of the others."""

    header: Header | None = None
    shards: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    longest: int = 0
    bytes: int = 0
    unfinished_files: int = 0  # Left by a writer that was killed, or is still at work. They are never read.
    faults: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        rows: dict[str, object] = {}
        if header := self.header:
            rows = {"target": f"{header.target} ({header.fingerprint})", "taps": " ".join(map(str, header.taps))}
            rows["final state"] = "no" if header.final_layer is None else "yes"
        rows |= {
            "requests": f"{self.requests:,}",
            "tokens": f"{self.prompt_tokens:,} of prompts and {self.output_tokens:,} of output",
            "longest": f"{self.longest:,} tokens",
            "shards": f"{self.shards:,} sound, of {self.bytes / 2**20:,.1f} MiB, and {len(self.faults):,} not",
        }
        if self.unfinished_files:
            rows["unfinished"] = f"{self.unfinished_files} (*{files.PARTIAL}; delete them once nothing is writing)"
        return "\n".join(f"{name:13}{value}" for name, value in rows.items())


def summarise(folder: Source) -> Summary:
    """Reads and checks every record."""
    folder = Path(folder).expanduser()
    summary = Summary(unfinished_files=len(list(folder.glob(f"*{files.PARTIAL}"))))
    for path in _paths(folder):
        try:
            shard = Shard(path)
            summary.header = summary.header or shard.header
            _check_alike(shard, summary.header)
            lengths = [(len(record.tokens), record.prompt_length) for record in shard]
        except (ValueError, OSError) as error:
            summary.faults.append(str(error))
            continue
        summary.shards += 1
        summary.requests += len(lengths)
        summary.prompt_tokens += sum(prompt for _, prompt in lengths)
        summary.output_tokens += sum(whole - prompt for whole, prompt in lengths)
        summary.longest = max(summary.longest, *(whole for whole, _ in lengths))
        summary.bytes += path.stat().st_size
    return summary


def _paths(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder")
    if not (paths := shard_paths(folder)):
        hint = "; `dflash-jax capture NEW --import-pt FOLDER` converts its .pt files" * any(folder.glob("*.pt"))
        raise ValueError(f"{folder} holds no capture shards{hint}")
    return paths


def _check_alike(shard: Shard, header: Header) -> None:
    if difference := shard.header.difference(header):
        raise ValueError(f"{shard.path} holds captures {difference}")
