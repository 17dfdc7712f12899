"""What the generated programs are made of. It is ordinary PyTorch, which the reference runs too."""

import json
import os
import signal

import torch
from torch import nn
from torch.nn import functional as F

import regkit

LENGTH, FEATURES, CLASSES = 5, 4, 3


def samples(size: int, rare: bool, seed: int | None = None):
    """Each has inputs, a class, and a label for each position up to its length."""
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    rows = []
    for index in range(size):
        inputs = torch.randn(LENGTH, FEATURES, generator=generator)
        labels = torch.randint(CLASSES, (LENGTH,), generator=generator)
        label = int(index % 11 == 7) if rare else int(labels[0])
        labels[1 + int(torch.randint(LENGTH, (), generator=generator)) :] = -100
        rows.append((inputs, label, labels))
    return rows


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRU(FEATURES, 6, batch_first=True), nn.Linear(6, CLASSES)

    def forward(self, inputs):
        return self.head(self.cell(inputs)[0])


def model(kind: str):
    torch.manual_seed(0)
    if kind == "recurrent":
        return Recurrent()
    middle = {
        "mlp": nn.Tanh(),
        "zero-head": nn.GELU(),
        "norm": nn.LayerNorm(6),
        "attention": nn.TransformerEncoderLayer(6, 2, 8, 0.0, "gelu", batch_first=True),
    }[kind]
    made = nn.Sequential(nn.Linear(FEATURES, 6), middle, nn.Linear(6, CLASSES))
    if kind == "zero-head":
        nn.init.zeros_(made[2].weight)
    return made


def _per_token(scores, labels):
    return F.cross_entropy(scores.transpose(1, 2), labels, reduction="none")


def _dice(scores, inputs):
    guess, truth = scores.sigmoid(), (inputs[..., :CLASSES] > 0).float()
    return 1 - 2 * (guess * truth).sum() / (guess.sum() + truth.sum())


def _negatives(scores):
    return F.cross_entropy(scores[:, 0] @ scores[:, -1].T, torch.arange(len(scores)))


WEIGHTS = torch.tensor([1.0, 6.0, 0.5])
# Each takes the model's scores, the inputs, the classes and the labels.
LOSSES = {
    "mean": lambda s, x, c, t: F.cross_entropy(s.mean(1), c),
    "squares": lambda s, x, c, t: F.mse_loss(s, x[..., :CLASSES]),
    "sum of each sample": lambda s, x, c, t: _per_token(s, t).sum(1).mean(),
    "tokens": lambda s, x, c, t: F.cross_entropy(s.flatten(0, 1), t.flatten()),
    "chosen tokens": lambda s, x, c, t: F.nll_loss(s[t >= 0].log_softmax(1), t[t >= 0]),
    "class weights": lambda s, x, c, t: F.cross_entropy(s.mean(1), c, WEIGHTS, label_smoothing=0.1),
    "masked": lambda s, x, c, t: _per_token(s, t).sum() / (t >= 0).sum(),
    "chosen squares": lambda s, x, c, t: F.mse_loss(s[t >= 0], x[t >= 0][:, :CLASSES]),
    "own weights": lambda s, x, c, t: (
        (F.cross_entropy(s.mean(1), c, reduction="none") * WEIGHTS[c]).sum() / WEIGHTS[c].sum()
    ),
    "sum": lambda s, x, c, t: F.cross_entropy(s.mean(1), c, reduction="sum") / 10,
    "summed squares": lambda s, x, c, t: (s - x[..., :CLASSES]).square().sum() / 200,
    "negatives": lambda s, x, c, t: _negatives(s + x[..., :CLASSES]),
    "dice": lambda s, x, c, t: _dice(s, x),
    "root": lambda s, x, c, t: F.mse_loss(s, x[..., :CLASSES]).sqrt(),
    "two means": lambda s, x, c, t: LOSSES["mean"](s, x, c, t) + LOSSES["tokens"](s, x, c, t),
}
# What a user who is told to give "what it divides by" would write.
DENOMINATORS = {
    **dict.fromkeys(["tokens", "chosen tokens", "masked", "chosen squares"], lambda c, t: t >= 0),
    **dict.fromkeys(["class weights", "own weights"], lambda c, t: WEIGHTS[c]),
}


def penalty_on(model):
    return 0.02 * sum(parameter.square().sum() for parameter in model.parameters())


class Task:
    def __init__(self, loss: str, penalty: bool, fix: str | None = None):
        self.loss, self.penalty, self.fix = loss, penalty, fix
        self.whole_batch = fix == "whole_batch"

    def step(self, model, batch):
        tensors = [model(batch[0]), *batch]
        if self.whole_batch:
            tensors = map(regkit.dist.gather_tensor, tensors)
        loss = LOSSES[self.loss](*tensors)
        loss = loss + penalty_on(model) if self.penalty else loss
        if self.fix == "weight":
            return regkit.Output(loss, weight=DENOMINATORS[self.loss](*batch[1:]).sum())
        return regkit.Output(loss, reduction="sum") if self.fix == "sum" else loss


def job(loop, model, task, optimizer, scheduler, penalty: str):
    """Adds a penalty on the weights with a backward pass of its own."""
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for step in loop.steps(state, task=task):
        for batch in step:
            step.backward(task.step(model, batch))
            if penalty == "inside":
                step.backward(penalty_on(model), "penalty")
        if penalty == "after":
            step.backward(penalty_on(model), "penalty")
        step.update(optimizer)


class Steering:
    """A hook with plain state."""

    def __init__(self, kind: str):
        self.kind, self.updates, self.norm = kind, 0, 1.0

    def before_update(self, step):
        if self.steer(step.model):
            step.skip()

    def steer(self, model):
        """Change the gradients, and return whether to leave the update out."""
        self.updates += 1
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        self.norm = 0.5 * self.norm + 0.5 * float(nn.utils.get_total_norm(gradients))
        factors = {"warms up": min(1, self.updates / 3), "normalises": 1 / (1 + self.norm)}
        for gradient in gradients:
            gradient *= factors.get(self.kind, 1)
        return self.kind == "skips" and self.updates % 3 == 0


class Witness:
    """Writes down each step's samples, and kills the run once."""

    def __init__(self, kill_at: int | None):
        self.kill_at = kill_at

    def around_run(self, run):
        self.folder = run.dir
        yield

    def around_step(self, step):
        if regkit.dist.is_main():
            (self.folder / f"samples-{step.number}").write_text(json.dumps(list(step.indices)))
        yield
        is_last_rank = regkit.dist.rank() == regkit.dist.world_size() - 1
        if step.number == self.kill_at and is_last_rank and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
