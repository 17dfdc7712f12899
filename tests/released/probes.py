"""A plugin for every release, so it uses only the first release's public API."""

import os
import random
import signal

import numpy
import torch
from torch.nn import functional

import regkit

# While a release's runs are stored, no process may run today's regkit instead.
assert regkit.__file__.startswith(os.environ.get("RELEASE_TREE", ""))


def draw():
    return random.random() + float(numpy.random.rand()) + float(torch.rand(()))


@regkit.Logger.register
class Stopper:
    """Sends SIGTERM on the row of step $STOP_AFTER.

    A hook would take two ranks off their fast path, and an argument would change the config.
    """

    def log(self, step, values):
        if str(step) == os.environ.get("STOP_AFTER"):
            # The command too, so that a sweep starts no further point.
            for pid in (os.environ.get("COMMAND_PID", os.getpid()), os.getpid()):
                os.kill(int(pid), signal.SIGTERM)


@regkit.Task.register
class Weighted:
    """Each micro-batch has another weight, and none is a power of two."""

    def __init__(self, as_tensor: bool = True, gain: float = 1.0):
        self.as_tensor, self.gain = as_tensor, gain

    def step(self, model, batch):
        rows, labels = batch
        weights = 0.3 + 0.7 * labels + rows[:, 0].abs()
        losses = functional.cross_entropy(model(rows), labels, reduction="none")
        total = weights.sum()
        loss = self.gain * (losses * weights).sum() / total
        weight = total if self.as_tensor else float(total)
        return regkit.Output(loss, weight, {"worst": losses.max()})


@regkit.Hook.register
class Noise:
    """Draws at every hook point, and keeps a total that a resume has to restore."""

    total = 0.0

    def add(self, name):
        self.total += draw()
        regkit.log(name, self.total)

    def around_step(self, step):
        self.add("before_step")
        yield
        self.add("after_step")

    def before_update(self, step):
        regkit.log("step_loss", step.loss)
        regkit.log("step_weight", step.weight)
        for gradient in step.gradients:
            gradient.add_(0.01 * draw() * torch.randn_like(gradient))

    def around_eval(self, step):
        self.add("before_eval")
        yield
        self.add("after_eval")

    def on_metrics(self, step, metrics):
        self.add("on_metrics")

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@regkit.Job.register
def two_passes(loop, model, data, task, optimizer, scheduler):
    """Draws before, between and after its passes, and outside the loop."""
    first, draws = draw(), {"total": 0.0}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "draws": draws}
    for step in loop.steps(state, task=task):
        for name in ("first", "second"):
            gain = draw()
            for batch in step:
                step.backward(gain * task.step(model, batch).loss, name=name)
            draws["total"] += draw()
            step.update(optimizer)
        draws["total"] += draw()
    return {"first_draw": first, "draws": draws["total"], "last_draw": draw()}
