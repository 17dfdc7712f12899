"""REINFORCE on a gymnasium environment. There is no dataset: each micro-batch is an episode."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import regkit


@torch.no_grad()
def play(world: Any, policy: nn.Module, device: torch.device) -> tuple[Tensor, Tensor, list[float]]:
    """Return an episode's observations, actions and rewards."""
    # The seed comes from torch's RNG, so the environment keeps nothing that a resume would need.
    seen, _ = world.reset(seed=int(torch.randint(2**31, ())))
    observations, actions, rewards, has_ended = [], [], [], False
    while not has_ended:
        observations.append(torch.as_tensor(seen, dtype=torch.float32, device=device))
        actions.append(Categorical(logits=policy(observations[-1][None])[0]).sample())
        seen, reward, is_over, is_cut_off, _ = world.step(int(actions[-1]))
        rewards.append(float(reward))
        has_ended = is_over or is_cut_off
    return torch.stack(observations), torch.stack(actions), rewards


@regkit.Job.register
def reinforce(
    loop: regkit.Loop,
    model: nn.Module,
    optimizer: Any,
    scheduler: Any,
    environment: str = "CartPole-v1",
    discount: float = 0.99,
) -> None:
    """Trains `model`, which gives a logit for each action."""
    regkit.require("gymnasium", purpose="The job 'reinforce'")
    import gymnasium

    world = gymnasium.make(environment)
    for step in loop.steps({"model": model, "optimizer": optimizer, "scheduler": scheduler}):
        for _ in step:
            observations, actions, rewards = play(world, model, loop.device)
            to_come = [0.0]
            for reward in reversed(rewards):
                to_come.append(reward + discount * to_come[-1])
            returns = torch.tensor(to_come[:0:-1], device=loop.device)
            advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-8)
            chosen = Categorical(logits=model(observations)).log_prob(actions)
            loss = -(chosen * advantages).mean()
            step.backward(regkit.Output(loss, metrics={"return": sum(rewards)}))
        step.update(optimizer)
