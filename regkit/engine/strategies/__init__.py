"""How the model, its gradients and the optimizer's state are laid out over the ranks."""

from typing import Any

from regkit.engine.settings import Setting


def choose(setting: Setting) -> Any:
    # Each is slow to import, and the last two may not be installed.
    if setting.trainer.strategy == "fsdp":
        from regkit.engine.strategies.fsdp import Fsdp

        return Fsdp(setting)
    if setting.trainer.strategy == "deepspeed":
        from regkit.engine.strategies.deepspeed import Zero

        return Zero(setting)
    if setting.device.type == "xla":
        from regkit.engine.strategies.xla import Xla

        return Xla(setting)
    from regkit.engine.strategies.base import Replicated

    return Replicated(setting)
