"""A Lightning project that knows nothing of regkit."""

import os
import signal
import time
from pathlib import Path

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset


def rows(size, seed):
    inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 8, first_held_out: int = 36, mixes: bool = False):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.rows = rows(57, 0)

    def train_dataloader(self):
        chosen = SubsetRandomSampler(range(36))
        return DataLoader(self.rows, self.hparams.batch_size, sampler=chosen)

    def val_dataloader(self):
        return DataLoader(Subset(self.rows, range(self.hparams.first_held_out, 57)), 8)

    def test_dataloader(self):
        return DataLoader(rows(11, 1), 4, shuffle=self.hparams.mixes, drop_last=self.hparams.mixes)


class Net(lightning.LightningModule):
    def __init__(self, rate: float = 0.03, dropout: float = 0.2):
        super().__init__()
        self.save_hyperparameters()
        with torch.random.fork_rng():
            torch.manual_seed(7)
            self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout))
            self.head = nn.Linear(8, 3)
        self.accuracy, self.offset = torchmetrics.Accuracy("multiclass", num_classes=3), 0.0

    def forward(self, inputs):
        return self.head(self.body(inputs + self.offset))

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_train_epoch_start(self):
        self.offset += 0.01

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log_dict({"val_loss": self.loss(batch), "val/acc": self.accuracy}, sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.Adam(trained, self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


class LateHead(Net):
    def setup(self, stage):
        if not isinstance(self.head, nn.Sequential):
            self.head = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 3))

    def on_train_end(self):
        self.offset = 0.5


class Cycle(Net):
    def configure_optimizers(self):
        optimizer, total = torch.optim.SGD(self.parameters(), 0.1), self.trainer.max_epochs * 5
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Unseeded(Net):
    def loss(self, batch):
        return super().loss(batch) * (1 + os.urandom(1)[0] / 255 + time.time() % 1e-3)


class Fault(lightning.Callback):
    """Acts once in a run's life, as this batch begins."""

    def __init__(self, at: int, action: str, rank: int = 0):
        self.at, self.action, self.rank = at, action, rank

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        marker = Path(trainer.default_root_dir, "fault")
        if (trainer.global_step + 1, trainer.global_rank) != (self.at, self.rank):
            return
        if not marker.exists():
            marker.touch()
            if self.action == "raise":
                raise ZeroDivisionError("planned fault")
            if self.action == "breakpoint":
                breakpoint()
            elif self.action == "hang":
                time.sleep(120)
            elif self.action == "poison":
                batch[0].fill_(float("nan"))
            else:
                os.kill(os.getpid(), getattr(signal, self.action))
