"""Imports captures that were saved from PyTorch, a `.pt` file for each request."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from dflash_jax.capture.records import Header, Record
from dflash_jax.capture.shards import shard_paths
from dflash_jax.capture.writer import ShardWriter
from dflash_jax.models.checkpoint import Source

_KEYS = "positions", "tokens", "hid_e4m3", "scale"


def import_torch_files(source: Source, folder: Source, header: Header) -> list[str]:
    """Into a folder with no shards yet. Returns a sentence for each file that is left out.

    The files name neither their model nor their taps, so `header` is taken on trust.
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
    writer = ShardWriter(folder, header)
    try:
        for path in paths:
            try:
                writer.add(path, _record(torch.load(path, map_location="cpu", weights_only=True), header))
            except (ValueError, TypeError, RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
                writer.failures[path] = str(error).partition("\n")[0] or "it is empty"
    finally:
        writer.close()
    return [f"{path} was left out: {cause}" for path, cause in writer.failures.items()]


def _record(saved: Any, header: Header) -> Record:
    if not isinstance(saved, dict) or not saved.keys() >= {*_KEYS}:
        raise ValueError(f"it is not a dict of {', '.join(_KEYS)}")
    positions, tokens, bits, scale = (np.asarray(saved[name]) for name in _KEYS)
    rows, taps = tokens.size, len(header.taps)
    if not np.array_equal(positions, np.arange(rows)):
        raise ValueError(f"its positions are not 0 to {rows - 1}, each once")
    if (bits.dtype, bits.shape, scale.shape) != (np.uint8, (rows, taps * header.hidden_size), (rows,)):
        raise ValueError(f"its states, {bits.dtype} {bits.shape}, are not {taps} taps of {header.hidden_size} bytes")
    # The last row has no token after it to learn, and the prompt's length was not saved.
    scales = scale[:-1, None].astype(np.float32).repeat(taps, axis=1)
    return Record(tokens.astype(np.int32), 0, bits[:-1].reshape(rows - 1, taps, header.hidden_size), scales)
