"""What a search finds, and in how many training steps. Nothing here is timed."""

import math
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

STEPS, EVAL_EVERY, BATCH, TRIALS, SEEDS = 270, 10, 32, 30, 5
CONFIG = f"""
data:
  train: {{_name_: "{__file__}:samples", size: {STEPS * BATCH}, draw: 1}}
  val: {{_name_: "{__file__}:samples", size: 512, draw: 2}}
  sampler: "{__file__}:InOrder"
model: {{_name_: "{__file__}:network", width: 8}}
task: regression
optimizer: {{_name_: adamw}}
scheduler: cosine
trainer: {{steps: {STEPS}, batch_size: {BATCH}, eval_every: {EVAL_EVERY}, device: cpu}}
"""
SPACE = (
    "optimizer.lr=tag(log,interval(1e-4,1))",
    "optimizer.weight_decay=tag(log,interval(1e-4,1))",
    "model.width=tag(log,int(interval(8,128)))",
)


def samples(size: int, draw: int) -> torch.utils.data.Dataset:
    generator = torch.Generator().manual_seed(draw)
    x, noise = torch.randn(size, 4, generator=generator), torch.randn(size, 1, generator=generator)
    y = (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] + x[:, 3:].abs()
    return torch.utils.data.TensorDataset(x, y + 0.3 * noise)


class InOrder:
    def __init__(self, dataset, batch_size: int, seed: int) -> None:
        pass

    def indices(self, step: int) -> list[int]:
        return list(range(step * BATCH, (step + 1) * BATCH))


def network(width: int) -> nn.Module:
    torch.manual_seed(0)  # so that a setting has the same loss for each contestant
    hidden = nn.Linear(4, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def bare_loop(lr: float, weight_decay: float, width: int):
    """Yield the validation loss after every `EVAL_EVERY` steps."""
    (x, y), (val_x, val_y) = samples(STEPS * BATCH, 1).tensors, samples(512, 2).tensors
    model = network(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step, (inputs, targets) in enumerate(zip(x.split(BATCH), y.split(BATCH), strict=True), 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
        if step % EVAL_EVERY == 0:
            yield nn.functional.mse_loss(model(val_x), val_y).item()


def with_optuna(seed: int, min_resource: int) -> tuple[float, int]:
    import optuna

    def objective(trial: optuna.Trial) -> float:
        lr = trial.suggest_float("lr", 1e-4, 1, log=True)
        weight_decay = trial.suggest_float("weight_decay", 1e-4, 1, log=True)
        width = trial.suggest_int("width", 8, 128, log=True)
        for evaluations, loss in enumerate(bare_loop(lr, weight_decay, width), 1):
            trial.report(loss, evaluations)
            if evaluations < STEPS // EVAL_EVERY and trial.should_prune():
                raise optuna.TrialPruned
        return loss

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=f"seed {seed}",  # which decides each trial's bracket
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(min_resource, STEPS // EVAL_EVERY),
    )
    study.optimize(objective, TRIALS)
    return study.best_value, EVAL_EVERY * sum(trial.last_step for trial in study.trials)


def with_regkit(seed: int) -> tuple[float, int]:
    import regkit

    Path("exp.yaml").write_text(CONFIG)
    words = "sweep", "exp.yaml", f"seed={seed}", *SPACE, f"--trials={TRIALS}", f"--out={seed}"
    done = subprocess.run([sys.executable, "-m", "regkit", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    runs = regkit.load_runs(str(seed))
    best = min((run for run in runs if run["status"] == "finished"), key=lambda r: r["val/loss"])
    *_, bare = bare_loop(*(best[f"config.{text.partition('=')[0]}"] for text in SPACE))
    assert math.isclose(best["val/loss"], bare, rel_tol=0.01), "the two train differently"
    return best["val/loss"], sum(run["step"] for run in runs)


def search(peers: str) -> None:
    contestants = {
        "regkit sweep": with_regkit,
        "Optuna, Hyperband from 1/27": lambda seed: with_optuna(seed, 1),
        "Optuna, Hyperband from 1/9": lambda seed: with_optuna(seed, 3),
    }
    print(f"{TRIALS} trials: the mean and standard deviation over {SEEDS} seeds")
    for name, contestant in contestants.items():
        losses, steps = zip(*map(contestant, range(SEEDS)), strict=True)
        loss = f"{statistics.mean(losses):.4f} +- {statistics.stdev(losses):.4f}"
        count = f"{statistics.mean(steps):,.0f} +- {statistics.stdev(steps):,.0f}"
        print(f"  {name}: best loss {loss} in {count} steps", flush=True)
