"""Reads the sweep that a Hydra project describes under `hydra.sweeper`."""

from dataclasses import dataclass, field
from typing import Any, Literal

import pydantic

from regkit.config.compose import with_values
from regkit.config.interpolation import Resolver
from regkit.config.problems import ConfigError, dotted
from regkit.config.tree import Tree
from regkit.registry.errors import UserError, require

_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler"}


class _Settings(pydantic.BaseModel, extra="forbid"):
    """What regkit honours of hydra-optuna-sweeper's settings, with that plugin's defaults."""

    params: dict[str, Any] | None = None
    n_trials: pydantic.PositiveInt = 20
    n_jobs: pydantic.PositiveInt | None = None
    direction: Literal["minimize", "maximize"] = "minimize"
    sampler: dict[str, Any] = {}
    study_name: str | None = None
    storage: None = None
    search_space: None = None
    custom_search_space: None = None


@dataclass
class Sweeper:
    overrides: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    """Values for the flags that the command leaves out."""
    sampler: dict[str, Any] | None = None
    """For a search, the name of Optuna's class and its arguments."""


def read_sweeper(composed: Tree) -> Sweeper:
    if not composed.hydra or not composed.hydra.places:
        return Sweeper()
    tree, at = with_values(composed, ()), ("vars", "hydra.sweeper")
    tree.problems.clear()  # the check of the points reports them
    tree.make_parents(at, tree.origin(()))
    metric_at = ("vars", "optimized_metric")
    tree.put(at, Tree.of(composed.hydra.sweeper, tree.origin(metric_at)))
    resolver = Resolver(tree)
    resolver.resolve(at)
    resolver.resolve(metric_at)
    if tree.problems:
        raise ConfigError(tree.problems)
    node, metric, choices = tree.get(at), tree.get(metric_at), composed.hydra.choices
    kind = str(node.pop("_target_", choices.get("hydra/sweeper") or "basic"))
    is_search = "optuna" in kind.lower()
    if not is_search and "basic" not in kind.lower():
        raise UserError(f"hydra.sweeper: regkit stands in for basic and optuna, not for {kind}.")
    try:
        given = _Settings(**node)
    except pydantic.ValidationError as error:
        keys = ", ".join(dotted(("hydra.sweeper", *each["loc"])) for each in error.errors())
        raise UserError(
            f"regkit cannot honour {keys}. It takes params, n_trials, n_jobs, sampler and one "
            "direction, minimize or maximize. It keeps the study in the sweep's folder."
        ) from None
    params = [f"{key}={'null' if v is None else v}" for key, v in (given.params or {}).items()]
    settings: dict[str, Any] = {"metric": metric and str(metric), "jobs": given.n_jobs}
    if is_search:
        settings |= {"trials": given.n_trials, "mode": given.direction[:3], "prune": False}
    return Sweeper(params, settings, _sampler(given.sampler, choices) if is_search else None)


def _sampler(node: dict[str, Any], choices: dict[str, Any]) -> dict[str, Any]:
    require("optuna", extra="optuna", purpose="The search in hydra.sweeper")
    import optuna

    given = str(node.pop("_target_", choices.get("hydra/sweeper/sampler") or "tpe"))
    name = _SAMPLERS.get(given, given.removeprefix("optuna.samplers."))
    if name not in _SAMPLERS.values():
        raise UserError(
            f"hydra.sweeper.sampler: regkit has TPESampler and RandomSampler, not {name}."
        )
    try:
        getattr(optuna.samplers, name)(**node)
    except (TypeError, ValueError) as error:
        raise UserError(f"hydra.sweeper.sampler: {error}") from None
    return {"name": name, "arguments": node}
