"""At a prompt, Ctrl-C is meant for the debugger, and not to stop the run."""

import signal
import termios
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from regkit.runtime import signals

_DISABLED = b"\0"


def _set_keys(keys: list[Any]) -> None:
    with suppress(termios.error):  # the terminal has gone
        termios.tcsetattr(0, termios.TCSANOW, [*termios.tcgetattr(0)[:6], keys])


class CtrlC:
    _usual: list[Any] | None = None

    @contextmanager
    def dropping_the_line(self) -> Iterator[None]:
        """The terminal does it, because its signal would go to the launcher and not to the rank."""
        with suppress(termios.error):
            self._usual = termios.tcgetattr(0)[6]
        try:
            self._mute()
            yield
        finally:
            self._unmute()
            self._usual = None

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For a command, which may never end."""
        with ExitStack() as stack:
            if self._usual and stack.enter_context(signals.handlers_restored([signal.SIGINT])):
                signal.signal(signal.SIGINT, signal.default_int_handler)
                stack.callback(self._mute)
                self._unmute()
            yield

    def _mute(self) -> None:
        if self._usual:
            keys = list(self._usual)
            keys[termios.VKILL], keys[termios.VINTR] = keys[termios.VINTR], _DISABLED
            _set_keys(keys)

    def _unmute(self) -> None:
        if self._usual:
            _set_keys(self._usual)
