"""Treating every polite way of being stopped as Ctrl-C."""

import signal
from types import FrameType
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    for each in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt
