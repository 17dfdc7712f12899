"""Wraps a hook or a logger so that its failure drops it and does not end the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from regkit.debug.breakpoints import is_quit
from regkit.debug.watchdog import HangError
from regkit.engine.hooks import as_context
from regkit.kinds.rules import AROUND, HOOK_METHODS
from regkit.registry.errors import UserError, user_traceback

_METHODS = (*HOOK_METHODS, "open", "log", "close", "state_dict", "load_state_dict")


class OptionalPart:
    def __init__(self, label: str, make: Callable[[], Any]) -> None:
        self.label, self.is_dropped = label, False
        self.part = None
        with self._guard():
            self.part = make()

    @contextmanager
    def _guard(self, passing: BaseException | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is passing or is_quit(error) or isinstance(error, HangError):
                raise
            cause = str(error) if isinstance(error, UserError) else user_traceback(error)
            if not self.is_dropped:
                logging.getLogger(__name__).warning(
                    f"{self.label} has failed, and is dropped:\n{cause}"
                )
            self.is_dropped = True

    def _call(self, name: str, *arguments: Any) -> Any:
        # A dropped logger is still closed, and no checkpoint of a dropped part is loaded.
        if (not self.is_dropped or name == "close") and (
            name != "load_state_dict" or arguments[0] is not None
        ):
            with self._guard():
                return getattr(self.part, name)(*arguments)
        return None

    def _around(self, name: str, argument: Any) -> Iterator[None]:
        context, method = None, getattr(self.part, name)
        if not self.is_dropped:
            with self._guard():
                entering = as_context(method)(argument)
                entering.__enter__()
                context = entering
        error: Any = None
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            if context is not None:
                with self._guard(error):
                    context.__exit__(error and type(error), error, error and error.__traceback__)


def made_optional(label: str, make: Callable[[], Any]) -> Any:
    """Build a part inside an `OptionalPart`.

    The wrapper has only the part's own methods, so an unused hook point still costs nothing.
    """

    def forwarding(name: str) -> Any:
        def around(self: OptionalPart, argument: Any) -> Iterator[None]:
            yield from self._around(name, argument)

        return around if name in AROUND else lambda self, *arguments: self._call(name, *arguments)

    wrapper = OptionalPart(label, make)
    members = {name: forwarding(name) for name in _METHODS if hasattr(wrapper.part, name)}
    traits = {n: getattr(wrapper.part, n, False) for n in ("draws_nothing", "same_on_all_ranks")}
    wrapper.__class__ = type(
        "OptionalPart", (OptionalPart,), {"log": lambda *_: None} | members | traits
    )
    return wrapper
