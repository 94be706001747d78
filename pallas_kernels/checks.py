"""A kernel reads and writes wherever its indices point, so shapes are checked before it runs."""

from typing import Any

from jax import Array


def shapes(**wanted: tuple[Any, tuple[int, ...]]) -> None:
    """Takes each argument, which may be None, with the shape that it must have."""
    for name, (array, shape) in wanted.items():
        if array is not None and array.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, not {array.shape}")


def paging(key_pages: Array, value_pages: Array, page_table: Array, lengths: Array, counts: Array, batch: int) -> None:
    if key_pages.ndim != 5:
        raise ValueError(f"key_pages must be [layers, pages, kv_heads, page_size, dim], not {key_pages.shape}")
    shapes(
        value_pages=(value_pages, key_pages.shape),
        page_table=(page_table, (batch, page_table.shape[-1])),
        lengths=(lengths, (batch,)),
        counts=(counts, (batch,)),
    )


def one_dtype(*arrays: Array | None) -> None:
    if len(dtypes := {str(array.dtype) for array in arrays if array is not None}) > 1:
        raise ValueError(f"the rows and the pages must share a dtype, not {sorted(dtypes)}")


def within(index: Array, size: int | Array) -> Array:
    return (index >= 0) & (index < size)
