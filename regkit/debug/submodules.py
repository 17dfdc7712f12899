"""Finds submodules by type."""

from typing import Any

from regkit.kinds.selection import Selection


def find_modules(model: Any, *types: type | str) -> dict[str, Any]:
    """Return the modules in `model` that are of one of `types`, by name. Subclasses count.

    A type may be a class's name or a glob for it, as in a config: "Conv*".
    """
    if not types or not all(isinstance(each, type | str) for each in types):
        raise TypeError(
            "find_modules takes a model, then classes or their names: nn.Linear, 'Conv*'."
        )
    classes = tuple(each for each in types if isinstance(each, type))
    patterns = [each for each in types if isinstance(each, str)]
    by_name = dict(Selection(type=patterns).modules(model)) if patterns else {}
    return {n: m for n, m in model.named_modules() if n in by_name or isinstance(m, classes)}
