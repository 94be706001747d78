"""Training records on disk: what the target read and wrote, and its states on the way."""

from dflash_jax.capture.folder import Captures, Summary, summarise
from dflash_jax.capture.options import Capture
from dflash_jax.capture.records import Header, Record, dequantize, quantize
from dflash_jax.capture.torch_files import import_torch_files
from dflash_jax.capture.writer import ShardWriter

__all__ = [
    "Capture",
    "Captures",
    "Header",
    "Record",
    "ShardWriter",
    "Summary",
    "dequantize",
    "import_torch_files",
    "quantize",
    "summarise",
]
