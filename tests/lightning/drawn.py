"""Ordinary Lightning code with options. Run as a script, it is the plain `Trainer.fit`."""

import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

import lightning
import numpy
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data


def noise():
    return 0.1 * (torch.randn(4) + random.random() + numpy.random.rand())


class Rows(data.Dataset):
    def __init__(self, size, seed, draws=None):
        self.rows = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.draws, self.rng, self.scale = draws, numpy.random.default_rng(seed), 1.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        extra = {"global": noise, "own": lambda: 0.1 * self.rng.normal()}.get(self.draws, float)()
        return self.scale * row + extra, row[:3].argmax()


class Stream(data.IterableDataset):
    """Shuffles through a buffer, so each sample depends on all draws before it."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        buffer = []
        for index in range(len(self.rows)):
            buffer.append(self.rows[index])
            if len(buffer) > 4:
                yield buffer.pop(int(torch.randint(5, ())))


class Episodes(data.Sampler):
    """Draws each batch only as it is asked for."""

    def __len__(self):
        return 5

    def __iter__(self):
        return (torch.randint(40, (6,)).tolist() for _ in range(5))


class InPlace(data.Sampler):
    def __init__(self, size):
        self.order, self.passes = list(range(size)), 0

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class Endless:
    def __init__(self, loader):
        self.batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def __len__(self):
        return 5

    def __iter__(self):
        return (next(self.batches) for _ in range(5))


class Data(lightning.LightningDataModule):
    def __init__(self, loader="shuffle", draws=None, workers=0, persistent=False, val=1):
        super().__init__()
        self.save_hyperparameters()
        self.requests = 0

    def setup(self, stage):
        self.train, self.val = data.random_split(Rows(53, 0, self.hparams.draws), [40, 13])

    def _loader(self, dataset, *arguments, **options):
        workers = self.hparams.workers
        options |= {
            "num_workers": workers,
            "persistent_workers": bool(workers and self.hparams.persistent),
        }
        return data.DataLoader(dataset, *arguments, **options)

    def train_dataloader(self):
        self.requests += 1
        rows, kind, size = self.train, self.hparams.loader, 5 + self.requests % 2
        if kind == "weighted":
            weights = torch.arange(40) + 1.0
            return self._loader(rows, size, sampler=data.WeightedRandomSampler(weights, 40))
        if kind == "subset":
            return self._loader(rows, size, sampler=data.SubsetRandomSampler(range(30)))
        if kind == "generator":
            return self._loader(
                rows, size, shuffle=True, generator=torch.Generator().manual_seed(3)
            )
        if kind == "in place":
            return self._loader(rows, size, sampler=InPlace(40))
        if kind == "episodes":
            return self._loader(rows, batch_sampler=Episodes())
        if kind == "stream":
            return self._loader(Stream(rows), size, drop_last=True)
        if kind == "endless":
            return Endless(data.DataLoader(rows, 8, shuffle=True))
        if kind == "several":
            both = [
                self._loader(rows, 8, shuffle=True),
                self._loader(Rows(12, 5, "global"), 4, shuffle=True),
            ]
            return CombinedLoader(both, "max_size_cycle")
        return self._loader(rows, size, shuffle=True, drop_last=kind == "drop last")

    def val_dataloader(self):
        loaders = [self._loader(self.val, 4), self._loader(Rows(7, 9), 2)]
        return loaders if self.hparams.val == 2 else loaders[0]

    def test_dataloader(self):
        return data.DataLoader(Rows(9, 11), 4)


class Net(lightning.LightningModule):
    def __init__(self, schedule=None, manual=False, hooks=False, syncs=True, late_head=False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = not manual
        with torch.random.fork_rng():
            torch.manual_seed(7)
            self.backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
            self.head = None if late_head else nn.Linear(8, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.best, self.gain, self.losses = torchmetrics.MaxMetric(), 1.0, []

    def setup(self, stage):
        if self.head is None:
            self.head = nn.Linear(8, 3)

    def forward(self, rows):
        return self.head(self.backbone(rows))

    def on_train_start(self):
        self.best.reset()

    def on_train_epoch_start(self):
        self.gain *= 0.9

    def training_step(self, batch, batch_idx):
        if isinstance(batch[0], list | tuple):
            batch = [torch.cat(each) for each in zip(*batch, strict=True)]
        logits = self(batch[0] + noise())
        loss = self.gain * nn.functional.cross_entropy(logits, batch[1]) + 1e-3 * batch_idx
        self.accuracy(logits, batch[1])
        self.losses.append(loss.detach())
        self.log("train/acc", self.accuracy, on_step=False, on_epoch=True)
        self.log("loss", loss, on_epoch=True, sync_dist=self.hparams.syncs)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if batch_idx % 2:  # so gradients are carried from batch to batch
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
        return None

    def on_before_optimizer_step(self, optimizer):
        if self.hparams.hooks:
            self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.7))

    def on_train_epoch_end(self):
        if self.losses:
            self.log("worst", torch.stack(self.losses).max(), sync_dist=True)
        self.losses.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self(batch[0] + noise())
        loss = nn.functional.cross_entropy(logits, batch[1])
        if dataloader_idx:
            self.log("other", loss, sync_dist=self.hparams.syncs)
        else:
            self.f1.update(logits, batch[1])
            self.log("val_loss", loss, sync_dist=True, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        self.best.update(self.f1.compute())
        self.log_dict({"val/f1": self.f1, "val/best": self.best.compute()})

    def test_step(self, batch, batch_idx):
        self.log("test_top", self(batch[0]).max(), reduce_fx="max", sync_dist=True)

    def configure_optimizers(self):
        if self.hparams.manual:
            first = torch.optim.Adam(self.backbone.parameters(), 0.01)
            return first, torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.9)
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.03)
        schedule = self.hparams.schedule
        if schedule == "epoch":
            return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]
        if schedule == "step":
            every = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
            return {"optimizer": optimizer, "lr_scheduler": every | {"frequency": 2}}
        if schedule == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            watching = {"scheduler": plateau, "monitor": "val_loss", "strict": False}
            return {"optimizer": optimizer, "lr_scheduler": watching}
        return optimizer


class Curriculum(lightning.Callback):
    """Has state without a `state_dict`, and edits the data and the weights."""

    def __init__(self):
        self.rng, self.seen = random.Random(1), []

    def on_train_epoch_start(self, trainer, module):
        trainer.datamodule.train.dataset.scale = 1 + 0.1 * len(self.seen)

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append(self.rng.random())
        module.head.bias.data += 1e-3 * sum(self.seen)


COUNT = {"batches": 0}


class Counts(lightning.Callback):
    """Has state that only its `state_dict` reaches."""

    def on_train_batch_end(self, trainer, module, *_):
        COUNT["batches"] += 1
        module.log("count", float(COUNT["batches"]))

    def state_dict(self):
        return dict(COUNT)

    def load_state_dict(self, state):
        COUNT.update(state)


class Kill(lightning.Callback):
    def __init__(self, rank=0):
        self.rank = rank

    def on_train_batch_start(self, trainer, *_):
        is_due = os.environ.get("KILL_AT") == str(trainer.fit_loop.total_batch_idx)
        if is_due and trainer.global_rank == self.rank:
            os.kill(os.getpid(), signal.SIGKILL)


CALLBACKS = {
    "stop": lambda: callbacks.EarlyStopping("val_loss", patience=1, min_delta=0.05, strict=False),
    "checkpoint": lambda: callbacks.ModelCheckpoint(monitor="loss_step", save_top_k=2),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, 2, annealing_epochs=2),
    "average": lambda: callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False),
    "accumulate": lambda: callbacks.GradientAccumulationScheduler({0: 1, 1: 3, 2: 2}),
    "unfreeze": lambda: callbacks.BackboneFinetuning(1, train_bn=False),
    "prune": lambda: callbacks.ModelPruning(
        "l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False
    ),
    "rates": callbacks.LearningRateMonitor,
    "curriculum": Curriculum,
    "counts": Counts,
    "kill": Kill,
}


def make_callbacks(names):
    return [CALLBACKS[name]() for name in names]


class Record(lightning.pytorch.loggers.Logger):
    name = version = "record"

    def __init__(self):
        self.rows = {}

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.rows.setdefault(step + 1, {}).update(metrics)


if __name__ == "__main__":
    program = json.loads(Path(sys.argv[1]).read_text())
    torch.set_num_threads(1)
    model, module, record = Net(**program["model"]), Data(**program["data"]), Record()
    trainer = lightning.Trainer(
        **program["trainer"],
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        callbacks=make_callbacks(program["callbacks"]),
        logger=record,
        default_root_dir="plain",
        enable_checkpointing="checkpoint" in program["callbacks"],
        enable_progress_bar=False,
    )
    lightning.seed_everything(program["seed"])
    trainer.fit(model, module)
    rows, record.rows = record.rows, {}
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    lightning.seed_everything(program["seed"])
    (tested,) = trainer.test(model, module)
    if trainer.is_global_zero:
        batches = trainer.fit_loop.total_batch_idx + 1
        torch.save(
            {"weights": weights, "rows": rows, "test": tested, "batches": batches}, "plain.pt"
        )
