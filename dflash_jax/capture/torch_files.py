"""Imports captures that were saved from PyTorch, a `.pt` file for each request."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dflash_jax import files
from dflash_jax.capture.records import Header, Record
from dflash_jax.capture.shards import shard_paths
from dflash_jax.capture.writer import ShardWriter
from dflash_jax.models.checkpoint import Source

_KEYS = "positions", "tokens", "hid_e4m3", "scale"


def import_torch_files(source: Source, folder: Source, header: Header, before_reply: Sequence[int] = ()) -> list[str]:
    """Into a folder with no shards yet. Returns a sentence for each file that is left out.

    The files name neither their model nor their taps, so `header` is taken on trust. Nor do they hold a prompt's
    length: it is taken to end with the last `before_reply`, the ids that a chat template puts there.
    """
    source, folder = Path(source).expanduser(), Path(folder).expanduser()
    if not (paths := sorted(source.glob("*.pt"))):
        raise FileNotFoundError(f"{source} is not a folder with .pt files")
    if folder.is_dir() and shard_paths(folder):
        raise FileExistsError(f"{folder} already holds captures, which an import could repeat; choose another folder")
    try:
        import torch  # type: ignore[import-not-found]
    except ImportError:
        raise ValueError(f"{source} holds PyTorch files; install torch to import them") from None
    folder.mkdir(parents=True, exist_ok=True)
    # Staged, so that an import that is stopped can be run again.
    with tempfile.TemporaryDirectory(files.PARTIAL, dir=folder) as staging:
        with contextlib.closing(ShardWriter(Path(staging), header)) as writer:
            for path in paths:
                try:
                    saved = torch.load(path, map_location="cpu", weights_only=True)
                except Exception as error:  # Unpickling other bytes can raise anything.
                    writer.failures[path] = f"torch could not read it ({type(error).__name__})"
                    continue
                try:
                    writer.add(path, _record(saved, header, before_reply))
                except (ValueError, TypeError, RuntimeError) as error:
                    writer.failures[path] = str(error)
        for shard in shard_paths(Path(staging)):
            shard.rename(folder / shard.name)
    return [f"{path} was left out: {cause}" for path, cause in writer.failures.items()]


def _record(saved: Any, header: Header, before_reply: Sequence[int]) -> Record:
    if not isinstance(saved, dict) or not saved.keys() >= {*_KEYS}:
        raise ValueError(f"it is not a dict of {', '.join(_KEYS)}")
    positions, tokens, bits, scale = (np.asarray(saved[name]) for name in _KEYS)
    rows, taps = tokens.size, len(header.taps)
    if not np.array_equal(positions, np.arange(rows)):
        raise ValueError(f"its positions are not 0 to {rows - 1}, each once")
    if (bits.dtype, bits.shape, scale.shape) != (np.uint8, (rows, taps * header.hidden_size), (rows,)):
        raise ValueError(f"its states, {bits.dtype} {bits.shape}, are not {taps} taps of {header.hidden_size} bytes")
    # The last row has no token after it to learn.
    scales = scale[:-1, None].astype(np.float32).repeat(taps, axis=1)
    bits = bits.reshape(rows, taps, header.hidden_size)[:-1]
    return Record(tokens.astype(np.int32), _prompt_length(tokens, before_reply), bits, scales)


def _prompt_length(tokens: np.ndarray, ending: Sequence[int]) -> int:
    """0 if it is unknown."""
    if not 0 < len(ending) <= len(tokens):
        return 0
    starts = np.flatnonzero((np.lib.stride_tricks.sliding_window_view(tokens, len(ending)) == ending).all(axis=1))
    return int(starts[-1]) + len(ending) if len(starts) else 0
