"""Turn SIGTERM, SIGUSR1, SIGHUP and Ctrl-C into a request to stop after the current step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

heard_signals: set[int] = set()
"""Those that have asked this process to stop."""


def stop_signals() -> list[int]:
    numbers: list[int] = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    return numbers


def handle_stop_signals(react: Callable[[int], None]) -> dict[int, Any]:
    """Returns the earlier handlers."""

    def handle(number: int, _frame: object) -> None:
        heard_signals.add(number)
        react(number)

    # Only the main thread may handle signals.
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    return {number: signal.signal(number, handle) for number in numbers}


@contextmanager
def on_stop_signal(react: Callable[[int], None]) -> Iterator[None]:
    before = handle_stop_signals(react)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """A KeyboardInterrupt is raised only once the body is done."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    heard: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if heard:
        raise KeyboardInterrupt
