"""A run's folder: who may use it, and the settings that its contents were made with."""

import contextlib
import fcntl
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from dflash_jax import files
from dflash_jax.capture import Captures
from dflash_jax.capture.shards import Shard
from dflash_jax.drafters.export import FILES
from dflash_jax.models.checkpoint import Source, read_json
from dflash_jax.training.data import ANSWERS, HELD_OUT
from dflash_jax.training.team import Team

FORMAT = 1
CHECKPOINTS, REPORT, _RUN = "checkpoints", "report.json", "run.json"


class RunFolder:
    """Takes a folder that is new, empty or an earlier run's, and keeps other runs out of it.

    The team's leader holds it and writes to it. The others go by what the leader found there.
    """

    def __init__(self, path: Source, team: Team) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"out must be a folder, not {path!r}")
        self.path = Path(path).expanduser()
        if self.path.is_file():
            raise NotADirectoryError(f"{path} is a file; out must be a folder")
        # Orbax finds a checkpoint's parts with a glob that it does not escape, and says nothing if it finds none.
        if re.search(r"\[[^/]+\]", str(whole := self.path.resolve())):
            raise ValueError(f"Orbax cannot save under a path with square brackets, so out cannot be {whole}")
        self._run: dict[str, Any] = {}
        self._team, self._trained = team, False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._team.leads:
                stack.enter_context(_locked(self.path))
                self._inspect()
            finished = self._trained and all((self.path / name).exists() for name in (REPORT, *FILES[:2]))
            self._run, self._trained, self.finished = self._team.leaders((self._run, self._trained, finished))
            self._held = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._held.close()

    def claim(self, of_data: dict[str, Any], others: dict[str, Any]) -> None:
        """Raises unless whatever the folder holds was made with these settings. Answers depend only on `of_data`."""
        settings, earlier = json.loads(json.dumps(others | of_data)), self._run.get("settings", {})
        self._team.check_same(**settings)
        answered = any((self.path / name).is_dir() for name in (ANSWERS, HELD_OUT))
        for name in settings if self._trained else of_data if answered else ():
            if settings[name] != earlier.get(name):
                reuse = f" (as captures, {self.path / ANSWERS} reuses its answers)" * (self.path / ANSWERS).is_dir()
                raise ValueError(
                    f"{self.path} holds a run with {name}={earlier.get(name)}, not {settings[name]}; "
                    f"repeat its settings to resume it, or choose another folder{reuse}"
                )
        if not self._trained:
            self._run = {"format": FORMAT, "settings": settings}
            self._write_run()
        self._team.meet()
        if not (self.path / _RUN).exists():
            raise FileNotFoundError(f"{self.path} is not the folder that the first process writes; they must share one")

    @property
    def has_data(self) -> bool:
        """Whether its texts are fixed, as they are once there is a checkpoint."""
        return self._trained and "shards" in self._run

    def captures(self, place: Source) -> Captures:
        """Only the shards that its checkpoint was trained on, for any others would change the order."""
        found = Captures(place)
        if not self.has_data:
            return found
        kept, present = self._run["shards"], _checksums(found.shards)
        if lost := [name for name in kept if present.get(name) != kept[name]]:
            raise ValueError(
                f"{self.path} holds a run on other captures: {Path(place) / lost[0]} is missing or has changed; "
                "give the same ones to resume it, or choose another folder"
            )
        if added := len(present) - len(kept):
            logging.getLogger("dflash_jax").warning(
                "%d shards came to %s after this run began, and are left out; use another folder for them", added, place
            )
        return Captures(place, list(kept))

    def fix_data(self, shards: Iterable[Shard]) -> None:
        if not self.has_data:
            self._run["shards"] = _checksums(shards)
            self._team.check_same(shards_checksum=zlib.crc32(json.dumps(self._run["shards"]).encode()))
            self._write_run()

    def _write_run(self) -> None:
        if self._team.leads:
            files.write_json(self.path / _RUN, self._run)

    def _inspect(self) -> None:
        if not (self.path / _RUN).exists():
            names = sorted(path.name for path in self.path.iterdir() if path.suffix != files.PARTIAL)
            if shown := [name for name in names if not name.startswith(".")]:
                raise FileExistsError(f"{self.path} holds {shown[0]} and no run to resume; choose another folder")
            return
        self._run = read_json(self.path / _RUN)
        if not (isinstance(self._run.get("settings"), dict) and (version := self._run.get("format"))):
            raise FileExistsError(f"{self.path / _RUN} is not a training run's; choose another folder")
        if version != FORMAT:
            raise ValueError(f"{self.path} has format {version}, and this release reads {FORMAT}; upgrade dflash-jax")
        steps = [path for path in (self.path / CHECKPOINTS).glob("*") if path.name.isdigit()]
        self._trained = bool(steps) or (self.path / REPORT).exists()
        if not self._trained and any((self.path / name).exists() for name in FILES):
            raise FileExistsError(f"{self.path} holds a drafter and no checkpoint to resume; choose another folder")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Any folder that it has to make is removed again if nothing was put in it."""
    made = list(itertools.takewhile(lambda each: not each.exists(), [path, *path.parents]))
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(path, os.O_RDONLY))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"another run is using {path}") from None
        stack.callback(_remove_if_empty, made)
        yield


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _checksums(shards: Iterable[Shard]) -> dict[str, int]:
    return {shard.path.name: shard.checksum() for shard in shards}
