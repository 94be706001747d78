"""Holds Ctrl-C back until a step is over."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def held_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the step can be saved, and is raised at the end of the block.

    So is SIGTERM, if the caller gave it Ctrl-C's handler. Any other handler is left alone.
    """
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    held = [each for each in signals if signal.getsignal(each) is signal.default_int_handler]

    def hold(number: int, _: object) -> None:
        signal.signal(number, signal.default_int_handler)
        interrupted.set()

    for each in held:
        signal.signal(each, hold)
    try:
        yield interrupted
    finally:
        for each in held:
            signal.signal(each, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt("stopped after the last step, which is saved; run it again to finish")
