"""Two models and two optimizers on `loop`, which keeps every promise for them."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

import regkit


@regkit.Dataset.register
class Ring:
    """Points in `blobs` small clouds around the unit circle."""

    def __init__(self, size: int = 20_000, blobs: int = 8, spread: float = 0.05) -> None:
        angles = torch.arange(blobs) * 2 * math.pi / blobs
        self.centres, self.spread = torch.stack([angles.cos(), angles.sin()], 1), spread
        self.points = self.centres[torch.arange(size) % blobs] + spread * torch.randn(size, 2)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Tensor:
        return self.points[index]


@regkit.Job.register
def gan(
    loop: regkit.Loop,
    data: regkit.Data,
    model: nn.Module,
    scheduler: regkit.Scheduler,
    discriminator: nn.Module,
    generator_optimizer: regkit.Optimizer,
    discriminator_optimizer: regkit.Optimizer,
    noise: int = 16,
) -> dict[str, float]:
    """Trains `model` to fool `discriminator`, with the non-saturating loss."""
    discriminator = loop.prepare(discriminator)
    for_generator = generator_optimizer(model)
    for_discriminator = discriminator_optimizer(discriminator)
    state = {
        "model": model,
        "discriminator": discriminator,
        "generator_optimizer": for_generator,
        "discriminator_optimizer": for_discriminator,
        "generator_scheduler": scheduler(for_generator),
        "discriminator_scheduler": scheduler(for_discriminator),
    }

    def fakes(count: int) -> Tensor:
        points: Tensor = model(torch.randn(count, noise, device=loop.device))
        return points

    for step in loop.steps(state):
        for real in step:
            loss = softplus(-discriminator(real)) + softplus(
                discriminator(fakes(len(real)).detach())
            )
            step.backward(loss.mean(), name="discriminator")
        step.update(for_discriminator)
        for real in step:
            step.backward(softplus(-discriminator(fakes(len(real)))).mean(), name="generator")
        step.update(for_generator)

    with torch.no_grad():
        distance, blob = torch.cdist(fakes(2000).cpu(), data.train.centres).min(1)
    on_a_blob = distance < 3 * data.train.spread
    return {"on_a_blob": float(on_a_blob.float().mean()), "blobs": len(blob[on_a_blob].unique())}
