"""Calls the hooks, in config order. A hook point that none uses costs nothing."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


class _Unsuppressed:
    """A hook sees an exception, but cannot make the loop go on as if there had been none."""

    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self.context = context

    def __enter__(self) -> None:
        self.context.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.context.__exit__(*exception)


class Hooks:
    def __init__(self, hooks: list[Any]) -> None:
        def methods(name: str) -> list[Callable[..., Any]]:
            return [getattr(hook, name) for hook in hooks if hasattr(hook, name)]

        def contexts(name: str) -> list[Callable[..., Any]]:
            return [
                contextmanager(m) if inspect.isgeneratorfunction(m) else m for m in methods(name)
            ]

        self.around_run = contexts("around_run")
        self.around_step = contexts("around_step")
        self.around_eval = contexts("around_eval")
        self.before_update = methods("before_update")
        self.on_metrics = methods("on_metrics")
        self.may_draw = any(
            not getattr(hook, "draws_nothing", False)
            for hook in hooks
            if any(hasattr(hook, name) for name in ("around_step", "before_update", "on_metrics"))
        )


def enter_all(stack: ExitStack, contexts: list[Callable[..., Any]], argument: Any) -> None:
    for context in contexts:
        stack.enter_context(_Unsuppressed(context(argument)))
