"""Deferring the signals that would terminate a run, so that it can save a checkpoint first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Ctrl-C, a job scheduler's preemption, and a closed terminal, which Windows does not signal.
SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")
STOP_SIGNALS = [signal.Signals[name] for name in SIGNAL_NAMES if hasattr(signal, name)]


@contextmanager
def handle_stop_signals(callback: Callable[[], None]) -> Iterator[None]:
    """Inside this block, a stop signal calls `callback` and does not terminate the program."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread gets signals
            for number in STOP_SIGNALS:
                previous = signal.getsignal(number)
                is_under_nohup = number.name == "SIGHUP" and previous == signal.SIG_IGN
                if previous is not None and not is_under_nohup:  # None is a non-Python handler
                    signal.signal(number, lambda *_: callback())
                    stack.callback(signal.signal, number, previous)
        yield
