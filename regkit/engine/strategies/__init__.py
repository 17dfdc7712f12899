"""How the model, its gradients and the optimizer's state are laid out over the ranks."""

from regkit.engine.setting import Setting
from regkit.engine.strategies.replicated import Replicated


def choose(setting: Setting) -> Replicated:
    # Each is slow to import, and the last two may not be installed.
    if setting.trainer.strategy == "fsdp":
        from regkit.engine.strategies.fsdp import Fsdp

        return Fsdp(setting)
    if setting.trainer.strategy == "deepspeed":
        from regkit.engine.strategies.zero import Zero

        return Zero(setting)
    if setting.device.type == "xla":
        from regkit.engine.strategies.xla import Xla

        return Xla(setting)
    return Replicated(setting)
