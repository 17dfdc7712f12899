"""Extends pdb or ipdb to take turns at the prompt with the run's other processes."""

import bdb
import functools
import importlib.util
import logging
import os
import pdb
import signal
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, SimpleNamespace
from typing import Any

from regkit.debug.remote import RemoteTerminal
from regkit.debug.shared_folder import SharedFolder
from regkit.registry.errors import is_library_file
from regkit.runtime import signals, world

_DISABLED = b"\0"


def _set_keys(keys: list[Any]) -> None:
    with suppress(termios.error):  # the terminal has gone
        termios.tcsetattr(0, termios.TCSANOW, [*termios.tcgetattr(0)[:6], keys])


class CtrlC:
    """Makes Ctrl-C at a prompt go to the debugger, instead of stopping the run."""

    _usual: list[Any] | None = None

    @contextmanager
    def dropping_the_line(self) -> Iterator[None]:
        """Make Ctrl-C clear the typed line, since its signal would go to the launcher."""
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
        """Let Ctrl-C interrupt a debugger command, which might otherwise never end."""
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


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules and not world.current().launched


@functools.cache
def _terminal(file: int | str, mode: str) -> Any:
    """Open the terminal and keep it open, because ipdb keeps the streams that it was made with."""
    return open(file, mode, buffering=1, closefd=isinstance(file, str))


@contextmanager
def _streams(line: RemoteTerminal | None) -> Iterator[None]:
    """Point sys.stdin and sys.stdout at the debugger's terminal during the block.

    A loader worker's sys.stdin is closed, and a progress bar may have replaced sys.stdout.
    """
    previous = sys.stdin, sys.stdout
    if line:
        sys.stdin = sys.stdout = line
    elif not _in_notebook():
        is_usable = sys.__stdin__ and not sys.__stdin__.closed
        sys.stdin = sys.__stdin__ if is_usable else _terminal(0, "r")
        sys.stdout = sys.__stdout__ if os.isatty(1) else _terminal(os.ttyname(0), "w")
    try:
        yield
    finally:
        sys.stdin, sys.stdout = previous


