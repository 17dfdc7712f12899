"""Checks that a device, a strategy and the other parts can work together. Nothing falls back."""

from collections.abc import Mapping
from typing import Any

from regkit.config.build import Builder
from regkit.config.component import Component, nested
from regkit.config.signatures import declared
from regkit.config.tree import Tree
from regkit.kinds.contracts import Strategies
from regkit.kinds.schema import TrainerConfig

_NOT_ELEMENTWISE = {"Adafactor", "LBFGS", "Muon", "SparseAdam"}
"""Of torch's, transformers' and regkit's own classes, under whatever name the config has."""


def check_backends(parts: dict[str, Any], tree: Tree) -> str | None:
    """For a config with no other mistake. Returns the device that the launcher implies."""
    trainer: TrainerConfig = Builder().build(parts["trainer"])
    implied: str | None = getattr(parts["launcher"].factory, "device", None)
    if implied and trainer.device not in ("auto", implied):
        tree.report(("trainer", "device"), f"launcher={parts['launcher'].name} runs on {implied}.")
    device = implied or trainer.device
    strategy = strategy_class(trainer, device)
    for key, message in strategy.check(trainer, device):
        tree.report(("trainer", *key), message)
    for part in nested(parts):
        if isinstance(part, Component) and (refusal := _refusal(part, trainer, strategy)):
            tree.report(part.key, refusal)
    for name in set(Strategies.registered_names()) - {trainer.strategy}:
        for key, origin in tree.origins.items():
            if key[:2] == ("trainer", name) and key[2:] and origin.label.startswith("override "):
                tree.report(key, f"This has no effect without trainer.strategy={name}.")
    return implied


def strategy_class(trainer: TrainerConfig, device: str) -> Any:
    found = Strategies.get_value_from_registry(trainer.strategy)
    return Strategies.get_value_from_registry(found.on_device.get(device, trainer.strategy))


def _refusal(part: Component, trainer: TrainerConfig, strategy: Any) -> str | None:
    classes = {each.__name__ for each in getattr(part.factory, "__mro__", ())}
    if strategy.is_sharded and "Optimizer" in classes and classes & _NOT_ELEMENTWISE:
        return f"'{part.name}' needs whole tensors, and {trainer.strategy} shards them."
    refused = declared(part, "refuses_strategies") or ()
    if trainer.strategy not in refused:
        return None
    reason = f" {refused[trainer.strategy]}" if isinstance(refused, Mapping) else ""
    return f"'{part.name}' does not work with trainer.strategy={trainer.strategy}.{reason}"
