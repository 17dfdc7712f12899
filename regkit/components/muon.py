"""torch's Muon, made to take a whole model."""

from typing import Any, Literal

import torch
from torch.optim import Optimizer


class Muon(Optimizer):
    """Muon for the matrices and AdamW for the rest, which torch's Muon refuses.

    A group with `use_muon: false`, as is usual for embeddings and the head, gets AdamW too. With
    the default `adjust_lr_fn`, one rate suits both.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.95),
        use_muon: bool = True,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "use_muon": use_muon, "betas": betas}
        own = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps}
        super().__init__(params, shared | own | {"adjust_lr_fn": adjust_lr_fn})
        placeholder = [torch.zeros(1, 1)]
        self._inner = {True: torch.optim.Muon(placeholder), False: torch.optim.AdamW(placeholder)}

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for is_muon, inner in self._inner.items():
            # The groups and the state live here, where schedulers and checkpoints find them.
            inner.state = self.state
            inner.param_groups = []
            for group in self.param_groups:
                chosen = [
                    p for p in group["params"] if (p.ndim == 2 and group["use_muon"]) == is_muon
                ]
                if chosen:
                    inner.param_groups.append(inner.defaults | group | {"params": chosen})
            inner.step()
        return loss
