"""Calls the hooks, in config order."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MappingProxyType
from typing import Any, Protocol

from regkit.kinds.records import Step

# What a hook raises when it finds None in place of its file.
_MISSING = (AttributeError, KeyError, TypeError, ValueError)


class Watch(Protocol):
    def refusing_changes(self, step: Step) -> AbstractContextManager[None]: ...

    def reset_if_incomplete(self) -> bool: ...


class Hooks:
    def __init__(self, hooks: list[Any]) -> None:
        self._hooks = hooks
        self._watches: dict[int, Watch] = {}
        self._around_run = [as_context(h.around_run) for h in hooks if hasattr(h, "around_run")]
        self._collect_methods()
        self.wrap_step, self.see_update = bool(self._around_step), bool(self._before_update)
        self.wrap_eval, self.read_metrics = bool(self._around_eval), bool(self._on_metrics)
        self.use_rng = any(
            not getattr(hook, "draws_nothing", False)
            for hook in hooks
            if any(hasattr(hook, name) for name in ("around_step", "before_update", "on_metrics"))
        )

    def _collect_methods(self) -> None:
        def methods(name: str) -> list[Callable[..., Any]]:
            found = []
            for hook in (hook for hook in self._hooks if hasattr(hook, name)):
                is_around = name.startswith("around")
                method = as_context(getattr(hook, name)) if is_around else getattr(hook, name)
                if watch := self._watches.get(id(hook)):
                    method = functools.partial(_around if is_around else _call, watch, method)
                found.append(method)
            return found

        self._around_step, self._around_eval = methods("around_step"), methods("around_eval")
        self._before_update, self._on_metrics = methods("before_update"), methods("on_metrics")

    def watch(self, part: Any, watch: Watch) -> None:
        """From now on, run each piece of this hook's code inside `watch.refusing_changes`."""
        for hook in self._hooks:
            if hook is part or getattr(hook, "part", None) is part:  # or it is optional
                self._watches[id(hook)] = watch
        self._collect_methods()

    def around_run(self, run: Any) -> AbstractContextManager[None]:
        return _nested(self._around_run, run)

    def around_step(self, step: Step) -> AbstractContextManager[None]:
        return _nested(self._around_step, step) if self._around_step else nullcontext()

    def around_eval(self, step: Step) -> AbstractContextManager[None]:
        return _nested(self._around_eval, step)

    def before_update(self, step: Step) -> None:
        for hook in self._before_update:
            hook(step)

    def on_metrics(self, step: Step, values: Mapping[str, Any]) -> None:
        for hook in self._on_metrics:
            hook(step, MappingProxyType(values))


def as_context(method: Callable[..., Any]) -> Callable[..., Any]:
    return contextmanager(method) if inspect.isgeneratorfunction(method) else method


def _watched(watch: Watch, step: Step, call: Callable[[], Any], again: Callable[[], Any]) -> None:
    with watch.refusing_changes(step):
        try:
            call()
        except _MISSING:
            if not watch.reset_if_incomplete():
                raise
            again()


def _call(watch: Watch, method: Callable[..., Any], step: Step, *arguments: Any) -> None:
    call = functools.partial(method, step, *arguments)
    _watched(watch, step, call, call)


@contextmanager
def _around(watch: Watch, method: Callable[..., Any], step: Step) -> Iterator[None]:
    with ExitStack() as stack:

        def enter() -> None:
            stack.enter_context(_nested([method], step))

        def enter_and_leave() -> None:
            enter()
            stack.close()

        _watched(watch, step, enter, enter)
        yield
        _watched(watch, step, stack.close, enter_and_leave)


@contextmanager
def _nested(contexts: list[Callable[..., Any]], argument: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            entered = context(argument)
            entered.__enter__()
            stack.push(functools.partial(_leave, entered))
        yield


def _leave(context: AbstractContextManager[Any], *exception: Any) -> None:
    """Exit a hook's context, which sees an exception but cannot suppress it."""
    context.__exit__(*exception)
