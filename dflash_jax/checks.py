"""Checks on the values that users and their files supply."""

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    """Starts the message of any `ValueError` with `place`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}{error}") from None


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    # The abstract class is slow to test for, and each prompt of a call comes here several times.
    whole = type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))
    if not whole or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer {_span(low, high)}, not {value!r}")
    return int(value)


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number {_span(low, high)}, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def taps(name: str, layers: Any, layer_count: int) -> tuple[int, ...]:
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"{name} must be a list of layers, not {layers!r}")
    checked = [integer(f"each of {name}", layer, -1, layer_count - 1) for layer in layers]
    if checked != sorted(set(checked)):
        raise ValueError(f"{name} must increase, not {checked}")
    return tuple(checked)


def prompt(ids: Any, budget: int, vocab_size: int, max_context: int | None = None) -> np.ndarray:
    """The ids as an array. They are checked here because a device would clamp a bad one without a word."""
    array = np.asarray(ids)
    if array.size == 0:
        raise ValueError("the prompt is empty")
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"a prompt must be a text or a flat list of integer ids, not {str(ids)[:60]}")
    if max_context is not None and len(array) + budget > max_context:
        raise ValueError(
            f"the prompt's {len(array)} tokens and max_new_tokens={budget} exceed max_context={max_context}"
        )
    for extreme in (array.argmin(), array.argmax()):  # These start much sooner than `min` and `max`.
        integer("a token id in this model's vocabulary", array.item(extreme), 0, vocab_size - 1)
    return array


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
