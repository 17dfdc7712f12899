"""Reads torchmetrics-style objects, which hold what a mean cannot: AUROC, F1."""

from collections.abc import Iterator, Mapping
from typing import Any

from regkit.registry.errors import UserError
from regkit.runtime import collectives


def compute_all(objects: Mapping[str, Any]) -> dict[str, float]:
    """Every rank calls this; one that had no samples has no objects."""
    known = collectives.gather({name: hasattr(each, "sync") for name, each in objects.items()})
    values: dict[str, float] = {}
    for name in dict.fromkeys(name for names in known for name in names):
        if len(known) == 1 or all(names.get(name) for names in known):
            result = objects[name].compute()  # torchmetrics gathers over the ranks by itself
        else:
            result = _merged(name, collectives.gather(objects.get(name))).compute()
        values |= _flattened(name, result)
    return values


def _merged(name: str, per_rank: list[Any]) -> Any:
    first, *others = (each for each in per_rank if each is not None)
    if others and not hasattr(first, "merge_state"):
        raise UserError(
            f"The metric '{name}' has seen only its own rank's samples. Give it "
            "merge_state(other), which adds another rank's, or inherit from torchmetrics.Metric."
        )
    for other in others:
        # torcheval's takes a list.
        first.merge_state([other] if type(first).__module__.startswith("torcheval") else other)
    if hasattr(first, "sync"):
        first._to_sync = False
    return first


def _flattened(name: str, result: Any) -> Iterator[tuple[str, float]]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, Mapping | list | tuple):
        for key, each in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _flattened(f"{name}/{key}", each)
    else:
        yield name, float(result)
