"""A Lightning project with dropout, a scheduler and an optimizer that has state."""

import lightning
import torch
from torch import nn


class Net(lightning.LightningModule):
    def __init__(self, rate: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1))

    def training_step(self, batch, batch_idx):
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Points(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(40, 2), 8, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 24).view(12, 2), 8)
