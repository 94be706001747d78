"""A run's folder: who may use it, and the settings that its contents were made with."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any, Self

from dflash_jax import files
from dflash_jax.drafters.export import FILES
from dflash_jax.models.checkpoint import Source, read_json
from dflash_jax.training.data import ANSWERS, HELD_OUT

FORMAT = 1
CHECKPOINTS, REPORT, _RUN = "checkpoints", "report.json", "run.json"


class RunFolder:
    """Takes a folder that is new, empty or an earlier run's, and keeps other runs out of it."""

    def __init__(self, path: Source) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ValueError(f"out must be a folder, not {path!r}")
        self.path = Path(path).expanduser()
        if self.path.is_file():
            raise NotADirectoryError(f"{path} is a file; out must be a folder")
        self._run: dict[str, Any] = {}
        self._trained = False

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.path, os.O_RDONLY)
        try:
            self._take()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._lock)

    def claim(self, of_data: dict[str, Any], others: dict[str, Any]) -> None:
        """Raises unless whatever the folder holds was made with these settings. Answers depend only on `of_data`."""
        settings, earlier = json.loads(json.dumps(others | of_data)), self._run.get("settings", {})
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
            files.write_json(self.path / _RUN, self._run)

    @property
    def shards(self) -> list[str] | None:
        """Those that a checkpoint was trained on. Any that came later would change the order."""
        return self._run.get("shards") if self._trained else None

    @shards.setter
    def shards(self, names: list[str]) -> None:
        self._run["shards"] = names
        files.write_json(self.path / _RUN, self._run)

    def _take(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(f"another run is using {self.path}") from None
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