class _MultiRankPdb(pdb.Pdb):
    line: RemoteTerminal | None
    ctrl_c: CtrlC
    place: str
    """Ranks at the same place go on together."""
    site: str
    header: str | None
    curframe_locals: Any
    skips_machinery = False

    def stop_here(self, frame: Any) -> bool:
        if self.header and self.skips_machinery:
            is_forward = frame.f_code.co_name == "forward"
            return is_forward or not is_library_file(frame.f_code.co_filename)
        return super().stop_here(frame)

    def interaction(self, frame: Any, traceback: Any) -> None:
        shared, self._hands_over, self._is_stepping = SharedFolder.here(), True, not self.header
        with shared.present(self.place):
            time.sleep(0.2 if world.current().size > 1 and self.header else 0)  # for lower ranks
            while self._hands_over:
                self._hands_over = False
                with shared.turn(self.place, lambda: bool(signals.listener.received)) as is_mine:
                    if is_mine:
                        self._run_prompt(shared, frame, traceback)
                    elif shared.has_quit():
                        self.set_quit()
                    else:
                        self.set_continue()
        self.header, self.place = None, f"{os.getpid()} {time.monotonic_ns()}"

    def _run_prompt(self, shared: SharedFolder, frame: Any, traceback: Any) -> None:
        rank = world.current().rank
        with ExitStack() as stack:
            if self.line:
                self.line.open(f"rank {rank} is at {self.site}", announces=not self._is_stepping)
                stack.callback(self.line.end)
            elif not _in_notebook():
                stack.enter_context(self.ctrl_c.dropping_the_line())
            stack.enter_context(_streams(self.line))
            self.stdin, self.stdout = sys.stdin, sys.stdout
            if self.header:
                self.message(self.header)
            if others := [each for each in shared.ranks_at(self.place) if each != rank]:
                listed = ", ".join(map(str, others))
                self.message(f"Also here: rank {listed}. `rank {others[0]}` goes there.")
            super().interaction(frame, traceback)
        if not self._hands_over:
            shared.pass_on(self.place)
        if self.line and self.line.was_unattended:
            shared.pass_on(self.site)
            logging.getLogger(__name__).warning(f"Nobody came. {self.site} is skipped from now on.")

    def onecmd(self, line: str) -> bool:
        with self.ctrl_c.interrupting():
            return super().onecmd(line)

    def setup(self, frame: Any, traceback: Any) -> Any:
        result = super().setup(frame, traceback)
        if frame is None:  # after a failure: the innermost frame that is the user's own
            files = [each.f_code.co_filename for each, _ in self.stack]
            own = [at for at, file in enumerate(files) if not is_library_file(file)]
            self.curindex = own[-1] if own else self.curindex
            self.curframe = self.stack[self.curindex][0]
            if sys.version_info < (3, 14):
                self.curframe_locals = self.curframe.f_locals
        return result

    def do_rank(self, argument: str) -> bool:
        """rank N

        Move the prompt to another rank that waits at the same place."""
        shared = SharedFolder.here()
        there = shared.ranks_at(self.place)
        if not argument.isdecimal() or int(argument) not in there:
            self.error(f"The ranks that wait here: {', '.join(map(str, there))}")
            return False
        shared.hand_over(int(argument), self.place)
        self._hands_over = True
        return True

    def do_quit(self, arg: str) -> bool:
        """q(uit)

        End the run, on every rank."""
        SharedFolder.here().quit()
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit

    @contextmanager
    def _locals_as_globals(self, source: str) -> Iterator[None]:
        """Let a comprehension or a lambda at the prompt see the locals, before Python 3.13."""
        frame: Any = self.curframe
        try:
            constants = compile(source.lstrip("!").strip(), "", "exec").co_consts
        except SyntaxError:
            constants = ()
        if sys.version_info < (3, 13) and any(isinstance(each, CodeType) for each in constants):
            merged = frame.f_globals | self.curframe_locals
            self.curframe = SimpleNamespace(f_globals=merged, f_locals=self.curframe_locals)  # type: ignore[assignment]
        try:
            yield
        finally:
            self.curframe = frame

    def default(self, line: str) -> None:
        with self._locals_as_globals(line):
            super().default(line)

    def _getval(self, arg: str) -> Any:
        with self._locals_as_globals(arg):
            return super()._getval(arg)


def _ipdb() -> Any:
    """Make an ipdb debugger, and restore the globals that IPython replaces.

    pickle needs the real `__main__`, and IPython's hook would report any crash as its own.
    """
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_input
    from prompt_toolkit.output import create_output

    previous = sys.modules["__main__"], sys.excepthook
    try:
        base = importlib.import_module("ipdb.__main__")._get_debugger_cls()  # noqa: SLF001
        # A forked worker would inherit the rank's session, whose stdin it has closed.
        with create_app_session(create_input(), create_output()):
            return type("Debugger", (_MultiRankPdb, base), {})()
    finally:
        sys.modules["__main__"], sys.excepthook = previous


def make(choice: str, patience: float, site: str, place: str, header: str) -> bdb.Bdb:
    has_terminal = os.isatty(0) or _in_notebook()
    line = None if has_terminal else RemoteTerminal(SharedFolder.here(), patience)
    with _streams(line):
        if line:
            made: Any = _MultiRankPdb(stdin=line, stdout=line)  # type: ignore[arg-type]
        elif choice == "auto" and not _in_notebook() and importlib.util.find_spec("ipdb"):
            made = _ipdb()
        else:
            made = _MultiRankPdb()  # which pdb++ has replaced the base of, if it is installed
    made.nosigint, made.ctrl_c = True, CtrlC()
    made.prompt = f"(Pdb rank {world.current().rank}) "
    made.line, made.site, made.place, made.header = line, site, place, header
    return made  # type: ignore[no-any-return]
