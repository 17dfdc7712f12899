"""Logs text and an image that depend on the weights, the generators and the hook's own state."""

import random

import torch

import regkit


@regkit.Hook.register
class Samples:
    def __init__(self):
        self.total = 0.0

    def before_update(self, step):
        self.total += random.random()
        if step.number % 5 == 0:
            regkit.log("note", f"naïve\n{self.total!r} {step.model.head.bias.tolist()}")
        if step.number % 10 == 0:
            regkit.log("noise", torch.rand(3, 4, 4))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]
