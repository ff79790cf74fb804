"""Ctrl-C and SIGTERM during training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Set the event on SIGINT or SIGTERM, so that the step can finish. A second SIGINT raises at once."""
    interrupt = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt
        return

    def handle_signal(signal_number: int, _: object) -> None:
        # A repeated SIGTERM stays deferred: `timeout` signals both the process and its group.
        if signal_number == signal.SIGINT and interrupt.is_set():
            raise KeyboardInterrupt
        interrupt.set()

    handlers = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupt
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
