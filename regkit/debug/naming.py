"""Gives a call a frame of its own in stack traces."""

import functools
import types
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def named(name: str, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`function`, called from a frame that tracebacks and stack samplers show as `name`."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)

    code = call.__code__.replace(co_name=name, co_qualname=name)
    renamed = types.FunctionType(code, call.__globals__, name, closure=call.__closure__)
    return functools.update_wrapper(renamed, function, ("__module__", "__doc__"), ())
