"""How the model, its gradients and the optimizer's state are laid out over the ranks."""

from typing import Any

from regkit.engine.settings import RunSettings


def choose(settings: RunSettings) -> Any:
    # Each is slow to import, and the last two may not be installed.
    if settings.trainer.strategy == "fsdp":
        from regkit.engine.strategies.fsdp import Fsdp

        return Fsdp(settings)
    if settings.trainer.strategy == "deepspeed":
        from regkit.engine.strategies.deepspeed import Zero

        return Zero(settings)
    if settings.device.type == "xla":
        from regkit.engine.strategies.xla import Xla

        return Xla(settings)
    from regkit.engine.strategies.base import Replicated

    return Replicated(settings)
