"""A task that holds a teacher. regkit places it, and never trains or exports it."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

import regkit


@regkit.Dataset.register
class Noise:
    """Unlabelled Gaussian inputs: the teacher supplies the targets."""

    def __init__(self, size: int, features: int = 16, seed: int = 0) -> None:
        self.features = features
        self.rows = torch.randn(size, features, generator=torch.Generator().manual_seed(seed))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]


@regkit.InitScheme.register
class FromRun:
    """Copies the final weights of an earlier run."""

    def __init__(self, run: Path) -> None:
        self.run = run

    def apply(self, model: nn.Module) -> None:
        model.load_state_dict(regkit.Run(self.run).load_model().state_dict())


@regkit.Task.register
class Distill(regkit.Task):
    """The divergence from the teacher's softened predictions. Any labels are ignored."""

    def __init__(self, teacher: nn.Module, temperature: float = 2.0) -> None:
        self.teacher, self.temperature = teacher.requires_grad_(False), temperature

    def step(self, model: nn.Module, batch: Tensor | tuple[Tensor, ...]) -> regkit.Output:
        inputs = batch if isinstance(batch, Tensor) else batch[0]
        student, teacher = (
            (net(inputs) / self.temperature).log_softmax(1) for net in (model, self.teacher)
        )
        loss = kl_div(student, teacher, reduction="batchmean", log_target=True)
        agreement = (student.argmax(1) == teacher.argmax(1)).float().mean()
        return regkit.Output(loss * self.temperature**2, metrics={"agreement": agreement})
