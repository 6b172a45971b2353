"""Graceful shutdown on SIGINT and SIGTERM."""

import signal
import time
from threading import Event

_DUPLICATE_SIGNAL_WINDOW_S = 0.5


def install_stop_handlers() -> Event:
    """Return an event that the first SIGINT or SIGTERM sets, so that the caller can save its partial results.

    A further SIGINT terminates the process immediately, but only if it arrives more than `_DUPLICATE_SIGNAL_WINDOW_S`
    after the first signal, because `timeout` sends every signal twice.
    """
    stop, first_signal_s = Event(), 0.0

    def handle_signal(signal_number: int, frame: object) -> None:
        nonlocal first_signal_s
        if not first_signal_s:
            first_signal_s = time.monotonic()
            stop.set()
        elif signal_number == signal.SIGINT and time.monotonic() - first_signal_s > _DUPLICATE_SIGNAL_WINDOW_S:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, handle_signal)
    return stop
