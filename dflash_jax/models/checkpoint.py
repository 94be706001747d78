"""A Hugging Face checkpoint, on disk or on the hub: its JSON files and its tensors."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import safetensors
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from dflash_jax.sharding import along

type Source = str | os.PathLike[str]

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "mask_embedding.pt"]


class Checkpoint:
    """A folder or hub id. Weights are downloaded only when opened, so a config that cannot work fails early."""

    def __init__(self, source: Source) -> None:
        self.name, self.folder = os.fspath(source), Path(source).expanduser()
        if self.folder.is_file():
            raise NotADirectoryError(f"{source} is a file; give the folder that holds config.json")
        self._on_hub = not self.folder.is_dir()
        self._download(_SMALL_FILES)
        if not (self.folder / "config.json").exists():
            raise FileNotFoundError(f"{source} has no config.json, so it holds no model or finished drafter")
        self.config = read_json(self.folder / "config.json")

    @classmethod
    def of(cls, source: "Source | Checkpoint") -> "Checkpoint":
        return source if isinstance(source, Checkpoint) else cls(source)

    def generation_config(self) -> dict[str, Any]:
        """The model's recommended settings. Its stop tokens come from `config.json` unless it names its own."""
        path = self.folder / "generation_config.json"
        own = {name: value for name, value in (read_json(path) if path.exists() else {}).items() if value is not None}
        return {"eos_token_id": self.config.get("eos_token_id")} | own

    def tensors(self, dtype: DTypeLike) -> "Tensors":
        self._download([*_SMALL_FILES, "model*.safetensors"])
        return Tensors(self.folder, dtype)

    def _download(self, patterns: list[str]) -> None:
        if not self._on_hub:
            return
        from huggingface_hub import snapshot_download  # Slow to import, and folders don't need it.

        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns="*/*"))
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            message = f"{self.name} is not a folder, and the hub did not provide it: {reason}"
            raise FileNotFoundError(message) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


class Tensors:
    """Hands out a checkpoint's tensors one at a time, on the device, and notices any that nobody took."""

    def __init__(self, folder: Path, dtype: DTypeLike) -> None:
        self._folder, self._dtype = folder, dtype
        self._shards: dict[str, tuple[Any, str]] = {}  # With the name that each has there.
        names = ["model.safetensors"]
        if not (folder / names[0]).exists() and (folder / _INDEX).exists():
            weight_map = read_json(folder / _INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise ValueError(f"{folder / _INDEX} has no weight_map")
            names = sorted({str(name) for name in weight_map.values()})
        for name in names:
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing; only safetensors weights are read")
            try:
                shard = safetensors.safe_open(folder / name, framework="numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{folder / name} is damaged: {error}") from error
            self._shards |= {key: (shard, key) for key in shard.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def rename(self, spell: Callable[[str], str | None]) -> None:
        """Leaves out those that it spells as None."""
        spelt = [(new, place) for name, place in self._shards.items() if (new := spell(name))]
        self._shards = dict(spelt)
        if twice := [place[1] for name, place in spelt if self._shards[name] is not place]:
            raise ValueError(f"{self._folder} has {twice[0]} under two names")

    def stored_types(self) -> dict[str, str]:
        return {name: shard.get_slice(name).get_dtype() for shard, name in self._shards.values()}

    def take(self, name: str, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """In `dtype`, if that is not the model's."""
        shard, name = self._pop(name, shape, dtype := dtype or self._dtype)
        return jax.device_put(shard.get_tensor(name).astype(dtype, copy=False))

    def take_parts(self, name: str, *shape: int, mesh: Mesh, axis: int, parts: int) -> Array:
        """Cuts an axis into `parts`, and reads for each device only its own. With fewer parts, neighbours share one."""
        shard, name = self._pop(name, shape, self._dtype)
        size = shape[axis] // parts

        def read(index: Any) -> Any:
            start = (index[axis].start or 0) // size * parts // mesh.size * size
            return shard.get_slice(name)[(*index[:axis], slice(start, start + size))].astype(self._dtype, copy=False)

        sharding = cast(NamedSharding, along(mesh, axis))
        return jax.make_array_from_callback((*shape[:axis], size * mesh.size, *shape[axis + 1 :]), sharding, read)

    def finish(self, *, unused: tuple[str, ...] = ()) -> None:
        """Refuses a checkpoint with tensors left over, but for those whose names end as in `unused`."""
        if unknown := sorted(name for name in self._shards if not name.endswith(unused)):
            raise ValueError(f"{self._folder} has {len(unknown)} unknown tensors, such as {', '.join(unknown[:3])}")

    def _pop(self, name: str, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Any, str]:
        if name not in self._shards:
            raise ValueError(f"{self._folder} has no tensor {name}")
        shard, name = self._shards.pop(name)
        header, integer = shard.get_slice(name), jnp.issubdtype(dtype, jnp.integer)
        if header.get_dtype() not in (("I32", "I64") if integer else ("BF16", "F16", "F32")):
            raise ValueError(f"{name} in {self._folder} is stored as {header.get_dtype()}, which is not supported")
        if tuple(header.get_shape()) != shape:
            raise ValueError(f"{name} in {self._folder} has shape {header.get_shape()}; config.json implies {[*shape]}")
        return shard, name
