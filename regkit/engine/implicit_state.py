"""What readers of a checkpoint build for `restore_task`."""

from collections.abc import Mapping
from typing import Any

from regkit.engine.attributes.changes import Attributes


def ImplicitState(modules: Mapping[str, Any], holders: Mapping[str, Any]) -> Attributes:
    named = {"(task)" if name == "(module 1)" else name: each for name, each in modules.items()}
    return Attributes({"model": modules.get("model"), **holders}, named)
