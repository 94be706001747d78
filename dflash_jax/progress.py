"""Progress bars, which by default show only where someone is watching."""

import sys
from typing import Any


def progress_bar(shown: bool | None, **options: Any) -> Any:
    """With None, in a terminal or a notebook. `options` are tqdm's."""
    from tqdm.auto import tqdm  # In a notebook this imports the widgets.

    # Without widgets, tqdm would take a notebook's output for a file.
    if shown is None and "ipykernel" in sys.modules:
        shown = True
    return tqdm(disable=None if shown is None else not shown, **options)
